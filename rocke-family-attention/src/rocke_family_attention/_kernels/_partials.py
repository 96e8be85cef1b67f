"""The workspace of a split, in which each part leaves its results for a kernel that merges them.

A part of the keys leaves its online softmax, as it stood after its last key. A log-sum-exp would
not do for `row_max` and `row_sum`: beside a mask of -1e9, it has no digits left for the sum.

In the backward pass, a part of a group's heads leaves its dk and dv, after the statistics.
"""

from __future__ import annotations

from rocke.ir import f32, i64
from rocke.lang import Value
from rocke.tile import TensorView
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._backward import BackwardSpec


def partials(sequence: Sequence, vector: int) -> tuple[TensorView, TensorView, TensorView]:
    """One sequence's maxima, sums and outputs, over its queries, all the heads and the splits."""
    parameters = sequence.parameters
    heads, features, splits = (parameters.fact(x).to(i64) for x in ("nhead_q", "hdim_v", "splits"))
    rows, base = parameters.fact("all_rows_q", i64) * heads * splits, parameters.scratch("partials")
    first = sequence.among_all("q") * heads * splits
    extents = {"q": sequence.queries, "h": None, "split": None}
    strides: dict[str, Value | int] = {"q": heads * splits, "h": splits, "split": 1}
    maxima, row_sums = (
        TensorView(base + (rows * (features + part) + first) * f32.bytes, f32, extents, strides)
        for part in (0, 1)
    )
    outputs = TensorView(  # They come first, so that their rows are aligned as the result's are.
        base + first * features * f32.bytes,
        f32,
        {**extents, "dv": features},
        {**{axis: features * stride for axis, stride in strides.items()}, "dv": 1},
        width=min(vector, 4),
    )
    return maxima, row_sums, outputs


def gradient_partials(sequence: Sequence, spec: BackwardSpec, features: str) -> TensorView:
    """One sequence's dk or dv under its KV head, over the splits, its keys, and `d` or `dv`."""
    parameters, width = sequence.parameters, spec.tile_d + spec.tile_dv
    keys = parameters.fact("all_rows_k", i64)
    first = sequence.kv_head.to(i64) * spec.splits * keys + sequence.among_all("k")
    skipped, count = (0, spec.tile_d) if features == "d" else (spec.tile_d, spec.tile_dv)
    base = parameters.scratch("partials") + (first * width + skipped) * f32.bytes
    strides: dict[str, Value | int] = {"split": keys * width, "k": width, features: 1}
    extents: dict[str, Value | int | None] = {"split": None, "k": sequence.keys, features: count}
    return TensorView(base, f32, extents, strides, features, width=4)
