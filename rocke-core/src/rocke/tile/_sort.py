"""Sorting and top-k, by bitonic networks.

What is sorted is a *rank*: an element's key above its tag, in one integer or two. No two ranks are
equal, so the sort is stable, and it does not matter where an element starts. So the network is free
to put its busiest bits in the registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from rocke.ir import Vector, i32, i64
from rocke.lang import Value, const
from rocke.lang._lanes import Row, choose, lane_pair
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, span, steps
from rocke.tile._convert import convert, convert_layout, in_plain_layout
from rocke.tile._keys import Order
from rocke.tile._registers import Registers, flags
from rocke.tile._rounds import per_thread
from rocke.tile._subspace import bits_where, from_waves, plain, remapped
from rocke.tile._tile import Tile, require_axis, require_tile

_STEP_COSTS = {"register": 1, "lane": 2, "wave": 4}
"""Roughly, in instructions for each word, of comparing across a bit that lies there."""


def sort(keys: Tile, *others: Tile, over: str, descending: bool = False) -> tuple[Tile, ...]:
    """`keys` sorted along an axis, and `others` moved with them, all in the layout of `keys`.

    The sort is stable. NaN is the largest key, and comes back with its sign but not its payload;
    -0 equals 0. The extent must be a power of two. All the threads must take part.
    """
    require_axis(layout := require_tile(keys, "sort").layout, over)
    if (extent := layout.shape[over]) != span(extent):
        fail(f"sort needs a power of two along {over!r}, not {extent}; pad the tile to one")
    others = tuple(convert_layout(require_tile(other, "sort"), layout) for other in others)
    values, _, *moved = _first(keys, others, over, extent, descending, layout)
    return values, *moved


def top_k(tile: Tile, k: int, *, over: str) -> tuple[Tile, Tile]:
    """The k largest elements along an axis, the largest first, and their i32 indices.

    Ties go to the lower index, and NaN is the largest. k is a power of two. The threads that
    held a row have its results, wherever the network leaves them. All the threads must take part.
    """
    require_axis(layout := require_tile(tile, "top_k").layout, over)
    extent = layout.shape[over]
    if not isinstance(k, int) or not 0 < k <= extent or k != span(k):
        fail(f"k must be a power of two of at most {extent}, the extent along {over!r}, not {k!r}")
    values, indices = _first(tile, (), over, k, True, top_k_layout(layout, k, over=over))
    return values, indices


def top_k_layout(layout: Layout, k: int, *, over: str) -> Layout:
    """The layout of `top_k`'s results, for a tile in this one."""
    label = _labels(_padded(plain(layout), over), over, k)
    return remapped(_padded(layout, over), over, k, lambda at: label(at) % k)


def _first(
    tile: Tile, others: Sequence[Tile], over: str, k: int, descending: bool, result: Layout
) -> list[Tile]:
    """The values, the indices and the others of the first k elements in order."""
    order, width = Order(tile.dtype), min(tile.width, 1 << len(result.register))
    ranks = _Ranks(order.key_bits, (2 * tile.layout.shape[over] - 1).bit_length())
    keys, tags = order.encode(tile, over)
    packed = Tile.lift(ranks.pack, [~keys if descending else keys, tags], slice(0))
    layout, held = in_plain_layout([*packed, *others])
    padded = _padded(layout, over)
    if padded != layout:
        held = _with_padding(held, layout, padded)

    relabelled = remapped(padded, over, padded.shape[over], _labels(padded, over, k))
    network = _Network(relabelled, held, over, len(packed))
    network.keep_first(k)
    found = convert(network.held, network.layout, result).in_chunks(width).tiles(result)
    keys, tags = Tile.lift(ranks.unpack, found[: len(packed)], slice(0))
    values = (~keys if descending else keys).map(order.number, tags)
    return [values, tags >> 1, *found[len(packed) :]]


@frozen
class _Ranks:
    """How a key and a tag of so many bits are packed."""

    key_bits: int
    tag_bits: int

    def pack(self, key: Value, tag: Value) -> Row:
        if self.key_bits + self.tag_bits <= 32:
            return (key << self.tag_bits | tag,)
        return (key.to(i64) << 32 | tag.to(i64),) if key.dtype == i32 else (key, tag)

    def unpack(self, *rank: Value) -> Row:
        if len(rank) == 2:
            return rank
        shift = self.tag_bits if rank[0].dtype == i32 else 32
        return (rank[0] >> shift).to(i32), (rank[0] & (1 << shift) - 1).to(i32)


def _padded(layout: Layout, over: str) -> Layout:
    """With further registers, which round an extent such as 96 up to a power of two."""
    extent = layout.shape[over]
    whole = 1 << (extent - 1).bit_length()
    register = layout.register + steps(over, span(extent), whole)
    return evolve(layout, shape={**layout.shape, over: whole}, register=register)


def _with_padding(held: Registers, layout: Layout, padded: Layout) -> Registers:
    """The further registers get a rank that comes after all the others."""
    types = (Vector(value.dtype, held.width) for value in held.rows[0])
    last = tuple(const((1 << type.element.bits - 1) - 1, type) for type in types)
    register = {element: index for index, element in enumerate(layout.elements)}
    indices = [register.get(element, held.count) for element in padded.elements]
    return Registers((*held.rows, last)).take(indices)


def _labels(layout: Layout, over: str, k: int) -> Callable[[int], int]:
    """Puts the bits of a coordinate along `over` in the order that makes the network cheapest."""
    registers, lanes, waves = (
        [(kind, basis[over]) for basis in getattr(layout, kind) if over in basis]
        for kind in _STEP_COSTS
    )
    low = k.bit_length() - 1

    def arranged(count: int) -> list[tuple[str, int]]:
        first = [*registers[:count], *lanes, *registers[count:], *waves][:low]
        return first + [bit for bit in (*registers, *lanes, *waves) if bit not in first]

    def cost(bits: Sequence[tuple[str, int]]) -> float:
        merges = [0, *itertools.accumulate(_STEP_COSTS[kind] for kind, _ in bits[:low])]
        total, share = float(sum(merges)), 1.0
        for kind, _ in bits[low:]:
            share /= 2 if kind == "register" else 1
            total += share * (_STEP_COSTS[kind] + merges[-1])
        return total

    best = min(map(arranged, range(len(registers) + 1)), key=cost)
    return lambda at: bits_where(at & old for _, old in best)


class _Network:
    """Rows that begin with a rank of `words` integers, in a plain layout."""

    def __init__(self, layout: Layout, held: Registers, over: str, words: int) -> None:
        self.layout, self.held = layout, held.take(range(held.count))
        self._over, self._words = over, words

    def keep_first(self, k: int) -> None:
        """Sorts runs of k, up and down in turn. The minima of two such runs are bitonic."""
        for bit in range(1, k.bit_length()):
            self._merge(1 << bit)
        while (extent := self.layout.shape[self._over]) > k:
            first, second, _ = self._pairs(k)
            self.held = first.map(lambda a, b: choose(self._precedes(b, a), b, a), second)
            self.layout = remapped(
                self.layout, self._over, extent // 2, lambda at: at % k | at // (2 * k) * k
            )
            self._merge(k)

    def _merge(self, size: int) -> None:
        """Sorts bitonic runs of that size, the odd ones downwards."""
        for bit in reversed(range(size.bit_length() - 1)):
            self._exchange(1 << bit, size)

    def _exchange(self, distance: int, size: int) -> None:
        def kept(a: Row, b: Row, is_turned: Row) -> Row:
            return choose(self._precedes(b, a) ^ is_turned[0], b, a)

        def swapped(a: Row, b: Row, is_turned: Row) -> Row:
            swaps = self._precedes(b, a) ^ is_turned[0]
            return choose(swaps, b, a) + choose(swaps, a, b)

        first, second, order = self._pairs(distance)
        if order is None:
            turned = self._parities(distance | size, range(first.count))
            self.held = first.map(kept, second, turned)
            return
        both = first.map(swapped, second, self._parities(size, order[: first.count]))
        self.held = Registers.joined(both.split(2), order)

    def _pairs(self, distance: int) -> tuple[Registers, Registers, list[int] | None]:
        """The two elements of each pair so far apart, and their registers if a thread has both."""
        layout, held, unit = self.layout, self.held, Point(**{self._over: distance})
        if unit in layout.lane:
            bit, copies = 1 << layout.lane.index(unit), bits_where(not x for x in layout.lane)
            first, second = zip(*(lane_pair(row, bit, copies) for row in held.rows), strict=True)
            return Registers(first), Registers(second), None
        is_own = unit in layout.register
        if not is_own:
            layout = from_waves(layout, [unit])
            held = convert(held, self.layout, layout)
        bit = 1 << layout.register.index(unit)
        low = [index for index in range(held.count) if not index & bit]
        high = [index | bit for index in low]
        return held.take(low), held.take(high), low + high if is_own else None

    def _parities(self, mask: int, registers: Sequence[int]) -> Registers:
        """Whether these registers' coordinates have an odd number of the bits in `mask`."""

        def parity(point: Point) -> int:
            return (point[self._over] & mask % self.layout.shape[self._over]).bit_count() % 2

        own = per_thread(list(map(parity, self.layout.lane + self.layout.wave))) != 0
        return flags([bool(parity(self.layout.elements[x])) for x in registers], own, ~own)

    def _precedes(self, a: Row, b: Row) -> Value:
        if self._words == 1:
            return a[0] < b[0]
        return (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1])
