"""FlashAttention 2's functions."""

from __future__ import annotations

from typing import Any

from rocke_family_attention._functions._options import attend, flash_options
from rocke_family_attention.conventions import integer, require_packed, scalar


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """Shapes are `[batch, positions, heads, features]`, and causal is bottom-right.

    `return_attn_probs` gives `(out, lse, None)`. Every run is deterministic.
    """
    result = attend(
        q, k, v, **flash_options(softmax_scale, causal, window_size, softcap),
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, return_lse=bool(return_attn_probs),
        seed=seed, arch=arch,
    )  # fmt: skip
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: `[total, heads, features]`."""
    result = attend(
        q, k, v, **flash_options(softmax_scale, causal, window_size, softcap),
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=integer("max_seqlen_q", max_seqlen_q),
        cu_seqlens_k=cu_seqlens_k, max_seqlen_k=integer("max_seqlen_k", max_seqlen_k),
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, return_lse=bool(return_attn_probs),
        block_table=block_table, seed=seed, arch=arch,
    )  # fmt: skip
    return (*result, None) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    arch: str | None = None,
) -> Any:
    """Attend to a cache, after writing `k` and `v` into it at `cache_seqlens`."""
    return attend(
        q, k_cache, v_cache, **flash_options(softmax_scale, causal, window_size, softcap),
        k_new=k, v_new=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        seqused_k=scalar("cache_seqlens", cache_seqlens), cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad, block_table=block_table,
        rotary_interleaved=bool(rotary_interleaved), alibi_slopes=alibi_slopes,
        num_splits=integer("num_splits", num_splits), return_lse=bool(return_softmax_lse),
        arch=arch,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_func` on `[batch, positions, 3, heads, features]`. Nothing is copied."""
    require_packed("qkv", qkv, "batch", "positions")
    q, k, v = _unbind(qkv)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_func` with k and v as `[batch, positions, 2, heads, features]`."""
    require_packed("kv", kv, "batch", "positions")
    k, v = _unbind(kv)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `[total, 3, heads, features]`."""
    require_packed("qkv", qkv, "total")
    q, k, v = _unbind(qkv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` with k and v as `[total, 2, heads, features]`."""
    require_packed("kv", kv, "total")
    k, v = _unbind(kv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, seed=seed, arch=arch,
    )  # fmt: skip


def _unbind(packed: Any) -> list[Any]:
    return [packed[..., n, :, :] for n in range(packed.shape[-3])]
