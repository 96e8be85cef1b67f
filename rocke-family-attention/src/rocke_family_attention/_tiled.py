"""The kernel on the matrix units.

A workgroup takes a tile of rows, which are the queries of all the heads that share one KV head,
and walks the keys that any of them sees.
"""

from __future__ import annotations

import math
from collections.abc import Sequence as Tiles

from attrs import evolve

from rocke.ir import KernelDef, i32
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    branch,
    ceil_div,
    divmod_unsigned,
    minimum,
    uniform,
    where,
)
from rocke.layout import Layout
from rocke.target import Target
from rocke.tile import (
    SharedTile,
    TensorView,
    Tile,
    load_tile,
    pipeline,
    reduce,
    shared_memory,
    store_tile,
)
from rocke_family_attention import _fp8
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._partials import partials
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._softmax import Softmax
from rocke_family_attention._spec import AttentionSpec, products


def build_tiled(spec: AttentionSpec, target: Target) -> KernelDef:
    of_scores, of_values = products(spec, target)
    dtype = of_scores.atom.dtype
    with KernelBuilder(spec.name, threads=of_scores.threads, target=target) as builder:
        block = _Block(Parameters(builder, spec), of_scores.zeros())
        sequence = block.sequence

        def operand(tile: Tile | SharedTile, stored: str, layout: Layout) -> Tile | SharedTile:
            """fp8 stays as it is until it is in registers."""
            if tile.dtype == dtype:
                return tile
            return tile.read(layout).map(lambda chunk: _fp8.decode(chunk, stored).to(dtype))

        q = load_tile(block.rows_of(block.queries("q", "d")), of_scores.operand("q"))
        queries = operand(q, spec.dtype, q.layout)

        def attend(
            state: Softmax[Tile], tiles: Tiles[Tile | SharedTile], start: Value
        ) -> Softmax[Tile]:
            """Fold one tile of keys into the running softmax."""
            keys = operand(tiles[0], spec.kv_dtype, of_scores.operand("k"))
            values = operand(tiles[1], spec.kv_dtype, of_values.operand("dv"))
            scores = block.scores(
                of_scores.contract(queries, keys, of_scores.zeros()), start.to(i32)
            )
            weights, state = state.weigh(scores, lambda tile, how: reduce(tile, how, over="k"))
            return evolve(state, output=of_values.contract(weights.to(dtype), values, state.output))

        streams = [
            of_scores.stream(block.keys_of(sequence.cache("k"))),
            of_values.stream(block.keys_of(sequence.cache("v", "dv"))),
        ]
        state = Softmax.of_sink(block.sinks(), of_values.zeros())
        memory = shared_memory(spec.lds_bytes)
        state, _ = pipeline(streams, attend, state, memory, over="k", schedule=spec.schedule)
        block.write(state)
    return builder.kernel


class _Block:
    """A workgroup's rows, and its share of their keys."""

    def __init__(self, parameters: Parameters, scores: Tile) -> None:
        self._parameters, self._spec = parameters, (spec := parameters.spec)
        tiles = ceil_div(parameters.fact("seqlen_q") * spec.group, spec.tile_q)
        rest, self._split = divmod_unsigned(block_id(), spec.splits)
        rest, tile = divmod_unsigned(rest, tiles)
        batch, kv_head = map(uniform, divmod_unsigned(rest, parameters.fact("nhead_k")))
        self.sequence = sequence = Sequence(parameters, batch, kv_head)

        # Under a causal mask the last rows have the most keys, so they start first.
        self._first_row = uniform(tiles - 1 - tile) * spec.tile_q
        self._first, last = ((self._first_row + row) // spec.group for row in (0, spec.tile_q - 1))
        self._last = minimum(last, sequence.queries - 1)
        start, end = sequence.span(self._first, self._last)
        end = where(self._first <= self._last, end, start)
        share = ceil_div(end - start, spec.tile_k * spec.splits) * spec.tile_k
        self._start = uniform(start + self._split * share)
        self._end = uniform(minimum(self._start + share, end))

        rows = reduce(scores, Value.__add__, over="k").layout
        row = Tile.coordinates(rows, "q") + self._first_row
        self._i = row.each(lambda row: row // spec.group)
        self._head = row.each(lambda row: kv_head * spec.group + row % spec.group)
        self._slope = self._head.each(sequence.slope)
        self._key = Tile.coordinates(scores.layout, "k")

    def queries(self, tensor: str, features: str) -> TensorView:
        sequence = self.sequence
        view = self._parameters.view(tensor, features).select(b=sequence.batch)
        return view.at(q=sequence.first_query).limit(q=sequence.queries)

    def rows_of(self, view: TensorView) -> TensorView:
        """From one over queries, heads and features."""
        group = self._spec.group
        heads = view.at(h=self.sequence.kv_head * group).unchecked("h").limit(h=group)
        return heads.merge("q", "h", into="q").at(q=self._first_row)

    def keys_of(self, view: TensorView) -> TensorView:
        return view.at(k=self._start).limit(k=self._end - self._start)

    def scores(self, products: Tile, start: Value) -> Tile:
        sequence, first = self.sequence, self._start + start
        j, last = self._key + first, first + (self._spec.tile_k - 1)
        scores = products.each(sequence.score, self._i, j, self._head, self._slope)

        def in_band(score: Value, i: Value, j: Value) -> Value:
            return where(sequence.sees(i, j) & (j < self._end), score, -math.inf)

        is_inside = sequence.sees(self._first, last) & sequence.sees(self._last, first)
        return branch(
            is_inside & (last < self._end), lambda: scores, lambda: scores.each(in_band, self._i, j)
        )

    def sinks(self) -> Tile:
        """A sink counts once, so only the first split has it."""
        return self._head.each(lambda h: where(self._split == 0, self.sequence.sink(h), -math.inf))

    def write(self, state: Softmax[Tile]) -> None:
        parameters, sequence = self._parameters, self.sequence
        if self._spec.splits > 1:
            tiles = state.peak, state.total, state.output
            for view, tile in zip(partials(sequence), tiles, strict=True):
                store_tile(self.rows_of(view.select(split=self._split)), tile)
            return
        result = state.result(sequence.gain).map(lambda x: parameters.stored("out", x))
        store_tile(self.rows_of(self.queries("out", "dv")), result)
        if "lse" in parameters:
            store_tile(self.rows_of(sequence.lse()), state.log_sum_exp())
