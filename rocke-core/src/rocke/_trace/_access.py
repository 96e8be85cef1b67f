"""From the indices of a tensor to the node of an access: which are ranges, and how wide it is."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence, Set
from typing import Any

from rocke._trace._elementwise import both, inside, joint_edges, joint_shape, node_of
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Coordinates, Load, Map, Node, Storage
from rocke.ir import i1
from rocke.lang._tracer import fail
from rocke.layout import span


def range_axis(index: Node) -> str | None:
    """The axis along which it counts up by 1 from a scalar, if that is all that it does."""
    match list(Affine.of(index).tiles.items()):
        case [(Coordinates(shape=shape), 1)]:
            return next(iter(shape))
    return None


def _runs(form: Affine, vector: int) -> tuple[str, Node] | None:
    """If it gathers aligned runs of at most `vector` neighbours: their axis, and their starts.

    The tensor's size is a multiple of its vector, so such a run lies wholly inside it or outside.
    """
    for term in form.tiles:
        if isinstance(term, Coordinates):
            ((along, length),), first = term.shape.items(), form - Affine.of(term)
            is_aligned = not (vector % length or first.multiple % length)
            if is_aligned and first.tiles and along not in first.axes:
                return along, node_of(first)
    return None


def _limited_axis(edge: Affine | None) -> str | None:
    """The axis of which it keeps a first part, if that is all that it does."""
    match list(edge.tiles.items()) if edge else []:
        case [(Coordinates(shape=shape), -1)]:
            return next(iter(shape))
    return None


def _conjuncts(mask: Node) -> Iterator[Node]:
    if isinstance(mask, Map) and (mask.name, mask.dtype, len(mask.operands)) == ("and_", i1, 2):
        for part in mask.operands:
            yield from _conjuncts(part)
    else:
        yield mask


def own_edge(axis: str, index: Node) -> Affine:
    """The edge that the size of a tensor's axis puts on its index."""
    return Affine.of(graph().parameter(axis)) - Affine.of(index)


def _positions(tile: Node, axis: str) -> set[Affine]:
    """The starts of the grid's and the loops' tiles along that axis, which it was computed from."""
    starts, seen, left = set[Affine](), {tile}, [tile]
    while left:
        node = left.pop()
        if isinstance(node, Load):
            starts |= {Affine.of(node.starts[x]) for x, own in node.ranges.items() if own == axis}
        elif range_axis(node) == axis:
            starts.add(Affine.of(node).scalar)
        elif isinstance(node, Map):
            left += (fresh := {x for x in node.operands if axis in x.shape} - seen)
            seen |= fresh
    return starts & graph().positions.keys()


def require_distinct_names(a: Node, b: Node, over: str | None = None) -> None:
    """Fails if two tiles of one axis, such as queries and keys, would be paired off by its name."""
    for axis in (x for x in a.shape if x in b.shape and x != over):
        first, second = _positions(a, axis), _positions(b, axis)
        if first and second and not first & second:
            fail(
                f"these are two different tiles of {axis!r}, and would be matched element by "
                f"element; to meet every pair, rename one's range, as in j = j.rename({axis}='j')"
            )


def _ends_in_the_grids_tile(tensor: Storage, index: Node) -> bool:
    """Whether its last axis is the fastest, and has the grid's own range as this index."""
    active = graph()
    sweep, own = active.sweeps.get(index), [(x.name, x.counter) for x in active.grid]
    is_last = tensor.fastest == tensor.axes[-1]
    return is_last and sweep is not None and (tensor.fastest, sweep.counter) in own


def access_fields(
    tensor: Storage, indices: Sequence[Node], mask: Node | None, positions: Set[str]
) -> dict[str, Any]:
    """The fields of an `Access`, but for its `dtype` and its `sweeps`.

    Args:
        positions: The axes along which it starts at a tile of the grid or of a loop.
    """
    starts, ranges, gathers, implied, unchecked = {}, dict[str, str](), {}, set(), set()
    for axis, index in zip(tensor.axes, indices, strict=True):
        form, along = Affine.of(index), range_axis(index)
        implied.add(edge := own_edge(axis, index))
        if form.tiles and not (along and form.is_natural and along not in ranges.values()):
            gathers[axis] = index
            run = _runs(form, tensor.vector) if axis == tensor.fastest else None
            if run and sum(run[0] in each.shape for each in indices) == 1:
                (ranges[axis], gathers[axis]), starts[axis] = run, node_of(Affine())
                unchecked.add(axis)
            continue
        starts[axis] = node_of(form.scalar)
        if along:
            ranges[axis] = along
        is_whole = axis in positions and not edge.scalar.multiple % index.shape.get(along or "", 1)
        if is_whole or (form.is_natural and not edge.least.terms and edge.least.constant > 0):
            unchecked.add(axis)

    tests = list(_conjuncts(mask)) if mask else []
    edges = joint_edges([*indices, *tests])
    stated = [x.positive for x in tests if x.positive and _limited_axis(x.positive)]
    cutting = [edge for edge in dict.fromkeys([*edges, *stated]) if edge not in implied]
    limits = [(axis, node_of(x.scalar)) for x in cutting if (axis := _limited_axis(x) or "")]
    rest = [test for test in tests if not _limited_axis(test.positive)]
    rest += filter(None, [inside(edge for edge in cutting if not _limited_axis(edge))])
    shape = joint_shape(node.shape for node in (*indices, *tests))

    width, uncut_width, along = 1, 1, ranges.get(tensor.fastest)
    if along and not any(along in node.shape for node in (*gathers.values(), *rest)):
        bounds = [starts[tensor.fastest], *(count for axis, count in limits if axis == along)]
        most = math.gcd(span(shape[along]), *(Affine.of(bound).multiple for bound in bounds))
        width = uncut_width = math.gcd(tensor.vector, most)
        if tensor.aligned > tensor.vector and _ends_in_the_grids_tile(tensor, indices[-1]):
            uncut_width = math.gcd(tensor.aligned, most)
    return {
        "tensor": tensor,
        "shape": shape,
        "edges": edges,
        "starts": starts,
        "ranges": ranges,
        "gathers": gathers,
        "trusted": frozenset(positions),
        "unchecked": frozenset(unchecked),
        "limits": limits,
        "mask": functools.reduce(both, rest) if rest else None,
        "width": width,
        "uncut_width": uncut_width,
    }
