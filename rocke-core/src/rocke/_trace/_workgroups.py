"""Reductions across the workgroups of the grid, and across those of a cluster."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from rocke import tile
from rocke._trace._axes import Span
from rocke._trace._collectives import call, require_closed
from rocke._trace._elementwise import add, as_node, convert, floor_divide, maximum, multiply
from rocke._trace._explicit import as_explicit_tile
from rocke._trace._functions import as_tiles, axis_names, nodes_of
from rocke._trace._graph import Exchange, GridAxis, graph
from rocke._trace._nodes import Call, Node, Parameter, ancestors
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
    if combine is operator.add:  # which would put the tuples end to end
        return lambda a, b: tuple(map(operator.add, a, b))
    return combine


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
        ranks = graph().cluster if counter is graph().grid[-1].counter else 1
        tiles = floor_divide(add(graph().parameter(name), block * ranks - 1), block * ranks)
        tiles = multiply(maximum(convert(tiles, i32), 1), ranks)
        number, count = add(multiply(number, tiles), counter), multiply(count, tiles)
    return number, count


def reduce_grid(
    tiles: Tile | Sequence[Tile],
    over: str | Range | Span | Sequence[str | Range],
    combine: _Combine = operator.add,
) -> tuple[Any, Tile]:
    """Combines a tile, or a tuple of tiles, over the workgroups along some axes of the grid.

    It returns `(total, is_last)`. The last workgroup to arrive has the total, so use that under
    `if is_last:`. No workgroup waits, and the order is fixed, so every run gives the same bits.
    An empty axis still has one workgroup, with an empty tile, so a product over it gives zeros.
    A tile of 1 is a scalar, which cannot be empty, so the kernel then declines an empty axis.

    Args:
        combine: From two partial results to one. By default it adds, tile by tile.
    """
    active, nodes = graph(), [convert(x, widened(x.dtype)) for x in nodes_of(tiles)]
    names = axis_names(over.name if isinstance(over, Span) else over)
    known = [axis.name for axis in active.grid]
    if not names or not set(names) <= set(known):
        fail(f"this reduces along axes of the grid, {known}; not along {[*names]}")
    if active.cluster > 1 and known[-1] in names:
        fail(
            f"the clusters lie along {known[-1]!r}; use reduce_cluster(), or put another axis last"
        )
    if active.run and [*names] != known[-1:]:
        fail(f"with stream_k this reduces along the last axis, {known[-1]!r}; not {[*names]}")
    if active.block is not active.body:
        fail("every workgroup must reach reduce_grid() once, so call it outside loops and branches")
    for axis in (x for x in active.grid if x.name in names):
        if any(axis.name in edge.axes for each in nodes for edge in each.edges):
            fail(
                f"the tile ends where this workgroup's part of {axis.name!r} does; reduce it first"
            )
    both = _on_tiles(nodes, combine)
    place: Sequence[Node] = (
        active.run.share
        if active.run
        else (
            *_numbered([axis for axis in active.grid if axis.name in names]),
            *_numbered([axis for axis in active.grid if axis.name not in names]),
        )
    )
    memory = Parameter(name="workspace", dtype=global_ptr)  # type: ignore[arg-type]
    offset = Parameter(name=f"workspace_offset_{len(active.exchanges)}", dtype=i64)

    def emit(*values: Any) -> tuple[Any, ...]:
        base, start, *numbers = values[len(nodes) :]
        held, at = _in_one_layout(values[: len(nodes)]), base + start
        if active.run:
            total, is_last = tile.Share(*numbers).reduce(held, both, workspace=at)
        else:
            named = dict(zip(("part", "parts", "group", "groups"), numbers, strict=True))
            total, is_last = tile.reduce_across_workgroups(held, both, workspace=at, **named)
        return *total, is_last

    operands = *nodes, memory, offset, *place
    made = Call(name="reduce_grid", function=emit, operands=operands, is_pure=False)
    *results, is_last = call(made, [*((x.dtype, x.shape, x.edges) for x in nodes), (i1, {}, ())])
    size = tile.partial_bytes((each.shape, widened(each.dtype)) for each in nodes)
    active.exchanges.append(Exchange(names, size, is_last))
    return as_tiles(results), Tile(is_last)


def reduce_cluster(tiles: Tile | Sequence[Tile], combine: _Combine = operator.add) -> Any:
    """Combines a tile, or a tuple of tiles, along the last axis of `grid(..., cluster=n)`.

    All of the cluster's workgroups get the total. One cluster must cover the axis, so the kernel
    declines a longer one. On a target with no clusters, that is one tile.
    """
    active = graph()
    if not active.grid or active.run:
        fail("reduce_cluster() needs a grid(..., cluster=n) before it")
    name, block, counter = active.grid[-1]
    if counter in ancestors(*active.block.owners):
        fail(f"all of a cluster must get here, but this loop or branch depends on {name!r}")
    active.wholes[name] = min(covered := block * active.cluster, active.wholes.get(name, covered))
    nodes = [convert(x, widened(x.dtype)) for x in nodes_of(tiles)]
    both = _on_tiles(nodes, combine)

    def emit(*values: Any) -> _Tiles:
        return tile.reduce_across_cluster(_in_one_layout(values), both)

    made = Call(name="reduce_cluster", function=emit, operands=tuple(nodes), is_pure=False)
    return as_tiles(call(made, [(x.dtype, x.shape, x.edges) for x in nodes]))
