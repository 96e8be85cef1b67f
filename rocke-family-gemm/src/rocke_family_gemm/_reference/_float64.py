"""The result in float64, and how far a right kernel may be from it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from rocke.plugin import Array, Expected, dtype_name, numpy_dtype
from rocke_family_gemm._formats import FLOAT4, FLOAT8
from rocke_family_gemm._formula import evaluate
from rocke_family_gemm._inputs import FORMULA_INPUTS, GATED, Kind

_ROUNDING, _APPROXIMATION, _TINY = 2.0**-24, 2.0**-21, 2.0**-126


class Bounded(NamedTuple):
    """Exact values, and how far fp32 may have strayed from them."""

    values: Array
    error: Array | float


def real(operand: Array, scale: Any, kind: Kind | None, *, is_b: bool) -> Array:
    """The numbers that A or B stands for, in float64."""

    def turn(array: Array) -> Array:
        return array.swapaxes(-1, -2) if is_b else array

    rows = turn(operand)
    if dtype_name(rows.dtype) == FLOAT4:
        pairs = np.stack([(codes := rows[FLOAT4]) & 15, codes >> 4], -1)
        rows = pairs.reshape(*rows.shape[:-1], 2 * rows.shape[-1]).view(ml_dtypes.float4_e2m1fn)
    rows = rows.astype(np.float64)
    if kind:
        factors = turn(np.atleast_2d(_exact(scale).values))
        for axis, size in zip((-2, -1), kind.block, strict=False):
            parts = np.split(factors, 2, axis) if kind.by_halves and axis == -2 else [factors]
            blocks = np.arange(rows.shape[axis] // len(parts)) // size
            factors = np.concatenate([part.take(blocks, axis) for part in parts], axis)
        rows = rows * factors
    return turn(rows)


def product(a: Array, b: Array, lost: float = 0) -> Bounded:
    """The product, and the error that accumulating it in fp32 may give, in any order.

    The rounding errors are each within 2^-24 of the sum of the terms' sizes, and add up like a
    random walk. A matrix unit with a less exact accumulator has `lost` that share of it too.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    share = (4 + math.sqrt(a.shape[-1])) * 2.0**-23 + lost
    return Bounded(a @ b, share * (np.abs(a) @ np.abs(b)))


def rounded(result: Bounded, dtype: str) -> Expected:
    if dtype == "int32":
        return Expected((result.values + 2**31) % 2**32 - 2**31, 0)
    limits = ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]
    digits, least = limits.nmant + 1, limits.minexp
    if dtype in FLOAT8:
        result = Bounded(result.values.clip(-float(limits.max), float(limits.max)), result.error)
    exponent = np.floor(np.log2(np.abs(result.values) + result.error + 2.0**least))
    return Expected(result.values, result.error + np.exp2(exponent - digits))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def _bounded(function: Callable[..., Any], own: Callable[..., Any], *operands: Bounded) -> Bounded:
    """Applies a function, and follows the operands' errors to each corner. `own` adds its own."""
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
    """An input, which has no error. A number is taken as the nearest fp32."""
    return Bounded(np.asarray(value).astype(np.float32).astype(np.float64), 0.0)


@np.errstate(all="ignore")
def finished(
    x: Bounded, inputs: Mapping[str, Any], activation: str | None, formula: str | None
) -> Bounded:
    """Applies the epilogue, with those of its inputs that are among `inputs`."""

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
    arguments = {
        "x": x,
        **{name: _exact(inputs[name]) for name in FORMULA_INPUTS if name in inputs},
    }
    y = evaluate(formula, arguments, _OPERATIONS, _exact)
    return Bounded(np.broadcast_to(y.values, x.values.shape), y.error)
