"""The equations, for one query i and one key j. Every kernel is a way to sum these terms.

    P  = exp(score - lse[i])            dv[j] = sum of P * dout[i]
    dP = dout[i] . v[j]                 dq[i] = sum of dS * k[j] * scale
    dS = P * (dP - delta[i])            dk[j] = sum of dS * q[i] * scale

P is the weight, and `delta[i] = dout[i] . out[i]` is the mean of a row's dP under its weights. A
cap's slope multiplies dS. Dropout makes dP, and the P in dv, either 0 or larger by its gain.

An lse of magnitude s is only good to s * 2**-24, and the forward pass may have summed its products
in another order. So where lse is huge it is not used: the kernel for dq *renormalises* the row,
which is to find its `row_max` and its `row_sum` again.
"""

from __future__ import annotations

import math

from rocke.lang import Value, exp2, fma, log2, where
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._softmax import LOG2_E

_HUGE = 256
"""Up to this, lse gives each weight to about 2**-14 of itself."""

NO_ROW_MAX = 0.0
"""The `row_max` of a row that is not renormalised. No other row has it."""

_NEARLY_ZERO = 2.0**-100


def is_huge(lse: Value) -> Value:
    return (abs(lse) > _HUGE) & (abs(lse) < math.inf)


class Equations:
    """The equations of one sequence under one query head."""

    def __init__(self, sequence: Sequence, head: Value) -> None:
        self._sequence, self._per_head = sequence, sequence.score_mod.of_head(head)
        self._spec = sequence.parameters.spec
        self._rate = sequence.scale * LOG2_E if self._spec.plain else LOG2_E

    @staticmethod
    def lse2(lse: Value) -> Value:
        """lse in base 2, as `weight` takes it. A row that sees no key has no weights."""
        return where(lse == -math.inf, math.inf, lse * LOG2_E)

    @staticmethod
    def lse2_of_sum(row_sum: Value) -> Value:
        """A renormalised row's `lse2`, from the sum of its weights below its highest score."""
        return where(row_sum == 0, math.inf, log2(row_sum, precise=False))

    @staticmethod
    def row_max(highest: Value) -> Value:
        """A renormalised row's `row_max`. With no keys, its highest score is minus infinity."""
        return where((highest == NO_ROW_MAX) | (highest == -math.inf), _NEARLY_ZERO, highest)

    def score(self, product: Value, i: Value, j: Value, *entries: Value) -> Value:
        """The score as `row_max` counts it: a plain one is not yet scaled."""
        if self._spec.plain:
            return product
        return self._sequence.score_mod.score(product, i, j, *self._per_head, *entries)

    def weight(self, score: Value, lse2: Value | float = 0.0) -> Value:
        """P, from a score less its `row_max`."""
        return exp2(fma(score, self._rate, -lse2))

    def ds_factor(self, weight: Value, product: Value) -> Value:
        """What `dP - delta` is multiplied by."""
        if not self._spec.capped:
            return weight
        saturation = self._sequence.score_mod.saturation(product)
        return weight * fma(saturation, -saturation, 1)

    def ds(self, ds_factor: Value, dp: Value, delta: Value, is_kept: Value | None) -> Value:
        if is_kept is not None:
            dp = where(is_kept, dp * self._sequence.gain, 0)
        return ds_factor * (dp - delta)

    def factor(self, result: str) -> Value:
        """What a finished accumulator is multiplied by."""
        return self._sequence.gain if result == "dv" else self._sequence.scale
