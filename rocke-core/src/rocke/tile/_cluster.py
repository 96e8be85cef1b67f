"""A reduction across the workgroups of a cluster, through their shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, overload

from rocke.ir import Vector, i1, i32
from rocke.lang import (
    Value,
    cluster_barrier,
    cluster_rank,
    compute,
    const,
    emit,
    load,
    store,
    wave_id,
    when,
    where,
)
from rocke.lang._cluster import exchange_signal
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

_FEW_BYTES = 128
_Both = Callable[[Tiles, Tiles], Tiles]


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
    is_small = partials[-1].end <= _FEW_BYTES and all(x.dtype.bytes >= 4 for x in partials)
    return (_pushed if is_small else _pulled)(
        partials, functools.partial(combined, partials, combine)
    )


def _pulled(partials: Sequence[Partial], both: _Both) -> Tiles:
    """Each workgroup reads the others' memory, between two barriers."""
    memory = begin_trip(partials[-1].end)
    shared = [_InSharedMemory(partial, memory) for partial in partials]
    for each in shared:
        each.write()
    cluster_barrier()
    by_rank = (tuple(each.read_from(rank) for each in shared) for rank in range(tracer().cluster))
    total = functools.reduce(both, by_rank)
    cluster_barrier()
    return total


def _pushed(partials: Sequence[Partial], both: _Both) -> Tiles:
    """Each writes into all the others' memory. That needs no fence, which would wait for all its
    global loads and stores, but it takes memory for every rank.
    """
    ranks, each_bytes, signal = range(tracer().cluster), partials[-1].end, exchange_signal()
    memory = begin_trip(len(ranks) * each_bytes)
    emit("exchange_begin")
    for partial in partials:
        _InSharedMemory(partial, memory + cluster_rank() * each_bytes).send(signal)
    sent = sum(math.prod(x.layout.shape.values()) * x.dtype.bytes for x in partials) * len(ranks)
    emit("exchange_end", signal, where(wave_id() == 0, const(sent, i32), 0))
    slots = (memory + rank * each_bytes for rank in ranks)
    return functools.reduce(
        both, ((*(_InSharedMemory(x, at).read() for x in partials),) for at in slots)
    )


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
        self._each_run(lambda address, run: store(address, run, align=self._type.bits // 8))

    def send(self, signal: Value) -> None:
        """Writes it in every workgroup of the cluster."""

        def send_run(address: Value, run: Value) -> None:
            words = run.bitcast(Vector(i32, self._type.bits // 32))
            for rank, at in itertools.product(range(tracer().cluster), range(words.length)):
                emit("exchange_send", signal, address + 4 * at, const(rank, i32), words[at])

        self._each_run(send_run)

    def _each_run(self, write: Callable[[Value, Value], None]) -> None:
        tile, is_first = self._partial.stored(), is_first_copy(self._partial.layout)

        def write_runs() -> None:
            for run, address in zip(self._runs, self._addresses, strict=True):
                write(address, tile.registers(run))

        when(const(True, i1) if is_first is None else is_first, write_runs)

    def read(self) -> Tile:
        return self._assembled(lambda at: load(at, self._type, align=self._type.bits // 8))

    def read_from(self, rank: int) -> Tile:
        remote = functools.partial(compute, "cluster_load", align=self._type.bits // 8)
        return self._assembled(lambda at: remote(at, const(rank, i32), type=self._type))

    def _assembled(self, read: Callable[[Value], Value]) -> Tile:
        vectors = list(map(read, self._addresses))
        return self._partial.restored(assemble(self._partial.layout, self._runs, vectors))
