"""Finds where the filters cut a row.

The summary gives a bound that the cut is not below. The scores from there upwards are listed, which
reads only the groups that have one. The cut is then found by bisection: along the list while many
scores lie near it, and then in registers. Every sum has a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rocke.dsl import (
    Tensor,
    Tile,
    arange,
    bf16,
    ceil_div,
    clamp,
    f16,
    f32,
    full,
    i32,
    inline,
    maximum,
    minimum,
    reduce,
    size,
    where,
    zeros,
)
from rocke_family_norm._sampling._filters import GROUP
from rocke_family_norm._sampling._summary import Row, spread

_LOWEST = -3.4028234663852886e38
"""The bound that keeps all but -inf."""

_RUN = 4
"""The neighbouring scores that a thread loads at once."""

_EVEN_STEPS = 6
"""So many steps halve a range of logits. Later ones halve a range of keys, so at most 32 follow."""


def first_past(weights: Tile, axis: str, amount: Tile) -> Tile:
    """The first place where their running sum is above `amount`, or else the last that has one."""
    places = arange(**{axis: weights.shape[axis]})
    last = where(weights > 0, places, 0).max()
    return where((weights > 0) & (weights.cumsum(axis) > amount), places, last).min()


class Search:
    """The search of one row.

    A key is an integer that has the order of the scores, and counts the numbers of their type.

    Attributes:
        cut: The least score that min-p keeps.
        length: After `run`, that of the list.
    """

    def __init__(self, row: Row, top: Tile) -> None:
        self._row, self._given, self._top = row, row.given, top
        self._tile = 2 * row.given.block
        self.threads = max(self._tile // row.given.elements, 64)
        self._spare_bits = {bf16: 16, f16: 13}.get(row.given.dtype, 0)
        k, self._p = row.parameter("top_k"), row.parameter("top_p").to(f32)
        self._k, self._has_k, self._has_p = k.to(f32), (k > 0) & (k < size("col")), self._p < 1
        min_p = row.parameter("min_p").to(f32)
        self._has_min_p = min_p > 0
        least = row.score_of(min_p * self.weights(top), top)
        self.cut = where(self._has_min_p, maximum(least, _LOWEST), _LOWEST)
        self.has_top_k_or_p = self._has_k | self._has_p
        self.has_filter = self.has_top_k_or_p | self._has_min_p

    def weights(self, scores: Tile) -> Tile:
        return self._row.weights(scores, self._top)

    @inline
    def run(self, whole_mass: Tile, *, joint: bool = False) -> tuple[Tile, Tile, Tile]:
        """Gives the cut, the sum of the weights from there upwards, and what top-p needs of it."""
        group = arange(groups=self._given.groups)
        maxes = self._given.group_maxes[self._row.index, group]
        maxes = where(group * GROUP < size("col"), maxes, -math.inf)
        bound, is_of_whole = self.cut, ~(self._has_k | self._has_min_p) | joint
        # The k-th largest of some scores is not above that of them all.
        if self._has_k and (maxes >= bound).sum() >= self._k:
            low = self._key(where(maxes >= bound, maxes, math.inf).min())
            bound = self._bisect(maxes, True, self._k, low, self._key(self._top))
        if self._has_p and is_of_whole:  # All that weigh less than this cannot add up to 1 - p.
            light = 0.99 * (1 - self._p) * whole_mass / size("col")
            bound = maximum(bound, self._row.score_of(light, self._top))
        self.length, cut = self._list(group, maxes >= bound, bound)

        # Top-k and then top-p take a turn of one loop, which halves the code.
        count, mass, target = self.length, whole_mass, self._k
        for turn in range(1 + self._has_p.to(i32)):
            if turn == 1:
                target = self._p * where(is_of_whole, whole_mass, mass)
            if turn == 1 or (self._has_k and count > self._k):
                cut = self._select(turn == 0, target, cut, count)
            count, mass = self._totals(cut)
        return cut, mass, where(self._has_p, target, mass)

    @inline
    def column_past(self, weigh: Callable[[Tile], Tile], amount: Tile) -> Tile:
        """`first_past`, along the list. `weigh` gives 0 for -inf."""
        start, rest = 0, amount
        for at in range(0, self.length, self._tile):
            if (own := weigh(self._listed(at)).sum()) > 0:
                start, rest = at, amount
                amount -= own
                if amount < 0:
                    break
        place = start + first_past(weigh(self._listed(start)), "place", rest)
        column: Tile = self._given.listed_columns[self._row.index, place]
        return column

    @inline
    def _list(self, group: Tile, is_live: Tile, bound: Tile) -> tuple[Tile, Tile]:
        """Lists the scores from `bound` upwards, by column. Gives their count and the least."""
        given, index = self._given, self._row.index
        given.live_groups.at[index, is_live.cumsum("groups") - 1].store(group, mask=is_live)
        length, least = full(0), full(math.inf)
        runs, live = spread(arange(place=self._tile // _RUN), self.threads, 1), is_live.sum()
        for first in range(0, live, self._tile // GROUP):
            slots = first + runs // (GROUP // _RUN)
            starts = where(slots < live, given.live_groups[index, slots], given.groups) * GROUP
            col = starts + runs % (GROUP // _RUN) * _RUN + arange(i=_RUN)
            scores, col = self._row.scores(col).merge("place", "i"), col.merge("place", "i")
            places = length + (is_in := scores >= bound).cumsum("place")
            given.listed_scores.at[index, places - 1].store(scores, mask=is_in)
            given.listed_columns.at[index, places - 1].store(col, mask=is_in)
            length, least = places.max(), minimum(least, where(is_in, scores, math.inf).min())
        return length, least

    def _read(self, tensor: Tensor, start: Tile | int, length: Tile) -> Tile:
        """A tile of a list, with -inf past its length."""
        places, left = arange(place=self._tile), minimum(length - start, self._tile)
        elements = tensor.at[self._row.index, start + places]
        scores = elements.load(mask=places < ceil_div(left, _RUN) * _RUN)
        return spread(where(places < left, scores, -math.inf), self.threads, _RUN)

    def _listed(self, start: Tile | int) -> Tile:
        return self._read(self._given.listed_scores, start, self.length)

    @inline
    def _totals(self, least: Tile) -> tuple[Tile, Tile]:
        """How many of the listed scores are `least` or more, and the sum of their weights."""
        counts = sums = zeros(place=self._tile)
        for start in range(0, self.length, self._tile):
            is_in = (scores := self._listed(start)) >= least
            counts, sums = counts + is_in, sums + where(is_in, self.weights(scores), 0)
        count, total = reduce((counts, sums), _add, "place", neutral=(0, 0))
        return count.to(i32), total

    @inline
    def _select(self, by_count: Tile, target: Tile, least: Tile, count: Tile) -> Tile:
        """The highest cut that keeps `target`: a count, or else a sum of weights.

        It is at least `least`, which keeps `count` scores.
        """
        low, high, steps = self._key(least), self._key(self._top), 0
        count_above, above = full(0), full(0.0)
        while count - count_above > self._tile and low < high:
            middle = _middle(low, high)
            if not self._row.is_probs and steps < _EVEN_STEPS:
                middle = clamp(self._key((self._score(low) + self._score(high)) / 2), low + 1, high)
            found, mass = self._totals(self._score(middle))
            if (total := where(by_count, found, mass)) >= target:
                low, count = middle, found
            else:
                high, count_above, above = middle - 1, found, total
            steps += 1

        near, index = self._listed(0), self._row.index
        if self.length > self._tile and low < high:
            length, bottom, top = full(0), self._score(low), self._score(high)
            for start in range(0, self.length, self._tile):
                is_in = ((scores := self._listed(start)) >= bottom) & (scores <= top)
                places = length + is_in.cumsum("place")
                self._given.near_scores.at[index, places - 1].store(scores, mask=is_in)
                length = places.max()
            near, target = self._read(self._given.near_scores, 0, length), target - above
        return self._bisect(near, by_count, target, low, high)

    @inline
    def _bisect(self, scores: Tile, by_count: Any, target: Tile, low: Tile, high: Tile) -> Tile:
        """Likewise among the scores of a tile, from the key `low` to `high`."""
        weights = where(by_count, 1, self.weights(scores))
        while low < high:
            middle = _middle(low, high)
            total = where(scores >= self._score(middle), weights, 0).sum()
            low, high = (middle, high) if total >= target else (low, middle - 1)
            if by_count and total == target:  # Any cut between two scores serves.
                break
        return self._score(low)

    def _key(self, score: Tile) -> Tile:
        magnitude = abs(score).bitcast(i32) >> self._spare_bits
        return where(score < 0, -magnitude, magnitude)

    def _score(self, key: Tile) -> Tile:
        magnitude = (abs(key) << self._spare_bits).bitcast(f32)
        return where(key < 0, -magnitude, magnitude)


def _middle(low: Tile, high: Tile) -> Tile:
    """Their mean, rounded up, with no overflow."""
    return (low | high) - ((low ^ high) >> 1)


def _add(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1]
