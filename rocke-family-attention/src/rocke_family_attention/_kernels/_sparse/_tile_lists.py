"""Block-sparse attention: a first kernel lists the tiles of keys that each tile of rows takes.

The lists are in the workspace, as the i32 first keys of the tiles. Each is in its K loop's order:

    first, edges, inner | the ragged tile | tiles that meet an edge -> ... <- the other tiles

`first` is the first slot in use, and the tiles that meet an edge end at the slot `edges`.
"""

from __future__ import annotations

from rocke.ir import KernelDef, i32, i64
from rocke.lang import (
    Value,
    branch,
    const,
    load_uniform,
    loop,
    maximum,
    minimum,
    store,
    uniform,
    when,
    where,
)
from rocke.target import Target
from rocke_family_attention._kernels._k_loop import Band
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._per_element import build_each
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._sparse._block_tables import BlockRow
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import OVER_LISTS
from rocke_family_attention._spec._workspace import LIST_HEADER

_Counts = tuple[Value, Value, Value]


class _List:
    def __init__(self, sequence: Sequence, head: Value, tile: Value) -> None:
        parameters = sequence.parameters
        heads, tiles = (parameters.fact(name).to(i64) for name in OVER_LISTS[1:])
        number = (sequence.batch.to(i64) * heads + head.to(i64)) * tiles + tile.to(i64)
        self.last = parameters.fact("list_slots") - 1
        words = number * (self.last + 1 + LIST_HEADER).to(i64)
        self._base = parameters.scratch("lists") + words * i32.bytes
        self.header = [self._base + n * i32.bytes for n in range(LIST_HEADER)]

    def slot(self, index: Value) -> Value:
        return self._base + (index + LIST_HEADER).to(i64) * i32.bytes


def build_lists(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """A thread writes each list."""
    depth = spec.tile_k

    def write(parameters: Parameters, batch: Value, head: Value, tile: Value) -> None:
        sequence, row = Sequence(parameters, batch, head // spec.group), tile * spec.tile_q
        band, tiles = Band(sequence, row, row + spec.tile_q - 1), _List(sequence, head, tile)

        def add(key: Value, counts: _Counts) -> _Counts:
            first, edges, inner = counts
            is_ragged = key + depth > band.end
            is_inner = ~is_ragged & (key >= band.low) & (key + depth <= band.high)
            store(tiles.slot(where(is_ragged, 0, where(is_inner, tiles.last - inner, edges))), key)
            is_edge = ~(is_ragged | is_inner)
            return where(is_ragged, 0, first), edges + is_edge.to(i32), inner + is_inner.to(i32)

        def add_block(key: Value, counts: _Counts) -> _Counts:
            start = maximum(key, band.start // depth * depth)
            end = minimum(key + parameters.fact("block_k"), band.end)
            return loop(end, add, counts, start=start, step=depth)

        def fill() -> None:
            empty = const(1, i32), const(1, i32), const(0, i32)
            end = where(band.end > band.start, band.end, 0)
            counts = BlockRow(sequence, head, row).each_block(end, add_block, empty)
            for address, count in zip(tiles.header, counts, strict=True):
                store(address, count)

        when(row < sequence.queries, fill)

    return build_each(name, spec, target, OVER_LISTS, write)


class ListLoop:
    """A K loop over one split's share of a list."""

    def __init__(
        self, sequence: Sequence, band: Band, head: Value, row: Value, split: Value
    ) -> None:
        spec = sequence.parameters.spec
        # Rows past the tables have no list and no steps, but `first_key` still reads a header.
        tile = minimum(row // spec.tile_q, sequence.parameters.fact("row_tiles") - 1)
        self._tiles = _List(sequence, head, tile)
        self.first_seen, self.end = uniform(band.start), uniform(band.end)
        first, self._edges, inner = branch(
            row < minimum(sequence.queries, sequence.parameters.fact("sparse_queries")),
            lambda: [load_uniform(address) for address in self._tiles.header],
            lambda: [const(0, i32) for _ in self._tiles.header],
        )
        last = self._edges + inner
        splits = sequence.parameters.splits
        share = (last - first + splits - 1) // splits
        self._first = uniform(minimum(first + split * share, last))
        self.steps = uniform(minimum(share, last - self._first))
        self.masked_steps = uniform(minimum(maximum(self._edges - self._first, 0), self.steps))

    def first_key(self, step: Value) -> Value:
        index = self._first + step
        index = where(index < self._edges, index, self._tiles.last - (index - self._edges))
        # Past the last step it reads the header: LLVM would move the products behind a branch.
        slot = self._tiles.slot(uniform(where(step < self.steps, index, -1)))
        return uniform(where(step < self.steps, load_uniform(slot), self.end))
