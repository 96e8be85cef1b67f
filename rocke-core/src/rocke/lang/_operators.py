"""The operators that take several ops to mean what Python's do: shifts, `//`, `%` and `**`."""

from __future__ import annotations

import math

from rocke.lang._functions import fma, where
from rocke.lang._lifting import of_one_type, with_several_results
from rocke.lang._math import copysign, exp2, floor, log2, rsqrt, sqrt, widened
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import Value, arithmetic, compute, const, traced, unify


def shift_left(a: Value | float, count: Value | float) -> Value:
    return _shift("shl", a, count)


def shift_right(a: Value | float, count: Value | float) -> Value:
    return _shift("ashr", a, count)


def _shift(name: str, a: Value | float, count: Value | float) -> Value:
    """A negative or large count shifts out every bit, as in NumPy. LLVM would give poison."""
    a, count = unify(a, count)
    most = a.dtype.bits - 1
    if a.dtype.kind == "float" or 0 <= tracer().constants.get(count.ssa, -1) <= most:
        return arithmetic(name, None, a, count)
    near = arithmetic(name, None, a, count & most)
    far = _shift(name, _shift(name, a, most), 1)
    return compute("select", count & most == count, near, far)


def floor_divide(a: Value | float, divisor: Value | float) -> Value:
    a = a if isinstance(a, Value) else unify(a, divisor)[0]
    return (_float_divmod if a.dtype.kind == "float" else _quotient)(a, divisor)[0]


def modulo(a: Value | float, divisor: Value | float) -> Value:
    a = a if isinstance(a, Value) else unify(a, divisor)[0]
    if a.dtype.kind == "float":
        return _float_divmod(a, divisor)[1]
    quotient, divisor = _quotient(a, divisor)
    return a - quotient * divisor


@of_one_type
def ceil_div(a: Value, b: Value | int) -> Value:
    """`a / b` rounded up, for integers of which `b` is positive."""
    return _floor_quotient(a + (b - 1), b)


@with_several_results
def divmod_unsigned(a: Value, b: Value | int) -> tuple[Value, Value]:
    """`divmod` for an `a` that is not negative and a positive `b`, which is cheaper."""
    quotient = arithmetic("udiv", None, a, b)
    return quotient, a - quotient * b


def _floor_quotient(a: Value, divisor: Value | float) -> Value:
    """Rounds down. It is undefined for a divisor of 0, and for the least integer over -1."""
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1
    quotient = arithmetic("truncdiv", None, a, divisor)
    if a.dtype.is_unsigned:
        return quotient
    remainder = a - quotient * divisor
    return quotient - ((remainder != 0) & ((remainder ^ divisor) < 0)).to(a.dtype)


def _quotient(a: Value, divisor: Value | float) -> tuple[Value, Value | float]:
    """Gives the divisor too, in which 0 counts as 1. Or a compiler could drop a later check."""
    known = tracer().constants.get(divisor.ssa) if isinstance(divisor, Value) else divisor
    if not isinstance(divisor, Value) and divisor == 0:
        fail("division by zero")
    if known not in (None, 0, -1):
        return _floor_quotient(a, divisor), divisor
    a, divisor = unify(a, divisor)
    divisor += (divisor == 0).to(a.dtype)
    if a.dtype.is_unsigned:
        return _floor_quotient(a, divisor), divisor
    negates = divisor == -1
    quotient = _floor_quotient(a, compute("select", negates, const(1, a.type), divisor))
    return compute("select", negates, -quotient, quotient), divisor


def _float_divmod(a: Value, b: Value | float) -> tuple[Value, Value]:
    """Python's `//` and `%`. They are exact while the quotient is below 2**24, or 2**53 in f64."""
    x, y = (widened(each, "//", takes_f64=True) for each in unify(a, b))
    quotient = floor(x / y)
    rest = where(quotient == 0, x, fma(-quotient, y, x))
    is_over = (rest < 0) & (y > 0) | (rest > 0) & (y < 0)  # The division rounded up to an integer.
    quotient, rest = where(is_over, quotient - 1, quotient), where(is_over, rest + y, rest)
    return quotient.to(a.dtype), copysign(rest, y).to(a.dtype)


def power(base: Value | float, exponent: Value | float) -> Value:
    """Python's `**`: by multiplying for a whole constant exponent, and else by exp2 and log2."""
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if float(exponent).is_integer():
            return _whole_power(base, int(exponent))
        if abs(exponent) == 0.5:
            return sqrt(base, precise=False) if exponent > 0 else rsqrt(base)
    like = base if isinstance(base, Value) else traced(exponent, "an exponent")
    if like.dtype.kind == "int":
        fail("an integer's exponent must be a whole constant; use 1 << n, or convert with .to(f32)")
    if isinstance(base, Value) and isinstance(exponent, Value):
        base, exponent = unify(base, exponent)
    x, y = (
        widened(each, "**") if isinstance(each, Value) else float(each) for each in (base, exponent)
    )
    if not isinstance(x, Value) and 0 < x < math.inf and x != 1:
        return exp2(y * math.log2(x)).to(like.dtype)
    if not isinstance(y, Value) and math.isfinite(y):
        return exp2(log2(x, precise=False) * y).to(like.dtype)
    x, y = unify(x, y)
    size = where((y == 0) | (abs(x) == 1), 1, exp2(log2(abs(x), precise=False) * y))
    is_whole = floor(y) == y
    signed = where(is_whole & (floor(y * 0.5) != y * 0.5), copysign(size, x), size)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed).to(like.dtype)


def _whole_power(base: Value, exponent: int) -> Value:
    is_float = base.dtype.kind == "float"
    if exponent < 0 and not is_float:
        fail(f"an integer has no power {exponent}; convert it with .to(f32)")
    result = x = widened(base, "**", takes_f64=True) if is_float else base
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    if exponent == 0:
        return const(1, base.type)
    return (result if exponent > 0 else 1 / result).to(base.dtype)
