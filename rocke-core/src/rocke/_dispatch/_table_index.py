"""Finds the entries of tuning tables by their facts, so that thousands cost one look-up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rocke.expr import Expr, Facts, Term
from rocke.plugin import Heuristic


class TableIndex:
    """One candidate's heuristics, in the order in which they apply.

    Attributes:
        rules: Those that must be evaluated for every request.
        entries: The others, by the names of the facts that they are for, and by those facts.
    """

    def __init__(self, heuristics: Iterable[Heuristic]) -> None:
        self._order = {each: place for place, each in enumerate(heuristics)}
        self.rules: list[Heuristic] = []
        self.entries: dict[tuple[str, ...], dict[tuple[Any, ...], list[Heuristic]]] = {}
        for each in self._order:
            if each.tuned_for is not None and (wanted := _equalities(each.when)):
                names, values = zip(*wanted, strict=True)
                self.entries.setdefault(names, {}).setdefault(values, []).append(each)
            else:
                self.rules.append(each)

    def heuristics_for(self, facts: Facts) -> list[Heuristic]:
        """All those that could apply, or fail, for these facts."""
        found = list(self.rules)
        for names, entries in self.entries.items():
            if all(name in facts for name in names):
                found += entries.get(tuple(facts[name] for name in names), ())
            else:
                found += (each for same in entries.values() for each in same)
        return sorted(found, key=self._order.__getitem__)


def _equalities(term: Term) -> list[tuple[str, Any]]:
    """The facts and values of a rule such as `(M == 1) & (N == 2)`. Any other has none."""
    match term:
        case Expr("==", (Expr("field", (str(name),)), value)) if not isinstance(value, Expr):
            return [(name, value)]
        case Expr("where", (first, second, False)):
            left, right = _equalities(first), _equalities(second)
            return left + right if left and right else []
    return []
