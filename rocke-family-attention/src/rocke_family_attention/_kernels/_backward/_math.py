"""The tiled kernels' math, over whole tiles. `_tiled` decides when each part of it runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping

from attrs import frozen

from rocke.ir import f32, i32
from rocke.lang import Value, maximum, schedule_fence, uniform, vector, where
from rocke.layout import Layout, Point, span, steps
from rocke.tile import Pipe, SharedTile, Tile, load_tile, reduce
from rocke_family_attention._kernels._backward import _statistics
from rocke_family_attention._kernels._backward._equations import NO_ROW_MAX, Equations
from rocke_family_attention._kernels._backward._renormalise import (
    meets_renormalised,
    must_renormalise,
)
from rocke_family_attention._kernels._backward._work_tile import WorkTile
from rocke_family_attention._kernels._softmax import below
from rocke_family_attention._kernels._tiles import Operand, element_at, sum_over_keys
from rocke_family_attention._spec._backward_traits import BackwardTraits
from rocke_family_attention._spec._workspace import PARTS, STATISTICS

_VECTOR = 8

Gradients = dict[str, Tile]
"""The accumulators, by their features."""


@frozen(eq=False)
class Normaliser:
    """The online softmax's state: each row's highest score, and each thread's part of its sum."""

    row_max: Tile
    row_sum: Tile


@frozen(eq=False)
class Weights:
    """One step's P, and what `dP - delta` is multiplied by. Dropout negates what it drops."""

    weights: Tile
    ds_factor: Tile


Weigher = Callable[[Tile, Mapping[str, Operand]], Weights]


@frozen(eq=False)
class _Step:
    head: Value
    corner: Mapping[str, Value]
    equations: Equations
    entries: list[Tile]
    masked: bool


def _with_features(rows: Layout, count: int) -> Layout:
    """The lanes that share a row take vectors of it in turn."""
    spare = list(steps("dv", _VECTOR, span(count)))
    lane = [basis or (spare.pop(0) if spare else basis) for basis in rows.lane]
    register = (*steps("dv", 1, _VECTOR), *spare, *rows.register)
    return Layout({**rows.shape, "dv": count}, register, lane, rows.wave)


class Math:
    """One work tile's math. Only masked steps subtract `row_max`, so renormalising masks all.

    Attributes:
        is_renormalised: Whether it holds, or meets, a renormalised query. In the kernel for dq,
            the steps of `renormalise` then come before `settle`.
    """

    def __init__(self, traits: BackwardTraits, work: WorkTile) -> None:
        self._traits, self._work, self._spec = traits, work, traits.spec
        self._queries, self._equations = traits.queries, Equations(work.sequence, work.head())
        self._own = self._measure() if traits.outer == "q" else {}
        self.is_renormalised = (must_renormalise if self._own else meets_renormalised)(traits, work)

    @property
    def masked_steps(self) -> Value:
        return uniform(where(self.is_renormalised, self._work.steps, self._work.masked_steps))

    def _measure(self) -> dict[str, Tile]:
        """The statistics of its own queries that need no key."""
        work, layout = self._work, _with_features(self._queries, self._spec.tile_dv)
        rows = work.sequence.lse().select(h=work.head()).at(q=work.first_row)
        lse = load_tile(rows, self._queries)
        out, dout = (load_tile(work.view(name), layout).to(f32) for name in ("out", "dout"))
        return {
            "lse2": lse.each(Equations.lse2),
            "delta": reduce(out * dout, operator.add, over="dv"),
        }

    def empty_normaliser(self) -> Normaliser:
        row_max = Tile.full(self._queries, -math.inf, f32, 1)
        return Normaliser(row_max, sum_over_keys(self._traits.score_mmas["d"].zeros()))

    def renormalise(self, index: Value, old: Normaliser, products: Tile) -> Normaliser:
        """One step of the online softmax."""
        step = self._begin(index, masked=True)
        at, scores = _scores(step, products)
        scores = self._is_seen(at).map(where, scores, -math.inf)
        row_max = old.row_max.each(maximum, reduce(scores, maximum, over="k"))
        weight = step.equations.weight
        decay, weights = (below(x, row_max).each(weight) for x in (old.row_max, scores))
        return Normaliser(row_max, old.row_sum * decay + sum_over_keys(weights))

    def settle(self, found: Normaliser, pipe: Pipe) -> None:
        """Completes the statistics of its own queries, and leaves them in the workspace."""
        work, own, pick = self._work, self._own, functools.partial(where, self.is_renormalised)
        lse2 = reduce(found.row_sum, operator.add, over="k").each(Equations.lse2_of_sum)
        own["lse2"] = lse2.each(pick, own["lse2"])
        own["row_max"] = found.row_max.each(lambda x: pick(Equations.row_max(x), NO_ROW_MAX))
        for name, tile in own.items():
            line = _statistics.part(work.sequence, work.head(), name)
            pipe.store(line.at(q=work.first_row), tile)

    def zeros(self) -> Gradients:
        return {x: product.zeros() for x, product in self._traits.result_mmas.items()}

    def _statistic(self, name: str, tiles: Mapping[str, Operand]) -> Tile:
        """One statistic of a step's queries."""
        if self._own:
            return self._own[name]
        shared, count = tiles[STATISTICS], len(self._queries.elements)
        assert isinstance(shared, SharedTile)
        read, first = shared.reader(self._traits.statistics), PARTS.index(name) * count
        return Tile(self._queries, tuple(read([first + n]) for n in range(count)))

    def weigher(self, step: Value, *, masked: bool) -> Weigher:
        """Starts a step's loads, and returns a function from its products and tiles to its P."""
        return functools.partial(self._weigh, self._begin(step, masked=masked))

    def _begin(self, step: Value, *, masked: bool) -> _Step:
        work, head = self._work, self._work.head(step)
        corner = {x: work.position(None if x == self._traits.outer else step) for x in "qk"}
        equations = self._equations if self._own else Equations(work.sequence, head)
        tables = work.sequence.score_mod.tables.values()
        views = (table.select(h=head).at(**corner) for table in tables)
        entries = [load_tile(view, self._traits.scores) for view in views]
        return _Step(head, corner, equations, entries, masked)

    def _weigh(self, step: _Step, products: Tile, tiles: Mapping[str, Operand]) -> Weights:
        traits, work, layout, equations = self._traits, self._work, products.layout, step.equations
        at, scores = _scores(step, products)
        if step.masked:
            scores -= self._statistic("row_max", tiles)
            if not self._own:
                schedule_fence()  # or the maxima and the lse are in registers at once
        weights = scores.each(equations.weight, self._statistic("lse2", tiles))
        ds_factor = weights.each(equations.ds_factor, products)
        both = [weights, ds_factor]
        if step.masked:
            both = [self._is_seen(at).map(where, tile, 0) for tile in both]
        if dropout := work.sequence.dropout:
            head = Tile.full(self._queries, step.head, i32, 1)
            keeps = dropout.of_tile(layout, head, at["q"], at["k"], paired=traits.inner)
            is_kept = Tile(layout, tuple(vector([keeps(n)]) for n in range(len(layout.elements))))
            both = [is_kept.map(where, tile, -tile) for tile in both]
        return Weights(*both)

    def _is_seen(self, at: Mapping[str, Tile]) -> Tile:
        outer, inner = at[self._traits.outer], at[self._traits.inner]
        elements = outer.layout.elements

        @functools.cache
        def band(row: Point) -> Callable[[Value], Value]:
            return self._work.band(element_at(outer, row))

        rows = (element.without(self._traits.inner) for element in elements)
        return inner.each(lambda position: band(next(rows))(position))

    def kept(self, weights: Weights) -> Tile:
        if not self._spec.dropout:
            return weights.weights
        return weights.weights.map(lambda weight: where(weight < 0, 0, weight))

    def ds(self, weights: Weights, dp: Tile, tiles: Mapping[str, Operand], *, masked: bool) -> Tile:
        def of_element(factor: Value, dp: Value, delta: Value) -> Value:
            size, is_kept = (abs(factor), factor > 0) if self._spec.dropout else (factor, None)
            result = self._equations.ds(size, dp, delta, is_kept)
            # Outside the band, dP may come from memory that holds anything.
            return where(factor == 0, 0, result) if masked else result

        return weights.ds_factor.each(of_element, dp, self._statistic("delta", tiles))

    def finish(self, gradients: Gradients) -> dict[str, Tile]:
        """The results, by name. A split's parts of them stay in fp32."""
        traits = self._traits
        dtype = traits.dtype if traits.splits == 1 else f32
        return {
            name: (gradients[x].in_chunks(2) * self._equations.factor(name)).to(dtype)
            for x, name in traits.results.items()
        }


def _scores(step: _Step, products: Tile) -> tuple[dict[str, Tile], Tile]:
    """Each product's query and key, and its score."""
    at = {x: Tile.coordinates(products.layout, x, start) for x, start in step.corner.items()}
    return at, products.each(step.equations.score, at["q"], at["k"], *step.entries)
