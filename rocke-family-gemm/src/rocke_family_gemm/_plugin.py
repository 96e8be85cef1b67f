"""Registers the families, their candidates and their rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocke.family import family_from
from rocke.plugin import Candidate, Family, Heuristic, ShapeFormat, hookimpl
from rocke_family_gemm._formats import FLOAT16
from rocke_family_gemm._program import _grouped as grouped
from rocke_family_gemm._program._dense import INFERRED, program
from rocke_family_gemm._reference._cases import CONFORMANCE
from rocke_family_gemm._reference._grouped import GROUPED_CONFORMANCE
from rocke_family_gemm._signature._dense import GemmRequest, in_one_row
from rocke_family_gemm._signature._grouped import GroupedGemmRequest
from rocke_family_gemm._spec._fields import MAX_SPLIT, spec_fields
from rocke_family_gemm._spec._legality import resolve
from rocke_family_gemm._tuning import CANDIDATES, GROUPED_SPACE, HEURISTICS, SPACE


def _shape_formats() -> tuple[ShapeFormat, ...]:
    from rocke_family_gemm._shape_files import FORMATS  # Only `rocke tune` needs them.

    return FORMATS


_SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {
        "dtype": FLOAT16,
        "M": (1, 32, 64, 256, 1024, 8192),
        "N": (256, 1024, 4096, 8192),
        "K": (256, 1024, 2048, 4096, 16384),
    },
    # This kernel takes any sizes, alignment and batch.
    {"dtype": FLOAT16, "M": (33,), "N": (33,), "K": (33,), "batch": (2,)},
)

_DENSE = family_from(
    "gemm",
    GemmRequest,
    description="Matrix products of 16-, 8- and 4-bit operands, with scales and epilogues",
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=lambda fields, target: resolve(fields, target).spec,
    program=program,
    run_time_counts={"split_k": MAX_SPLIT},
    conformance=CONFORMANCE,
    is_pure=True,
    served=_SERVED,
    call_variants=in_one_row,
    space=SPACE,
    shape_formats=_shape_formats,
)

_GROUPED = family_from(
    "grouped_gemm",
    GroupedGemmRequest,
    description="Matrix products of groups of rows, each with its own B, in one launch",
    spec_fields=spec_fields,
    inferred=grouped.INFERRED,
    validate=grouped.validate,
    program=grouped.program,
    conformance=GROUPED_CONFORMANCE,
    is_pure=True,
    served=(
        {"dtype": FLOAT16, "total": (64, 32768), "N": (4096,), "K": (4096,)},
        # This kernel takes any sizes and alignment.
        {"dtype": FLOAT16, "N": (33,), "K": (33,)},
    ),
    space=GROUPED_SPACE,
    call_variants=lambda fields: in_one_row(fields, "total"),
)


@hookimpl
def rocke_families() -> list[Family]:
    return [_DENSE, _GROUPED]


@hookimpl
def rocke_candidates() -> tuple[Candidate, ...]:
    return CANDIDATES


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return HEURISTICS
