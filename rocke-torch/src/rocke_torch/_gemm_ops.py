"""The ops behind the matrix products, and the gradients of the one for 16-bit matrices."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rocke
from rocke_family_gemm import grouped_matmul, matmul
from rocke_torch._arguments import with_unit_stride
from rocke_torch._op import Gradient, Named, Op

aten = torch.ops.aten

EPILOGUE_INPUTS = ("y0", "y1", "y2", "y3")


def _joining(function: Callable[..., Any]) -> Callable[..., Any]:
    """A schema has no unions or mappings, so an op gives some of the arguments in parts."""

    def multiply(*, output_scales: Any = None, spec: str | None = None, **named: Any) -> Any:
        if output_scales is not None:
            named["output_scale"] = output_scales
        if "y0" in named:
            inputs = [named.pop(name, None) for name in EPILOGUE_INPUTS]
            named["epilogue_inputs"] = [each for each in inputs if each is not None]
        try:
            fields = spec and ast.literal_eval(spec)
        except (SyntaxError, ValueError):
            raise rocke.SpecError(
                f"the spec is {spec}; give it plain numbers and strings"
            ) from None
        return function(**named, spec=fields)

    return multiply


def _prepare(named: Named) -> None:
    named["a"], named["b"] = with_unit_stride(named["a"], 2), with_unit_stride(named["b"], 2)


def _save(tensors: Named, options: Named, result: Tensor) -> None:
    if tensors["a"].itemsize == 1:
        raise rocke.UnsupportedError("a product of 8-bit operands has no gradient; detach them")
    scales, residual = tensors["output_scales"], tensors["residual"]
    if (
        options.get("activation") == "relu"
        and residual is options.get("output_scale") is scales is None
    ):
        tensors["preactivation"] = result  # It has the same signs.
    if scales is None or not scales.requires_grad:
        tensors["residual"] = None


def _backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    """Autograd converts each gradient to the type of its input."""
    a, b, bias, activation = saved["a"], saved["b"], saved["bias"], saved.get("activation")

    def product(a: Tensor, b: Tensor, **named: Any) -> Any:
        return GEMM(a=a, b=b, **named, emulate=saved.get("emulate"), arch=saved.get("arch"))

    grads = {}
    if "output_scales" in needed:
        epilogue = {name: saved.get(name) for name in ("bias", "activation", "residual")}
        grads["output_scales"] = grad * product(a, b, **epilogue, out_dtype=torch.float32)
    scale = saved.get("output_scale" if saved["output_scales"] is None else "output_scales")
    grad = grads["residual"] = grad if scale is None else grad * scale
    if activation and needed & {"a", "b", "bias"}:
        if (preactivation := saved.get("preactivation")) is None:  # The kernel never stored it.
            preactivation = product(a, b, bias=bias, out_dtype=grad.dtype)
        grad = _activation_backward(activation, grad, preactivation)
    if "bias" in needed:
        grads["bias"] = grad if bias.dim() > 1 else grad.flatten(0, -2).sum(0, dtype=torch.float32)
    grad = grad.to(a.dtype)
    if "a" in needed:
        grads["a"] = product(grad, b.mT)
    if "b" in needed:  # in b's own layout, so that a weight's gradient needs no copy
        grads["b"] = product(grad.mT, a).mT if b.stride(-2) == 1 else product(a.mT, grad)
    return grads


def _activation_backward(activation: str, grad: Tensor, x: Tensor) -> Any:
    if activation == "relu":
        return aten.threshold_backward(grad, x, 0)
    if activation == "silu":
        return _silu_backward(grad, x)
    if activation == "gated_silu":
        gate, up = x.chunk(2, -1)
        return torch.cat([_silu_backward(grad * up, gate), grad * aten.silu(gate)], -1)
    return aten.gelu_backward(grad, x, approximate="none" if activation == "gelu" else "tanh")


def _silu_backward(grad: Tensor, x: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)  # It has no derivative of its own.
    sigmoid = x.float().sigmoid()
    return (grad * sigmoid * (1 + x * (1 - sigmoid))).to(grad.dtype)


_EPILOGUE = (
    "Tensor? bias, str? activation, Tensor? residual, float? output_scale, ScalarType? out_dtype"
)
_SCALED = f"Tensor? scale_a, Tensor? scale_b, {_EPILOGUE}, bool fast_accum"
_DENSE, _GROUPED = (
    f"Tensor a, Tensor b, {_SCALED}",
    f"Tensor a, Tensor b, Tensor group_sizes, {_SCALED}",
)
_LAST = "str? emulate, str? arch, Tensor? output_scales, str? spec"
_MORE = (
    f"{_LAST}, str? scale_b_blocks, str? epilogue, Tensor? y0, Tensor? y1, Tensor? y2, Tensor? y3"
)
_OUT, _WORKSPACE = "Tensor(a!) out", "Tensor(b!)? workspace"
_matmul, _grouped = _joining(matmul), _joining(grouped_matmul)

_PLAIN, _GRADIENT = f"Tensor a, Tensor b, {_EPILOGUE}, {_LAST}", Gradient(_save, _backward)
GEMM = Op("gemm", _matmul, _PLAIN, prepare=_prepare, gradient=_GRADIENT)
SCALED_GEMM = Op("scaled_gemm", _matmul, f"{_DENSE}, {_MORE}")
GEMM_WORKSPACE = Op("gemm_workspace", _matmul, f"{_DENSE}, {_WORKSPACE}, {_MORE}")
GEMM_OUT = Op("gemm_out", _matmul, f"{_DENSE}, {_OUT}, {_WORKSPACE}, {_MORE}", "()")
GROUPED_GEMM = Op("grouped_gemm", _grouped, f"{_GROUPED}, {_MORE}")
GROUPED_GEMM_OUT = Op("grouped_gemm_out", _grouped, f"{_GROUPED}, {_OUT}, {_MORE}", "()")
