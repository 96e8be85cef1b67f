"""Integers that record what is computed from them, so that plain Python can be compiled.

Arithmetic on a `Symbol` gives another. A comparison gives its answer for the sample, and records
it as a *guard*. Anything else, such as `int()` or formatting, *pins* the symbol: the guard is then
that it has its present value. So the code that ran would do the same for any values that pass the
guards. A symbol has no hash, since a cache could hand it to a later call with real sizes.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rocke._specialize._graph import INTEGERS, NUMBERS, Graph, Node
from rocke.expr import _apply


class Trace:
    """One run of some code on symbols, whose variables have the values of a sample."""

    def __init__(self, graph: Graph, variables: Sequence[Node]) -> None:
        self.graph, self.variables = graph, variables
        self.guards: list[Node] = []
        self._values: dict[Node, Any] = {}

    def begin(self, sample: Sequence[int]) -> None:
        """Go on with these values of the variables, and with no guards."""
        self._values = dict(zip(self.variables, sample, strict=True))
        self.guards = []

    def value(self, node: Node) -> Any:
        """What the node is for the sample."""
        if node.is_constant:
            return node.value
        if node not in self._values:
            first, *others = node.operands
            value = self.value(first)
            if node.operator == "where":
                value = self.value(others[0 if value else 1])
            elif node.operator != "settled":
                value = _apply(node.operator, value, self.value(others[0]))
            self._values[node] = value
        return self._values[node]

    def guard(self, node: Node) -> bool:
        """Whether the node is true for the sample, which it must then be for others too."""
        is_true, graph = bool(self.value(node)), self.graph
        no, yes = graph.constant(False), graph.constant(True)
        self.guards.append(node if is_true else graph.where(node, no, yes))
        return is_true

    def pin(self, node: Node) -> Any:
        """The node's value for the sample, which it must then have for others too."""
        value = self.value(node)
        self.guard(self.graph.apply("==", node, self.graph.constant(value)))
        return value

    def wrap(self, node: Node) -> Any:
        """The node as a value for plain Python."""
        if node.is_constant:
            return node.value
        if node.types <= NUMBERS:
            return (Symbol if node.types <= INTEGERS else Opaque)(self, node)
        return self.pin(node)

    def node(self, value: Any) -> Node:
        """The inverse of `wrap`."""
        return value.node if isinstance(value, Opaque) else self.graph.constant(value)


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.trace.pin(self.node), *others)


def _both_ways(function: Callable[[Any, Any], Any], name: str = "") -> tuple[Any, Any]:
    """An operator's method and its reflection. Without a rule's operator of that name, they pin."""

    def method(self: Symbol, other: Any, *, is_reflected: bool = False) -> Any:
        trace, order, kind = self.trace, -1 if is_reflected else 1, type(other)
        if not isinstance(other, numbers.Number):
            return NotImplemented
        is_test = name in ("==", "!=", "<", "<=")
        if name and (kind in (Symbol, int, bool) or (is_test and kind is float)):
            node = trace.graph.apply(name, *(self.node, trace.node(other))[::order])
            return trace.guard(node) if is_test else trace.wrap(node)
        return function(*(trace.pin(self.node), other)[::order])

    return method, lambda self, other: method(self, other, is_reflected=True)


@numbers.Real.register
class Opaque:
    """A number that can only be passed on."""

    __slots__ = ("node", "trace")

    def __init__(self, trace: Trace, node: Node) -> None:
        self.trace, self.node = trace, node


@numbers.Integral.register
class Symbol(Opaque):
    """An integer that is a function of a trace's variables."""

    __slots__ = ()

    __add__, __radd__ = _both_ways(operator.add, "+")
    __sub__, __rsub__ = _both_ways(operator.sub, "-")
    __mul__, __rmul__ = _both_ways(operator.mul, "*")
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, "//")
    __mod__, __rmod__ = _both_ways(operator.mod, "%")
    __lt__, __gt__ = _both_ways(operator.lt, "<")
    __le__, __ge__ = _both_ways(operator.le, "<=")
    __eq__ = _both_ways(operator.eq, "==")[0]
    __ne__ = _both_ways(operator.ne, "!=")[0]
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __index__ = __int__ = _pinning(int)
    __float__ = _pinning(float)
    __hash__ = None  # type: ignore[assignment]
    __repr__, __format__ = _pinning(repr), _pinning(format)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self
