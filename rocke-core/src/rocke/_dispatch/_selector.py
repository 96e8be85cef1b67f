"""One family's candidates on one target, and the choice among them.

The rules are interpreted until a form of request has come a few times. From then on a compiled
function finds the winner, and the interpreter is asked only for the reasons.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocke._dispatch._compiled import Winner, add_selection
from rocke._dispatch._names import checked_rules
from rocke._dispatch._table_index import TableIndex
from rocke._dispatch._verdicts import Verdict, heuristics_of, judge
from rocke._registry import Registry
from rocke._specialize import Function, Graph, Node, Specialized
from rocke.plugin import Candidate, Family, Request
from rocke.plugin._problem import add_steps, open_function
from rocke.target import Target


class Selector:
    """Chooses for the requests of one family on one target, with the plugins of one registry."""

    def __init__(self, plugins: Registry, family: Family, target: Target) -> None:
        self.plugins, self.family, self.target = plugins, family, target
        self.rules = checked_rules(plugins, family.name)
        own = self.rules.candidates
        self._advice = {each: TableIndex(heuristics_of(plugins, each, target)) for each in own}
        self.homeless = homeless_entries(plugins)
        self._is_stated = bool(family.problem) and hasattr(family.request, "stated")
        self._compiled = Specialized(self._compile)

    def winner(self, request: Any) -> Winner | None:
        """The compiled rules' choice. None means that `verdicts` must decide."""
        return self._compiled(request.stated if self._is_stated else request.facts())

    def verdicts(self, request: Request) -> list[Verdict]:
        """How each candidate fares, with the winner first."""
        facts = {**request.facts(), **self.target.facts}
        verdicts = (
            judge(self.family, candidate, index.heuristics_for(facts), request, self.target, {})
            for candidate, index in self._advice.items()
        )
        return sorted(verdicts, key=lambda each: (each.rank is None, each.rank, each.candidate))

    def add_to(
        self, graph: Graph, function: Function, facts: Mapping[str, Node], spec: object = None
    ) -> None:
        """End a function with the choice for these facts. A `spec` replaces the candidates."""
        advice = self._advice if spec is None else {given_candidate(self.family): TableIndex(())}
        given = {} if spec is None else self.family.spec_fields(spec)
        add_selection(graph, function, facts, self.family, self.target, advice, given)

    def _compile(self, fields: Mapping[str, Any], varying: Sequence[str]) -> Callable[..., Any]:
        problem = self.family.problem if self._is_stated else None
        function, nodes = open_function(problem, graph := Graph(), fields, varying)
        if problem:
            nodes = add_steps(problem, graph, function, nodes, checks=True)
        self.add_to(graph, function, nodes)
        return function.compile("select")


selector_for = functools.lru_cache(maxsize=256)(Selector)


def given_candidate(family: Family) -> Candidate:
    """Stands for a spec that the caller gives."""
    return Candidate(name="given", family=family.name, description="yours", spec={}, rank=0)


@functools.lru_cache(maxsize=8)
def homeless_entries(plugins: Registry) -> tuple[str, ...]:
    """The tuned entries that nothing installed can use, counted by table and cause."""
    counts: Counter[tuple[str, str]] = Counter()
    for each in plugins.all("heuristics"):
        if each.tuned_for is not None:
            needs = [
                ("families", "family", each.family),
                ("candidates", "candidate", f"{each.family}.{each.candidate}"),
                *(("targets", "arch", name) for name in each.target_names),
            ]
            lacking = (f"{noun} {n!r}" for kind, noun, n in needs if not plugins.is_taken(kind, n))
            if what := next(lacking, None):
                counts[plugins.owner("heuristics", each.name), what] += 1
    return tuple(
        f"{owner}: no {what} is installed, so its tuned entries ({count}) are skipped"
        for (owner, what), count in counts.items()
    )
