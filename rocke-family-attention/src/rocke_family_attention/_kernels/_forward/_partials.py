"""The workspace of a split: each part's running softmax, as it stood after its last key.

A log-sum-exp would not do for the peak and the total. Beside a mask of -1e9, it has no digits left
for the total.
"""

from __future__ import annotations

from rocke.expr import Expr, Term, field
from rocke.ir import f32, i64
from rocke.lang import Value
from rocke.tile import TensorView
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._varlen import all_rows
from rocke_family_attention._spec._forward import AttentionSpec


def workspace_bytes(spec: AttentionSpec, splits: Term) -> Expr:
    rows = all_rows(spec, "q") * field("nhead_q") * splits
    return rows * (field("hdim_v") + 2) * f32.bytes


def partials(sequence: Sequence) -> tuple[TensorView, TensorView, TensorView]:
    """One sequence's peaks, totals and outputs, over its queries, all the heads and the splits."""
    parameters = sequence.parameters
    heads, features, splits = (parameters.fact(x).to(i64) for x in ("nhead_q", "hdim_v", "splits"))
    rows, base = parameters.fact("all_rows_q", i64) * heads * splits, parameters.scratch("partials")
    first = sequence.among_all("q") * heads * splits
    extents = {"q": sequence.queries, "h": None, "split": None}
    strides: dict[str, Value | int] = {"q": heads * splits, "h": splits, "split": 1}
    peaks, totals = (
        TensorView(base + (rows * part + first) * f32.bytes, f32, extents, strides)
        for part in (0, 1)
    )
    outputs = TensorView(
        base + (rows * 2 + first * features) * f32.bytes,
        f32,
        {**extents, "dv": features},
        {**{axis: features * stride for axis, stride in strides.items()}, "dv": 1},
    )
    return peaks, totals, outputs
