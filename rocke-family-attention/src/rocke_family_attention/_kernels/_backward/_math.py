"""The tiled kernels' math, over whole tiles. `_tiled` decides when each part of it runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping

from attrs import frozen

from rocke.ir import f32, i32
from rocke.lang import Value, maximum, narrow_finite, schedule_fence, uniform, vector, where
from rocke.layout import Layout, Point, span, steps
from rocke.tile import SharedTile, Tile, load_tile, reduce, reduce_in_threads, store_tile
from rocke_family_attention._kernels._backward import _statistics
from rocke_family_attention._kernels._backward._equations import NO_PEAK, Terms
from rocke_family_attention._kernels._backward._loaders import Operand
from rocke_family_attention._kernels._backward._renormalise import meets_peaks, renormalising_steps
from rocke_family_attention._kernels._backward._work_tile import Job
from rocke_family_attention._kernels._softmax import below
from rocke_family_attention._spec._backward_traits import Design
from rocke_family_attention._spec._workspace import PARTS, STATISTICS

_VECTOR = 8

Gradients = dict[str, Tile]
"""The sums so far, by their features."""


@frozen(eq=False)
class Normaliser:
    """The online softmax's state: each row's highest score, and each thread's part of its total."""

    row_max: Tile
    row_sum: Tile


@frozen(eq=False)
class Weights:
    """One step's, and what its `pull - delta` is multiplied by. Dropout negates what it drops."""

    weights: Tile
    steepness: Tile


Weigher = Callable[[Tile, Mapping[str, Operand]], Weights]


@frozen(eq=False)
class _Step:
    head: Value
    corner: Mapping[str, Value]
    terms: Terms
    entries: list[Tile]
    masked: bool


def _with_features(rows: Layout, count: int) -> Layout:
    """The lanes that share a row take vectors of it in turn."""
    spare = list(steps("dv", _VECTOR, span(count)))
    lane = [basis or (spare.pop(0) if spare else basis) for basis in rows.lane]
    register = (*steps("dv", 1, _VECTOR), *spare, *rows.register)
    return Layout({**rows.shape, "dv": count}, register, lane, rows.wave)


class Math:
    """Only masked steps take the peaks off the scores, so a job that has peaks takes no others.

    Attributes:
        extra_steps: For the kernel for dq, those of `renormalise`, which come before `settle`.
    """

    def __init__(self, design: Design, job: Job) -> None:
        self._design, self._job, self._spec = design, job, design.spec
        self._queries, self._terms = design.queries, Terms(job.sequence, job.head())
        self._own = self._measure() if design.own == "q" else {}
        self.extra_steps = renormalising_steps(design, job) if self._own else None
        self._has_peaks = (
            meets_peaks(design, job) if self.extra_steps is None else self.extra_steps > 0
        )

    @property
    def masked_steps(self) -> Value:
        return uniform(where(self._has_peaks, self._job.steps, self._job.masked_steps))

    def _measure(self) -> dict[str, Tile]:
        """The statistics of its own queries that need no key."""
        job, layout = self._job, _with_features(self._queries, self._spec.tile_dv)
        lse = load_tile(job.sequence.lse().select(h=job.head()).at(q=job.first_row), self._queries)
        out, dout = (load_tile(job.view(name), layout).to(f32) for name in ("out", "dout"))
        return {
            "level": lse.each(Terms.level),
            "delta": reduce(out * dout, operator.add, over="dv"),
        }

    def empty_normaliser(self) -> Normaliser:
        row_max = Tile.full(self._queries, -math.inf, f32, 1)
        return Normaliser(row_max, _over_keys(self._design.pairs["d"].zeros()))

    def renormalise(self, index: Value, old: Normaliser, products: Tile) -> Normaliser:
        """One step of the online softmax."""
        step = self._begin(index, masked=True)
        at, scores = _scores(step, products)
        scores = self._is_seen(at).map(where, scores, -math.inf)
        row_max = old.row_max.each(maximum, reduce(scores, maximum, over="k"))
        decay, weights = (below(x, row_max).each(step.terms.weight) for x in (old.row_max, scores))
        return Normaliser(row_max, old.row_sum * decay + _over_keys(weights))

    def settle(self, found: Normaliser) -> None:
        """Completes the statistics of its own queries, and leaves them in the workspace."""
        job, own, pick = self._job, self._own, functools.partial(where, self._has_peaks)
        level = reduce(found.row_sum, operator.add, over="k").each(Terms.level_of_total)
        own["level"] = level.each(pick, own["level"])
        own["peak"] = found.row_max.each(lambda highest: pick(Terms.peak(highest), NO_PEAK))
        for name, tile in own.items():
            store_tile(_statistics.part(job.sequence, job.head(), name).at(q=job.first_row), tile)

    def nothing(self) -> Gradients:
        return {x: product.zeros() for x, product in self._design.sums.items()}

    def _statistic(self, name: str, tiles: Mapping[str, Operand]) -> Tile:
        """Of a step's queries."""
        if self._own:
            return self._own[name]
        shared, count = tiles[STATISTICS], len(self._queries.elements)
        assert isinstance(shared, SharedTile)
        read, first = shared.reader(self._design.statistics), PARTS.index(name) * count
        return Tile(self._queries, tuple(read([first + n]) for n in range(count)))

    def weigher(self, step: Value, *, masked: bool) -> Weigher:
        """From a step's products and tiles to its weights. What that loads is on its way now."""
        return functools.partial(self._weigh, self._begin(step, masked=masked))

    def _begin(self, step: Value, *, masked: bool) -> _Step:
        job, head = self._job, self._job.head(step)
        corner = {x: job.position(None if x == self._design.own else step) for x in "qk"}
        terms = self._terms if self._own else Terms(job.sequence, head)
        views = (table.select(h=head).at(**corner) for table in job.sequence.tables.values())
        entries = [load_tile(view, self._design.scores) for view in views]
        return _Step(head, corner, terms, entries, masked)

    def _weigh(self, step: _Step, products: Tile, tiles: Mapping[str, Operand]) -> Weights:
        design, job, layout, terms = self._design, self._job, products.layout, step.terms
        at, scores = _scores(step, products)
        if step.masked:
            scores -= self._statistic("peak", tiles)
            if not self._own:
                schedule_fence()  # or the peaks and the levels are in registers at once
        weights = scores.each(terms.weight, self._statistic("level", tiles))
        steepness = weights.each(terms.steepness, products)
        both = [weights, steepness]
        if step.masked:
            both = [self._is_seen(at).map(where, tile, 0) for tile in both]
        if dropout := job.sequence.dropout:
            head = Tile.full(self._queries, step.head, i32, 1)
            keeps = dropout.of_tile(layout, head, at["q"], at["k"], paired=design.walked)
            is_kept = Tile(layout, tuple(vector([keeps(n)]) for n in range(len(layout.elements))))
            both = [is_kept.map(where, tile, -tile) for tile in both]
        return Weights(*both)

    def _is_seen(self, at: Mapping[str, Tile]) -> Tile:
        own, walked = at[self._design.own], at[self._design.walked]
        elements = own.layout.elements

        @functools.cache
        def band(row: Point) -> Callable[[Value], Value]:
            return self._job.band(own.registers([elements.index(row)])[0])

        rows = (element.without(self._design.walked) for element in elements)
        return walked.each(lambda position: band(next(rows))(position))

    def kept(self, weights: Weights) -> Tile:
        if not self._spec.dropout:
            return weights.weights
        return weights.weights.map(lambda weight: where(weight < 0, 0, weight))

    def changes(
        self, weights: Weights, pulls: Tile, tiles: Mapping[str, Operand], *, masked: bool
    ) -> Tile:
        def change(steepness: Value, pull: Value, delta: Value) -> Value:
            size, is_kept = (
                (abs(steepness), steepness > 0) if self._spec.dropout else (steepness, None)
            )
            result = self._terms.change(size, pull, delta, is_kept)
            # Outside the band, a pull may come from memory that holds anything.
            return where(steepness == 0, 0, result) if masked else result

        return weights.steepness.each(change, pulls, self._statistic("delta", tiles))

    def rounded(self, terms: Tile, features: str) -> Tile:
        """As the operand of a sum."""
        layouts = self._design.sums[features].atom.a, terms.layout
        fragment = math.gcd(*(len(layout.elements) for layout in layouts))
        return terms.in_chunks(fragment).map(lambda x: narrow_finite(x, self._design.dtype))

    def finish(self, gradients: Gradients) -> dict[str, Tile]:
        """The results, by name. A split's parts of them stay in fp32."""
        design = self._design
        dtype = design.dtype if design.splits == 1 else f32
        return {
            name: (gradients[x].in_chunks(2) * self._terms.factor(name)).to(dtype)
            for x, name in design.results.items()
        }


def _scores(step: _Step, products: Tile) -> tuple[dict[str, Tile], Tile]:
    """Each product's query and key, and its score."""
    at = {x: Tile.coordinates(products.layout, x, start) for x, start in step.corner.items()}
    return at, products.each(step.terms.score, at["q"], at["k"], *step.entries)


def _over_keys(tile: Tile) -> Tile:
    return reduce_in_threads(tile, operator.add, over="k").in_chunks(1)
