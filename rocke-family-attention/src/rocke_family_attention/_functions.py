"""The calling conventions of PyTorch, FlashAttention 2 and vLLM, with one more keyword, `arch`.

In all of them a row that sees no key gives 0, and a log-sum-exp of minus infinity. Dropout's
`seed` is an integer, or an int64 array of one that the kernel reads. By default `random` draws it.
"""

from __future__ import annotations

import random
from typing import Any

import rocke
from rocke_family_attention._request import count, probability

_Window = tuple[int, int]


def _attend(
    *arrays: Any,
    dropout_p: float = 0.0,
    seed: Any = None,
    window_size: _Window = (-1, -1),
    **options: Any,
) -> Any:
    if probability("dropout_p", dropout_p):
        drawn = random.getrandbits(64) if seed is None else seed
        options |= {"dropout_p": dropout_p, "seed": drawn}
    left, right = window_sides(window_size)
    return rocke.run("attention", *arrays, window_left=left, window_right=right, **options)


def window_sides(window_size: _Window) -> _Window:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise rocke.ArgumentError(f"window_size is {window_size!r}; pass (left, right)") from None
    return left, right


def causal_as(causal: Any, alignment: str) -> str | None:
    if getattr(causal, "shape", ()) != () or causal not in (False, True):
        raise rocke.ArgumentError(f"causal is {causal!r:.40}; pass True or False")
    return alignment if causal else None


def _flash(*arrays: Any, causal: bool, **options: Any) -> Any:
    return _attend(*arrays, layout="BSHD", causal=causal_as(causal, "bottom_right"), **options)


def _sdpa(*arrays: Any, is_causal: bool, enable_gqa: bool, return_lse: bool, **options: Any) -> Any:
    flags: dict[str, Any] = {"enable_gqa": bool(enable_gqa), "return_lse": bool(return_lse)}
    return _attend(*arrays, causal=causal_as(is_causal, "top_left"), **flags, **options)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Any = None,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """Shapes are `[..., heads, positions, features]`, and causal is top-left.

    The mask broadcasts. True means attend, and a float is added to the score. `return_lse` gives
    `(out, lse)`, where lse is `[..., heads, queries]`.
    """
    return _sdpa(
        query, key, value, mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale,
        enable_gqa=enable_gqa, seed=seed, return_lse=return_lse, arch=arch,
    )  # fmt: skip


def fp8_attention(
    query: Any,
    key: Any,
    value: Any,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    *,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    out: Any = None,
    arch: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` of fp8 arrays, with both products in their type.

    A real value is the stored one times its descale: a number, or an fp32 array that broadcasts to
    `[batch, KV heads]`. The result is bf16, unless `out` is given.
    """
    return _sdpa(
        query, key, value, out, products="fp8", q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, mask=attn_mask, is_causal=is_causal, scale=scale,
        enable_gqa=enable_gqa, return_lse=return_lse, arch=arch,
    )  # fmt: skip


def sage_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` of fp16 or bf16 arrays, with the scores' product in int8.

    The keys lose their mean, and then every 64 queries or keys are quantised with one scale.
    """
    return _sdpa(
        query, key, value, products="int8", mask=attn_mask, is_causal=is_causal, scale=scale,
        enable_gqa=enable_gqa, return_lse=return_lse, arch=arch,
    )  # fmt: skip


def block_sparse_attention(
    query: Any,
    key: Any,
    value: Any,
    block_mask: Any = None,
    *,
    block_indices: Any = None,
    block_counts: Any = None,
    block_size: int | tuple[int, int] = 128,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` over some blocks of the scores. The others cost nothing.

    Args:
        block_mask: Booleans, `[..., heads, query blocks, key blocks]`. True means attend.
        block_indices: Or, for each block of queries, distinct blocks of keys, in any order:
            `[..., heads, query blocks, any]`. One that is out of range, such as -1, is skipped.
        block_counts: How many of those are used, if not all: `[..., heads, query blocks]`.
        block_size: The queries and the keys of a block, or one number for both.
    """
    sizes = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size,) * 2
    if len(sizes) != 2:
        raise rocke.ArgumentError(f"block_size is {block_size!r}; pass (queries, keys), or one")
    block_q, block_k = (count("block_size", size, 1) for size in sizes)
    return _sdpa(
        query, key, value, block_mask=block_mask, block_indices=block_indices,
        block_counts=block_counts, block_q=block_q, block_k=block_k, is_causal=is_causal,
        scale=scale, enable_gqa=enable_gqa, return_lse=return_lse, arch=arch,
    )  # fmt: skip


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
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
    result = _flash(
        q, k, v, dropout_p=dropout_p, scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, return_lse=bool(return_attn_probs), seed=seed,
        arch=arch,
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
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: `[total, heads, features]`."""
    result = _flash(
        q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, dropout_p=dropout_p, scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        return_lse=bool(return_attn_probs), block_table=block_table, seed=seed, arch=arch,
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
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    arch: str | None = None,
) -> Any:
    """Attend to a cache, after writing `k` and `v` into it at `cache_seqlens`."""
    return _flash(
        q, k_cache, v_cache, k_new=k, v_new=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        seqused_k=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        block_table=block_table, scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, rotary_interleaved=bool(rotary_interleaved), alibi_slopes=alibi_slopes,
        num_splits=num_splits, return_lse=bool(return_softmax_lse), arch=arch,
    )  # fmt: skip


def unified_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    seqused_k: Any,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: _Window,
    block_table: Any,
    softcap: float,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    alibi_slopes: Any = None,
    output_scale: Any = None,
    qq_bias: Any = None,
    sinks: Any = None,
    *,
    products: str | None = None,
    arch: str | None = None,
) -> Any:
    """Packed queries against a paged cache that already holds this step's keys. Writes `out`.

    With `products="fp8"`, fp8 queries are multiplied as in `fp8_attention`, and not decoded.
    """
    return _flash(
        q, k, v, out, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, seqused_k=seqused_k,
        max_seqlen_k=max_seqlen_k, scale=softmax_scale, causal=causal, window_size=window_size,
        block_table=block_table, softcap=softcap, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, alibi_slopes=alibi_slopes, output_scale=output_scale, qq_bias=qq_bias,
        sinks=sinks, products=products, arch=arch,
    )  # fmt: skip
