"""The operators round attention: rotary embedding, the write to a paged cache, merging states."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

import rocke_family_elementwise as family
from rocke_torch._arguments import namesake, require_tensors
from rocke_torch._derived import derived, op_of
from rocke_torch._op import Gradient, Named, Op

_CACHES = ("key_cache", "value_cache")

rotary_embedding = derived(family.rotary_embedding, writes=("query", "key"))
reshape_and_cache_flash = derived(family.reshape_and_cache_flash, writes=_CACHES)
fused_qk_norm_rope = derived(family.fused_qk_norm_rope, writes=("qkv", *_CACHES))
merge_attn_states = derived(family.merge_attn_states, writes=("output", "output_lse"))


def _save(tensors: Named, options: Named, result: Any) -> None:
    """Only the gradients of `cos` and `sin` need the inputs."""
    if not (tensors["cos"].requires_grad or tensors["sin"].requires_grad):
        del tensors["q"], tensors["k"]
    options["forms"] = [(x.shape, x.dtype) for x in result]


def _backward(saved: Named, needed: Collection[str], *given: Tensor | None) -> Named:
    options = {x: saved[x] for x in ("cos", "sin", "unsqueeze_dim", "is_neox", "arch", "emulate")}
    grads = [
        saved["cos"].new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(given, saved["forms"], strict=True)
    ]
    found = dict(zip("qk", _BACKWARD(grad_q=grads[0], grad_k=grads[1], **options), strict=True))
    for name in (name for name in ("cos", "sin") if name in needed):
        table, axis, parts = saved[name], saved["unsqueeze_dim"], []
        axis = axis % (table.dim() + 1) - (table.dim() + 1)
        for x, grad in zip((saved["q"], saved["k"]), grads, strict=True):
            own = x[..., : table.shape[-1]].float()
            own = own if name == "cos" else _rotate_half(own, saved["is_neox"])
            parts.append((own * grad[..., : table.shape[-1]]).sum(axis))
        found[name] = (parts[0] + parts[1]).sum_to_size(table.shape).to(table.dtype)
    return found


def _rotate_half(x: Tensor, is_neox: bool) -> Tensor:
    first, second = x.chunk(2, -1) if is_neox else (x[..., ::2], x[..., 1::2])
    return torch.stack([-second, first], -2 if is_neox else -1).flatten(-2)


_FORWARD: Op = op_of(family.apply_rotary_pos_emb, gradient=Gradient(_save, _backward))
_BACKWARD: Op = op_of(family.apply_rotary_pos_emb_backward)


def _in_layout_of_q(q: Tensor, k: Tensor, cos: Tensor, unsqueeze_dim: int, **others: Any) -> Any:
    """Heads that lie within tokens stay so, and attention's result then needs no copy after it."""
    require_tensors(q=q, k=k, cos=cos)
    is_usual = (q.dim(), k.dim(), cos.dim(), unsqueeze_dim) == (4, 4, 3, 1)
    if not (is_usual and q.stride(1) < q.stride(2)):
        return _FORWARD(q=q, k=k, cos=cos, unsqueeze_dim=unsqueeze_dim, **others)
    q, k = _FORWARD(q=q.transpose(1, 2), k=k.transpose(1, 2), cos=cos, unsqueeze_dim=2, **others)
    return q.transpose(1, 2), k.transpose(1, 2)


apply_rotary_pos_emb = namesake(family.apply_rotary_pos_emb, _in_layout_of_q)
apply_rotary_pos_emb_backward = namesake(family.apply_rotary_pos_emb_backward, _BACKWARD)
