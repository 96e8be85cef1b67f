"""Norms and their gradients. Each works along the last axis, and computes in fp32."""

from __future__ import annotations

from typing import Any

from rocke import ArgumentError
from rocke.family import ArrayLike, DTypeLike
from rocke_family_norm._norm import norm
from rocke_family_norm._norm_backward import norm_backward


def rms_norm(
    x: ArrayLike, weight: ArrayLike | None, eps: float = 1e-6, *, arch: str | None = None
) -> ArrayLike:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, in the type of `x`."""
    return norm(x, weight, eps=eps, arch=arch)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float = 1e-5,
    *,
    arch: str | None = None,
) -> ArrayLike:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, in the type of `x`."""
    return norm(x, weight, bias, kind="layer", eps=eps, arch=arch)


def fused_add_rms_norm(
    input: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None,
    epsilon: float = 1e-6,
    *,
    add_unit_offset: bool = False,
    arch: str | None = None,
) -> None:
    """vLLM's: overwrites `residual` with `input + residual`, and `input` with that sum's RMSNorm.

    The norm is of the sum before it is rounded. `add_unit_offset` multiplies by `1 + weight`.
    """
    if residual is None:
        raise ArgumentError("residual is None; pass an array, or call rms_norm")
    norm(
        input, weight, residual=residual, out=input, residual_out=residual, eps=epsilon,
        add_unit_offset=add_unit_offset, arch=arch,
    )  # fmt: skip


def fused_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    kind: str = "rms",
    eps: float = 1e-6,
    add_unit_offset: bool = False,
    residual: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    norm_before_gate: bool = True,
    out_dtype: DTypeLike | None = None,
    group_size: int = 0,
    smooth: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    scale_ub: ArrayLike | None = None,
    use_ue8m0: bool = False,
    column_major_scales: bool = False,
    return_statistics: bool = False,
    arch: str | None = None,
) -> Any:
    """`(normalise(x + residual) * weight + bias) * silu(gate)`, quantised for an 8-bit `out_dtype`.

    `x`, `residual` and `gate` are `[..., col]`, and `weight` and `bias` are `[col]`. The weight and
    the residual may each have a type of their own. A step whose array is None is left out.

    Args:
        kind: `"rms"` or `"layer"`.
        add_unit_offset: Multiply by `1 + weight`, as Gemma and Qwen3-Next do.
        norm_before_gate: With False, `silu(gate)` multiplies the norm's input, as in Mamba 2.
        group_size: How many of a row share a scale. 0 is all of them.
        smooth: fp32 `[col]`. It multiplies the result before that is quantised.
        scale: fp32, which broadcasts to `[..., groups]`. Without it, the scales are found.
        scale_ub: One fp32 element, which caps the maximum from which a scale is found.
        use_ue8m0: Round the scales that are found up to powers of two.

    Returns:
        The result. Or a tuple, in which it is followed by any of these: the scales that were found,
        as fp32 `[..., groups]`; `x + residual`; and with `return_statistics`, a LayerNorm's `mean`
        and then `rstd = 1 / sqrt(variance + eps)`, as fp32 `[...]`.
    """
    return norm(
        x, weight, bias, kind=kind, eps=eps, add_unit_offset=add_unit_offset, residual=residual,
        gate=gate, norm_before_gate=norm_before_gate, out_dtype=out_dtype, group_size=group_size,
        smooth=smooth, scale=scale, scale_ub=scale_ub, use_ue8m0=use_ue8m0,
        column_major_scales=column_major_scales, return_statistics=return_statistics, arch=arch,
    )  # fmt: skip


def fused_norm_backward(
    grad: ArrayLike,
    x: ArrayLike,
    rstd: ArrayLike,
    mean: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    add_unit_offset: bool = False,
    gate: ArrayLike | None = None,
    norm_before_gate: bool = True,
    grad_residual: ArrayLike | None = None,
    arch: str | None = None,
) -> Any:
    """The gradients of `fused_norm`, from that of its result. Every run gives the same bits.

    With a `mean` it is a LayerNorm's. After a residual, pass the sum as `x`, and any gradient of
    that sum as `grad_residual`.

    Returns:
        The gradient of `x`, which is also the residual's. Or a tuple, in which it is followed by
        those of whichever of `weight`, `bias` and `gate` are given.
    """
    return norm_backward(
        grad, x, rstd, mean, weight, bias, add_unit_offset=add_unit_offset, gate=gate,
        norm_before_gate=norm_before_gate, grad_residual=grad_residual, arch=arch,
    )  # fmt: skip
