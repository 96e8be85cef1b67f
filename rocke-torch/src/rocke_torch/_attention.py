"""Attention with gradients, in the conventions of PyTorch and of FlashAttention 2."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_torch._attention_ops  # noqa: F401
from rocke_torch._library import autocast, common_shape, require_numbers, require_tensors, spread
from rocke_torch._seed import seed_for

_Window = tuple[int, int]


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
    emulate: str | None = None,
) -> Tensor:
    """Shapes are `[..., heads, positions, features]`, and causal is top-left.

    The mask broadcasts, and gets no gradient. True means attend, and a float is added to the score.
    """
    require_tensors(query=query, key=key, value=value)
    require_numbers(dropout_p=dropout_p, scale=scale)
    q, k, v, mask, lead = with_four_axes(query, key, value, attn_mask, enable_gqa)
    seed = seed_for(dropout_p, None, q)
    out: Tensor = torch.ops.rocke.sdpa(q, k, v, mask, seed, dropout_p, is_causal, scale, emulate)[0]
    return out if len(lead) == 2 else out.reshape(*lead, *out.shape[2:])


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


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    emulate: str | None = None,
) -> Any:
    """Shapes are `[batch, positions, heads, features]`, and causal is bottom-right.

    `return_attn_probs` gives `(out, lse, None)`, and gradients flow through both.
    """
    return _flash(
        q, k, v, None, None, 0, 0, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, emulate,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: `[total, heads, features]`."""
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _flash(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs, emulate,
    )  # fmt: skip


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: _Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    returns_lse: bool,
    emulate: str | None,
) -> Any:
    require_tensors(q=q, k=k, v=v)
    require_numbers(dropout_p=dropout_p, softmax_scale=scale, softcap=softcap)
    out, lse = torch.ops.rocke.flash_attn(
        autocast(q), autocast(k), autocast(v), cu_seqlens_q, cu_seqlens_k, alibi_slopes,
        seed_for(dropout_p, None, q), max_seqlen_q, max_seqlen_k, dropout_p, scale, causal,
        window_size, softcap, deterministic, emulate,
    )  # fmt: skip
    return (out, lse, None) if returns_lse else out
