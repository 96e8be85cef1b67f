"""Functions that make tiles, or that take several along an axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rocke._trace import _collectives as collectives
from rocke._trace._axes import arange
from rocke._trace._elementwise import (
    as_node,
    broadcast,
    joint_edges,
    joint_shape,
    with_edges,
)
from rocke._trace._nodes import Node
from rocke._trace._tile import Range, Tile, axis_name, node, operand
from rocke._trace._types import DType, as_dtype
from rocke.ir import f32
from rocke.lang import where
from rocke.lang._tracer import fail


def full(value: Tile | float, *like: Tile, dtype: object = None, **axes: int) -> Tile:
    """That value, over the axes of some ranges or other tiles, and over any axes given by size."""
    for each in like:
        if isinstance(each, tuple | list | str | int | float | DType):
            fail(
                "a new tile takes ranges, sizes by name and a type by name, as in "
                f"zeros(m, d=64, dtype=f32) or full(1.0, m, n); not {each!r:.40}"
            )
    nodes = [node(each) for each in (*like, *(arange(**{x: size}) for x, size in axes.items()))]
    own = as_node(operand(value), None if dtype is None else as_dtype(dtype))
    spread = broadcast(own, joint_shape(each.shape for each in nodes))
    return Tile(with_edges(spread, joint_edges([own, *nodes])))


def zeros(*like: Tile, dtype: object = f32, **axes: int) -> Tile:
    """`zeros(m, n)` has the axes of those ranges, and `zeros(m, d=64)` one of 64 as well."""
    return full(0, *like, dtype=dtype, **axes)


def nodes_of(tiles: Tile | Sequence[Tile]) -> list[Node]:
    if isinstance(tiles, tuple | list) and len(tiles) < 2:
        fail("pass one tile by itself, or a tuple of two or more")
    return list(map(node, tiles if isinstance(tiles, tuple | list) else [tiles]))


def axis_names(axes: str | Range | Sequence[str | Range]) -> tuple[str, ...]:
    return tuple(map(axis_name, [axes] if isinstance(axes, str | Range) else axes))


def as_tiles(results: Iterable[Node]) -> Any:
    made = tuple(map(Tile, results))
    return made if len(made) > 1 else made[0]


def _neutral(nodes: Sequence[Node], neutral: Any) -> list[float]:
    values = list(neutral) if isinstance(neutral, tuple | list) else [neutral]
    if len(values) != len(nodes) or not all(isinstance(x, int | float) for x in values):
        fail(f"`neutral` is a number for each of the {len(nodes)} tiles, not {neutral!r}")
    return values


def reduce(
    tiles: Tile | Sequence[Tile],
    combine: Callable[[Any, Any], Any],
    over: str | Range | Sequence[str | Range],
    *,
    neutral: float | Sequence[float],
) -> Any:
    """Combines the elements of a tile, or of a tuple of tiles, along some axes, in any order.

    Args:
        combine: From two elements, or two tuples of them, to one more of the same types. It gets
            `rocke.lang` values, on which operators and the element-wise functions work.
        neutral: What changes no result. It stands in for the elements past an edge.
    """
    nodes, names = nodes_of(tiles), axis_names(over)
    return as_tiles(collectives.reduce(nodes, combine, names, _neutral(nodes, neutral)))


def scan(
    tiles: Tile | Sequence[Tile],
    combine: Callable[[Any, Any], Any],
    over: str | Range,
    *,
    reverse: bool = False,
    neutral: float | Sequence[float] | None = None,
) -> Any:
    """Each element combined with all those before it, by `combine(earlier, later)`.

    `combine` is as for `reduce`, but need only be associative. Only a reverse scan of a tile that
    may end early needs `neutral`.
    """
    nodes = nodes_of(tiles)
    values = [] if neutral is None else _neutral(nodes, neutral)
    return as_tiles(collectives.scan(nodes, combine, axis_name(over), reverse, values))


def sort(tiles: Tile | Sequence[Tile], over: str | Range, *, descending: bool = False) -> Any:
    """A tile in order along an axis; or a tuple of tiles, all in the order of the first.

    The sort is stable, and NaN is largest. `sort((x, n), n)` also gives where each element was.
    """
    results = collectives.sort(nodes_of(tiles), axis_name(over), descending=descending)
    return as_tiles(results)


def stack(**tiles: Sequence[Tile]) -> Tile:
    """`stack(i=(a, b))` has a new axis `i`, along which it is `a` and then `b`.

    `.merge("i", "k")` then puts them end to end along `k`, and `.merge("k", "i")` interleaves them.
    One part's edges cut the others too, so first give a part that may be shorter `.filled(value)`.
    """
    if len(tiles) != 1 or len(parts := next(iter(tiles.values()))) < 2:
        fail("stack takes one new axis, with two tiles or more, as in stack(i=(a, b))")
    (axis,), result = tiles, parts[0]
    if any(axis in node(part).shape for part in parts):
        fail(f"a tile already has the axis {axis!r}")
    place = arange(**{axis: len(parts)})
    for number, part in enumerate(parts[1:], 1):
        result = where(place == number, part, result)
    return result
