"""Cross-entropy, whose gradient is a kernel too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_norm as norm
from rocke_torch._arguments import namesake
from rocke_torch._derived import op_of, with_destination
from rocke_torch._op import Gradient, Named

cross_entropy_backward = with_destination(norm.cross_entropy_backward, "out")

_TAKEN = "input target weight statistics total_weight ignore_index reduction label_smoothing"


def _save(tensors: Named, options: Named, results: tuple[Tensor, ...]) -> None:
    tensors["statistics"], tensors["total_weight"] = (each.detach() for each in results[1:])


def _backward(saved: Named, needed: set[str], grad: Tensor | None, *_: Any) -> Named:
    if "weight" in needed:
        raise rocke.UnsupportedError("cross_entropy has no gradient for weight; detach it")
    named = {name: saved.get(name) for name in (*_TAKEN.split(), "arch", "emulate")}
    return {"input": None if grad is None else cross_entropy_backward(grad, **named)}


def _with_statistics(**named: Any) -> Any:
    return norm.cross_entropy(**named, return_statistics=True)


_OP = op_of(
    norm.cross_entropy, results="(Tensor, Tensor, Tensor)", gradient=Gradient(_save, _backward),
    without=["return_statistics"], call=_with_statistics,
)  # fmt: skip


def _cross_entropy(return_statistics: bool, **named: Any) -> Any:
    """As torch's does, it gives an fp32 loss under autocast."""
    logits = named["input"]
    kind = logits.device.type if isinstance(logits, Tensor) else ""
    if named["out_dtype"] is None and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        named["out_dtype"] = torch.float32
    loss, *saved = _OP(**named)
    return (loss, *(each.detach() for each in saved)) if return_statistics else loss


cross_entropy = namesake(norm.cross_entropy, _cross_entropy)
