"""Converts between fp32 and the bytes of the 8-bit floats, with integer arithmetic alone.

With its bits moved to an fp32's places, a narrow float is right but for a power of two, and so
are its subnormals.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rocke.ir import Vector, f32, i8, i32
from rocke.lang import Value, minimum, where


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    largest: float
    nan: int


_FORMATS = {
    "float8_e4m3fn": _Format(3, 7, 448, 0x7F),
    "float8_e4m3fnuz": _Format(3, 8, 240, 0x80),
    "float8_e5m2": _Format(2, 15, 57344, 0x7F),
    "float8_e5m2fnuz": _Format(2, 16, 57344, 0x80),
}


def decode(value: Value, dtype: str) -> Value:
    """Anything stored, as fp32."""
    if not (form := _FORMATS.get(dtype)):
        return value.to(f32)
    byte, shift = value.to(i32), 23 - form.fraction_bits
    floats = Vector(f32, value.length) if isinstance(value.type, Vector) else f32
    number = (byte << shift & (1 << 31 | 0x7F << shift)).bitcast(floats) * 2.0 ** (127 - form.bias)
    if form.nan == 0x80:
        return where(byte == -0x80, math.nan, number)
    is_special = abs(number) > form.largest
    if dtype == "float8_e5m2":
        return where(is_special, where(byte & 3 == 0, number * math.inf, math.nan), number)
    return where(is_special, math.nan, number)


def encode(value: Value, dtype: str) -> Value:
    """An fp32 as that type's byte: clamped to its finite range, and rounded to nearest even."""
    form = _FORMATS[dtype]
    words = Vector(i32, value.length) if isinstance(value.type, Vector) else i32
    bits = (minimum(abs(value), form.largest) * 2.0 ** (form.bias - 127)).bitcast(words)
    shift = 23 - form.fraction_bits
    size = bits + ((1 << shift - 1) - 1) + (bits >> shift & 1) >> shift
    byte = where((value < 0) & (size > 0), size | 0x80, size)
    return where(value != value, form.nan, byte).to(i8)
