"""Matrix multiplication for rocKE."""

from rocke_family_gemm._functions import build_universal_gemm, matmul, validate_spec
from rocke_family_gemm._request import GemmRequest
from rocke_family_gemm._spec import UniversalGemmSpec

__all__ = ["GemmRequest", "UniversalGemmSpec", "build_universal_gemm", "matmul", "validate_spec"]
