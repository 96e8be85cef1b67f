"""One workgroup's part of the problem: a tile of rows, and the tiles of keys that they see.

Rows are the queries of the spec's `packed` heads, which share one KV head.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from attrs import evolve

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
    uniform,
    vector,
    where,
)
from rocke.layout import Layout, Point
from rocke.tile import PagedView, TensorView, Tile, load_tile, reduce
from rocke_family_attention._kernels._eight_bit._operands import BLOCK
from rocke_family_attention._kernels._k_loop import Band, BandWalk, Walk
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._sparse._tile_lists import ListWalk
from rocke_family_attention._kernels._tile_scheduler import long_then_short
from rocke_family_attention._kernels._varlen import saturated


def between(start: Value, end: Value) -> Callable[[Value], Value]:
    """With one comparison: counted from the lowest integer, what lies before `start` wraps."""
    lowest = -(2**31)
    shift, limit = lowest - start, functools.cache(lambda: maximum(end - start, 0) + lowest)
    return lambda x: x + shift < limit()


def _element(tile: Tile, point: Point) -> Value:
    return tile.registers([tile.layout.elements.index(point)])[0]


def _count_tiles(parameters: Parameters) -> Value:
    return ceil_div(parameters.fact("seqlen_q") * parameters.spec.packed, parameters.spec.tile_q)


def count_jobs(parameters: Parameters) -> Value:
    spec = parameters.spec
    packs = parameters.fact("batch") * (parameters.fact("nhead_q") // spec.packed)
    return packs * _count_tiles(parameters) * parameters.splits


class Job:
    """What a job's number stands for: a sequence, some heads, a split, and the first of its rows.

    Attributes:
        stride: The rows of one sequence that the jobs span between them.
    """

    def __init__(self, parameters: Parameters, number: Value) -> None:
        spec = parameters.spec
        tiles, packs = _count_tiles(parameters), parameters.fact("nhead_q") // spec.packed
        rest, self.split = divmod_unsigned(number, parameters.splits)
        rest, tile = divmod_unsigned(rest, tiles)
        batch, pack = map(uniform, divmod_unsigned(rest, packs))
        self.first_head = pack * spec.packed
        self.sequence = Sequence(parameters, batch, pack // (spec.group // spec.packed))

        # Under a causal mask the last rows have the most keys, so they start first.
        tile = long_then_short(tile, tiles) if spec.persistent else tile
        self.first_row, self.stride = uniform(tiles - 1 - tile) * spec.tile_q, tiles * spec.tile_q


class Block:
    """Its tiles `i` and `head` give each row's query and head."""

    def __init__(self, job: Job, scores: Tile, first_row: Value) -> None:
        self.sequence = sequence = job.sequence
        self.parameters = parameters = sequence.parameters
        self._spec = spec = parameters.spec
        self.split, self.first_head, self.first_row = job.split, job.first_head, first_row
        self._caches = {
            x: sequence.cache(x, d, is_shared=True) for x, d in (("k", "d"), ("v", "dv"))
        }
        # The keys that each wave can reach through one look-up, if the walk starts at a multiple.
        is_by_page = spec.near and spec.page_size and "cache_leftpad" not in parameters
        self._run = math.gcd(spec.page_rows, 256) if is_by_page else 1

        first, last = ((self.first_row + row) // spec.packed for row in (0, spec.tile_q - 1))
        self.walk = self._plan_walk(Band(sequence, first, last))

        self._layout = scores.layout
        rows = reduce(scores, Value.__add__, over="k").layout
        row = Tile.coordinates(rows, "q", self.first_row)
        self.i = row.each(lambda row: row // spec.packed)
        self.head = row.each(lambda row: self.first_head + row % spec.packed)
        self._slope = self.head.each(sequence.slope)

    def _plan_walk(self, band: Band) -> Walk:
        spec = self._spec
        if spec.is_sparse:
            return ListWalk(self.sequence, band, self.first_head, self.first_row, self.split)
        grain = max(
            self._run,
            2 if spec.dropout else 1,
            min(spec.tile_k, BLOCK) if spec.products == "int8" else 1,
            spec.tile_k if spec.transposes_values else 1,
        )
        return BandWalk(band, spec.tile_k, grain, self.split, self.parameters.splits)

    def keys_at(self, tensor: str, step: Value, *, is_whole: bool) -> TensorView:
        """A step's keys or values. `is_whole` promises that it is not the first."""
        view = self._caches[tensor].limit(k=self.walk.end)
        view = view.unchecked("k") if is_whole else view
        first = self.walk.first_key(step)
        view = view.at(k=first.to(i64)).when(step < self.walk.steps)
        if self._run == 1:
            return view
        find = functools.partial(self._find_runs, tensor, step, is_whole)
        return PagedView.of(view, "k", self._run, find, absent=self.walk.first_seen - first)

    def _find_runs(
        self, tensor: str, step: Value, is_whole: bool, starts: Iterable[Value]
    ) -> list[TensorView]:
        """A run past the end is not read, and the last page stands in for it."""
        parameters, sequence, size = self.parameters, self.sequence, self._spec.page_size
        keys = [self.walk.first_key(step) + start for start in starts]
        places = [
            divmod_unsigned(k if is_whole else minimum(k, self.walk.end - 1), size) for k in keys
        ]
        table = parameters.address("block_table", {"b": sequence.entry, "k": 0})
        entries = branch(
            step < self.walk.steps,
            lambda: [load_uniform(table + page.to(i64) * 4) for page, _ in places],
            lambda: [const(0, i32) for _ in places],
        )
        cache = parameters.view(tensor, "dv" if tensor == "v" else "d").select(g=sequence.kv_head)
        pages = saturated(parameters.size(tensor, "b"))
        return [
            cache.select(b=entry).at(k=within & -self._run).when((entry >= 0) & (entry < pages))
            for entry, (_, within) in zip(entries, places, strict=True)
        ]

    def queries(self, tensor: str, features: str) -> TensorView:
        return self.rows_of(self.sequence.rows(tensor, features))

    def rows_of(self, view: TensorView) -> TensorView:
        """From one over queries, heads and features."""
        heads = view.at(h=self.first_head).unchecked("h").limit(h=self._spec.packed)
        return heads.merge("q", "h", into="q").at(q=self.first_row)

    @property
    def unit(self) -> Value:
        """What `scores` has left to multiply them by."""
        return self.sequence.scale if self._spec.plain else const(1, f32)

    def entries(self, step: Value) -> list[Callable[[], Tile]]:
        """Starts to load a step's tiles of the sequence's tables, and gives the means to wait."""
        first = self.walk.first_key(step)
        return [self._load(table.at(k=first)) for table in self.sequence.tables.values()]

    def _load(self, table: TensorView) -> Callable[[], Tile]:
        """Packed rows have no one stride, so a near table is loaded row by row."""
        layout = self._layout
        if not table.near:
            tile = load_tile(self.rows_of(table), layout)
            return lambda: tile
        first, last = self.first_row // self._spec.packed, self.sequence.queries - 1
        start = table.select(q=first, h=self.first_head)
        down, across = (table.strides[axis] * table.dtype.bytes for axis in "qh")
        lane, wave = ([x.without("q") for x in bases] for bases in (layout.lane, layout.wave))
        register = [basis for basis in layout.register if "k" in basis]
        keys = Layout({"k": layout.shape["k"]}, register, lane, wave)

        def row(point: Point) -> Tile:
            i, head = (_element(tile, point) for tile in (self.i, self.head))
            rows, heads = minimum(i, last) - first, head - self.first_head
            skipped = rows.to(i64) * down + heads.to(i64) * across
            return load_tile(evolve(start, skipped=skipped), keys)

        rows = {point: row(point) for point in self.i.layout.elements}
        entries = (_element(rows[x.without("k")], x.without("q")) for x in layout.elements)
        return lambda: Tile(layout, tuple(vector([entry]) for entry in entries))

    def scores(self, products: Tile, entries: list[Tile], step: Value, *, masked: bool) -> Tile:
        if self._spec.plain and not masked:
            return products
        sequence = self.sequence
        j = Tile.coordinates(products.layout, "k", self.walk.first_key(step))
        rows = (element.without("k") for element in products.layout.elements)

        @functools.cache
        def band(row: Point) -> Callable[[Value], Value]:
            start, end = sequence.span(*[_element(self.i, row)] * 2)
            return between(start, minimum(end, self.walk.end))

        def score(product: Value, i: Value, j: Value, *others: Value) -> Value:
            """Were the band a second pass, every test of a mask would be kept until then."""
            score = product if self._spec.plain else sequence.score(product, i, j, *others)
            return where(band(next(rows))(j), score, -math.inf) if masked else score

        return products.each(score, self.i, j, self._slope, *entries)

    def kept(self, layout: Layout, step: Value) -> Callable[[int], Value] | None:
        """With dropout, whether the weight in each register is."""
        if not (dropout := self.sequence.dropout):
            return None
        j = Tile.coordinates(layout, "k", self.walk.first_key(step))
        return dropout.of_tile(layout, self.head, self.i, j, paired="k")

    def sinks(self) -> Tile:
        """A sink counts once, so only the first split has it."""
        return self.head.each(lambda h: where(self.split == 0, self.sequence.sink(h), -math.inf))
