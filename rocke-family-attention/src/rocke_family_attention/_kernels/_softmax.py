"""The running softmax, for a tile of rows or for one thread's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import frozen

from rocke.lang import Value, exp2, log2, maximum, where
from rocke.tile import Tile
from rocke_family_attention._kernels._sequence import LOG2_E

Rows = TypeVar("Rows", Tile, Value)


def _apply(function: Callable[..., Value], first: Rows, *others: Any) -> Rows:
    return first.map(function, *others) if isinstance(first, Tile) else function(first, *others)


def below(x: Rows, peak: Rows) -> Rows:
    """`x - peak`, and minus infinity where nothing is visible yet.

    This comes before any scaling: a mask may add the lowest float, which cannot be scaled.
    """
    return x - _apply(lambda peak: where(peak == -math.inf, 0, peak), peak)


@frozen(eq=False)
class Softmax(Generic[Rows]):
    """The result so far is `output / total`, and its log-sum-exp is `peak + log(total)`."""

    peak: Rows
    total: Rows
    output: Rows

    def merge(self, *others: Softmax[Rows]) -> Softmax[Rows]:
        """The state after the keys of them all."""
        peak = self.peak
        for other in others:
            peak = _apply(maximum, peak, other.peak)

        def decayed(part: Softmax[Rows]) -> tuple[Rows, Rows]:
            # A sink may be infinite, and is then the peak.
            drop = _apply(lambda own, top: where(own == top, 0, own - top), part.peak, peak)
            decay = _apply(exp2, drop * LOG2_E)
            return part.total * decay, part.output * decay

        total, output = decayed(self)
        for more, weighted in map(decayed, others):
            total, output = total + more, output + weighted
        return Softmax(peak, total, output)

    def result(self, gain: Value) -> Rows:
        """A row that saw no key gives 0."""
        return self.output * _apply(lambda t: where(t == 0, 0, gain / t), self.total)

    def log_sum_exp(self) -> Rows:
        return self.peak + _apply(log2, self.total) / LOG2_E

    @staticmethod
    def of_sink(sink: Rows, zeros: Rows) -> Softmax[Rows]:
        return Softmax(sink, _apply(lambda s: (s != -math.inf).to(s.dtype), sink), zeros)
