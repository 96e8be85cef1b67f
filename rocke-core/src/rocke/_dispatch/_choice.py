"""Dispatch: from a request to the spec that serves it, with the reasons."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from attrs import evolve, field, frozen

from rocke._errors import ArgumentError, PluginError, SpecError, UnsupportedError
from rocke._fork import no_fork
from rocke._registry import Registry, registry, warn_once
from rocke._runtime._devices import compute_units_of, get_target, with_compute_units
from rocke.expr import Facts, Term, evaluate, first_failure
from rocke.ir import KernelDef
from rocke.plugin import Candidate, Family, Heuristic, Launch, Program, Request
from rocke.target import Target

if TYPE_CHECKING:
    from rocke._runtime._plan import Plan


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


@frozen(kw_only=True, eq=False)
class Choice:
    """What dispatch chose. `verdicts` has the winner first.

    Attributes:
        is_pinned: The caller gave the spec, so no similar kernel of a bundle may stand in.
    """

    request: Request
    target: Target
    verdicts: tuple[Verdict, ...] = field(repr=False)
    _family: Family = field(repr=False)
    _problems: tuple[str, ...] = field(repr=False)
    is_pinned: bool = field(default=False, repr=False)

    @property
    def candidate(self) -> str:
        return self.verdicts[0].candidate

    @property
    def spec(self) -> Any:
        return self.verdicts[0].spec

    @property
    def kernel_id(self) -> str:
        """The same for all the requests that one set of compiled kernels serves."""
        return kernel_id(self._program, self.target)

    @property
    def explanation(self) -> str:
        """What won, and why each other candidate lost."""
        lines = [f"{self._family.name} on {self.target.name}: {self.kernel_id}"]
        for verdict in self.verdicts:
            if verdict is self.verdicts[0]:
                outcome = f"chosen with rank {verdict.rank}"
            elif verdict.reason:
                outcome = f"declined: {verdict.reason}"
            else:
                outcome = f"lost with rank {verdict.rank}"
            advice = f"; tuned by {', '.join(verdict.heuristics)}" if verdict.heuristics else ""
            lines.append(f"  {verdict.candidate}: {outcome} ({verdict.description}{advice})")
        lines += (f"  note: {note}" for note in self._program.notes)
        return "\n".join([*lines, *(f"  warning: {problem}" for problem in self._problems)])

    @property
    def _program(self) -> Program:
        return program_of(self._family, self.spec, self.target)

    @no_fork()
    def build(self) -> tuple[KernelDef, ...]:
        """The IR of the kernels, in launch order."""
        return tuple(launch.build() for launch in self._program.launches)

    @no_fork()
    def compile(self, *, compiler: str | None = None) -> Plan:
        """Find the kernels in a bundle that is served, in memory or on disk; or compile them."""
        from rocke._compile._kernels import plan_for  # Dispatch alone should not pay for all that.

        return plan_for(self, self._family, self._program, compiler)


def main_launch(program: Program) -> Launch:
    """The others are named after it."""
    return min(program.launches, key=lambda launch: len(launch.name))


def kernel_id(program: Program, target: Target) -> str:
    return f"{target.name}/{main_launch(program).name}"


@functools.lru_cache(maxsize=1024)
def program_of(family: Family, spec: Any, target: Target) -> Program:
    return family.program(spec, target)


def families() -> dict[str, Family]:
    """The installed ones, by name."""
    return {family.name: family for family in registry().all("families")}


def family_of(request: object) -> Family:
    installed: list[Family] = registry().all("families")
    for ancestor in type(request).__mro__:
        found = [family for family in installed if family.request is ancestor]
        if len(found) > 1:
            both = " and ".join(registry().owner("families", family.name) for family in found)
            raise PluginError(f"{both} both have a family for {ancestor.__name__}; uninstall one")
        if found:
            return found[0]
    known = ", ".join(family.request.__name__ for family in installed) or "none"
    lines = [f"no installed family takes a {type(request).__name__}; the known requests: {known}"]
    raise UnsupportedError("\n".join(lines + registry().problems))


def dispatch(
    request: Request,
    *,
    candidate: str | None = None,
    spec: object = None,
    compute_units: int | None = None,
) -> Choice:
    """Choose the kernels for a request. This needs no GPU and compiles nothing.

    Args:
        candidate: Consider this one alone.
        spec: A spec, or a mapping of its fields, to use in place of the candidates. With
            `candidate`, fields to replace in that one's spec.
        compute_units: Choose for a card or a partition with so many. By default it is the count
            of the local GPU of that arch, or if there is none, the target's.

    Raises:
        UnsupportedError: Every candidate declined.
        SpecError: `spec` is not legal on the target, or not for this request.
    """
    family, target = family_of(request), get_target(request.arch)
    count = compute_units_of(target) if compute_units is None else compute_units
    target = with_compute_units(target, count)
    if candidate is None and spec is None:
        return _best(registry(), family, request, target)
    return _given(family, request, target, candidate, spec)


@no_fork()
def _given(
    family: Family, request: Request, target: Target, candidate: str | None, spec: object
) -> Choice:
    if candidate is None:
        only = Candidate(name="given", family=family.name, description="yours", spec={}, rank=0)
        heuristics = []
    else:
        only = registry().get("candidates", f"{family.name}.{candidate}", "candidate")
        heuristics = heuristics_of(registry(), only, target)
    given = {} if spec is None else family.spec_fields(spec)
    verdict = judge(family, only, heuristics, request, target, given)
    if verdict.reason and spec is not None:
        raise SpecError(verdict.reason)
    choice = _choose(registry(), family, request, target, [verdict])
    return evolve(choice, is_pinned=spec is not None)


@functools.lru_cache(maxsize=4096)
@no_fork()
def _best(plugins: Registry, family: Family, request: Request, target: Target) -> Choice:
    if path := os.environ.get("ROCKE_RECORD_SHAPES"):
        from rocke._dispatch._shapes import record, shape_line  # Few processes record.

        record(path, shape_line(family.name, target.name, request))
    verdicts = [
        judge(family, candidate, heuristics_of(plugins, candidate, target), request, target, {})
        for candidate in plugins.all("candidates")
        if candidate.family == family.name
    ]
    return _choose(plugins, family, request, target, verdicts)


def _choose(
    plugins: Registry, family: Family, request: Request, target: Target, verdicts: list[Verdict]
) -> Choice:
    verdicts.sort(key=lambda v: (v.rank is None, v.rank, v.candidate))
    if not verdicts or verdicts[0].reason:
        reasons = {verdict.candidate: verdict.reason or "" for verdict in verdicts}
        lines = [f"no {family.name} candidate serves this request on {target.name}:"]
        lines += [*(f"{name}: {reason}" for name, reason in reasons.items()), *plugins.problems]
        raise UnsupportedError("\n  ".join(lines), reasons)
    skipped = (*_homeless(plugins), *(why for verdict in verdicts for why in verdict.skipped))
    for why in skipped:
        warn_once(why)
    problems = (*plugins.problems, *_strays(plugins, family), *skipped)
    return Choice(
        request=request, target=target, verdicts=tuple(verdicts), family=family, problems=problems
    )


def _strays(plugins: Registry, family: Family) -> Iterator[str]:
    for each in plugins.all("heuristics"):
        name = f"{each.family}.{each.candidate}"
        is_own = each.family == family.name and each.tuned_for is None
        if is_own and not plugins.is_taken("candidates", name):
            yield f"{whose(each)} is for a candidate {each.candidate!r}, which {family.name} lacks"


@functools.lru_cache(maxsize=8)
def _homeless(plugins: Registry) -> tuple[str, ...]:
    """The tuned entries that nothing installed can use, counted by table and cause."""
    counts: Counter[tuple[str, str]] = Counter()
    for each in plugins.all("heuristics"):
        if each.tuned_for is not None:
            needs = [
                ("families", "family", each.family),
                ("candidates", "candidate", f"{each.family}.{each.candidate}"),
                *(("targets", "arch", name) for name in each.targets or ()),
            ]
            lacking = (f"{noun} {n!r}" for kind, noun, n in needs if not plugins.is_taken(kind, n))
            if what := next(lacking, None):
                counts[plugins.owner("heuristics", each.name), what] += 1
    return tuple(
        f"{owner}: no {what} is installed, so its tuned entries ({count}) are skipped"
        for (owner, what), count in counts.items()
    )


def plugin_problems() -> list[str]:
    """The registry's, and the rules that fail for a family's example on some target."""
    plugins = registry()
    problems = [*plugins.problems, *_homeless(plugins)]
    for family in plugins.all("families"):
        problems += _strays(plugins, family)
        example = family.conformance.example
        try:
            family_of(example)
            for candidate in plugins.all("candidates"):
                if candidate.family == family.name:
                    problems += _rule_faults(family, candidate, example)
        except Exception as error:  # this reports on plugins, whatever they raise
            problems.append(f"{plugins.owner('families', family.name)}'s example fails: {error!r}")
    return list(dict.fromkeys(problems))


def _rule_faults(family: Family, candidate: Candidate, request: Request) -> Iterator[str]:
    for target in registry().all("targets"):
        heuristics = heuristics_of(registry(), candidate, target)
        verdict = judge(family, candidate, heuristics, request, target, {})
        if verdict.reason and verdict.is_faulty:
            yield verdict.reason


def heuristics_of(plugins: Registry, candidate: Candidate, target: Target) -> list[Heuristic]:
    own = (
        heuristic
        for heuristic in plugins.all("heuristics")
        if (heuristic.family, heuristic.candidate) == (candidate.family, candidate.name)
        and (heuristic.targets is None or target.name in heuristic.targets)
    )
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
            if evaluate(heuristic.when, facts | _as_facts(fields)):
                names.append(heuristic.name)
                advice = heuristic.spec
                terms.update(advice(request, target) if callable(advice) else advice)
                ranker = ranker if heuristic.rank is None else heuristic
                fields = _evaluate_in_order({**terms, **given}, facts)
    return fields, ranker, tuple(names)


def whose(item: Candidate | Heuristic) -> str:
    if isinstance(item, Heuristic):
        return f"{registry().owner('heuristics', item.name)}'s heuristic {item.name}"
    if registry().is_taken("candidates", name := f"{item.family}.{item.name}"):
        return f"{registry().owner('candidates', name)}'s candidate {name}"
    return "the given spec"


@contextlib.contextmanager
def _blaming(item: Candidate | Heuristic) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ArgumentError) else repr(error)
        raise _RuleError(f"{whose(item)} failed: {cause}", item) from error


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
        skipped.append(f"{whose(tuned[-1])} is skipped: {verdict.reason}")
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
        spec = family.validate(fields, target)
        facts |= _as_facts(family.spec_fields(spec))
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


def _as_facts(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"spec.{name}": value for name, value in fields.items()}


def _evaluate_in_order(terms: Mapping[str, Term], facts: Facts) -> dict[str, Any]:
    """Each field may read those before it."""
    known, fields = dict(facts), {}
    for name, term in terms.items():
        fields[name] = known[f"spec.{name}"] = evaluate(term, known)
    return fields
