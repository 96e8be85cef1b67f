"""The epilogue's operations on vectors of fp32.

A tile's worth runs between two products, so the activations take one exponential each, and neither
a branch nor a division. NaN and the infinities come out as they do from torch's formulas.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from rocke.ir import f32
from rocke.lang import Value, exp2, fma, log2, sqrt, where

_LOG2_E = math.log2(math.e)

_LOG2_TAIL = (
    -1.0, -1.1511084, -0.45917094, -0.052635748, 0.007298682, -0.00033871958, -9.554564e-05,
    1.925634e-05, -1.1096151e-06,
)  # fmt: skip
"""A minimax fit to log2 of the normal distribution's tail, which it gives to within 4e-8."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant is the first coefficient."""
    *lower, second, highest = coefficients
    return functools.reduce(lambda y, c: fma(y, x, c), lower[::-1], fma(x, highest, second))


def _tail(x: Value) -> Value:
    """The chance that a normal variable exceeds |x|. The fit falls for ever, so this reaches 0."""
    return exp2(_polynomial(abs(x), _LOG2_TAIL))


def _logistic(x: Value) -> Value:
    """1 / (1 + 2**-x). The divisor lies in (1, 2], where two of Newton's steps mend a parabola."""
    small = exp2(-abs(x))
    divisor, inverse = 1 + small, _polynomial(small, (98 / 99, -80 / 99, 32 / 99))
    for _ in range(2):
        inverse = fma(fma(-divisor, inverse, 1), inverse, inverse)
    return where(x < 0, small * inverse, inverse)


def _odd(x: Value, series: Sequence[float], far: Value) -> Value:
    """An odd function: its series near 0, where `far` has lost its digits, and else ±`far`."""
    return where(abs(x) < 0.25, x * _polynomial(x * x, series), where(x < 0, -far, far))


def _tanh(x: Value) -> Value:
    far = fma(_logistic(abs(x) * (2 * _LOG2_E)), 2, -1)
    return _odd(x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835), far)


def _erf(x: Value) -> Value:
    series = [2 / math.sqrt(math.pi) / divisor for divisor in (1, -3, 10, -42, 216)]
    return _odd(x, series, fma(_tail(x * math.sqrt(2)), -2, 1))


def _gelu(x: Value) -> Value:
    tail = _tail(x)
    return x * where(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi) * _LOG2_E
    return x * _logistic(x * fma(x * x, slope * 0.044715, slope))


def _silu(x: Value) -> Value:
    return x * _logistic(x * _LOG2_E)


def _truth(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*operands).to(f32)


OPERATIONS: Mapping[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: _truth(getattr(operator, name)) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": _truth(lambda a, b: (a != 0) & (b != 0)),
    "or": _truth(lambda a, b: (a != 0) | (b != 0)),
    "where": lambda condition, a, b: where(condition != 0, a, b),
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),
    "sqrt": lambda x: sqrt(x, precise=True),
    "log": lambda x: log2(x, precise=True) * math.log(2),
    "exp": lambda x: exp2(x * _LOG2_E),
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: _logistic(x * _LOG2_E),
    "relu": lambda x: where(x < 0, 0, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "gated_silu": lambda gate, up: _silu(gate) * up,
}
