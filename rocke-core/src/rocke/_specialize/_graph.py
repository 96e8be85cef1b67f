"""Rules as a graph, in which equal subexpressions are one node and constants are folded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import define

from rocke._errors import ArgumentError
from rocke.expr import Expr, _apply

_BOOL, _INT, _FLOAT = (frozenset({kind}) for kind in (bool, int, float))
INTEGERS = _BOOL | _INT
NUMBERS = INTEGERS | _FLOAT
_COMPARISONS = ("==", "!=", "<", "<=")
_ANY = -math.inf, math.inf


@define(eq=False, repr=False)
class Node:
    """A value, with what is known of it before it is computed.

    Attributes:
        operator: One of a rule's; `constant`, `variable`, `hole` or `fail`; `settled`, for a value
            that has been computed without an error; `tuple`; or `call`, which applies `value`.
        types: Those that it may have.
        low, high: Its bounds, if it is a number.
        may_raise: Computing it may be an error, so it cannot be dropped or computed too early.
        is_open: It reads a hole.
        factor: An integer that divides it, if it is an integer.
    """

    operator: str
    operands: tuple[Node, ...] = ()
    value: Any = None
    types: frozenset[type] = frozenset({object})
    low: float = -math.inf
    high: float = math.inf
    may_raise: bool = False
    is_open: bool = False
    factor: int = 1

    @property
    def is_constant(self) -> bool:
        return self.operator == "constant"

    @property
    def is_native(self) -> bool:
        """Whether Python's own operator means what the rule's does, for its operands' types."""
        allowed = INTEGERS if self.operator in ("//", "%", "gcd") else NUMBERS
        return self.operator in ("==", "!=") or all(x.types <= allowed for x in self.operands)


FAIL = Node("fail", types=frozenset(), may_raise=True)
"""A value that only the interpreter can give. Computing it raises."""


class Graph:
    """Makes nodes. Asking twice for the same one gives the same object."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def constant(self, value: Any) -> Node:
        kind = type(value)
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        same = value if kind in (int, bool, str) else repr(value) if kind is float else id(value)
        key = kind, same
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node("constant", (), value, frozenset({kind}))
            if kind in NUMBERS and value == value:
                node.low = node.high = value
                node.factor = abs(value) if kind is int else 1
        return node

    def variable(self, kind: type, low: float = -math.inf, high: float = math.inf) -> Node:
        """A new parameter. Its function must check the bounds that are promised here."""
        return Node("variable", (), None, frozenset({kind}), low, high)

    def hole(self, name: str) -> Node:
        """Stands for a field that `fill` will supply."""
        node = Node("hole", (), name, may_raise=True, is_open=True)
        return self._nodes.setdefault(("hole", name), node)

    def call(self, function: Callable[..., Any], *operands: Node) -> Node:
        """A function of the operands. It is called at most once for equal ones."""
        return self._make("call", operands, frozenset({object}), _ANY, function)

    def pack(self, nodes: Sequence[Node]) -> Node:
        """The tuple of their values."""
        if all(node.is_constant for node in nodes):
            return self.constant(tuple(node.value for node in nodes))
        return self._make("tuple", tuple(nodes), frozenset({tuple}), _ANY)

    def settled(self, node: Node) -> Node:
        """The node, for use after a statement that has computed it."""
        if not node.may_raise:
            return node
        known = Node("settled", (node,), None, node.types, node.low, node.high)
        return self._nodes.setdefault(("settled", node), known)

    def lowering(self, read: Callable[[str], Node]) -> Callable[[Any], Node]:
        """A function from a term to its node. `read` gives the node of a field."""
        done: dict[Expr, Node] = {}

        def lower(term: Any) -> Node:
            if not isinstance(term, Expr):
                return self.constant(term)
            if (node := done.get(term)) is None:
                if term.operator == "field":
                    node = read(str(term.operands[0]))
                else:
                    node = self._rebuild(term.operator, term.operands, lower)
                done[term] = node
            return node

        return lower

    def filling(self, fields: Mapping[str, Node]) -> Callable[[Node], Node]:
        """A function that puts these fields in a node's holes. Reading another one fails."""
        done: dict[Node, Node] = {}

        def fill(node: Node) -> Node:
            if not node.is_open:
                return node
            if node.operator == "hole":
                return fields.get(node.value, FAIL)
            if node not in done:
                done[node] = self._rebuild(node.operator, node.operands, fill)
            return done[node]

        return fill

    def assuming(self, values: Mapping[Node, Any]) -> Callable[[Node], Node]:
        """A function that simplifies a node, given that these nodes have these values."""
        done: dict[Node, Node] = {}

        def assume(node: Node, value: Any) -> None:
            done[node] = self.constant(value)
            if node.operator == "settled":
                assume(node.operands[0], value)
            elif node.operator == "where" and node.operands[0].types == _BOOL:
                condition, a, b = node.operands
                for truth, arm, other in (True, a, b), (False, b, a):
                    if other.is_constant and other.value != value:
                        assume(condition, truth)
                        assume(arm, value)

        def simplify(node: Node) -> Node:
            if node not in done:
                if node.operator == "settled":
                    done[node] = self.settled(simplify(node.operands[0]))
                elif node.operands and node.operator != "call":
                    done[node] = self._rebuild(node.operator, node.operands, simplify)
                else:
                    done[node] = node
            return done[node]

        for node, value in values.items():
            assume(node, value)
        return simplify

    def _rebuild(self, operator: str, operands: Any, convert: Callable[[Any], Node]) -> Node:
        first = convert(operands[0])
        if operator != "where":
            return self.apply(operator, first, convert(operands[1]))
        if first.is_constant:
            return convert(operands[1 if first.value else 2])
        return self.where(first, convert(operands[1]), convert(operands[2]))

    def where(self, condition: Node, a: Node, b: Node) -> Node:
        if condition.is_constant:
            return a if condition.value else b
        if a is b and not condition.may_raise:
            return a
        if condition.types == a.types == b.types == _BOOL and (a.value, b.value) == (True, False):
            return condition
        bounds = min(a.low, b.low), max(a.high, b.high)
        return self._make("where", (condition, a, b), a.types | b.types, bounds)

    def apply(self, operator: str, a: Node, b: Node) -> Node:
        """One of a rule's binary operators."""
        if a.is_constant and b.is_constant:
            try:
                return self.constant(_apply(operator, a.value, b.value))
            except (ArgumentError, TypeError):
                return FAIL
        both = a.types | b.types
        if both <= INTEGERS:
            return self._of_integers(operator, a, b)
        if operator in _COMPARISONS:
            may_raise = operator in ("<", "<=") and not both <= NUMBERS
            return self._make(operator, (a, b), _BOOL, (0, 1), may_raise=may_raise)
        if not both <= NUMBERS:
            return self._make(operator, (a, b), both | NUMBERS, _ANY, may_raise=True)
        if operator in ("min", "max"):
            return self._make(operator, (a, b), both, _ANY)
        types = _FLOAT if _FLOAT in (a.types, b.types) else _FLOAT | _INT
        return self._make(operator, (a, b), types, _ANY, may_raise=operator not in ("+", "-", "*"))

    def _of_integers(self, operator: str, a: Node, b: Node) -> Node:
        if a.is_constant and operator in ("+", "*", "gcd"):
            a, b = b, a
        if a.types == b.types == _INT and (simpler := self._identity(operator, a, b)):
            return simpler
        if operator == "**":
            return self._make(operator, (a, b), _FLOAT, _ANY, may_raise=True)
        if operator in _COMPARISONS:
            return self._make(operator, (a, b), _BOOL, _compared(operator, a, b))
        types = a.types | b.types if operator in ("min", "max") else _INT
        may_raise = operator in ("//", "%") and b.low <= 0 <= b.high
        return self._make(operator, (a, b), types, _bounds(operator, a, b), may_raise=may_raise)

    def _identity(self, operator: str, a: Node, b: Node) -> Node | None:
        """A simpler node with the same value, where there is one."""
        if operator in ("min", "max") and not (a.may_raise or b.may_raise):
            for small, large in (a, b), (b, a):
                if small is large or small.high <= large.low:
                    return small if operator == "min" else large
        if not b.is_constant:
            return None
        if (operator, b.value) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
            return a
        is_multiple = b.value and a.factor % b.value == 0 and not a.may_raise
        if operator in ("gcd", "%") and is_multiple:
            return self.constant(abs(b.value) if operator == "gcd" else 0)
        if operator == "gcd" and b.value == 0 and a.low >= 0:
            return a
        if operator in ("+", "-") and a.operator == "+" and a.operands[1].is_constant:
            x, term = a.operands
            return self.apply("+", x, self.apply(operator, term, b))
        # Strides are turned into bytes, and back.
        if a.operator == "*" and a.operands[1].is_constant:
            x, factor = a.operands
            if operator == "*" or (operator == "//" and b.value and factor.value % b.value == 0):
                return self.apply("*", x, self.apply(operator, factor, b))
        return None

    def _make(
        self,
        operator: str,
        operands: tuple[Node, ...],
        types: frozenset[type],
        bounds: tuple[float, float],
        value: Any = None,
        *,
        may_raise: bool = False,
    ) -> Node:
        if (node := self._nodes.get(key := (operator, operands, value))) is None:
            is_open = False
            for operand in operands:
                may_raise |= operand.may_raise
                is_open |= operand.is_open
            if bounds[0] == bounds[1] and types in (_BOOL, _INT) and not may_raise:
                node = self.constant((bool if types == _BOOL else int)(bounds[0]))
            else:
                node = Node(operator, operands, value, types, *bounds, may_raise, is_open)
                if types == _INT:
                    node.factor = _factor(operator, operands)
            self._nodes[key] = node
        return node


def _factor(operator: str, operands: Sequence[Node]) -> int:
    """What divides the result of an operation on integers."""
    a, b = (operand.factor for operand in operands[-2:])
    return a * b if operator == "*" else 1 if operator == "//" else math.gcd(a, b)


def _compared(operator: str, a: Node, b: Node) -> tuple[bool, bool]:
    """Whether a comparison of integers is always true, and whether it ever is."""
    if a is b:
        return (operator in ("==", "<="),) * 2
    if operator == "<":
        return a.high < b.low, a.low < b.high
    if operator == "<=":
        return a.high <= b.low, a.low <= b.high
    may_be_equal = a.low <= b.high and b.low <= a.high
    return (False, may_be_equal) if operator == "==" else (not may_be_equal, True)


def _bounds(operator: str, a: Node, b: Node) -> tuple[float, float]:
    """Those of an operation on integers. Finite ones are integers too, so they are exact."""
    if operator == "+":
        return a.low + b.low, a.high + b.high
    if operator == "-":
        return a.low - b.high, a.high - b.low
    if operator == "*":
        corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
        return min(corners), max(corners)
    if operator in ("min", "max"):
        pick = min if operator == "min" else max
        return pick(a.low, b.low), pick(a.high, b.high)
    if operator == "gcd":
        positive = [x.high for x in (a, b) if x.low > 0]
        return (1, min(positive)) if positive else (0, math.inf)
    if b.low <= 0:
        return _ANY
    if operator == "%":
        return 0, b.high - 1
    if a.low < 0:
        return _ANY
    low = 0 if b.high == math.inf else a.low // b.high
    return low, a.high if a.high == math.inf else a.high // b.low
