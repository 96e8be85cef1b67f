"""Which of attention's features go together. Python and C check the same conditions."""

from __future__ import annotations

from rocke.expr import Condition, Expr, field
from rocke.family import is_one_of
from rocke_family_attention._signature._tensors import FP8, IS_BHSD, IS_PAGED, IS_SPARSE, has

_IS_FP8 = {name: is_one_of(field(name), FP8) for name in ("dtype", "kv_dtype")}

COMBINATIONS = (
    Condition(
        field("nhead_q") % field("nhead_k") == 0,
        "{nhead_q} query heads cannot share {nhead_k} KV heads; use a multiple",
    ),
    Condition(
        (field("kv_dtype") == field("dtype")) | _IS_FP8["kv_dtype"],
        "q is {dtype}, but k and v are {kv_dtype}; use one type, or an fp8 for k and v",
    ),
    *(
        Condition(has(one) == has(other), f"{one} and {other} go together; pass both or neither")
        for one, other in (("k_new", "v_new"), ("rotary_cos", "rotary_sin"))
    ),
    Condition(
        has("block_indices") | ~has("block_counts"),
        "block_counts counts block_indices; pass those too, or leave it out",
    ),
    Condition(
        has("k_new") | ~has("rotary_cos"),
        "rotary_cos rotates new keys; pass those too, or leave it out",
    ),
    Condition(
        has("block_table") == IS_PAGED,
        "a paged cache needs both a page_size and the input block_table",
    ),
    Condition(
        ~(has("mask") & has("cu_seqlens_q")),
        "a mask needs unpacked queries; pad them, or leave it out",
    ),
    Condition(
        (field("dropout_p") == 0) | ~IS_PAGED,
        "dropout is for training, and takes no paged cache; leave one of them out",
    ),
    Condition(
        ((field("block_q") > 0) == IS_SPARSE) & ((field("block_k") > 0) == IS_SPARSE),
        "sparse attention needs a block size, and block_mask or block_indices",
    ),
    Condition(
        ~(has("block_mask") & has("block_indices")),
        "block_mask and block_indices both choose the blocks; pass one of them",
    ),
    Condition(~(IS_SPARSE & IS_PAGED), "sparse attention takes no paged cache; pass a dense one"),
    Condition(
        (field("products") != "fp8") | (_IS_FP8["dtype"] & (field("kv_dtype") == field("dtype"))),
        "fp8 products need q, k and v in one fp8 type, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(_IS_FP8["kv_dtype"] | (field("dtype") == "fp32")),
        "int8 products need q, k and v in fp16 or bf16, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(IS_PAGED | has("cache_batch_idx")),
        "int8 products quantise every key at each call, and take no paged or indexed cache",
    ),
)


def _given_new(holds: Expr, reason: str) -> Condition:
    return Condition(~has("k_new") | holds, reason)


APPENDING = (
    Condition(
        (field("appended") == 0) | has("k_new"), "appended is {appended}, but there is no k_new"
    ),
    _given_new(
        ~IS_BHSD & ~has("cu_seqlens_q", "cu_seqlens_k"),
        "new keys need unpacked tensors in the layout BSHD",
    ),
    _given_new(~has("k_descale", "v_descale"), "new keys need a cache that has no descales"),
    _given_new(
        has("seqused_k") | (field("appended") <= field("seqlen_k")),
        "appended is {appended}, but seqlen_k, which counts the new keys too, is {seqlen_k}",
    ),
    *(
        _given_new(
            (field(f"inputs.{x}") == field("dtype")) | (field(f"inputs.{x}") == field("kv_dtype")),
            f"{x} must be {{kv_dtype}}, or of q's type; list it as {x}:{{kv_dtype}}",
        )
        for x in ("k_new", "v_new")
    ),
    _given_new(
        field("rotary_cos_size_d") * 2 <= field("hdim_q"),
        "rotary_cos_size_d is {rotary_cos_size_d}, more pairs than a head of {hdim_q} has",
    ),
)

GEOMETRY = (
    Condition(
        (field("block_table_stride_k") == 1)
        | (field("block_table_size_k") <= 1)
        | (field("block_table_size_b") == 0),
        "block_table_stride_k is {block_table_stride_k}; a sequence's pages must be neighbours",
    ),
    *(
        Condition(
            ~IS_PAGED | (field(f"{x}_size_k") == field("page_size")),
            f"{x}_size_k is not the page_size of {{page_size}}",
        )
        for x in "kv"
    ),
    *(
        Condition(field(f"{x}_size_d") == field(d), f"{x}_size_d is not the {d} of {{{d}}}")
        for x, d in {"q": "hdim_q", "k": "hdim_q", "v": "hdim_v", "out": "hdim_v"}.items()
    ),
    *(
        Condition(
            field(f"total_{x}") <= field(f"{x}_size_{x}"),
            f"total_{x} exceeds {x}_size_{x}; set that too",
        )
        for x in "qk"
    ),
)
