"""Registers the family: its legality function, its program and its candidate."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from rocke import SpecError
from rocke.expr import Condition, Term, field, where
from rocke.plugin import Candidate, Family, Launch, Program, hookimpl
from rocke.target import Target
from rocke_family_norm._conformance import CONFORMANCE
from rocke_family_norm._kernel import THREADS, NormSpec, build
from rocke_family_norm._request import DTYPES, KINDS, MAX_COLUMNS, NormRequest, bind

ROCKE_API = 1

_TILES = [THREADS << n for n in range((MAX_COLUMNS // THREADS).bit_length())]


def _validate(fields: Mapping[str, Any], target: Target) -> NormSpec:
    legal: dict[str, Any] = {"tile": _TILES, "dtype": DTYPES, "kind": KINDS}
    if fields.keys() != legal.keys() or any(fields[name] not in legal[name] for name in legal):
        raise SpecError(f"{dict(fields)} is not legal; choose from {legal}")
    return NormSpec(**fields)


def _program(spec: NormSpec, target: Target) -> Program:
    arrays = {name: name for name in ("x", "weight", "bias", "out")}
    launch = Launch(
        name=spec.name,
        build=functools.partial(build, spec, target),
        grid=(field("rows"),),
        arguments={"columns": field("columns"), "eps": field("eps"), **arrays},
    )
    conditions = (
        Condition(field("columns") <= spec.tile, f"{{columns}} columns > a tile of {spec.tile}"),
        Condition(field("dtype") == spec.dtype, f"dtype is {{dtype}}, not {spec.dtype}"),
        Condition(field("kind") == spec.kind, f"kind is {{kind}}, not {spec.kind}"),
    )
    return Program(launches=(launch,), conditions=conditions)


@hookimpl
def rocke_families() -> list[Family]:
    family = Family(
        name="norm",
        description="RMSNorm and LayerNorm",
        request=NormRequest,
        spec_fields=lambda spec: attrs.asdict(spec) if isinstance(spec, NormSpec) else dict(spec),
        inferred={"dtype": field("dtype"), "kind": field("kind")},
        validate=_validate,
        program=_program,
        bind=bind,
        conformance=CONFORMANCE,
    )
    return [family]


@hookimpl
def rocke_candidates() -> list[Candidate]:
    tile: Term = MAX_COLUMNS
    for size in reversed(_TILES):
        tile = where(field("columns") <= size, size, tile)
    description = "the smallest tile that holds a row"
    return [
        Candidate(name="row", family="norm", description=description, spec={"tile": tile}, rank=10)
    ]
