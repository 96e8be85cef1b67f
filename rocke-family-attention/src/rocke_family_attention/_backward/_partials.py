"""The workspace of a split: dk and dv in fp32, as summed over each part of a group's heads.

It follows the statistics, at the kernels' argument `partials_offset`.
"""

from __future__ import annotations

from rocke.expr import Expr, field
from rocke.ir import f32, i64
from rocke.lang import Value, minimum
from rocke.tile import TensorView
from rocke_family_attention._backward._spec import BackwardSpec
from rocke_family_attention._sequence import Sequence

_VECTOR = 4


def workspace_bytes(spec: BackwardSpec) -> Expr:
    rows = field("batch") * field("nhead_k") * field("seqlen_k") * spec.splits
    return rows * (spec.tile_d + spec.tile_dv) * f32.bytes


def partials(sequence: Sequence, spec: BackwardSpec, features: str) -> TensorView:
    """Of one sequence under its KV head: over the splits, its keys, and `d` or `dv`."""
    parameters, width = sequence.parameters, spec.tile_d + spec.tile_dv
    heads, keys = (parameters.fact(name).to(i64) for name in ("nhead_k", "seqlen_k"))
    first = (sequence.batch.to(i64) * heads + sequence.kv_head.to(i64)) * spec.splits * keys
    skipped, count = (0, spec.tile_d) if features == "d" else (spec.tile_d, spec.tile_dv)
    base = parameters.scratch("partials") + (first * width + skipped) * f32.bytes
    own = minimum(sequence.keys.to(i64), keys)
    strides: dict[str, Value | int] = {"split": keys * width, "k": width, features: 1}
    extents: dict[str, Value | int | None] = {"split": None, "k": own, features: count}
    return TensorView(base, f32, extents, strides, features, _VECTOR)
