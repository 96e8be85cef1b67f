"""The types of A, B and C, and which of them go together."""

from __future__ import annotations

import numbers

import numpy as np

HALVES = ("fp16", "bf16")
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOAT4 = "float4_e2m1fn_x2"
"""Each element is a pair of neighbours along K."""

INPUT_DTYPES = (*HALVES, *FLOAT8, "int8", FLOAT4)
OUTPUT_DTYPES = (*HALVES, "fp32", "int32", *FLOAT8)


def is_number(value: object) -> bool:
    """A real one of Python's, NumPy's or ml_dtypes'."""
    return isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and np.can_cast(value.dtype, np.float64)
    )


def can_multiply(a: str, b: str) -> bool:
    return a == b or (a in FLOAT8 and b in FLOAT8)


def result_dtype(dtype: str, *, is_plain: bool) -> str:
    """Unless another is asked for. A plain product has no scales and no epilogue."""
    return dtype if dtype in HALVES else "int32" if dtype == "int8" and is_plain else "bf16"
