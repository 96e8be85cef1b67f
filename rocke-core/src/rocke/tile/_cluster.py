"""A reduction across the workgroups of a cluster, through their shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from rocke.ir import Vector, i1, i32
from rocke.lang import Value, cluster_barrier, compute, const, store, when
from rocke.lang._scratch import begin_trip
from rocke.lang._tracer import tracer
from rocke.layout import Point
from rocke.tile._addressing import (
    PerThread,
    along,
    is_first_copy,
    run_bits,
    runs,
)
from rocke.tile._partials import Combine, Partial, Tiles, combined, partials_of
from rocke.tile._tile import Tile, assemble


@overload
def reduce_across_cluster(tile: Tile, combine: Callable[[Tile, Tile], Tile]) -> Tile: ...
@overload
def reduce_across_cluster(tile: Sequence[Tile], combine: Combine) -> Tiles: ...
def reduce_across_cluster(tile: Tile | Sequence[Tile], combine: Any) -> Tile | Tiles:
    """Fold a tile, or a tuple of tiles, of the cluster's workgroups in the order of their ranks.

    They all get the total, with the same bits. Every thread of each of them calls this, and none
    goes on while another still reads its memory. With no clusters, it returns what it is given.
    """
    if isinstance(tile, Tile):
        return reduce_across_cluster((tile,), lambda a, b: (combine(a[0], b[0]),))[0]
    partials = partials_of(tile)
    if tracer().cluster == 1:
        return tuple(tile)
    memory = begin_trip(partials[-1].end)
    shared = [_InSharedMemory(partial, memory) for partial in partials]
    for each in shared:
        each.write()
    cluster_barrier()
    by_rank = (tuple(each.read(rank) for each in shared) for rank in range(tracer().cluster))
    total = functools.reduce(functools.partial(combined, partials, combine), by_rank)
    cluster_barrier()
    return total


class _InSharedMemory:
    """One tile, at the same address in each workgroup."""

    def __init__(self, partial: Partial, memory: Value) -> None:
        def offset_of(point: Point) -> int:
            return sum(point[axis] * stride for axis, stride in partial.strides.items())

        self._partial, layout, size = partial, partial.layout, partial.dtype.bytes
        self._runs = runs(layout, run_bits(layout, along(layout, "item"), partial.width))
        self._type = Vector(partial.dtype, len(self._runs[0]))
        offsets = PerThread(layout, offset_of)
        parts = (offsets.split(layout.elements[run[0]]) for run in self._runs)
        self._addresses = [memory + own * size + (partial.start + at * size) for own, at in parts]

    def write(self) -> None:
        tile, is_first = self._partial.stored(), is_first_copy(self._partial.layout)

        def write_runs() -> None:
            for run, address in zip(self._runs, self._addresses, strict=True):
                store(address, tile.registers(run), align=self._type.bits // 8)

        when(const(True, i1) if is_first is None else is_first, write_runs)

    def read(self, rank: int) -> Tile:
        load = functools.partial(
            compute, "cluster_load", type=self._type, align=self._type.bits // 8
        )
        vectors = [load(address, const(rank, i32)) for address in self._addresses]
        return self._partial.restored(assemble(self._partial.layout, self._runs, vectors))
