"""Quantising with scales: a number is about `(code - zero_point) * scale`."""

from __future__ import annotations

import math
from typing import Any, TypeVar, cast

from rocke._dtypes import FLOAT4_PAIRS, FLOAT8, POWERS_OF_TWO, dtype_name
from rocke.ir import Scalar, f32, i8, i32, u8
from rocke.ir._types import with_element
from rocke.lang import (
    Value,
    compute,
    const,
    copysign,
    decode,
    elementwise,
    encode,
    maximum,
    minimum,
    rint,
    where,
)
from rocke.lang._lifting import Liftable
from rocke.lang._packed import packed_name
from rocke.lang._tracer import fail
from rocke.parts._operands import as_f32

Numbers = TypeVar("Numbers")

_LARGEST = {
    **{name: form.largest for name, form in FLOAT8.items()},
    FLOAT4_PAIRS: 6,
    "int8": 127,
    "uint8": 255,
    "int4": 7,
    "uint4": 15,
}
_LEAST_SCALE = 2.0**-126
"""The least normal fp32. It has a finite reciprocal, so a row of zeros gives zeros."""


def _format(dtype: object) -> str:
    if (name := packed_name(dtype) or dtype_name(dtype)) not in _LARGEST:
        fail(f"{name} is not a quantised type; choose from {', '.join(_LARGEST)}")
    return name


def largest(dtype: object) -> float:
    """The largest finite number of an 8-bit or a 4-bit type."""
    return float(_LARGEST[_format(dtype)])


def scale_for(amax: Numbers, dtype: object) -> Numbers:
    """The fp32 scale that takes an absolute maximum to `largest(dtype)`. It is never 0."""
    scale = as_f32(amax) / largest(dtype)
    result: Numbers = where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
    return result


def mx_scale(amax: Numbers, dtype: object, *, round_up: bool = False) -> Numbers:
    """The e8m0 byte that scales an MX block. `decode(byte, "e8m0")` gives it as a number.

    By OCP's rule it is `2**floor(log2(amax))` over the type's largest power of two, so the greatest
    elements may be clamped. With `round_up` it is the least power of two with which none is. It is
    NaN if `amax` is not finite. A tile of `rocke.dsl` gives one of e8m0, which acts as that number.
    """
    fraction, exponent = math.frexp(largest(dtype))
    carry = (1 << 24) - 1 - int(fraction * 2**24) if round_up else 0

    def byte(size: Value) -> Value:
        bits = size.bitcast(with_element(size.type, i32)) & 0x7FFFFFFF
        code = maximum((bits + carry >> 23) - (exponent - 1), 0)
        return where(bits < 0x7F800000, code, 0xFF).to(i8)

    size, lifted = as_f32(amax), elementwise(byte)
    is_tile = isinstance(size, Liftable)
    result: Numbers = size.encoded(POWERS_OF_TWO, lifted) if is_tile else lifted(size)
    return result


def quantise(x: Numbers, scale: Any, dtype: object, *, zero_point: Any = None) -> Numbers:
    """`x * (1 / scale) + zero_point` in fp32, clamped and rounded to nearest even in `dtype`.

    An 8-bit type gives what its tensors hold. A 4-bit one gives a number for each element, which
    `rocke.lang.encode` packs: i8 for int4, u8 for uint4, and f32 for fp4.
    """
    if isinstance(scale := as_f32(scale), float) and scale == 0:
        fail("a scale must not be 0; scale_for() gives one that serves a row of zeros")
    name, scaled = _format(dtype), as_f32(x) * (1 / scale)
    if zero_point is not None:
        scaled = scaled + as_f32(zero_point)
    result: Numbers = (
        _round_4_bits(scaled, name=name) if packed_name(name) else encode(scaled, name)
    )
    return result


def dequantise(
    codes: Numbers, scale: Any, dtype: object, *, zero_point: Any = None, to: Scalar = f32
) -> Numbers:
    """`(codes - zero_point) * scale`, computed in the float type `to`.

    `codes` are as `quantise` gives them, or for a 4-bit type as `rocke.lang.decode` unpacks them.
    """

    def converted(operand: Any) -> Any:
        return operand.to(to) if hasattr(operand, "to") else operand

    name, stored = _format(dtype), cast(Any, codes)
    are_bytes = stored.dtype in (i8, u8)
    if are_bytes and name == FLOAT4_PAIRS:
        fail("the codes of fp4 are floats, not bytes; unpack them with decode()")
    are_bytes &= not packed_name(name)
    numbers = decode(stored, name, to) if are_bytes else stored.to(to)
    if zero_point is not None:
        numbers = numbers - converted(zero_point)
    result: Numbers = numbers * converted(scale)
    return result


@elementwise
def _round_4_bits(x: Value, *, name: str) -> Value:
    if name == FLOAT4_PAIRS:
        size = minimum(abs(x), 6)
        # The last place of this, and so of its sum with the size, is fp4's step there.
        rounder = where(size < 2, 2.0**22, where(size < 4, 2.0**23, const(2.0**24, x.type)))
        return copysign(size + rounder - rounder, x)
    most = _LARGEST[name]
    whole = rint(minimum(maximum(x, most - 15), most))
    return compute("fptosi", whole, type=with_element(x.type, i32)).to(i8 if name == "int4" else u8)
