"""The types of A, B and C, and which of them go together."""

from __future__ import annotations

FLOAT16 = ("fp16", "bf16")
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOAT4 = "float4_e2m1fn_x2"
"""Each element is a pair of neighbours along K."""

INPUT_DTYPES = (*FLOAT16, *FLOAT8, "int8", FLOAT4)
OUTPUT_DTYPES = (*FLOAT16, "fp32", "int32", *FLOAT8)


def result_dtype(dtype: str, *, is_plain: bool) -> str:
    """The default type of C. A plain product has no scales and no epilogue."""
    return dtype if dtype in FLOAT16 else "int32" if dtype == "int8" and is_plain else "bf16"
