"""Norms and softmax, with their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_norm as family
from rocke_torch._arguments import namesake, with_unit_stride
from rocke_torch._derived import derived, op_of
from rocke_torch._op import Gradient, Named

_DIFFERENTIABLE = ("x", "weight", "bias", "residual", "gate")
_BACKWARD = op_of(family.fused_norm_backward, results="Tensor[]")


def _save_norm(tensors: Named, options: Named, results: list[Tensor]) -> None:
    if results[0].itemsize == 1:
        raise rocke.UnsupportedError("a quantised result has no gradient; detach its inputs")
    if not options["return_statistics"]:
        raise rocke.UnsupportedError("the op fused_norm needs return_statistics for its gradient")
    options["has_residual"] = tensors.pop("residual") is not None
    tensors["x"] = results[1] if options["has_residual"] else tensors["x"]
    tensors["mean"] = results[-2] if len(results) - options["has_residual"] == 3 else None
    tensors["rstd"] = results[-1]


def _norm_backward(saved: Named, needed: set[str], grad: Any, *others: Any) -> Named:
    x, grad_residual = saved["x"], others[0] if saved["has_residual"] else None
    names = [
        "x",
        "rstd",
        "mean",
        "weight",
        "bias",
        "gate",
        "add_unit_offset",
        "norm_before_gate",
        "arch",
        "emulate",
    ]
    found = _BACKWARD(
        grad=torch.zeros_like(x) if grad is None else with_unit_stride(grad),
        grad_residual=None if grad_residual is None else with_unit_stride(grad_residual),
        **{name: saved[name] for name in names},
    )
    given = [name for name in ("x", "weight", "bias", "gate") if saved[name] is not None]
    return dict(zip(given, found, strict=True), residual=found[0])


_NORM = op_of(family.fused_norm, results="Tensor[]", gradient=Gradient(_save_norm, _norm_backward))
_RMS_NORM, _LAYER_NORM = op_of(family.rms_norm), op_of(family.layer_norm)


def _is_learning(named: Named) -> bool:
    given = (named.get(name) for name in _DIFFERENTIABLE)
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in given)


def _fused_norm(*, return_statistics: bool, **named: Any) -> Any:
    results = _NORM(**named, return_statistics=return_statistics or _is_learning(named))
    count = len(results)
    if return_statistics or _is_learning(named):
        count -= 1 + (named["kind"].strip().lower() == "layer")
    statistics = [each.detach() for each in results[count:]] if return_statistics else []
    return (*results[:count], *statistics) if count + len(statistics) > 1 else results[0]


fused_norm = namesake(family.fused_norm, _fused_norm)


def _rms_norm(**named: Any) -> Any:
    return fused_norm(**named) if _is_learning(named) else _RMS_NORM(**named)


def _layer_norm(**named: Any) -> Any:
    return fused_norm(**named, kind="layer") if _is_learning(named) else _LAYER_NORM(**named)


def _fused_norm_backward(**named: Any) -> Any:
    found = _BACKWARD(**named)
    return tuple(found) if len(found) > 1 else found[0]


rms_norm = namesake(family.rms_norm, _rms_norm)
layer_norm = namesake(family.layer_norm, _layer_norm)
fused_norm_backward = namesake(family.fused_norm_backward, _fused_norm_backward)
fused_add_rms_norm = derived(family.fused_add_rms_norm, writes=("input", "residual"))
softmax_backward = derived(family.softmax_backward)


def _softmax_gradient(*, logarithm: bool) -> Gradient:
    def save(tensors: Named, options: Named, result: Tensor) -> None:
        tensors["x"] = result

    def backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
        where = {name: saved[name] for name in ("arch", "emulate")}
        own = grad.contiguous(), saved["x"], saved["dim"]
        return {"x": softmax_backward(*own, logarithm=logarithm, **where)}

    return Gradient(save, backward)


softmax = derived(family.softmax, gradient=_softmax_gradient(logarithm=False))
log_softmax = derived(family.log_softmax, gradient=_softmax_gradient(logarithm=True))
