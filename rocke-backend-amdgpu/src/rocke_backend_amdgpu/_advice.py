"""What the targets' heuristics have in common."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve

from rocke.plugin import Heuristic


def shared_advice(heuristics: Sequence[Heuristic], of: str, to: str) -> tuple[Heuristic, ...]:
    """These, and one family's again for another that has the same candidates, spec and facts."""
    own = (each for each in heuristics if each.family == of)
    return *heuristics, *(evolve(x, name=x.name.replace(of, to, 1), family=to) for x in own)
