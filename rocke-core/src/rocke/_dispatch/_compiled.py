"""Selection as straight-line code. It must choose what the interpreter in `_verdicts` would.

Candidates are tried in the order of the lowest rank that each could have, until none that is left
could win. For each, the code computes the fields of its spec that depend on the sizes, and looks
those up. The first time that it meets them, the family's legality function is asked, and what is
left of the spec's conditions and rank is compiled.

Whatever is unusual makes the code raise, and so leaves the request to the interpreter: a rule that
fails, a heuristic that is a function, or an entry of a tuning table that may have to be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocke._dispatch._table_index import TableIndex
from rocke._dispatch._verdicts import as_facts, legal_spec, program_of
from rocke._errors import ArgumentError
from rocke._fork import no_fork
from rocke._specialize import FAIL, NUMBERS, Function, Graph, Node
from rocke.expr import Term
from rocke.plugin import Candidate, Family, Heuristic
from rocke.target import Target

Winner = tuple[float, str, Any]
"""A rank, a candidate's name and its spec. The least of these wins."""

_DECLINED: Winner = (math.inf, chr(0x10FFFF), None)
UNSET = object()
_MAX_SPECS = 4096


def add_selection(
    graph: Graph,
    function: Function,
    facts: Mapping[str, Node],
    family: Family,
    target: Target,
    advice: Mapping[Candidate, TableIndex],
    given: Mapping[str, Term],
) -> None:
    """End the function: it returns the `Winner`, or None if the interpreter must decide."""
    known = {**facts, **{name: graph.constant(value) for name, value in target.facts.items()}}

    def read(name: str) -> Node:
        return graph.hole(name) if name.startswith("spec.") else known.get(name, FAIL)

    lower, contenders = graph.lowering(read), []
    for candidate, index in advice.items():
        for names, entries in index.entries.items():
            function.add("if {} in {}: return None", [known.get(x, FAIL) for x in names], entries)
        conditions = (lower(condition.holds) for condition in candidate.conditions)
        if all(node.value or not node.is_constant for node in conditions):
            contenders.append(Contender(graph, lower, family, target, candidate, index.rules))

    function.add("best = {}", _DECLINED)
    for contender in sorted(contenders, key=lambda each: each.bound):
        function.add("if best < {}: return best", contender.bound)
        contender.add_to(function, given)
    function.add("return None if best is {} else best", _DECLINED)


class Contender(dict[tuple[Any, ...], Callable[..., Winner]]):
    """One candidate. It maps the values of its varying fields to the function that ranks them.

    Attributes:
        bound: The least that its rank and name could be.
    """

    def __init__(
        self,
        graph: Graph,
        lower: Callable[[Term], Node],
        family: Family,
        target: Target,
        candidate: Candidate,
        heuristics: Sequence[Heuristic],
    ) -> None:
        self._graph, self._lower, self._family, self._target = graph, lower, family, target
        self._candidate = candidate
        whens = ((each, lower(each.when)) for each in heuristics)
        self._heuristics = [each for each, when in whens if when.value or not when.is_constant]
        ranks = (candidate.rank, *(each.rank for each in self._heuristics))
        self.ranks = [lower(rank) for rank in ranks if rank is not None]
        self.bound = min(rank.low for rank in self.ranks), candidate.name

    def add_to(self, function: Function, given: Mapping[str, Term]) -> None:
        """Add the lines that replace `best` if this candidate is better."""
        self._parameters = function.parameters
        self._fields, self._ranker = self.advise(function, given)
        nodes = dict.fromkeys((*self._fields.values(), self._ranker))
        self._key = [node for node in nodes if not node.is_constant]
        # 1, 1.0 and True are one key, but not one spec.
        mixed = [node for node in self._key if len(node.types & NUMBERS) > 1]
        key = [*self._key, *(self._graph.call(type, node) for node in mixed)]
        arguments = ", ".join(["{}"] * len(self._parameters))
        function.add(f"found = {{}}[{{}}]({arguments})", self, key, *self._parameters)
        function.add("if found < best: best = found")

    def advise(self, function: Function, given: Mapping[str, Term]) -> tuple[dict[str, Node], Node]:
        """The fields after every heuristic, and the index of the rank that counts."""
        graph, lower = self._graph, self._lower
        unset, ranker, ranks = graph.constant(UNSET), graph.constant(0), 0
        wanted = {**self._family.inferred, **self._candidate.spec}
        terms = {name: lower(term) for name, term in wanted.items()}
        optional: set[str] = set()

        def evaluate() -> dict[str, Node]:
            """Each field may read those before it, but not one that only some requests get."""
            fields: dict[str, Node] = {}
            readable: dict[str, Node] = {}
            for name, term in (terms | {x: lower(term) for x, term in given.items()}).items():
                node = graph.filling(readable)(term)
                function.compute(node)
                fields[name] = graph.settled(node)
                if name not in optional:
                    readable[f"spec.{name}"] = fields[name]
            return fields

        def present(node: Node) -> Node:
            if object not in node.types:
                return node
            return graph.where(graph.apply("==", node, unset), FAIL, node)

        fields = evaluate()
        for each in self._heuristics:
            so_far = as_facts({name: present(node) for name, node in fields.items()})
            function.compute(when := graph.filling(so_far)(lower(each.when)))
            when = graph.settled(when)
            if each.rank is not None:
                ranker = graph.where(when, graph.constant(ranks := ranks + 1), ranker)
            if callable(each.spec) or each.tuned_for is not None:
                function.compute(graph.where(when, FAIL, unset))
            elif when.value or not when.is_constant:
                optional.update(() if when.is_constant else each.spec.keys() - terms.keys())
                for name, term in each.spec.items():
                    terms[name] = graph.where(when, lower(term), terms.get(name, unset))
                fields = evaluate()
        return fields, ranker

    @no_fork()
    def __missing__(self, key: tuple[Any, ...]) -> Callable[..., Winner]:
        if len(self) >= _MAX_SPECS:
            self.clear()
        return self.setdefault(key, self._compile(dict(zip(self._key, key, strict=False))))

    def _compile(self, values: Mapping[Node, Any]) -> Callable[..., Winner]:
        """The conditions and the rank of the spec that these values of the key's nodes ask for."""
        graph, family, target = self._graph, self._family, self._target
        fields = {name: values.get(node, node.value) for name, node in self._fields.items()}
        try:
            spec = legal_spec(family, {k: v for k, v in fields.items() if v is not UNSET}, target)
            conditions = (*self._candidate.conditions, *program_of(family, spec, target).conditions)
        except ArgumentError:
            return lambda *_: _DECLINED
        whole = {name: graph.constant(value) for name, value in family.spec_fields(spec).items()}
        fill, simplify = graph.filling(as_facts(whole)), graph.assuming(values)
        function = Function(self._parameters)
        for condition in conditions:
            function.require(simplify(fill(self._lower(condition.holds))), _DECLINED)
        rank = simplify(fill(self.ranks[values.get(self._ranker, self._ranker.value)]))
        function.add(
            "return {}, {}, {}",
            rank if rank.types <= NUMBERS else FAIL,
            self._candidate.name,
            graph.constant(spec),
        )
        return function.compile("rank")
