"""A short way for a family to write the heuristics with which it tunes itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rocke.expr import Expr, Term
from rocke.plugin._family import Heuristic

_FIRST_PRIORITY = -(10**9)
"""Below the priorities that people write."""


class RuleSet:
    """A family's own heuristics, for `rocke_heuristics` to return.

    They apply in the order in which they are added, and before those of any other plugin:

        RULES = RuleSet()
        rule = RULES.on("gemm", field("target.copy_bytes") >= 16)
        rule("medium skinny", "ring", field("K") >= 1024, direct_to_lds=True, stages=3)
    """

    def __init__(self) -> None:
        self._heuristics: list[Heuristic] = []

    def __iter__(self) -> Iterator[Heuristic]:
        return iter(self._heuristics)

    def on(self, families: str, targets: Expr | None = None) -> Callable[..., None]:
        """Returns a function that adds rules for these families, on targets with a capability.

        It takes the candidates, the rule's name and optionally its `when`, and by keyword a `rank`
        and the fields to replace. Families and candidates are listed with blanks between them.
        """

        def add(
            candidates: str, name: str, when: Term = True, /, rank: Term | None = None, **spec: Term
        ) -> None:
            priority = _FIRST_PRIORITY + len(self._heuristics)
            self._heuristics += (
                Heuristic(
                    name=f"{family}.{candidate}.{name}",
                    family=family,
                    candidate=candidate,
                    targets=targets,
                    when=when,
                    spec=spec,
                    rank=rank,
                    priority=priority,
                )
                for family in families.split()
                for candidate in candidates.split()
            )

        return add
