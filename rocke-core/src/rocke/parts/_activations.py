"""Activations, computed in fp32 and rounded back to the operand's type.

A tile's worth runs between two products, so each takes one exponential, and neither a branch nor a
division. NaN and the infinities come out as they do from torch's formulas.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from rocke.lang import Value, clamp, exp, exp2, fma, log1p, maximum, reciprocal, sigmoid, where
from rocke.lang._lifting import Elementwise, of_one_type
from rocke.lang._math import LOG2_E, in_f32, normal_tail, widened
from rocke.lang._value import unify


@in_f32
def relu(x: Value) -> Value:
    """`max(x, 0)`. A NaN stays one."""
    return where(x < 0, 0, x)


@in_f32
def gelu(x: Value) -> Value:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    tail = normal_tail(x)
    return x * where(x < 0, tail, 1 - tail)


@in_f32
def gelu_tanh(x: Value) -> Value:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x * reciprocal(1 + exp2(x * fma(x * x, slope * 0.044715, slope)))


@in_f32
def silu(x: Value) -> Value:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


@in_f32
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _gated(function: Callable[..., Value]) -> Elementwise:
    """As `in_f32`, for a function of a gate and an up projection of one type."""

    @functools.wraps(function)
    def rounded_once(gate: Value, up: Value, **options: Any) -> Value:
        halves = unify(gate, up)
        wide = (widened(half, function.__name__) for half in halves)
        return function(*wide, **options).to(halves[0].dtype)

    return of_one_type(rounded_once)


@_gated
def gated_silu(gate: Value, up: Value) -> Value:
    """SwiGLU: `silu(gate) * up`."""
    return silu(gate) * up


@_gated
def gated_gelu(gate: Value, up: Value) -> Value:
    """GeGLU: `gelu(gate) * up`."""
    return gelu(gate) * up


@_gated
def gated_gelu_tanh(gate: Value, up: Value) -> Value:
    """`gelu_tanh(gate) * up`."""
    return gelu_tanh(gate) * up


@_gated
def clamped_gated_silu(gate: Value, up: Value, *, alpha: float = 1.702, limit: float = 7) -> Value:
    """gpt-oss's: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`.

    `g` is `min(gate, limit)`.
    """
    gate = where(gate > limit, limit, gate)
    return gate * reciprocal(1 + exp2(gate * (alpha * -LOG2_E))) * (clamp(up, -limit, limit) + 1)


ACTIVATIONS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        "relu": relu,
        "gelu": gelu,
        "gelu_tanh": gelu_tanh,
        "silu": silu,
        "softplus": softplus,
        "gated_silu": gated_silu,
        "gated_gelu": gated_gelu,
        "gated_gelu_tanh": gated_gelu_tanh,
        "clamped_gated_silu": clamped_gated_silu,
    }
)
"""The activations by name. Those with `gated` in theirs take a gate and an up projection."""
