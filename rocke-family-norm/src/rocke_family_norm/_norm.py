"""RMSNorm and LayerNorm, with a residual, a gate, saved statistics and a quantised result."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, f32, rsqrt
from rocke.expr import Condition, ceil_div, where
from rocke.family import Binding, DType, Flag, Float, In, Option, Out, Word, family
from rocke.parts import silu
from rocke.rows import FLOATS, QuantisedRows, Rows, RowTiling, quantised_reference, store_quantised


class NormRequest(QuantisedRows, arguments="x weight bias"):
    """RMSNorm and LayerNorm along the last axis."""

    kind = Word(("rms", "layer"), help="rms or layer")
    eps = Float(1e-6, at_least=0)
    add_unit_offset = Flag(False, help="Multiply by 1 + weight")
    norm_before_gate = Flag(True, help="Whether silu(gate) multiplies the result, or else x")
    return_statistics = Option(bool)
    weight_dtype = DType(FLOATS, QuantisedRows.dtype)
    residual_dtype = DType(FLOATS, QuantisedRows.dtype)
    x = In("... col", dtype=QuantisedRows.dtype)
    weight = In("col", dtype=weight_dtype, optional=True)
    bias = In("col", dtype=weight_dtype, optional=True)
    residual = In("... col", dtype=residual_dtype, optional=True)
    gate = In("... col", dtype=QuantisedRows.dtype, optional=True)
    out = Out("... col", dtype=QuantisedRows.out_dtype, in_place=("x",))
    residual_out = Out("... col", dtype=residual_dtype, optional=True, in_place=("residual",))
    mean = Out("...", dtype="fp32", optional=True, vectors=False)
    rstd = Out("...", dtype="fp32", optional=True, vectors=False)
    has_mean = Condition((kind == "layer") | ~mean.is_given, "RMSNorm has no mean to save")

    @classmethod
    def arrange(cls, call: Binding) -> None:
        shape = call.place("x").shape
        super().arrange(call)
        if "residual" in call.given and not (
            call.planned and "residual_out" not in call.planned.inputs
        ):
            call.result("residual_out", shape, call.place("residual").dtype)
        if call.given.get("return_statistics"):
            for name in ("mean", "rstd")[call.fields.get("kind") != "layer" :]:
                call.result(name, shape[:-1], "fp32")


norm = family("norm", NormRequest, RowTiling, is_pure=True)


@norm.kernel
def kernel(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    gate: Tensor | None, residual_out: Tensor | None, mean: Tensor | None, rstd: Tensor | None,
    kind: str, eps: Tile, add_unit_offset: bool, norm_before_gate: bool, config: RowTiling,
    **others: Any,
) -> None:  # fmt: skip
    for row, col in (rows := Rows(config)):
        h = x[row, col].to(f32) + residual[row, col] if residual else x[row, col].to(f32)
        if residual_out:
            residual_out[row, col] = h
        if gate and not norm_before_gate:
            h *= silu(gate[row, col].to(f32))
        # Where registers allow, the weight is on its way during the exchange.
        gain = (
            weight[col] if weight and not bias and config.block * config.cluster <= 8192 else None
        )
        centre, variance = rows.moments(h) if kind == "layer" else (0, rows.mean(h * h))
        h = (h - centre if kind == "layer" else h) * (factor := rsqrt(variance + eps))
        if mean:
            mean[row] = centre
        if rstd:
            rstd[row] = factor
        if weight:
            gain = weight[col] if gain is None else gain
            h *= gain.to(f32) + 1 if add_unit_offset else gain
        if bias:
            h += bias[col]
        if gate and norm_before_gate:
            h *= silu(gate[row, col].to(f32))
        store_quantised(rows, (row, col), h, **others)


@norm.candidate
def by_length(problem: type[NormRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits."""
    # With a bias to load too, one large workgroup beats a cluster of two.
    lanes = where((problem.kind == "layer") & (ceil_div(problem.col, 16384) == 2), 512, 256)
    return RowTiling.holding(
        problem.col, problem.x.itemsize, target, group=problem.group_size, lanes=lanes
    )


@norm.reference(
    cases=[
        NormRequest(rows=3, col=1000, dtype="fp32", kind="layer", inputs="weight,bias,mean,rstd"),
        NormRequest(rows=2, col=33, dtype="bf16", out_dtype="int8", inputs="smooth,scale"),
        NormRequest(rows=70, col=8, add_unit_offset=True, inputs="weight,gate,rstd"),
        NormRequest(
            rows=1, col=140_000, kind="layer", out_dtype="fp8_fnuz",
            inputs="residual,residual_out,scales,scale_ub,mean",
        ),
        NormRequest(
            rows=2, col=20_000, norm_before_gate=False, weight_dtype="fp32", inputs="weight,gate"
        ),
        NormRequest(rows=9, col=384, out_dtype="fp8", group_size=128, inputs="weight,scales"),
        NormRequest(rows=8, col=4096, dtype="bf16", inputs="weight"),
    ]
)  # fmt: skip
def reference(
    x: Any, kind: str, eps: float, add_unit_offset: bool, norm_before_gate: bool,
    weight: Any = None, bias: Any = 0, residual: Any = 0, gate: Any = None, **others: Any,
) -> Any:  # fmt: skip
    gating = 1 if gate is None else gate / (1 + np.exp(-gate))
    h = (x + residual) * (1 if norm_before_gate else gating)
    mean = h.mean(1, keepdims=True) * (kind == "layer")
    rstd = (((h - mean) ** 2).mean(1, keepdims=True) + eps) ** -0.5
    y = (h - mean) * rstd * (1 if weight is None else weight + add_unit_offset) + bias
    out, scales = quantised_reference(y * (gating if norm_before_gate else 1), **others)
    return out, scales, x + residual, mean[:, 0], rstd[:, 0]
