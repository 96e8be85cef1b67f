"""Registers the families and their candidates."""

from __future__ import annotations

from rocke.plugin import Candidate, Family, ShapeFormat, hookimpl
from rocke_family_gemm._arrays import bind
from rocke_family_gemm._candidates import CANDIDATES
from rocke_family_gemm._conformance import CONFORMANCE
from rocke_family_gemm._extents import EXTENTS
from rocke_family_gemm._grouped import _family as grouped
from rocke_family_gemm._legality import design
from rocke_family_gemm._problem import PROBLEM, SERVED
from rocke_family_gemm._program import INFERRED, program
from rocke_family_gemm._request import GemmRequest
from rocke_family_gemm._space import SPACE
from rocke_family_gemm._spec import spec_fields


def _shape_formats() -> tuple[ShapeFormat, ...]:
    from rocke_family_gemm._shape_files import FORMATS  # Only `rocke tune` needs them.

    return FORMATS


_FAMILY = Family(
    name="gemm",
    description="Matrix products of 16-, 8- and 4-bit operands, with scales and epilogues",
    request=GemmRequest,
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=lambda fields, target: design(fields, target).spec,
    program=program,
    bind=bind,
    conformance=CONFORMANCE,
    problem=PROBLEM,
    extents=EXTENTS,
    served=SERVED,
    space=SPACE,
    shape_formats=_shape_formats,
)


@hookimpl
def rocke_families() -> list[Family]:
    return [_FAMILY, grouped.FAMILY]


@hookimpl
def rocke_candidates() -> tuple[Candidate, ...]:
    return (*CANDIDATES, *grouped.CANDIDATES)
