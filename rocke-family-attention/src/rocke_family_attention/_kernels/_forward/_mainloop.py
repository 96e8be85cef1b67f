"""The mainloop: when the tiled kernel loads, waits and computes. It has no count or barrier.

A step has these stages, and each tensor is prefetched at the first point where that can pay:

    wait K | scores | softmax | wait V | values            plain
    wait K | scores | wait V | softmax, values             paced
    wait K | scores | wait V | last values, softmax        interleaved

A paced step computes each weight between the matrix instructions, just ahead of its use. A lazy
softmax takes that order, unless it is interleaved or the matrix instruction reads LDS itself.

Starting products is marked as matrix work, and the softmax never is. Ping-pong goes by those marks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from rocke.lang import Value, schedule_fence, schedule_interleaved
from rocke.parts import OnlineSoftmax
from rocke.tile import Pipe, Streams, Tile
from rocke_family_attention._kernels._forward._math import Math
from rocke_family_attention._kernels._forward._online_softmax import Scores
from rocke_family_attention._kernels._k_loop import KLoop
from rocke_family_attention._kernels._tiles import Operand
from rocke_family_attention._spec._forward_traits import Traits


@frozen(eq=False)
class Carried:
    """What one step leaves the next. When interleaved, `weights` still await their values."""

    softmax: OnlineSoftmax[Tile]
    weights: Tile | None = None


@frozen(eq=False)
class Mainloop:
    """The softmax over all of a work tile's keys, whose tiles are the `streams` k and v."""

    _traits: Traits
    _math: Math
    _pipe: Pipe
    _streams: Streams
    _queries: Sequence[Operand]

    def run(self, k_loop: KLoop) -> Carried:
        """All that needs the queries."""
        spec, streams, carried = self._traits.spec, self._streams, Carried(self._math.initial())
        order = (
            self._interleaved
            if spec.interleave
            else self._paced
            if self._math.is_paced
            else self._plain
        )
        masked, unmasked = (functools.partial(order, masked=x) for x in (True, False))
        if spec.interleave:
            carried = streams.once(self._first, carried)
        # Otherwise one step's second product and the next step's first are one piece of work.
        with contextlib.nullcontext() if spec.interleave else self._pipe.matrix_work():
            if not spec.mask_free:
                return streams.loop(masked, carried)
            return streams.loop(unmasked, streams.loop(masked, carried, stop=k_loop.masked_steps))

    def finish(self, carried: Carried) -> OnlineSoftmax[Tile]:
        """Adds the values that the last weights still await."""
        if carried.weights is None:
            return carried.softmax
        (values,) = self._streams.wait("v")
        output = self._math.add(carried.weights, values, carried.softmax.output).result()
        self._streams.release("v")
        return evolve(carried.softmax, output=output)

    def _plain(self, index: Value, carried: Carried, *, masked: bool) -> Carried:
        math, streams = self._math, self._streams
        keys, wait_for_values = self._wait_for_keys()
        finish = self._start_scores(keys, index, carried.softmax, masked)
        with self._pipe.other_work():
            scores = finish()
            weights, state = math.weigh(scores, scores.rescaled(carried.softmax.output))
            weights, values = math.rounded(weights), wait_for_values()
            streams.prefetch("k")
        schedule_fence()
        output = math.add(weights, values, state.output).result()
        streams.release("v")
        streams.prefetch("v")
        return Carried(evolve(state, output=output))

    def _paced(self, index: Value, carried: Carried, *, masked: bool) -> Carried:
        keys, wait_for_values = self._wait_for_keys()
        scores = self._start_scores(keys, index, carried.softmax, masked)()
        output, values = scores.rescaled(carried.softmax.output), wait_for_values()
        self._streams.prefetch("k")
        state = self._math.weigh_and_add(scores, values, output)
        self._streams.release("v")
        self._streams.prefetch("v")
        return Carried(state)

    def _first(self, index: Value, carried: Carried) -> Carried:
        """The first of the interleaved steps, which has no earlier weights."""
        (keys,) = self._streams.wait("k")
        scores = self._start_scores(keys, index, carried.softmax, True, is_first=True)()
        weights, state = self._math.weigh(scores, carried.softmax.output)
        self._streams.prefetch("k", "v")
        return Carried(state, self._math.rounded(weights))

    def _interleaved(self, index: Value, carried: Carried, *, masked: bool) -> Carried:
        math, output = self._math, carried.softmax.output
        assert carried.weights is not None
        keys, wait_for_values = self._wait_for_keys()
        with self._pipe.matrix_work():
            finish = self._start_scores(keys, index, carried.softmax, masked)
            # Lanes exchange their maxima through LDS, which would have to follow all reads of V.
            if self._traits.pv.reader("dv"):
                finish()
            values = wait_for_values()
            schedule_fence()
            product = math.add(carried.weights, values, output)
        weights, state = math.weigh(finish(), output)
        count = self._traits.pv.instructions
        schedule_interleaved(count, exponentials=-(-len(weights.layout.elements) // count))
        output = product.result()
        self._streams.release("v")
        state = evolve(state, output=finish().rescaled(output))
        self._streams.prefetch("k", "v")
        # Only now are the registers of the last weights free.
        return Carried(state, math.rounded(weights))

    def _wait_for_keys(self) -> tuple[Operand, Callable[[], Operand]]:
        """The keys, and a function for the values. Unless staggered, those come with the keys."""
        if self._traits.spec.staggered:
            return self._streams.wait("k")[0], lambda: self._streams.wait("v")[0]
        keys, values = self._streams.wait("k", "v")
        return keys, lambda: values

    def _start_scores(
        self,
        keys: Operand,
        index: Value,
        state: OnlineSoftmax[Tile],
        masked: bool,
        *,
        is_first: bool = False,
    ) -> Callable[[], Scores]:
        """Starts Q·Kᵀ, and returns a function that waits for the scores.

        The first step always moves `row_max`.
        """
        streams, spec, acc = self._streams, self._traits.spec, None
        is_v_due, lazy = spec.staggered and not is_first, spec.lazy and not is_first
        score = self._math.scorer(index, masked=masked)  # Its loads are due before those below.
        if spec.early_v:
            streams.prefetch("v", is_due=is_v_due)
        for part, queries in enumerate(self._queries, 1):
            streams.prefetch("k")
            schedule_fence()
            product = self._math.multiply(queries, keys, acc)
            if part < spec.k_slices:
                acc = product.result()
                streams.release("k")
                (keys,) = streams.wait("k")
        streams.prefetch("v", is_due=is_v_due)

        @functools.cache
        def finish() -> Scores:
            products = product.result()
            streams.release("k")
            return self._math.shift(state, score(products), index, lazy=lazy)

        return finish
