"""From one step's scores to its weights, and what they do to the running softmax.

During the walk, peaks count in the scores' own unit, and each thread keeps its own part of a total.

A *lazy* softmax moves a peak only when a score far exceeds it. Any peak gives the same result, so
most steps then need no exchange between lanes, no subtraction and no rescaling.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

from attrs import evolve, frozen

from rocke.ir import Scalar, f32
from rocke.lang import (
    Value,
    any_lane,
    branch,
    exp2,
    fma,
    log2,
    maximum,
    narrow_finite,
    rarely,
    vector,
    where,
)
from rocke.tile import Deferred, Tile, reduce, reduce_in_threads
from rocke_family_attention._kernels._sequence import LOG2_E
from rocke_family_attention._kernels._softmax import Softmax, below

_SLACK = 8
"""A lazy weight may exceed the peak's by 2 to this power. With a lift of 7, fp16 still holds it."""

_DEPTH = 40
"""`follow` keeps the total below 2 to this power, far from where fp32's sums overflow."""

_LARGEST_BIAS = 256
"""Up to this, rounding the bias moves a weight by less than 2**-16 of itself."""


@frozen(eq=False)
class Scores:
    """The weights are `exp2(values * rate + bias)`. `total` has decayed, but lacks them.

    The output is to be multiplied by `decay`, if `has_moved`. None means always. With dropout,
    `kept` says of each register whether its weight counts in the output, and not just the total.
    """

    values: Tile
    bias: Tile
    peak: Tile
    total: Tile
    decay: Tile
    has_moved: Value | None = None
    kept: Callable[[int], Value] | None = None

    def dropped(self, register: int, weight: Value) -> Value:
        return where(self.kept(register), weight, 0) if self.kept else weight

    def rescaled(self, output: Tile) -> Tile:
        if self.has_moved is None:
            return output * self.decay
        return branch(rarely(self.has_moved), lambda: output * self.decay, lambda: output)


def _over_keys(tile: Tile) -> Tile:
    return reduce_in_threads(tile, operator.add, over="k").in_chunks(1)


def _scalars(tile: Tile) -> list[Value]:
    return [item for chunk in tile.chunks for item in chunk]


class Weigher:
    """For scores that count in a positive `unit`.

    The weight at the peak is 2 to the `lift`, so that a narrow type keeps the digits of small ones.
    """

    def __init__(self, unit: Value, lift: int) -> None:
        self._unit, self._rate, self._lift = unit, unit * LOG2_E, lift

    def begin(self, scores: Tile, output: Tile) -> Softmax[Tile]:
        """The state before any key. Both tiles are zeros."""
        total = _over_keys(scores)
        rows = reduce(total, operator.add, over="k").layout
        return Softmax(
            Tile.full(rows, -math.inf, f32, 1), Tile.full(total.layout, 0, f32, 1), output
        )

    def end(self, state: Softmax[Tile]) -> Softmax[Tile]:
        total = reduce(state.total, operator.add, over="k")
        lower = 2.0**-self._lift
        total, output = (x * lower if self._lift else x for x in (total, state.output))
        return Softmax(state.peak * self._unit, total, output)

    def shift(self, state: Softmax[Tile], scores: Tile, *, lazy: bool) -> Scores:
        """The peak is the highest score so far, or with `lazy` not far below that."""
        tops = reduce_in_threads(scores, maximum, over="k").in_chunks(1)

        def move() -> Scores:
            peak = reduce(tops, maximum, over="k").map(maximum, state.peak)
            return self._moved(state, scores, peak)

        if not lazy:
            return move()
        bias, ones = state.peak * -self._rate, Tile.full(state.peak.layout, 1, f32, 1)
        is_low = tops.map(fma, self._rate, bias) <= _SLACK
        is_near = is_low & (bias.map(abs) <= _LARGEST_BIAS)
        moves = any_lane(~functools.reduce(operator.and_, (chunk[0] for chunk in is_near.chunks)))
        stay = Scores(
            scores, bias + self._lift if self._lift else bias, state.peak, state.total, ones
        )
        return evolve(branch(rarely(moves), move, lambda: stay), has_moved=moves)

    def follow(self, state: Softmax[Tile], scores: Tile) -> Scores:
        """The peak is this step's highest score, even if that is below the last one's.

        So each step's weights fill their type's range, and a long tail beside one high score is not
        rounded away. The peak falls only so far that the total stays below 2 to the `_DEPTH`.
        """
        tops = reduce_in_threads(scores, maximum, over="k").in_chunks(1)
        floors = (state.total.map(log2) - _DEPTH).map(fma, 1 / self._rate, state.peak)
        return self._moved(state, scores, reduce(tops.map(maximum, floors), maximum, over="k"))

    def _moved(self, state: Softmax[Tile], scores: Tile, peak: Tile) -> Scores:
        decay = (below(state.peak, peak) * self._rate).map(exp2)
        lift = Tile.full(peak.layout, self._lift or -0.0, f32, 1)
        return Scores(below(scores, peak), lift, peak, state.total * decay, decay)

    def weigh(self, scores: Scores, output: Tile) -> tuple[Tile, Softmax[Tile]]:
        """The weights, and the state with them counted and with that output."""
        weights = scores.values.map(fma, self._rate, scores.bias).map(exp2)
        state = Softmax(scores.peak, scores.total + _over_keys(weights), output)
        if scores.kept:
            registers = itertools.count()
            weights = weights.each(lambda weight: scores.dropped(next(registers), weight))
        return weights, state

    def weigh_gradually(
        self, scores: Scores, dtype: Scalar
    ) -> tuple[Deferred, Callable[[Tile], Softmax[Tile]]]:
        """`weigh`, two rounded weights at a time. Ask for the state once all have been used."""
        layout, rows = scores.values.layout, scores.total.layout
        totals, biases = _scalars(scores.total), _scalars(scores.bias)
        values = _scalars(scores.values)

        def weight(register: int) -> Value:
            row = rows.elements.index(layout.elements[register].without("k"))
            result = exp2(fma(values[register], self._rate, biases[row]))
            totals[row] += result
            return scores.dropped(register, result)

        def pair(first: int) -> Value:
            return narrow_finite(vector([weight(first), weight(first + 1)]), dtype)

        def state(output: Tile) -> Softmax[Tile]:
            return Softmax(scores.peak, Tile(rows, tuple(vector([x]) for x in totals)), output)

        firsts = range(0, len(layout.elements), 2)
        pairs = [functools.cache(functools.partial(pair, first)) for first in firsts]
        return Deferred(layout, dtype, 2, pairs), state
