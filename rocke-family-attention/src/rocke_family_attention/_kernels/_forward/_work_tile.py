"""A work tile of the forward pass: a tile of rows, and the tiles of keys that they see.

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
    lane_id,
    load_uniform,
    maximum,
    minimum,
    uniform,
    vector,
    where,
)
from rocke.layout import Layout, Point
from rocke.tile import MappedView, PagedView, Source, TensorView, Tile, load_tile, reduce
from rocke_family_attention._kernels._eight_bit._operands import value_tile
from rocke_family_attention._kernels._k_loop import Band, BandLoop, KLoop, between
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._sparse._tile_lists import ListLoop
from rocke_family_attention._kernels._tile_scheduler import long_then_short, schedule
from rocke_family_attention._kernels._tiles import element_at
from rocke_family_attention._kernels._varlen import saturated
from rocke_family_attention._spec._common import along
from rocke_family_attention._spec._forward_traits import Traits
from rocke_family_attention._spec._workspace import BLOCK, REGION_ALIGNMENT


def _count_tiles(parameters: Parameters) -> Value:
    return ceil_div(parameters.fact("seqlen_q") * parameters.spec.packed, parameters.spec.tile_q)


def _count_work_tiles(parameters: Parameters) -> Value:
    spec = parameters.spec
    packs = parameters.fact("batch") * (parameters.fact("nhead_q") // spec.packed)
    return packs * _count_tiles(parameters) * parameters.splits


class _Coordinates:
    """What a work tile's number stands for: a sequence, some heads, a split, and its first row.

    Attributes:
        count: The sequence's rows.
        stride: The rows of one sequence that the work tiles span between them.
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
        self.count = self.sequence.queries * spec.packed


class WorkTile:
    """One work tile. Its tiles `i` and `head` give each row's query and head."""

    def __init__(self, at: _Coordinates, scores: Tile, first_row: Value) -> None:
        self.sequence = sequence = at.sequence
        self.parameters = parameters = sequence.parameters
        self._spec = spec = parameters.spec
        self.split, self.first_head, self.first_row = at.split, at.first_head, first_row
        self._caches = {
            x: sequence.cache(x, d, is_shared=True) for x, d in (("k", "d"), ("v", "dv"))
        }
        # The keys that each wave can reach through one look-up, if the loop starts at a multiple.
        is_by_page = spec.near and spec.page_size and "cache_leftpad" not in parameters
        self._run = math.gcd(spec.page_rows, 256) if is_by_page else 1

        first, last = ((self.first_row + row) // spec.packed for row in (0, spec.tile_q - 1))
        self.k_loop = self._plan_loop(Band(sequence, first, last))

        self._layout = scores.layout
        rows = reduce(scores, Value.__add__, over="k").layout
        row = Tile.coordinates(rows, "q", self.first_row)
        self.i = row.each(lambda row: row // spec.packed)
        self.head = row.each(lambda row: self.first_head + row % spec.packed)
        read, names = sequence.score_mod.read, sequence.score_mod.per_head
        self._per_head = [self.head.each(functools.partial(read, name)) for name in names]

    def _plan_loop(self, band: Band) -> KLoop:
        spec = self._spec
        if spec.is_sparse:
            return ListLoop(self.sequence, band, self.first_head, self.first_row, self.split)
        grain = max(
            self._run,
            2 if spec.dropout else 1,
            min(spec.tile_k, BLOCK) if spec.products == "int8" else 1,
            spec.tile_k if spec.transposes_values else 1,
        )
        return BandLoop(band, spec.tile_k, grain, self.split, self.parameters.splits)

    def query_source(self, first_feature: int) -> TensorView | MappedView:
        """One slice of its queries, for the pipeline."""
        if self._spec.producer:
            return self._mapped_rows("q", "d")
        return self.rows_of(self.sequence.rows("q", "d")).at(d=first_feature)

    def key_source(self, tensor: str) -> Source:
        """Its keys or its values, step by step."""
        if tensor == "v" and self._spec.transposes_values:
            return Source(self._mapped_transposed)
        if self._spec.producer:
            return Source(functools.partial(self._mapped_keys, tensor))
        return Source(
            *(functools.partial(self._keys_at, tensor, is_whole=x) for x in (False, True))
        )

    def destination(self, is_mapped: bool) -> TensorView:
        """Its rows of the result."""
        view = self.rows_of(self.sequence.rows("out", "dv"))
        return evolve(view, mapped=self._mapped_rows("out", "dv")) if is_mapped else view

    def _keys_at(self, tensor: str, step: Value, *, is_whole: bool) -> TensorView:
        """A step's keys or values. `is_whole` promises that it is not the first."""
        view = self._caches[tensor].limit(k=self.k_loop.end)
        view = view.unchecked("k") if is_whole else view
        first = self.k_loop.first_key(step)
        view = view.at(k=first.to(i64))
        if self._run == 1:
            return view
        find = functools.partial(self._find_runs, tensor, step, is_whole)
        return PagedView.of(view, "k", self._run, find, absent=self.k_loop.first_seen - first)

    def _find_runs(
        self, tensor: str, step: Value, is_whole: bool, starts: Iterable[Value]
    ) -> list[TensorView]:
        """A run past the end is not read, and the last page stands in for it."""
        parameters, sequence, size = self.parameters, self.sequence, self._spec.page_size
        keys = [self.k_loop.first_key(step) + start for start in starts]
        places = [
            divmod_unsigned(k if is_whole else minimum(k, self.k_loop.end - 1), size) for k in keys
        ]
        table = parameters.address("block_table", {"b": sequence.entry, "k": 0})
        entries = branch(
            step < self.k_loop.steps,
            lambda: [load_uniform(table + page.to(i64) * 4) for page, _ in places],
            lambda: [const(0, i32) for _ in places],
        )
        cache = parameters.view(tensor, "dv" if tensor == "v" else "d").select(g=sequence.kv_head)
        pages = saturated(parameters.size(tensor, "b"))
        return [
            cache.select(b=entry).at(k=within & -self._run).when((entry >= 0) & (entry < pages))
            for entry, (_, within) in zip(entries, places, strict=True)
        ]

    def rows_of(self, view: TensorView) -> TensorView:
        """Its own rows of a view over queries, heads and features."""
        heads = view.at(h=self.first_head).unchecked("h").limit(h=self._spec.packed)
        return heads.merge("q", "h", into="q").at(q=self.first_row)

    def _mapped_rows(self, tensor: str, features: str) -> MappedView:
        """Its rows of q or of out, for TMA."""
        sequence, parameters, packed = self.sequence, self.parameters, self._spec.packed
        start, end = (
            sequence.first_query + n for n in (self.first_row // packed, sequence.queries)
        )
        entry = const(0, i32) if "cu_seqlens_q" in parameters else sequence.batch
        place = {"h": self.first_head, **parameters.in_map(tensor, "q", entry, start, end)}
        return MappedView(parameters.map(tensor), {features: 0, **place}, {"q": packed})

    def _mapped_keys(self, tensor: str, step: Value) -> MappedView:
        """A step's k or v, for TMA. In a paged cache, each lane has a part within one page."""
        sequence, parameters, spec = self.sequence, self.parameters, self._spec
        start, end = (
            sequence.first_key + n for n in (self.k_loop.first_key(step), self.k_loop.end)
        )
        entry = const(0, i32) if "cu_seqlens_k" in parameters else sequence.entry
        if spec.page_size:
            # Past the end, any page would do: nothing of it is in range.
            key = start + minimum(lane_id(), spec.page_parts - 1) * spec.page_rows
            page, start = divmod_unsigned(key, spec.page_size)
            entry = parameters.read("block_table", key < end, b=sequence.entry, k=page)
            is_real = (entry >= 0) & (entry < parameters.size(tensor, "b").to(i32))
            entry = where(is_real, entry, 0)
            end = where(is_real, maximum(end - (key - start), 0), 0)
        place = parameters.in_map(tensor, "k", entry, start, end)
        features = "dv" if tensor == "v" else "d"
        return MappedView(parameters.map(tensor), {features: 0, "g": sequence.kv_head, **place})

    def _mapped_transposed(self, step: Value) -> MappedView:
        """A step's transposed V, for TMA. An empty loop's one step gets zeros, past the edge."""
        is_real, depth = step < self.k_loop.steps, self._spec.tile_k
        start = value_tile(self.sequence, where(is_real, self.k_loop.first_key(step) // depth, 0))
        first, described = where(is_real, const(0, i32), depth), self.parameters.map("v")
        return MappedView(described, {"k": first, "dv": 0, "row": start // REGION_ALIGNMENT})

    @property
    def unit(self) -> Value:
        """What `scores` has left to multiply the scores by."""
        return self.sequence.scale if self._spec.plain else const(1, f32)

    def entries(self, step: Value) -> list[Callable[[], Tile]]:
        """Starts to load a step's tile of each table, and returns functions that wait for them."""
        first = self.k_loop.first_key(step)
        return [self._load(table.at(k=first)) for table in self.sequence.score_mod.tables.values()]

    def _load(self, table: TensorView) -> Callable[[], Tile]:
        """Packed rows have no one stride, so a near table is loaded row by row."""
        layout = self._layout
        if not table.near:
            tile = load_tile(self.rows_of(table), layout)
            return lambda: tile
        first, last = self.first_row // self._spec.packed, self.sequence.queries - 1
        start = table.select(q=first, h=self.first_head)
        down, across = (table.strides[axis] * table.dtype.bytes for axis in "qh")
        keys = along(layout, "k")

        def row(point: Point) -> Tile:
            i, head = (element_at(tile, point) for tile in (self.i, self.head))
            rows, heads = minimum(i, last) - first, head - self.first_head
            skipped = rows.to(i64) * down + heads.to(i64) * across
            return load_tile(evolve(start, skipped=skipped), keys)

        rows = {point: row(point) for point in self.i.layout.elements}
        entries = (element_at(rows[x.without("k")], x.without("q")) for x in layout.elements)
        return lambda: Tile(layout, tuple(vector([entry]) for entry in entries))

    def scores(self, products: Tile, entries: list[Tile], step: Value, *, masked: bool) -> Tile:
        if self._spec.plain and not masked:
            return products
        sequence = self.sequence
        j = Tile.coordinates(products.layout, "k", self.k_loop.first_key(step))
        rows = (element.without("k") for element in products.layout.elements)

        @functools.cache
        def band(row: Point) -> Callable[[Value], Value]:
            start, end = sequence.key_range(*[element_at(self.i, row)] * 2)
            return between(start, minimum(end, self.k_loop.end))

        def score(product: Value, i: Value, j: Value, *others: Value) -> Value:
            """Were the band a second pass, every test of a mask would be kept until then."""
            score = (
                product if self._spec.plain else sequence.score_mod.score(product, i, j, *others)
            )
            return where(band(next(rows))(j), score, -math.inf) if masked else score

        return products.each(score, self.i, j, *self._per_head, *entries)

    def kept(self, layout: Layout, step: Value) -> Callable[[int], Value] | None:
        """With dropout, a function that tells whether the weight in a register is kept."""
        if not (dropout := self.sequence.dropout):
            return None
        j = Tile.coordinates(layout, "k", self.k_loop.first_key(step))
        return dropout.of_tile(layout, self.head, self.i, j, paired="k")

    def sinks(self) -> Tile:
        """A sink counts once, so only the first split has it."""
        return self.head.each(lambda h: where(self.split == 0, self.sequence.sink(h), -math.inf))


def each_work_tile(
    traits: Traits, parameters: Parameters, body: Callable[[WorkTile], None]
) -> None:
    """Runs `body` on each of this workgroup's work tiles."""

    def run(at: _Coordinates, row: Value) -> None:
        body(WorkTile(at, traits.scores(), row))

    count = _count_work_tiles(parameters)
    locate = functools.partial(_Coordinates, parameters)
    schedule(parameters, count, locate, run, persistent=traits.spec.persistent)
