"""How one spec fared on one shape, and what can find that out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from attrs import Factory, frozen

from rocke.plugin import Request
from rocke.tuning import Point
from rocke_tune._building import Workshop


@frozen(eq=False)
class Trial:
    """It has a score, of which less is better, or else a failure.

    Attributes:
        is_wrong: The failure is a wrong result or a fault, which a legal spec must never have.
        figures: What the score was made of.
    """

    point: Point
    score: float | None = None
    failure: str | None = None
    is_wrong: bool = False
    figures: Mapping[str, float] = Factory(dict)


class Scorer(Protocol):
    """`basis` is `timed` or `counted`, and `unit` names the score in tables and reports."""

    basis: str
    unit: str
    device: str

    def prepare(self, request: Request) -> Any:
        """What `trials` needs of the host alone. Other threads make it, some shapes ahead."""

    def trials(
        self, workshop: Workshop, request: Request, points: Sequence[Point], prepared: Any
    ) -> list[Trial]:
        """Best first, and those that failed last."""


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Of equals, the earlier stays ahead."""
    return sorted(trials, key=lambda trial: (trial.score is None, trial.score))
