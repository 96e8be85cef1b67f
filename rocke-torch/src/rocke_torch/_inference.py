"""The kinds of attention that have no gradient, as ops that `torch.compile` can trace."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

import rocke
import rocke_torch._inference_ops  # noqa: F401
from rocke_family_attention.conventions import (
    flag,
    flash_settings,
    integer,
    read_blocks,
    refuse_features,
    scalar,
)
from rocke_torch._library import autocast, refuse_gradients, require_tensors, tensor_of

_Factor: TypeAlias = Tensor | float | None
_ops = torch.ops.rocke
_CACHED = "attention over a cache"


def _settings(is_causal: bool, scale: float | None, enable_gqa: bool) -> tuple[Any, ...]:
    return flag("is_causal", is_causal), scalar("scale", scale), bool(enable_gqa)


def _descales(like: Tensor, *factors: _Factor) -> list[Tensor | None]:
    return [
        tensor_of(f"{x}_descale", factor, like) for x, factor in zip("qkv", factors, strict=True)
    ]


def sage_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention`, with the scores' product in int8."""
    require_tensors(query=query, key=key, value=value)
    result = _ops.sage_attention(
        *map(autocast, (query, key, value)), attn_mask, *_settings(is_causal, scale, enable_gqa),
        emulate, arch,
    )  # fmt: skip
    return result if return_lse else result[0]


def fp8_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_descale: _Factor = None,
    k_descale: _Factor = None,
    v_descale: _Factor = None,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` of fp8 tensors, with both products in fp8.

    The result is bf16, unless `out` is given.
    """
    require_tensors(query=query, key=key, value=value)
    descales = _descales(query, q_descale, k_descale, v_descale)
    inputs = query, key, value, *descales, attn_mask, *_settings(is_causal, scale, enable_gqa)
    if out is None:
        out, lse = _ops.fp8_attention(*inputs, emulate, arch)
    else:
        require_tensors(out=out)
        refuse_gradients("fp8_attention", *inputs, out)
        lse = _ops.fp8_attention_out(*inputs, out, emulate, arch)
    return (out, lse) if return_lse else out


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: Any = None,
    *,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    block_size: int | tuple[int, int] | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` over some blocks of the scores. The others cost nothing.

    `block_mask` is a tensor of booleans or integers, or a FlexAttention `BlockMask`.
    """
    require_tensors(query=query, key=key, value=value)
    block_mask, sizes, attn_mask = read_blocks(query, key, block_mask, block_size, attn_mask)
    result = _ops.block_sparse_attention(
        *map(autocast, (query, key, value)), block_mask, block_indices, block_counts, sizes,
        *_settings(is_causal, scale, enable_gqa), emulate, arch, attn_mask,
    )  # fmt: skip
    return result if return_lse else result[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """Attend to a cache, after writing `k` and `v` into it at `cache_seqlens`."""
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_seqlens is not None:
        cache_seqlens = _for_each_sequence(cache_seqlens, q, k_cache, k, block_table)
    refuse_gradients(_CACHED, q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes)
    result = _ops.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, block_table, *flash_settings(softmax_scale, causal, window_size, softcap),
        bool(rotary_interleaved), alibi_slopes, integer("num_splits", num_splits), emulate, arch,
    )  # fmt: skip
    return result if return_softmax_lse else result[0]


def _for_each_sequence(
    length: Any, q: Tensor, cache: Tensor, new: Tensor | None, table: Tensor | None
) -> Any:
    """The op takes a length for each sequence. One that is on the device stays there."""
    if isinstance(length, Tensor) and (length.dim() or length.is_floating_point()):
        return length
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    if isinstance(length, Tensor):  # A cast alone would wrap round.
        return length.long().clamp(-1, capacity).to(q.device, torch.int32).repeat(q.shape[0])
    if not isinstance(length := scalar("cache_seqlens", length), int | torch.SymInt):
        raise rocke.ArgumentError(f"cache_seqlens is {length!r:.40}; pass an integer or a tensor")
    most = capacity - (0 if new is None else new.shape[1])
    if not 0 <= length <= most:
        raise rocke.ArgumentError(f"cache_seqlens is {length}; it must be 0 to {most}")
    return q.new_full(q.shape[:1], length, dtype=torch.int32)


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Any,
    block_table: Tensor,
    softcap: float | None,
    q_descale: _Factor,
    k_descale: _Factor,
    v_descale: _Factor,
    alibi_slopes: Tensor | None = None,
    output_scale: _Factor = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: Tensor | None = None,
    softmax_segm_max: Tensor | None = None,
    softmax_segm_expsum: Tensor | None = None,
    use_td: bool = False,
    backend: str | None = None,
    kv_quant_mode: int | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    q_scales: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    mm_prefix_clamp_sliding_window: bool = False,
    rswa_prefix_lens: Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    chunk_lookback: int = -1,
    shuffled_kv_cache: bool | None = False,
    skip_reduce: bool = False,
    products: str | None = None,
    arch: str | None = None,
    emulate: str | None = None,
) -> Tensor:
    """Packed queries against a paged cache that already holds this step's keys. Writes `out`.

    The keywords are those of `rocke_family_attention.unified_attention`.
    """
    refuse_features(
        kv_quant_mode=kv_quant_mode, k_scale_cache=k_scale_cache, v_scale_cache=v_scale_cache,
        q_scales=q_scales, mm_prefix_range=mm_prefix_range, rswa_prefix_lens=rswa_prefix_lens,
        rswa_window=rswa_window, use_alibi_sqrt=use_alibi_sqrt, chunk_lookback=chunk_lookback,
        shuffled_kv_cache=shuffled_kv_cache, skip_reduce=skip_reduce,
    )  # fmt: skip
    require_tensors(q=q, k=k, v=v, out=out)
    descales = _descales(q, q_descale, k_descale, v_descale)
    refuse_gradients(_CACHED, q, k, v, out, *descales, alibi_slopes, output_scale, qq_bias, sinks)
    _ops.unified_attention(
        q, k, v, out, cu_seqlens_q, integer("max_seqlen_q", max_seqlen_q), seqused_k,
        integer("max_seqlen_k", max_seqlen_k), block_table,
        *flash_settings(softmax_scale, causal, window_size, softcap), *descales, alibi_slopes,
        tensor_of("output_scale", output_scale, q), qq_bias, sinks, emulate, arch, products,
    )  # fmt: skip
    return out
