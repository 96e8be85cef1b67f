"""Gated activations, whose gradients are one kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import rocke_family_elementwise as family
from rocke_torch._arguments import namesake, torch_dtype
from rocke_torch._derived import derived, op_of
from rocke_torch._op import Gradient, Named

_OPTIONS = ("activation", "order", "alpha", "beta", "limit", "threshold", "arch", "emulate")


def _backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    x, options = saved["x"], {name: saved.get(name) for name in _OPTIONS}
    grads = _BACKWARD(grad=grad.to(x.dtype), x=x, up=saved["up"], **options)
    return dict(zip(("x", "up"), grads, strict=False))


_BACKWARD = op_of(family.gated_activation_backward, results="Tensor[]")
_PLAIN = op_of(
    family.gated_activation, results="Tensor", gradient=Gradient(lambda *_: None, _backward)
)
_QUANTISED = op_of(family.gated_activation, suffix="_quant", results="Tensor[]")


def _one_or_all(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _forward(**named: Any) -> Any:
    if named["out_dtype"] is None or torch_dtype(named["out_dtype"]).itemsize > 1:
        return _PLAIN(**named)
    return _one_or_all(_QUANTISED(**named))


gated_activation = namesake(family.gated_activation, _forward)
gated_activation_backward = namesake(
    family.gated_activation_backward, lambda **named: _one_or_all(_BACKWARD(**named))
)
fatrelu_and_mul = derived(family.fatrelu_and_mul, writes=["out"])
gelu_and_mul = derived(family.gelu_and_mul, writes=["out"])
gelu_tanh_and_mul = derived(family.gelu_tanh_and_mul, writes=["out"])
mul_and_silu = derived(family.mul_and_silu, writes=["out"])
silu_and_mul = derived(family.silu_and_mul, writes=["out"])
silu_and_mul_quant = derived(family.silu_and_mul_quant, writes=["out"])
silu_and_mul_with_clamp = derived(family.silu_and_mul_with_clamp, writes=["out"])
swigluoai_and_mul = derived(family.swigluoai_and_mul, writes=["out"])
