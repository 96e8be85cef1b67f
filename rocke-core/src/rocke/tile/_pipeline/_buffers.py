"""The buffers of a load that the waves bring themselves, to registers or to shared memory.

A tile goes from `free` to `coming` to `held`, and its buffer back to `free`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import frozen

from rocke.ir import Vector
from rocke.lang import Value, afresh, emit, schedule_fence
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout
from rocke.tile._global import load_tile, words_of
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._sources import Found
from rocke.tile._shared import Pending, SharedTile, Slot, wait
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

Operand = Tile | SharedTile
"""A tile that has arrived. `read(reader)` gives its registers, whatever its route."""

_MANY_WORDS = 8


@frozen(eq=False)
class _Words:
    """A tile of many narrow loads, in the types that those gave, for a loop to carry.

    LLVM would convert each in the loop's header. That is then too long for it to rotate the loop,
    which keeps two copies of all that it carries.
    """

    layout: Layout
    type: Vector
    words: tuple[Value, ...]

    @classmethod
    def of(cls, tile: Any) -> Any:
        """Anything else stays as it is."""
        if not isinstance(tile, Tile) or len(tile.chunks) < _MANY_WORDS:
            return tile
        type = Vector(tile.dtype, tile.width)
        if not 8 <= type.bits <= 32:
            return tile
        return cls(tile.layout, type, tuple(x.bitcast(words_of(type)) for x in tile.chunks))

    @classmethod
    def undone(cls, own: Any) -> Any:
        if not isinstance(own, cls):
            return own
        return Tile(own.layout, tuple(word.bitcast(own.type) for word in own.words))


class Buffers:
    """One load's stages.

    Args:
        find: From a tile's number, counted from the present step's first, to its view.

    Attributes:
        asked: The number of the next tile to ask for.
    """

    def __init__(
        self, name: str, load: Load, slots: Sequence[Slot], find: Callable[[int], Found]
    ) -> None:
        self.name, self.load, self._find, self.asked = name, load, find, 0
        self._free: list[Slot | None] = [*slots] or [None] * load.stages
        self._coming: list[Pending | Operand] = []
        self._held: list[Operand | None] = []
        self._staged: Tile | None = None

    @property
    def is_shared(self) -> bool:
        return self.load.route != "registers"

    @property
    def counts(self) -> tuple[int, int]:
        """How many tiles are held, and how many have been asked for."""
        return len(self._held), self.asked

    def save(self) -> Any:
        """What a loop has to carry."""
        coming = tuple(map(_Words.of, self._coming))
        return tuple(self._free), coming, tuple(self._held), _Words.of(self._staged)

    def restore(self, saved: Any) -> None:
        free, coming, held, staged = saved
        self._free, self._held = list(free), list(held)
        self._coming, self._staged = list(map(_Words.undone, coming)), _Words.undone(staged)

    def lacks(self, count: int) -> bool:
        """Whether fewer tiles than that are on their way, and there is room for another."""
        return bool(self._free) and len(self._coming) < count

    def prefetch(self, count: int) -> None:
        """Starts tiles until `count` are on their way, or no buffer is free."""
        while self.lacks(count):
            self.start()
            if self.load.keeps_staged:
                self._staged = self.load.stage(self._next_view())

    def stage(self) -> None:
        """Loads the next tile into registers, and keeps the compiler from moving those loads."""
        self._staged = self.load.stage(self._next_view())
        if "loads_stay" in tracer().ops:  # It would move some to the loop's start.
            emit("loads_stay")
        schedule_fence()

    def start(self) -> None:
        """Starts the staged tile, or else the next one, on its way into a free buffer."""
        load, slot = self.load, self._free.pop(0)
        with afresh() if load.lean else contextlib.nullcontext():
            if slot and self._staged is not None:
                self._coming.append(load.fill(slot, self._staged))
            else:
                self._coming.append(load.fetch(slot, self._next_view()) if slot else self._loaded())
        self._staged = None

    def _next(self) -> Found:
        self.asked += 1
        return self._find(self.asked - 1)

    def _next_view(self) -> TensorView:
        return self._require_view(self._next())

    def _require_view(self, found: Found) -> TensorView:
        if not isinstance(found, TensorView):
            fail(f"the load {self.name!r} does not go by TMA, so its source must give a view")
        return found

    def _loaded(self) -> Tile:
        found = self._next()
        assert self.load.reader
        if isinstance(found, Tile):
            return found
        return load_tile(self._require_view(found), self.load.reader)

    def take(self) -> Operand:
        """The oldest tile, after `arrive`."""
        tile = self._coming.pop(0)
        assert not isinstance(tile, Pending)
        self._held.append(tile)
        return tile

    def read(self, tile: Operand) -> Tile:
        return tile.read(self.load.reader or fail(f"the load {self.name!r} needs a reader"))

    def release_early(self) -> None:
        """Frees the buffer of a tile that has been read. Its own `release` then does nothing."""
        self.release()
        self._held.append(None)

    def release(self) -> None:
        if not self._held:
            fail(f"no tile of {self.name!r} is held; wait for one first")
        if (tile := self._held.pop(0)) is not None:
            self._free.append(tile.release() if isinstance(tile, SharedTile) else None)


def arrive(every: Sequence[Buffers]) -> None:
    """Waits for the oldest tile of each, for the price of one barrier."""
    for buffers in every:
        if not buffers._coming:
            fail(f"all the stages of {buffers.name!r} are held, so no tile can come; release one")
    due = {x: tile for x in every if isinstance(tile := x._coming[0], Pending)}
    for buffers, arrived in zip(due, wait(*due.values()), strict=True):
        buffers._coming[0] = arrived


def drain(every: Iterable[Buffers]) -> list[Slot]:
    """All their slots, once nothing is on its way to them."""
    parts = [part for x in every for part in (*x._free, *x._held, *x._coming)]
    tiles = [*parts, *wait(*(part for part in parts if isinstance(part, Pending)))]
    released = [tile.release() for tile in tiles if isinstance(tile, SharedTile)]
    return [part for part in parts if isinstance(part, Slot)] + released
