"""The types of A, B and C, and which of them go together."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from rocke.expr import Condition, Expr, field, where
from rocke.plugin import Fact, Input

HALVES = ("fp16", "bf16")
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOAT4 = "float4_e2m1fn_x2"
"""Each element is a pair of neighbours along K."""

INPUT_DTYPES = (*HALVES, *FLOAT8, "int8", FLOAT4)
OUTPUT_DTYPES = (*HALVES, "fp32", "int32", *FLOAT8)


def is_one_of(fact: str, words: Iterable[str]) -> Expr:
    return functools.reduce(operator.or_, (field(fact) == word for word in words))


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


def type_steps() -> Iterator[Input | Fact | Condition]:
    """They follow the sizes and the epilogue. `depth` is K in elements."""
    dtype, out_dtype = field("dtype"), field("out_dtype")
    is_exact = (dtype == "int8") & (field("inputs") == "")
    is_exact &= (field("activation") == "") & (field("epilogue") == "")
    yield Input("dtype", str, "fp16", words=INPUT_DTYPES)
    yield Input("dtype_b", str, dtype, words=INPUT_DTYPES)
    yield Fact("bytes_ab", where(is_one_of("dtype", HALVES), 2, 1))
    default = where(field("bytes_ab") == 2, dtype, where(is_exact, "int32", "bf16"))
    yield Input("out_dtype", str, default, words=OUTPUT_DTYPES)
    is_word = is_one_of("out_dtype", ("fp32", "int32"))
    yield Fact("bytes_c", where(is_one_of("out_dtype", HALVES), 2, where(is_word, 4, 1)))
    yield Input("fast_accum", default=0, least=0, most=1)
    yield Fact("depth", where(dtype == FLOAT4, field("K") // 2, field("K")))
    yield Condition(
        (dtype == field("dtype_b")) | is_one_of("dtype", FLOAT8) & is_one_of("dtype_b", FLOAT8),
        "dtype is {dtype} and dtype_b is {dtype_b}; only 8-bit floats can be mixed",
    )
    yield Condition(
        (out_dtype != "int32") | is_exact,
        "only a plain product of int8 gives int32; ask for floats",
    )
    yield Condition((dtype != FLOAT4) | (field("K") % 2 == 0), "K is {K}; fp4 comes in pairs")
