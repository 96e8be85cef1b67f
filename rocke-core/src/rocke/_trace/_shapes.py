"""Gives a tile's elements other axes: renaming, splitting and merging. No element moves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from rocke._errors import choices
from rocke._trace._elementwise import floor_divide, maximum, minimum, modulo, node_of
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Coordinates, Node, Relabel, Shape
from rocke.ir import i32, i64
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point


def require_axis(node: Node, axis: str) -> int:
    """Its extent along that axis."""
    if axis not in node.shape:
        unit = "a range of size 1 is a scalar, so take 2 or more; or " * (axis in graph().unit_axes)
        fail(f"the tile has no axis {axis!r}; {unit}{choices(axis, node.shape)}")
    return node.shape[axis]


def along(axis: str, size: int) -> Affine:
    return Affine.of(graph().coordinates(axis, size))


def substituted(form: Affine, axis: str, value: Affine) -> Affine:
    """With `value` in place of the coordinate along `axis`."""
    for term, times in form.tiles.items():
        if axis in term.shape:
            form += (value - Affine.of(term)) * times
    return form


def coarsened(edge: Affine, axis: str, size: int, group: int) -> Affine:
    """The edge for groups along `axis`, of which one exists if its first element does."""
    if edge.axes != {axis} or set(edge.tiles.values()) != {-1}:
        return substituted(edge, axis, along(axis, size // group) * group)
    return _ceil_divided(edge.scalar, group) - along(axis, size // group)


def remapped(layout: Layout, shape: Shape, move: Callable[[Point], Mapping[str, int]]) -> Layout:
    dimensions = layout.register, layout.lane, layout.wave
    register, lane, wave = ([Point(**move(basis)) for basis in bases] for bases in dimensions)
    return Layout(shape, register, lane, wave)


def _split_shape(shape: Shape, axis: str, inner: str, size: int) -> Shape:
    parts = {axis: shape[axis] // size, inner: size}
    return {x: n for old in shape for x, n in (parts if old == axis else {old: shape[old]}).items()}


def _merged_shape(shape: Shape, axis: str, inner: str, size: int) -> Shape:
    return {x: n * size if x == axis else n for x, n in shape.items() if x != inner}


def _split(layout: Layout, axis: str, inner: str, size: int) -> Layout:
    shape = _split_shape(layout.shape, axis, inner, size)
    return remapped(
        layout, shape, lambda at: {**at, axis: at[axis] // size, inner: at[axis] % size}
    )


def _merged(layout: Layout, axis: str, inner: str, size: int) -> Layout:
    shape = _merged_shape(layout.shape, axis, inner, size)
    return remapped(layout, shape, lambda at: {**at, axis: at[axis] * size + at[inner], inner: 0})


def _relabelled(
    node: Node,
    shape: Shape,
    forward: Callable[[Layout], Layout],
    backward: Callable[[Layout], Layout],
    rewrite: Callable[[Affine], Affine | None],
    edges: Iterable[Affine] | None = None,
) -> Node:
    """`rewrite` puts a form of the old coordinates in the new, and by default the edges too."""
    edges = tuple(filter(None, map(rewrite, node.edges)) if edges is None else edges)
    result = Relabel(
        operands=(node,), dtype=node.dtype, shape=shape, forward=forward, backward=backward
    )
    result.edges, form = edges, Affine.of(node)
    if node.dtype in (i32, i64) and all(isinstance(term, Coordinates) for term in form.tiles):
        result.affine = rewrite(form)
    return graph().add(result)


def rename(node: Node, names: Mapping[str, str]) -> Node:
    units = {old for old in names if old in graph().unit_axes and old not in node.shape}
    graph().unit_axes.update(names[old] for old in units)
    if not (names := {old: new for old, new in names.items() if old not in units}):
        return node
    sizes = {old: require_axis(node, old) for old in names}
    shape = {names.get(axis, axis): size for axis, size in node.shape.items()}
    if len(shape) < len(node.shape):
        fail(f"renaming {list(node.shape)} by {dict(names)} gives two axes one name")

    def rewrite(form: Affine) -> Affine:
        moved = ((axis, n) for term, n in form.tiles.items() for axis in term.shape.keys() & names)
        steps = ((along(names[x], sizes[x]) - along(x, sizes[x])) * n for x, n in moved)
        return sum(steps, form)

    back = {new: old for old, new in names.items()}
    return _relabelled(node, shape, lambda x: x.renamed(names), lambda x: x.renamed(back), rewrite)


def split(node: Node, axis: str, inner: str, size: int) -> Node:
    """`axis` then counts groups of `size` neighbours, and `inner` the elements of each."""
    extent = require_axis(node, axis)
    if inner in node.shape:
        fail(f"the tile already has an axis {inner!r}")
    if type(size) is not int or size < 1 or size.bit_count() != 1 or extent % size:
        fail(f"{extent} along {axis!r} splits by a power of two that divides it, not by {size!r}")
    there, back = (functools.partial(f, axis=axis, inner=inner, size=size) for f in _BOTH_WAYS)
    position = along(axis, extent // size) * size + along(inner, size)
    shape = _split_shape(node.shape, axis, inner, size)
    return _relabelled(node, shape, there, back, lambda x: substituted(x, axis, position))


def merge(node: Node, axis: str, inner: str) -> Node:
    """The inverse of `split`."""
    count, size = require_axis(node, axis), require_axis(node, inner)
    if size.bit_count() != 1 or axis == inner:
        fail(f"the inner axis of a merge is another, of a power of two; {inner!r} has {size}")
    outer_term, inner_term = graph().coordinates(axis, count), graph().coordinates(inner, size)
    position = along(axis, count * size)

    def parts(form: Affine) -> tuple[int, int, Affine]:
        outer, step = (form.tiles.get(term, 0) for term in (outer_term, inner_term))
        return outer, step, form - Affine.of(outer_term) * outer - Affine.of(inner_term) * step

    def rewrite(form: Affine) -> Affine | None:
        outer, step, rest = parts(form)
        if size == 1:
            return rest + position * outer
        return rest + position * step if count == 1 or outer == step * size else None

    def moved(edge: Affine) -> Affine:
        if same := rewrite(edge):
            return same
        outer, step, rest = parts(edge)
        if outer < step * size < 0 and not rest.tiles:  # Each group has lost its last elements.
            room = maximum(node_of(rest), 0)
            last = _ceil_divided(Affine.of(modulo(room, -outer)), -step)
            groups = Affine.of(floor_divide(room, -outer))
            return groups * size + Affine.of(minimum(node_of(last), size)) - position
        if step or any(times % outer for times in rest.tiles.values()):
            fail(f"the tile may end early along {inner!r}, so that cannot be a merge's inner axis")
        return _ceil_divided(rest, -outer) * size - position

    # An edge that lies beyond another cuts nothing, and may not be one that can be merged.
    edges = [x for x in node.edges if not any(x != y and (x - y).is_natural for y in node.edges)]
    back, there = (functools.partial(f, axis=axis, inner=inner, size=size) for f in _BOTH_WAYS)
    shape = _merged_shape(node.shape, axis, inner, size)
    return _relabelled(node, shape, there, back, rewrite, map(moved, edges))


def _ceil_divided(form: Affine, divisor: int) -> Affine:
    """The divisor must divide the factors of its terms that have axes."""
    if divisor == 1:
        return form
    groups = floor_divide(node_of(form.scalar + (divisor - 1)), divisor)
    if form.scalar.terms and not form.scalar.multiple % divisor:
        groups.multiple = form.scalar.multiple // divisor
    count = Affine.of(groups)
    return sum((Affine.of(term) * (n // divisor) for term, n in form.tiles.items()), count)


_BOTH_WAYS = _split, _merged
