"""Finds where the filters cut a row.

The summary gives a bound that the cut is not below. The runs of scores that reach it are listed,
which reads only the groups that have one. The cut is then found by bisection: along the list while
many scores lie near it, and then in registers. Every sum has a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rocke.dsl import (
    Tensor,
    Tile,
    arange,
    ceil_div,
    f32,
    full,
    i32,
    inline,
    maximum,
    minimum,
    size,
    where,
)
from rocke_family_norm._sampling._bracket import Bracket, Totals
from rocke_family_norm._sampling._filters import GROUP, RUN
from rocke_family_norm._sampling._summary import Row

_LOWEST = -3.4028234663852886e38
"""The bound that keeps all but -inf."""


def first_past(weights: Tile, axis: str, amount: Tile) -> Tile:
    """The first place where their running sum is above `amount`, or else the last that has one."""
    places = arange(**{axis: weights.shape[axis]})
    last = where(weights > 0, places, 0).max()
    return where((weights > 0) & (weights.cumsum(axis) > amount), places, last).min()


class Search:
    """The search of one row, whose largest score is `top`.

    Attributes:
        min_p_cut: The least score that min-p keeps.
        length: After `run`, that of the list.
    """

    def __init__(self, row: Row, top: Tile) -> None:
        self._row, self._given, self._top = row, row.given, top
        self._tile = 2 * row.given.block
        k, self.top_p = row.parameter("top_k"), row.parameter("top_p").to(f32)
        self._k, self._has_k, self._has_p = k.to(f32), (k > 0) & (k < size("col")), self.top_p < 1
        min_p = row.parameter("min_p").to(f32)
        self._has_min_p = min_p > 0
        least = row.score_of(min_p * self.weights(top), top)
        self.min_p_cut = where(self._has_min_p, maximum(least, _LOWEST), _LOWEST)
        self.has_top_k_or_p = self._has_k | self._has_p
        self.has_only_top_p = self._has_p & ~(self._has_k | self._has_min_p)
        self.has_filter = self.has_top_k_or_p | self._has_min_p

    def weights(self, scores: Tile) -> Tile:
        return self._row.weights(scores, self._top)

    @inline
    def run(self, whole_mass: Tile, *, joint: bool = False) -> tuple[Tile, Tile, Tile]:
        """Gives the cut, the sum of the weights from there upwards, and what top-p needs of it."""
        group = arange(groups=self._given.groups)
        maxes = self._given.group_maxes[self._row.index, group]
        maxes = where(group * GROUP < size("col"), maxes, -math.inf)
        bound, is_of_whole = self.min_p_cut, self.has_only_top_p | joint
        if self._has_k:  # The k-th largest of some scores is not above that of them all.
            bound = self._kth_largest(maxes, bound)
        if self._has_p and is_of_whole:  # All that weigh less than this cannot add up to 1 - p.
            light = 0.99 * (1 - self.top_p) * whole_mass / size("col")
            bound = maximum(bound, self._row.score_of(light, self._top))
        cut, kept = self._list(group, maxes >= bound, bound)

        # Top-k and then top-p take a turn of one loop, which halves the code.
        target, has_too_many = self._k, self._has_k & (kept.number > self._k)
        for turn in range(1 - has_too_many.to(i32), 1 + self._has_p.to(i32)):
            if turn == 1:
                target = self.top_p * where(is_of_whole, whole_mass, kept.mass)
            bracket = Bracket(self._row, cut, self._top, kept, target, by_number=turn == 0)
            self._narrow(bracket)
            cut, kept = bracket.cut, bracket.kept
        return cut, kept.mass, where(self._has_p, target, kept.mass)

    @inline
    def column_past(self, weigh: Callable[[Tile], Tile], amount: Tile) -> Tile:
        """`first_past`, along the list. `weigh` gives 0 for what is below the cut."""
        start, rest = 0, amount
        for at in range(0, self.length, self._tile):
            if (own := weigh(self._listed(at)).sum()) > 0:
                start, rest = at, amount
                amount -= own
                if amount < 0:
                    break
        place = start + first_past(weigh(self._listed(start)), "place", rest)
        column: Tile = self._given.listed_columns[self._row.index, place // RUN] + place % RUN
        return column

    @inline
    def _kth_largest(self, scores: Tile, bound: Tile) -> Tile:
        """A cut that keeps k of the scores or a few more, or `bound` if that is higher."""

        def counted(least: Tile) -> Totals:
            return Totals((scores >= least).sum().to(f32), full(0.0))

        if (kept := counted(bound)).number >= self._k:
            least = where(scores >= bound, scores, math.inf).min()
            bracket = Bracket(self._row, least, self._top, kept, self._k, by_number=True)
            bracket.narrow(counted, until=GROUP)
            bound = bracket.cut
        return bound

    @inline
    def _list(self, group: Tile, is_live: Tile, bound: Tile) -> tuple[Tile, Totals]:
        """Lists the runs that reach `bound`. Gives the least score that does, and their totals."""
        given, index = self._given, self._row.index
        given.live_groups.at[index, is_live.cumsum("groups") - 1].store(group, mask=is_live)
        runs = self._row.spread(arange(place=self._tile // RUN), 1)
        live, i, listed = is_live.sum(), arange(i=RUN), full(0)
        least, kept = full(math.inf), Totals(full(0.0), full(0.0))
        for first in range(0, live, self._tile // GROUP):
            slots = first + runs // (GROUP // RUN)
            starts = where(slots < live, given.live_groups[index, slots], given.groups) * GROUP
            starts += runs % (GROUP // RUN) * RUN
            scores = self._row.scores(starts + i)
            places = listed + (is_in := scores.max("i") >= bound).cumsum("place") - 1
            given.listed_scores.at[index, places * RUN + i].store(scores, mask=is_in)
            given.listed_columns.at[index, places].store(starts, mask=is_in)
            least = minimum(least, where(scores >= bound, scores, math.inf).min("i"))
            listed, kept = places.max() + 1, kept.plus(self._of_each(scores, bound).summed("i"))
        self.length = listed * RUN
        return least.min(), kept.summed("place")

    @inline
    def _narrow(self, bracket: Bracket) -> None:
        """Along the list, until one tile holds the scores that are left, and then in that."""
        bracket.narrow(self._of_list, until=self._tile)
        if bracket.is_open:
            near, above = self._listed(0), bracket.above
            if self.length > self._tile:
                length = full(0)
                for start in range(0, self.length, self._tile):
                    is_in = bracket.holds(scores := self._listed(start))
                    places = length + is_in.cumsum("place")
                    near_scores = self._given.near_scores.at[self._row.index, places - 1]
                    near_scores.store(scores, mask=is_in)
                    length = places.max()
                near = self._read(self._given.near_scores, 0, length)
            weights = self.weights(near)
            bracket.narrow(lambda x: above.plus(Totals.of(near >= x, weights).summed("place")))

    @inline
    def _of_list(self, least: Tile) -> Totals:
        """The totals of the listed scores from `least` upwards."""
        totals = Totals(full(0.0), full(0.0))
        for start in range(0, self.length, 2 * self._tile):
            for scores in self._listed(start), self._listed(start + self._tile):
                totals = totals.plus(self._of_each(scores.split("place", i=RUN), least).summed("i"))
        return totals.summed("place")

    def _of_each(self, scores: Tile, least: Tile) -> Totals:
        return Totals.of(scores >= least, self.weights(scores))

    def _read(self, tensor: Tensor, start: Any, length: Tile) -> Tile:
        """A tile of a list, with -inf past its length."""
        places, left = arange(place=self._tile), minimum(length - start, self._tile)
        elements = tensor.at[self._row.index, start + places]
        scores = elements.load(mask=places < ceil_div(left, RUN) * RUN)
        return self._row.spread(where(places < left, scores, -math.inf), RUN)

    def _listed(self, start: Tile | int) -> Tile:
        return self._read(self._given.listed_scores, start, self.length)
