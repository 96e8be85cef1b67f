"""The interpreter of selection rules: how one candidate fares with one request, and why."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from attrs import evolve, frozen

from rocke._dispatch._names import checked_rules, whose
from rocke._errors import ArgumentError
from rocke._registry import Registry, registry
from rocke.expr import Facts, Term, evaluate, first_failure
from rocke.plugin import Candidate, Family, Heuristic, Program, Request
from rocke.target import Target


class _RuleError(ArgumentError):
    """A plugin's rule cannot be evaluated. Only its candidate is lost."""

    def __init__(self, message: str, item: Candidate | Heuristic) -> None:
        super().__init__(message)
        self.item = item


@frozen
class Verdict:
    """How one candidate fared. It has a spec and a rank, or else a reason for declining.

    Attributes:
        is_faulty: The reason is a plugin's rule that could not be evaluated.
        skipped: Why each entry of a tuning table that was meant for it was not followed.
    """

    candidate: str
    description: str
    heuristics: tuple[str, ...] = ()
    spec: Any = None
    rank: int | None = None
    reason: str | None = None
    is_faulty: bool = False
    skipped: tuple[str, ...] = ()


@functools.lru_cache(maxsize=1024)
def program_of(family: Family, spec: Any, target: Target) -> Program:
    return family.program(spec, target)


def legal_spec(family: Family, fields: Mapping[str, Any], target: Target) -> Any:
    """`family.validate`, remembered: most shapes ask about the same few specs."""
    items: Any = tuple((name, type(value), value) for name, value in fields.items())
    try:
        hash(items)
    except TypeError:
        return family.validate(fields, target)
    spec, refusal = _validated(family, items, target)
    if refusal is not None:
        raise ArgumentError(refusal)
    return spec


@functools.lru_cache(maxsize=4096)
def _validated(
    family: Family, items: tuple[tuple[str, type, Hashable], ...], target: Target
) -> tuple[Any, str | None]:
    try:
        return family.validate({name: value for name, _, value in items}, target), None
    except ArgumentError as error:
        return None, str(error)


def heuristics_of(plugins: Registry, candidate: Candidate, target: Target) -> list[Heuristic]:
    every = checked_rules(plugins, candidate.family).heuristics
    own = (each for each in every if each.candidate == candidate.name and each.is_for(target))
    return sorted(own, key=lambda heuristic: heuristic.priority)


def advise(
    family: Family,
    candidate: Candidate,
    heuristics: Sequence[Heuristic],
    request: Request,
    target: Target,
    given: Mapping[str, Any],
) -> tuple[dict[str, Any], Candidate | Heuristic, tuple[str, ...]]:
    """The fields that a candidate wants, whose rank counts, and the heuristics that applied."""
    facts, names = {**request.facts(), **target.facts}, []
    terms = {**family.inferred, **candidate.spec}
    ranker: Candidate | Heuristic = candidate
    with _blaming(candidate):
        fields = _evaluate_in_order({**terms, **given}, facts)
    for heuristic in heuristics:
        with _blaming(heuristic):
            if evaluate(heuristic.when, facts | as_facts(fields)):
                if callable(advice := heuristic.spec):
                    advice = dict(advice(request, target))
                    if not checked_rules(registry(), family.name).accepts(heuristic, advice):
                        continue
                names.append(heuristic.name)
                terms.update(advice)
                ranker = ranker if heuristic.rank is None else heuristic
                fields = _evaluate_in_order({**terms, **given}, facts)
    return fields, ranker, tuple(names)


@contextlib.contextmanager
def _blaming(item: Candidate | Heuristic) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ArgumentError) else repr(error)
        raise _RuleError(f"{whose(registry(), item)} failed: {cause}", item) from error


def judge(
    family: Family,
    candidate: Candidate,
    heuristics: Sequence[Heuristic],
    request: Request,
    target: Target,
    given: Mapping[str, Any],
) -> Verdict:
    """A tuned entry that makes the candidate decline is left out, and it is judged again."""
    skipped: list[str] = []
    while True:
        verdict, faulty = _verdict(family, candidate, heuristics, request, target, given)
        if not verdict.reason:
            break
        blamed = [h for h in heuristics if h is faulty or h.name in verdict.heuristics]
        if not (tuned := [h for h in blamed if h.tuned_for is not None]):
            break
        skipped.append(f"{whose(registry(), tuned[-1])} is skipped: {verdict.reason}")
        heuristics = [h for h in heuristics if h is not tuned[-1]]
    return evolve(verdict, skipped=tuple(skipped)) if skipped else verdict


def _verdict(
    family: Family,
    candidate: Candidate,
    heuristics: Sequence[Heuristic],
    request: Request,
    target: Target,
    given: Mapping[str, Any],
) -> tuple[Verdict, Candidate | Heuristic | None]:
    """And whose rule could not be evaluated, if that is the reason."""
    facts = {**request.facts(), **target.facts}
    verdict = Verdict(candidate.name, candidate.description)
    try:
        fields, ranker, names = advise(family, candidate, heuristics, request, target, given)
        verdict = evolve(verdict, heuristics=names)
        spec = legal_spec(family, fields, target)
        facts |= as_facts(family.spec_fields(spec))
        conditions = (*candidate.conditions, *program_of(family, spec, target).conditions)
        with _blaming(candidate):
            if reason := first_failure(conditions, facts):
                return evolve(verdict, reason=reason), None
        with _blaming(ranker):
            return evolve(verdict, spec=spec, rank=_rank(ranker, facts)), None
    except ArgumentError as error:
        faulty = error.item if isinstance(error, _RuleError) else None
        return evolve(verdict, reason=str(error), is_faulty=faulty is not None), faulty


def _rank(ranker: Candidate | Heuristic, facts: Facts) -> Any:
    assert ranker.rank is not None
    if not isinstance(rank := evaluate(ranker.rank, facts), Real):
        raise ArgumentError(f"its rank is {rank!r}, not a number")
    return rank


def as_facts(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"spec.{name}": value for name, value in fields.items()}


def _evaluate_in_order(terms: Mapping[str, Term], facts: Facts) -> dict[str, Any]:
    """Each field may read those before it."""
    known, fields = dict(facts), {}
    for name, term in terms.items():
        fields[name] = known[f"spec.{name}"] = evaluate(term, known)
    return fields
