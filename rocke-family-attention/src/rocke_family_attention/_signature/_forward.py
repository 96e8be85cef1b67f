"""The signature of attention. Every calling convention comes down to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from rocke.expr import Condition, ceil_div, field, maximum, minimum, where
from rocke.family import (
    ALIGNMENT,
    Binding,
    DType,
    Flag,
    Float,
    Int,
    Option,
    Signature,
    Size,
    Word,
    is_one_of,
)
from rocke.plugin import Fact
from rocke_family_attention._signature import _access as access
from rocke_family_attention._signature._binding import Arrangement
from rocke_family_attention._signature._conditions import APPENDING, COMBINATIONS, GEOMETRY
from rocke_family_attention._signature._tensors import (
    DATA,
    FLOATS,
    FP8,
    IS_PAGED,
    MAX_SIZE,
    PACKED,
    PRODUCTS,
    Main,
    MainOut,
    Mask,
    Strided,
    StridedOut,
    has,
)

_count = functools.partial(Size, at_most=MAX_SIZE)
_positive = functools.partial(_count, at_least=1)
_INDICES = ("int32", "int64")
_BLOCKS = {x: ceil_div(field(f"seqlen_{x}"), maximum(field(f"block_{x}"), 1)) for x in "qk"}


def _window(help: str) -> Int:
    """One that is wider than any sequence hides nothing, however wide it is."""

    def narrowed(value: Any) -> Any:
        return MAX_SIZE if isinstance(value, Integral) and not value <= MAX_SIZE else value

    return Int(-1, at_least=-1, at_most=MAX_SIZE, convert=narrowed, help=help)


class AttentionRequest(Signature, arguments="q k v out"):
    """`softmax(scale * q @ k.T) @ v`. Lengths that are read on the device are bounded by these."""

    batch = _count(help="Sequences")
    nhead_q = _positive(help="Query heads")
    nhead_k = _positive(help="KV heads; they divide the query heads")
    seqlen_q = _count(help="Queries in a sequence")
    seqlen_k = _count(help="Keys in a sequence")
    hdim_q = _positive(help="Features of a query or a key")
    hdim_v = _positive(hdim_q, help="Features of a value, if not hdim_q")
    dtype = DType(DATA, "fp16", help="Of q")
    kv_dtype = DType(DATA, dtype, help="Of k and v, if not dtype")
    out_dtype = DType(
        DATA,
        where(is_one_of(dtype, FP8), "bf16", dtype),
        help="Of the result, if not dtype, or bf16 for fp8",
    )
    products = Word(PRODUCTS, help="fp8 for both, or int8 for q and k (Sage)")
    causal = Word(("", "top_left", "bottom_right"), help="top_left or bottom_right")
    window_left = _window("Keys seen before a query's own; -1 is all")
    window_right = _window("Keys seen after it; -1 is all")
    scale = Float(hdim_q**-0.5, help="Of the scores, if not hdim_q ** -0.5")
    softcap = Float(0.0, at_least=0, help="Scores become cap * tanh(score / cap)")
    dropout_p = Float(0.0, at_least=0, at_most=1, help="The share of weights dropped")
    layout = Word(("BHSD", "BSHD"), help="Of unpacked tensors")
    page_size = _count(0, help="Keys in a page of the cache; 0 if it is not paged")
    block_q = _count(0, option=True, help="Queries in a block of sparse attention")
    block_k = _count(0, option=True, help="Keys in such a block")
    combinations = COMBINATIONS

    # A caller in C states the hidden fields. In Python, these options and the arrays give them.
    max_seqlen_q, max_seqlen_k, num_splits = Option(int), Option(int), Option(int)
    return_lse, rotary_interleaved, enable_gqa = Option(bool), Option(bool), Option(bool)
    gain = Float(1.0, hidden=True)
    host_seed = Int(0, hidden=True)
    splits, appended = _count(0, hidden=True), _count(0, hidden=True)
    is_interleaved, keeps_out = Flag(True, hidden=True), Flag(False, hidden=True)
    total_q, total_k = Int(0, at_least=0, hidden=True), Int(0, at_least=0, hidden=True)
    alignment = Int(ALIGNMENT, at_least=1, hidden=True)
    mask_alignment = Int(0, at_least=0, hidden=True)

    # By default each tensor is just large enough, and a cache has any entry that is named.
    _has_lengths, _is_indexed = has("cu_seqlens_k", "seqused_k"), IS_PAGED | has("cache_batch_idx")
    _pages = ceil_div(seqlen_k, maximum(page_size, 1))
    _entries = where(IS_PAGED, batch * _pages, where(PACKED["k"], 1, batch))
    _queries = where(PACKED["q"], where(total_q > 0, total_q, batch * seqlen_q), seqlen_q)
    _keys = where(PACKED["k"], where(total_k > 0, total_k, batch * seqlen_k), seqlen_k)
    q = Main(
        "b q h d",
        dtype=dtype,
        sizes={"b": where(PACKED["q"], 1, batch), "q": _queries},
        free={"q": PACKED["q"]},
        written=has("q_unrotated"),
    )
    k = Main(
        "b k g d",
        dtype=kv_dtype,
        sizes={
            "b": where(_is_indexed & (_entries > 0), MAX_SIZE, _entries),
            "k": where(IS_PAGED, page_size, _keys),
        },
        free={"b": _is_indexed, "k": _has_lengths & ~IS_PAGED},
        written=appended > 0,
    )
    v = Main("b k g d", dtype=kv_dtype, like=k, sizes={"d": hdim_v}, written=appended > 0)
    out: Main = MainOut("b q h d", dtype=out_dtype, like=q, sizes={"d": hdim_v}, partial=True)
    lse: Strided = StridedOut("b h q", dtype="fp32", like=q, sizes={"b": batch}, hidden=True)

    cu_seqlens_q = Strided("b", dtype="int32", sizes={"b": batch + 1})
    cu_seqlens_k = Strided("b", dtype="int32", sizes={"b": batch + 1})
    seqused_k = Strided("b", dtype="int32", number=int)
    cache_batch_idx = Strided("b", dtype="int32")
    cache_leftpad = Strided("b", dtype="int32")
    block_table = Strided(
        "b k",
        dtype="int32",
        sizes={"b": where(has("cache_batch_idx"), MAX_SIZE, batch), "k": _pages},
        free={"b": has("cache_batch_idx"), "k": _has_lengths},
    )

    mask = Mask("b h q k", dtypes=("bool", *FLOATS), broadcast=True)
    _table = functools.partial(Strided, sizes=_BLOCKS, broadcast=True)
    block_mask = _table("b h q k", dtypes=("bool", *_INDICES))
    block_indices = _table("b h q k", dtypes=_INDICES, free={"k": True})
    block_counts = _table("b h q", dtypes=_INDICES)
    alibi_slopes = Strided("b h", dtypes=FLOATS, broadcast=True)
    sinks = Strided("h", dtypes=FLOATS)
    qq_bias = Strided("q k", dtypes=FLOATS, sizes={"k": seqlen_q}, free={"q": True, "k": True})
    q_descale, k_descale, v_descale = (
        Strided("b g", dtype="fp32", broadcast=True, number=float) for _ in "qkv"
    )
    output_scale = Strided("", dtype="fp32", broadcast=True, number=float)
    seed = Strided("", dtype="int64", broadcast=True, number=int)

    k_new = Strided("b k g d", dtypes=DATA, sizes={"k": appended})
    v_new = Strided("b k g d", dtypes=DATA, sizes={"k": appended, "d": hdim_v})
    rotary_cos = Strided("k d", dtypes=FLOATS, sizes={"d": hdim_q // 2}, free={"d": True})
    rotary_sin = Strided("k d", dtypes=FLOATS, like=rotary_cos)
    q_unrotated = Strided("b q h d", dtypes=FLOATS, hidden=True)
    checks = (
        *APPENDING,
        *GEOMETRY,
        Condition(
            mask_alignment % mask.itemsize == 0,
            "mask_alignment is {mask_alignment}; use a multiple of an element's size",
        ),
    )

    is_banded = (causal != "") | (maximum(window_left, window_right) >= 0)
    is_bottom_right = causal != "top_left"
    left = where(window_left < 0, MAX_SIZE * 2, window_left)
    right = where(causal != "", 0, where(window_right < 0, MAX_SIZE * 2, window_right))
    is_capped = softcap > 0
    # A plain score is its product times a positive number, so kernels may scale it late.
    _is_adjusted = is_capped | has("mask", "alibi_slopes", "qq_bias", "q_descale", "k_descale")
    is_plain = (scale > 2.0**-100) & (scale < 2.0**100) & ~_is_adjusted

    mask_run = access.longest_mask_run(mask)
    _vector = access.longest_vector(q, k, v, out)
    _is_doubled = (products == "fp8") & (_vector == 8)
    vector = where(_is_doubled, access.longest_vector(q, k, v, most=16), _vector)
    is_near = access.are_near(k, v)
    _starts_on_a_page = (window_left < 0) & ~has("cache_leftpad")
    is_mappable = access.are_mappable(q, k, v, out) & (~IS_PAGED | _starts_on_a_page)

    # A total says which rows to clear, and bounds the accesses whatever the stated size.
    # A packed sequence may be longer than seqlen_q or seqlen_k, which
    # then only size grids.
    totals = tuple(
        Fact(size, where(PACKED[x] & (field(f"total_{x}") > 0), field(f"total_{x}"), field(size)))
        for x, size in (("q", "q_size_q"), ("k", "k_size_k"))
    )
    _rows = (access.rows_of_blocks(x, MAX_SIZE) for x in (block_mask, block_indices, block_counts))
    _spanned = maximum(minimum(*_rows, MAX_SIZE), _BLOCKS["q"]) * block_q
    sparse_queries = where(PACKED["q"], minimum(_spanned, q.size("q"), MAX_SIZE), seqlen_q)
    lengths = tuple(
        Fact(size, maximum(field(size), where(PACKED[x], minimum(field(f"{x}_size_{x}"), 1), 0)))
        for x, size in (("q", "seqlen_q"), ("k", "seqlen_k"))
    )

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> None:
        """A rotated q is made anew from the caller's, which kernels know as `q_unrotated`."""
        if "rotary_cos" in fields["inputs"]:
            kinds = {**read_inputs(fields["inputs"]), "q_unrotated": fields["dtype"]}
            fields["inputs"] = canonical_inputs(",".join(map(":".join, kinds.items())))

    @classmethod
    def arrange(cls, call: Binding) -> None:
        Arrangement(call).add_results()


TENSORS = AttentionRequest.declared.tensors


def read_inputs(text: str) -> dict[str, str]:
    """The optional tensors in a list such as `"block_table,mask:fp16"`, with their types."""
    return dict(AttentionRequest.declared.inputs.parse(text))


def with_mask_seen(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """What a call states of an aligned mask that is near, which kernels then read in runs."""
    if "mask" in read_inputs(fields.get("inputs") or ""):
        yield {"mask_alignment": ALIGNMENT, **{f"mask_stride_{x}": 0 for x in "bhq"}, **fields}


def canonical_inputs(text: object) -> str:
    """Such a list in its one spelling."""
    return str(AttentionRequest.declared.inputs.read(text))
