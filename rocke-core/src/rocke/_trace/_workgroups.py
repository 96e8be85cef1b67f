"""Reductions across the workgroups of the grid, and across those of a cluster."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from rocke import tile
from rocke._trace._collectives import call, require_closed
from rocke._trace._elementwise import add, as_node, convert, floor_divide, maximum, multiply
from rocke._trace._explicit import as_explicit_tile
from rocke._trace._functions import as_tiles, axis_names, nodes_of
from rocke._trace._graph import Exchange, GridAxis, graph
from rocke._trace._nodes import Call, Node, Parameter
from rocke._trace._tile import Range, Tile
from rocke._trace._types import widened
from rocke.ir import global_ptr, i1, i32, i64
from rocke.lang import elementwise
from rocke.lang._tracer import fail

_Combine = Callable[[Any, Any], Any]
_Tiles = tuple[tile.Tile, ...]


def _on_tiles(nodes: Sequence[Node], combine: _Combine) -> Callable[[_Tiles, _Tiles], _Tiles]:
    """`combine`, on tuples of explicit tiles. Each part of its result keeps that tile's axes."""
    if len(nodes) == 1:
        require_closed(nodes, combine)
        return lambda a, b: (elementwise(combine)(a[0], b[0]),)
    return lambda a, b: tuple(combine(a, b))


def _in_one_layout(values: Sequence[Any]) -> _Tiles:
    """So that the threads which hold an element of one tile hold the others' that go with it."""
    tiles = list(map(as_explicit_tile, values))
    largest = max((each.layout for each in tiles), key=lambda layout: len(layout.shape))
    fits = (each.layout.shape.items() <= largest.shape.items() for each in tiles)
    return tuple(
        tile.convert_layout(each, largest.onto(each.layout.shape)) if does else each
        for each, does in zip(tiles, fits, strict=True)
    )


def _numbered(axes: Sequence[GridAxis]) -> tuple[Node, Node]:
    """This workgroup's number among those along some axes, and how many they are."""
    number, count = as_node(0), as_node(1)
    for name, block, counter in axes:
        tiles = convert(floor_divide(add(graph().parameter(name), block - 1), block), i32)
        tiles = maximum(tiles, 1)
        number, count = add(multiply(number, tiles), counter), multiply(count, tiles)
    return number, count


def reduce_grid(
    tiles: Tile | Sequence[Tile],
    over: str | Range | Sequence[str | Range],
    combine: _Combine = operator.add,
) -> tuple[Any, Tile]:
    """Combines a tile, or a tuple of tiles, over the workgroups along some axes of the grid.

    It returns `(total, is_last)`. The last workgroup to arrive has the total, so use that under
    `if is_last:`. No workgroup waits, and the order is fixed, so every run gives the same bits.

    Args:
        combine: From two partial results to one. By default it adds.
    """
    active, nodes = graph(), [convert(x, widened(x.dtype)) for x in nodes_of(tiles)]
    names = axis_names(over)
    known = [axis.name for axis in active.grid]
    if not names or not set(names) <= set(known) or active.cluster > 1:
        fail(f"this reduces along axes of a grid with no clusters, {known}; not along {[*names]}")
    if active.block is not active.body:
        fail("every workgroup must reach reduce_grid() once, so call it outside loops and branches")
    for axis in (x for x in active.grid if x.name in names):
        if any(axis.name in edge.axes for each in nodes for edge in each.edges):
            fail(
                f"the tile ends where this workgroup's part of {axis.name!r} does; reduce it first"
            )
    both = _on_tiles(nodes, combine)
    part, parts = _numbered([axis for axis in active.grid if axis.name in names])
    group, groups = _numbered([axis for axis in active.grid if axis.name not in names])
    memory = Parameter(name="workspace", dtype=global_ptr)  # type: ignore[arg-type]
    offset = Parameter(name=f"workspace_offset_{len(active.exchanges)}", dtype=i64)

    def emit(*values: Any) -> tuple[Any, ...]:
        base, start, *numbers = values[len(nodes) :]
        named = dict(zip(("part", "parts", "group", "groups"), numbers, strict=True))
        held = _in_one_layout(values[: len(nodes)])
        total, is_last = tile.reduce_across_workgroups(held, both, workspace=base + start, **named)
        return *total, is_last

    operands = *nodes, memory, offset, part, parts, group, groups
    made = Call(name="reduce_grid", function=emit, operands=operands, is_pure=False)
    *results, is_last = call(made, [*((x.dtype, x.shape, x.edges) for x in nodes), (i1, {}, ())])
    size = tile.partial_bytes((each.shape, widened(each.dtype)) for each in nodes)
    active.exchanges.append(Exchange(names, size, is_last))
    return as_tiles(results), Tile(is_last)


def reduce_cluster(tiles: Tile | Sequence[Tile], combine: _Combine = operator.add) -> Any:
    """Combines a tile, or a tuple of tiles, over the workgroups of `grid(..., cluster=n)`.

    They must all get here, and all get the total. With a cluster of 1, it is what they pass.
    """
    nodes = [convert(x, widened(x.dtype)) for x in nodes_of(tiles)]
    both = _on_tiles(nodes, combine)

    def emit(*values: Any) -> _Tiles:
        return tile.reduce_across_cluster(_in_one_layout(values), both)

    made = Call(name="reduce_cluster", function=emit, operands=tuple(nodes), is_pure=False)
    return as_tiles(call(made, [(x.dtype, x.shape, x.edges) for x in nodes]))
