"""The K loop: which tiles of keys a work tile takes, and in what order.

Only a loop's first step can be ragged, and only its first `masked_steps` meet an edge.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

from rocke.lang import Value, ceil_div, maximum, minimum, uniform, where
from rocke_family_attention._kernels._sequence import Sequence


class KLoop(Protocol):
    """A K loop, in which no key is seen from `end` on, and none before `first_seen`."""

    first_seen: Value
    end: Value
    steps: Value
    masked_steps: Value

    def first_key(self, step: Value) -> Value:
        """The first key of any step. A tile after the last is not read."""


class Band:
    """The keys of a tile of queries.

    Some query sees those from `start` to `end`, and all see those from `low` to `high`.
    """

    def __init__(self, sequence: Sequence, first: Value, last: Value) -> None:
        last = minimum(last, sequence.queries - 1)
        self.start, end = sequence.key_range(first, last)
        self.end = maximum(minimum(end, sequence.held(sequence.cache("k"))), self.start)
        self.low, self.high = sequence.key_range(last, first)


class BandLoop:
    """One split's share: the tiles at the right edge, last first, and then the others in order.

    It starts at a multiple of `grain`, which is a power of two.
    """

    def __init__(
        self, band: Band, depth: int, grain: int, split: Value, splits: Value | int
    ) -> None:
        start, end, self._depth = band.start, band.end, depth
        self.first_seen = uniform(start)
        if grain > 1:
            start = where(end > start, start & -grain, start)
        share = ceil_div(end - start, depth * splits) * depth
        self._start = uniform(start + split * share)
        self.end = uniform(maximum(minimum(self._start + share, end), self._start))
        self.steps = ceil_div(self.end - self._start, depth)

        low, high = (
            minimum(maximum(key, self._start), self.end) - self._start
            for key in (band.low, band.high)
        )
        self._right_steps = uniform(self.steps - high // depth)
        self.masked_steps = uniform(minimum(self._right_steps + ceil_div(low, depth), self.steps))

    def first_key(self, step: Value) -> Value:
        tile = where(step < self._right_steps, self.steps - 1 - step, step - self._right_steps)
        return self._start + tile * self._depth


def between(start: Value, end: Value) -> Callable[[Value], Value]:
    """A test of a range in one comparison: from the lowest integer, what lies before it wraps."""
    lowest = -(2**31)
    shift, limit = lowest - start, functools.cache(lambda: maximum(end - start, 0) + lowest)
    return lambda x: x + shift < limit()
