"""A request's fields, their checks, and the facts that follow from them, as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocke.expr import Condition, Expr, Term, ceil_div, field, gcd, maximum, minimum, where
from rocke.plugin import Fact, Input, Problem
from rocke_family_attention._facts import (
    IS_BHSD,
    IS_PAGED,
    IS_SPARSE,
    MASK_RUNS,
    MAX_SIZE,
    PACKED_K,
    PACKED_Q,
    VECTOR_BYTES,
    Steps,
    all_of,
    any_of,
    element_bytes,
    has,
    is_fp8,
)
from rocke_family_attention._placement import (
    BLOCK_TABLES,
    cleared_rows,
    coverage,
    distinctness,
    placement,
)
from rocke_family_attention._tensors import (
    DATA,
    FORMS,
    MAIN,
    OPTIONAL,
    PRODUCTS,
    primal,
)


def _count(name: str, least: int = 0, default: Term | None = None) -> Input:
    return Input(name, default=default, least=least, most=MAX_SIZE)


def _is_fp32(number: Expr) -> Expr:
    size = maximum(number, 0 - number)
    return (number == 0) | ((size >= 2.0**-126) & (size < 2.0**127))


def _fields() -> Steps:
    yield from map(_count, ("batch", "seqlen_q", "seqlen_k"))
    yield from (_count(name, 1) for name in ("nhead_q", "nhead_k", "hdim_q"))
    yield _count("hdim_v", 1, field("hdim_q"))
    yield Input("dtype", str, "fp16", words=DATA)
    yield Input("kv_dtype", str, field("dtype"), words=DATA)
    yield Input("out_dtype", str, where(is_fp8("dtype"), "bf16", field("dtype")), words=DATA)
    yield Input("products", str, "", words=PRODUCTS)
    yield Input("causal", str, "", words=("", "top_left", "bottom_right"))
    yield from (_count(name, -1, -1) for name in ("window_left", "window_right"))
    yield Input("scale", float, field("hdim_q") ** -0.5)
    yield Input("softcap", float, 0.0)
    yield Input("dropout_p", float, 0.0)
    yield Input("layout", str, "BHSD", words=("BHSD", "BSHD"))
    yield from (_count(name, 0, 0) for name in ("page_size", "block_q", "block_k"))
    yield Input("inputs", str, "", items={name: form.dtypes for name, form in OPTIONAL.items()})
    # In Python, a call's own arguments give these.
    yield Input("gain", float, 1.0)
    yield Input("host_seed", default=0)
    yield from (_count(name, 0, 0) for name in ("splits", "appended"))
    yield Input("is_interleaved", default=True, least=0, most=1)
    yield Input("alignment", default=VECTOR_BYTES, least=1)
    yield Input("mask_alignment", default=0, least=0)


COMBINATIONS = (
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
        all_of((field(size) > 0) == IS_SPARSE for size in ("block_q", "block_k")),
        "sparse attention needs a block size, and block_mask or block_indices",
    ),
    Condition(
        ~(has("block_mask") & has("block_indices")),
        "block_mask and block_indices both choose the blocks; pass one of them",
    ),
    Condition(~(IS_SPARSE & IS_PAGED), "sparse attention takes no paged cache; pass a dense one"),
    Condition(
        (field("products") != "fp8") | (is_fp8("dtype") & (field("kv_dtype") == field("dtype"))),
        "fp8 products need q, k and v in one fp8 type, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(is_fp8("kv_dtype") | (field("dtype") == "fp32")),
        "int8 products need q, k and v in fp16 or bf16, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(IS_PAGED | has("cache_batch_idx")),
        "int8 products quantise every key at each call, and take no paged or indexed cache",
    ),
)
"""Of the features. They read only a request's own fields."""


def _consistency() -> Steps:
    yield Condition(
        field("nhead_q") % field("nhead_k") == 0,
        "{nhead_q} query heads cannot share {nhead_k} KV heads; use a multiple",
    )
    for name in ("scale", "softcap", "gain"):
        yield Condition(_is_fp32(field(name)), f"{name} is {{{name}}}; keep it in fp32's range")
    yield Condition(field("softcap") >= 0, "softcap is {softcap}; pass a positive number, or 0")
    p = field("dropout_p")
    yield Condition((p >= 0) & (p <= 1), "dropout_p is {dropout_p}; it must be 0 to 1")
    yield Condition(
        (field("kv_dtype") == field("dtype")) | is_fp8("kv_dtype"),
        "q is {dtype}, but k and v are {kv_dtype}; use one type, or an fp8 for k and v",
    )
    yield from COMBINATIONS
    yield Condition(
        (field("appended") == 0) | has("k_new"), "appended is {appended}, but there is no k_new"
    )
    yield Condition(
        field("alignment") % maximum(*map(element_bytes, MAIN)) == 0,
        "alignment is {alignment}; use a multiple of an element's size",
    )
    yield Condition(
        field("mask_alignment") % element_bytes("mask") == 0,
        "mask_alignment is {mask_alignment}; use a multiple of an element's size",
    )


def _meaning() -> Steps:
    causal, left, right = field("causal") != "", field("window_left"), field("window_right")
    yield Fact("is_banded", causal | (maximum(left, right) >= 0))
    yield Fact("is_bottom_right", field("causal") != "top_left")
    yield Fact("left", where(left < 0, MAX_SIZE * 2, left))
    yield Fact("right", where(causal, 0, where(right < 0, MAX_SIZE * 2, right)))
    yield Fact("is_capped", field("softcap") > 0)
    is_adjusted = field("is_capped") | has(
        "mask", "alibi_slopes", "qq_bias", "q_descale", "k_descale"
    )
    yield Fact(
        "is_plain", (field("scale") > 2.0**-100) & (field("scale") < 2.0**100) & ~is_adjusted
    )


def _appending() -> Steps:
    def given_new(holds: Expr, reason: str) -> Condition:
        return Condition(~has("k_new") | holds, reason)

    yield given_new(
        ~IS_BHSD & ~has("cu_seqlens_q", "cu_seqlens_k"),
        "new keys need unpacked tensors in the layout BSHD",
    )
    yield given_new(~has("k_descale", "v_descale"), "new keys need a cache that has no descales")
    yield given_new(
        has("seqused_k") | (field("appended") <= field("seqlen_k")),
        "appended is {appended}, but seqlen_k, which counts the new keys too, is {seqlen_k}",
    )
    for tensor in ("k_new", "v_new"):
        yield given_new(
            any_of(field(f"inputs.{tensor}") == field(dtype) for dtype in ("dtype", "kv_dtype")),
            f"{tensor} must be {{kv_dtype}}, or of q's type; list it as {tensor}:{{kv_dtype}}",
        )
    yield given_new(
        field("rotary_cos_size_d") * 2 <= field("hdim_q"),
        "rotary_cos_size_d is {rotary_cos_size_d}, more pairs than a head of {hdim_q} has",
    )


def longest_access(tensor: str, most: int = 8) -> Expr:
    """The elements in its longest access. Nothing of an empty tensor is accessed."""
    sizes, (*outer, step) = (
        [field(f"{tensor}_{what}_{axis}") for axis in MAIN[primal(tensor)].axes]
        for what in ("size", "stride")
    )
    alignment = gcd(field("alignment"), VECTOR_BYTES)
    aligned = where(alignment == VECTOR_BYTES, most, maximum(alignment // element_bytes(tensor), 1))
    return where(minimum(*sizes) == 0, most, where(step == 1, gcd(aligned, sizes[-1], *outer), 1))


def is_mappable(tensor: str) -> Expr:
    """Whether a copy engine can be told about it, if it is aligned."""
    sizes, strides = (
        [field(f"{tensor}_{what}_{axis}") for axis in MAIN[primal(tensor)].axes]
        for what in ("size", "stride")
    )
    is_small = (maximum(*sizes) < 2**30) & (maximum(*strides) < 2**36)
    is_near = strides[1] < 2**36 // maximum(sizes[1], 1)
    return (minimum(*sizes) == 0) | ((minimum(*strides) >= 0) & is_small & is_near)


def _mask_run() -> Expr:
    """A tile has up to 1,024 queries of a group of heads. Under a window, it starts at any key."""
    batch, head, query, key = (field(f"mask_stride_{axis}") for axis in "bhqk")
    size, keys = element_bytes("mask"), field("mask_size_k")
    heads, queries = field("nhead_q") // field("nhead_k"), minimum(field("seqlen_q"), 1024)
    reach = 1.0 * head * (heads - 1) + 1.0 * query * queries
    is_near = (minimum(head, query) >= 0) & (reach * size < 2**30) & ((key == 1) | (keys <= 1))
    run = gcd(MASK_RUNS[-1], field("mask_alignment") // size, keys, batch, head, query)
    # A plan or a bundle that has not seen its masks takes any.
    is_seen = has("mask") & (field("mask_alignment") > 0)
    return where(is_seen & is_near, where(field("window_left") < 0, run, 1), 0)


def _access() -> Steps:
    yield Fact("mask_run", _mask_run())
    yield Fact("vector", gcd(8, *map(longest_access, MAIN)))
    can_double = (field("products") == "fp8") & (field("vector") == 8)
    doubled = gcd(*(longest_access(tensor, VECTOR_BYTES) for tensor in "qkv"))
    yield Fact("vector", where(can_double, doubled, field("vector")))
    steps = (field(f"{tensor}_stride_{axis}") for tensor in "kv" for axis in "kd")
    yield Fact("is_near", all_of((step >= 0) & (step < 2**20) for step in steps))
    starts_on_a_page = (field("window_left") < 0) & ~has("cache_leftpad")
    yield Fact("is_mappable", all_of(map(is_mappable, MAIN)) & (~IS_PAGED | starts_on_a_page))
    yield Condition(
        (field("block_table_stride_k") == 1) | (field("block_table_size_k") <= 1),
        "block_table_stride_k is {block_table_stride_k}; a sequence's pages must be neighbours",
    )
    for tensor in "kv":
        is_page = ~IS_PAGED | (field(f"{tensor}_size_k") == field("page_size"))
        yield Condition(is_page, f"{tensor}_size_k is not the page_size of {{page_size}}")
    for tensor, head in {"q": "hdim_q", "k": "hdim_q", "v": "hdim_v", "out": "hdim_v"}.items():
        is_head = field(f"{tensor}_size_d") == field(head)
        yield Condition(is_head, f"{tensor}_size_d is not the {head} of {{{head}}}")


def _rows_of_blocks(table: str) -> Expr:
    """As many as it has. One that is absent or broadcast sets no limit."""
    size, stride = field(f"{table}_size_q"), field(f"{table}_stride_q")
    return where(has(table) & ((stride != 0) | (size == 0)), size, MAX_SIZE)


def _packing() -> Steps:
    """A packed sequence may be longer than `seqlen_q` or `seqlen_k`, which then only size grids."""
    yield from cleared_rows("q")
    yield Input("keeps_out", default=False, least=0, most=1)
    rows = minimum(*map(_rows_of_blocks, BLOCK_TABLES), MAX_SIZE)
    spanned = maximum(rows, ceil_div(field("seqlen_q"), maximum(field("block_q"), 1)))
    of_packed = minimum(spanned * field("block_q"), field("q_size_q"), MAX_SIZE)
    yield Fact("sparse_queries", where(PACKED_Q, of_packed, field("seqlen_q")))
    for side, is_packed in ("q", PACKED_Q), ("k", PACKED_K):
        least = where(is_packed, minimum(field(f"{side}_size_{side}"), 1), 0)
        yield Fact(f"seqlen_{side}", maximum(field(f"seqlen_{side}"), least))


PROBLEM = Problem(
    [
        *_fields(),
        *_consistency(),
        *_meaning(),
        *(step for tensor in FORMS for step in placement(tensor)),
        *_access(),
        *(step for tensor in FORMS for step in coverage(tensor)),
        *map(distinctness, ("out", "lse")),
        *_appending(),
        *_packing(),
    ],
    alignments={
        **{x: field("alignment") if x in MAIN else element_bytes(x) for x in FORMS},
        "mask": maximum(field("mask_run"), 1) * element_bytes("mask"),
    },
)

_MODELS = {"dtype": ("fp16", "bf16"), "hdim_q": (64, 128), "nhead_q": (32,), "nhead_k": (32, 8, 4)}
_PAGED = {"page_size": (16,), "inputs": ("block_table,cu_seqlens_q,seqused_k",)}

SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {**_MODELS, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "batch": (1, 512), "seqlen_q": (1,), "seqlen_k": (8192,)},
)
