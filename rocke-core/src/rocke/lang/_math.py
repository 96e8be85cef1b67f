"""The elementary functions, in the short forms that the hardware's approximations allow.

Each takes a scalar, a vector or a tile. f16 and bf16 are computed in fp32, and rounded back. The
stated errors are for fp32, and relative unless they say otherwise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocke.ir import Vector, f32, f64
from rocke.lang._functions import fma, maximum, minimum, vector, where
from rocke.lang._lifting import Elementwise, elementwise, of_one_type
from rocke.lang._tracer import fail
from rocke.lang._value import Value, compute, traced, unify

LOG2_E = math.log2(math.e)

_LOG2_TAIL = (
    -1.0, -1.1511084, -0.45917094, -0.052635748, 0.007298682, -0.00033871958, -9.554564e-05,
    1.925634e-05, -1.1096151e-06,
)  # fmt: skip
"""A minimax fit to log2 of the normal distribution's tail, which it gives to within 4e-8."""

_TANH = (1.0, -0.33332947, 0.13320725, -0.05267176, 0.016437478)
"""A fit to tanh(x) / x in x², for x up to 0.55."""

_TURNS = float(np.float32(1 / math.tau))
"""The turns in a radian, as far as one fp32 holds them."""


def widened(a: Value, function: str, *, takes_f64: bool = False) -> Value:
    """An operand of `function`, in the type that it is computed in."""
    dtype = traced(a, f"the operand of {function}").dtype
    if dtype.kind != "float":
        fail(f"{function} takes floats, not {dtype}; convert it with .to(f32)")
    if dtype == f64 and not takes_f64:
        fail(f"a GPU has no {function} for f64; convert it with .to(f32), and the result back")
    return a if dtype == f64 else a.to(f32)


def in_f32(function: Callable[..., Value], *, takes_f64: bool = False) -> Elementwise:
    """`elementwise`, for a function of one fp32, which then takes the 16-bit floats too."""

    @functools.wraps(function)
    def rounded_back(a: Value, **options: Any) -> Value:
        result = function(widened(a, function.__name__, takes_f64=takes_f64), **options)
        return result.to(a.dtype) if result.dtype.kind == "float" else result

    return elementwise(rounded_back)


def _in_f32_or_f64(function: Callable[..., Value]) -> Elementwise:
    return in_f32(function, takes_f64=True)


def by_element(op: str, a: Value) -> Value:
    """Applies an op that targets have only for scalars."""
    if isinstance(a.type, Vector):
        return vector([compute(op, item) for item in a])
    return compute(op, a)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant is the first coefficient."""
    *lower, second, highest = coefficients
    return functools.reduce(lambda y, c: fma(y, x, c), lower[::-1], fma(x, highest, second))


@in_f32
def exp2(a: Value) -> Value:
    """2**a, within 2**-22, in one instruction. A subnormal result becomes 0."""
    return by_element("exp2", a)


@in_f32
def exp(a: Value) -> Value:
    """e**a, within (2 + |a|) * 2**-23, in two instructions. A subnormal result becomes 0."""
    return exp2(a * LOG2_E)


@in_f32
def expm1(a: Value) -> Value:
    """e**a - 1, within (8 + |a|) * 2**-23, even near 0."""
    series = [1 / math.factorial(n) for n in range(1, 9)]
    return where(abs(a) < 0.5, a * _polynomial(a, series), exp(a) - 1)


@in_f32
def log2(a: Value, *, precise: bool = True) -> Value:
    """The binary logarithm, within 2**-22, which is an absolute error for `a` between 1/2 and 2.

    With `precise=False` it is one instruction, and a subnormal number counts as 0.
    """
    return by_element("log2" if precise else "approx_log2", a)


@in_f32
def log(a: Value, *, precise: bool = True) -> Value:
    """The natural logarithm: `log2`, times a constant. It is within 2**-21, in the same sense."""
    return log2(a, precise=precise) * math.log(2)


@in_f32
def log1p(a: Value) -> Value:
    """log(1 + a), within 2**-20, even near 0. There it is 2 atanh(a / (2 + a))."""
    inverse = reciprocal(2 + a)
    ratio = a * inverse
    series = inverse * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return where(abs(a) < 0.375, a * series, log(1 + a, precise=False))


@_in_f32_or_f64
def sqrt(a: Value, *, precise: bool = True) -> Value:
    """The square root, correctly rounded.

    With `precise=False`, that of an fp32 is one instruction, within 2**-22, and a subnormal number
    counts as 0.
    """
    return by_element("sqrt" if precise or a.dtype == f64 else "approx_sqrt", a)


@_in_f32_or_f64
def rsqrt(a: Value) -> Value:
    """1 / sqrt(a), within 2**-22, in one instruction. A subnormal fp32 counts as 0."""
    return 1 / sqrt(a) if a.dtype == f64 else by_element("approx_rsqrt", a)


@_in_f32_or_f64
def reciprocal(a: Value) -> Value:
    """1 / a, within 2**-22, in one instruction. A subnormal fp32 counts as 0, or becomes 0."""
    return 1 / a if a.dtype == f64 else by_element("approx_reciprocal", a)


@in_f32
def sigmoid(a: Value) -> Value:
    """1 / (1 + e**-a), within (4 + |a|) * 2**-23, in four instructions."""
    return reciprocal(1 + exp2(a * -LOG2_E))


@in_f32
def tanh(a: Value) -> Value:
    """The hyperbolic tangent, within 2**-21."""
    far = fma(reciprocal(1 + exp2(abs(a) * (2 * LOG2_E))), -2, 1)
    return where(abs(a) < 0.55, a * _polynomial(a * a, _TANH), copysign(far, a))


def normal_tail(x: Value) -> Value:
    """The chance that a normal variable exceeds |x|. The fit falls for ever, so this reaches 0."""
    return exp2(_polynomial(abs(x), _LOG2_TAIL))


@in_f32
def erf(a: Value) -> Value:
    """The error function, within 2**-19."""
    series = [2 / math.sqrt(math.pi) / divisor for divisor in (1, -3, 10, -42, 216)]
    far = fma(normal_tail(a * math.sqrt(2)), -2, 1)
    return where(abs(a) < 0.25, a * _polynomial(a * a, series), copysign(far, a))


def _in_turns(radians: Value) -> Value:
    """The angle less its whole turns. They are taken from the exact product, to lose no digit."""
    whole = rint(fma(radians, _TURNS, 0))  # Adding 0 keeps the sign of an angle of 0, below.
    return fma(radians, 1 / math.tau - _TURNS, fma(radians, _TURNS, -whole))


@in_f32
def sin(a: Value) -> Value:
    """The sine, with an absolute error below 2**-19 for up to 2**24 radians.

    Beyond that the error grows in proportion to the angle. The result stays between -1 and 1.
    """
    return by_element("approx_sin", _in_turns(a))


@in_f32
def cos(a: Value) -> Value:
    """The cosine, with the error and the range of `sin`."""
    return by_element("approx_cos", _in_turns(a))


@_in_f32_or_f64
def floor(a: Value) -> Value:
    """The nearest whole float that is not above it."""
    return compute("floor", a)


@_in_f32_or_f64
def ceil(a: Value) -> Value:
    """The nearest whole float that is not below it."""
    return compute("ceil", a)


@_in_f32_or_f64
def rint(a: Value) -> Value:
    """The nearest whole float, or the even one of two."""
    return compute("rint", a)


@_in_f32_or_f64
def trunc(a: Value) -> Value:
    """The float without its fraction."""
    return compute("ftrunc", a)


@_in_f32_or_f64
def isnan(a: Value) -> Value:
    """Whether it is a NaN."""
    return a != a


@_in_f32_or_f64
def isinf(a: Value) -> Value:
    """Whether it is either infinity."""
    return abs(a) == math.inf


@_in_f32_or_f64
def isfinite(a: Value) -> Value:
    """Whether it is neither an infinity nor a NaN."""
    return abs(a) < math.inf


@of_one_type
def copysign(a: Value | float, b: Value | float) -> Value:
    """The size of `a` with the sign of `b`."""
    operands = unify(a, b)
    wide = (widened(x, "copysign", takes_f64=True) for x in operands)
    return compute("copysign", *wide).to(operands[0].dtype)


@of_one_type
def clamp(a: Value | float, low: Value | float, high: Value | float) -> Value:
    """The nearest integer or float between the bounds. A NaN stays one."""
    x, low, high = unify(a, low, high)
    if x.dtype.kind == "int":
        return minimum(maximum(x, low), high)
    x = where(x < low, low, x)
    return where(x > high, high, x)
