"""Registers the families and their candidates."""

from __future__ import annotations

from rocke.plugin import Candidate, Family, hookimpl
from rocke_family_attention._arrays import bind
from rocke_family_attention._backward import _family as backward
from rocke_family_attention._candidates import CANDIDATES
from rocke_family_attention._conformance import CONFORMANCE
from rocke_family_attention._design import validate
from rocke_family_attention._extents import EXTENTS
from rocke_family_attention._problem import PROBLEM, SERVED
from rocke_family_attention._program import INFERRED, program
from rocke_family_attention._request import AttentionRequest
from rocke_family_attention._space import SPACE
from rocke_family_attention._spec import MAX_SPLITS, spec_fields

_FAMILY = Family(
    name="attention",
    description="Forward attention",
    request=AttentionRequest,
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=validate,
    program=program,
    run_time_counts={"splits": MAX_SPLITS},
    bind=bind,
    conformance=CONFORMANCE,
    problem=PROBLEM,
    extents=EXTENTS,
    served=SERVED,
    space=SPACE,
)


@hookimpl
def rocke_families() -> list[Family]:
    return [_FAMILY, backward.FAMILY]


@hookimpl
def rocke_candidates() -> tuple[Candidate, ...]:
    return (*CANDIDATES, *backward.CANDIDATES)
