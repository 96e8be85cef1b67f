"""The families' functions that have no gradient, as ops that `torch.compile` can trace."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

import rocke
import rocke_torch._inference_ops  # noqa: F401
from rocke_torch._library import autocast, require_numbers, require_tensors

_Window = tuple[int, int]
_Factor: TypeAlias = Tensor | float | None
_ops = torch.ops.rocke


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: _Factor = None,
    scale_b: _Factor = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_scale: float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    emulate: str | None = None,
) -> Tensor:
    """`rocke_family_gemm.matmul` of matrices of fp8, int8 or packed fp4, with their scales."""
    require_tensors(a=a, b=b)
    require_numbers(output_scale=output_scale)
    result: Tensor = _ops.scaled_gemm(
        a, b, _tensor(scale_a, a), _tensor(scale_b, a), bias, activation, residual, output_scale,
        out_dtype, fast_accum, emulate,
    )  # fmt: skip
    return result


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    *,
    scale_a: _Factor = None,
    scale_b: _Factor = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_scale: float | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    emulate: str | None = None,
) -> Tensor:
    """The first `group_sizes[0]` rows of `a` times `b[0]`, the next ones times `b[1]`, and so on.

    Rows that are in no group are uninitialised. For 8-bit operands the result is by default bf16.
    """
    require_tensors(a=a, b=b, group_sizes=group_sizes)
    require_numbers(output_scale=output_scale)
    a, b = autocast(a), autocast(b)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if a.itemsize == 1 else a.dtype
    result: Tensor = _ops.grouped_gemm(
        a, b, group_sizes, _tensor(scale_a, a), _tensor(scale_b, a), bias, activation, residual,
        output_scale, out_dtype, fast_accum, emulate,
    )  # fmt: skip
    return result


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
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention`, with the scores' product in int8."""
    require_tensors(query=query, key=key, value=value)
    require_numbers(scale=scale)
    result = _ops.sage_attention(
        *map(autocast, (query, key, value)), attn_mask, is_causal, scale, enable_gqa, emulate
    )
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
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` of fp8 tensors, with both products in fp8. It gives bf16."""
    require_tensors(query=query, key=key, value=value)
    descales = [_tensor(each, query) for each in (q_descale, k_descale, v_descale)]
    require_numbers(scale=scale)
    result = _ops.fp8_attention(
        query, key, value, *descales, attn_mask, is_causal, scale, enable_gqa, emulate
    )
    return result if return_lse else result[0]


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: Tensor | None = None,
    *,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    emulate: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` over some blocks of the scores. The others cost nothing."""
    require_tensors(query=query, key=key, value=value)
    sizes = (block_size, block_size) if isinstance(block_size, int) else block_size
    require_numbers(scale=scale)
    result = _ops.block_sparse_attention(
        *map(autocast, (query, key, value)), block_mask, block_indices, block_counts, sizes,
        is_causal, scale, enable_gqa, emulate,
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
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    emulate: str | None = None,
) -> Any:
    """Attend to a cache, after writing `k` and `v` into it at `cache_seqlens`."""
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    require_numbers(softmax_scale=softmax_scale, softcap=softcap)
    if isinstance(cache_seqlens, int):  # As a tensor it is trusted, so it is checked here.
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        if not 0 <= cache_seqlens <= (most := capacity - (0 if k is None else k.shape[1])):
            raise rocke.ArgumentError(f"cache_seqlens is {cache_seqlens}; it must be 0 to {most}")
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    _refuse_gradients(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes)
    result = _ops.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, block_table, softmax_scale, causal, window_size, softcap,
        rotary_interleaved, alibi_slopes, num_splits, emulate,
    )  # fmt: skip
    return result if return_softmax_lse else result[0]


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
    window_size: _Window,
    block_table: Tensor,
    softcap: float,
    q_descale: _Factor,
    k_descale: _Factor,
    v_descale: _Factor,
    alibi_slopes: Tensor | None = None,
    output_scale: _Factor = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    emulate: str | None = None,
) -> Tensor:
    """Packed queries against a paged cache that already holds this step's keys. Writes `out`."""
    require_tensors(q=q, k=k, v=v, out=out)
    require_numbers(softmax_scale=softmax_scale, softcap=softcap)
    descales = [_tensor(each, q) for each in (q_descale, k_descale, v_descale)]
    _refuse_gradients(q, k, v, out, *descales, alibi_slopes, output_scale, qq_bias, sinks)
    _ops.unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, block_table,
        softmax_scale, causal, window_size, softcap, *descales, alibi_slopes,
        _tensor(output_scale, q), qq_bias, sinks, emulate,
    )  # fmt: skip
    return out


def _refuse_gradients(*inputs: object) -> None:
    """Before the call, since autograd keeps no history of what an op writes in place."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise rocke.UnsupportedError(
            "attention over a cache has no gradient; call it under torch.no_grad(), or detach "
            "its inputs"
        )


def _tensor(factor: _Factor, like: Tensor) -> Tensor | None:
    if factor is None or isinstance(factor, Tensor):
        return factor
    return like.new_full((), factor, dtype=torch.float32)
