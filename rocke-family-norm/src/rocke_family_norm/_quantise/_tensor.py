"""Quantising with one scale for the whole tensor, which a first kernel finds."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, f32, i32
from rocke.family import Binding, DType, Float, In, Int, Out, Scratch, Signature, Size, family
from rocke.rows import (
    CODES,
    FLOATS,
    Rows,
    RowTiling,
    codes_of,
    positive,
    quantised_reference,
    scale_of,
)
from rocke_family_norm._quantise._binding import bind_codes, smoothed


class QuantiseTensorRequest(Signature, arguments="x"):
    """Quantises to fp8 or int8, with the scale that the tensor's largest element needs."""

    rows = Size()
    tokens = Size(rows, help="The input's rows. The others are taken as zeros")
    out_dtype = DType(CODES, option=True, help="Of the codes")
    least_amax = Float(2.0**-100, at_least=2.0**-100, help="So that the scale is never 0")
    num_token_padding = Int(0, at_least=0, help="A call's result has at least so many rows")
    x = In("*tokens col", dtypes=FLOATS)
    smooth = In("col", dtype="fp32", optional=True, random=positive)
    out = Out("... col", dtype=out_dtype)
    scale = Out("1", dtype="fp32", whole=True)
    amax = Scratch("1", dtype="int32", whole=True)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        bind_codes(call)


quantise_tensor = family("quantise_tensor", QuantiseTensorRequest, RowTiling, is_pure=True)


@quantise_tensor.kernel
def start(amax: Tensor, scale: Tensor, out_dtype: Any, least_amax: Tile) -> None:
    """An empty tensor keeps this scale."""
    amax[0], scale[0] = 0, scale_of(least_amax, out_dtype, least_amax, use_ue8m0=False)


@quantise_tensor.kernel
def find_amax(x: Tensor, smooth: Tensor | None, amax: Tensor, config: RowTiling) -> None:
    """A maximum is the same in any order of arrival. Sizes are in the order of their bits."""
    for row, col in Rows(config):
        amax.at[0].atomic_max(abs(smoothed(x[row, col], smooth, col)).filled(0).max().bitcast(i32))


@quantise_tensor.kernel
def kernel(
    x: Tensor, smooth: Tensor | None, amax: Tensor, scale: Tensor, out: Tensor, least_amax: Tile,
    config: RowTiling,
) -> None:  # fmt: skip
    for row, col in Rows(config):
        values = smoothed(x[row, col], smooth, col)
        factor = scale_of(amax[0].bitcast(f32), out.dtype, least_amax, use_ue8m0=False)
        out[row, col] = codes_of(values * (1 / factor), out.dtype)
        if row.start == 0 and col.start == 0:
            scale[0] = factor


@quantise_tensor.candidate
def tiled(problem: type[QuantiseTensorRequest], target: Any) -> RowTiling:
    """Each tile has a workgroup of its own. They are large, as each takes an atomic."""
    return RowTiling.tiling(problem.x.size("col"), problem.x.itemsize, elements=32)


@quantise_tensor.reference(
    cases=[
        QuantiseTensorRequest(
            rows=70, tokens=67, num_token_padding=70, col=33, out_dtype="int8", inputs="smooth"
        ),
        QuantiseTensorRequest(rows=8, col=4096, dtype="bf16"),
    ]
)
def reference(x: Any, rows: int, out_dtype: str, least_amax: float, smooth: Any = 1) -> Any:
    x = np.pad(x * smooth, [(0, rows - len(x)), (0, 0)])
    own: Any = {"out_dtype": out_dtype, "least_amax": least_amax}
    codes, scale = quantised_reference(x.reshape(1, -1), group_size=0, use_ue8m0=False, **own)
    return codes.reshape(x.shape), scale[0]
