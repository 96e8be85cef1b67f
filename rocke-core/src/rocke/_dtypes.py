"""Element types by name, and their NumPy counterparts."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from rocke._errors import ArgumentError, choices
from rocke.ir import Scalar, bf16, f16, f32, f64, i8, i16, i32, i64

_TYPES: dict[str, tuple[Scalar, str]] = {
    "fp16": (f16, "float16"),
    "bf16": (bf16, "bfloat16"),
    "fp32": (f32, "float32"),
    "fp64": (f64, "float64"),
    "int8": (i8, "int8"),
    "int16": (i16, "int16"),
    "int32": (i32, "int32"),
    "int64": (i64, "int64"),
}
_NAMES = {"half": "fp16"} | {
    alias: name for name, (scalar, dtype) in _TYPES.items() for alias in (name, scalar.name, dtype)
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
    if (name := dtype_name(dtype)) == "bf16":
        import ml_dtypes  # It is slow to load, and dispatch does not need it.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(_TYPES[name][1])
