"""Prints nodes as the source of a Python function, and compiles that.

The source has only names that are made here, operators, and the digits of integers. Every other
constant, and so all of a user's text, is an object in the function's globals.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from rocke._errors import ArgumentError
from rocke._specialize._graph import Node
from rocke.expr import _apply

_MAX_NESTING = 24
"""Python's parser refuses 200 levels of brackets, so a deeper value gets a line of its own."""


def _fail() -> NoReturn:
    raise ArgumentError("only the interpreter can evaluate this rule")


class Function:
    """A function whose lines are added one by one. A value is computed where it is first needed.

    An arm of a `where` is computed only if it is chosen. But a value that several places read is
    computed once, before the line, unless that could raise.
    """

    def __init__(self, parameters: Sequence[Node]) -> None:
        self.parameters = parameters
        self._lines: list[tuple[str, tuple[Any, ...]]] = []
        self._required: set[Node] = set()

    def add(self, template: str, *values: Any) -> None:
        """Add a line. Each `{}` is a node, a list of those (for a tuple), or any other object.

        An object that is itself a list, or a node, cannot be passed.
        """
        self._lines.append((template, values))

    def compute(self, node: Node) -> None:
        """Add a line that computes the node if that could raise, even if nothing reads it."""
        if node.may_raise:
            self.add("{}", node)

    def require_bounds(self) -> None:
        """Add lines that return None unless each parameter is within its bounds."""
        for node in self.parameters:
            low = [] if node.low == -math.inf else [f"{node.low:d}"]
            high = [] if node.high == math.inf else [f"{node.high:d}"]
            if low or high:
                self.add(f"if not {' <= '.join([*low, '{}', *high])}: return None", node)

    def require(self, condition: Node, otherwise: Any = None) -> None:
        """Add a line that returns `otherwise` unless the condition holds."""
        if condition not in self._required and not (condition.is_constant and condition.value):
            self._required.add(condition)
            self.add("if not {}: return {}", condition, otherwise)

    def compile(self, name: str) -> Callable[..., Any]:
        printer = _Printer(self.parameters, (list(values) for _, values in self._lines))
        for template, values in self._lines:
            printer.add(template, values)
        header = f"def {name}({', '.join(map(printer.names.__getitem__, self.parameters))}):"
        exec(compile("\n ".join([header, *printer.lines]), "<rocke>", "exec"), printer.globals)
        function: Callable[..., Any] = printer.globals[name]
        return function


class _Printer:
    def __init__(self, parameters: Sequence[Node], values: Iterable[Any]) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {"apply": _apply, "fail": _fail}
        self.globals |= {"gcd": math.gcd, "power": math.pow}
        self.names = {node: f"p{number}" for number, node in enumerate(parameters)}
        """The nodes that are computed before the line in hand."""
        self._objects: dict[int, str] = {}
        self._uses: Counter[Node] = Counter()
        self._count = 0
        pending = list(values)
        while pending:
            if isinstance(value := pending.pop(), list):
                pending += value
            elif isinstance(value, Node):
                self._uses[value] += 1
                if self._uses[value] == 1:
                    pending += value.operands * (2 if value.operator in ("min", "max") else 1)

    def add(self, template: str, values: Sequence[Any]) -> None:
        line = template.format(*map(self._value, values))
        self.lines.append(line)

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._node(value, None, 0)
        if isinstance(value, list):
            return f"({''.join(f'{self._value(each)}, ' for each in value)})"
        return self._object(value)

    def _object(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return f"({value!r})"
        name = self._objects.setdefault(id(value), f"c{len(self._objects)}")
        self.globals[name] = value
        return name

    def _node(self, node: Node, arm: dict[Node, str] | None, depth: int) -> str:
        """`arm` has the values that are computed in the enclosing arms, if there are any."""
        if node.operator == "constant":
            return self._object(node.value)
        if name := self.names.get(node) or (arm and arm.get(node)):
            return name
        is_shared = self._uses[node] > 1 or node.operator == "settled"
        if not (is_shared or depth > _MAX_NESTING):
            return self._operation(node, arm, depth + 1)
        self._count += 1
        name = f"v{self._count}"
        if arm is not None and node.may_raise:
            text, arm[node] = self._operation(node, arm, depth + 1), name
            return f"({name} := {text})"
        text = self._operation(node, None, 0)
        if text.isidentifier():
            name = text
        else:
            self.lines.append(f"{name} = {text}")
        self.names[node] = name
        return name

    def _operation(self, node: Node, arm: dict[Node, str] | None, depth: int) -> str:
        operator = node.operator
        if operator == "where":
            condition = self._node(node.operands[0], arm, depth)
            a, b = (self._node(x, dict(arm or {}), depth) for x in node.operands[1:])
            return f"({a} if {condition} else {b})"
        texts = [self._node(operand, arm, depth) for operand in node.operands]
        if operator == "settled":
            return texts[0]
        if operator == "tuple":
            return f"({''.join(f'{text}, ' for text in texts)})"
        if operator == "fail":
            return "fail()"
        if operator == "call":
            return f"{self._object(node.value)}({', '.join(texts)})"
        a, b = texts
        if not node.is_native:
            return f"apply({self._object(operator)}, {a}, {b})"
        if operator in ("min", "max"):
            x, y = (self._node(operand, arm, depth) for operand in node.operands)
            return f"({y} if {a} {'>' if operator == 'min' else '<'} {b} else {x})"
        if operator in ("gcd", "**"):
            return f"{'gcd' if operator == 'gcd' else 'power'}({a}, {b})"
        return f"({a} {operator} {b})"
