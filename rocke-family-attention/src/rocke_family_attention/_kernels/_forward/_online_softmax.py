"""From one step's scores to its weights, and what they do to the online softmax.

In the K loop, `row_max` counts in the scores' own unit, and each thread has a part of `row_sum`.

A *lazy* softmax moves `row_max` only when a score far exceeds it. Any value gives the same result,
so most steps then need no exchange between lanes, no subtraction and no rescaling.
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
from rocke.parts import OnlineSoftmax
from rocke.tile import Deferred, Tile, reduce, reduce_in_threads
from rocke_family_attention._kernels._softmax import LOG2_E, below
from rocke_family_attention._kernels._tiles import sum_over_keys

_SLACK = 8
"""A lazy weight may exceed `row_max`'s by 2 to this power. With a lift of 7, fp16 holds it."""

_DEPTH = 40
"""`follow` keeps `row_sum` below 2 to this power, far from where fp32's sums overflow."""

_LARGEST_BIAS = 256
"""Up to this, rounding the bias moves a weight by less than 2**-16 of itself."""


@frozen(eq=False)
class Scores:
    """The weights are `exp2(values * rate + bias)`. `row_sum` has decayed, but lacks them.

    The output is to be multiplied by `decay`, if `has_moved`. None means always. With dropout,
    `kept` says of each register whether its weight counts in the output, and not just the sum.
    """

    values: Tile
    bias: Tile
    row_max: Tile
    row_sum: Tile
    decay: Tile
    has_moved: Value | None = None
    kept: Callable[[int], Value] | None = None

    def dropped(self, register: int, weight: Value) -> Value:
        return where(self.kept(register), weight, 0) if self.kept else weight

    def rescaled(self, output: Tile) -> Tile:
        if self.has_moved is None:
            return output * self.decay
        return branch(rarely(self.has_moved), lambda: output * self.decay, lambda: output)


def _scalars(tile: Tile) -> list[Value]:
    return [item for chunk in tile.chunks for item in chunk]


class SoftmaxSteps:
    """The online softmax's steps, for scores that count in a positive `unit`.

    The weight at `row_max` is 2 to the `lift`, so that a narrow type keeps small ones' digits.
    """

    def __init__(self, unit: Value, lift: int) -> None:
        self._unit, self._rate, self._lift = unit, unit * LOG2_E, lift

    def begin(self, scores: Tile, output: Tile) -> OnlineSoftmax[Tile]:
        """The state before any key. Both tiles are zeros."""
        row_sum = sum_over_keys(scores)
        rows = reduce(row_sum, operator.add, over="k").layout
        return OnlineSoftmax(
            Tile.full(rows, -math.inf, f32, 1), Tile.full(row_sum.layout, 0, f32, 1), output
        )

    def end(self, state: OnlineSoftmax[Tile]) -> OnlineSoftmax[Tile]:
        row_sum = reduce(state.row_sum, operator.add, over="k")
        lower = 2.0**-self._lift
        row_sum, output = (x * lower if self._lift else x for x in (row_sum, state.output))
        return OnlineSoftmax(state.row_max * self._unit, row_sum, output)

    def shift(self, state: OnlineSoftmax[Tile], scores: Tile, *, lazy: bool) -> Scores:
        """Makes `row_max` the highest score so far, or with `lazy` not far below that."""
        own_max = reduce_in_threads(scores, maximum, over="k").in_chunks(1)

        def move() -> Scores:
            row_max = reduce(own_max, maximum, over="k").map(maximum, state.row_max)
            return self._moved(state, scores, row_max)

        if not lazy:
            return move()
        bias, ones = state.row_max * -self._rate, Tile.full(state.row_max.layout, 1, f32, 1)
        is_low = own_max.map(fma, self._rate, bias) <= _SLACK
        is_near = is_low & (bias.map(abs) <= _LARGEST_BIAS)
        moves = any_lane(~functools.reduce(operator.and_, (chunk[0] for chunk in is_near.chunks)))
        stay = Scores(
            scores, bias + self._lift if self._lift else bias, state.row_max, state.row_sum, ones
        )
        return evolve(branch(rarely(moves), move, lambda: stay), has_moved=moves)

    def follow(self, state: OnlineSoftmax[Tile], scores: Tile) -> Scores:
        """Makes `row_max` this step's highest score, even if that is below the last one's.

        So each step's weights fill their type's range, and a long tail beside one high score is not
        rounded away. It falls only so far that `row_sum` stays below 2 to the `_DEPTH`.
        """
        own_max = reduce_in_threads(scores, maximum, over="k").in_chunks(1)
        bits = log2(state.row_sum, precise=False) - _DEPTH
        floors = bits.map(fma, 1 / self._rate, state.row_max)
        return self._moved(state, scores, reduce(own_max.map(maximum, floors), maximum, over="k"))

    def _moved(self, state: OnlineSoftmax[Tile], scores: Tile, row_max: Tile) -> Scores:
        decay = (below(state.row_max, row_max) * self._rate).map(exp2)
        lift = Tile.full(row_max.layout, self._lift or -0.0, f32, 1)
        return Scores(below(scores, row_max), lift, row_max, state.row_sum * decay, decay)

    def weigh(self, scores: Scores, output: Tile) -> tuple[Tile, OnlineSoftmax[Tile]]:
        """The weights, and the state with them counted and with that output."""
        weights = scores.values.map(fma, self._rate, scores.bias).map(exp2)
        state = OnlineSoftmax(scores.row_max, scores.row_sum + sum_over_keys(weights), output)
        if scores.kept:
            registers = itertools.count()
            weights = weights.each(lambda weight: scores.dropped(next(registers), weight))
        return weights, state

    def weigh_gradually(
        self, scores: Scores, dtype: Scalar
    ) -> tuple[Deferred, Callable[[Tile], OnlineSoftmax[Tile]]]:
        """`weigh`, two rounded weights at a time. Ask for the state once all have been used."""
        layout, rows = scores.values.layout, scores.row_sum.layout
        row_sums, biases = _scalars(scores.row_sum), _scalars(scores.bias)
        values = _scalars(scores.values)

        def weight(register: int) -> Value:
            row = rows.elements.index(layout.elements[register].without("k"))
            result = exp2(fma(values[register], self._rate, biases[row]))
            row_sums[row] += result
            return scores.dropped(register, result)

        def pair(first: int) -> Value:
            return narrow_finite(vector([weight(first), weight(first + 1)]), dtype)

        def state(output: Tile) -> OnlineSoftmax[Tile]:
            return OnlineSoftmax(
                scores.row_max, Tile(rows, tuple(vector([x]) for x in row_sums)), output
            )

        firsts = range(0, len(layout.elements), 2)
        pairs = [functools.cache(functools.partial(pair, first)) for first in firsts]
        return Deferred(layout, dtype, 2, pairs), state
