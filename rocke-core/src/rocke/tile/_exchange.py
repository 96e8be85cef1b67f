"""Operations in which threads exchange elements: reductions, and changes of layout."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from attrs import evolve

from rocke.lang import Value, current_target, lane_id, read_lane, vector
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, steps
from rocke.tile._banks import swizzled
from rocke.tile._global import coalesced, store_tile
from rocke.tile._shared import Slot, wait
from rocke.tile._tile import Tile, require_axis
from rocke.tile._view import TensorView

Combine = Callable[[Value, Value], Value]


def relayout(tile: Tile, layout: Layout, scratch: Slot) -> tuple[Tile, Slot]:
    """The same tile in another layout, by way of shared memory that can hold it."""
    bases = (*layout.register, *layout.lane, *layout.wave)
    units = (axis for basis in bases for axis in basis if basis == Point(**{axis: 1}))
    fastest = next(units, next(iter(layout.shape)))
    shared = swizzled(
        layout.shape, fastest, tile.dtype, current_target(), reads=[layout], writes=[tile.layout]
    )
    (stored,) = wait(scratch.fill(tile, shared))
    return stored.read(layout), stored.release()


def store_coalesced(view: TensorView, tile: Tile, scratch: Slot) -> Slot:
    """`store_tile`, by way of shared memory so that each wave writes whole rows."""
    tile, scratch = relayout(tile, coalesced(tile.layout.shape, view), scratch)
    store_tile(view, tile)
    return scratch


def reduce(tile: Tile, combine: Combine, *, over: str) -> Tile:
    """Combine the elements along an axis that each wave holds whole.

    `combine` is commutative. Every thread that held a part gets the result, with the same bits.
    """
    if any(basis[over] for basis in tile.layout.wave):
        fail(f"several waves share the axis {over!r}; use reduce_across_waves()")
    reduced = _reduce_within_waves(tile, combine, over)
    shape = {axis: extent for axis, extent in tile.layout.shape.items() if axis != over}
    return Tile(evolve(reduced.layout, shape=shape), reduced.chunks)


def reduce_in_threads(tile: Tile, combine: Combine, *, over: str) -> Tile:
    """The part of `reduce` that needs no exchange. `over` keeps an element for each thread."""
    layout = tile.layout
    require_axis(layout, over)
    if any(b[over] and b.without(over) for b in layout.register + layout.lane + layout.wave):
        fail(f"this layout mixes {over!r} with other axes; use relayout() first")
    result = _renumbered(layout, over, layout.lane)

    terms: defaultdict[Point, list[int]] = defaultdict(list)
    for element, register in {e: index for index, e in enumerate(layout.elements)}.items():
        terms[element.without(over)].append(register)
    width = min(tile.width, 1 << len(result.register))
    rows = [terms[element] for element in result.elements]
    columns = (zip(*rows[at : at + width], strict=True) for at in range(0, len(rows), width))
    return Tile(result, tuple(_fold(tile, combine, list(each)) for each in columns))


def reduce_across_waves(
    tile: Tile, combine: Combine, scratch: Slot, *, over: str
) -> tuple[Tile, Slot]:
    """`reduce` for any axis. `scratch` holds the result once for each wave along it."""
    partial = _reduce_within_waves(tile, combine, over)
    layout = partial.layout
    gathered = evolve(
        layout,
        register=(*layout.register, *steps(over, 1, layout.shape[over])),
        wave=[basis.without(over) for basis in layout.wave],
    )
    partial, scratch = relayout(partial, gathered, scratch)
    return reduce(partial, combine, over=over), scratch


def _fold(tile: Tile, combine: Combine, columns: Sequence[tuple[int, ...]]) -> Value:
    """In two chains side by side, which can be packed, or hide each other's latency."""
    if len(columns) % 2:
        return functools.reduce(combine, map(tile.registers, columns))
    pairs = map(operator.add, columns[::2], columns[1::2])
    both, width = functools.reduce(combine, map(tile.registers, pairs)), len(columns[0])
    return combine(both.pick(range(width)), both.pick(range(width, 2 * width)))


def _renumbered(layout: Layout, over: str, lane: Sequence[Point]) -> Layout:
    """With one element along `over` for each of these lanes and of the waves that differ in it."""
    parts = 1 << sum(over in basis for basis in (*lane, *layout.wave))
    part_bases = iter(steps(over, 1, parts))
    lanes, waves = (
        [next(part_bases) if over in basis else basis for basis in bases]
        for bases in (lane, layout.wave)
    )
    register = [basis for basis in layout.register if over not in basis]
    return Layout({**layout.shape, over: parts}, register, lanes, waves)


def _reduce_within_waves(tile: Tile, combine: Combine, over: str) -> Tile:
    """Leaves `over` with one element for each wave along it."""
    own = reduce_in_threads(tile, combine, over=over)

    def across_lanes(chunk: Value) -> Value:
        for bit, basis in enumerate(own.layout.lane):
            if over in basis:
                partner = lane_id() ^ 1 << bit
                chunk = combine(chunk, vector([read_lane(item, partner) for item in chunk]))
        return chunk

    result = _renumbered(own.layout, over, [basis.without(over) for basis in own.layout.lane])
    return Tile(result, tuple(map(across_lanes, own.chunks)))
