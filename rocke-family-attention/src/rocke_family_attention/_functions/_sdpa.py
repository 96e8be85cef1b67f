"""PyTorch's `scaled_dot_product_attention`, and its sparse and 8-bit kinds."""

from __future__ import annotations

from typing import Any

from rocke_family_attention._functions._options import attend, sdpa_options
from rocke_family_attention._signature._binding import count
from rocke_family_attention.conventions import read_blocks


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
    return attend(
        query, key, value, mask=attn_mask, dropout_p=dropout_p, seed=seed, arch=arch,
        return_lse=bool(return_lse), **sdpa_options(is_causal, scale, enable_gqa),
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
    return attend(
        query, key, value, out, products="fp8", q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, mask=attn_mask, arch=arch,
        return_lse=bool(return_lse), **sdpa_options(is_causal, scale, enable_gqa),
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

    The keys that are seen lose their mean. Then each query, and every 64 keys, are quantised with
    one scale.
    """
    return attend(
        query, key, value, products="int8", mask=attn_mask, arch=arch,
        return_lse=bool(return_lse), **sdpa_options(is_causal, scale, enable_gqa),
    )  # fmt: skip


def block_sparse_attention(
    query: Any,
    key: Any,
    value: Any,
    block_mask: Any = None,
    *,
    block_indices: Any = None,
    block_counts: Any = None,
    block_size: int | tuple[int, int] | None = None,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` over some blocks of the scores. The others cost nothing.

    Args:
        block_mask: Booleans or integers, `[..., heads, query blocks, key blocks]`, where nonzero
            means attend. Or a FlexAttention `BlockMask`, with its block size and its `mask_mod`.
        block_indices: Or, for each block of queries, blocks of keys, in any order:
            `[..., heads, query blocks, any]`. One that is out of range, such as -1, is skipped,
            and one that is repeated counts once.
        block_counts: How many of those are used, if not all: `[..., heads, query blocks]`.
        block_size: The queries and the keys of a block, or one number for both. By default the
            `BlockMask`'s, or 128.
        attn_mask: Like `is_causal`, it masks inside the blocks that are kept.
    """
    block_mask, sizes, attn_mask = read_blocks(query, key, block_mask, block_size, attn_mask)
    block_q, block_k = (count("block_size", size, least=1) for size in sizes)
    return attend(
        query, key, value, block_mask=block_mask, block_indices=block_indices,
        block_counts=block_counts, block_q=block_q, block_k=block_k, mask=attn_mask,
        return_lse=bool(return_lse), **sdpa_options(is_causal, scale, enable_gqa), arch=arch,
    )  # fmt: skip
