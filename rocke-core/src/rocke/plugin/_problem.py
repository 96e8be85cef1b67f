"""A request as data: the fields that a caller sets, and the facts that follow from them.

A bundle carries this, so a program without Python states a problem as a Python user would.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Factory, field, frozen

from rocke._errors import ArgumentError, choices
from rocke._specialize import FAIL, Function, Graph, Node, Specialized
from rocke.expr import Condition, Term, evaluate


@frozen(eq=False)
class Input:
    """A field that the caller may set, or must if it has no default.

    Attributes:
        kind: `int`, `float` or `str`. A truth value is an int.
        least, most: Of an int.
        words: What a str may be, if not anything.
        items: The str is a list such as `"a,b:x"`, of these names, each with one of its kinds or
            by default the first. `field("NAME.a")` is that kind, or `""` if `a` is not listed.
    """

    name: str
    kind: type = int
    default: Term | None = None
    least: int = -(2**63)
    most: int = 2**63 - 1
    words: tuple[str, ...] = ()
    items: Mapping[str, Sequence[str]] = Factory(dict)

    def _fault(self, value: Any) -> str | None:
        """Why a caller may not set it to that value, if that is so."""
        if value is None:
            return f"{self.name} is missing" if self.default is None else None
        if self.kind is int and not self.least <= value <= self.most:
            return f"{self.name} is {value}; it must be {self.least} to {self.most}"
        if self.words and value not in self.words:
            return f"{self.name} {value!r:.40} is not supported; {choices(value, self.words)}"
        return None

    def _listed(self, value: Any) -> dict[str, str]:
        """The facts that give the kind of each of its items."""
        listed = dict(item.partition(":")[::2] for item in str(value).split(","))
        return {f"{self.name}.{name}": listed.get(name, "") for name in self.items}


@frozen(eq=False)
class Fact:
    """One that follows from those before it. It may replace one of them."""

    name: str
    value: Term


@frozen(eq=False)
class Problem:
    """Steps that run in order. They are compiled for the kinds of fields that come often.

    Attributes:
        alignments: By array, the bytes that must divide its address.
    """

    steps: Sequence[Input | Fact | Condition]
    alignments: Mapping[str, Term] = Factory(dict)
    _facts: Specialized[dict[str, Any]] = field(init=False, repr=False)
    _checked_facts: Specialized[dict[str, Any]] = field(init=False, repr=False)
    _check: Specialized[bool] = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        for name in ("_facts", "_checked_facts", "_check"):
            build = functools.partial(_compile, self, name != "_facts", name != "_check")
            object.__setattr__(self, name, Specialized(build))

    def facts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """For valid fields, of which None means the default. Lists are sorted, with their kinds."""
        return self._facts(fields) or self._interpret(fields, checks=False)

    def checked_facts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """`facts`, for fields of the right types that may break a limit or a condition.

        Raises:
            ArgumentError: An input is missing or beyond its limits, or a condition does not hold.
        """
        return self._checked_facts(fields) or self._interpret(fields, checks=True)

    def check(self, fields: Mapping[str, Any]) -> None:
        """Raise what `checked_facts` would, in less time."""
        if not self._check(fields):
            self._interpret(fields, checks=True)

    def _interpret(self, fields: Mapping[str, Any], *, checks: bool) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for step in self.steps:
            if isinstance(step, Fact):
                facts[step.name] = evaluate(step.value, facts)
            elif isinstance(step, Input):
                value = fields.get(step.name)
                if checks and (fault := step._fault(value)):
                    raise ArgumentError(fault)
                if value is None and step.default is not None:
                    value = evaluate(step.default, facts)
                facts[step.name] = value
                if step.items:
                    facts |= step._listed(value)
            elif checks and (reason := step.failure(facts)):
                raise ArgumentError(reason)
        return facts


def open_function(
    problem: Problem | None, graph: Graph, fields: Mapping[str, Any], varying: Sequence[str]
) -> tuple[Function, dict[str, Node]]:
    """A function of the fields that vary, which returns None beyond their limits, and all nodes."""
    steps = problem.steps if problem else ()
    limits = {x.name: (x.least, x.most) for x in steps if isinstance(x, Input) and x.kind is int}
    nodes = {name: graph.constant(value) for name, value in fields.items()}
    for name in varying:
        kind = type(fields[name])
        low, high = limits[name] if kind is int and name in limits else (-math.inf, math.inf)
        # Whether it is 0 is part of the form, and knowing that it is not settles many rules.
        nodes[name] = graph.variable(kind, 1 if low == 0 and fields[name] else low, high)
    function = Function([nodes[name] for name in varying])
    function.require_bounds()
    return function, nodes


def add_steps(
    problem: Problem, graph: Graph, function: Function, fields: Mapping[str, Node], *, checks: bool
) -> dict[str, Node]:
    """Add the problem's steps to a function, which then returns None where a check fails."""
    facts: dict[str, Node] = {}
    absent = graph.constant(None)

    def read(name: str) -> Node:
        return facts.get(name, FAIL)

    lower = graph.lowering(read)

    def define(name: str, node: Node) -> None:
        nonlocal lower
        if name in facts:  # terms that read it mean something else from now on
            lower = graph.lowering(read)
        function.compute(node)
        facts[name] = graph.settled(node)

    for step in problem.steps:
        if isinstance(step, Fact):
            define(step.name, lower(step.value))
        elif isinstance(step, Input):
            node = fields.get(step.name, absent)
            for holds in _limits(step, graph, node) if checks else ():
                function.require(holds)
            node = lower(step.default) if node is absent and step.default is not None else node
            define(step.name, node)
            for name, kind in step._listed(node.value).items() if step.items else ():
                define(name, graph.constant(kind) if node.is_constant else FAIL)
        elif checks:
            function.require(lower(step.holds))
    return facts


def _limits(step: Input, graph: Graph, node: Node) -> list[Node]:
    if node.is_constant:
        return [graph.constant(not step._fault(node.value))]
    if step.kind is not int:
        return [graph.constant(not step.words)]
    least, most = graph.constant(step.least), graph.constant(step.most)
    return [graph.apply("<=", least, node), graph.apply("<=", node, most)]


def _compile(
    problem: Problem,
    checks: bool,
    has_facts: bool,
    fields: Mapping[str, Any],
    varying: Sequence[str],
) -> Callable[..., Any]:
    function, nodes = open_function(problem, graph := Graph(), fields, varying)
    facts = add_steps(problem, graph, function, nodes, checks=checks)
    if not has_facts:
        function.add("return True")
        return function.compile("check")
    function.add("facts = {}.copy()", {name: node.value for name, node in facts.items()})
    for name, node in facts.items():
        if not node.is_constant:
            function.add("facts[{}] = {}", name, node)
    function.add("return facts")
    return function.compile("facts")
