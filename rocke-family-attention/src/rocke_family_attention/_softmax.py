"""The running softmax, for a tile of rows or for one thread's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import frozen

from rocke.lang import Value, exp2, log2, maximum, where
from rocke.tile import Tile
from rocke_family_attention._sequence import LOG2_E

Rows = TypeVar("Rows", Tile, Value)
_Reduce = Callable[[Rows, Callable[[Value, Value], Value]], Rows]


def _apply(function: Callable[..., Value], first: Rows, *others: Any) -> Rows:
    return first.map(function, *others) if isinstance(first, Tile) else function(first, *others)


def _exp_below(x: Rows, peak: Rows, unit: Value | float = 1) -> Rows:
    """`exp((x - peak) * unit)`, and 0 where nothing is visible yet.

    The difference comes first: a mask may add the lowest float, which cannot be scaled.
    """
    floor = _apply(lambda peak: where(peak == -math.inf, 0, peak), peak)
    return _apply(exp2, (x - floor) * (unit * LOG2_E))


@frozen(eq=False)
class Softmax(Generic[Rows]):
    """The result so far is `output / total`, and its log-sum-exp is `peak + log(total)`."""

    peak: Rows
    total: Rows
    output: Rows

    def peak_with(self, scores: Rows, over_keys: _Reduce[Rows]) -> Rows:
        return _apply(maximum, over_keys(scores, maximum), self.peak)

    def weigh(
        self, scores: Rows, peak: Rows, over_keys: _Reduce[Rows], unit: Value
    ) -> tuple[Rows, Rows, Softmax[Rows]]:
        """The weights of more keys, the factor by which the output decays, and the new state.

        Its output is left as it was. The scores and the peaks count in a positive `unit`.
        """
        weights, decay = (_exp_below(x, peak, unit) for x in (scores, self.peak))
        total = self.total * decay + over_keys(weights, Value.__add__)
        return weights, decay, Softmax(peak, total, self.output)

    def merge(self, other: Softmax[Rows]) -> Softmax[Rows]:
        """The state after the keys of both."""
        peak = _apply(maximum, self.peak, other.peak)
        mine, theirs = (_exp_below(part.peak, peak) for part in (self, other))
        total = self.total * mine + other.total * theirs
        return Softmax(peak, total, self.output * mine + other.output * theirs)

    def result(self, gain: Value) -> Rows:
        """A row that saw no key gives 0."""
        return self.output * _apply(lambda t: where(t == 0, 0, gain / t), self.total)

    def log_sum_exp(self) -> Rows:
        return self.peak + _apply(log2, self.total) / LOG2_E

    @staticmethod
    def of_sink(sink: Rows, zeros: Rows) -> Softmax[Rows]:
        return Softmax(sink, _apply(lambda s: (s != -math.inf).to(s.dtype), sink), zeros)
