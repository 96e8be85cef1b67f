"""Quantising by rows or by groups in them, with scales that are given or found."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, f32, i8, i32, maximum, rint
from rocke.expr import Condition, where
from rocke.family import Binding, DType, In, Int, Option, Out, Size, family
from rocke.rows import (
    CODES,
    QuantisedRows,
    Rows,
    RowTiling,
    codes_of,
    quantised_reference,
    quotient,
    store_quantised,
)
from rocke_family_norm._quantise._binding import bind_codes, smoothed

_FLATTEST = 2.0**-20
"""A row's range counts as at least this share of its size, so that its zero point fits int32."""


class QuantiseRequest(QuantisedRows, arguments="x"):
    """Quantises rows to fp8 or int8, with a scale for each row or for each group in it."""

    out_dtype = DType(CODES, option=True, help="Of the codes")
    num_token_padding = Int(0, at_least=0, help="A call's result has at least so many rows")
    whole_groups = Option(bool)
    flat_scales = Option(bool)
    asymmetric = Option(bool)
    tokens = Size(QuantisedRows.rows, help="The input's rows. The others are taken as zeros")
    x = In("*tokens col", dtype=QuantisedRows.dtype)
    out = Out("... col", dtype=out_dtype)
    azp = In("... 1", dtype="int32", optional=True, broadcast=True, vectors=False)
    azps = Out("... 1", dtype="int32", optional=True, whole=True, vectors=False)
    _is_plain = ~(QuantisedRows.scale_ub.is_given | (QuantisedRows.use_ue8m0 == 1))
    has_whole_rows = Condition(
        ~(azp.is_given | azps.is_given)
        | ((out_dtype == "int8") & (QuantisedRows.group_size == 0) & _is_plain),
        "a zero point is for whole rows of int8, with no scale_ub or use_ue8m0",
    )
    has_pair = Condition(
        (QuantisedRows.scale.is_given | ~azp.is_given)
        & ~(QuantisedRows.scale.is_given & azps.is_given),
        "give both scale and azp, or else neither, so that both are found",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """A given scale with several columns is for so many groups."""
        *lead, width = bind_codes(call)
        rows = call.sizes["rows"] = (
            (math.prod(lead),) if call.given.get("flat_scales") else (*lead,)
        )
        if "scale" in call.given and len(shape := call.array("scale").shape) > 1 and shape[-1] > 1:
            if "group_size" not in call.fields and width % shape[-1]:
                raise ArgumentError(f"scale has {shape[-1]} columns, which do not divide {width}")
            group = call.fields.setdefault("group_size", int(width // shape[-1]))
            if group not in cls.group_size.values:
                raise ArgumentError(
                    f"scale has a column for each {group} of a row; its groups must be a power of "
                    "two from 16 to 256, or else whole rows"
                )
        group = call.fields.get("group_size")
        call.sizes["groups"] = groups = (width + group - 1) // group if group else 1
        if "scale" not in call.given:
            by_columns = bool(call.given.get("column_major_scales") and rows)
            call.result("scales", (*rows, groups), "fp32", transposed=by_columns)
            if call.given.get("asymmetric"):
                call.result("azps", (*rows, 1), "int32")
        call.sizes["size_1"] = 1


quantise = family("quantise", QuantiseRequest, RowTiling, is_pure=True)


@quantise.kernel
def kernel(
    x: Tensor, azp: Tensor | None, azps: Tensor | None, config: RowTiling, **others: Any
) -> None:
    out, scale, scales = others["out"], others["scale"], others["scales"]
    for row, col in (rows := Rows(config)):
        if not (azp or azps):  # As in vLLM, only a given scale of fp8 is inverted first.
            divides = not scale or out.dtype == i8
            store_quantised(rows, (row, col), x[row, col], divides=divides, **others)
            continue
        values = smoothed(x[row, col], others["smooth"], col)
        if azps:
            own = values.max("col"), -values.min("col")
            high, depth = rows.reduce(own, lambda a, b: tuple(map(maximum, a, b)))
            least = maximum(abs(high) * _FLATTEST, others["least_amax"])
            scales[row, 0] = factor = maximum(high + depth, least) / 255
            azps[row, 0] = zero = rint(depth / factor - 128).to(i32)
        elif azp:
            factor, zero = scale[row, 0], azp[row, 0]
        out[row, col] = codes_of(rint(quotient(values, factor)) + zero.to(f32), i8)


@quantise.candidate
def by_length(problem: type[QuantiseRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if its scale depends on all of it, and otherwise takes tiles."""
    row, group = (problem.col, problem.x.itemsize), problem.group_size
    held, tiled = RowTiling.holding(*row, target), RowTiling.tiling(*row, group=group, elements=32)
    is_local = (group > 0) | problem.scale.is_given
    fields = RowTiling.choices()
    return RowTiling(**{x: where(is_local, getattr(tiled, x), getattr(held, x)) for x in fields})


@quantise.reference(
    cases=[
        QuantiseRequest(
            rows=5,
            tokens=3,
            num_token_padding=5,
            col=33,
            out_dtype="bf8_fnuz",
            inputs="scales,scale_ub",
        ),
        QuantiseRequest(
            rows=3, col=100, dtype="fp32", out_dtype="int8", inputs="scales,azps,smooth"
        ),
        QuantiseRequest(rows=8, col=4096, dtype="bf16", group_size=128, inputs="scales"),
    ]
)
def reference(x: Any, rows: int, inputs: str, azp: Any, **others: Any) -> Any:
    x = np.pad(x, [(0, rows - len(x)), (0, 0)])
    if "azp" not in inputs:
        return *quantised_reference(x, **others), None
    x, scale = x * others.get("smooth", 1), others.get("scale")
    if azp is None:
        high, low = x.max(1, keepdims=True), x.min(1, keepdims=True)
        scale = np.maximum(high - low, abs(high) * _FLATTEST).clip(others["least_amax"]) / 255
        azp = np.rint(-128 - low / scale)
    return (x / scale + azp).clip(-128, 127), scale, azp
