"""Matrix products with their epilogues. Each call is given to the op that can serve it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import rocke
import rocke_family_gemm as gemm
from rocke_torch._gemm_op import columns_after
from rocke_torch._gemm_options import further_options, fused_options, result_dtype
from rocke_torch._inference_ops import empty_product
from rocke_torch._library import (
    FLOATS,
    autocast,
    common_shape,
    refuse_gradients,
    require_tensors,
    spread,
)

_Factor: TypeAlias = Tensor | float | None
_ops = torch.ops.rocke


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    scale_a: _Factor = None,
    scale_b: _Factor = None,
    scale_b_blocks: str | None = None,
    bias: _Factor = None,
    activation: str | None = None,
    residual: _Factor = None,
    output_scale: _Factor = None,
    epilogue: Callable[..., Any] | str | None = None,
    epilogue_inputs: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: object = None,
    fast_accum: bool = False,
    arch: str | None = None,
    spec: gemm.UniversalGemmSpec | Mapping[str, object] | None = None,
    stream: object = None,
    workspace: Tensor | None = None,
    emulate: str | None = None,
) -> Tensor:
    """`(activation(a @ b + bias) + residual) * output_scale`, in fp32 and rounded once.

    The options are those of `rocke_family_gemm.matmul`. `emulate` names the arch on whose emulator
    CPU tensors run. The five tensors above get gradients, unless the call has narrower types than
    16 bits, `scale_a`, `scale_b`, `epilogue`, `out` or `workspace`.
    """
    require_tensors(a=a, b=b)
    if not (a.dim() and b.dim()):
        raise rocke.ArgumentError("a or b has no axis; each needs at least one")
    with _queued_on(stream, a):
        a, b = autocast(a), autocast(b)
        fused = fused_options(a, bias, activation, residual, output_scale, spec)
        fused |= {"emulate": emulate, "arch": arch}
        further = further_options(a, scale_a, scale_b, scale_b_blocks, epilogue, epilogue_inputs)
        has_further = any(value is not None for value in further.values())
        is_plain = bias is activation is residual is output_scale is None and not has_further
        dtype = fused["out_dtype"] = result_dtype(a, out, out_dtype, is_plain=is_plain)
        options = {**fused, **further, "fast_accum": bool(fast_accum)}
        if out is None and workspace is None:
            if a.itemsize > 1 and dtype in FLOATS and not has_further:
                return _differentiable(a, b, **fused)
            result: Tensor = _ops.scaled_gemm(a, b, **options)
            return result
        out = empty_product(a, b, **options) if out is None else out
        refuse_gradients("a product with out or workspace", a, b, out, *options.values())
        _ops.gemm_out(a, b, out=out, workspace=workspace, **options)
        return out


def linear(input: Tensor, weight: Tensor, bias: _Factor = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`, with the options of `matmul`."""
    require_tensors(input=input, weight=weight)
    if weight.dim() > 2:
        raise rocke.ArgumentError(f"weight has {weight.dim()} axes; pass [outputs, inputs]")
    return matmul(input, weight.t(), bias=bias, **options)


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: _Factor = None, scale_b: _Factor = None, **options: Any
) -> Tensor:
    """`matmul` of fp8, int8 or packed fp4, with their scales. By default it gives bf16."""
    if options.get("out") is None and options.get("out_dtype") is None:
        options["out_dtype"] = torch.bfloat16
    return matmul(a, b, scale_a=scale_a, scale_b=scale_b, **options)


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    *,
    scale_a: _Factor = None,
    scale_b: _Factor = None,
    scale_b_blocks: str | None = None,
    bias: _Factor = None,
    activation: str | None = None,
    residual: _Factor = None,
    output_scale: _Factor = None,
    epilogue: Callable[..., Any] | str | None = None,
    epilogue_inputs: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: object = None,
    fast_accum: bool = False,
    arch: str | None = None,
    spec: gemm.UniversalGemmSpec | Mapping[str, object] | None = None,
    stream: object = None,
    emulate: str | None = None,
) -> Tensor:
    """The first `group_sizes[0]` rows of `a` times `b[0]`, the next ones times `b[1]`, and so on.

    The options are those of `rocke_family_gemm.grouped_matmul`, but for 8-bit operands the result
    is by default bf16. Rows that are in no group are 0, or in `out` are left as they are.
    """
    require_tensors(a=a, b=b, group_sizes=group_sizes)
    with _queued_on(stream, a):
        a, b = autocast(a), autocast(b)
        options = {
            **fused_options(a, bias, activation, residual, output_scale, spec),
            **further_options(a, scale_a, scale_b, scale_b_blocks, epilogue, epilogue_inputs),
            "out_dtype": result_dtype(a, out, out_dtype, is_plain=False),
            "fast_accum": bool(fast_accum),
            "emulate": emulate,
            "arch": arch,
        }
        if out is None:
            result: Tensor = _ops.grouped_gemm(a, b, group_sizes, **options)
            return result
        refuse_gradients("grouped_matmul", a, b, out, *options.values())
        _ops.grouped_gemm_out(a, b, group_sizes, out=out, **options)
        return out


def _differentiable(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """The op takes plain matrices, so that autograd sees all the broadcasting."""
    right = b if b.dim() > 1 else b[:, None]
    if right.dim() == 2:  # one tall product, and not a batch of them
        lead = tuple(a.shape[:-1])
        left = a.reshape(math.prod(lead), a.shape[-1])
    else:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        lead = (*batch, *a.shape[-2:-1])
        left, right = _stack("a", torch.atleast_2d(a), batch), _stack("b", right, batch)

    def shape(columns: int) -> tuple[int, ...]:
        return (*lead, columns) if b.dim() > 1 else lead

    def whole(name: str, tensor: Tensor, columns: int) -> Tensor:
        return spread(name, tensor, shape(columns)).reshape(*left.shape[:-1], columns)

    columns = columns_after(options["activation"], right.shape[-1])
    if options["bias"] is not None and options["bias"].shape != right.shape[-1:]:
        options["bias"] = whole("bias", options["bias"], right.shape[-1])
    for name, option in ("residual", "residual"), ("output_scale", "output_scales"):
        if options[option] is not None:
            options[option] = whole(name, options[option], columns)
    result: Tensor = _ops.gemm(left, right, **options)
    return result.view(shape(columns))


def _stack(name: str, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    matrix = tensor.shape[-2:]
    return spread(name, tensor, (*batch, *matrix)).reshape(math.prod(batch), *matrix)


def _queued_on(stream: Any, like: Tensor) -> Any:
    """As torch's current stream, so that casts and allocations are ordered on it as well."""
    if stream is None or not like.is_cuda:  # The emulator is done when its call returns.
        return contextlib.nullcontext()
    if not isinstance(stream, torch.Stream):
        handle = getattr(stream, "ptr", stream)  # CuPy's, or the driver's own
        default = torch.cuda.default_stream(like.device)
        stream = torch.cuda.ExternalStream(handle, like.device) if handle else default
    return torch.cuda.stream(stream)
