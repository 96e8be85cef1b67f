"""Bisection for the highest cut that keeps some number of scores, or some sum of weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rocke.dsl import Tile, bf16, clamp, f16, f32, full, i32, inline, reduce, where
from rocke_family_norm._sampling._summary import Row

_EVEN_STEPS = 6
"""So many steps halve a range of logits. Later ones halve a range of keys, so at most 32 follow."""


class Totals(NamedTuple):
    """How many some scores are, which fp32 holds exactly, and the sum of their weights."""

    number: Tile
    mass: Tile

    @classmethod
    def of(cls, is_in: Tile, weights: Tile) -> Totals:
        return cls(counted := is_in.to(f32), counted * weights)

    def plus(self, other: Totals) -> Totals:
        return Totals(self.number + other.number, self.mass + other.mass)

    def summed(self, axis: str) -> Totals:
        return Totals(*reduce(self, lambda a, b: (a[0] + b[0], a[1] + b[1]), axis, neutral=(0, 0)))


class Bracket:
    """The scores among which the cut lies. If none keeps `target`, the cut stays at the least.

    Its ends are keys: integers that have the order of the scores, and count those of their type.

    Attributes:
        kept: The totals from its low end upwards.
        above: Those above its high end.
    """

    def __init__(
        self, row: Row, least: Tile, top: Tile, kept: Totals, target: Tile, by_number: Tile | bool
    ) -> None:
        self._is_probs, self._target, self._by_number = row.is_probs, target, by_number
        self._spare_bits = {bf16: 16, f16: 13}.get(row.given.dtype, 0)
        self._low, self._high = self._key(least), self._key(top)
        self.kept, self.above = kept, Totals(full(0.0), full(0.0))

    @property
    def cut(self) -> Tile:
        return self._score(self._low)

    @property
    def is_open(self) -> Tile:
        """Whether it may hold different scores."""
        return self._low < self._high

    def holds(self, scores: Tile) -> Tile:
        return (scores >= self.cut) & (scores <= self._score(self._high))

    @inline
    def narrow(self, totals_from: Callable[[Tile], Totals], until: int = 1) -> None:
        """Halves it until it holds at most so many scores, or only equal ones."""
        steps = 0
        while self.is_open and self.kept.number - self.above.number > until:
            low, high = self._low, self._high
            middle = (low | high) - ((low ^ high) >> 1)  # The mean, rounded up, with no overflow.
            if not self._is_probs and steps < _EVEN_STEPS:
                middle = clamp(self._key((self.cut + self._score(high)) / 2), low + 1, high)
            found = totals_from(self._score(middle))
            if where(self._by_number, found.number, found.mass) >= self._target:
                self._low, self.kept = middle, found
            else:
                self._high, self.above = middle - 1, found
            steps += 1

    def _key(self, score: Tile) -> Tile:
        magnitude = abs(score).bitcast(i32) >> self._spare_bits
        return where(score < 0, -magnitude, magnitude)

    def _score(self, key: Tile) -> Tile:
        magnitude = (abs(key) << self._spare_bits).bitcast(f32)
        return where(key < 0, -magnitude, magnitude)
