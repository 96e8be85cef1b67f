"""Registers the family: its legality function, its program and its candidate."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from rocke import SpecError
from rocke.expr import Condition, Term, field, where
from rocke.plugin import Axis, Candidate, Extent, Family, Launch, Program, hookimpl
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


def _extents() -> dict[str, Extent]:
    """A workgroup reads all of its row before it writes any, so out may be x."""
    itemsize, row = where(field("dtype") == "fp32", 4, 2), Axis(field("columns"))
    rows = Axis(field("rows"), field("columns")), row
    return {
        **dict.fromkeys(("weight", "bias"), Extent(itemsize=itemsize, axes=[row])),
        "x": Extent(itemsize=itemsize, axes=rows),
        "out": Extent(itemsize=itemsize, axes=rows, is_written=True, in_place=("x",)),
    }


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
        extents=_extents(),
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
