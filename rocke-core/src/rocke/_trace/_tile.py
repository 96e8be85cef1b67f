"""The tile that a kernel's author holds: its operators and its methods."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from rocke import lang
from rocke._trace import _collectives as collectives
from rocke._trace import _shapes as shapes
from rocke._trace._access import require_distinct_names
from rocke._trace._advice import TILE_HABITS, Advising, Missing
from rocke._trace._elementwise import (
    Operand,
    add,
    apply,
    as_node,
    convert,
    filling,
    inside,
    less,
    node_of,
    with_edges,
)
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Node, Stated
from rocke._trace._types import DType, Narrow, as_dtype, widened
from rocke.ir import f32, f64, i1, i8, i32, i64
from rocke.lang import Value
from rocke.lang._lifting import Liftable
from rocke.lang._tracer import fail
from rocke.layout import Layout

_Operator = Callable[["Tile", "Tile | float"], "Tile"]
_ceil_div = vars(lang.ceil_div)["__wrapped__"]


def unwrapped(item: Any) -> Any:
    """The node of a tile, a NumPy scalar as Python's, and anything else as it is."""
    if isinstance(item, Missing):
        item.refuse()
    if isinstance(item, Value | Liftable) and not isinstance(item, Tile):
        fail(
            "this mixes a kernel's tile with a value of the explicit layer; a function that is "
            "given to map(), reduce(), scan() or explicit() may use only its arguments"
        )
    if isinstance(item, Tile):
        graph().require_visible(item.node)
        return item.node
    return item.item() if isinstance(item, np.generic) else item


def operand(item: Any, what: str = "an operand") -> Operand:
    if not isinstance(found := unwrapped(item), Node | int | float):
        remedy = "index it, as in x[m, n]" if hasattr(item, "at") else "use a tile or a number"
        fail(f"{what} is a {type(item).__name__}; {remedy}")
    return found


def node(item: Any, what: str = "an operand") -> Node:
    return as_node(operand(item, what))


def integer(item: Any, what: str) -> Node:
    """As a signed integer of 32 or 64 bits."""
    dtype = widened((found := node(item, what)).dtype)
    if dtype.kind != "int" or dtype == i1:
        fail(f"{what} is {found.dtype}, but must be an integer; convert it with .to(i32)")
    return convert(found, i32 if dtype.bits + dtype.is_unsigned <= 32 else i64)


def scalar(item: Any, what: str) -> Node:
    if (found := integer(item, what)).shape:
        fail(f"{what} must be one integer, not a tile of {dict(found.shape)}")
    return found


def axis_name(axis: str | Range) -> str:
    if not isinstance(axis, str | Range):
        fail(f"an axis is given by its name or its range, not as {axis!r}")
    return axis if isinstance(axis, str) else axis.name


def _operators(function: Callable[[Any, Any], Any]) -> tuple[_Operator, _Operator]:
    def binary(a: Tile | float, b: Tile | float) -> Tile:
        if isinstance(a, Range) and isinstance(b, Range):
            require_distinct_names(a.node, b.node)
        return Tile(apply(function, (operand(a), operand(b))))

    return binary, lambda self, other: binary(other, self)


class Tile(Liftable, Advising):
    """Elements over named axes, which a whole workgroup holds. With no axes it is a scalar.

    Operators work element by element. Axes are matched by name, and a tile that lacks one is
    repeated along it. Types are promoted: a float before an integer, then the wider. A Python
    number takes the other operand's type.

    Where a tile reaches past the end of an axis, the elements beyond do not exist: they count in
    no reduction or product, and leave a loop's variables as they were.

    A method that takes axes takes their names or their ranges. With none, it takes them all.
    """

    __slots__ = ("node",)
    __array_priority__ = 1  # so that a NumPy scalar on the left defers to these operators

    def __init__(self, node: Node) -> None:
        self.node = node

    @classmethod
    def lift(cls, function: Callable[..., Any], operands: Sequence[Any], alike: slice) -> Any:
        if function is _ceil_div and all(type(x) is int for x in operands):
            return -(-operands[0] // operands[1])  # so that it can be a tile's extent
        tensors = (x for x in operands if hasattr(type(x), "at"))
        for tensor in tensors:
            operand(tensor)
        result = apply(function, list(map(unwrapped, operands)), alike)
        return tuple(map(Tile, result)) if isinstance(result, tuple) else Tile(result)

    def encoded(self, name: str, to_bytes: Callable[[Any], Any]) -> Tile:
        stored: Tile = to_bytes(self)
        return stored.bitcast(name) if isinstance(as_dtype(name), Narrow) else stored

    def as_stored(self) -> Tile:
        return self.bitcast(i8) if isinstance(self.dtype, Narrow) else self

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> dict[str, int]:
        """Its extent along each axis."""
        return dict(self.node.shape)

    def __repr__(self) -> str:
        return f"<Tile {self.dtype}{self.shape or ''}>"

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__: _Operator = _operators(operator.eq)[0]  # type: ignore[assignment]
    __ne__: _Operator = _operators(operator.ne)[0]  # type: ignore[assignment]

    def __divmod__(self, other: Tile | float) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __pos__(self) -> Tile:
        return self

    def __neg__(self) -> Tile:
        return Tile(apply(operator.neg, [operand(self)]))

    def __abs__(self) -> Tile:
        return Tile(apply(operator.abs, [operand(self)]))

    def __invert__(self) -> Tile:
        return Tile(apply(operator.invert, [operand(self)]))

    def __bool__(self) -> NoReturn:
        fail(
            "a tile has no truth in Python, so none for `in`, any() or all(); use where(), & and "
            "|, or an `if` in a function that has @rocke.kernel or @inline"
        )

    def __hash__(self) -> NoReturn:
        fail("a tile is not known while the kernel is built, so no set or dict can look it up")

    def __index__(self) -> NoReturn:
        fail(
            "a tile is not known while the kernel is built, so it cannot be a Python integer; "
            "convert by .to(i32), pick by where() or take(), or use a constant"
        )

    def __float__(self) -> NoReturn:
        fail(
            "a tile is no Python number; use rocke.dsl's functions, such as exp(x), in place of "
            "math's, and x.to(f32) in place of float(x)"
        )

    __round__ = __float__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        fail("NumPy cannot compute on a tile; use rocke.dsl's functions, or watch() to see it")

    def __format__(self, _: str) -> NoReturn:
        fail("a tile has no text while the kernel is built; pass it apart, as in print('x', x)")

    def __getitem__(self, _: object) -> NoReturn:
        fail("a tile's axes have names, and broadcast by those; use take(), slice() or rename()")

    def __setitem__(self, *_: object) -> NoReturn:
        fail("a tile cannot be changed; use where(), or give a tensor all its indices at once")

    def __iter__(self) -> NoReturn:
        fail("Python cannot walk a tile; use its methods, such as sum(), or loop over tiles()")

    def __matmul__(self, _: object) -> NoReturn:
        fail("a tile's axes have no order; multiply by dot(a, b), along the axis that they share")

    def _remedy(self, name: str) -> str:
        if name.startswith("atomic_") or name in ("load", "store"):
            return f"that is for a tensor's elements, as in y.at[m, n].{name}(...)"
        if name in ("abs", "sort", "dot", *lang.__all__):
            return f"it is a function, as in {name}(x)"
        return TILE_HABITS.get(name) or super()._remedy(name)

    def to(self, dtype: object) -> Tile:
        """Converts it. Floats round to nearest even, or towards zero to integers."""
        return Tile(convert(node(self), as_dtype(dtype)))

    def bitcast(self, dtype: object) -> Tile:
        """The same bits, as another type of that size."""
        return Tile(collectives.bitcast(node(self), as_dtype(dtype)))

    def map(self, function: Callable[..., Any], *others: Tile | float) -> Any:
        """Applies a function of `rocke.lang` vectors, which may use any op of the target."""
        return Tile.lift(function, (self, *others), slice(0))

    def in_layout(self, layout: Layout) -> Tile:
        """States which thread holds each element. What is computed from it keeps that layout."""
        own = node(self)
        if not isinstance(layout, Layout) or dict(layout.shape) != own.shape or layout.offset:
            fail(f"this tile needs a Layout in registers of {self.shape}, not {layout!r:.80}")
        stated = Stated(operands=(own,), dtype=own.dtype, shape=own.shape, layout=layout)
        stated.edges = own.edges
        return Tile(graph().add(stated))

    def _axes(self, axes: Sequence[str | Range]) -> list[str]:
        return list(map(axis_name, axes or self.node.shape))

    def sum(self, *axes: str | Range) -> Tile:
        """The sum, in at least 32 bits."""
        wide = collectives.for_sums(node(self))
        return Tile(collectives.reduce([wide], operator.add, self._axes(axes), [0])[0])

    def prod(self, *axes: str | Range) -> Tile:
        """The product, in at least 32 bits."""
        wide = collectives.for_sums(node(self))
        return Tile(collectives.reduce([wide], operator.mul, self._axes(axes), [1])[0])

    def mean(self, *axes: str | Range) -> Tile:
        """The mean of the elements that exist, as a float of at least 32 bits."""
        count = as_node(collectives.count(node(self), self._axes(axes)), f32)
        could_wrap = (dtype := widened(self.dtype)).kind == "int" and dtype.bits > 8
        return (self.to(f64).sum(*axes).to(f32) if could_wrap else self.sum(*axes)) / Tile(count)

    def max(self, *axes: str | Range) -> Tile:
        """The largest, a float in at least 32 bits. It passes over NaN, and of nothing is -inf."""
        return Tile(collectives.extreme_of(node(self), self._axes(axes), highest=True))

    def min(self, *axes: str | Range) -> Tile:
        """The smallest, likewise."""
        return Tile(collectives.extreme_of(node(self), self._axes(axes), highest=False))

    def any(self, *axes: str | Range) -> Tile:
        return self.to(i1).max(*axes)

    def all(self, *axes: str | Range) -> Tile:
        return self.to(i1).min(*axes)

    def argmax(self, axis: str | Range) -> Tile:
        """The place of the first largest element or NaN, counted from the tile's start."""
        return Tile(collectives.arg_extreme(node(self), axis_name(axis), highest=True))

    def argmin(self, axis: str | Range) -> Tile:
        """The place of the first smallest element or NaN, counted from the tile's start."""
        return Tile(collectives.arg_extreme(node(self), axis_name(axis), highest=False))

    def cumsum(self, axis: str | Range, *, reverse: bool = False) -> Tile:
        """Each element plus all before it, in at least 32 bits."""
        wide = collectives.for_sums(node(self))
        return Tile(collectives.scan([wide], operator.add, axis_name(axis), reverse, [0])[0])

    def filled(self, value: Tile | float) -> Tile:
        """With `value` for each element that does not exist, so that all of them do."""
        own, filler = node(self), operand(value)
        edges = [edge for edge in own.edges if not collectives.is_zero_past(own, edge)]
        is_infinity = type(filler) is float and math.isinf(filler) and own.dtype == f32
        if is_infinity and not edges and (exists := inside(own.edges)):
            # A vector shares one term, and an addition may be cheaper than a selection.
            return Tile(with_edges(own, ())) + Tile(filling(exists, as_node(-0.0, f32), filler))
        is_zero = type(filler) is int and not filler
        return Tile(with_edges(filling(inside(edges if is_zero else own.edges), own, filler), ()))

    def top_k(self, axis: str | Range, k: int | Range) -> tuple[Tile, Tile]:
        """The `k` largest, in order, and their places in the tile. NaN is largest.

        Of equals the first wins. If `k` is a range, such as `whole("k")`, the results lie along it.
        Those that a row is too short to have do not exist.
        """
        name, own = axis_name(axis), node(self)
        if isinstance(k, Range) and not Affine.of(node(k.start)).multiple and k.size > 1:
            values, places = collectives.top_k(own, name, k.name, k.size, k.node.edges)
            if k.size < values.shape[k.name]:
                values, places = (collectives.resized(x, k.name, k.size) for x in (values, places))
        elif isinstance(k, Range) and not Affine.of(node(k.start)).multiple:
            place = self.argmax(name)
            best = self.take(name, place) if name in own.shape else self
            return best.to(widened(self.dtype)), place
        elif type(k) is int and k > 0:
            values, places = collectives.top_k(own, name, name, k, ())
        else:
            fail(f"k is a positive int, or a range that starts at 0; not {k!r}")
        return Tile(values), Tile(places)

    def rename(self, **names: str | Range) -> Tile:
        """With some axes called otherwise: `x.rename(m="n")`. That also transposes."""
        return Tile(shapes.rename(node(self), {x: axis_name(new) for x, new in names.items()}))

    def split(self, axis: str | Range, **inner: int) -> Tile:
        """`x.split("k", i=32)` has groups of 32 neighbours along `k`, and their elements along `i`.

        With several inner axes, the last counts fastest.
        """
        result = node(self)
        for name, size in reversed(inner.items()):
            result = shapes.split(result, axis_name(axis), name, size)
        return Tile(result)

    def merge(self, axis: str | Range, *inner: str | Range) -> Tile:
        """The inverse of `split`: several axes as one, with the name of the first."""
        result = node(self)
        for name in inner:
            result = shapes.merge(result, axis_name(axis), axis_name(name))
        return Tile(result)

    def take(self, axis: str | Range, index: Tile | int) -> Tile:
        """The elements at `index` along `axis`, counted from the tile's start; or 0 past its end.

        `index` may be a tile. More than 8 picks from each row go through shared memory, unless this
        tile has over 32 KiB: then each costs a pass along the axis.
        """
        if isinstance(place := operand(index, "an index"), int) and place < 0:
            fail(f"an index counts from the tile's start, so it cannot be {place}")
        return Tile(collectives.take(node(self), axis_name(axis), place))

    def slice(self, axis: str | Range, start: int, stop: int) -> Tile:
        """The elements from `start` up to `stop`. An aligned power of two of them is cheapest."""
        name = axis_name(axis)
        extent = shapes.require_axis(node(self), name)
        if not (type(start) is type(stop) is int and 0 <= start < stop <= extent):
            fail(f"a slice of {extent} along {name!r} cannot run from {start!r} to {stop!r}")
        size = stop - start
        if size.bit_count() == 1 and not (start % size or extent % size):
            part = self.split(name, **{"'": size}).take(name, start // size).rename(**{"'": name})
        else:
            span = 1 << (size - 1).bit_length()
            part = self.take(name, Tile(graph().coordinates(name, span)) + start)
        here = shapes.along(name, part.shape[name])
        edges = [shapes.substituted(edge, name, here + start) for edge in self.node.edges]
        return Tile(with_edges(part.node, [*edges, Affine.of(size) - here]))


class Range(Tile):
    """Neighbouring indices along an axis, as a tile of integers. One of size 1 is a scalar.

    Attributes:
        name: The axis.
        size: How many indices the tile has, counting those past the axis's end.
        start: The first of them.
    """

    __slots__ = ("name", "size", "start")

    def __init__(self, name: str, size: int, start: Node, ends: Sequence[Node] = ()) -> None:
        self.name, self.size, self.start = name, size, Tile(start)
        if size == 1:
            graph().unit_axes.add(name)
        indices = add(start, graph().coordinates(name, size)) if size > 1 else add(start, 0)
        super().__init__(with_edges(indices, (Affine.of(x) - Affine.of(indices) for x in ends)))
        graph().ends.update(edge.scalar for edge in self.node.edges)

    @property
    def stop(self) -> Tile:
        """`start + size`."""
        return self.start + self.size

    def rename(self, **names: str | Range) -> Range:
        """The same indices along another axis, as for the second of two ranges of one axis."""
        renamed = copy.copy(self)
        renamed.node = super().rename(**names).node
        renamed.name = axis_name(names.get(self.name, self.name))
        return renamed

    def before(self, stop: Tile | int) -> Range:
        """Only those of its indices that are below `stop`, as for a sequence's own length."""
        own, end = node(self), scalar(stop, "the stop")
        if self.size == 1:
            fail("a single index cannot end early; use an `if`")
        edge = less(own, end).positive
        assert edge
        shorter = copy.copy(self)
        shorter.node = with_edges(node_of(Affine.of(own)), [*own.edges, edge])
        return shorter
