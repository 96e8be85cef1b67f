"""Reductions along any axes: the signature, the tiling, and the kernels with their reference."""

from rocke_family_norm._reduce._kernels import reduction
from rocke_family_norm._reduce._signature import ReduceRequest

__all__ = ["ReduceRequest", "reduction"]
