"""Each tensor's sizes and strides, as inputs of a problem: their defaults, and their checks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum, where
from rocke.plugin import Fact, Input
from rocke_family_attention._facts import (
    IS_BHSD,
    IS_INDEXED,
    IS_PAGED,
    MAX_SIZE,
    PACKED,
    PACKED_K,
    PACKED_Q,
    PAGES,
    Steps,
    all_of,
    has,
)
from rocke_family_attention._tensors import (
    FORMS,
    MAIN,
    primal,
)

BLOCK_TABLES = ("block_mask", "block_indices", "block_counts")


def _sizes(tensor: str) -> Mapping[str, Term]:
    """By default, each tensor is just large enough, and a cache has any entry that is named."""
    batch, queries, keys = field("batch"), field("seqlen_q"), field("seqlen_k")
    usual = {"b": batch, "q": queries, "h": field("nhead_q"), "g": field("nhead_k")}
    like_q, like_k = ({axis: field(f"{x}_size_{axis}") for axis in "b" + x} for x in "qk")
    entries = where(IS_PAGED, batch * PAGES, where(PACKED_K, 1, batch))
    blocks = {x: ceil_div(field(f"seqlen_{x}"), maximum(field(f"block_{x}"), 1)) for x in "qk"}
    own: dict[str, Mapping[str, Term]] = {
        **dict.fromkeys(BLOCK_TABLES, blocks),
        "q": {"b": where(PACKED_Q, 1, batch), "q": where(PACKED_Q, batch, 1) * queries},
        "k": {
            "b": where(IS_INDEXED & (entries > 0), MAX_SIZE, entries),
            "k": where(IS_PAGED, field("page_size"), where(PACKED_K, batch, 1) * keys),
        },
        "v": {**like_k, "d": field("hdim_v")},
        "out": {**like_q, "d": field("hdim_v")},
        "lse": {"q": like_q["q"]},
        "cu_seqlens_q": {"b": batch + 1},
        "cu_seqlens_k": {"b": batch + 1},
        "block_table": {"b": where(has("cache_batch_idx"), MAX_SIZE, batch), "k": PAGES},
        "mask": {"k": keys},
        "qq_bias": {"k": queries},
        "k_new": {"k": field("appended")},
        "v_new": {"k": field("appended"), "d": field("hdim_v")},
        "rotary_cos": {"k": keys, "d": field("hdim_q") // 2},
        "rotary_sin": {axis: field(f"rotary_cos_size_{axis}") for axis in "kd"},
    }
    return {**usual, "d": field("hdim_q"), **own.get(tensor, {})}


def placement(tensor: str) -> Steps:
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
        stride, packed = dense(axes, axis), PACKED.get(like)
        if like in MAIN and packed is not None:
            stride = where(IS_BHSD & ~packed, dense(f"b{axes[2]}{axes[1]}d", axis), stride)
        yield Input(f"{tensor}_stride_{axis}", default=stride)
        if axis == "b" and packed is not None:
            yield Fact(f"{tensor}_stride_b", where(packed, 0, field(f"{tensor}_stride_b")))


def _least_sizes(tensor: str) -> Mapping[str, Term]:
    """Its defaults, but for the axes along which only numbers on the device say what is used."""
    sizes, has_lengths = _sizes(tensor), has("cu_seqlens_k", "seqused_k")
    is_open: dict[str, Mapping[str, Term]] = {
        "q": {"q": PACKED_Q},
        "k": {"b": IS_INDEXED, "k": has_lengths},
        "block_table": {"b": has("cache_batch_idx"), "k": has_lengths},
        "block_indices": {"k": True},
        "qq_bias": dict.fromkeys("qk", True),
        "rotary_cos": {"d": True},
    }
    return {**sizes, **{x: where(c, 0, sizes[x]) for x, c in is_open.get(tensor, {}).items()}}


_BROADCAST = {
    **dict.fromkeys(("mask", *BLOCK_TABLES), "bhq"),
    "alibi_slopes": "bh",
    **{f"{x}_descale": "bg" for x in "qkv"},
}


def _is_absent(tensor: str) -> Term:
    return primal(tensor) not in MAIN and ~has(tensor)


def coverage(tensor: str) -> Steps:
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
    sizes["b"] = where(PACKED[primal(tensor)], 1, sizes["b"])
    steps = {axis: maximum(stride, 0 - stride) for axis, stride in strides.items()}

    def is_clear(axis: str) -> Expr:
        others = (other for other in steps if other != axis)
        reach = sum(where(steps[x] <= steps[axis], steps[x] * (sizes[x] - 1), 0) for x in others)
        return (sizes[axis] == 1) | (steps[axis] > reach)

    holds = (minimum(*sizes.values()) == 0) | all_of(map(is_clear, steps))
    reason = f"{tensor} overlaps itself; set all its strides, or none"
    return Condition(where(_is_absent(tensor), True, holds), reason)


def cleared_rows(side: str) -> Steps:
    """A packed tensor's default size is only an upper bound, so it cannot say what to clear.

    A total bounds the accesses too. The default strides have been worked out, and do not change.
    """
    total, size = f"total_{side}", f"{side}_size_{side}"
    yield Input(total, default=0, least=0)
    yield Condition(field(total) <= field(size), f"{total} exceeds {size}; set that too")
    yield Fact(size, where(PACKED[side] & (field(total) > 0), field(total), field(size)))
