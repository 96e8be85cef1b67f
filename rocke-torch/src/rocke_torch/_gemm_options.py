"""From the options of the products to the arguments of their ops, each of which has one type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import rocke
from rocke.plugin import numpy_dtype
from rocke_family_gemm import GemmRequest, UniversalGemmSpec
from rocke_torch._inference_ops import EPILOGUE_INPUTS
from rocke_torch._library import require_tensors, tensor_of


def fused_options(
    a: Tensor, bias: Any, activation: str | None, residual: Any, output_scale: Any, spec: Any
) -> dict[str, Any]:
    """Those that every op takes."""
    if isinstance(spec, UniversalGemmSpec):
        spec = spec.to_dict()
    if not (spec is None or isinstance(spec, Mapping)):
        raise rocke.SpecError(f"a spec is a mapping of its fields, not {spec!r:.60}")
    if isinstance(activation, str):  # Shapes and gradients follow its name, in any spelling.
        activation = activation.strip().lower() or None
    is_tensor = isinstance(output_scale, Tensor)
    return {
        "bias": tensor_of("bias", bias, a),
        "activation": activation,
        "residual": tensor_of("residual", residual, a),
        "output_scale": None if is_tensor else output_scale,
        "output_scales": output_scale if is_tensor else None,
        "spec": None if spec is None else repr(dict(spec)),
    }


def further_options(
    a: Tensor, scale_a: Any, scale_b: Any, scale_b_blocks: str | None, epilogue: Any, inputs: Any
) -> dict[str, Any]:
    """Those that only the ops with no gradient take."""
    if not isinstance(inputs, tuple | list) or len(inputs) > len(EPILOGUE_INPUTS):
        raise rocke.ArgumentError(
            f"epilogue_inputs must be a tuple of up to {len(EPILOGUE_INPUTS)} tensors or numbers"
        )
    named = {x: tensor_of(x, y, a) for x, y in zip(EPILOGUE_INPUTS, inputs, strict=False)}
    if not (epilogue is None or isinstance(epilogue, str)):
        # At every call, outside any graph: what the function closes over may have changed.
        epilogue = torch.compiler.disable(_formula)(epilogue, ",".join(named))
    return {
        "scale_a": tensor_of("scale_a", scale_a, a),
        "scale_b": tensor_of("scale_b", scale_b, a),
        "scale_b_blocks": scale_b_blocks,
        "epilogue": epilogue,
        **named,
    }


def _formula(function: Any, inputs: str) -> Any:
    return GemmRequest(1, 1, 1, inputs=inputs, epilogue=function).epilogue


def result_dtype(a: Tensor, out: Tensor | None, out_dtype: Any, *, is_plain: bool) -> torch.dtype:
    """As the family would choose it: a graph needs it before the kernel runs."""
    if out is not None:
        require_tensors(out=out)
    if out_dtype is not None:
        is_torchs = isinstance(out_dtype, torch.dtype)
        return out_dtype if is_torchs else getattr(torch, numpy_dtype(out_dtype).name)
    if out is not None:
        return out.dtype
    if a.dtype == torch.int8 and is_plain:
        return torch.int32
    return torch.bfloat16 if a.itemsize == 1 else a.dtype
