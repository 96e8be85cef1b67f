"""The equations, for one query i and one key j. Every kernel is a way to sum these terms.

    weight = exp(score - lse[i])                     dv[j] = sum of weight * dout[i]
    pull   = dout[i] . v[j]                          dq[i] = sum of change * k[j] * scale
    change = weight * (pull - delta[i])              dk[j] = sum of change * q[i] * scale

`delta[i] = dout[i] . out[i]` is the mean of a row's pulls. A cap's slope multiplies the change.
Dropout makes the pull, and the weight in dv, either 0 or larger by its gain.
"""

from __future__ import annotations

import math

from rocke.lang import Value, exp2, fma, where
from rocke_family_attention._sequence import LOG2_E, Sequence


class Terms:
    """Of one sequence under one query head."""

    def __init__(self, sequence: Sequence, head: Value) -> None:
        self._sequence, self._slope = sequence, sequence.slope(head)
        self._spec = sequence.parameters.spec

    def level(self, lse: Value) -> Value:
        """lse as `weight` takes it. A row that sees no key has no weights."""
        return where(lse == -math.inf, math.inf, lse * LOG2_E if self._spec.plain else lse)

    @staticmethod
    def share(total: Value) -> Value:
        return where(total == 0, 0, 1 / total)

    def weight(self, product: Value, level: Value, i: Value, j: Value, *entries: Value) -> Value:
        if self._spec.plain:
            return exp2(fma(product, self._sequence.scale * LOG2_E, -level))
        # A mask may add the lowest float, which cannot be scaled.
        return exp2((self._sequence.score(product, i, j, self._slope, *entries) - level) * LOG2_E)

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
