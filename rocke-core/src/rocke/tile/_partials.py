"""How a tile lies in memory on its way to another workgroup, whose threads hold it alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from rocke.ir import Scalar, i1, i8
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, span, steps
from rocke.tile._addressing import MAX_ACCESS_BYTES
from rocke.tile._tile import Tile

Tiles = tuple[Tile, ...]
Combine = Callable[[Tiles, Tiles], Sequence[Tile]]


def partial_bytes(tiles: Iterable[tuple[Mapping[str, int], Scalar]]) -> int:
    """The bytes of one workgroup's partial result, from the shape and type of each of its tiles."""
    sizes = (math.prod(shape.values()) * max(dtype.bytes, 1) for shape, dtype in tiles)
    return sum(size + -size % MAX_ACCESS_BYTES for size in sizes)


class Partial:
    """One tile of a partial result, renumbered so that neighbouring lanes move adjacent vectors.

    Attributes:
        layout: The tile's own registers and threads, over the axes "run", "holder" and "item".
        strides: Of those axes in memory, in elements.
        start, end: Where it lies in the partial result, in bytes.
    """

    def __init__(self, like: Tile, start: int) -> None:
        self._like, own = like, like.layout
        self.dtype = i8 if like.dtype == i1 else like.dtype
        self.start, self.end = start, start + partial_bytes([(own.shape, like.dtype)])
        holders = 1 << sum(map(bool, own.lane + own.wave))
        each = math.prod(own.shape.values()) // holders
        self.width = min(span(each), MAX_ACCESS_BYTES // self.dtype.bytes)
        runs = each // self.width
        register = iter(steps("item", 1, self.width) + steps("run", 1, span(runs)))
        holder = iter(steps("holder", 1, holders))
        self.layout = Layout(
            {"run": runs, "holder": holders, "item": self.width},
            [next(register) if basis else Point() for basis in own.register],
            [next(holder) if basis else Point() for basis in own.lane],
            [next(holder) if basis else Point() for basis in own.wave],
        )
        self.strides = {"run": holders * self.width, "holder": self.width, "item": 1}

    def stored(self) -> Tile:
        """This workgroup's tile, as it is written."""
        return Tile(self.layout, self._like.to(self.dtype).chunks)

    def restored(self, loaded: Tile) -> Tile:
        """A tile that was read, in the form of this workgroup's."""
        return self.conformed(Tile(self._like.layout, loaded.to(self._like.dtype).chunks))

    def conformed(self, tile: Tile) -> Tile:
        """A result of `combine`, in the form of this workgroup's tile."""
        like = self._like
        if not isinstance(tile, Tile):
            fail(f"combine returns tiles, not {tile!r}")
        if (tile.dtype, dict(tile.layout.shape)) != (like.dtype, dict(like.layout.shape)):
            fail(
                f"combine turns a {like.dtype} tile of {dict(like.layout.shape)} into a "
                f"{tile.dtype} one of {dict(tile.layout.shape)}; it must keep types and shapes"
            )
        return tile.read(like.layout).in_chunks(like.width)


def partials_of(tiles: Sequence[Tile]) -> list[Partial]:
    """The tiles, one after the other."""
    if not (isinstance(tiles, tuple | list) and tiles and all(isinstance(x, Tile) for x in tiles)):
        fail("a partial result is a tuple of one or more tiles in registers, such as (sums,)")
    partials = list[Partial]()
    for tile in tiles:
        partials.append(Partial(tile, partials[-1].end if partials else 0))
    return partials


def combined(partials: Sequence[Partial], combine: Combine, first: Tiles, second: Tiles) -> Tiles:
    """`combine(first, second)`, checked, and in the form of the partial result."""
    result = combine(first, second)
    if not isinstance(result, tuple | list) or len(result) != len(partials):
        fail(f"combine takes two tuples of {len(partials)} tiles, and must return one more such")
    return tuple(map(Partial.conformed, partials, result))
