"""Matrix multiplication for rocKE."""

from rocke_family_gemm._functions import build_universal_gemm, matmul, validate_spec
from rocke_family_gemm._grouped._functions import grouped_matmul
from rocke_family_gemm._grouped._request import GroupedGemmRequest
from rocke_family_gemm._request import GemmRequest
from rocke_family_gemm._spec import UniversalGemmSpec

__all__ = [
    "GemmRequest", "GroupedGemmRequest", "UniversalGemmSpec", "build_universal_gemm",
    "grouped_matmul", "matmul", "validate_spec",
]  # fmt: skip
