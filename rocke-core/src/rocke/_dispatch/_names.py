"""Checks the names in a family's candidates and heuristics, in every branch of every rule.

One that names a field, a fact or a candidate that does not exist is reported and left out. So a
misspelling cannot make a candidate decline, and quietly hand its requests to a slower one. The
check runs once for each family, before its first choice. Entries of tuning tables are checked
as they apply.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs

from rocke._errors import choices
from rocke._registry import Registry, warn_once
from rocke.expr import Expr, Term, evaluate
from rocke.plugin import Candidate, Family, Heuristic
from rocke.target import Target

_Item = Candidate | Heuristic


def whose(plugins: Registry, item: _Item) -> str:
    """Names a candidate or a heuristic with its distribution, for a message."""
    if isinstance(item, Heuristic):
        return f"{plugins.owner('heuristics', item.name)}'s heuristic {item.name}"
    if plugins.is_taken("candidates", name := f"{item.family}.{item.name}"):
        return f"{plugins.owner('candidates', name)}'s candidate {name}"
    return "the given spec"


class CheckedRules:
    """One family's rules.

    Attributes:
        candidates, heuristics: Those whose names are right.
        faults: What is wrong with each of the others, and with what a `spec` function has returned.
    """

    def __init__(self, plugins: Registry, family: str) -> None:
        self._plugins = plugins
        self._family: Family = plugins.get("families", family, "family")
        self._own = [each for each in plugins.so_far("candidates") if each.family == family]
        self._fields: set[str] = set()
        self._sound: set[Expr] = set()
        self.faults: dict[_Item, str] = {}
        self.candidates = [each for each in self._own if self._passes(each, self._faults_of(each))]
        self.heuristics = [
            each
            for each in plugins.all("heuristics")
            if each.family == family
            and (each.tuned_for is not None or self._passes(each, self._faults_of(each)))
        ]

    def accepts(self, heuristic: Heuristic, spec: Mapping[str, Term]) -> bool:
        """Whether the names are right in what a heuristic's function returned."""
        return self._passes(heuristic, self._in_advice(spec, set()))

    def _passes(self, item: _Item, faults: Iterator[str]) -> bool:
        if fault := next(faults, None):
            self.faults[item] = f"{whose(self._plugins, item)} is ignored: {fault}"
            warn_once(self.faults[item])
        return not fault

    def _faults_of(self, item: _Item) -> Iterator[str]:
        seen: set[Expr] = set()
        if isinstance(item, Candidate):
            rules = (item.rank, *(each.holds for each in item.conditions))
            yield from self._in_fields(item.spec)
            yield from self._in_rules((*rules, *item.spec.values()), seen)
        else:
            if not self._plugins.is_taken("candidates", f"{item.family}.{item.candidate}"):
                remedy = _nearest(item.candidate, [each.name for each in self._own])
                yield f"{item.family} has no candidate {item.candidate!r}; {remedy}"
            for name in _reads([item.targets], set(), ()):
                if name not in self._capabilities:
                    yield f"its targets read {name!r}; {_nearest(name, self._capabilities)}"
            yield from self._in_rules((item.when, item.rank), seen)
            yield from () if callable(item.spec) else self._in_advice(item.spec, seen)
        self._sound |= seen

    def _in_advice(self, spec: Mapping[str, Term], seen: set[Expr]) -> Iterator[str]:
        yield from self._in_fields(spec)
        yield from self._in_rules(spec.values(), seen)
        constants = {name: term for name, term in spec.items() if not isinstance(term, Expr)}
        # A family that wants every field at once has nothing to say of a few.
        if (refusal := self._refusal(constants)) and not self._refusal({}):
            yield refusal

    def _refusal(self, fields: Mapping[str, Any]) -> str | None:
        try:
            self._family.spec_fields(fields)
        except Exception as error:  # it is a plugin's
            return str(error) or repr(error)
        return None

    def _in_fields(self, spec: Mapping[str, Any]) -> Iterator[str]:
        for name, value in spec.items():
            is_group = isinstance(value, Mapping)  # Only the family knows what those may hold.
            if not (is_group or self._is_field(name)):
                yield f"it sets {name!r}, which is no field; {_nearest(name, self._fields)}"

    def _in_rules(self, terms: Iterable[object], seen: set[Expr]) -> Iterator[str]:
        for name in _reads(terms, seen, self._sound):
            if name.startswith("spec."):
                if not self._is_field(name.removeprefix("spec.")):
                    known = [f"spec.{each}" for each in self._fields]
                    yield f"it reads {name!r}, which is no field; {_nearest(name, known)}"
            elif name not in self._target_facts and self._facts and name not in self._facts:
                known = [*self._facts, *self._target_facts]
                yield f"it reads {name!r}, which is no fact; {_nearest(name, known)}"

    @functools.cached_property
    def _target_facts(self) -> Collection[str]:
        return next((target.facts for target in self._plugins.all("targets")), ())

    @functools.cached_property
    def _capabilities(self) -> Collection[str]:
        """The facts that hold for every card of an arch."""
        return [name for name in self._target_facts if name != "target.compute_units"]

    @functools.cached_property
    def _facts(self) -> Mapping[str, Any]:
        """Those of the family's example. If that fails, which `rocke plugins` reports, none."""
        with contextlib.suppress(Exception):
            return self._family.conformance.example.facts()
        return {}

    def _is_field(self, name: str) -> bool:
        """A family does not list its fields, so they are learnt from specs that it accepts.

        The first such spec nearly always has them all. With none, no name can be faulted.
        """
        for target in self._plugins.all("targets") if name not in self._fields else ():
            for candidate in self._own:
                self._fields |= self._fields_of(candidate, target)
                if name in self._fields:
                    return True
        return name in self._fields or not self._fields

    def _fields_of(self, candidate: Candidate, target: Target) -> set[str]:
        """Those of the candidate's spec for the family's example, if it has one."""
        family, facts = self._family, {**self._facts, **target.facts}
        with contextlib.suppress(Exception):  # Dispatch says why it has none.
            fields = {}
            for name, term in {**family.inferred, **candidate.spec}.items():
                fields[name] = facts[f"spec.{name}"] = evaluate(term, facts)
            spec = family.validate(fields, target)
            unset = attrs.fields_dict(type(spec)) if attrs.has(type(spec)) else {}
            return {*fields, *family.spec_fields(spec), *unset, *getattr(spec, "__dict__", ())}
        return set()


checked_rules = functools.lru_cache(maxsize=64)(CheckedRules)


def _reads(terms: Iterable[object], seen: set[Expr], sound: Collection[Expr]) -> Iterator[str]:
    """The names that the rules read, but for those in parts that are `seen` or known `sound`."""
    pending = list(terms)
    while pending:
        if isinstance(term := pending.pop(), Expr) and term not in sound and term not in seen:
            seen.add(term)
            if term.operator == "field":
                yield str(term.operands[0])
            else:
                pending += term.operands


def _nearest(name: str, known: Iterable[str]) -> str:
    """The remedy for a wrong name. A family may have hundreds of facts, so it lists only a few."""
    return choices(name, difflib.get_close_matches(str(name), list(known), n=6, cutoff=0))
