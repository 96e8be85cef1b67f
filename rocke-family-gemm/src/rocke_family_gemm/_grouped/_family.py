"""The family of grouped GEMM."""

from __future__ import annotations

from rocke.family import family_from
from rocke_family_gemm._grouped._conformance import CONFORMANCE
from rocke_family_gemm._grouped._program import INFERRED, program, validate
from rocke_family_gemm._grouped._request import GroupedGemmRequest
from rocke_family_gemm._request import in_one_row
from rocke_family_gemm._spec import spec_fields
from rocke_family_gemm._tuning import GROUPED_SPACE

FAMILY = family_from(
    "grouped_gemm",
    GroupedGemmRequest,
    description="Matrix products of groups of rows, each with its own B, in one launch",
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=validate,
    program=program,
    conformance=CONFORMANCE,
    served=(
        {"dtype": ("fp16", "bf16"), "total": (64, 32768), "N": (4096,), "K": (4096,)},
        # This kernel takes any sizes and alignment.
        {"dtype": ("fp16", "bf16"), "N": (33,), "K": (33,)},
    ),
    space=GROUPED_SPACE,
    call_variants=lambda fields: in_one_row(fields, "total"),
)
