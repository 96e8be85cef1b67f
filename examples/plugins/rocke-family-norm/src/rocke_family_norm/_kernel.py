"""The kernel. A workgroup holds one row in its registers, so it reads the row once."""

import operator
from typing import Any

from rocke.family import WorkTile
from rocke.ir import f32
from rocke.lang import sqrt, where
from rocke.tile import Slot, Tile, reduce_across_waves, shared_memory


def kernel(t: WorkTile, config: Any) -> None:
    def mean(tile: Tile, scratch: Slot) -> tuple[Tile, Slot]:
        total, scratch = reduce_across_waves(tile, operator.add, scratch, over="columns")
        return total / t.size.columns.to(f32), scratch

    x, scratch = t.x.load(), shared_memory(256)
    if t.kind == "layer":
        center, scratch = mean(x, scratch)
        is_inside = Tile.coordinates(x.layout, "columns") < t.size.columns
        x = is_inside.map(where, x - center, 0)
    variance, _ = mean(x * x, scratch)
    result = x * (1 / (variance + t.eps).map(sqrt)) * t.weight.load()
    t.out.store(result + t.bias.load() if t.bias else result)
