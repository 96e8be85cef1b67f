"""Stores tiles through TMA, while the waves go on to their next job.

Each wave has its own part of the outbox, and sends its own boxes, so no wave waits for another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from attrs import frozen

from rocke._errors import SpecError
from rocke.ir import Scalar
from rocke.lang import Value, compute, emit, store, wave_id
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, span, steps
from rocke.target import Target
from rocke.tile._addressing import MAX_ACCESS_BYTES, PerThread, Run, linear, run_bits, runs
from rocke.tile._banks import panels
from rocke.tile._tile import Tile
from rocke.tile._view import Mapped


@frozen
class Outbox:
    """For tiles of one layout and type. Raises `SpecError` if the engine cannot store them.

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
    def of(cls, target: Target, layout: Layout, dtype: Scalar, fastest: str, room: int) -> Outbox:
        """The one with the fewest rounds that takes at most `room` bytes."""
        engine, own = target.tensor_copy, layout.register + layout.lane
        if not engine:
            raise SpecError(f"{target.name} has no TMA to store with")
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
            if (outbox := cls(layout, dtype, panel, engine.period, box, rounds)).bytes <= room:
                return outbox
        raise SpecError(
            f"TMA's stores need {outbox.bytes} bytes of LDS, and {max(room, 0)} are "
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
        """Its shared memory. Allocate it first, and `close` it before the kernel ends."""
        return compute("shared_alloc", bytes=self.bytes, align=self._alignment)

    def store(self, memory: Value, destination: Mapped, tile: Tile) -> None:
        """Write a tile at the origin, as far as the tensor reaches."""
        layout, size = self._layout, self._dtype.bytes
        if (tile.layout, tile.dtype) != (layout, self._dtype):
            fail(f"this outbox is for {self._dtype} tiles in another layout or type")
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

    def close(self) -> None:
        emit("tensor_store_wait")

    def _offset(self, point: Point) -> int:
        return self._panel.offset_of(Point(**{x: point[x] % n for x, n in self.box.items()}))
