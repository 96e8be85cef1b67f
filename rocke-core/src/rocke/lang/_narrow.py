"""Converts to and from the types that are kept as bytes, which `Value.to` takes for integers.

A target with instructions for a format declares ops on four numbers at a time:

    decode_<format>_<type>      i32 -> four of f32, f16 or bf16
    encode_<format>             f32x4 -> i32, for NaN and what does not round past the range
    encode_clamped_<format>     f32x4 -> i32, for anything

Without them it takes integer arithmetic, which gives the same bytes but for a NaN's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

from rocke._dtypes import FLOAT8, POWERS_OF_TWO, Float8, dtype_name, scalar_type
from rocke.ir import Scalar, Vector, f16, f32, i8, i16, i32
from rocke.ir._types import signed, with_element
from rocke.lang._functions import maximum, minimum, vector, where
from rocke.lang._lifting import Liftable, elementwise
from rocke.lang._math import rint
from rocke.lang._packed import ROUNDER, exactly, pack, packed_name, unpack
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import Value, compute, traced

Stored = TypeVar("Stored", bound="Value | Liftable")


def decode(stored: Stored, dtype: object, to: Scalar = f32) -> Stored:
    """A scalar, a vector or a tile as a tensor of `dtype` holds it, as the type `to`.

    The 8-bit floats and int8 are exact in f32, f16 and bf16. So are `"uint4"`, `"int4"` and
    `"fp4"`, of which n bytes give a vector of 2n numbers, with each byte's low half first. Those
    three take no tile. Bytes may be i8 or u8.
    """
    if packed := packed_name(dtype):
        return cast(Stored, unpack(_no_tile(stored, packed), packed, to))
    lifted = elementwise(functools.partial(_decode, name=dtype_name(dtype), to=to))
    if isinstance(stored, Liftable):
        return cast(Stored, lifted(stored.as_stored()))
    return cast(Stored, lifted(stored))


def encode(value: Stored, dtype: object, *, in_range: bool = False) -> Stored:
    """A scalar, a vector or a tile of f32 as a tensor of `dtype` holds it, rounded to nearest even.

    For integers and floats of under 16 bits it is first clamped to the finite range, unless
    `in_range` promises that it lies there. A NaN stays one, or becomes any number in a type that
    has none. For `"uint4"`, `"int4"` and `"fp4"`, a vector of 2n numbers of any type gives n bytes.
    """
    if packed := packed_name(dtype):
        return cast(Stored, pack(_no_tile(value, packed), packed))
    name = dtype_name(dtype)
    lifted = elementwise(functools.partial(_encode, name=name, in_range=in_range))
    if isinstance(value, Liftable):
        return cast(Stored, value.encoded(name, lifted))
    return cast(Stored, lifted(value))


def _no_tile(value: object, name: str) -> Value:
    if isinstance(value, Liftable):
        fail(f"a byte of {name} holds two numbers, so convert a tile's vectors, and not the tile")
    return traced(value, f"what is converted to or from {name}")


def _decode(stored: Value, name: str, to: Scalar) -> Value:
    kept = scalar_type(name)
    if signed(traced(stored, "what is decoded").dtype) != signed(kept):
        fail(f"{name} is kept as {kept}, not as {stored.dtype}")
    stored = stored.to(kept)
    if name == POWERS_OF_TWO:
        return _power_of_two(stored).to(to)
    if name not in FLOAT8:
        return stored.to(to)
    ops = (f"decode_{name}_{wide}" for wide in (to, f32, f16))
    if op := next(filter(tracer().ops.__contains__, ops), None):
        return exactly(_in_fours(stored, lambda four: compute(op, four.bitcast(i32))), to)
    form = FLOAT8[name]
    return _as_half(stored, form) if to == f16 else exactly(_decoded(stored, form), to)


def _encode(value: Value, name: str, in_range: bool) -> Value:
    if traced(value, "what is encoded").dtype != f32:
        fail(f"only f32 is encoded, not {value.dtype}; convert it with .to(f32)")
    if name == POWERS_OF_TWO:
        fail(f"a kernel cannot round to {name}; rocke.parts.mx_scale gives such a scale")
    if name == "int8":
        inside = value if in_range else minimum(maximum(value, -128), 127)
        # The sum's low byte is the result, but CUDA 13.0 converts a float that is stored as a byte.
        whole = inside + ROUNDER - ROUNDER
        return compute("fptosi", whole, type=with_element(whole.type, i32)).to(i8)
    if name not in FLOAT8:
        return (rint(value) if "int" in name else value).to(scalar_type(name))
    form, op = FLOAT8[name], f"encode_clamped_{name}"
    if op not in tracer().ops:
        op = f"encode_{name}"
        if not in_range:
            clamped = minimum(maximum(value, -form.largest), form.largest)
            value = where(value != value, value, clamped)
    if op in tracer().ops:
        return _in_fours(value, lambda four: compute(op, four).bitcast(Vector(i8, 4)))
    return _encoded(value, form)


def _as(value: Value, element: Scalar) -> Value:
    return value.bitcast(with_element(value.type, element))


def _in_fours(value: Value, convert: Callable[[Value], Value]) -> Value:
    if not isinstance(value.type, Vector):
        return _in_fours(vector([value]), convert)[0]
    count = value.length
    if count <= 4:
        return convert(value.pick([min(at, count - 1) for at in range(4)])).pick(range(count))
    half = -(-count // 8) * 4
    halves = range(half), [min(at, count - 1) for at in range(half, 2 * half)]
    low, high = (_in_fours(value.pick(indices), convert) for indices in halves)
    return low.pick(range(count), then=high)


def _power_of_two(stored: Value) -> Value:
    """The least is a subnormal fp32, and the last is NaN."""
    byte = stored.to(i32) & 0xFF
    return _as(where((byte == 0) | (byte == 0xFF), byte << 23 | 1 << 22, byte << 23), f32)


def _decoded(stored: Value, form: Float8) -> Value:
    """With its bits in an fp32's places, a number is right but for a power of two."""
    byte, shift = stored.to(i32), 23 - form.fraction_bits
    number = _as(byte << shift & (1 << 31 | 0x7F << shift), f32) * 2.0 ** (127 - form.bias)
    if form.nan == 0x80:
        return where(byte == -0x80, math.nan, number)
    special = where(byte & 3 == 0, number * math.inf, math.nan) if form.has_infinity else math.nan
    return where(abs(number) > form.largest, special, number)


def _as_half(stored: Value, form: Float8) -> Value:
    """As `_decoded`, but with masks for its choices, so that chips can work on pairs."""
    bits = stored.to(i16) << 8
    if form.has_infinity:
        return _as(bits, f16)
    placed = bits >> 1 & 0xBF80 if form.fraction_bits == 3 else bits
    number = _as(_as(placed, f16) * 2.0 ** (15 - form.bias), i16)
    if form.fraction_bits == 2:  # whose last exponent is no infinity
        is_last = (bits & 0x7C00) + 0x0400 >> 15
        number = number & ~is_last | bits - 0x0400 & is_last
    is_nan = bits & ~(bits - 1) if form.nan == 0x80 else (bits & 0x7F00) + 0x0100
    return _as(number | is_nan >> 15, f16)


def _encoded(value: Value, form: Float8) -> Value:
    size, shift = abs(value), 23 - form.fraction_bits
    bits = _as(size, i32) - (127 - form.bias << 23)
    normal = bits + ((1 << shift - 1) - 1) + (bits >> shift & 1) >> shift
    # In this sum the last place is the subnormals' step.
    subnormal = _as(size + 2.0 ** (shift + 1 - form.bias), i32) & 0x7F
    code = where(size < 2.0 ** (1 - form.bias), subnormal, normal)
    signed = code | _as(value, i32) >> 24 & 0x80
    if form.nan == 0x80:
        signed = where(code == 0, 0, signed)
    return where(value != value, form.nan, signed).to(i8)
