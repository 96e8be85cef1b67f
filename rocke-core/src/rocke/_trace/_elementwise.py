"""Applies functions of values to nodes: promotion, broadcasting, and what is known of integers."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from attrs import evolve

from rocke import lang
from rocke._errors import IRError
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Coordinates, Map, Node, Shape, Unpack
from rocke._trace._types import (
    DType,
    Narrow,
    converted,
    held_as,
    promoted,
    type_of_number,
    widened,
)
from rocke.ir import Scalar, Vector, bf16, f16, f32, i1, i32, i64
from rocke.lang import Value
from rocke.lang._lifting import NUMBERS_AS
from rocke.lang._tracer import ACTIVE, Tracer, fail
from rocke.target import Target

Operand = Node | float
_ALL = slice(None)


@contextlib.contextmanager
def rehearsal(target: Target | None, threads: int = 64) -> Iterator[Callable[[DType], Value]]:
    """Lets explicit code run, and keeps nothing. It gives a maker of vectors to run that on."""
    tracer = Tracer(threads, target)
    active, numbers = ACTIVE.set(tracer), NUMBERS_AS.set(None)
    try:
        yield lambda dtype: lang.const(0, Vector(held_as(dtype), 2))
    except IRError as error:  # The author knows the elements' types, and not these vectors'.
        error.args = (re.sub(r"(?<= )((?:[iuf]|bf)\d+)x2\b", r"\1", str(error)),)
        raise
    finally:
        ACTIVE.reset(active)
        NUMBERS_AS.reset(numbers)


def joint_shape(shapes: Iterable[Shape]) -> dict[str, int]:
    """All their axes, in the order of the one that has most."""
    joint: dict[str, int] = {}
    for shape in sorted(shapes, key=len, reverse=True):
        for axis, size in shape.items():
            if joint.setdefault(axis, size) != size:
                fail(
                    f"one tile has {joint[axis]} along {axis!r} and another {size}; give them one "
                    "size, or rename() one's axis"
                )
    return joint


def joint_edges(nodes: Iterable[Node]) -> tuple[Affine, ...]:
    return tuple(dict.fromkeys(edge for node in nodes for edge in node.edges))


def mapped(name: str, function: Callable[..., Any], dtype: DType, *operands: Node) -> Map:
    """The node for a function whose result's type is known."""
    shape, edges = joint_shape(x.shape for x in operands), joint_edges(operands)
    node = Map(name=name, function=function, dtype=dtype, operands=operands, shape=shape)
    node.edges = edges
    return graph().add(node)


def _same(value: Value) -> Value:
    return value


def copy_of(node: Node) -> Map:
    """The same tile as another node, which may be given more axes or other edges."""
    copy = mapped("copy", _same, node.dtype, node)
    copy.affine = Affine.of(node) if node.dtype in (i32, i64) else None
    return copy


def original(node: Node) -> Node:
    """The first node with just these values, whatever its edges."""
    while isinstance(node, Map) and node.name == "copy" and node.operands[0].shape == node.shape:
        node = node.operands[0]
    return node


def with_edges(node: Node, edges: Iterable[Affine]) -> Node:
    """Those that cannot cut the tile are left out."""
    cutting = tuple(dict.fromkeys(x for x in edges if x.tiles and not (x.least - 1).is_natural))
    if cutting == node.edges:
        return node
    (copy := copy_of(node)).edges = cutting
    return copy


def broadcast(node: Node, shape: Shape) -> Node:
    if (joint := joint_shape([shape, node.shape])) == node.shape:
        return node
    (copy := copy_of(node)).shape = joint
    return copy


def as_node(operand: Operand, dtype: DType | None = None) -> Node:
    """A number as a constant, and with a `dtype`, either converted to that."""
    if isinstance(operand, Node):
        return convert(operand, dtype) if dtype else operand
    own = promoted([dtype], [operand]) if dtype else type_of_number(operand)
    with rehearsal(graph().known_target):
        lang.const(operand, own)
    return convert(graph().constant(operand, own), dtype or own)


def convert(node: Node, dtype: DType) -> Node:
    source = node.dtype
    if source == dtype:
        return node
    if isinstance(dtype, Narrow) and dtype.per_byte > 1:
        fail(f"a tile cannot hold {dtype}; store it in a tensor of {dtype}, which packs it")
    if isinstance(node, Unpack) and source == node.packed.wide and dtype in _UNPACKED:
        fields = {name: getattr(node, name) for name in ("operands", "shape", "edges", "axis")}
        return graph().add(Unpack(dtype=dtype, packed=node.packed, **fields))
    function = functools.partial(converted, source=source, to=dtype)
    with rehearsal(graph().known_target) as vector:
        function(vector(source))
    result = mapped("convert", function, dtype, node)
    if (source, dtype) == (i32, i64):
        result.affine = evolve(Affine.of(node), is_wide=True)
    elif isinstance(source, Scalar) and source.bits < 32 and dtype in (i32, i64):
        result.is_natural = source.is_unsigned or source == i1
    return result


_UNPACKED = (f16, bf16, f32)


def apply(function: Callable[..., Any], operands: Sequence[Any], alike: slice = _ALL) -> Any:
    """The node, or the tuple of nodes, for any `elementwise` function.

    Where it is not defined for truth values they become integers, and where not for those, floats.
    """
    given = [convert(x, widened(x.dtype)) if isinstance(x, Node) else x for x in operands]
    if function is _where and isinstance(given[0], Node):
        given[0] = convert(given[0], i1)
    exact, common = given[:], _promote(given, alike)
    # Some compilers get bf16's constants wrong.
    if alike == _ALL and (common == bf16 or (common == f16 and any(map(_may_exceed_f16, exact)))):
        result = apply(function, [as_node(x, f32) if isinstance(x, Node) else x for x in exact])
        return convert(result, common) if result.dtype == f32 else result
    if not any(isinstance(x, Node) for x in given):
        given = [as_node(x) if isinstance(x, int | float) else x for x in given]
    try:
        return _applied(function, given)
    except IRError:
        for wider in i32, f32:
            with contextlib.suppress(IRError):
                return _applied(function, [_at_least(x, wider) for x in given])
        raise


def _may_exceed_f16(operand: Any) -> bool:
    """Whether it is a number or an integer scalar that f16 could turn into infinity or zero."""
    if isinstance(operand, Node):
        dtype = widened(operand.dtype)
        return not operand.shape and dtype.kind == "int" and dtype.bits > 8
    size = abs(operand) if isinstance(operand, int | float) else 0
    return 0 < size < 2**-14 or 65504 < size < math.inf


def _promote(operands: list[Any], alike: slice) -> Scalar:
    nodes = [x for x in operands[alike] if isinstance(x, Node)]
    numbers = [x for x in operands[alike] if isinstance(x, int | float)]
    common = promoted((node.dtype for node in nodes), numbers)
    operands[alike] = [
        as_node(x, common) if isinstance(x, Node if nodes else int | float) else x
        for x in operands[alike]
    ]
    return common


def _at_least(operand: Any, dtype: Scalar) -> Any:
    if not isinstance(operand, Node):
        return operand
    return convert(operand, promoted([operand.dtype, dtype]))


def _applied(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    nodes = [x for x in operands if isinstance(x, Node)]
    name = getattr(getattr(function, "func", function), "__name__", "map")
    name = name if function is getattr(operator, name, None) else f"{name}()"
    if name in ("floordiv", "mod") and widened(nodes[0].dtype).kind == "int":
        function = _division(function, *operands)

    def bound(*values: Value) -> Any:
        rest = iter(values)
        return function(*(next(rest) if isinstance(x, Node) else x for x in operands))

    with rehearsal(graph().known_target) as vector:
        results = bound(*(vector(node.dtype) for node in nodes))
        each = results if isinstance(results, tuple) else (results,)
        if not all(isinstance(x, Value) and isinstance(x.type, Vector) for x in each):
            fail(f"{name} must give a value for each element of its operands, not {results!r}")
    if isinstance(results, tuple):
        picks = (lambda *values, n=n: bound(*values)[n] for n in range(len(results)))
        return tuple(mapped(name, f, x.dtype, *nodes) for f, x in zip(picks, results, strict=True))
    if name in _FUSED and results.dtype == f32:
        return mapped(f"f{name}", function, f32, *(as_node(x, f32) for x in operands))
    node = mapped(name, bound, results.dtype, *nodes)
    if all(x.dtype in (i32, i64) if isinstance(x, Node) else type(x) is int for x in operands):
        _describe(node, function, list(map(Affine.of, operands)))
    return node


_FUSED = ("add", "sub", "mul")
"""On fp32 these keep their numbers as operands, so that they can become a fused multiply-add."""


def is_never_negative(form: Affine) -> bool:
    """Whether it is natural with no overflow assumed, which a hash of an index is not."""
    if not form.is_natural or any(term.may_wrap for term, _ in form.terms):
        return False
    if [times for _, times in form.terms] == [1] and not form.constant:
        return True
    start = Affine() if form.scalar in graph().positions else form.scalar
    reach = start - ((form - form.scalar) * -1).least
    is_a_range = all(isinstance(term, Coordinates) for term in form.tiles)
    return is_a_range and not reach.terms and reach.constant < 2**29


def _division(function: Callable[..., Any], *operands: Operand) -> Callable[..., Any]:
    """`//` or `%` for those integers. It is cheaper where they cannot be negative."""
    if any(x.dtype not in (i32, i64) if isinstance(x, Node) else x < 0 for x in operands):
        return function
    a, b = (Affine.of(x if isinstance(x, Node) else int(x)) for x in operands)
    if not b.is_natural or (not b.terms and b.constant.bit_count() <= 1):
        return function
    is_signed = isinstance(operands[0], Node) and not is_never_negative(a)
    return functools.partial(_divide, function, is_signed)


def _divide(function: Callable[..., Any], may_be_negative: bool, a: Any, b: Any) -> Any:
    """By a natural number. A divisor of 0 counts as 1, as it does for the rest."""
    if isinstance(b, Value):
        b = b + (b == 0).to(b.dtype)
    if not may_be_negative:
        return lang.divmod_unsigned(a, b)[function is operator.mod]
    sign = a >> a.dtype.bits - 1
    quotient = lang.divmod_unsigned(a ^ sign, b)[0] ^ sign  # a // b is ~(~a // b).
    return a - quotient * b if function is operator.mod else quotient


def _describe(node: Node, function: Callable[..., Any], forms: Sequence[Affine]) -> None:
    """Notes what follows from a function of signed integers."""
    a, b = forms[0], forms[-1]
    if isinstance(function, functools.partial) and function.func is _divide:
        function = function.args[0]
    if function in (operator.lt, operator.le):
        node.positive = b - a + (function is operator.le)
    elif function in (operator.gt, operator.ge):
        node.positive = a - b + (function is operator.ge)
    elif function in (operator.add, operator.sub):
        node.affine = a + b if function is operator.add else a - b
    elif function is operator.neg:
        node.affine = a * -1
    elif function is operator.mul and not (a.terms and b.terms):
        node.affine = b * a.constant if b.terms else a * b.constant
    elif function is operator.mul:
        node.multiple = a.multiple * b.multiple
        node.is_natural, node.may_wrap = a.is_natural and b.is_natural, True
    elif rule := _NATURAL_IF.get(function):
        node.multiple = math.gcd(a.multiple, b.multiple) if function in (_minimum, _maximum) else 1
        node.is_natural = rule([form.is_natural for form in forms])
        node.may_wrap = not rule(list(map(is_never_negative, forms)))


_minimum, _maximum, _where = (
    vars(function)["__wrapped__"] for function in (lang.minimum, lang.maximum, lang.where)
)
_NATURAL_IF: dict[Callable[..., Any], Callable[[list[bool]], bool]] = {
    **dict.fromkeys((_minimum, operator.rshift, operator.floordiv), all),
    **dict.fromkeys((_maximum, operator.and_), any),
    operator.mod: operator.itemgetter(1),
}
"""From which operands are natural, whether the result is."""


def _binary(function: Callable[..., Any]) -> Callable[[Operand, Operand], Node]:
    return lambda a, b: apply(function, (a, b))


add, multiply, floor_divide, modulo, less, equal, both, minimum, maximum = map(
    _binary,
    (
        *(operator.add, operator.mul, operator.floordiv, operator.mod),
        *(operator.lt, operator.eq, operator.and_, _minimum, _maximum),
    ),
)


def select(condition: Node, a: Operand, b: Operand) -> Node:
    """`where`, which leaves a narrow type as it is."""
    narrow = (x.dtype for x in (a, b) if isinstance(x, Node) and isinstance(x.dtype, Narrow))
    if dtype := next(narrow, None):
        return mapped("where", _where, dtype, condition, as_node(a, dtype), as_node(b, dtype))
    result: Node = apply(_where, (condition, a, b), slice(1, 3))
    return result


def filling(exists: Node | None, tile: Node, value: Operand) -> Node:
    """`value` where `exists` is false. Integers are promoted to hold it; floats keep their type."""
    if widened(tile.dtype).kind == "float":
        value = as_node(value, tile.dtype)
    elif isinstance(value, Node):
        tile = convert(tile, promoted([tile.dtype, value.dtype]))
    else:
        tile = convert(tile, promoted([tile.dtype], [value]))
    return select(exists, tile, value) if exists else tile


def node_of(form: Affine) -> Node:
    """A node with that value."""
    total: Operand = form.constant
    for term, times in form.ordered:
        own = convert(term, i64) if form.is_wide else term
        scaled = own if times == 1 else multiply(own, times)
        total = scaled if isinstance(total, int) and not total else add(total, scaled)
    return as_node(total)


def inside(edges: Iterable[Affine]) -> Node | None:
    """The tile of whether each element lies inside those edges, if there are any."""
    tests = list(map(_before, edges))
    return functools.reduce(both, tests) if tests else None


def _before(edge: Affine) -> Node:
    """Where the edge cuts no vector, a vector's elements share one comparison."""
    places, vector = node_of(edge.scalar - edge), math.gcd(edge.scalar.multiple, 16)
    test = less(both(places, -vector) if vector > 1 else places, node_of(edge.scalar))
    test.positive = edge
    return test
