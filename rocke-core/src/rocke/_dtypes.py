"""Element types by name, and their NumPy counterparts.

Floats of under 16 bits and truth values are kept as i8, and their name says how to read them.
"""

from __future__ import annotations

import contextlib
import numbers
from typing import Any, NamedTuple

import numpy as np

from rocke._errors import ArgumentError, choices
from rocke.ir import Scalar, bf16, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64


class Float8(NamedTuple):
    """`nan` is a byte that is one. Where it is 0x80, it is the only one, and zero has no sign."""

    fraction_bits: int
    bias: int
    largest: float
    nan: int
    has_infinity: bool = False


FLOAT8 = {
    "float8_e4m3fn": Float8(3, 7, 448, 0x7F),
    "float8_e4m3fnuz": Float8(3, 8, 240, 0x80),
    "float8_e5m2": Float8(2, 15, 57344, 0x7F, has_infinity=True),
    "float8_e5m2fnuz": Float8(2, 16, 57344, 0x80),
}
POWERS_OF_TWO = "float8_e8m0fnu"
FLOAT4_PAIRS = "float4_e2m1fn_x2"
"""Two numbers in a byte, the first in its low half."""

# NumPy has no packed type, so the name of a record's one field marks the bytes as such.
_PAIRS = np.dtype([(FLOAT4_PAIRS, np.uint8)])

_TYPES: dict[str, tuple[Scalar, str]] = {
    "fp16": (f16, "float16"),
    "bf16": (bf16, "bfloat16"),
    "fp32": (f32, "float32"),
    "fp64": (f64, "float64"),
    "int8": (i8, "int8"),
    "int16": (i16, "int16"),
    "int32": (i32, "int32"),
    "int64": (i64, "int64"),
    "uint8": (u8, "uint8"),
    "uint16": (u16, "uint16"),
    "uint32": (u32, "uint32"),
    "uint64": (u64, "uint64"),
}
_NAMES = {"half": "fp16", "bool": "bool"} | {
    alias: name for name, (scalar, dtype) in _TYPES.items() for alias in (name, scalar.name, dtype)
}
_NARROW_ALIASES = {
    "float8_e4m3fn": ("fp8", "e4m3", "e4m3fn", "fp8_e4m3"),
    "float8_e4m3fnuz": ("fp8_fnuz", "e4m3fnuz"),
    "float8_e5m2": ("bf8", "e5m2", "fp8_e5m2"),
    "float8_e5m2fnuz": ("bf8_fnuz", "e5m2fnuz"),
    POWERS_OF_TWO: ("e8m0",),
    FLOAT4_PAIRS: ("fp4", "e2m1", str(_PAIRS)),
}
_TYPES |= {name: (i8, name) for name in (*_NARROW_ALIASES, "bool")}
_NAMES |= {alias: name for name, aliases in _NARROW_ALIASES.items() for alias in (name, *aliases)}


def is_number(value: object) -> bool:
    """Whether it is a real number of Python's, NumPy's or ml_dtypes'."""
    return isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and np.can_cast(value.dtype, np.float64)
    )


def dtype_name(dtype: object) -> str:
    """rocKE's name (`"bf16"`) for a name in any case, or an IR, NumPy or torch type.

    Narrow floats have their names in torch and ml_dtypes. `fp8` and `bf8` mean the OCP formats,
    whatever the GPU.
    """
    if isinstance(dtype, type):
        with contextlib.suppress(TypeError):
            dtype = np.dtype(dtype)
    text = str(dtype).strip().lower().removeprefix("torch.")
    if text not in _NAMES:
        raise ArgumentError(f"unknown dtype {str(dtype)!r}; {choices(text, _TYPES)}")
    return _NAMES[text]


def scalar_type(dtype: object) -> Scalar:
    """The IR type that holds anything that `dtype_name` takes."""
    return _TYPES[dtype_name(dtype)][0]


def library_name(dtype: object) -> str:
    """What torch calls it."""
    return _TYPES[dtype_name(dtype)][1]


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    """The NumPy type of anything that `dtype_name` takes."""
    if (name := library_name(dtype)) == FLOAT4_PAIRS:
        return _PAIRS
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # It is slow to load, and dispatch does not need it.

    extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return extension
