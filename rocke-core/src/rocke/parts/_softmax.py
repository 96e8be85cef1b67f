"""The online softmax, which takes a row's scores a part at a time."""

from __future__ import annotations

import math
import numbers
from typing import Any, Generic, TypeVar

import numpy as np
from attrs import frozen

from rocke.ir import i32
from rocke.ir._types import with_element
from rocke.lang import Value, elementwise, exp, exp2, fma, log, maximum, minimum, where
from rocke.lang._lifting import with_several_results
from rocke.lang._math import LOG2_E
from rocke.lang._tracer import fail
from rocke.lang._value import unify
from rocke.parts._operands import as_f32

Rows = TypeVar("Rows")

_LARGEST = float(np.finfo(np.float32).max)
_HUGE = 2.0**23
"""From here on, rounding an exponent can double its power of two, and soon overflow it."""

_NO_MAX: Any = -math.inf
_NO_SUM: Any = 0.0


@frozen(eq=False)
class OnlineSoftmax(Generic[Rows]):
    """A softmax's state after some of each row's scores. With no arguments, it has seen none.

    Attributes:
        row_max: The highest score so far, after scaling.
        row_sum: The sum of `exp(score - row_max)`.
        output: The sum of the values, each with that weight, for states that are to be merged. A
            loop over `update` keeps its own, and passes it to `normalise`.
    """

    row_max: Rows = _NO_MAX
    row_sum: Rows = _NO_SUM
    output: Rows = _NO_SUM

    def update(
        self, scores: Rows, over: str | None = None, *, scale: Any = 1.0, precise: bool = True
    ) -> tuple[Rows, Rows, OnlineSoftmax[Rows]]:
        """Takes more scores, at a subtraction, an fma and an exp2 each.

        Args:
            scores: A tile, in which minus infinity hides a score.
            over: The axis along a row. With None, each element is one more score of its own row.
            scale: A positive number or scalar, by which the scores are multiplied.
            precise: False saves the subtraction. A row's weights and sums then share a relative
                error of up to `|row_max| * 2**-22`, which only `normalise` cancels.

        Returns:
            The scores' weights in fp32; the decay, by which all that was weighted before must be
            multiplied; and the next state, whose `output` has had that decay.
        """
        if isinstance(scale, numbers.Real) and not 0 < float(scale) < math.inf:
            fail(f"a softmax's scale must be positive, not {scale}; multiply the scores instead")
        wide, before, scale = as_f32(scores), as_f32(self.row_max), as_f32(scale)
        highest = wide if over is None else wide.max(over)
        if precise:
            row_max, decay, rate, bias = _advance(highest, before, scale)
            weights = exp2(fma(wide - _shift(highest), rate, bias))
        else:
            row_max, decay, rate, bias = _advance_in_one_fma(highest, before, scale)
            weights = exp2(fma(wide, rate, bias))
        row_sum = fma(decay, self.row_sum, weights if over is None else weights.sum(over))
        output = self.output if self.output is _NO_SUM else decay * self.output
        return weights, decay, OnlineSoftmax(row_max, row_sum, output)

    def merge(self, *others: OnlineSoftmax[Rows]) -> OnlineSoftmax[Rows]:
        """The state after the scores of them all."""
        row_max: Any = self.row_max
        for other in others:
            row_max = maximum(row_max, other.row_max)

        def decayed(part: OnlineSoftmax[Any]) -> tuple[Any, Any]:
            decay = exp(_drop(part.row_max, row_max))
            return part.row_sum * decay, part.output * decay

        row_sum, output = decayed(self)
        for more, weighted in map(decayed, others):
            row_sum, output = row_sum + more, output + weighted
        return OnlineSoftmax(row_max, row_sum, output)

    def normalise(self, output: Rows | None = None, *, gain: Any = 1.0) -> Rows:
        """`output * gain / row_sum`, by default of its own output. A row that saw nothing is 0."""
        weighted: Any = self.output if output is None else output
        result: Rows = weighted * _share(self.row_sum, gain)
        return result

    def softmax(self, scores: Rows) -> Rows:
        """The softmax of some of the scores that it has taken, after scaling, in a second pass."""
        return self.normalise(exp(_below(as_f32(scores), _shift(self.row_max))))

    def log_sum_exp(self) -> Rows:
        """The logarithm of the sum of `exp(score)`. For a row that saw nothing, minus infinity."""
        row_sum: Any = self.row_sum
        result: Rows = self.row_max + log(row_sum, precise=False)
        return result

    @staticmethod
    def of_sink(sink: Rows, zeros: Rows = _NO_SUM) -> OnlineSoftmax[Rows]:
        """The state after one score that has no value: an attention sink. `zeros` is its output."""
        score = as_f32(sink)
        return OnlineSoftmax(score, as_f32(score != -math.inf), zeros)


@elementwise
def _drop(own: Value, highest: Value) -> Value:
    """A sink may be infinite, and is then the maximum."""
    return where(own == highest, 0, own - highest)


@elementwise
def _shift(highest: Value) -> Value:
    """What to subtract from a row's scores, so that hidden ones stay so if all are."""
    return where(highest == -math.inf, 0, highest)


@elementwise
def _below(score: Value, shift: Value) -> Value:
    """A tile's `-` could fuse with a product, and so leave the highest score far from 0."""
    return score - shift


@elementwise
def _share(row_sum: Value, gain: Value | float) -> Value:
    return where(row_sum == 0, 0, gain / row_sum)


@with_several_results
def _advance(highest: Value, before: Value | float, scale: Value | float) -> tuple[Value, ...]:
    """A row's maximum and decay, and the `rate` and `bias` for the scores less the `highest`.

    The bias makes up for the rounding of the scaled maximum, unless that is huge.
    """
    highest, before, scale = unify(highest, before, scale)
    own = highest * scale
    row_max = maximum(before, own)
    drop = where(abs(row_max) < _HUGE, fma(highest, scale, -row_max), _drop(own, row_max))
    return row_max, exp(_drop(before, row_max)), scale * LOG2_E, drop * LOG2_E


@with_several_results
def _advance_in_one_fma(
    highest: Value, before: Value | float, scale: Value | float
) -> tuple[Value, ...]:
    """`_advance`, with a `rate` and a `bias` for the scores themselves.

    The decay is of the rounded biases, so that their errors cancel. But a huge bias, as under a
    mask that adds -1e9, is too coarse. There the scores are so far apart that only the highest
    count, and the rate is a power of two, whose products are exact.
    """
    highest, before, scale = unify(highest, before, scale)
    own = highest * scale
    row_max = maximum(before, own)
    exponent = row_max * LOG2_E
    decay = exp2(minimum(before * LOG2_E - exponent, 0))  # `minimum` drops two infinities' NaN.

    power = (scale.bitcast(with_element(scale.type, i32)) & 0x7F800000).bitcast(scale.type)
    exact = where(own == row_max, minimum(highest * -power, _LARGEST), -math.inf)
    is_huge = abs(exponent) >= _HUGE
    return row_max, decay, where(is_huge, power, scale * LOG2_E), where(is_huge, exact, -exponent)
