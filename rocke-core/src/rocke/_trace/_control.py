"""What a rewritten function calls in place of Python's control flow.

Each statement is Python's own until it meets a traced value, and then becomes a node. The body of
such a loop is run again until the types of the variables that it changes have settled.
"""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rocke._errors import SpecError
from rocke._trace import _debug, _nodes
from rocke._trace._advice import Missing
from rocke._trace._axes import Steps, traced_range
from rocke._trace._collectives import Kind
from rocke._trace._elementwise import convert, inside, node_of, select
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Counter, Node, Variable
from rocke._trace._tile import Tile
from rocke._trace._variables import Path, Snapshot, assign, fitted, is_same, joint_kind
from rocke.ir import i1, i32, i64
from rocke.lang import maximum, minimum, where
from rocke.lang._tracer import fail, here

JUMP = "_rocke_jump"
"""The variables whose names begin so say that a `break`, `continue` or `return` has been met."""

RESULT = "_rocke_result"
"""The variable that holds what a function returns."""

ANYTHING = Missing("the function has not returned yet")
"""A function's result until it returns one."""

_GO = "<go>"
_MOST_PASSES = 16
_DONE = object()


def _condition(value: Any) -> Tile | bool:
    if not isinstance(value, Tile):
        return bool(value)
    if value.shape:
        fail(f"a condition is one truth value, not {value.shape}; use where(), any() or all()")
    return value.to(i1)


class _Statement:
    """Attributes:
    values: If there are any, what the function's variables, `names`, must now be set to.
    """

    def __init__(self, names: Sequence[str], noun: str) -> None:
        self._names, self._where = names, f"the {noun} at {here()}"
        self.values: list[Any] = []

    def _set(self, variables: Mapping[str, Any]) -> None:
        self.values = [
            variables[name] if name in variables else Missing(f"{name} has no value yet")
            for name in self._names
        ]

    def _lost(self, name: str, reason: str) -> Missing:
        if name not in self._names:
            fail(f"{name} {reason}")
        return Missing(f"{'the result' if name == RESULT else name} {reason}")

    def _unlike(self, name: str, a: Any, b: Any) -> Missing:
        change = f"is {a!r:.60} on one path through {self._where}, and {b!r:.60} on another"
        change = f"changes its length, its keys or its kind in {self._where}" if a is b else change
        rule = "only the values of tiles and numbers can depend on the path"
        return self._lost(name, f"{change}; {rule}")


def _variable(owner: _nodes.Loop | _nodes.Branch, kind: Kind) -> Variable:
    dtype, shape, edges = kind
    made = graph().add(Variable(owner=owner, dtype=dtype, shape=shape), is_listed=False)
    made.edges = tuple(edges)
    owner.results.append(made)
    return made


class Branch(_Statement):
    """An `if`. With `has_jumped`, its second arm is the path of a jump, and needs no values."""

    def __init__(self, names: Sequence[str], test: Any, has_jumped: bool = False) -> None:
        super().__init__(names, "`if`")
        self._test, self._has_jumped = _condition(test), has_jumped
        self.is_traced = isinstance(self._test, Tile)
        self.takes_second = self.is_traced or not self._test

    def takes_first(self, variables: Mapping[str, Any]) -> bool:
        if not isinstance(self._test, Tile):
            return self._test
        self._before = Snapshot(variables)
        self._node = graph().add(_nodes.Branch(operands=(self._test.node,)))
        graph().enter(self._node.arms[0])
        return True

    def switch(self, variables: Mapping[str, Any]) -> list[Any]:
        self._first = Snapshot(variables)
        graph().leave()
        graph().enter(self._node.arms[1])
        self._set(self._before.restored())
        return self.values

    def join(self, variables: Mapping[str, Any]) -> list[Any]:
        arms = self._first, Snapshot(variables)
        graph().leave()
        joined, in_place = dict(arms[1].variables), arms[0].shared_with(arms[1])
        jumped = [self._jumps(arms[0]), self._has_jumped or self._jumps(arms[1])]
        for name in dict.fromkeys([*arms[0].variables, *joined]):
            values = [arm.variables.get(name, Missing("")) for arm in arms]
            lacks = [isinstance(value, Missing) for value in values]
            leaves = [arm.leaves.get(name, {}) for arm in arms]
            if any(lacks):
                gone = lacks.index(True)
                if all(lacks) or not (jumped[gone] or values[gone] is ANYTHING):
                    reason = (
                        f"has a value on only one path through {self._where}; give it one first"
                    )
                    joined[name] = values[1] if all(lacks) else self._lost(name, reason)
                    continue
                joined[name], kept = values[1 - gone], leaves[1 - gone]
                leaves[gone] = {at: False if isinstance(x, Tile) else x for at, x in kept.items()}
            if (changes := _changes(*leaves)) is None:
                joined[name] = self._unlike(name, *values)
            for path, kind in (changes or {}).items():
                if any(lacks):
                    kind = (leaves[1 - gone][path].dtype, *kind[1:])
                assign(joined, path, self._merged(kind, [x[path] for x in leaves]), in_place)
        self._set(joined)
        return self.values

    def _jumps(self, arm: Snapshot) -> bool:
        raised = (name for name, x in arm.variables.items() if name.startswith(JUMP) and x is True)
        return any(self._before.variables.get(name) is not True for name in raised)

    def _merged(self, kind: Kind, values: Sequence[Any]) -> Tile:
        variable = _variable(self._node, kind)
        for arm, value in zip(self._node.arms, values, strict=True):
            with graph().inside(arm):
                variable.operands += (fitted(value, kind),)
        variable.edges = tuple(self._edge(edge, variable.operands) for edge in variable.edges)
        return Tile(variable)

    def _edge(self, edge: Affine, values: Sequence[Node]) -> Affine:
        """An edge of one arm's value cuts only if that arm ran, unless an axis ends there."""
        if edge.scalar in graph().ends or all(edge in value.edges for value in values):
            return edge
        places, dtype = edge - edge.scalar, i64 if edge.is_wide else i32
        room = _variable(self._node, (dtype, {}, ()))
        for arm, value in zip(self._node.arms, values, strict=True):
            with graph().inside(arm):
                form = edge.scalar if edge in value.edges else Affine.of(1) - places.least
                room.operands += (convert(node_of(form), dtype),)
        return Affine.of(room) + places


def _changes(old: Mapping[Path, Any], new: Mapping[Path, Any]) -> dict[Path, Kind] | None:
    """The kind of each leaf that differs, or None if they differ in more than their values."""
    if old.keys() != new.keys():
        return None
    kinds = {at: joint_kind(old[at], new[at]) for at in old if not is_same(old[at], new[at])}
    return {at: kind for at, kind in kinds.items() if kind} if all(kinds.values()) else None


class Loop(_Statement):
    """A `for` over `items`, or a `while`. `advance` comes before each step, and after the last."""

    def __init__(self, names: Sequence[str], *items: Any) -> None:
        super().__init__(names, "loop")
        self._steps = items[0] if items and isinstance(items[0], Steps) else None
        self._items: Iterator[Any] | None = iter(*items) if items and not self._steps else None
        self._node: _nodes.Loop | None = None
        self._kinds: dict[Path, Kind] = {}
        self._lost_names: dict[str, Missing] = {}
        self._in_place: set[Path] = set()
        self._passes = itertools.count(1)
        self.item: Any = None
        self.is_done = False

    def advance(self, proceeds: Any, variables: Mapping[str, Any]) -> None:
        proceeds = _condition(proceeds)
        if self._node:
            self._end_pass(self._node, Snapshot({**variables, _GO: proceeds}))
        elif self._steps or (isinstance(proceeds, Tile) and not self._items):
            self._before, self._mark = (
                Snapshot({**variables, _GO: proceeds}),
                graph().block.nodes[:],
            )
            self._kinds = {(_GO,): (i1, {}, ())} if isinstance(proceeds, Tile) else {}
            self._begin_pass()
        else:
            self.item = _DONE if proceeds is False else self._items and next(self._items, _DONE)
            self.is_done = self.item is _DONE

    def guard(self, proceeds: Any) -> Any:
        """Whether a step's body runs. An unrolled loop goes on after a traced `break`."""
        return True if self._node else proceeds

    def _with_variables(self) -> dict[str, Any]:
        variables = self._before.restored() | self._lost_names
        for path, variable in self._carried.items():
            assign(variables, path, Tile(variable), self._in_place)
        return variables

    def _begin_pass(self) -> None:
        if next(self._passes) > _MOST_PASSES:
            fail(f"the variables of {self._where} keep changing their types or their axes")
        active, steps, leaves = graph(), self._steps, self._before.leaves
        active.block.nodes[:] = self._mark
        firsts = {at: fitted(leaves[str(at[0])][at], kind) for at, kind in self._kinds.items()}
        loop = self._node = active.add(_nodes.Loop(operands=(steps.count,) if steps else ()))
        self._carried = {path: _variable(loop, kind) for path, kind in self._kinds.items()}
        for path, variable in self._carried.items():
            variable.operands = (firsts[path],)
        loop.proceeds = self._carried.get((_GO,))
        active.enter(loop.body)
        loop.counter = active.add(Counter(dtype=i32, is_natural=True, loop=loop))
        self._entered = Snapshot(variables := self._with_variables())
        self._set(variables)
        if steps:
            loop.pipelining, loop.starts_at_zero = steps.pipelining, steps.starts_at_zero
            if loop.pipelining and loop.proceeds:
                fail("a pipelined loop cannot be left early; give it a `stop`, or use tiles()")
            self.item = steps.item(loop.counter)

    def _end_pass(self, loop: _nodes.Loop, after: Snapshot) -> None:
        settled = dict(self._kinds), len(self._lost_names)
        self._in_place = self._entered.shared_with(after)
        for name, leaves in self._entered.leaves.items():
            if not isinstance(self._entered.variables[name], Missing):
                self._widen(loop, name, leaves, after)
        result = after.variables.get(RESULT, ANYTHING)
        if finds_result := self._before.variables.get(RESULT) is ANYTHING is not result:
            self._carry_result(loop, after)
        if finds_result or (self._kinds, len(self._lost_names)) != settled:
            graph().leave()
            self._begin_pass()
            return
        for path, variable in self._carried.items():
            following = fitted(after.leaves[str(path[0])][path], self._kinds[path])
            exists = inside(edge for edge in following.edges if _is_of_a_step(edge, loop))
            variable.operands += (select(exists, following, variable) if exists else following,)
        graph().leave()
        variables, reason = self._with_variables(), f"has a value only inside {self._where}"
        for name, value in after.variables.items():
            is_new = isinstance(variables.get(name, ANYTHING), Missing)
            if is_new and not (name in self._lost_names or isinstance(value, Missing)):
                variables[name] = Missing(f"{name} {reason}; give it a first value before that")
        self._set(variables)
        self.is_done = True

    def _carry_result(self, loop: _nodes.Loop, after: Snapshot) -> None:
        """Gives the result that a step returns a first value, which nothing will read."""
        variables = self._before.restored() | {RESULT: after.variables[RESULT]}
        for path, leaf in after.leaves[RESULT].items():
            if isinstance(leaf, Tile):
                self._carry(loop, path, (leaf.dtype, leaf.shape, leaf.node.edges))
                assign(variables, path, False, ())
        self._before = Snapshot(variables)

    def _carry(self, loop: _nodes.Loop, path: Path, kind: Kind) -> None:
        self._kinds[path] = *kind[:2], tuple(x for x in kind[2] if not _is_of_a_step(x, loop))

    def _widen(
        self, loop: _nodes.Loop, name: str, old: Mapping[Path, Any], after: Snapshot
    ) -> None:
        """Makes the kinds of a variable's leaves hold what a step leaves in them."""
        new, value = after.leaves.get(name, {}), after.variables.get(name)
        if (changes := _changes(old, new)) is None:
            first = self._before.variables[name]
            lost = value if isinstance(value, Missing) else self._unlike(name, first, value)
            self._lost_names[name] = lost
            self._kinds = {path: kind for path, kind in self._kinds.items() if path[0] != name}
        for path, kind in (changes or {}).items():
            self._carry(loop, path, kind)


def _is_of_a_step(edge: Affine, loop: _nodes.Loop) -> bool:
    def is_inner(term: Node) -> bool:
        return term in loop.results or bool(term.block and loop in term.block.owners)

    return any(is_inner(term) for term, _ in edge.terms)


def _without_effects(compute: Callable[[], Any]) -> Any:
    before, value = graph().effects, compute()
    if graph().effects != before:
        fail("all of this expression is computed, so it may write nothing; use an `if` statement")
    return value


def _truth(value: Any) -> Any:
    return value.to(i1) if isinstance(value, Tile) else bool(value)


def both(first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`, and for tiles element by element."""
    if not isinstance(first, Tile):
        return first and second()
    return _truth(first) & _truth(_without_effects(second))


def either(first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`, likewise."""
    if not isinstance(first, Tile):
        return first or second()
    return _truth(first) | _truth(_without_effects(second))


def negation(value: Any) -> Any:
    return ~_truth(value) if isinstance(value, Tile) else not value


def choice(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if test else second()`."""
    if not isinstance(test, Tile):
        return first() if test else second()
    return _chosen(_truth(test), _without_effects(first), _without_effects(second))


def _chosen(test: Tile, a: Any, b: Any) -> Any:
    if type(a) is type(b) is tuple and len(a) == len(b):
        return tuple(_chosen(test, x, y) for x, y in zip(a, b, strict=True))
    return where(test, a, b)


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Callable[[], Any]]) -> Any:
    """`a < b < c`, as `a` and then each comparison with the means to get its right side."""
    (compare, get), *rest = links
    holds = compare(left, right := get())
    return both(holds, lambda: chain(right, *rest)) if rest else holds


def check(test: Any, message: Callable[[], Any] = tuple) -> None:
    """`assert`. One of constants that fails makes these constants illegal."""
    if not isinstance(test, Tile) and test:
        return
    items = text if isinstance(text := message(), tuple) else (text,)
    if isinstance(test, Tile):
        _debug.check(_truth(test), *items)
    else:
        raise SpecError(f"{here()}: {' '.join(map(str, items)) or 'the assertion fails'}")


def result(value: Any) -> Any:
    return None if value is ANYTHING else value


def _range(*bounds: Any) -> range | Steps:
    is_traced = any(isinstance(bound, Tile) for bound in bounds)
    return traced_range(*bounds) if is_traced else range(*bounds)


def _extreme(builtin: Any, function: Callable[..., Any], *items: Any, **options: Any) -> Any:
    """`min` or `max`."""
    if len(items) == 1 and isinstance(items[0], Tile):
        fail(f"to reduce a tile, use its method {builtin.__name__}(); this takes two tiles or more")
    items = (list(items[0]),) if len(items) == 1 else items
    values = items[0] if len(items) == 1 else items
    if "key" in options or not any(isinstance(value, Tile) for value in values):
        return builtin(*items, **options)
    return functools.reduce(function, values)


BUILTINS: Mapping[str, Callable[..., Any]] = {
    "print": _debug.show,
    "range": _range,
    "min": functools.partial(_extreme, min, minimum),
    "max": functools.partial(_extreme, max, maximum),
}


def builtin(name: str, found: Any) -> Any:
    """What takes tiles too, in place of that builtin; unless the name means something else."""
    return BUILTINS[name] if found is getattr(builtins, name) else found
