"""Operations along an axis: reductions, scans, sorting and picking.

Elements past a tile's edges count for nothing, so each first gives them a neutral value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rocke import lang, tile
from rocke._trace._elementwise import (
    Operand,
    apply,
    as_node,
    both,
    broadcast,
    convert,
    equal,
    inside,
    joint_edges,
    joint_shape,
    less,
    mapped,
    maximum,
    minimum,
    node_of,
    rehearsal,
    select,
    with_edges,
)
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Call, Load, Map, Node, Shape, Variable
from rocke._trace._shapes import along, rename, require_axis, substituted
from rocke._trace._types import DType, Narrow, e8m0, held_as, promoted, widened
from rocke.ir import Scalar, f32, i1, i8, i16, i32, i64
from rocke.ir._types import with_element
from rocke.lang import Value
from rocke.lang._tracer import fail
from rocke.tile._lookup import look_up
from rocke.tile._sort import top_k_layout

Combine = Callable[[Any, Any], Any]
Kind = tuple[DType, Shape, Sequence[Affine]]
"""The type, the shape and the edges of a tile."""

_FEW_PICKS, _MOST_TABLE_BYTES = 8, 32 * 1024
"""`take` uses shared memory for more picks from each row, of a tile that is no larger."""

_KEEP_ZERO = {"copy": 1, "convert": 1, "abs": 1, "add": 2, "mul": 2, "fadd": 2, "fmul": 2}
"""The functions that give 0 if so many operands all are."""


def call(node: Call, kinds: Sequence[Kind]) -> list[Node]:
    """Adds it, and gives results of those kinds."""
    graph().add(node)
    for dtype, shape, edges in kinds:
        result = Variable(owner=node, dtype=dtype, shape=shape, edges=tuple(edges))
        node.results.append(graph().add(result, is_listed=False))
    return list(node.results)


def filled(node: Node, axes: Sequence[str], value: float) -> Node:
    """With `value` past its edges along those axes."""
    cutting = [edge for edge in node.edges if edge.axes.intersection(axes)]
    mask = inside(edge for edge in cutting if value != 0 or not is_zero_past(node, edge))
    return select(mask, node, as_node(value, node.dtype)) if mask else node


def is_zero_past(node: Node, edge: Affine) -> bool:
    """Whether it holds 0 there with no help, as a load does."""
    if isinstance(node, Map) and len(node.operands) == _KEEP_ZERO.get(node.name):
        return all(is_zero_past(operand, edge) for operand in node.operands)
    return isinstance(node, Load) and edge in node.edges and node.dtype != e8m0


def extreme(dtype: DType, *, highest: bool) -> float:
    scalar = widened(dtype)
    if scalar.kind == "float":
        return math.inf if highest else -math.inf
    if scalar == i1:
        return highest
    least = 0 if scalar.is_unsigned else -(1 << scalar.bits - 1)
    return least + highest * ((1 << scalar.bits) - 1)


def for_sums(node: Node) -> Node:
    """In at least 32 bits."""
    dtype = widened(node.dtype)
    return convert(node, dtype if dtype.bits >= 32 else f32 if dtype.kind == "float" else i32)


def _together(nodes: Sequence[Node], axes: Sequence[str]) -> tuple[list[Node], tuple[str, ...]]:
    """In one shape; and the axes, but for those of which the grid or a loop takes one element."""
    shape, edges = joint_shape(node.shape for node in nodes), joint_edges(nodes)
    alike = [with_edges(broadcast(convert(x, widened(x.dtype)), shape), edges) for x in nodes]
    kept = tuple(x for x in dict.fromkeys(axes) if x in shape or x not in graph().unit_axes)
    for axis in kept:
        require_axis(alike[0], axis)
    return alike, kept


def edges_without(edges: Sequence[Affine], axes: Sequence[str]) -> list[Affine]:
    """Those of the first element along each of the axes."""
    for axis in axes:
        edges = [substituted(edge, axis, Affine()) for edge in edges]
    return [edge for edge in dict.fromkeys(edges) if edge.tiles]


def require_closed(nodes: Sequence[Node], combine: Combine) -> None:
    """Fails unless `combine` gives elements of the types that it takes."""
    with rehearsal(graph().known_target) as vector:
        a, b = (tuple(vector(node.dtype) for node in nodes) for _ in "ab")
        given = combine(a, b) if len(nodes) > 1 else (combine(a[0], b[0]),)
        found = [getattr(x, "type", x) for x in given] if isinstance(given, Sequence) else given
        if found != [x.type for x in a]:
            wanted = ", ".join(str(node.dtype) for node in nodes)
            fail(f"the function that combines must give what it takes ({wanted}), not {given!r}")


def _combining(
    function: Callable[..., Any], nodes: Sequence[Node], combine: Combine, **options: Any
) -> Callable[..., Any]:
    """The explicit `function`, with that `combine`."""
    require_closed(nodes, combine)
    if len(nodes) > 1:
        return lambda *tiles: function(tiles, lambda x, y: tuple(combine(x, y)), **options)
    return lambda only: function(only, combine, **options)


def reduce(
    nodes: Sequence[Node],
    combine: Combine,
    axes: Sequence[str],
    neutral: Sequence[float],
    initial: float | None = None,
) -> list[Node]:
    alike, axes = _together(nodes, axes)
    if not axes:
        return alike if initial is None else [apply(combine, (alike[0], initial))]
    operands = tuple(filled(x, axes, value) for x, value in zip(alike, neutral, strict=True))
    shape = {axis: size for axis, size in alike[0].shape.items() if axis not in axes}
    function = _combining(tile.reduce, operands, combine, over=axes, initial=initial)
    edges = edges_without(alike[0].edges, axes)
    node = Call(name="reduce", function=function, operands=operands, over=axes)
    return call(node, [(x.dtype, shape, edges) for x in operands])


def extreme_of(node: Node, axes: Sequence[str], *, highest: bool) -> Node:
    """The maximum or the minimum. Narrow floats are compared in fp32, which is exact."""
    dtype = widened(node.dtype)
    if dtype == i1:
        return reduce([node], operator.or_ if highest else operator.and_, axes, [not highest])[0]
    function, wide = lang.maximum if highest else lang.minimum, for_sums(node)
    neutral = extreme(dtype, highest=not highest)
    if dtype.kind != "float":
        return convert(reduce([wide], function, axes, [neutral])[0], dtype)
    # It starts from the neutral value, or a row of NaN would give NaN only where it fills its tile.
    return reduce([wide], function, axes, [neutral], initial=neutral)[0]


def count(node: Node, axes: Sequence[str]) -> Operand:
    """How many of its elements exist along those axes."""
    sizes = {axis: node.shape[axis] for axis in _together([node], axes)[1]}
    cutting = [edge for edge in node.edges if edge.axes & sizes.keys()]
    if any(len(edge.tiles) > 1 or set(edge.tiles.values()) != {-1} for edge in cutting):
        ones = with_edges(broadcast(as_node(1), node.shape), node.edges)
        return reduce([ones], operator.add, axes, [0])[0]
    counts: dict[str, Operand] = dict(sizes)
    for edge in cutting:
        (axis,) = edge.axes
        counts[axis] = minimum(counts[axis], maximum(node_of(edge.scalar), 0))
    return functools.reduce(lambda a, b: apply(operator.mul, (a, b)), counts.values(), 1)


def scan(
    nodes: Sequence[Node], combine: Combine, axis: str, reverse: bool, neutral: Sequence[float]
) -> list[Node]:
    """Only a reverse scan meets the elements past an edge first, and so needs `neutral`."""
    alike, axes = _together(nodes, [axis])
    if not axes:
        return alike
    if reverse and any(axis in edge.axes for edge in alike[0].edges):
        if not neutral:
            fail(f"the tile may end early along {axis!r}, so a reverse scan needs `neutral=`")
        alike = [filled(x, axes, value) for x, value in zip(alike, neutral, strict=True)]
    function = _combining(tile.scan, alike, combine, over=axis, reverse=reverse)
    node = Call(name="scan", function=function, operands=tuple(alike), over=axes)
    return call(node, [(x.dtype, x.shape, x.edges) for x in alike])


def _ranked(node: Node, axis: str, *, descending: bool) -> Node:
    """With the elements past its edges last. They come later, so they lose a tie."""
    keys = convert(node, i32 if node.dtype == i1 else widened(node.dtype))
    require_axis(keys, axis)
    is_nan = widened(keys.dtype).kind == "float" and not descending
    return filled(keys, [axis], math.nan if is_nan else extreme(keys.dtype, highest=not descending))


def arg_extreme(node: Node, axis: str, *, highest: bool) -> Node:
    """The first place in the tile that has the maximum, or the minimum."""
    (keys,), axes = _together([for_sums(node)], [axis])
    if not axes:
        return broadcast(as_node(0), keys.shape)
    keys = filled(keys, axes, extreme(keys.dtype, highest=not highest))
    function = functools.partial(tile.argmax if highest else tile.argmin, over=axis)
    shape = {x: size for x, size in keys.shape.items() if x != axis}
    kinds = [(dtype, shape, edges_without(keys.edges, axes)) for dtype in (keys.dtype, i32)]
    return call(Call(name="argmax", function=function, operands=(keys,), over=axes), kinds)[1]


def _require_power_of_two(node: Node, axis: str) -> None:
    if require_axis(node, axis).bit_count() != 1:
        fail(f"sorting needs a tile of a power of two along {axis!r}, not of {node.shape[axis]}")


def sort(nodes: Sequence[Node], axis: str, *, descending: bool) -> list[Node]:
    (keys, *others), axes = _together(nodes, [axis])
    if not axes:
        return [keys, *others]
    _require_power_of_two(keys, axis)
    operands = _ranked(keys, axis, descending=descending), *others
    function = functools.partial(tile.sort, over=axis, descending=descending)
    node = Call(name="sort", function=function, operands=operands, over=axes)
    return call(node, [(x.dtype, x.shape, keys.edges) for x in operands])


def top_k(node: Node, axis: str, into: str, size: int, edges: Sequence[Affine]) -> list[Node]:
    """The `size` largest and their places, along an axis `into` that has those edges too.

    Those that a row is too short to have do not exist.
    """
    _require_power_of_two(node, axis)
    most, keys = 1 << (size - 1).bit_length(), _ranked(node, axis, descending=True)
    found = min(most, node.shape[axis])
    function = functools.partial(tile.top_k, k=found, over=axis)
    leaves = functools.partial(top_k_layout, k=found, over=axis)
    own = (substituted(edge, axis, along(axis, found)) for edge in keys.edges)
    cutting = [edge for edge in own if not _is_outrun(edge, axis, found)]
    kinds = [(dtype, {**keys.shape, axis: found}, cutting) for dtype in (keys.dtype, i32)]
    results = call(
        Call(name="top_k", function=function, leaves=leaves, operands=(keys,), over=(axis,)), kinds
    )
    if found < most:
        ending = Affine.of(found) - along(axis, most)
        longer = (resized(x, axis, most) for x in results)
        results = [with_edges(x, (*x.edges, ending)) for x in longer]
    more = [substituted(edge, into, along(into, most)) for edge in edges]
    more.append(Affine.of(size) - along(into, most))
    return [with_edges(x, (*x.edges, *more)) for x in (rename(y, {axis: into}) for y in results)]


def _is_outrun(edge: Affine, axis: str, count: int) -> bool:
    """Whether it is the end of a whole axis that has `count` elements, as it fills half its tile.

    The kernel then comes to rely on that, and spares its outputs a mask and their clearing.
    """
    active, end = graph(), edge + along(axis, count)
    for name, (block, _) in active.sizes.blocks.items():
        if 1 < count <= block // 2 and end == Affine.of(active.parameter(name)):
            active.least_sizes[name] = max(count, active.least_sizes.get(name, 0))
            return True
    return False


def resized(node: Node, axis: str, size: int) -> Node:
    """Its first elements along the axis, in a tile of just so many, which may be longer."""
    edges = [substituted(edge, axis, along(axis, size)) for edge in node.edges]
    return with_edges(take(node, axis, graph().coordinates(axis, size)), edges)


def bitcast(node: Node, dtype: DType) -> Node:
    if dtype == i1 or held_as(dtype).bits != held_as(node.dtype).bits:
        fail(f"{node.dtype} and {dtype} differ in size; convert with .to()")
    if isinstance(dtype, Narrow) and dtype.per_byte > 1:
        fail(f"a tile cannot hold {dtype}; declare the tensor as {dtype}")

    def function(value: Value) -> Value:
        return value.bitcast(with_element(value.type, held_as(dtype)))

    return mapped("bitcast", function, dtype, node)


def take(node: Node, axis: str, index: Operand) -> Node:
    """The elements at `index` along `axis`, or zeros where there is none.

    A few cost a reduction each, and many a trip through shared memory.
    """
    size, place = require_axis(node, axis), as_node(index)
    if promoted([place.dtype]).kind != "int":
        fail(f"an index is an integer, not {place.dtype}; convert it with .to(i32)")
    hidden = f"{axis}'"
    integers: dict[int, Scalar] = {8: i8, 16: i16, 32: i32, 64: i64}
    bits = rename(node, {axis: hidden})
    bits = bits if node.dtype == i1 else bitcast(bits, integers[held_as(node.dtype).bits])
    compared = math.prod(joint_shape([bits.shape, place.shape]).values())
    fits = node.size * max(held_as(node.dtype).bits, 8) // 8 <= _MOST_TABLE_BYTES
    if fits and min(size, compared // node.size) > _FEW_PICKS:
        result = _looked_up(bits, hidden, place)
    else:
        is_it = equal(graph().coordinates(hidden, size), place)
        (result,) = reduce([select(is_it, bits, False)], operator.or_, [hidden], [False])
    return result if node.dtype == i1 else bitcast(result, node.dtype)


def _looked_up(bits: Node, axis: str, place: Node) -> Node:
    """`take` of integers or truth values, through shared memory."""
    table = filled(convert(bits, i8) if bits.dtype == i1 else bits, [axis], 0)
    parts = (place.shape if x == axis else {x: n} for x, n in table.shape.items())
    shape = {x: n for part in parts for x, n in part.items()}
    is_inside = both(less(-1, place := convert(place, i64)), less(place, table.shape[axis]))
    index = broadcast(select(is_inside, convert(place, i32), -1), shape)
    node = Call(
        name="take", function=functools.partial(look_up, over=axis), operands=(table, index)
    )
    edges = edges_without(joint_edges([place, table]), [axis])
    return convert(call(node, [(table.dtype, index.shape, edges)])[0], bits.dtype)
