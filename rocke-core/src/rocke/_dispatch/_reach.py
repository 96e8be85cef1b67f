"""Finds one request for each set of kernels that dispatch can choose over some ranges of sizes.

It is a branch and bound over boxes of sizes. Interval arithmetic on the rules gives every spec that
could win anywhere in a box. If each of those has been found, the box is done. Otherwise dispatch
is asked at a corner, and the box is split. So nothing is missed, and nothing is found that no
request reaches. Where the rules are not data, or may fail, each size is dispatched.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rocke._compile._counts import SHARED, shared_program, shared_spec
from rocke._dispatch._choice import Choice
from rocke._dispatch._compiled import UNSET, Contender
from rocke._dispatch._selector import Selector
from rocke._dispatch._verdicts import as_facts, heuristics_of, legal_spec
from rocke._errors import ArgumentError, UnsupportedError
from rocke._specialize import FAIL, Function, Graph, Node
from rocke._specialize._intervals import Blame, Interval, Intervals, UnboundedError
from rocke.plugin import Candidate, Request
from rocke.plugin._problem import add_steps

MAX_STEPS = 10_000
"""The boxes and the single requests that one search may look at."""

_MOST_OPEN = 4
"""The specs of one candidate that are tried in a box. With more, it is split first."""

Found = dict[tuple[str, Any], Choice]
"""By the candidate's name, and the spec that stands for all those with the same kernels."""


class _Recorder(Function):
    """Keeps what a function would compute and require, in order."""

    def __init__(self) -> None:
        self.computed: dict[Node, None] = {}
        self.required: list[Node] = []

    def compute(self, node: Node) -> None:
        if not node.is_constant:
            self.computed[node] = None

    def require(self, condition: Node, otherwise: Any = None) -> None:
        self.required.append(condition)


class _Bounds:
    """What one candidate's rules can give in a box."""

    def __init__(
        self, selector: Selector, graph: Graph, lower: Callable[[Any], Node], candidate: Candidate
    ) -> None:
        self._family, self._target = selector.family, selector.target
        self._graph, self._lower, self.candidate = graph, lower, candidate
        heuristics = heuristics_of(selector.plugins, candidate, self._target)
        contender = Contender(graph, lower, self._family, self._target, candidate, heuristics)
        self._fields, self._ranker = contender.advise(steps := _Recorder(), {})
        self._steps, self._ranks = list(steps.computed), contender.ranks
        self._outcomes: dict[Any, tuple[Any, list[Node], Node] | None] = {}

    def least_rank(self, box: Intervals) -> float:
        return min(x.low if x.may_raise else _ends(box.of(x))[0] for x in self._ranks)

    def outcomes(self, box: Intervals, blame: set[Any]) -> Iterator[tuple[Any, float, float]]:
        """Each spec that it may have, with its least and its greatest rank. Declining is infinite.

        `blame` is told of all that is left open.
        """

        def seen(value: Any) -> Any:
            blame.update(value.blame if type(value) is Interval else ())
            return value

        for node in self._steps:  # Any of them may fail, even one that a later step replaces.
            box.of(node)
        counts = self._family.run_time_counts
        keys = [(node, name in counts) for name, node in self._fields.items()]
        options = {key: _values(box, *key, blame) for key in (*keys, (self._ranker, False))}
        if math.prod(map(len, options.values())) > _MOST_OPEN:
            raise UnboundedError(frozenset())
        for values in itertools.product(*options.values()):
            if (key := (*values, *map(type, values))) not in self._outcomes:
                self._outcomes[key] = self._outcome(dict(zip(options, values, strict=True)))
            spec, conditions, rank = self._outcomes[key] or (None, [], None)
            truths = []
            for condition in conditions:
                truths.append(seen(box.truth(condition)))
                if truths[-1] is False:
                    break
            if rank is None or False in truths:
                yield None, math.inf, math.inf
            else:
                low, high = _ends(seen(box.of(rank)))
                yield spec, low, high if all(x is True for x in truths) else math.inf

    def _outcome(self, values: Mapping[Any, Any]) -> tuple[Any, list[Node], Node] | None:
        """The spec for these values of its fields, with its conditions and its rank; or None."""
        family, counts = self._family, self._family.run_time_counts
        fields = {name: values[node, name in counts] for name, node in self._fields.items()}
        fields = {name: value for name, value in fields.items() if value is not UNSET}
        try:
            spec = legal_spec(family, fields, self._target)
            program = shared_program(family, spec, self._target)
        except ArgumentError:
            return None
        whole = {name: self._graph.constant(x) for name, x in family.spec_fields(spec).items()}
        whole |= {name: self._fields[name] for name in counts if name in fields}
        fill = self._graph.filling(as_facts(whole))
        conditions = (*self.candidate.conditions, *program.conditions)
        rank = fill(self._ranks[values[self._ranker, False]])
        return spec, [fill(self._lower(each.holds)) for each in conditions], rank


def _ends(value: Any) -> tuple[float, float]:
    if type(value) is Interval:
        return value.low, value.high
    if not isinstance(value, int | float):  # Such a rank makes its candidate decline.
        return math.inf, math.inf
    return value, value


def _values(box: Intervals, node: Node, is_count: bool, blame: set[Any]) -> Sequence[Any]:
    """Those that a field may have, as far as kernels tell them apart."""
    if type(value := box.of(node)) is not Interval:
        return [min(value, SHARED) if is_count and type(value) is int else value]
    if is_count and value.low >= SHARED:
        return [SHARED]
    blame |= value.blame
    kinds = node.types - {object}
    if len(kinds) != 1 or not kinds <= {bool, int} or not value.step:
        raise UnboundedError(value.blame)
    ends = (value.low, SHARED + 1) if is_count else (value.low, value.high + 1, value.step)
    return list(map(next(iter(kinds)), range(*ends)[: _MOST_OPEN + 1]))


class Search:
    """One search, over one range for each field that varies.

    Args:
        ranges: Of the fields that vary.
        request_at: Makes the request for their values, or raises `ArgumentError`.
        stated: The other inputs of the family's problem, or None if its facts are not data.
    """

    def __init__(
        self,
        selector: Selector,
        ranges: Mapping[str, range],
        request_at: Callable[[Mapping[str, int]], Request],
        stated: Mapping[str, Any] | None,
    ) -> None:
        self._selector, self._request_at, self._found = selector, request_at, Found()
        self._steps, self._graph = 0, Graph()
        self._names = {self._graph.variable(int, x[0], x[-1]): name for name, x in ranges.items()}
        self._whole = {node: ranges[name] for node, name in self._names.items()}
        self._checks: list[Node] = []
        self._candidates = self._analyse(stated) if ranges and stated else None

    def _analyse(self, stated: Mapping[str, Any]) -> list[_Bounds]:
        selector, graph, steps = self._selector, self._graph, _Recorder()
        assert selector.family.problem
        fields = {name: graph.constant(value) for name, value in stated.items()}
        fields |= {name: node for node, name in self._names.items()}
        facts = add_steps(selector.family.problem, graph, steps, fields, checks=True)
        facts |= {name: graph.constant(value) for name, value in selector.target.facts.items()}
        self._checks = steps.required
        lower = graph.lowering(
            lambda name: graph.hole(name) if name.startswith("spec.") else facts.get(name, FAIL)
        )
        own = (x for x in selector.plugins.so_far("candidates") if x.family == selector.family.name)
        return [_Bounds(selector, graph, lower, each) for each in own]

    def run(self) -> Found:
        """Raises `UnsupportedError` if it would take over `MAX_STEPS`."""
        boxes = [Intervals(self._whole)]
        while boxes:
            self._spend(1)
            if (blame := self._left_open(box := boxes.pop())) is None:
                continue
            if blame:
                boxes += (Intervals(part, box) for part in _split(box.ranges, blame))
                continue
            self._spend(math.prod(map(len, box.ranges.values())))
            for point in itertools.product(*box.ranges.values()):
                self._visit(point)
        return self._found

    def _left_open(self, box: Intervals) -> Blame | None:
        """None if the box can hold nothing new. With nothing to blame, each size must be tried."""
        if self._candidates is None:
            return frozenset()
        blame: set[Any] = set()
        try:
            winners = self._winners(box, blame)
        except UnboundedError as error:
            return self._if_valid(box, error.blame or frozenset(blame))
        if winners <= self._found.keys():
            return None
        if not self._visit([own[0] for own in box.ranges.values()]):
            return self._if_valid(box, frozenset(blame))
        return None if winners <= self._found.keys() else frozenset(blame)

    def _winners(self, box: Intervals, blame: set[Any]) -> set[tuple[str, Any]]:
        """The keys of all that may win somewhere in the box."""
        order = {(x.least_rank(box), x.candidate.name): x for x in self._candidates or ()}
        sure, possible = (math.inf, ""), []
        for least, name in sorted(order):
            if sure < (least, name):
                break
            outcomes = list(order[least, name].outcomes(box, blame))
            possible += [(low, name, spec) for spec, low, _ in outcomes if spec is not None]
            sure = min(sure, (max(high for *_, high in outcomes), name))
        is_open = sure[0] == math.inf
        return {(name, spec) for low, name, spec in possible if is_open or (low, name) <= sure}

    def _if_valid(self, box: Intervals, blame: Blame) -> Blame | None:
        """None if the box holds no request. What decides that is blamed if nothing else is."""
        for check in self._checks:
            with contextlib.suppress(UnboundedError):
                if (holds := box.truth(check)) is False:
                    return None
                blame = blame or (frozenset() if holds is True else holds.blame)
        return blame

    def _visit(self, point: Sequence[int]) -> bool:
        """Adds the choice for these sizes, and says whether they make a request."""
        selector = self._selector
        try:
            request = self._request_at(dict(zip(self._names.values(), point, strict=True)))
            request.facts()
        except ArgumentError:
            return False
        best = selector.verdicts(request)[:1]
        if best and not best[0].reason:
            name, spec = best[0].candidate, best[0].spec
            key = name, shared_spec(selector.family, spec, selector.target)
            self._found.setdefault(key, Choice(selector, request, name, spec))
        return True

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            names = ", ".join(self._names.values())
            raise UnsupportedError(
                f"finding every {self._selector.family.name} kernel for these ranges of {names} on "
                f"{self._selector.target.name} takes over {MAX_STEPS} steps; give fewer of them as "
                "ranges, or narrow them, or give them a step"
            )


def _split(ranges: Mapping[Node, range], blame: Blame) -> Iterator[dict[Node, range]]:
    """By remainders if those are to blame. Else where ratios are equal: rules compare products."""
    place = {node: n for n, node in enumerate(ranges)}

    def urgency(suspect: tuple[Node, int]) -> tuple[Any, ...]:
        own, prime = ranges[suspect[0]], suspect[1]
        ratio = (own[-1] - own[0]) / (abs(own[0]) + 1)
        return (-own.step, -prime) if prime > 1 else (-math.inf, 0), ratio, place[suspect[0]]

    node, prime = max(blame, key=urgency)
    own = ranges[node]
    middle = bisect.bisect(own, math.isqrt(own[0] * own[-1])) if own[0] > 0 else len(own) // 2
    parts = [own[n::prime] for n in range(prime)] if prime > 1 else [own[middle:], own[:middle]]
    return ({**ranges, node: part} for part in parts if part)
