"""Attention with gradients, in PyTorch's convention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_torch._attention_ops  # noqa: F401
from rocke_family_attention.conventions import flag, scalar
from rocke_torch._library import autocast, common_shape, require_tensors, spread
from rocke_torch._seed import seed_for


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Tensor | int | None = None,
    return_lse: bool = False,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """Shapes are `[..., heads, positions, features]`, and causal is top-left.

    The mask broadcasts, and gets no gradient. True means attend, and a float is added to the score.
    `return_lse` gives `(out, lse)`, and gradients flow through both.
    """
    require_tensors(query=query, key=key, value=value)
    q, k, v, mask, lead = with_four_axes(query, key, value, attn_mask, enable_gqa)
    dropout_p = scalar("dropout_p", dropout_p)
    out, lse = torch.ops.rocke.sdpa(
        q, k, v, mask, seed_for(dropout_p, seed, q), dropout_p, flag("is_causal", is_causal),
        scalar("scale", scale), emulate, arch,
    )  # fmt: skip
    if len(lead) != 2:
        out, lse = out.reshape(*lead, *out.shape[2:]), lse.reshape(*lead, lse.shape[2])
    return (out, lse) if return_lse else out


def with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Cast, and broadcast to one batch axis. Last comes the result's shape before its positions."""
    if min(q.dim(), k.dim(), v.dim()) < (own := 3 if enable_gqa else 2):
        raise rocke.ArgumentError(f"query, key and value need at least {own} axes each")
    common = common_shape(q.shape[:-own], k.shape[:-own], v.shape[:-own])
    lead = (*common, *q.shape[-own:-2])

    def fold(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = autocast(tensor)
        if tensor.dim() == len(shape) == 4 and tensor.shape == shape:
            return tensor
        heads = shape[-3] if len(shape) > 2 else 1
        return spread(name, tensor, shape).reshape(math.prod(shape[:-3]), heads, *shape[-2:])

    if mask is not None:
        require_tensors(attn_mask=mask)
        mask = fold("attn_mask", mask, (*lead, q.shape[-2], k.shape[-2]))
    q = fold("query", q, (*common, *q.shape[-own:]))
    k = fold("key", k, (*common, *k.shape[-own:]))
    v = fold("value", v, (*common, *v.shape[-own:]))
    return q, k, v, mask, lead
