"""The matrix product with its epilogue."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_gemm
from rocke_torch._bridge import call
from rocke_torch._library import (
    FLOATS,
    HALVES,
    autocast,
    common_shape,
    define,
    packed,
    require_numbers,
    require_tensors,
    spread,
)

aten = torch.ops.aten


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_scale: float | None = None,
    out_dtype: torch.dtype | None = None,
    emulate: str | None = None,
) -> Tensor:
    """`(activation(a @ b + bias) + residual) * output_scale`, in fp32 and rounded once.

    Args:
        bias: One value for each column of `b`.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "gated_silu".
        residual: It broadcasts to the result.
        out_dtype: By default that of the operands, which are fp16 or bf16.
        emulate: The arch on whose emulator CPU tensors run.
    """
    require_tensors(a=a, b=b)
    require_numbers(output_scale=output_scale)
    if not (a.dim() and b.dim()):
        raise rocke.ArgumentError("a or b has no axis; each needs at least one")
    left, right = autocast(a), autocast(b if b.dim() > 1 else b[:, None])
    columns = columns_after(activation, right.shape[-1])
    if right.dim() == 2:  # one tall product, and not a batch of them
        lead = tuple(a.shape[:-1])
        left = left.reshape(math.prod(lead), a.shape[-1])
    else:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        lead = (*batch, *a.shape[-2:-1])
        left, right = _stack("a", torch.atleast_2d(left), batch), _stack("b", right, batch)
    shape = (*lead, columns) if b.dim() > 1 else lead
    if residual is not None:
        residual = spread("residual", residual, shape).reshape(*left.shape[:-1], columns)
    result: Tensor = torch.ops.rocke.gemm(
        left, right, bias, activation, residual, output_scale, out_dtype, emulate
    )
    return result.view(shape)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`, with the options of `matmul`."""
    require_tensors(input=input, weight=weight)
    if weight.dim() > 2:
        raise rocke.ArgumentError(f"weight has {weight.dim()} axes; pass [outputs, inputs]")
    return matmul(input, weight.t(), bias=bias, **options)


def _stack(name: str, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    matrix = tensor.shape[-2:]
    return spread(name, tensor, (*batch, *matrix)).reshape(math.prod(batch), *matrix)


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
) -> Tensor:
    _check(a, b, bias, activation, residual, out_dtype)
    result: Tensor = call(
        rocke_family_gemm.matmul, emulate, packed(a, 2), packed(b, 2), bias=bias,
        activation=activation, residual=residual, output_scale=output_scale, out_dtype=out_dtype,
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
) -> Tensor:
    return a.new_empty(_check(a, b, bias, activation, residual, out_dtype), dtype=out_dtype)


def _check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[int, ...]:
    """The result's shape. Broadcasting is left to `matmul`, where autograd sees it."""
    if a.dtype != b.dtype or a.dtype not in HALVES:
        raise rocke.ArgumentError(
            f"a and b are {a.dtype} and {b.dtype}; make both fp16 or both bf16, or use autocast, "
            "or scaled_matmul for narrower types"
        )
    if out_dtype is not None and out_dtype not in FLOATS:
        raise rocke.ArgumentError(f"out_dtype is {out_dtype}; choose from fp16, bf16 and fp32")
    left, right = tuple(a.shape), tuple(b.shape)
    if len(left) not in (2, 3) or (*left[:-2], left[-1]) != right[:-1]:
        raise rocke.ArgumentError(
            f"cannot multiply shapes {left} and {right}; pass [M, K] and [K, N], or equal batches"
        )
    shape = (*left[:-1], columns_after(activation, right[-1]))
    for name, tensor, wanted in ("bias", bias, right[-1:]), ("residual", residual, shape):
        if tensor is not None and tensor.shape != wanted:
            raise rocke.ArgumentError(
                f"{name} has the shape {tuple(tensor.shape)}, but needs {wanted}"
            )
    return shape


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, ctx.activation, residual, ctx.scale, _, ctx.emulate = inputs
    shows_signs = ctx.activation == "relu" and residual is None and ctx.scale is None
    ctx.save_for_backward(a, b, bias, output if shows_signs else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd converts each gradient to the type of its input."""
    a, b, bias, sums = ctx.saved_tensors
    # The dispatcher drops trailing arguments that have their defaults.
    needs_a, needs_b, needs_bias, _, needs_residual, *_ = ctx.needs_input_grad + (False,) * 3

    def product(*operands: Tensor, **options: Any) -> Any:
        return torch.ops.rocke.gemm(*operands, **options, emulate=ctx.emulate)

    grad = grad_residual = grad if ctx.scale is None else grad * ctx.scale
    grad_a = grad_b = grad_bias = None
    if ctx.activation and (needs_a or needs_b or needs_bias):
        if sums is None:  # The forward kernel never stored the activation's input.
            sums = product(a, b, bias, out_dtype=grad.dtype)
        grad = _activation_backward(ctx.activation, grad, sums)
    if needs_bias:
        grad_bias = grad.flatten(0, -2).sum(0, dtype=torch.float32)
    grad = grad.to(a.dtype)
    if needs_a:
        grad_a = product(grad, b.mT)
    if needs_b:  # in b's own layout, so that a weight's gradient needs no copy
        grad_b = product(grad.mT, a).mT if b.stride(-2) == 1 else product(a.mT, grad)
    gradients = grad_a, grad_b, grad_bias, None, grad_residual if needs_residual else None
    return (*gradients, None, None, None)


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
