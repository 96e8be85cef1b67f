"""Matrix products with their epilogues. Each call is given to the op that can serve it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_gemm as family
from rocke_torch import _gemm_ops as ops
from rocke_torch._arguments import (
    FLOATS,
    HALVES,
    autocast,
    broadcast_shapes,
    broadcast_to,
    namesake,
    read_argument,
    require_tensors,
    torch_dtype,
)
from rocke_torch._bridge import in_forward_mode
from rocke_torch._op import Named, is_plain, is_unwatched

_NOT_DIFFERENTIABLE = ("out", "workspace", "scale_a", "scale_b", "scale_b_blocks", "epilogue", "y0")


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | float | None = None, **options: Any
) -> Any:
    """`torch.nn.functional.linear`, with the options of `matmul`."""
    if not options and _is_plain_layer(input, weight, bias):
        is_learning = torch.is_grad_enabled() and torch._C._any_requires_grad(input, weight, bias)
        if not is_learning and math.prod(input.shape[:-2]) == 1:
            return _infer(input, weight.mT, bias)
        *lead, depth = input.shape  # One tall product is faster than a batch.
        a, b = input.reshape(math.prod(lead), depth), weight.mT
        rows = ops.GEMM(a=a, b=b, bias=bias) if is_learning else _infer(a, b, bias)
        return rows.view(*lead, weight.shape[0])
    require_tensors(input=input, weight=weight)
    if weight.dim() > 2:
        raise rocke.ArgumentError(f"weight has {weight.dim()} axes; pass [outputs, inputs]")
    return matmul(input, weight.t(), bias=bias, **options)


def _infer(a: Tensor, b: Tensor, bias: Any) -> Any:
    """`matmul` with none of its other options, each of which costs the host some time."""
    return rocke.run("gemm", a, b) if bias is None else rocke.run("gemm", a, b, bias=bias)


def _is_plain_layer(input: Tensor, weight: Tensor, bias: Any) -> bool:
    """Whether it is the usual call, which needs no cast, copy or broadcast, and has no watcher."""
    return bool(
        is_unwatched()
        and is_plain(input)
        and is_plain(weight)
        and (bias is None or (is_plain(bias) and bias.shape == weight.shape[:1]))
        and input.is_cuda
        and input.stride()[-1:] == weight.stride()[1:] == (1,)
        and input.dtype in HALVES
        and not (torch._C._is_any_autocast_enabled() or in_forward_mode())
    )


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Any = None, scale_b: Any = None, **options: Any
) -> Any:
    """`matmul` of fp8, int8 or packed fp4, with their scales. By default it gives bf16."""
    if options.get("out") is None and options.get("out_dtype") is None:
        options["out_dtype"] = torch.bfloat16
    return matmul(a, b, scale_a=scale_a, scale_b=scale_b, **options)


def _multiply(a: Tensor, b: Tensor, stream: object, **given: Any) -> Any:
    """`matmul` or `grouped_matmul`, by the op that can serve the call."""
    require_tensors(a=a, b=b)
    if stream is not None and a.is_cuda:  # The emulator is done when its call returns.
        with torch.cuda.stream(_torch_stream(stream, a.device)):
            return _multiply(a, b, None, **given)
    a, b, named = autocast(a), autocast(b), _for_ops(**given)
    if "group_sizes" in given:
        op, named["group_sizes"] = ops.GROUPED_GEMM, given["group_sizes"]
        if "out" in named:
            op = ops.GROUPED_GEMM_OUT
        elif a.dtype == torch.int8 and "out_dtype" not in named:
            named["out_dtype"] = torch.bfloat16
    elif "out" in named or "workspace" in named:
        op = ops.GEMM_OUT if "out" in named else ops.GEMM_WORKSPACE
    elif a.itemsize > 1 and named.get("out_dtype", a.dtype) in FLOATS and _is_differentiable(named):
        return _as_matrices(a, b, named)
    else:
        op = ops.SCALED_GEMM
    result = op(a=a, b=b, **named, fast_accum=bool(given["fast_accum"]))
    return named.get("out", result)


matmul = namesake(family.matmul, _multiply)
grouped_matmul = namesake(family.grouped_matmul, _multiply)


def _for_ops(epilogue_inputs: Any, fast_accum: Any, **given: Any) -> Named:
    """The options that are not None, each as the one type that its op's schema allows."""
    named = {name: value for name, value in given.items() if value is not None}
    if isinstance(named.get("output_scale"), Tensor):
        named["output_scales"] = named.pop("output_scale")
    if isinstance(named.get("activation"), str):  # Its gradient follows its name, in any spelling.
        named["activation"] = named["activation"].strip().lower() or None
    if "out_dtype" in named:
        named["out_dtype"] = torch_dtype(named["out_dtype"])
    if (spec := given["spec"]) is not None:
        if not isinstance(spec, Mapping | family.UniversalGemmSpec):
            raise rocke.SpecError(f"a spec is a mapping of its fields, not {spec!r:.60}")
        named["spec"] = repr(dict(spec) if isinstance(spec, Mapping) else spec.to_dict())
    most = len(ops.EPILOGUE_INPUTS)
    if not isinstance(epilogue_inputs, (tuple, list)) or len(epilogue_inputs) > most:
        raise rocke.ArgumentError(
            f"epilogue_inputs must be a tuple of up to {most} tensors or numbers"
        )
    inputs = dict(zip(ops.EPILOGUE_INPUTS, epilogue_inputs, strict=False))
    if not isinstance(named.get("epilogue", ""), str):
        # At every call, outside any graph: what the function closes over may have changed.
        named["epilogue"] = torch.compiler.disable(_formula)(named["epilogue"], ",".join(inputs))
    return {**named, **inputs}


def _formula(function: Any, inputs: str) -> Any:
    return family.GemmRequest(1, 1, 1, inputs=inputs, epilogue=function).epilogue


def _is_differentiable(named: Named) -> bool:
    return not any(name in named for name in _NOT_DIFFERENTIABLE)


def _as_matrices(a: Tensor, b: Tensor, named: Named) -> Any:
    """Gives the op plain matrices or equal stacks, so that autograd sees all the broadcasting."""
    if not (a.dim() and b.dim()):
        raise rocke.ArgumentError("a or b has no axis; each needs at least one")
    right = b if b.dim() > 1 else b[:, None]
    if right.dim() == 2:  # one tall product, and not a batch of them
        lead = tuple(a.shape[:-1])
        left = a if a.dim() == 2 else a.reshape(math.prod(lead), a.shape[-1])
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        lead = (*batch, *a.shape[-2:-1])
        left, right = _stack("a", torch.atleast_2d(a), batch), _stack("b", right, batch)

    def shape(columns: int) -> tuple[int, ...]:
        return (*lead, columns) if b.dim() > 1 else lead

    columns = right.shape[-1] // (2 if named.get("activation") == "gated_silu" else 1)
    for name, width in ("bias", right.shape[-1]), ("residual", columns), ("output_scales", columns):
        if name in named:
            tensor = read_argument(name, named[name], "Tensor", a, True)
            if name != "bias" or tensor.shape != (width,):
                whole = broadcast_to(name.replace("scales", "scale"), tensor, shape(width))
                named[name] = whole.reshape(*left.shape[:-1], width)
    result = ops.GEMM(a=left, b=right, **named)
    return result if a.dim() == b.dim() == 2 else result.view(shape(columns))


def _stack(name: str, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    matrix = tensor.shape[-2:]
    return broadcast_to(name, tensor, (*batch, *matrix)).reshape(math.prod(batch), *matrix)


def _torch_stream(stream: Any, device: torch.device) -> Any:
    """It is made the current one, so that casts and allocations are ordered on it as well."""
    if isinstance(stream, torch.Stream):
        return stream
    handle = getattr(stream, "ptr", stream)  # CuPy's, or the driver's own
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )
