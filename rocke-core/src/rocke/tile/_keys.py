"""Numbers as integers that order as NumPy orders them, for `argmax` and for sorting.

A *key* is the same for 0 and -0, and for every NaN, whose key is the largest. A *tag* is twice an
element's index, plus the sign that a float's key has lost. The two give the number back.
"""

from __future__ import annotations

import functools

from attrs import frozen

from rocke.ir import Scalar, Vector, bf16, i16, i32, i64
from rocke.lang import Value, const, maximum, minimum, vector, where
from rocke.layout import Layout
from rocke.tile._reduce import reduce, require_axes
from rocke.tile._rounds import per_thread
from rocke.tile._tile import Tile, require_tile

_INTEGERS = {16: i16, 32: i32, 64: i64}
_FRACTION_BITS = {16: 10, 32: 23, 64: 52}


def argmax(tile: Tile, *, over: str) -> tuple[Tile, Tile]:
    """The largest elements along an axis, and their i32 indices, in `reduce`'s layout.

    Of equals it finds the first, and a NaN beats every number. All the threads must take part.
    """
    return _extreme(require_tile(tile, "argmax"), over, is_negated=False)


def argmin(tile: Tile, *, over: str) -> tuple[Tile, Tile]:
    """`argmax` for the smallest elements. Here too a NaN beats every number."""
    return _extreme(require_tile(tile, "argmin"), over, is_negated=True)


def _extreme(tile: Tile, over: str, *, is_negated: bool) -> tuple[Tile, Tile]:
    """Two reductions of one word take fewer instructions than one of pairs."""
    (axis,) = require_axes(tile.layout, [over])
    order = Order(tile.dtype, is_negated)
    keys, tags = order.encode(tile, axis)
    best = reduce(keys, maximum, over=axis)
    tag = reduce(where(keys == best, tags, 2**31 - 1), minimum, over=axis)
    return best.map(order.number, tag), tag >> 1


@frozen
class Order:
    """Keys of one type. Where `is_negated`, larger numbers have smaller keys, but for NaN."""

    dtype: Scalar
    is_negated: bool = False

    def encode(self, tile: Tile, axis: str) -> tuple[Tile, Tile]:
        """The keys, in i32 or i64, and the tags."""
        tags = _doubled_indices(tile.layout, axis, tile.width)
        if self.dtype.kind == "float":
            tags |= tile.map(lambda chunk: (self._bits(chunk) < 0).to(i32))
        return tile.map(self._key), tags

    def number(self, key: Value, tag: Value) -> Value:
        type = Vector(self.dtype, key.length)
        if self.dtype.kind == "float":
            integer = _INTEGERS[self.dtype.bits]
            return (abs(key).to(integer) | tag.to(integer) << self.dtype.bits - 1).bitcast(type)
        key = ~key if self.is_negated else key
        return key.to(self.dtype) if self.dtype.bits < 32 else (key ^ self._bias).bitcast(type)

    @property
    def key_bits(self) -> int:
        """A signed integer of so many bits holds any key."""
        return self.dtype.bits + (self.dtype.bits < 32 and self.dtype.kind != "float")

    @property
    def _bias(self) -> int:
        """What moves an unsigned integer into the signed range."""
        return -(1 << self.dtype.bits - 1) if self.dtype.is_unsigned else 0

    def _bits(self, chunk: Value) -> Value:
        bits = chunk.bitcast(Vector(_INTEGERS[self.dtype.bits], chunk.length))
        return bits.to(i32) if self.dtype.bits < 32 else bits

    def _key(self, chunk: Value) -> Value:
        if self.dtype.kind != "float":
            key = chunk.to(i32) if self.dtype.bits < 32 else self._bits(chunk) ^ self._bias
            return ~key if self.is_negated else key
        bits, largest = self._bits(chunk), (1 << self.dtype.bits - 1) - 1
        fraction = 7 if self.dtype == bf16 else _FRACTION_BITS[self.dtype.bits]
        size, is_below = bits & largest, bits >= 0 if self.is_negated else bits < 0
        is_nan = size > largest >> fraction << fraction
        return where(is_nan, largest, where(is_below, -size, size))


def _doubled_indices(layout: Layout, axis: str, width: int) -> Tile:
    own = per_thread([2 * basis[axis] for basis in layout.lane + layout.wave])
    indices = [2 * element[axis] for element in layout.elements]
    groups = (tuple(indices[at : at + width]) for at in range(0, len(indices), width))
    steps = functools.cache(lambda group: vector([const(x, i32) for x in group]))
    chunks = (steps(tuple(x ^ group[0] for x in group)) ^ (own ^ group[0]) for group in groups)
    return Tile(layout, tuple(chunks))
