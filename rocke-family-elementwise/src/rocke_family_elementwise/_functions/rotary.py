"""The operators round attention: rotary embedding, the write to a paged cache, merging states."""

from __future__ import annotations

import rocke
from rocke.family import ArrayLike, read_integer
from rocke_family_elementwise._heads import MOST_HEAD_SIZE


def rotary_embedding(
    positions: ArrayLike,
    query: ArrayLike,
    key: ArrayLike | None,
    head_size: int,
    cos_sin_cache: ArrayLike,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    *,
    arch: str | None = None,
) -> None:
    """Rotates queries and keys in place, as vLLM's op does.

    Each pair (x, y) of a head becomes (x cos - y sin, y cos + x sin), computed in fp32.

    Args:
        positions: int64 or int32, `[T]` or `[B, S]`. One outside the table has a cos and sin of 0.
        query, key: The shape of `positions`, and then `heads * head_size` or `heads, head_size`.
            They are fp16, bf16 or fp32, and may be slices of one tensor. `key` may be None.
        cos_sin_cache: `[max_position, rotary_dim]`, the cosines and then the sines, in any of those
            types. A head's other columns are left alone.
        is_neox: Pair column i with i + rotary_dim / 2, or else 2i with 2i + 1.
        rope_dim_offset: The first column of a head that rotates.
        inverse: Rotate the other way, which is also the gradient.

    Raises:
        ArgumentError: A shape or a type is wrong, or `query` and `key` overlap.
    """
    rocke.run(
        "rotary", positions, query, key, cos_sin_cache, head_size=head_size, is_neox=is_neox,
        rope_dim_offset=rope_dim_offset, inverse=inverse, arch=arch,
    )  # fmt: skip


def apply_rotary_pos_emb(
    q: ArrayLike,
    k: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    unsqueeze_dim: int = 1,
    *,
    is_neox: bool = True,
    arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k`, as transformers' function gives.

    It computes in fp32, and gives new arrays with the type and the shapes of `q` and `k`.

    Args:
        q, k: `[B, heads, S, D]` with any strides, or any 3 or 4 axes that end in `D`.
        cos, sin: They broadcast to `q`'s shape without its heads, as `[B, S, D]` or `[1, S, D]`
            do. If they have fewer columns than `D`, the rest of each head is copied.
        unsqueeze_dim: Where `cos` and `sin` lack the axis of the heads.
        is_neox: If False, `rotate_half` pairs column 2i with 2i + 1, as Cohere's does.

    Raises:
        ArgumentError: A shape or a type is wrong.
    """
    results: tuple[ArrayLike, ArrayLike] = rocke.run(
        "apply_rotary", q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, is_neox=is_neox, arch=arch
    )
    return results


def apply_rotary_pos_emb_backward(
    grad_q: ArrayLike,
    grad_k: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    unsqueeze_dim: int = 1,
    *,
    is_neox: bool = True,
    arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:
    """The gradients of `apply_rotary_pos_emb`'s `q` and `k`, from those of its results.

    Each is `grad * cos - rotate_half(grad * sin)`. The arguments are as for that function.
    """
    results: tuple[ArrayLike, ArrayLike] = rocke.run(
        "apply_rotary", grad_q, grad_k, cos, sin, unsqueeze_dim=unsqueeze_dim, is_neox=is_neox,
        backward=True, arch=arch,
    )  # fmt: skip
    return results


def reshape_and_cache_flash(
    key: ArrayLike,
    value: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    slot_mapping: ArrayLike,
    kv_cache_dtype: str = "auto",
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    *,
    arch: str | None = None,
) -> None:
    """Writes each token's key and value to its slot in a paged cache, as vLLM's op does.

    Args:
        key, value: `[T, heads, D]`, in fp16, bf16 or fp32.
        key_cache, value_cache: `[blocks, block_size, heads, D]`, with any strides.
        slot_mapping: int64 or int32, with `block * block_size + offset` for each of the first
            tokens. A slot that is negative, or past the cache's end, is skipped.
        kv_cache_dtype: "auto", "float16" or "bfloat16" for a cache of wide floats; "fp8",
            "fp8_e4m3" or "fp8_e5m2" for one of 8-bit floats, or uint8 in the target's own format.
        k_scale, v_scale: fp32, with one element or one for each head. An 8-bit cache gets
            `x / scale`, clamped to its largest finite number. Any other ignores them.

    Raises:
        ArgumentError: A shape or a type is wrong, or the two caches overlap.
    """
    rocke.run(
        "cache_write", key, value, key_cache, value_cache, slot_mapping,
        kv_cache_dtype=kv_cache_dtype, k_scale=k_scale, v_scale=v_scale, arch=arch,
    )  # fmt: skip


def fused_qk_norm_rope(
    qkv: ArrayLike,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: ArrayLike | None,
    k_weight: ArrayLike | None,
    cos_sin_cache: ArrayLike,
    is_neox: bool,
    position_ids: ArrayLike,
    key_cache: ArrayLike | None = None,
    value_cache: ArrayLike | None = None,
    slot_mapping: ArrayLike | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    *,
    add_unit_offset: bool = False,
    arch: str | None = None,
) -> None:
    """Normalises and rotates the queries and keys in `qkv`, and writes keys and values to a cache.

    Each head x of a query or a key becomes `x * rsqrt(mean(x²) + eps) * weight`, and is rotated as
    by `rotary_embedding`, in fp32 with one rounding. The caches, if given, then get what
    `reshape_and_cache_flash` would write from `qkv`. Up to `position_ids`, this is vLLM's op.

    Args:
        qkv: The shape of `position_ids`, and then the heads of the queries, the keys and the
            values, flattened or not. It is updated in place.
        q_weight, k_weight: `[head_dim]`, or None to leave those heads without a norm.
        add_unit_offset: Multiply by `1 + weight`, as Gemma and Qwen3-Next do.

    Raises:
        ArgumentError: A shape or a type is wrong, or only a part of the cache's arguments is given.
    """
    rocke.run(
        "qk_norm_rope", qkv, cos_sin_cache, position_ids, num_heads_q=num_heads_q,
        num_heads_k=num_heads_k, num_heads_v=num_heads_v, eps=eps, q_weight=q_weight,
        head_size=read_integer("head_dim", head_dim, 2, MOST_HEAD_SIZE), k_weight=k_weight,
        is_neox=is_neox, key_cache=key_cache, value_cache=value_cache, slot_mapping=slot_mapping,
        kv_cache_dtype=kv_cache_dtype, k_scale=k_scale, v_scale=v_scale,
        add_unit_offset=add_unit_offset, arch=arch,
    )  # fmt: skip


def merge_attn_states(
    output: ArrayLike,
    prefix_output: ArrayLike,
    prefix_lse: ArrayLike,
    suffix_output: ArrayLike,
    suffix_lse: ArrayLike,
    output_lse: ArrayLike | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: ArrayLike | None = None,
    *,
    arch: str | None = None,
) -> None:
    """Writes the result of attention over two sets of keys, from that over each, as vLLM's op does.

    The two are weighted by the softmax of their log-sum-exps. Either infinity there means an empty
    side, whose output may hold anything. Two empty sides give zeros, and a log-sum-exp of -inf.

    Args:
        output, prefix_output, suffix_output: `[T, heads, D]`. `output` may be one of the others.
        prefix_lse, suffix_lse, output_lse: `[heads, T]` in fp32, in natural logarithms.
        prefill_tokens_with_context: The tokens from this one on have an empty prefix.
        output_scale: One fp32, for an `output` in fp8, which gets the result over that, clamped.

    Raises:
        ArgumentError: A shape or a type is wrong.
    """
    if output is None:
        raise rocke.ArgumentError("output is None; pass the array to write")
    rocke.run(
        "merge_states", prefix_output, prefix_lse, suffix_output, suffix_lse, output, output_lse,
        output_scale, prefill_tokens_with_context=prefill_tokens_with_context, arch=arch,
    )  # fmt: skip
