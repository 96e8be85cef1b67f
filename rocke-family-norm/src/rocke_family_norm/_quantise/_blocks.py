"""Quantising by blocks of any width: weights' 128 by 128, or groups that no tile splits into."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, arange, grid, maximum, tiles, zeros
from rocke.expr import ceil_div
from rocke.family import (
    Binding,
    Config,
    Constant,
    DType,
    Flag,
    Float,
    In,
    Option,
    Out,
    Signature,
    family,
)
from rocke.rows import CODES, FLOATS, codes_of, limit_of, positive, quotient, scale_of
from rocke_family_norm._quantise._binding import bind_codes, smoothed

_BLOCK_ELEMENTS, _ROW_ELEMENTS = 128 * 128, 4096
"""Those in a tile of a block of several rows, at most; and in a tile of single rows' groups."""


class QuantiseBlocksRequest(Signature, arguments="x"):
    """Quantises to fp8 or int8, with a scale for each block of `block_rows` by `group_size`."""

    block_rows = Constant(128, values=(128, 1, 2, 4, 8, 16, 32, 64, 256))
    group_size = Constant(128, help="The columns in a block")
    out_dtype = DType(CODES, option=True, help="Of the codes")
    least_amax = Float(1e-4, at_least=2.0**-100, help="So that a scale is never 0")
    use_ue8m0 = Flag(False, help="Round each scale up to a power of two")
    column_major_scales = Option(bool)
    whole_groups = Option(bool)
    x = In("*batch rows col", dtypes=FLOATS)
    bands, groups = ceil_div(x.size("rows"), block_rows), ceil_div(x.size("col"), group_size)
    smooth = In("col", dtype="fp32", optional=True, random=positive)
    out = Out("*batch rows col", dtype=out_dtype, whole=True)
    scales = Out("*batch bands groups", dtype="fp32", whole=True)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        shape = bind_codes(call)
        call.sizes |= {"batch": shape[:-2], "rows": shape[-2] if len(shape) > 1 else 1}
        block = (call.fields.get(name, 128) for name in ("block_rows", "group_size")[-len(shape) :])
        counts = [(size + n - 1) // n for size, n in zip(shape[-2:], block, strict=True)]
        by_columns = bool(call.given.get("column_major_scales")) and len(shape) > 1
        call.result("scales", (*shape[:-2], *counts), "fp32", transposed=by_columns)


quantise_blocks = family("quantise_blocks", QuantiseBlocksRequest, is_pure=True)


@quantise_blocks.kernel
def kernel(
    x: Tensor, smooth: Tensor | None, out: Tensor, scales: Tensor, block_rows: int, group_size: int,
    least_amax: Tile, use_ue8m0: bool,
) -> None:  # fmt: skip
    most = _BLOCK_ELEMENTS // block_rows if block_rows > 1 else _ROW_ELEMENTS
    width = min(max(1 << (group_size - 1).bit_length(), 2), most)
    height = block_rows if block_rows > 1 else most // width
    batch, row, group = grid("batch", rows=height, groups=1)
    start, stop = group * group_size, (group + 1) * group_size
    axes, band = ((), row.start // block_rows) if block_rows > 1 else (("col",), row)

    def load(col: Tile) -> Tile:
        return smoothed(x[batch, row, col], smooth, col)

    def store(col: Tile, values: Tile, amax: Tile) -> None:
        scales[batch, band, group] = scale = scale_of(amax, out.dtype, least_amax, use_ue8m0)
        out[batch, row, col] = codes_of(quotient(values, scale, is_bounded=True), out.dtype)

    if group_size <= width:
        col = start + arange(col=width).before(group_size)
        store(col, values := load(col), abs(values).filled(0).max(*axes))
        return
    amax = zeros(band)
    for col in tiles(col=width, start=start, stop=stop):
        amax = maximum(amax, abs(load(col)).max(*axes))
    for col in tiles(col=width, start=start, stop=stop):
        store(col, load(col), amax)


@quantise_blocks.candidate
def by_blocks(problem: type[QuantiseBlocksRequest], target: Any) -> Config:
    """A workgroup holds a block, or one group of several rows."""
    return Config()


@quantise_blocks.reference(
    cases=[
        QuantiseBlocksRequest(
            batch=2, rows=3, col=192, block_rows=1, group_size=96, out_dtype="int8", inputs="smooth"
        ),
        QuantiseBlocksRequest(batch=1, rows=130, col=256, dtype="bf16"),
    ]
)
def reference(
    x: Any, block_rows: int, group_size: int, out_dtype: str, least_amax: float, use_ue8m0: bool,
    smooth: Any = 1,
) -> Any:  # fmt: skip
    x, limit, (_, rows, width) = x * smooth, limit_of(out_dtype), x.shape
    amax = np.maximum.reduceat(abs(x), np.arange(0, rows, block_rows), 1)
    scales = np.maximum.reduceat(amax, np.arange(0, width, group_size), 2).clip(least_amax) / limit
    scales = np.exp2(np.ceil(np.log2(scales))) if use_ue8m0 else scales
    return x / scales.repeat(block_rows, 1).repeat(group_size, 2)[:, :rows, :width], scales
