"""Attention with gradients, in FlashAttention 2's conventions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rocke_torch._attention_ops
import rocke_torch._inference_ops  # noqa: F401
from rocke_family_attention.conventions import flash_settings, integer, require_packed, scalar
from rocke_torch._library import autocast, require_tensors
from rocke_torch._seed import seed_for


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """Shapes are `[batch, positions, heads, features]`, and causal is bottom-right.

    `return_attn_probs` gives `(out, lse, None)`, and gradients flow through both.
    """
    require_tensors(q=q, k=k, v=v)
    dropout_p = scalar("dropout_p", dropout_p)
    out, lse = torch.ops.rocke.flash_attn(
        *map(autocast, (q, k, v)), None, None, alibi_slopes, seed_for(dropout_p, seed, q), 0, 0,
        dropout_p, *flash_settings(softmax_scale, causal, window_size, softcap),
        bool(deterministic), emulate, arch,
    )  # fmt: skip
    return (out, lse, None) if return_attn_probs else out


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
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: `[total, heads, features]`.

    With a `block_table`, k and v are paged, and there is no gradient.
    """
    require_tensors(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    starts, dropout_p = (cu_seqlens_q, cu_seqlens_k), scalar("dropout_p", dropout_p)
    most = integer("max_seqlen_q", max_seqlen_q), integer("max_seqlen_k", max_seqlen_k)
    settings = flash_settings(softmax_scale, causal, window_size, softcap)
    if block_table is None:
        out, lse = torch.ops.rocke.flash_attn(
            *map(autocast, (q, k, v)), *starts, alibi_slopes, seed_for(dropout_p, seed, q), *most,
            dropout_p, *settings, bool(deterministic), emulate, arch,
        )  # fmt: skip
    else:
        out, lse = torch.ops.rocke.flash_attn_paged(
            q, k, v, *starts, *most, dropout_p, *settings, alibi_slopes, block_table, emulate, arch
        )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_func` on `[batch, positions, 3, heads, features]`."""
    q, k, v = _unbind("qkv", qkv, "batch", "positions")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch, emulate=emulate,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_func` with k and v as `[batch, positions, 2, heads, features]`."""
    k, v = _unbind("kv", kv, "batch", "positions")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch, emulate=emulate,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `[total, 3, heads, features]`."""
    q, k, v = _unbind("qkv", qkv, "total")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch, emulate=emulate,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Tensor | int | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` with k and v as `[total, 2, heads, features]`."""
    k, v = _unbind("kv", kv, "total")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch, emulate=emulate,
    )  # fmt: skip


def _unbind(name: str, packed: Tensor, *lead: str) -> Any:
    """As views, whose gradients autograd stacks."""
    require_tensors(**{name: packed})
    require_packed(name, packed, *lead)
    return packed.unbind(-3)
