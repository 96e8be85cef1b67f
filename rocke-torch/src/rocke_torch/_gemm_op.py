"""The op behind products of 16-bit matrices, with its gradients."""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_gemm
from rocke_torch._bridge import call
from rocke_torch._library import FLOATS, HALVES, define, packed

aten = torch.ops.aten


def read_spec(text: str | None) -> Any:
    """An op takes a spec as the `repr` of a dictionary of its fields."""
    try:
        return text and ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise rocke.SpecError(f"the spec is {text}; give it plain numbers and strings") from None


def columns_after(activation: str | None, columns: int) -> int:
    return columns // 2 if activation == "gated_silu" else columns


def _gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_scale: float | None = None,
    out_dtype: torch.dtype | None = None,
    emulate: str | None = None,
    arch: str | None = None,
    output_scales: Tensor | None = None,
    spec: str | None = None,
) -> Tensor:
    _check(a, b, bias, activation, residual, output_scales, out_dtype)
    result: Tensor = call(
        rocke_family_gemm.matmul, emulate, packed(a, 2), packed(b, 2), bias=bias,
        activation=activation, residual=residual, out_dtype=out_dtype, arch=arch,
        output_scale=output_scale if output_scales is None else output_scales, spec=read_spec(spec),
    )  # fmt: skip
    return result


def _fake(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_scale: float | None = None,
    out_dtype: torch.dtype | None = None,
    emulate: str | None = None,
    arch: str | None = None,
    output_scales: Tensor | None = None,
    spec: str | None = None,
) -> Tensor:
    shape = _check(a, b, bias, activation, residual, output_scales, out_dtype)
    return a.new_empty(shape, dtype=out_dtype)


def _check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    output_scales: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[int, ...]:
    """The result's shape. Broadcasting is left to `matmul`, where autograd sees it."""
    if a.dtype != b.dtype or a.dtype not in HALVES:
        raise rocke.ArgumentError(
            f"a and b are {a.dtype} and {b.dtype}; make both fp16 or both bf16, or use autocast"
        )
    if out_dtype is not None and out_dtype not in FLOATS:
        raise rocke.ArgumentError(f"out_dtype is {out_dtype}; choose from fp16, bf16 and fp32")
    left, right = tuple(a.shape), tuple(b.shape)
    if len(left) not in (2, 3) or (*left[:-2], left[-1]) != right[:-1]:
        raise rocke.ArgumentError(
            f"cannot multiply shapes {left} and {right}; pass [M, K] and [K, N], or equal batches"
        )
    shape = (*left[:-1], columns_after(activation, right[-1]))
    is_row = bias is not None and bias.dim() == 1
    for name, tensor, wanted in (
        ("bias", bias, right[-1:] if is_row else (*left[:-1], right[-1])),
        ("residual", residual, shape),
        ("output_scales", output_scales, shape),
    ):
        if tensor is not None and tensor.shape != wanted:
            raise rocke.ArgumentError(
                f"{name} has the shape {tuple(tensor.shape)}, but needs {wanted}"
            )
    return shape


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, ctx.activation, residual, ctx.scale, _, ctx.emulate, ctx.arch, scales, _ = inputs
    shows_signs = ctx.activation == "relu" and residual is ctx.scale is scales is None
    if scales is None or not scales.requires_grad:
        residual = None
    ctx.save_for_backward(a, b, bias, residual, scales, output if shows_signs else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd converts each gradient to the type of its input."""
    a, b, bias, residual, scales, sums = ctx.saved_tensors
    # The dispatcher drops trailing arguments that have their defaults.
    needs = ctx.needs_input_grad + (False,) * 8
    (needs_a, needs_b, needs_bias), needs_residual, needs_scales = needs[:3], needs[4], needs[9]

    def product(*operands: Any, **options: Any) -> Any:
        return torch.ops.rocke.gemm(*operands, **options, emulate=ctx.emulate, arch=ctx.arch)

    grad_a = grad_b = grad_bias = grad_scales = None
    if needs_scales:
        grad_scales = grad * product(a, b, bias, ctx.activation, residual, out_dtype=torch.float32)
    scale = ctx.scale if scales is None else scales
    grad = grad_residual = grad if scale is None else grad * scale
    if ctx.activation and (needs_a or needs_b or needs_bias):
        if sums is None:  # The forward kernel never stored the activation's input.
            sums = product(a, b, bias, out_dtype=grad.dtype)
        grad = _activation_backward(ctx.activation, grad, sums)
    if needs_bias:
        grad_bias = grad if bias.dim() > 1 else grad.flatten(0, -2).sum(0, dtype=torch.float32)
    grad = grad.to(a.dtype)
    if needs_a:
        grad_a = product(grad, b.mT)
    if needs_b:  # in b's own layout, so that a weight's gradient needs no copy
        grad_b = product(grad.mT, a).mT if b.stride(-2) == 1 else product(a.mT, grad)
    gradients = grad_a, grad_b, grad_bias, None, grad_residual if needs_residual else None
    return (*gradients, None, None, None, None, grad_scales, None)


def _activation_backward(activation: str, grad: Tensor, sums: Tensor) -> Any:
    if activation == "relu":
        return aten.threshold_backward(grad, sums, 0)
    if activation == "silu":
        return _silu_backward(grad, sums)
    if activation == "gated_silu":
        gate, up = sums.chunk(2, -1)
        return torch.cat([_silu_backward(grad * up, gate), grad * aten.silu(gate)], -1)
    return aten.gelu_backward(grad, sums, approximate="none" if activation == "gelu" else "tanh")


def _silu_backward(grad: Tensor, x: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)  # It has no derivative of its own.
    sigmoid = x.float().sigmoid()
    return (grad * sigmoid * (1 + x * (1 - sigmoid))).to(grad.dtype)


define("gemm", _gemm, _fake, save=_save, backward=_backward)
