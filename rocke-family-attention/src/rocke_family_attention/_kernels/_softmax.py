"""The online softmax's state, for a tile of rows or for one thread's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import frozen

from rocke.lang import Value, exp2, log2, maximum, where
from rocke.tile import Tile

LOG2_E = math.log2(math.e)

Rows = TypeVar("Rows", Tile, Value)


def _apply(function: Callable[..., Value], first: Rows, *others: Any) -> Rows:
    return first.map(function, *others) if isinstance(first, Tile) else function(first, *others)


def below(x: Rows, row_max: Rows) -> Rows:
    """`x - row_max`, and minus infinity where nothing is visible yet.

    This comes before any scaling: a mask may add the lowest float, which cannot be scaled.
    """
    return x - _apply(lambda row_max: where(row_max == -math.inf, 0, row_max), row_max)


@frozen(eq=False)
class Softmax(Generic[Rows]):
    """The result so far is `output / row_sum`, and its log-sum-exp `row_max + log(row_sum)`."""

    row_max: Rows
    row_sum: Rows
    output: Rows

    def merge(self, *others: Softmax[Rows]) -> Softmax[Rows]:
        """The state after the keys of them all."""
        row_max = self.row_max
        for other in others:
            row_max = _apply(maximum, row_max, other.row_max)

        def decayed(part: Softmax[Rows]) -> tuple[Rows, Rows]:
            # A sink may be infinite, and is then the maximum.
            drop = _apply(
                lambda own, highest: where(own == highest, 0, own - highest), part.row_max, row_max
            )
            decay = _apply(exp2, drop * LOG2_E)
            return part.row_sum * decay, part.output * decay

        row_sum, output = decayed(self)
        for more, weighted in map(decayed, others):
            row_sum, output = row_sum + more, output + weighted
        return Softmax(row_max, row_sum, output)

    def result(self, gain: Value) -> Rows:
        """The normalised output. A row that saw no key gives 0."""
        return self.output * _apply(lambda t: where(t == 0, 0, gain / t), self.row_sum)

    def log_sum_exp(self) -> Rows:
        return self.row_max + _apply(log2, self.row_sum) / LOG2_E

    @staticmethod
    def of_sink(sink: Rows, zeros: Rows) -> Softmax[Rows]:
        return Softmax(sink, _apply(lambda s: (s != -math.inf).to(s.dtype), sink), zeros)
