"""The workspace of a split: dk and dv in fp32, as summed over each part of a group's heads.

It follows the statistics, at the kernels' argument `partials_offset`.
"""

from __future__ import annotations

from rocke.expr import Expr, field
from rocke.ir import f32, i64
from rocke.lang import Value
from rocke.tile import TensorView
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._varlen import all_rows
from rocke_family_attention._spec._backward import BackwardSpec

_VECTOR = 4


def workspace_bytes(spec: BackwardSpec) -> Expr:
    rows = all_rows(spec.forward, "k") * field("nhead_k") * spec.splits
    return rows * (spec.tile_d + spec.tile_dv) * f32.bytes


def partials(sequence: Sequence, spec: BackwardSpec, features: str) -> TensorView:
    """Of one sequence under its KV head: over the splits, its keys, and `d` or `dv`."""
    parameters, width = sequence.parameters, spec.tile_d + spec.tile_dv
    keys = parameters.fact("all_rows_k", i64)
    first = sequence.kv_head.to(i64) * spec.splits * keys + sequence.among_all("k")
    skipped, count = (0, spec.tile_d) if features == "d" else (spec.tile_d, spec.tile_dv)
    base = parameters.scratch("partials") + (first * width + skipped) * f32.bytes
    strides: dict[str, Value | int] = {"split": keys * width, "k": width, features: 1}
    extents: dict[str, Value | int | None] = {"split": None, "k": sequence.keys, features: count}
    return TensorView(base, f32, extents, strides, features, _VECTOR)
