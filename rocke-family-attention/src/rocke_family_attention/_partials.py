"""The workspace of a split: each part's running softmax, as it stood after its last key.

A log-sum-exp would not do for the peak and the total. Beside a mask of -1e9, it has no digits left
for the total.
"""

from __future__ import annotations

from rocke.expr import Expr, field
from rocke.ir import f32, i64
from rocke.lang import Value, minimum
from rocke.tile import TensorView
from rocke_family_attention._sequence import Sequence


def workspace_bytes(splits: int) -> Expr:
    rows = field("batch") * field("seqlen_q") * field("nhead_q") * splits
    return rows * (field("hdim_v") + 2) * f32.bytes


def partials(sequence: Sequence) -> tuple[TensorView, TensorView, TensorView]:
    """One sequence's peaks, totals and outputs, over its queries, all the heads and the splits."""
    parameters, splits = sequence.parameters, sequence.parameters.spec.splits
    names = ("batch", "seqlen_q", "nhead_q", "hdim_v")
    batch, queries, heads, features = (parameters.fact(name).to(i64) for name in names)
    rows, base = queries * heads * splits, parameters.scratch("partials")
    first = sequence.batch.to(i64) * rows
    extents = {"q": minimum(sequence.queries.to(i64), queries), "h": None, "split": None}
    strides: dict[str, Value | int] = {"q": heads * splits, "h": splits, "split": 1}
    peaks, totals = (
        TensorView(base + (batch * rows * part + first) * f32.bytes, f32, extents, strides)
        for part in (0, 1)
    )
    outputs = TensorView(
        base + (batch * rows * 2 + first * features) * f32.bytes,
        f32,
        {**extents, "dv": features},
        {**{axis: features * stride for axis, stride in strides.items()}, "dv": 1},
    )
    return peaks, totals, outputs
