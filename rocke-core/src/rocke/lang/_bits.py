"""Functions of integers that have no operator."""

from __future__ import annotations

from rocke.ir import i1, i32, i64, u32, u64
from rocke.lang._functions import where
from rocke.lang._lifting import elementwise, of_one_type
from rocke.lang._tracer import fail
from rocke.lang._value import Value, compute, traced, unify


def integer(a: Value, function: str) -> Value:
    """The operand of a function of integers, which is refused if it is none."""
    dtype = traced(a, f"the operand of {function}").dtype
    if dtype.kind != "int" or dtype == i1:
        fail(f"{function} takes integers, not {dtype}; use .to(i32), or .bitcast() for the bits")
    return a


@elementwise
def popcount(a: Value) -> Value:
    """How many of an integer's bits are set, in its own type."""
    return compute("popcount", integer(a, "popcount"))


@elementwise
def count_leading_zeros(a: Value) -> Value:
    """How many bits lie above an integer's highest set one, in its own type. For 0, all do."""
    return compute("leading_zeros", integer(a, "count_leading_zeros"))


@of_one_type
def mul_high(a: Value | int, b: Value | int) -> Value:
    """The upper half of the whole product of two integers, signed or unsigned as they are."""
    x, y = unify(a, b)
    dtype = integer(x, "mul_high").dtype
    if dtype.bits < 64:
        narrow, wide = (u32, u64) if dtype.is_unsigned else (i32, i64)
        double = wide if dtype.bits == 32 else narrow
        return (x.to(double) * y.to(double) >> dtype.bits).to(dtype)
    (x0, x1), (y0, y1) = ((z.to(u64) & 0xFFFFFFFF, z.to(u64) >> 32) for z in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = (x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)).to(dtype)
    return high if dtype.is_unsigned else high - where(x < 0, y, 0) - where(y < 0, x, 0)
