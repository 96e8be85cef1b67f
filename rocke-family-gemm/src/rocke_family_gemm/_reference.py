"""The result in float64, and how far a right kernel may be from it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rocke.plugin import Array, Expected
from rocke_family_gemm._formula import evaluate
from rocke_family_gemm._inputs import GATED, OF_FORMULA

_PRECISION = {"fp16": (11, -14), "bf16": (8, -126), "fp32": (24, -126)}
"""The significant bits, and the exponent of the smallest normal number."""

_ROUNDING, _APPROXIMATION, _TINY = 2.0**-24, 2.0**-21, 2.0**-126


class Bounded(NamedTuple):
    """Exact values, and how far fp32 may have strayed from them."""

    values: Array
    error: Array | float


def product(a: Array, b: Array) -> Bounded:
    """Summed in fp32, in any order.

    The rounding errors are each within 2^-24 of the sum of the terms' sizes, and add up like a
    random walk.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    return Bounded(a @ b, (4 + math.sqrt(a.shape[-1])) * 2.0**-23 * (np.abs(a) @ np.abs(b)))


def rounded(result: Bounded, dtype: str) -> Expected:
    digits, least = _PRECISION[dtype]
    exponent = np.floor(np.log2(np.abs(result.values) + result.error + 2.0**least))
    return Expected(result.values, result.error + np.exp2(exponent - digits))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def _bounded(function: Callable[..., Any], own: Callable[..., Any], *operands: Bounded) -> Bounded:
    """The operands' errors are followed to each corner, and `own` gives the operation's."""
    exact = np.asarray(function(*(x.values for x in operands)), np.float64)
    ends = (
        (x.values - x.error, x.values + x.error) if np.any(x.error) else x[:1] for x in operands
    )
    moves = (np.abs(function(*corner) - exact) for corner in itertools.product(*ends))
    return Bounded(exact, functools.reduce(np.fmax, moves) + own(exact, operands[0].values))


_CLASSES: list[tuple[Callable[..., Any], Mapping[str, Callable[..., Any]]]] = [
    (
        lambda y, x: 0,
        {
            "neg": np.negative,
            "abs": np.abs,
            "minimum": np.minimum,
            "maximum": np.maximum,
            "lt": np.less,
            "le": np.less_equal,
            "eq": np.equal,
            "ne": np.not_equal,
            "and": np.logical_and,
            "or": np.logical_or,
            "where": np.where,
            "relu": lambda x: np.maximum(x, 0),
        },
    ),
    (
        lambda y, x: _ROUNDING * np.abs(y) + _TINY,
        {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt},
    ),
    (
        lambda y, x: _APPROXIMATION * np.abs(y) * (1 + np.abs(x) / 4) + _TINY,
        {"exp": np.exp, "sigmoid": _sigmoid},
    ),
    (lambda y, x: _APPROXIMATION * (1 + np.abs(y)), {"log": np.log, "tanh": np.tanh, "erf": _erf}),
    (
        lambda y, x: _APPROXIMATION * np.abs(x) + _TINY,
        {
            "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
            "gelu_tanh": _gelu_tanh,
            "silu": lambda x: x * _sigmoid(x),
        },
    ),
]
_OPERATIONS: Mapping[str, Callable[..., Bounded]] = {
    name: functools.partial(_bounded, function, own)
    for own, functions in _CLASSES
    for name, function in functions.items()
}


def _exact(value: Any) -> Bounded:
    """A number is taken as the nearest fp32."""
    return Bounded(np.asarray(value).astype(np.float32).astype(np.float64), 0.0)


@np.errstate(all="ignore")
def finished(
    x: Bounded, inputs: Mapping[str, Any], activation: str | None, formula: str | None
) -> Bounded:
    """The epilogue, with those of its inputs that are among `inputs`."""

    def combined(x: Bounded, operation: str, name: str) -> Bounded:
        return _OPERATIONS[operation](x, _exact(inputs[name])) if name in inputs else x

    x = combined(x, "add", "bias")
    if activation == GATED:
        gate, up = map(Bounded, np.split(x.values, 2, -1), np.split(np.asarray(x.error), 2, -1))
        x = _OPERATIONS["mul"](_OPERATIONS["silu"](gate), up)
    elif activation:
        x = _OPERATIONS[activation](x)
    x = combined(combined(x, "add", "residual"), "mul", "output_scale")
    if not formula:
        return x
    arguments = {"x": x, **{name: _exact(inputs[name]) for name in OF_FORMULA if name in inputs}}
    y = evaluate(formula, arguments, _OPERATIONS, _exact)
    return Bounded(np.broadcast_to(y.values, x.values.shape), y.error)
