"""How a result leaves the registers: directly, through shared memory, or by TMA."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sized
from typing import Literal, get_args

from attrs import frozen

from rocke._errors import SpecError, choices
from rocke.ir import Scalar
from rocke.lang import Value, compute, emit, store, wave_id
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, span, steps
from rocke.target import Target
from rocke.tile._addressing import MAX_ACCESS_BYTES, PerThread, Run, linear, run_bits, runs
from rocke.tile._banks import panels
from rocke.tile._tile import Tile
from rocke.tile._view import MappedView

StorePath = Literal["direct", "lds", "tma"]

_SECTOR_BYTES = 32
"""The least that a cache writes at once. A shorter run of a row costs as much."""


@frozen(eq=False)
class Store:
    """A result whose store needs planning, because it may go by TMA or because its path is stated.

    Attributes:
        fastest: That of its views. By default the last axis.
        mapped: Whether its views have a tensor map.
        path: `direct` from the registers, through `lds` so that waves write whole rows, or by
            `tma`. By default the `Pipeline` chooses.
        width: That of its views: the most elements in one access. By default, 16 bytes' worth.
    """

    layout: Layout
    dtype: Scalar
    fastest: str = ""
    mapped: bool = False
    path: StorePath | None = None
    width: int = MAX_ACCESS_BYTES

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "fastest", self.fastest or list(self.layout.shape)[-1])
        if self.path not in (None, *get_args(StorePath)):
            raise SpecError(f"no path {self.path!r}; {choices(self.path, get_args(StorePath))}")

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.layout.shape.values()) * self.dtype.bytes

    @property
    def is_coalesced(self) -> bool:
        """Whether each instruction of a direct store fills the sectors that it touches."""
        layout, size, run = self.layout, self.dtype.bytes, 1
        most = min(self.width, MAX_ACCESS_BYTES // size)
        while run < most and Point(**{self.fastest: run}) in layout.register:
            run *= 2
        while Point(**{self.fastest: run}) in layout.lane:
            run *= 2
        is_whole = run >= layout.shape[self.fastest] or len(layout.shape) == 1
        return is_whole or run * size >= _SECTOR_BYTES

    def path_beside(self, scratch: Sized) -> StorePath:
        """The path that it takes with no TMA, if that shared memory is free."""
        gains = self.tile_bytes <= len(scratch) and not self.is_coalesced
        return self.path or ("lds" if gains else "direct")


@frozen
class TmaStore:
    """Stores tiles of one layout and type through TMA, while the waves go on to their next.

    Each wave has its own part of the memory, and sends its own boxes, so none waits for another.

    Attributes:
        box: What one store moves, the fastest axis first.
        rounds: In how many parts a wave sends its boxes. Each waits until the last has been read.
    """

    _layout: Layout
    _dtype: Scalar
    _panel: Layout
    _alignment: int
    box: Mapping[str, int]
    rounds: int

    @classmethod
    def of(cls, target: Target, layout: Layout, dtype: Scalar, fastest: str, room: int) -> TmaStore:
        """The one with the fewest rounds that takes at most `room` bytes, or a `SpecError`."""
        engine, own = target.tensor_copy, layout.register + layout.lane
        if not engine:
            raise SpecError(f"{target.name} has no TMA to store with")
        if len(layout.shape) != 2:
            raise SpecError("TMA stores tiles of two axes")
        (other,) = layout.shape.keys() - {fastest}
        along = steps(other, 1, min(span(layout.shape[other]), engine.max_rows))
        rows = 1 << next((n for n, basis in enumerate(along) if basis not in own), len(along))
        box = {fastest: engine.row_bytes // dtype.bytes, other: rows}
        if (
            not set(steps(fastest, 1, box[fastest])) <= set(own)
            or rows * engine.row_bytes < engine.period
            or not all(own + layout.wave)
        ):
            raise SpecError(
                f"TMA stores whole rows of {box[fastest]} along {fastest}, "
                f"{engine.period // engine.row_bytes} at a time, and no wave holds those"
            )
        panel = panels(box, fastest, dtype, engine)
        for rounds in range(1, math.prod(layout.shape.values()) // panel.size + 1):
            if (found := cls(layout, dtype, panel, engine.period, box, rounds)).bytes <= room:
                return found
        raise SpecError(
            f"TMA's stores need {found.bytes} bytes of LDS, and {max(room, 0)} are "
            "left; use a smaller tile or fewer buffers"
        )

    @property
    def _wave_bytes(self) -> int:
        boxes = math.prod(self._layout.shape.values()) // self._panel.size >> len(self._layout.wave)
        return -(-boxes // self.rounds) * self._panel.size * self._dtype.bytes

    @property
    def bytes(self) -> int:
        return self._wave_bytes << len(self._layout.wave)

    def allocate(self) -> Value:
        """Its shared memory. Wait for the last store before the kernel ends."""
        return compute("shared_alloc", bytes=self.bytes, align=self._alignment)

    def store(self, memory: Value, destination: MappedView, tile: Tile) -> None:
        """Write a tile at the origin, as far as the tensor reaches."""
        layout, size = self._layout, self._dtype.bytes
        if (tile.layout, tile.dtype) != (layout, self._dtype):
            fail(f"this store is for {self._dtype} tiles in another layout or type")
        base, box_bytes = memory + wave_id() * self._wave_bytes, self._panel.size * size
        corner = {axis: linear(wave_id(), [b[axis] for b in layout.wave]) for axis in self.box}
        destination, offsets = destination.moved(corner), PerThread(layout, self._offset)

        boxes: defaultdict[Point, list[Run]] = defaultdict(list)
        for run in runs(layout, run_bits(layout, self._offset, MAX_ACCESS_BYTES // size)):
            at = layout.elements[run[0]]
            boxes[Point(**{axis: at[axis] // n * n for axis, n in self.box.items()})].append(run)
        origins, count = list(boxes), self._wave_bytes // box_bytes
        for first in range(0, len(origins), count):
            places = {at: n * box_bytes for n, at in enumerate(origins[first : first + count])}
            emit("tensor_store_wait")
            for origin, place in places.items():
                for run in boxes[origin]:
                    own, common = offsets.split(layout.elements[run[0]])
                    address = base + own * size + (place + common * size)
                    store(address, tile.registers(run), align=len(run) * size)
            emit("tensor_copy_fence")
            for origin, place in places.items():
                destination.moved(origin).emit("store", base + place)

    def _offset(self, point: Point) -> int:
        return self._panel.offset_of(Point(**{x: point[x] % n for x, n in self.box.items()}))
