"""What a user's function can do to its traced values, beside Python's operators.

A NaN among the operands gives NaN, as in torch.
"""

from __future__ import annotations

from rocke.formula import _traced
from rocke.formula._traced import Traced, apply

_Operand = Traced | float


def exp(x: Traced) -> Traced:
    """`e ** x`. A subnormal result becomes 0."""
    return apply("exp", x)


def log(x: Traced) -> Traced:
    return apply("log", x)


def sqrt(x: Traced) -> Traced:
    return apply("sqrt", x)


def tanh(x: Traced) -> Traced:
    return apply("tanh", x)


def erf(x: Traced) -> Traced:
    return apply("erf", x)


def sigmoid(x: Traced) -> Traced:
    return apply("sigmoid", x)


def relu(x: Traced) -> Traced:
    return apply("relu", x)


def gelu(x: Traced) -> Traced:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    return apply("gelu", x)


def gelu_tanh(x: Traced) -> Traced:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    return apply("gelu_tanh", x)


def silu(x: Traced) -> Traced:
    """`x * sigmoid(x)`."""
    return apply("silu", x)


def minimum(a: _Operand, b: _Operand) -> Traced:
    return apply("minimum", a, b)


def maximum(a: _Operand, b: _Operand) -> Traced:
    return apply("maximum", a, b)


def clamp(x: Traced, low: _Operand | None = None, high: _Operand | None = None) -> Traced:
    """`minimum(maximum(x, low), high)`."""
    return _traced.clamp(x, low, high)


def where(condition: Traced, a: _Operand, b: _Operand) -> Traced:
    """`a` where the condition is not 0, and else `b`. A NaN in the other one does no harm."""
    return apply("where", condition, a, b)
