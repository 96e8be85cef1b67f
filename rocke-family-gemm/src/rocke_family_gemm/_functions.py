"""What users call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import rocke
from rocke_family_gemm._design import design
from rocke_family_gemm._kernels import build_product
from rocke_family_gemm._spec import UniversalGemmSpec, spec_fields

_Spec = UniversalGemmSpec | Mapping[str, object]


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: object = None,
    arch: str | None = None,
    spec: _Spec | None = None,
    stream: object = None,
    workspace: Any = None,
) -> Any:
    """`a @ b`, for fp16 or bf16 arrays of any strides. Sums are fp32, rounded once at the end.

    Args:
        out: Receives the result, and is returned.
        out_dtype: fp16, bf16 or fp32. By default that of `out`, or else that of the operands.
        arch: By default that of the tensors' GPU. For NumPy arrays, the local GPU's, or else the
            default target, which is then emulated.
        spec: Build this kernel, and not the one that dispatch would choose.
    """
    return rocke.run(
        "gemm",
        a,
        b,
        out,
        out_dtype=out_dtype,
        arch=arch,
        spec=spec,
        stream=stream,
        workspace=workspace,
    )


def validate_spec(spec: _Spec, arch: str | None = None) -> UniversalGemmSpec:
    """The spec with every field filled in. Raises `rocke.SpecError` if it is not legal."""
    return design(spec_fields(spec), rocke.get_target(arch)).spec


def build_universal_gemm(spec: _Spec, arch: str | None = None) -> rocke.KernelDef:
    """The IR of a spec's main kernel. Raises `rocke.SpecError` if the spec is not legal."""
    return build_product(design(spec_fields(spec), rocke.get_target(arch)))
