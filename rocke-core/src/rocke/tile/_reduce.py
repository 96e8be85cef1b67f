"""Reductions: in each thread's registers, then across lanes, then across waves."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, overload

from attrs import evolve

from rocke.lang import Value, const
from rocke.lang._lanes import CombineRows, Row, reduce_lanes
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, steps
from rocke.tile._convert import convert, in_plain_layout, relayout
from rocke.tile._registers import Registers
from rocke.tile._shared import Slot
from rocke.tile._subspace import bits_where, from_waves
from rocke.tile._tile import Tile, require_axis, require_tile

Combine = Callable[[Value, Value], Value]

_ONE_READ = 4
"""So many partial results are cheaper for each thread to read than for its lanes to share."""


@overload
def reduce(
    tile: Tile, combine: Combine, *, over: str | Sequence[str], initial: float | None = None
) -> Tile: ...
@overload
def reduce(
    tile: Sequence[Tile], combine: CombineRows, *, over: str | Sequence[str]
) -> tuple[Tile, ...]: ...
def reduce(
    tile: Any, combine: Any, *, over: str | Sequence[str], initial: float | None = None
) -> Any:
    """Combines the elements along an axis, or along several.

    `combine` is commutative and associative, and takes two vectors. For a tuple of tiles it takes
    two tuples of vectors, and gives one. The result is in `layout.onto(the other axes)`, and all
    who hold an element have the same bits. All the threads must take part.

    `initial` is a neutral value from which each thread starts. It lets `maximum` pass over NaN in
    a row that has nothing else.
    """
    tiles, combine = as_rows(tile, combine, "reduce")
    axes, original = require_axes(tiles[0].layout, over), tiles[0].layout
    result = original.onto(axis for axis in original.shape if axis not in axes)
    layout, held = in_plain_layout(tiles)
    if axes:
        layout, held = _within_waves(layout, held, combine, axes, initial)
        if layout.shape[axes[0]] > 1:
            gathered = _gathered(layout, axes[0])
            layout, held = _within_waves(gathered, convert(held, layout, gathered), combine, axes)
    held = convert(held, evolve(layout, shape=result.shape), result)
    reduced = held.in_chunks(min(tiles[0].width, 1 << len(result.register))).tiles(result)
    return reduced[0] if isinstance(tile, Tile) else reduced


def reduce_in_threads(tile: Tile, combine: Combine, *, over: str) -> Tile:
    """The part of `reduce` that needs no exchange. `over` keeps an element for each thread."""
    tiles, on_rows = as_rows(tile, combine, "reduce_in_threads")
    axes = require_axes(tile.layout, over)
    layout, held = _in_threads(*in_plain_layout(tiles), on_rows, axes)
    return held.tiles(layout)[0]


def reduce_across_waves(
    tile: Tile, combine: Combine, scratch: Slot, *, over: str
) -> tuple[Tile, Slot]:
    """`reduce` through a slot of the author's, which holds the result once for each wave."""
    tiles, on_rows = as_rows(tile, combine, "reduce_across_waves")
    axes = require_axes(tile.layout, over)
    layout, held = _within_waves(*in_plain_layout(tiles), on_rows, axes)
    gathered = from_waves(layout, steps(over, 1, layout.shape[over]))
    partial, scratch = relayout(held.tiles(layout)[0], gathered, scratch)
    return reduce(partial, combine, over=over), scratch


def require_axes(layout: Layout, over: str | Sequence[str]) -> tuple[str, ...]:
    axes = tuple(over) if isinstance(over, tuple | list) else (str(over),)
    for axis in axes:
        require_axis(layout, axis)
    if len(set(axes)) < len(axes):
        fail(f"{over!r} names an axis twice")
    return axes


def as_rows(
    tile: Tile | Sequence[Tile], combine: Callable[[Any, Any], Any], verb: str
) -> tuple[list[Tile], CombineRows]:
    """A tile or a tuple of them as a list, and `combine` as a checked function of tuples."""
    is_tuple = isinstance(tile, tuple | list) and len(tile) > 0
    given: Any = tile if is_tuple else [tile]

    def on_rows(a: Row, b: Row) -> Row:
        result = combine(a, b) if is_tuple else (combine(a[0], b[0]),)
        row = tuple(result) if isinstance(result, tuple | list) else (result,)
        if [getattr(value, "type", None) for value in row] != [value.type for value in a]:
            fail(f"the function of {verb} must give what it takes: {a}, not {row}")
        return row

    return [require_tile(each, verb) for each in given], on_rows


def _in_threads(
    layout: Layout,
    held: Registers,
    combine: CombineRows,
    axes: Sequence[str],
    initial: float | None = None,
) -> tuple[Layout, Registers]:
    result = _renumbered(layout, axes, layout.lane)
    terms: defaultdict[Point, list[int]] = defaultdict(list)
    for register, element in enumerate(layout.elements):
        terms[functools.reduce(Point.without, axes, element)].append(register)
    width = min(held.width, 1 << len(result.register))
    rows = [terms[element] for element in result.elements]
    columns = (zip(*rows[at : at + width], strict=True) for at in range(0, len(rows), width))
    return result, Registers(tuple(_fold(held, combine, list(each), initial) for each in columns))


def _fold(
    held: Registers, combine: CombineRows, columns: Sequence[tuple[int, ...]], initial: float | None
) -> Row:
    """In two chains side by side, which can be packed, or hide each other's latency."""
    width = len(columns[0])
    if len(columns) % 2:
        rows = [held.take(x, width).rows[0] for x in columns]
    else:
        pairs = map(operator.add, columns[::2], columns[1::2])
        both = functools.reduce(combine, (held.take(x, 2 * width).rows[0] for x in pairs))
        rows = list(Registers((both,)).in_chunks(width).rows)
    if initial is not None:
        rows.append(tuple(const(initial, value.type) for value in rows[0]))
    return functools.reduce(combine, rows)


def _renumbered(layout: Layout, axes: Sequence[str], lane: Sequence[Point]) -> Layout:
    """The first of `axes` counts those of these lanes, and of the waves, that differ in any."""

    def is_along(basis: Point) -> bool:
        return any(axis in basis for axis in axes)

    parts = 1 << sum(map(is_along, (*lane, *layout.wave)))
    part_bases = iter(steps(axes[0], 1, parts))
    lanes, waves = (
        [next(part_bases) if is_along(basis) else basis for basis in bases]
        for bases in (lane, layout.wave)
    )
    register = [basis for basis in layout.register if not is_along(basis)]
    shape = {**layout.shape, **dict.fromkeys(axes, 1), axes[0]: parts}
    return Layout(shape, register, lanes, waves)


def _within_waves(
    layout: Layout,
    held: Registers,
    combine: CombineRows,
    axes: Sequence[str],
    initial: float | None = None,
) -> tuple[Layout, Registers]:
    """Leaves the first of `axes` with one element for each wave along them."""
    layout, held = _in_threads(layout, held, combine, axes, initial)
    if mask := bits_where(axes[0] in basis for basis in layout.lane):
        copies = bits_where(not basis for basis in layout.lane)
        reduced = held.by_words(lambda row: reduce_lanes(row, combine, mask, copies))
        held = reduced.in_chunks(held.width)
    return _renumbered(layout, axes, [basis.without(axes[0]) for basis in layout.lane]), held


def _gathered(layout: Layout, axis: str) -> Layout:
    """The layout in which every wave has all the waves' partial results."""
    parts = list(steps(axis, 1, layout.shape[axis]))
    lane = list(layout.lane)
    if len(parts) > 1 and layout.shape[axis] * len(layout.elements) > _ONE_READ:
        lane = [parts.pop() if parts and not basis else basis for basis in lane]
    wave = [basis.without(axis) for basis in layout.wave]
    return evolve(layout, register=(*layout.register, *parts), lane=lane, wave=wave)
