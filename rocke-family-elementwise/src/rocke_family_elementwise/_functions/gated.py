"""Gated activations: one general function, its gradient, and vLLM's functions.

The operands are fp16, bf16 or fp32, and are computed in fp32. Where the result has their type, the
activation is rounded to it before it is multiplied, as in vLLM and transformers.
"""

from __future__ import annotations

import math
import re
from typing import Any

import rocke
from rocke import ArgumentError
from rocke.family import ArrayLike, DTypeLike


def _limit(limit: float | None) -> float:
    """As the families have it, with 0 for none."""
    if limit == 0:
        raise ArgumentError("limit is 0; pass a positive number, or None for no limit")
    return 0.0 if limit is None or limit == math.inf else limit


def gated_activation(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    activation: str = "silu",
    order: str = "gate_up",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    threshold: float = 0.0,
    out_dtype: DTypeLike | None = None,
    scale: ArrayLike | None = None,
    group_size: int = 0,
    scale_ub: ArrayLike | None = None,
    smooth: ArrayLike | None = None,
    use_ue8m0: bool = False,
    column_major_scales: bool = False,
    arch: str | None = None,
) -> ArrayLike | tuple[ArrayLike, ArrayLike]:
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + beta)`, of the shape [..., d].

    Args:
        x: The gate, [..., d], if `up` is given. Otherwise it is [..., 2d], and has both.
        activation: `silu`, which is `gate * sigmoid(alpha * gate)`; `gelu`; `gelu_tanh`; or `relu`,
            which is 0 up to `threshold`.
        order: Where a row of `x` has them: in halves, as `gate_up` or `up_gate`; or `interleaved`,
            with the gate first in each pair.
        out_dtype: By default that of `x`. With an 8-bit float or int8, the result is quantised, so
            that `result * smooth` is about `out * scale`.
        scale: In fp32, broadcast to [..., groups]. Without it the scales are found, and the call
            returns `(out, scales)`.
        group_size: The columns that share a scale, a power of two from 16 to 256; or 0 for a row.
        scale_ub: One fp32, which bounds the largest size that a scale is found from.
        smooth: [d], in fp32.
        use_ue8m0: Round each scale that is found up to a power of two.
        column_major_scales: Lay `scales` out with its last two axes swapped.
    """
    return rocke.run(
        "gated_activation", x, up, activation=activation, order=order, alpha=alpha, beta=beta,
        limit=_limit(limit), threshold=threshold, out_dtype=out_dtype, scale=scale,
        group_size=group_size, scale_ub=scale_ub, smooth=smooth, use_ue8m0=use_ue8m0,
        column_major_scales=column_major_scales, arch=arch,
    )  # fmt: skip


def gated_activation_backward(
    grad: ArrayLike,
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    activation: str = "silu",
    order: str = "gate_up",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    threshold: float = 0.0,
    arch: str | None = None,
) -> ArrayLike | tuple[ArrayLike, ArrayLike]:
    """The gradient of `gated_activation`'s `x`, from that of its result, which has the same type.

    With `up` it gives both gradients. As in torch, an operand at the limit still has a gradient.
    """
    return rocke.run(
        "gated_activation_backward", grad, x, up, activation=activation, order=order, alpha=alpha,
        beta=beta, limit=_limit(limit), threshold=threshold, arch=arch,
    )  # fmt: skip


def _into(out: ArrayLike, input: ArrayLike, **options: Any) -> None:
    """Runs the family, whose `x` vLLM's functions call `input`."""
    if out is None:
        raise ArgumentError("out is None; pass an array, or call gated_activation to allocate one")
    try:
        rocke.run("gated_activation", input, out=out, drops_scales=True, **options)
    except ArgumentError as error:
        error.args = (re.sub(r"\bx\b", "input", str(error)),)
        raise


def silu_and_mul(out: ArrayLike, input: ArrayLike, *, arch: str | None = None) -> None:
    """Writes `silu(input[..., :d]) * input[..., d:]` to `out`, [..., d]."""
    _into(out, input, arch=arch)


def mul_and_silu(out: ArrayLike, input: ArrayLike, *, arch: str | None = None) -> None:
    """Writes `input[..., :d] * silu(input[..., d:])` to `out`, [..., d]."""
    _into(out, input, order="up_gate", arch=arch)


def gelu_and_mul(out: ArrayLike, input: ArrayLike, *, arch: str | None = None) -> None:
    """Writes `gelu(input[..., :d]) * input[..., d:]` to `out`, [..., d]."""
    _into(out, input, activation="gelu", arch=arch)


def gelu_tanh_and_mul(out: ArrayLike, input: ArrayLike, *, arch: str | None = None) -> None:
    """As `gelu_and_mul`, with GELU's approximation by tanh."""
    _into(out, input, activation="gelu_tanh", arch=arch)


def fatrelu_and_mul(
    out: ArrayLike, input: ArrayLike, threshold: float, *, arch: str | None = None
) -> None:
    """As `silu_and_mul`, with a ReLU that is 0 up to the threshold."""
    _into(out, input, activation="relu", threshold=threshold, arch=arch)


def silu_and_mul_with_clamp(
    out: ArrayLike, input: ArrayLike, limit: float, alpha: float = 1.0, beta: float = 0.0, *,
    arch: str | None = None,
) -> None:  # fmt: skip
    """Writes `g * sigmoid(alpha * g) * (clamp(input[..., d:], -limit, limit) + beta)` to `out`.

    `g` is `min(input[..., :d], limit)`.
    """
    _into(out, input, limit=_limit(limit), alpha=alpha, beta=beta, arch=arch)


def swigluoai_and_mul(
    out: ArrayLike, input: ArrayLike, alpha: float = 1.702, limit: float = 7.0, *,
    arch: str | None = None,
) -> None:  # fmt: skip
    """gpt-oss's: `g * sigmoid(alpha * g) * (clamp(input[..., 1::2], -limit, limit) + 1)`.

    `g` is `min(input[..., ::2], limit)`.
    """
    _into(out, input, order="interleaved", limit=_limit(limit), alpha=alpha, beta=1.0, arch=arch)


def silu_and_mul_quant(
    out: ArrayLike, input: ArrayLike, scale: ArrayLike, *, arch: str | None = None
) -> None:
    """Writes `silu_and_mul`'s result over an fp32 scale, clamped, to `out` of fp8 or int8."""
    _into(out, input, scale=scale, arch=arch)
