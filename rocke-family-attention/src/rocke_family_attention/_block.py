"""One workgroup's part of the problem: a tile of rows, and the tiles of keys that they see.

Rows are the queries of heads that share one KV head: of all of them, but for a producer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from rocke.ir import f32, i32, i64
from rocke.lang import (
    Value,
    branch,
    ceil_div,
    const,
    divmod_unsigned,
    load_uniform,
    maximum,
    minimum,
    schedule_keep,
    uniform,
    where,
)
from rocke.layout import Layout, Point
from rocke.tile import PagedView, TensorView, Tile, reduce
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._sequence import Sequence


def _between(start: Value, end: Value) -> Callable[[Value], Value]:
    """With one comparison: counted from the lowest integer, what lies before `start` wraps."""
    lowest = -(2**31)
    shift, limit = lowest - start, functools.cache(lambda: maximum(end - start, 0) + lowest)
    return lambda x: x + shift < limit()


def _count_tiles(parameters: Parameters) -> Value:
    return ceil_div(parameters.fact("seqlen_q") * parameters.spec.packed, parameters.spec.tile_q)


def count_jobs(parameters: Parameters) -> Value:
    spec = parameters.spec
    packs = parameters.fact("batch") * (parameters.fact("nhead_q") // spec.packed)
    return packs * _count_tiles(parameters) * spec.splits


class Block:
    """The walk takes the tiles at the band's right edge, last first, and then the others in order.

    So only its first step can be ragged, and only its first `masked_steps` meet an edge.
    """

    def __init__(self, parameters: Parameters, scores: Tile, job: Value) -> None:
        self.parameters, self._spec = parameters, (spec := parameters.spec)
        tiles, packs = _count_tiles(parameters), parameters.fact("nhead_q") // spec.packed
        rest, self.split = divmod_unsigned(job, spec.splits)
        rest, tile = divmod_unsigned(rest, tiles)
        batch, pack = map(uniform, divmod_unsigned(rest, packs))
        self.first_head = pack * spec.packed
        self.sequence = sequence = Sequence(parameters, batch, pack // (spec.group // spec.packed))
        self._caches = {"k": sequence.cache("k"), "v": sequence.cache("v", "dv")}
        # The keys that each wave can reach through one look-up, if the walk starts at a multiple.
        is_by_page = spec.near and spec.page_size and "cache_leftpad" not in parameters
        self._run = math.gcd(spec.page_rows, 256) if is_by_page else 1

        # Under a causal mask the last rows have the most keys, so they start first. A persistent
        # workgroup takes its jobs in pairs, each of a long one and a short one.
        if spec.persistent:
            tile = where(tile & 1 == 0, tile >> 1, tiles - 1 - (tile >> 1))
        self.first_row = uniform(tiles - 1 - tile) * spec.tile_q
        first, last = ((self.first_row + row) // spec.packed for row in (0, spec.tile_q - 1))
        self.has_rows = first < sequence.queries
        self._plan_walk(first, minimum(last, sequence.queries - 1))

        rows = reduce(scores, Value.__add__, over="k").layout
        row = Tile.coordinates(rows, "q", self.first_row)
        self._i = row.each(lambda row: row // spec.packed)
        self._head = row.each(lambda row: self.first_head + row % spec.packed)
        self._slope = self._head.each(sequence.slope)

    def _plan_walk(self, first: Value, last: Value) -> None:
        sequence, spec, depth = self.sequence, self._spec, self._spec.tile_k
        start, end = sequence.span(first, last)
        end = maximum(minimum(end, sequence.held(self._caches["k"])), start)
        if (multiple := 2 if spec.dropout else self._run) > 1:
            self._first_seen, start = uniform(start), where(end > start, start & -multiple, start)
        share = ceil_div(end - start, depth * spec.splits) * depth
        self._start = uniform(start + self.split * share)
        self.end = uniform(maximum(minimum(self._start + share, end), self._start))
        self.steps = ceil_div(self.end - self._start, depth)

        # Every row sees the keys from the last one's start to the first one's end.
        low, high = (
            minimum(maximum(key, self._start), self.end) - self._start
            for key in sequence.span(last, first)
        )
        self._right_steps = uniform(self.steps - high // depth)
        self.masked_steps = uniform(minimum(self._right_steps + ceil_div(low, depth), self.steps))

    def first_key(self, step: Value) -> Value:
        tile = where(step < self._right_steps, self.steps - 1 - step, step - self._right_steps)
        return self._start + tile * self._spec.tile_k

    def keys_at(self, tensor: str, step: Value, *, is_whole: bool) -> TensorView:
        """A step's keys or values. `is_whole` promises that it is not the first."""
        view = self._caches[tensor].limit(k=self.end)
        view = view.unchecked("k") if is_whole else view
        first = self.first_key(step)
        view = view.at(k=first.to(i64)).when(step < self.steps)
        if self._run == 1:
            return view
        find = functools.partial(self._find_runs, tensor, step, is_whole)
        return PagedView.of(view, "k", self._run, find, absent=self._first_seen - first)

    def _find_runs(
        self, tensor: str, step: Value, is_whole: bool, starts: Iterable[Value]
    ) -> list[TensorView]:
        """A run past the end is not read, and the last page stands in for it."""
        parameters, sequence, size = self.parameters, self.sequence, self._spec.page_size
        keys = [self.first_key(step) + start for start in starts]
        places = [divmod_unsigned(k if is_whole else minimum(k, self.end - 1), size) for k in keys]
        table = parameters.address("block_table", {"b": sequence.entry, "k": 0})
        entries = branch(
            step < self.steps,
            lambda: [load_uniform(table + page.to(i64) * 4) for page, _ in places],
            lambda: [const(0, i32) for _ in places],
        )
        cache = parameters.view(tensor, "dv" if tensor == "v" else "d").select(g=sequence.kv_head)
        pages = minimum(parameters.size(tensor, "b"), 2**31 - 1).to(i32)
        return [
            cache.select(b=entry).at(k=within & -self._run).when((entry >= 0) & (entry < pages))
            for entry, (_, within) in zip(entries, places, strict=True)
        ]

    def queries(self, tensor: str, features: str) -> TensorView:
        sequence = self.sequence
        view = self.parameters.view(tensor, features).select(b=sequence.batch)
        return self.rows_of(view.at(q=sequence.first_query).limit(q=sequence.queries))

    def rows_of(self, view: TensorView) -> TensorView:
        """From one over queries, heads and features."""
        heads = view.at(h=self.first_head).unchecked("h").limit(h=self._spec.packed)
        return heads.merge("q", "h", into="q").at(q=self.first_row)

    @property
    def unit(self) -> Value:
        """What `scores` has left to multiply them by."""
        return self.sequence.scale if self._spec.plain else const(1, f32)

    def scores(self, products: Tile, step: Value, *, masked: bool) -> Tile:
        if self._spec.plain and not masked:
            return products
        sequence = self.sequence
        j = Tile.coordinates(products.layout, "k", self.first_key(step))
        if "mask" in self.parameters or "qq_bias" in self.parameters:  # whose loads branch
            for chunk in products.chunks:
                schedule_keep(chunk[0])
        if not self._spec.plain:
            products = products.each(sequence.score, self._i, j, self._head, self._slope)
        if not masked:
            return products

        @functools.cache
        def band(row: Point) -> Callable[[Value], Value]:
            i = self._i.registers([self._i.layout.elements.index(row)])[0]
            start, end = sequence.span(i, i)
            return _between(start, minimum(end, self.end))

        rows = (element.without("k") for element in products.layout.elements)
        return products.each(lambda score, j: where(band(next(rows))(j), score, -math.inf), j)

    def kept(self, layout: Layout, step: Value) -> Callable[[int], Value] | None:
        """With dropout, whether the weight in each register is."""
        if not (dropout := self.sequence.dropout):
            return None
        j = Tile.coordinates(layout, "k", self.first_key(step))
        return dropout.of_tile(layout, self._head, self._i, j, paired="k")

    def sinks(self) -> Tile:
        """A sink counts once, so only the first split has it."""
        return self._head.each(lambda h: where(self.split == 0, self.sequence.sink(h), -math.inf))
