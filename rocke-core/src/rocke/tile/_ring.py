"""One tensor's ring of buffers, for schedules in which each tensor keeps its own pace.

    ring = ring.top_up(2, source)        # two tiles are on their way, as far as there is room
    (tile,), (ring,) = take(ring)        # the oldest has arrived
    ring = ring.put_back(tile)           # its buffer is free

A ring is part of a loop's state, so a step leaves it with as many tiles on their way as it found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from rocke.ir import i32
from rocke.lang import Value, afresh, const
from rocke.lang._tracer import fail
from rocke.tile._global import load_tile
from rocke.tile._route import Route
from rocke.tile._shared import Pending, SharedTile, Slot, wait
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

Source = Callable[[Value, int], TensorView]
"""From a step and a part of it, the view of that tile. Past the last step, it is empty."""


@frozen(eq=False)
class Ring:
    """Hands out the tiles of a walk in order: `parts` for each step."""

    _route: Route
    _parts: int
    _free: tuple[Slot | None, ...]
    _coming: tuple[Pending | Tile, ...]
    _staged: Tile | None
    _step: Value
    _part: int
    _is_lean: bool

    @classmethod
    def start(
        cls,
        route: Route,
        slots: Sequence[Slot],
        source: Source,
        parts: int = 1,
        *,
        lean: bool = False,
    ) -> Ring:
        """With no slots, each tile is loaded straight into the reader's registers.

        A staged route keeps one more tile on its way, in registers, from now on. A `lean` ring
        keeps nothing there, not even addresses, and so waits for each staged tile as it fetches it.
        """
        if not slots and not route.reader:
            fail("a tile that the matrix instruction reads itself needs shared memory")
        ring = cls(route, parts, tuple(slots) or (None,), (), None, const(0, i32), 0, lean)
        return ring._stage(source) if slots and not (route.direct or lean) else ring

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    def top_up(self, count: int, source: Source) -> Ring:
        """Fetch until `count` tiles are there to be taken, or no buffer is free."""
        ring = self
        while ring._free and len(ring._coming) < count:
            with afresh() if self._is_lean else contextlib.nullcontext():
                ring = ring._fetch(source)
        return ring

    def put_back(self, tile: Tile | SharedTile) -> Ring:
        slot = tile.release() if isinstance(tile, SharedTile) else None
        return evolve(self, free=(*self._free, slot))

    def close(self) -> list[Slot]:
        """The slots, once nothing is on its way to them."""
        tiles = wait(*(tile for tile in self._coming if isinstance(tile, Pending)))
        return [*filter(None, self._free), *(tile.release() for tile in tiles)]

    def _next(self, source: Source) -> tuple[TensorView, Ring]:
        steps, part = divmod(self._part + 1, self._parts)
        return source(self._step, self._part), evolve(self, step=self._step + steps, part=part)

    def _stage(self, source: Source) -> Ring:
        view, ring = self._next(source)
        return evolve(ring, staged=self._route.load(view))

    def _fetch(self, source: Source) -> Ring:
        route, slot = self._route, self._free[0]
        tile: Pending | Tile
        if slot and self._staged is not None:
            tile, ring = route.fill(slot, self._staged), self._stage(source)
        else:
            view, ring = self._next(source)
            if slot:
                tile = route.fetch(slot, view)
            else:
                assert route.reader
                tile = load_tile(view, route.reader)
        return evolve(ring, free=self._free[1:], coming=(*self._coming, tile))


def take(*rings: Ring) -> tuple[list[Tile | SharedTile], list[Ring]]:
    """The oldest tile of each ring, for the price of one barrier."""
    if not all(ring._coming for ring in rings):
        fail("no tile is on its way; put one back, and top the ring up")
    oldest = [ring._coming[0] for ring in rings]
    arrived = iter(wait(*(tile for tile in oldest if isinstance(tile, Pending))))
    tiles = [next(arrived) if isinstance(tile, Pending) else tile for tile in oldest]
    return tiles, [evolve(ring, coming=ring._coming[1:]) for ring in rings]
