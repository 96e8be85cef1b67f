"""One family's selection rules for one target, as data, from the same candidates as dispatch's.

Only the legality function and a heuristic's function are code. What they say of the bundled
requests is frozen into tables.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from rocke._bundle._extents import stored_extents
from rocke._compile._counts import shared_fields, shared_program, shared_spec
from rocke._dispatch._choice import Choice, kernel_id
from rocke._dispatch._names import checked_rules
from rocke._dispatch._verdicts import advise, heuristics_of
from rocke._errors import ArgumentError, BundleError
from rocke._registry import registry
from rocke.expr import Condition, Term, to_data
from rocke.ir import KernelDef
from rocke.plugin import (
    Candidate,
    Fact,
    Family,
    Heuristic,
    Input,
    Launch,
    Problem,
    Request,
    TensorMap,
)
from rocke.plugin._table import all_of

Store = Callable[[KernelDef], int]
"""Adds a kernel to the bundle, and gives its index."""


class Rules:
    """The choices may be for several counts of compute units. Kernels are built for the first."""

    def __init__(self, family: Family, choices: Sequence[Choice], store: Store) -> None:
        self._family, self._target, self._store = family, choices[0].target, store
        self._choices = choices
        self._requests = list(dict.fromkeys(choice.request for choice in choices))
        self._tuned = {name: c for c in choices for name in c.verdicts[0].heuristics}
        self._winners = {shared_spec(family, choice.spec, self._target) for choice in choices}
        self._indices: dict[Any, int] = {}

    def data(self) -> dict[str, Any]:
        family = self._family
        own = checked_rules(registry(), family.name).candidates
        candidates = list(map(self._candidate, own))
        return {
            "problem": _problem(family.problem or _facts_as_inputs(family, self._requests)),
            "extents": stored_extents(family, self._target.name),
            "run_time_counts": dict(family.run_time_counts),
            "candidates": candidates,
            "programs": list(map(self._program, self._indices)),
        }

    def _candidate(self, candidate: Candidate) -> dict[str, Any]:
        heuristics = list(self._heuristics(candidate))
        faults = checked_rules(registry(), self._family.name).faults
        wanted, applied = {}, []
        for choice in self._choices:
            with contextlib.suppress(ArgumentError):  # then the rules decline in the bundle too
                fields, _, names = advise(
                    self._family, candidate, heuristics, choice.request, choice.target, {}
                )
                fields = shared_fields(fields, self._family.run_time_counts)
                wanted[repr(sorted(fields.items()))] = fields
                applied.append((choice.request, names))
        return {
            "name": candidate.name,
            "spec": _terms({**self._family.inferred, **candidate.spec}),
            "rank": to_data(candidate.rank),
            "conditions": _conditions(candidate.conditions),
            "heuristics": [
                self._heuristic(each, [request for request, names in applied if each.name in names])
                for each in heuristics
                # A function that only ever gave wrong names must not lend its rank in C either.
                if each not in faults or any(each.name in names for _, names in applied)
            ],
            "variants": [self._variant(wanted[key]) for key in sorted(wanted)],
        }

    def _heuristics(self, candidate: Candidate) -> Iterator[Heuristic]:
        """C does not take back a tuned entry that fails, so each holds only where it cannot."""
        for each in heuristics_of(registry(), candidate, self._target):
            if each.tuned_for is None:
                yield each
            elif choice := self._tuned.get(each.name):
                conditions = [condition.holds for condition in choice._program.conditions]
                yield attrs.evolve(each, when=all_of([each.when, *conditions]))

    def _heuristic(self, heuristic: Heuristic, requests: Sequence[Request]) -> dict[str, Any]:
        advice, keys, rows = heuristic.spec, [], {}
        if callable(advice):
            # What is the same in all the bundled requests need not be told apart.
            every = [request.facts() for request in self._requests]
            keys = sorted({k for facts in every for k in facts if facts[k] != every[0].get(k)})
            for request in requests:
                values = list(map(request.facts().get, keys))
                rows[repr(values)] = {
                    "values": values,
                    "spec": _terms(advice(request, self._target)),
                }
        return {
            "name": heuristic.name,
            "when": to_data(heuristic.when),
            "spec": [] if callable(advice) else _terms(advice),
            "rank": None if heuristic.rank is None else to_data(heuristic.rank),
            "keys": keys,
            "table": [rows[key] for key in sorted(rows)],
        }

    def _variant(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        try:
            spec = self._family.validate(fields, self._target)
            self._family.program(spec, self._target)
        except ArgumentError as error:
            return {"fields": fields, "refusal": str(error)}
        return {"fields": fields, "program": self._indices.setdefault(spec, len(self._indices))}

    def _program(self, spec: Any) -> dict[str, Any]:
        program = shared_program(self._family, spec, self._target)
        return {
            "id": kernel_id(program, self._target),
            "spec": stored_fields(self._family, spec),
            "conditions": _conditions(program.conditions),
            "workspace_bytes": to_data(program.workspace_bytes),
            "launches": list(map(self._launch, program.launches)) if spec in self._winners else [],
        }

    def _launch(self, launch: Launch) -> dict[str, Any]:
        kernel = launch.build()
        return {
            "kernel": self._store(kernel),
            "grid": list(map(to_data, launch.grid)),
            "arguments": [_argument(launch.arguments[name]) for name, _ in kernel.parameters],
        }


def stored_fields(family: Family, spec: Any) -> dict[str, Any]:
    """No rule can read a field that is not a number or text, so such a one is kept as its text."""
    fields = family.spec_fields(spec).items()
    return {k: v if isinstance(v, int | float | str | None) else str(v) for k, v in fields}


def _terms(terms: Mapping[str, Term]) -> list[dict[str, object]]:
    for name, term in terms.items():
        if not isinstance(term, Term):
            raise BundleError(f"the spec field {name} is {term!r}; use a number, text or a rule")
    return [{"field": name, "value": to_data(term)} for name, term in terms.items()]


def _conditions(conditions: Iterable[Condition]) -> list[dict[str, object]]:
    return [{"holds": to_data(each.holds), "reason": each.reason} for each in conditions]


def _argument(term: Term | TensorMap) -> object:
    if not isinstance(term, TensorMap):
        return to_data(term)
    sizes = {
        name: list(map(to_data, getattr(term, name))) for name in ("extents", "strides", "box")
    }
    return {"array": term.array, **sizes}


def _facts_as_inputs(family: Family, requests: Sequence[Request]) -> Problem:
    """A fact that is always its field has that field's default."""
    steps = []
    fields = {field.name: field.default for field in attrs.fields(family.request)}
    for name in requests[0].facts():
        is_field = all(getattr(each, name, None) == each.facts()[name] for each in requests)
        default = fields.get(name) if is_field else None
        values = (default, *(each.facts()[name] for each in requests))
        kind = next((k for k in (str, float) if any(isinstance(v, k) for v in values)), int)
        steps.append(Input(name, kind, default if isinstance(default, int | float | str) else None))
    return Problem(steps)


def _problem(problem: Problem) -> dict[str, object]:
    def step(each: Input | Fact | Condition) -> dict[str, object]:
        if isinstance(each, Condition):
            return _conditions([each])[0]
        if isinstance(each, Fact):
            return {"fact": each.name, "value": to_data(each.value)}
        return {
            "input": each.name,
            "kind": each.kind.__name__,
            "default": None if each.default is None else to_data(each.default),
            **{name: getattr(each, name) for name in ("least", "most", "words")},
            "items": dict(each.items),
        }

    alignments = {array: to_data(term) for array, term in problem.alignments.items()}
    return {"steps": list(map(step, problem.steps)), "alignments": alignments}
