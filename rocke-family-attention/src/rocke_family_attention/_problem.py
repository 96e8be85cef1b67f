"""A request's fields, where its tensors lie, and the facts that follow from them, as data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rocke.expr import Condition, Expr, Term, ceil_div, field, gcd, maximum, minimum, where
from rocke.plugin import Fact, Input, Problem
from rocke_family_attention._tensors import (
    DATA,
    FLOATS,
    FORMS,
    MAIN,
    OPTIONAL,
    PRODUCTS,
    primal,
    stored_type,
)

MAX_SIZE = 2**29
"""Kernels count positions in 32 bits, and add a window to them."""

VECTOR_BYTES = 16

MASK_RUNS = (0, 1, 2, 4)
"""Most matrix instructions give a thread the scores of four neighbouring keys."""

_BLOCKS = ("block_mask", "block_indices", "block_counts")

_Steps = Iterator[Input | Fact | Condition]


def _has(*names: str) -> Expr:
    return _any(field(f"inputs.{name}") != "" for name in names)


def _any(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, terms)


def _all(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, terms)


def _count(name: str, least: int = 0, default: Term | None = None) -> Input:
    return Input(name, default=default, least=least, most=MAX_SIZE)


def _is_fp8(dtype: str) -> Expr:
    return _all(field(dtype) != name for name in FLOATS)


def _is_fp32(number: Expr) -> Expr:
    size = maximum(number, 0 - number)
    return (number == 0) | ((size >= 2.0**-126) & (size < 2.0**127))


def _fields() -> _Steps:
    yield from map(_count, ("batch", "seqlen_q", "seqlen_k"))
    yield from (_count(name, 1) for name in ("nhead_q", "nhead_k", "hdim_q"))
    yield _count("hdim_v", 1, field("hdim_q"))
    yield Input("dtype", str, "fp16", words=DATA)
    yield Input("kv_dtype", str, field("dtype"), words=DATA)
    yield Input("out_dtype", str, where(_is_fp8("dtype"), "bf16", field("dtype")), words=DATA)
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


_IS_PAGED, _IS_SPARSE = field("page_size") > 0, _has("block_mask", "block_indices")

COMBINATIONS = (
    Condition(
        _has("block_table") == _IS_PAGED,
        "a paged cache needs both a page_size and the input block_table",
    ),
    Condition(
        ~(_has("mask") & _has("cu_seqlens_q")),
        "a mask needs unpacked queries; pad them, or leave it out",
    ),
    Condition(
        (field("dropout_p") == 0) | ~_IS_PAGED,
        "dropout is for training, and takes no paged cache; leave one of them out",
    ),
    Condition(
        _all((field(size) > 0) == _IS_SPARSE for size in ("block_q", "block_k")),
        "sparse attention needs a block size, and block_mask or block_indices",
    ),
    Condition(
        ~(_has("block_mask") & _has("block_indices")),
        "block_mask and block_indices both choose the blocks; pass one of them",
    ),
    Condition(~(_IS_SPARSE & _IS_PAGED), "sparse attention takes no paged cache; pass a dense one"),
    Condition(
        (field("products") != "fp8") | (_is_fp8("dtype") & (field("kv_dtype") == field("dtype"))),
        "fp8 products need q, k and v in one fp8 type, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(_is_fp8("kv_dtype") | (field("dtype") == "fp32")),
        "int8 products need q, k and v in fp16 or bf16, not {dtype} and {kv_dtype}",
    ),
    Condition(
        (field("products") != "int8") | ~(_IS_PAGED | _has("cache_batch_idx")),
        "int8 products quantise every key at each call, and take no paged or indexed cache",
    ),
)
"""Of the features. They read only a request's own fields."""


def _consistency() -> _Steps:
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
        (field("kv_dtype") == field("dtype")) | _is_fp8("kv_dtype"),
        "q is {dtype}, but k and v are {kv_dtype}; use one type, or an fp8 for k and v",
    )
    yield from COMBINATIONS
    yield Condition(
        (field("appended") == 0) | _has("k_new"), "appended is {appended}, but there is no k_new"
    )
    yield Condition(
        field("alignment") % maximum(*map(_element_bytes, MAIN)) == 0,
        "alignment is {alignment}; use a multiple of an element's size",
    )
    yield Condition(
        field("mask_alignment") % _element_bytes("mask") == 0,
        "mask_alignment is {mask_alignment}; use a multiple of an element's size",
    )


def _meaning() -> _Steps:
    causal, left, right = field("causal") != "", field("window_left"), field("window_right")
    yield Fact("is_banded", causal | (maximum(left, right) >= 0))
    yield Fact("is_bottom_right", field("causal") != "top_left")
    yield Fact("left", where(left < 0, MAX_SIZE * 2, left))
    yield Fact("right", where(causal, 0, where(right < 0, MAX_SIZE * 2, right)))
    yield Fact("is_capped", field("softcap") > 0)
    is_adjusted = field("is_capped") | _has(
        "mask", "alibi_slopes", "qq_bias", "q_descale", "k_descale"
    )
    yield Fact(
        "is_plain", (field("scale") > 2.0**-100) & (field("scale") < 2.0**100) & ~is_adjusted
    )


def _element_bytes(tensor: str) -> Term:
    if (tensor := primal(tensor)) in MAIN:
        name = {"q": "dtype", "out": "out_dtype"}.get(tensor, "kv_dtype")
        return where(field(name) == "fp32", 4, where(_is_fp8(name), 1, 2))
    size: Term = 1
    for dtype in OPTIONAL[tensor].dtypes:
        size = where(field(f"inputs.{tensor}") == dtype, stored_type(dtype).bytes, size)
    return size


_IS_INDEXED = _IS_PAGED | _has("cache_batch_idx")
_PAGES = ceil_div(field("seqlen_k"), maximum(field("page_size"), 1))
_PACKED_Q, _PACKED_K = _has("cu_seqlens_q"), _has("cu_seqlens_k") & ~_IS_PAGED
_PACKED = dict.fromkeys(("q", "out", "lse"), _PACKED_Q) | dict.fromkeys("kv", _PACKED_K)
_IS_BHSD = (field("layout") == "BHSD") & ~_PACKED_Q & ~_IS_PAGED


def _sizes(tensor: str) -> Mapping[str, Term]:
    """By default, each tensor is just large enough, and a cache has any entry that is named."""
    batch, queries, keys = field("batch"), field("seqlen_q"), field("seqlen_k")
    usual = {"b": batch, "q": queries, "h": field("nhead_q"), "g": field("nhead_k")}
    like_q, like_k = ({axis: field(f"{x}_size_{axis}") for axis in "b" + x} for x in "qk")
    entries = where(_IS_PAGED, batch * _PAGES, where(_PACKED_K, 1, batch))
    blocks = {x: ceil_div(field(f"seqlen_{x}"), maximum(field(f"block_{x}"), 1)) for x in "qk"}
    own: dict[str, Mapping[str, Term]] = {
        **dict.fromkeys(_BLOCKS, blocks),
        "q": {"b": where(_PACKED_Q, 1, batch), "q": where(_PACKED_Q, batch, 1) * queries},
        "k": {
            "b": where(_IS_INDEXED & (entries > 0), MAX_SIZE, entries),
            "k": where(_IS_PAGED, field("page_size"), where(_PACKED_K, batch, 1) * keys),
        },
        "v": {**like_k, "d": field("hdim_v")},
        "out": {**like_q, "d": field("hdim_v")},
        "lse": {"q": like_q["q"]},
        "cu_seqlens_q": {"b": batch + 1},
        "cu_seqlens_k": {"b": batch + 1},
        "block_table": {"k": _PAGES},
        "mask": {"k": keys},
        "qq_bias": {"k": queries},
        "k_new": {"k": field("appended")},
        "v_new": {"k": field("appended"), "d": field("hdim_v")},
        "rotary_cos": {"k": keys, "d": field("hdim_q") // 2},
        "rotary_sin": {axis: field(f"rotary_cos_size_{axis}") for axis in "kd"},
    }
    return {**usual, "d": field("hdim_q"), **own.get(tensor, {})}


def placement(tensor: str) -> _Steps:
    """By default it is dense. A main tensor that is not packed or paged is in the layout."""
    like = primal(tensor)
    axes, sizes = FORMS[like].axes, _sizes(like)
    for axis in axes:
        name, same = f"{tensor}_size_{axis}", field(f"{like}_size_{axis}")
        yield Input(name, default=sizes[axis], least=0) if like == tensor else Fact(name, same)

    def dense(order: str, axis: str) -> Term:
        inner = (field(f"{tensor}_size_{other}") for other in order.partition(axis)[2])
        return functools.reduce(operator.mul, inner, 1)

    for axis in axes:
        stride, packed = dense(axes, axis), _PACKED.get(like)
        if like in MAIN and packed is not None:
            stride = where(_IS_BHSD & ~packed, dense(f"b{axes[2]}{axes[1]}d", axis), stride)
        yield Input(f"{tensor}_stride_{axis}", default=stride)
        if axis == "b" and packed is not None:
            yield Fact(f"{tensor}_stride_b", where(packed, 0, field(f"{tensor}_stride_b")))


def _least_sizes(tensor: str) -> Mapping[str, Term]:
    """Its defaults, but for the axes along which only numbers on the device say what is used."""
    sizes, has_lengths = _sizes(tensor), _has("cu_seqlens_k", "seqused_k")
    is_open: dict[str, Mapping[str, Term]] = {
        "q": {"q": _PACKED_Q},
        "k": {"b": _IS_INDEXED, "k": has_lengths},
        "block_table": {"b": _has("cache_batch_idx"), "k": has_lengths},
        "block_indices": {"k": True},
        "qq_bias": dict.fromkeys("qk", True),
        "rotary_cos": {"d": True},
    }
    return {**sizes, **{x: where(c, 0, sizes[x]) for x, c in is_open.get(tensor, {}).items()}}


_BROADCAST = {
    **dict.fromkeys(("mask", *_BLOCKS), "bhq"),
    "alibi_slopes": "bh",
    **{f"{x}_descale": "bg" for x in "qkv"},
}


def _is_absent(tensor: str) -> Term:
    return primal(tensor) not in MAIN and ~_has(tensor)


def _coverage(tensor: str) -> _Steps:
    least = _least_sizes(tensor)
    for axis in FORMS[tensor].axes:
        size, stride = (f"{tensor}_{what}_{axis}" for what in ("size", "stride"))
        holds, reason = field(size) >= least[axis], f"{size} is {{{size}}}, too few for the problem"
        if axis in _BROADCAST.get(tensor, ""):
            holds, reason = holds | (field(stride) == 0), f"{reason}; to broadcast, make {stride} 0"
        yield Condition(where(_is_absent(tensor), True, holds), reason)


def distinctness(tensor: str) -> Condition:
    """Each axis steps past all that the others with no larger strides reach."""
    sizes, strides = (
        {axis: field(f"{tensor}_{what}_{axis}") for axis in FORMS[primal(tensor)].axes}
        for what in ("size", "stride")
    )
    sizes["b"] = where(_PACKED[primal(tensor)], 1, sizes["b"])
    steps = {axis: maximum(stride, 0 - stride) for axis, stride in strides.items()}

    def is_clear(axis: str) -> Expr:
        others = (other for other in steps if other != axis)
        reach = sum(where(steps[x] <= steps[axis], steps[x] * (sizes[x] - 1), 0) for x in others)
        return (sizes[axis] == 1) | (steps[axis] > reach)

    holds = (minimum(*sizes.values()) == 0) | _all(map(is_clear, steps))
    reason = f"{tensor} overlaps itself; set all its strides, or none"
    return Condition(where(_is_absent(tensor), True, holds), reason)


def _appending() -> _Steps:
    def given_new(holds: Expr, reason: str) -> Condition:
        return Condition(~_has("k_new") | holds, reason)

    yield given_new(
        ~_IS_BHSD & ~_has("cu_seqlens_q", "cu_seqlens_k"),
        "new keys need unpacked tensors in the layout BSHD",
    )
    yield given_new(~_has("k_descale", "v_descale"), "new keys need a cache that has no descales")
    yield given_new(
        _has("seqused_k") | (field("appended") <= field("seqlen_k")),
        "appended is {appended}, but seqlen_k, which counts the new keys too, is {seqlen_k}",
    )
    for tensor in ("k_new", "v_new"):
        yield given_new(
            _any(field(f"inputs.{tensor}") == field(dtype) for dtype in ("dtype", "kv_dtype")),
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
    aligned = where(
        alignment == VECTOR_BYTES, most, maximum(alignment // _element_bytes(tensor), 1)
    )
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
    size, keys = _element_bytes("mask"), field("mask_size_k")
    heads, queries = field("nhead_q") // field("nhead_k"), minimum(field("seqlen_q"), 1024)
    reach = 1.0 * head * (heads - 1) + 1.0 * query * queries
    is_near = (minimum(head, query) >= 0) & (reach * size < 2**30) & ((key == 1) | (keys <= 1))
    run = gcd(MASK_RUNS[-1], field("mask_alignment") // size, keys, batch, head, query)
    # A plan or a bundle that has not seen its masks takes any.
    is_seen = _has("mask") & (field("mask_alignment") > 0)
    return where(is_seen & is_near, where(field("window_left") < 0, run, 1), 0)


def _access() -> _Steps:
    yield Fact("mask_run", _mask_run())
    yield Fact("vector", gcd(8, *map(longest_access, MAIN)))
    can_double = (field("products") == "fp8") & (field("vector") == 8)
    doubled = gcd(*(longest_access(tensor, VECTOR_BYTES) for tensor in "qkv"))
    yield Fact("vector", where(can_double, doubled, field("vector")))
    steps = (field(f"{tensor}_stride_{axis}") for tensor in "kv" for axis in "kd")
    yield Fact("is_near", _all((step >= 0) & (step < 2**20) for step in steps))
    starts_on_a_page = (field("window_left") < 0) & ~_has("cache_leftpad")
    yield Fact("is_mappable", _all(map(is_mappable, MAIN)) & (~_IS_PAGED | starts_on_a_page))
    yield Condition(
        (field("block_table_stride_k") == 1) | (field("block_table_size_k") <= 1),
        "block_table_stride_k is {block_table_stride_k}; a sequence's pages must be neighbours",
    )
    for tensor in "kv":
        is_page = ~_IS_PAGED | (field(f"{tensor}_size_k") == field("page_size"))
        yield Condition(is_page, f"{tensor}_size_k is not the page_size of {{page_size}}")
    for tensor, head in {"q": "hdim_q", "k": "hdim_q", "v": "hdim_v", "out": "hdim_v"}.items():
        is_head = field(f"{tensor}_size_d") == field(head)
        yield Condition(is_head, f"{tensor}_size_d is not the {head} of {{{head}}}")


PROBLEM = Problem(
    [
        *_fields(),
        *_consistency(),
        *_meaning(),
        *(step for tensor in FORMS for step in placement(tensor)),
        *_access(),
        *(step for tensor in FORMS for step in _coverage(tensor)),
        *map(distinctness, ("out", "lse")),
        *_appending(),
    ],
    alignments={
        **{x: field("alignment") if x in MAIN else _element_bytes(x) for x in FORMS},
        "mask": maximum(field("mask_run"), 1) * _element_bytes("mask"),
    },
)

_MODELS = {"dtype": ("fp16", "bf16"), "hdim_q": (64, 128), "nhead_q": (32,), "nhead_k": (32, 8, 4)}
_PAGED = {"page_size": (16,), "inputs": ("block_table,cu_seqlens_q,seqused_k",)}

SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {**_MODELS, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "batch": (1, 512), "seqlen_q": (1,), "seqlen_k": (8192,)},
)
