"""Reads a DLPack capsule, without taking it over: it frees the tensor when it is dropped."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_NARROW_FLOATS = {
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}
"""By their code, bits and lanes."""


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_capsule(capsule: object) -> dict[str, Any]:
    """The address, dtype, itemsize, shape and strides in bytes; None for dense strides."""
    tensor = _DLTensor.from_address(_pointer_of(capsule, b"dltensor"))
    itemsize = max(1, tensor.bits * tensor.lanes // 8)
    lanes = f"x{tensor.lanes}" if tensor.lanes > 1 else ""
    dtype = f"{_KINDS.get(tensor.code, f'kind{tensor.code}_')}{tensor.bits}{lanes}"
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    # CuPy gives a negative stride as an unsigned quotient, which is right again in 64-bit bytes.
    return {
        "address": (tensor.data or 0) + tensor.byte_offset,
        "dtype": _NARROW_FLOATS.get((tensor.code, tensor.bits, tensor.lanes), dtype),
        "itemsize": itemsize,
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": strides and tuple(c_int64(stride * itemsize).value for stride in strides),
    }
