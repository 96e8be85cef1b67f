"""Converts to and from the 4-bit types. A byte holds two numbers, the first in its low half.

A target with a quicker way declares `decode_<format>_<type>`, from an i32 to eight numbers.
"""

from __future__ import annotations

import contextlib
import functools
import operator

from rocke._dtypes import FLOAT4_PAIRS, dtype_name
from rocke._errors import ArgumentError
from rocke.ir import Scalar, Vector, bf16, f16, f32, f64, i8, i16, i32, u8, u32
from rocke.ir._types import with_element
from rocke.lang._functions import fma, maximum, minimum, vector
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import Value, compute, const

ROUNDER = 1.5 * 2**23
"""Added to a small fp32, it rounds that to the nearest integer, which the sum's last bits hold."""

_ROUNDER_BITS = 0x4B400000

_RANGES = {"uint4": (0, 15), "int4": (-8, 7)}


def packed_name(dtype: object) -> str | None:
    """The name of a 4-bit type, or None for anything else."""
    if (name := str(dtype).lower()) in _RANGES:
        return name
    with contextlib.suppress(ArgumentError):
        return FLOAT4_PAIRS if dtype_name(dtype) == FLOAT4_PAIRS else None
    return None


def exactly(value: Value, to: Scalar) -> Value:
    """A bf16 is the upper half of an fp32, and where that is all of it, nothing needs rounding."""
    if to != bf16 or value.dtype == bf16:
        return value.to(to)
    bits = value.to(f32).bitcast(with_element(value.type, i32))
    return (bits >> 16).to(i16).bitcast(with_element(value.type, bf16))


def unpack(stored: Value, name: str, to: Scalar) -> Value:
    """The vector of the numbers in one byte, or in a vector of bytes."""
    if stored.dtype not in (i8, u8):
        fail(f"{name} is kept in bytes, not in {stored.dtype}; bitcast it to a vector of u8")
    if not isinstance(stored.type, Vector):
        stored = vector([stored])
    count = stored.length
    padded = stored.pick([min(at, count - 1) for at in range(count + -count % 4)])
    parts = [_unpack_word(word, name, to) for word in padded.bitcast(Vector(u32, -(-count // 4)))]
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [low.pick(range(2 * low.length), then=high) for low, high in pairs]
    return parts[0].pick(range(2 * count))


def _unpack_word(word: Value, name: str, to: Scalar) -> Value:
    ops, offset = tracer().ops, 8 * (name == "int4")
    for wide in (to, bf16) if to in (f32, f64) else (to,):
        if (op := f"decode_{name}_{wide}") in ops:
            return compute(op, word).to(to)
    if name == FLOAT4_PAIRS:
        return exactly(_float4_as_halves(word), to)
    if to == f16 and "decode_uint4_f16" in ops:
        return compute("decode_uint4_f16", word ^ 0x11111111 * offset) - offset
    if to == f16:
        return _integers_as_halves(word, offset)
    if to.bits > 8:
        word = word.to(i32 if offset else u32)
        numbers = vector([word << 28 - 4 * at >> 28 for at in range(8)])
        return exactly(numbers.to(f32), to) if to == bf16 else numbers.to(to)
    even, odd = word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F
    if offset:  # Each byte takes its nibble's sign, and no carry leaves it.
        even, odd = ((x ^ 0x08080808) + 0x78787878 ^ 0x80808080 for x in (even, odd))
    even, odd = (x.bitcast(Vector(i8, 4)) for x in (even, odd))
    return even.pick([0, 4, 1, 5, 2, 6, 3, 7], then=odd).to(to)


def _spread(word: Value) -> Value:
    """Four words, each of which has one of the bytes in all its places."""
    return word.bitcast(Vector(u8, 4)).pick([at // 4 for at in range(16)]).bitcast(Vector(u32, 4))


def _integers_as_halves(word: Value, offset: int) -> Value:
    """In fp16, the bits 0 to 3 of 1024 count ones, and so do the bits 4 to 7 of 64."""
    biased = _spread(word ^ 0x11111111 * offset) & 0x00F0000F | 0x54006400
    zero = const(0x54006400 | 0x00100001 * offset, Vector(u32, 4))
    return biased.bitcast(Vector(f16, 8)) - zero.bitcast(Vector(f16, 8))


def _float4_as_halves(word: Value) -> Value:
    """With its bits in an fp16's places, a number is right but for a power of two."""
    halves = Vector(i16, 8)
    on_top = _spread(word).bitcast(halves) << const(4, Vector(u32, 4)).bitcast(halves)
    return (on_top >> 3 & 0x8E00).bitcast(Vector(f16, 8)) * 2.0**14


def pack(values: Value, name: str) -> Value:
    """The bytes of a vector of numbers: u8, or i8 for fp4, as its tensors have."""
    if not isinstance(values.type, Vector) or values.length % 2:
        fail(f"a byte holds two numbers of {name}; pass a vector of even length, not {values.type}")
    numbers, words = values.to(f32), Vector(u32, values.length)
    runs = [range(at, min(at + 8, values.length)) for at in range(0, values.length, 8)]
    if name == FLOAT4_PAIRS:
        # A size's code is the least of a line for each of fp4's steps. Each sum rounds just once.
        size = abs(numbers)
        lines = (fma(size, 2.0, ROUNDER), size + (ROUNDER + 2), fma(size, 0.5, ROUNDER + 4))
        least = functools.reduce(minimum, (line.bitcast(words) for line in lines))
        codes, bits = minimum(least, _ROUNDER_BITS + 7) - _ROUNDER_BITS, numbers.bitcast(words)
        packed = [_float4_word([(codes[at], bits[at]) for at in run]) for run in runs]
    else:
        lowest, most = _RANGES[name]
        codes = (minimum(maximum(numbers, lowest), most) + ROUNDER).bitcast(words)
        shifted = [(code & 15) << 4 * (at % 8) for at, code in enumerate(codes)]
        packed = [functools.reduce(operator.or_, (shifted[at] for at in run)) for run in runs]
    whole, byte = vector(packed), i8 if name == FLOAT4_PAIRS else u8
    return whole.bitcast(Vector(byte, 4 * whole.length)).pick(range(values.length // 2))


def _float4_word(numbers: list[tuple[Value, Value]]) -> Value:
    """From each one's code with no sign, and its bits in fp32. Each step is one instruction."""
    sizes, signs = numbers[-1][0], numbers[-1][1] >> 28
    for code, bits in numbers[-2::-1]:
        sizes, signs = sizes * 16 + code, signs << 4 | bits >> 28
    return sizes | signs & 0x88888888
