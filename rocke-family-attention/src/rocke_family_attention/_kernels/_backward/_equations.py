"""The equations, for one query i and one key j. Every kernel is a way to sum these terms.

    weight = exp(score - lse[i])                     dv[j] = sum of weight * dout[i]
    pull   = dout[i] . v[j]                          dq[i] = sum of change * k[j] * scale
    change = weight * (pull - delta[i])              dk[j] = sum of change * q[i] * scale

`delta[i] = dout[i] . out[i]` is the mean of a row's pulls. A cap's slope multiplies the change.
Dropout makes the pull, and the weight in dv, either 0 or larger by its gain.

An lse of magnitude s is only good to s * 2**-24, and the forward pass may have summed its products
in another order. So where lse is *vast* it is not used: the kernel for dq *renormalises* the row,
which is to find its highest score, its `peak`, and to sum its weights again.
"""

from __future__ import annotations

import math

from rocke.lang import Value, exp2, fma, log2, where
from rocke_family_attention._kernels._sequence import LOG2_E, Sequence

_VAST = 256
"""Up to this, lse gives each weight to about 2**-14 of itself."""

NO_PEAK = 0.0
"""The peak of a row that is not renormalised. No other row has it."""

_NEARLY_ZERO = 2.0**-100


def is_vast(lse: Value) -> Value:
    return (abs(lse) > _VAST) & (abs(lse) < math.inf)


class Terms:
    """Of one sequence under one query head."""

    def __init__(self, sequence: Sequence, head: Value) -> None:
        self._sequence, self._slope = sequence, sequence.slope(head)
        self._spec = sequence.parameters.spec
        self._rate = sequence.scale * LOG2_E if self._spec.plain else LOG2_E

    @staticmethod
    def level(lse: Value) -> Value:
        """lse as `weight` takes it. A row that sees no key has no weights."""
        return where(lse == -math.inf, math.inf, lse * LOG2_E)

    @staticmethod
    def level_of_total(total: Value) -> Value:
        """Of a renormalised row, from the total of its weights below its highest score."""
        return where(total == 0, math.inf, log2(total))

    @staticmethod
    def peak(highest: Value) -> Value:
        """Of a renormalised row, from its highest score. That is minus infinity with no keys."""
        return where((highest == NO_PEAK) | (highest == -math.inf), _NEARLY_ZERO, highest)

    def score(self, product: Value, i: Value, j: Value, *entries: Value) -> Value:
        """As peaks count it: a plain one is not yet scaled."""
        if self._spec.plain:
            return product
        return self._sequence.score(product, i, j, self._slope, *entries)

    def weight(self, score: Value, level: Value | float = 0.0) -> Value:
        """Of a score less its row's peak."""
        return exp2(fma(score, self._rate, -level))

    def steepness(self, weight: Value, product: Value) -> Value:
        """What `pull - delta` is multiplied by."""
        if not self._spec.capped:
            return weight
        saturation = self._sequence.saturation(product)
        return weight * fma(saturation, -saturation, 1)

    def change(self, steepness: Value, pull: Value, delta: Value, is_kept: Value | None) -> Value:
        if is_kept is not None:
            pull = where(is_kept, pull * self._sequence.gain, 0)
        return steepness * (pull - delta)

    def factor(self, result: str) -> Value:
        """What a finished sum is multiplied by."""
        return self._sequence.gain if result == "dv" else self._sequence.scale
