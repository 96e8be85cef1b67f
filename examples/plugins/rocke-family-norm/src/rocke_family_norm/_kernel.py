"""The kernel. A workgroup holds one row in its registers, so it reads the row once."""

from __future__ import annotations

import operator

from attrs import frozen

from rocke.ir import KernelDef, f32, global_ptr, i32
from rocke.lang import KernelBuilder, Value, block_id, sqrt, where
from rocke.plugin import scalar_type
from rocke.target import Target
from rocke.tile import (
    Slot,
    TensorView,
    Tile,
    coalesced,
    load_tile,
    reduce_across_waves,
    shared_memory,
    store_tile,
)

THREADS = 256


@frozen
class NormSpec:
    """`tile` is a power of two that a row fits in."""

    tile: int
    dtype: str
    kind: str

    @property
    def name(self) -> str:
        return f"{self.kind}_norm_{self.dtype}_t{self.tile}"


def build(spec: NormSpec, target: Target) -> KernelDef:
    dtype = scalar_type(spec.dtype)
    with KernelBuilder(spec.name, threads=THREADS, target=target) as builder:
        columns, eps = builder.parameter("columns", i32), builder.parameter("eps", f32)

        def row_of(name: str, stride: int | Value) -> TensorView:
            extents, strides = {"row": None, "col": columns}, {"row": stride, "col": 1}
            whole = TensorView(builder.parameter(name, global_ptr), dtype, extents, strides)
            return whole.at(row=block_id())

        def read(view: TensorView) -> Tile:
            return load_tile(view, coalesced({"row": 1, "col": spec.tile}, view)).to(f32)

        def mean(tile: Tile, scratch: Slot) -> tuple[Tile, Slot]:
            total, scratch = reduce_across_waves(tile, operator.add, scratch, over="col")
            return total / columns.to(f32), scratch

        x, scratch = read(row_of("x", columns)), shared_memory(THREADS)
        if spec.kind == "layer":
            center, scratch = mean(x, scratch)
            is_inside = Tile.coordinates(x.layout, "col") < columns
            x = is_inside.map(where, x - center, 0)
        variance, _ = mean(x * x, scratch)
        result = x * (1 / (variance + eps).map(sqrt)) * read(row_of("weight", 0))
        if spec.kind == "layer":
            result += read(row_of("bias", 0))
        store_tile(row_of("out", columns), result.to(dtype))
    return builder.kernel
