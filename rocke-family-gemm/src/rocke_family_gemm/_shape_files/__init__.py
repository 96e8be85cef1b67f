"""Other tools' files of GEMM shapes, which `rocke tune` reads."""

from rocke_family_gemm._shape_files import _aiter, _blas

FORMATS = (_blas.FORMAT, _aiter.FORMAT)
