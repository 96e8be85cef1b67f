"""The legal specs for one request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import frozen

from rocke._dispatch._choice import family_of, kernel_id
from rocke._dispatch._names import checked_rules
from rocke._dispatch._verdicts import Verdict, heuristics_of, judge, program_of
from rocke._errors import PluginError, UnsupportedError
from rocke._registry import registry
from rocke.expr import Term
from rocke.plugin import Program, Request
from rocke.target import Target

MAX_SPECS = 1000


@frozen(kw_only=True, eq=False)
class Point:
    """A spec that dispatch accepts for the request, if a table gives `candidate` these `fields`."""

    candidate: str
    fields: Mapping[str, Any]
    spec: Any
    program: Program
    kernel_id: str


def points_for(request: Request, target: Target) -> list[Point]:
    """The legal specs for a request. The first is what dispatch chooses with no table."""
    family, plugins = family_of(request), registry()
    candidates = {c.name: c for c in checked_rules(plugins, family.name).candidates}
    usual = {
        name: [h for h in heuristics_of(plugins, candidate, target) if h.tuned_for is None]
        for name, candidate in candidates.items()
    }

    def verdict(name: str, changes: Mapping[str, Term]) -> Verdict:
        return judge(family, candidates[name], usual[name], request, target, changes)

    plain = [verdict(name, {}) for name in candidates]
    legal = sorted((v for v in plain if not v.reason), key=lambda v: (v.rank, v.candidate))
    if not legal:
        reasons = "; ".join(f"{v.candidate}: {v.reason}" for v in plain)
        raise UnsupportedError(f"no {family.name} candidate serves it on {target.name}: {reasons}")
    space: Iterable[tuple[str, Mapping[str, Term]]] = ()
    if family.space:
        space, author = family.space.specs(request, target), plugins.owner("families", family.name)
        owners = {name: plugins.owner("candidates", f"{family.name}.{name}") for name in candidates}
        legal[1:] = [each for each in legal[1:] if owners[each.candidate] != author]
    if len(wanted := list(itertools.islice(space, MAX_SPECS + 1))) > MAX_SPECS:
        raise PluginError(f"the space of {family.name} has over {MAX_SPECS} specs for one request")
    legal += (verdict(name, changes) for name, changes in wanted if name in candidates)

    points: dict[Any, Point] = {}
    for each in legal:
        if each.reason or each.spec in points:
            continue
        whole = family.spec_fields(each.spec)
        # A table holds numbers and text. Other fields must come from the candidate.
        fields = {name: v for name, v in whole.items() if isinstance(v, int | float | str)}
        if points and fields != whole and verdict(each.candidate, fields).spec != each.spec:
            continue
        # A call may allow more than the request could promise, such as that an array is aligned.
        loose = {name: v for name, v in fields.items() if v or name not in family.inferred}
        if loose != fields and verdict(each.candidate, loose).spec == each.spec:
            fields = loose
        program = program_of(family, each.spec, target)
        points[each.spec] = Point(
            candidate=each.candidate,
            fields=fields,
            spec=each.spec,
            program=program,
            kernel_id=kernel_id(program, target),
        )
    return list(points.values())
