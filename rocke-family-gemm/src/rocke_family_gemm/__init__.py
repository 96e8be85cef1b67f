"""Matrix multiplication for rocKE."""

from rocke_family_gemm._functions import build_universal_gemm, grouped_matmul, matmul, validate_spec
from rocke_family_gemm._signature._dense import GemmRequest
from rocke_family_gemm._signature._grouped import GroupedGemmRequest
from rocke_family_gemm._spec._fields import UniversalGemmSpec

__all__ = [
    "GemmRequest", "GroupedGemmRequest", "UniversalGemmSpec", "build_universal_gemm",
    "grouped_matmul", "matmul", "validate_spec",
]  # fmt: skip
