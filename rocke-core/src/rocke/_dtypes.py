"""Element types by name, and their NumPy counterparts."""

from __future__ import annotations

import contextlib
from typing import Any

import ml_dtypes
import numpy as np

from rocke._errors import ArgumentError, choices
from rocke.ir import Scalar, bf16, f16, f32, f64, i8, i16, i32, i64

_TYPES: dict[str, tuple[Scalar, np.dtype[Any]]] = {
    "fp16": (f16, np.dtype(np.float16)),
    "bf16": (bf16, np.dtype(ml_dtypes.bfloat16)),
    "fp32": (f32, np.dtype(np.float32)),
    "fp64": (f64, np.dtype(np.float64)),
    "int8": (i8, np.dtype(np.int8)),
    "int16": (i16, np.dtype(np.int16)),
    "int32": (i32, np.dtype(np.int32)),
    "int64": (i64, np.dtype(np.int64)),
}
_NAMES = {"half": "fp16"} | {
    alias: name
    for name, (scalar, dtype) in _TYPES.items()
    for alias in (name, scalar.name, dtype.name)
}


def dtype_name(dtype: object) -> str:
    """rocKE's name (`"bf16"`) for a name in any case, or an IR, NumPy or torch type."""
    if isinstance(dtype, type):
        with contextlib.suppress(TypeError):
            dtype = np.dtype(dtype)
    text = str(dtype).strip().lower().removeprefix("torch.")
    if text not in _NAMES:
        raise ArgumentError(f"unknown dtype {str(dtype)!r}; {choices(text, _TYPES)}")
    return _NAMES[text]


def scalar_type(dtype: object) -> Scalar:
    """The IR type of anything that `dtype_name` takes."""
    return _TYPES[dtype_name(dtype)][0]


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    """The NumPy type of anything that `dtype_name` takes."""
    return _TYPES[dtype_name(dtype)][1]
