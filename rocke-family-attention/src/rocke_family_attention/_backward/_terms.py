"""The equations, for one query i and one key j. Every kernel is a way to sum these terms.

    weight = exp(score - lse[i])                     dv[j] = sum of weight * dout[i]
    pull   = dout[i] . v[j]                          dq[i] = sum of change * k[j] * scale
    change = weight * (pull - delta[i])              dk[j] = sum of change * q[i] * scale

`delta[i] = dout[i] . out[i]` is the mean of a row's pulls. A cap's slope multiplies the change.
Dropout makes the pull, and the weight in dv, either 0 or larger by its gain.

The kernel for dq leaves each row's *statistics* in the workspace, for those that follow it.
"""

from __future__ import annotations

import math

from rocke.expr import Expr, ceil_div, field
from rocke.ir import f32, i64
from rocke.lang import Value, exp2, fma, where
from rocke.tile import TensorView
from rocke_family_attention._sequence import LOG2_E, Sequence
from rocke_family_attention._spec import AttentionSpec
from rocke_family_attention._tensors import FLOATS

RUN = 4
"""A sequence's statistics start at a multiple of this, and are padded to one."""


def statistics(spec: AttentionSpec) -> tuple[str, ...]:
    """Beside a mask of -1e9, lse has no digits left for the sum of a row's weights.

    So with a mask of floats they are summed again, and `share` is the reciprocal of that.
    """
    return ("level", "delta", "share") if spec.dtypes.get("mask") in FLOATS else ("level", "delta")


def workspace_bytes(spec: AttentionSpec) -> Expr:
    rows = field("q_size_q") * (1 if "cu_seqlens_q" in spec.dtypes else field("batch"))
    padded = (ceil_div(rows, RUN) + field("batch")) * RUN
    return padded * field("nhead_q") * len(statistics(spec)) * f32.bytes


class Terms:
    """Of one sequence under one query head."""

    def __init__(self, sequence: Sequence, head: Value) -> None:
        self._sequence, self._head, self._slope = sequence, head, sequence.slope(head)
        self._parameters, self._spec = sequence.parameters, sequence.parameters.spec

    def statistic(self, name: str) -> TensorView:
        """Over its queries, and the padding after them."""
        sequence, parameters = self._sequence, self._parameters
        batch, heads = (parameters.fact(count).to(i64) for count in ("batch", "nhead_q"))
        rows, first = parameters.size("q", "q"), sequence.first_query.to(i64)
        if "cu_seqlens_q" not in parameters:
            rows, first = rows * batch, rows * sequence.batch.to(i64)
        line = statistics(self._spec).index(name) * heads + self._head.to(i64)
        start = line * (_padded(rows) + batch * RUN) + (first & -RUN) + sequence.batch.to(i64) * RUN
        base = parameters.pointer("workspace") + start * f32.bytes
        return TensorView(base, f32, {"q": _padded(sequence.queries)}, {"q": 1}, "q", RUN, True)

    def level(self, lse: Value) -> Value:
        """lse as `weight` takes it. A row that sees no key has no weights."""
        return where(lse == -math.inf, math.inf, lse * LOG2_E if self._spec.plain else lse)

    @staticmethod
    def share(total: Value) -> Value:
        return where(total == 0, 0, 1 / total)

    def weight(self, product: Value, level: Value, i: Value, j: Value) -> Value:
        if self._spec.plain:
            return exp2(fma(product, self._sequence.scale * LOG2_E, -level))
        # A mask may add the lowest float, which cannot be scaled.
        return exp2((self._sequence.score(product, i, j, self._head, self._slope) - level) * LOG2_E)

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


def _padded(count: Value) -> Value:
    return count + (RUN - 1) & -RUN
