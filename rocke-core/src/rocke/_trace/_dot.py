"""The matrix product of two tiles, along an axis that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rocke._dtypes import dtype_name
from rocke._trace._access import require_distinct_names
from rocke._trace._collectives import edges_without, filled, for_sums
from rocke._trace._elementwise import (
    convert,
    equal,
    joint_edges,
    joint_shape,
    original,
    select,
    with_edges,
)
from rocke._trace._graph import graph
from rocke._trace._nodes import Dot, Node
from rocke._trace._shapes import merge, require_axis
from rocke._trace._tile import Range, Tile, axis_name, node
from rocke._trace._types import DType, Narrow, e8m0
from rocke.ir import bf16, f16, f32, i8, i32
from rocke.lang import isfinite, where
from rocke.lang._tracer import fail
from rocke.target import MmaAtom, SharedMmaAtom

_LEAST = 16
"""The matrix instructions take multiples of this along each axis."""
_EXACT_TERMS = 1024
"""fp32 holds any sum of so many products of two i8."""


def format_of(dtype: DType) -> str:
    """As an atom's `formats` name it."""
    return dtype.name if isinstance(dtype, Narrow) else dtype_name(dtype)


def dot(
    a: Tile,
    b: Tile,
    over: str | Range | None = None,
    *,
    atom: MmaAtom | SharedMmaAtom | None = None,
    waves: Mapping[str, int] | None = None,
) -> Tile:
    """The sum along `over` of `a * b`, in fp32, or in i32 for integers.

    It runs on the matrix units if each operand has `over` and one axis of its own, all in
    multiples of 16, and both are f16, bf16, 8-bit floats, i8 or f32. f32 takes six products of
    bf16, and keeps fp32's precision. Any other pair is multiplied element by element.

    Args:
        over: By default, the one axis that both have.
        atom: States the matrix instruction, as one of the target's.
        waves: States into how many parts the waves divide each axis of the result.
    """
    first, second = node(a), node(b)
    if isinstance(over, Tile) and not isinstance(over, Range):
        fail("dot takes no accumulator; write `acc += dot(a, b)`, which costs no addition")
    shared = [axis for axis in first.shape if axis in second.shape]
    if len(shared) > 1:
        require_distinct_names(first, second, None if over is None else axis_name(over))
    if over is None and len(shared) != 1:
        fail(f"the operands share the axes {shared}; name the one to sum along, as in over='k'")
    axis = shared[0] if over is None else axis_name(over)
    if axis not in graph().unit_axes:
        require_axis(first, axis)
        require_axis(second, axis)
    shape, dtypes = joint_shape([first.shape, second.shape]), {first.dtype, second.dtype}
    are_bytes = all(isinstance(x, Narrow) and x != e8m0 for x in dtypes)
    if len(dtypes) > 1 and not are_bytes:
        fail(f"dot takes one type, not {first.dtype} and {second.dtype}; convert one with .to()")
    fits = shared == [axis] and len(first.shape) == len(second.shape) == 2
    fits = fits and not any(extent % _LEAST for extent in shape.values())

    def has_atom(x: Node, y: Node, times: int = 1) -> bool:
        if not graph().known_target:
            return True
        formats = sorted(map(format_of, (x.dtype, y.dtype)))
        atoms = (each for each in graph().target.mma_atoms if sorted(each.formats) == formats)
        rows, columns = (extent for name, extent in shape.items() if name != axis)
        return any(
            shape[axis] * times % k == 0
            and (rows % m == columns % n == 0 or rows % n == columns % m == 0)
            for m, n, k in (each.shape for each in atoms)
        )

    def product(x: Node, y: Node) -> Tile:
        edges = joint_edges([x, y])
        along = [edge for edge in edges if axis in edge.axes]
        if any(edge.axes != {axis} for edge in along if edge not in x.edges or edge not in y.edges):
            fail(f"an operand's end along {axis!r} differs between its rows; split no ragged axis")
        x, y = (filled(with_edges(z, (*z.edges, *along)), [axis], 0) for z in (x, y))
        x, y = (original(z) if has_atom(x, y) else _with_zeros_between(z, axis) for z in (x, y))
        free = {name: extent for name, extent in shape.items() if name != axis}
        result = Dot(operands=(x, y), over=axis, shape=free, atom=atom, waves=waves)
        result.dtype, result.edges = i32 if x.dtype == i8 else f32, (*edges_without(edges, [axis]),)
        return Tile(graph().add(result))

    if fits and are_bytes and not has_atom(first, second):
        first, second = convert(first, f16), convert(second, f16)
    if fits and first.dtype == i8 and shape[axis] <= _EXACT_TERMS and not has_atom(first, second):
        return dot(a.to(f16), b.to(f16), axis, atom=atom, waves=waves).to(i32)
    if fits and first.dtype == f32 and has_atom(convert(first, bf16), convert(second, bf16), 2):
        return _in_pieces(Tile(first), Tile(second), product)
    if fits and (are_bytes or first.dtype in (f16, bf16, i8)) and has_atom(first, second, 2):
        return product(first, second)
    if atom or waves:
        fail(f"no matrix instruction takes {first.dtype} tiles of {a.shape} and {b.shape}")
    return (Tile(for_sums(first)) * Tile(for_sums(second))).sum(axis)


def _with_zeros_between(operand: Node, axis: str) -> Node:
    """Twice as long, for a target whose instructions all sum more terms than it has."""
    is_own = equal(graph().coordinates("'", 2), 0)
    return merge(select(is_own, with_edges(operand, ()), 0), axis, "'")


def _in_pieces(a: Tile, b: Tile, product: Callable[[Node, Node], Tile]) -> Tile:
    """An fp32 is the sum of three bf16, and the three least of their products round away."""

    def pieces(x: Tile) -> list[Node]:
        is_finite = isfinite(x)
        high = where(is_finite, (x.bitcast(i32) & -(1 << 16)).bitcast(f32), 0)
        rest = where(is_finite, x - high, 0)
        middle = rest.to(bf16)
        # An infinity meets only the other's first piece, since the others may be 0.
        return [y.to(bf16).node for y in (where(is_finite, high, x), high, middle, rest - middle)]

    x, y = pieces(a), pieces(b)
    first, *terms = (
        product(x[i], y[j]) for i, j in ((3, 1), (1, 3), (2, 2), (2, 1), (1, 2), (0, 0))
    )
    return sum(terms, first)
