"""A thread's registers of several tiles that share a layout, which exchanges move together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import frozen

from rocke.ir import i1
from rocke.lang import Value, const, vector
from rocke.lang._lanes import Row
from rocke.layout import Layout, span
from rocke.tile._tile import Tile, gather

_WIDTH = 8
"""Longer chunks make fewer ops to trace, and shorter ones less for LLVM to take apart."""


@frozen(eq=False)
class Registers:
    """Each row has one chunk of every tile."""

    rows: tuple[Row, ...]

    @classmethod
    def of(cls, tiles: Sequence[Tile]) -> Registers:
        first = tiles[0]
        same = (x if x.width == first.width else x.in_chunks(first.width) for x in tiles)
        return cls(tuple(zip(*(tile.chunks for tile in same), strict=True)))

    @classmethod
    def joined(cls, parts: Sequence[Registers], order: Sequence[int]) -> Registers:
        """The parts laid end to end hold the registers in `order`."""
        width = min(part.width for part in parts)
        whole = cls(tuple(row for part in parts for row in part.in_chunks(width).rows))
        return whole.take(sorted(range(len(order)), key=order.__getitem__))

    @property
    def width(self) -> int:
        return self.rows[0][0].length

    @property
    def count(self) -> int:
        return self.width * len(self.rows)

    @property
    def columns(self) -> list[tuple[Value, ...]]:
        """The chunks of each tile."""
        return list(zip(*self.rows, strict=True))

    def tiles(self, layout: Layout) -> tuple[Tile, ...]:
        return tuple(Tile(layout, chunks) for chunks in self.columns)

    def take(self, indices: Sequence[int], width: int = 0) -> Registers:
        """These registers, in chunks whose length by default depends only on their number."""
        width, columns = width or min(_WIDTH, span(len(indices))), self.columns
        groups = (indices[at : at + width] for at in range(0, len(indices), width))
        return Registers(tuple(tuple(gather(x, group) for x in columns) for group in groups))

    def split(self, count: int) -> list[Registers]:
        """Its tiles, in so many equal groups."""
        size = len(self.rows[0]) // count
        starts = range(0, size * count, size)
        return [Registers(tuple(row[at : at + size] for row in self.rows)) for at in starts]

    def in_chunks(self, width: int) -> Registers:
        return self if width == self.width else self.take(range(self.count), width)

    def map(self, function: Callable[..., Row], *others: Registers) -> Registers:
        rows = (other.in_chunks(self.width).rows for other in others)
        return Registers(tuple(map(function, self.rows, *rows)))

    def by_words(self, function: Callable[[Row], Row]) -> Registers:
        """`map` on chunks of one word, as an exchange can be folded only into an unpacked op."""
        bits = max(8, *(value.dtype.bits for value in self.rows[0]))
        return self.in_chunks(min(self.width, max(1, 32 // bits))).map(function)


def flags(pattern: Sequence[bool], false: Value | bool, true: Value | bool) -> Registers:
    """For each register, one of two truth values."""
    both = vector([x if isinstance(x, Value) else const(x, i1) for x in (false, true)])
    return Registers(((both,),)).take(list(map(int, pattern)))
