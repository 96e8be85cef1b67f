"""Quantising to MXFP8 and MXFP4: a power of two scales each 32 neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, e8m0, f32, fp4, i32, u8
from rocke.expr import Condition
from rocke.family import Binding, DType, Flag, In, Option, Out, Signature, family
from rocke.parts import largest, mx_scale
from rocke.plugin import dtype_name
from rocke.rows import FLOATS, Rows, RowTiling, codes_of, positive
from rocke_family_norm._quantise._binding import smoothed

_BLOCK = 32
_FP4 = dtype_name("fp4")


class QuantiseMxRequest(Signature, arguments="x"):
    """Quantises to MXFP8 or MXFP4."""

    out_dtype = DType(("fp8", "bf8", "fp4"), option=True, help="Of the codes")
    scale_dtype = DType(("e8m0", "uint8"), option=True, help="Either holds the same bytes")
    round_up = Flag(False, help="Take the least scale that clamps nothing, and not OCP's")
    column_major_scales = Option(bool)
    x = In("... col", dtypes=FLOATS)
    smooth = In("col", dtype="fp32", optional=True, random=positive)
    out = Out("... col", dtype=out_dtype, optional=True)
    pairs = Out("... col", dtype=fp4, optional=True, whole=True)
    scales = Out("... col/32", dtype=scale_dtype, whole=True)
    has_codes = Condition(
        (pairs.is_given == (out_dtype == _FP4)) & (pairs.is_given != out.is_given),
        "codes of fp4 go to pairs, and any others to out",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        if not call.array("x").shape:
            raise ArgumentError("x has no axes; it needs one to quantise along")
        *rows, width = call.place("x").shape
        dtype = call.fields.get("out_dtype") or (_FP4 if "pairs" in call.given else "fp8")
        name, count = ("pairs", (width + 1) // 2) if dtype == _FP4 else ("out", width)
        call.result(name, (*rows, count), dtype)
        call.fields.setdefault("out_dtype", dtype)
        by_columns = bool(call.given.get("column_major_scales") and rows)
        shape = (*rows, (width + _BLOCK - 1) // _BLOCK)
        call.result("scales", shape, call.fields.get("scale_dtype", "e8m0"), transposed=by_columns)


quantise_mx = family("quantise_mx", QuantiseMxRequest, RowTiling, is_pure=True)


@quantise_mx.kernel
def kernel(
    x: Tensor, smooth: Tensor | None, out: Tensor | None, pairs: Tensor | None, scales: Tensor,
    round_up: bool, config: RowTiling,
) -> None:  # fmt: skip
    if not (codes := out or pairs):
        return
    for row, col in Rows(config):
        blocks = smoothed(x[row, col], smooth, col).filled(0).split("col", i=_BLOCK)
        # As integers, NaN is the largest, so a block that has one gets a scale of NaN.
        amax = (blocks.bitcast(i32) & 0x7FFFFFFF).max("i").bitcast(f32)
        scale = mx_scale(amax, codes.dtype, round_up=round_up)
        inverse = (254 - scale.bitcast(u8).to(i32) << 23).bitcast(f32)
        scaled = (blocks * inverse).merge("col", "i")
        codes[row, col] = scaled if pairs else codes_of(scaled, codes.dtype)
        scales[row, col] = scale if scales.dtype == e8m0 else scale.bitcast(scales.dtype)


@quantise_mx.candidate
def tiled(problem: type[QuantiseMxRequest], target: Any) -> RowTiling:
    """Each tile has a workgroup of its own."""
    return RowTiling.tiling(problem.x.size("col"), problem.x.itemsize, group=_BLOCK, elements=48)


@quantise_mx.reference(
    cases=[
        QuantiseMxRequest(rows=3, col=70, out_dtype="fp4", round_up=True, inputs="pairs,smooth"),
        QuantiseMxRequest(rows=8, col=4096, dtype="bf16", inputs="out"),
    ]
)
def reference(x: Any, out_dtype: str, scale_dtype: str, round_up: bool, smooth: Any = 1) -> Any:
    x, limit = x * smooth, largest(out_dtype)
    amax = np.maximum.reduceat(abs(x), np.arange(0, x.shape[1], _BLOCK), 1).clip(2.0**-200)
    floor = np.floor(np.log2(amax)) - np.floor(np.log2(limit))
    powers = (np.ceil(np.log2(amax / limit)) if round_up else floor).clip(-127)
    codes = (x / np.exp2(powers).repeat(_BLOCK, 1)[:, : x.shape[1]]).clip(-limit, limit)
    return codes, codes, powers + 127 if scale_dtype == "uint8" else np.exp2(powers)
