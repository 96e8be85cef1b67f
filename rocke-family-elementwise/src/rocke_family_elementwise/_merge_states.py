"""Merges the results of attention over two sets of keys."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, exp, f32, isinf, log, maximum, reciprocal, where
from rocke.expr import Condition
from rocke.family import DType, In, Int, Out, Size, family, is_one_of
from rocke.parts import largest, quantise
from rocke.rows import FLOATS
from rocke_family_elementwise._heads import MOST_HEADS, Head, Heads, HeadTiling
from rocke_family_elementwise._paged_cache import FP8, random_scales

_AXES = "tokens heads head_size"


class MergeStatesRequest(Heads):
    """Merges two results of attention, weighted by the softmax of their log-sum-exps."""

    heads = Size(at_most=MOST_HEADS)
    out_dtype = DType((*FLOATS, *FP8), Heads.dtype, help="Of the output")
    prefill_tokens_with_context = Int(
        2**30, at_least=0, at_most=2**30, help="Later tokens have an empty prefix"
    )
    prefix_output = In(_AXES, dtype=Heads.dtype)
    prefix_lse = In("heads tokens", dtype="fp32", vectors=False)
    suffix_output = In(_AXES, dtype=Heads.dtype)
    suffix_lse = In("heads tokens", dtype="fp32", vectors=False)
    output = Out(_AXES, dtype=out_dtype, whole=True, in_place=("prefix_output", "suffix_output"))
    output_lse = Out(
        "heads tokens", dtype="fp32", optional=True, whole=True, vectors=False,
        in_place=("prefix_lse", "suffix_lse"),
    )  # fmt: skip
    output_scale = In("", dtype="fp32", optional=True, broadcast=True, random=random_scales)
    has_codes = Condition(
        is_one_of(out_dtype, FP8) == output_scale.is_given,
        "output is {out_dtype}; pass output_scale if that is fp8, and only then",
    )


merge_states = family("merge_states", MergeStatesRequest, HeadTiling, is_pure=True)


@merge_states.kernel
def kernel(
    prefix_output: Tensor, prefix_lse: Tensor, suffix_output: Tensor, suffix_lse: Tensor,
    output: Tensor, output_lse: Tensor | None, output_scale: Tile | None, heads: Tile,
    prefill_tokens_with_context: Tile, head_size: int, config: HeadTiling,
) -> None:  # fmt: skip
    head = Head(config, prefix_output.dtype, head_size)
    token, own = head.locate(*head.grid("heads"), heads)
    (prefix,), (suffix,) = (
        head.load(prefix_output, token, own),
        head.load(suffix_output, token, own),
    )
    first, second = prefix_lse[own, token], suffix_lse[own, token]
    lacks = isinf(first) | (token >= prefill_tokens_with_context), isinf(second)
    first, second = where(lacks[0], -math.inf, first), where(lacks[1], -math.inf, second)
    row_max = where(is_empty := lacks[0] & lacks[1], 0, maximum(first, second))
    first, second = exp(first - row_max), exp(second - row_max)
    gain = where(is_empty, 0, reciprocal(first + second))
    merged = where(lacks[0], 0, prefix.to(f32)) * (first * gain)
    merged += where(lacks[1], 0, suffix.to(f32)) * (second * gain)
    if output_scale is not None:
        merged = quantise(merged, output_scale, output.dtype)
    head.store(output, (token, own), [merged])
    if output_lse:
        output_lse[own, token] = row_max + log(first + second)


@merge_states.candidate
def by_heads(problem: type[MergeStatesRequest], target: Any) -> HeadTiling:
    """Takes tiles of whole heads."""
    return HeadTiling.usual(problem.head_size)


@merge_states.reference(
    cases=[
        MergeStatesRequest(
            tokens=7, heads=3, head_size=5, out_dtype="fp8", prefill_tokens_with_context=4,
            inputs="output_scale",
        ),
        MergeStatesRequest(tokens=19, heads=2, head_size=128, dtype="bf16", inputs="output_lse"),
    ]
)  # fmt: skip
def reference(
    prefix_output: Any, prefix_lse: Any, suffix_output: Any, suffix_lse: Any, output_scale: Any,
    prefill_tokens_with_context: int, out_dtype: str,
) -> Any:  # fmt: skip
    prefix_lse[:, prefill_tokens_with_context:] = -np.inf
    sides = np.stack([prefix_lse, suffix_lse])
    is_empty = np.isinf(sides)
    lse = np.logaddexp(*np.where(is_empty, -np.inf, sides))
    weights = np.exp(np.where(is_empty, 0, sides) - np.where(is_empty, np.inf, lse))
    outputs = np.where(is_empty.mT[..., None], 0, [prefix_output, suffix_output])
    merged = (weights.mT[..., None] * outputs).sum(0)
    if output_scale is not None:
        merged = np.clip(merged / output_scale, -largest(out_dtype), largest(out_dtype))
    return merged, lse
