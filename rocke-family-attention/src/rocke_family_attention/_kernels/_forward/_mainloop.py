"""The mainloop: when the tiled kernel loads, waits and computes. It has no count or barrier.

A step has these stages, and `_Step` prefetches each tensor at the first point where that can pay:

    wait K | scores | softmax | wait V | values            plain
    wait K | scores | wait V | softmax, values             paced
    wait K | scores | wait V | last values, softmax        interleaved

A paced step computes each weight between the matrix instructions, just ahead of its use. A lazy
softmax takes that order, unless it is interleaved or the matrix instruction reads LDS itself.

In ping-pong, a warpgroup holds the turn while it starts products, and never during its softmax.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from attrs import evolve, frozen

from rocke.ir import i32
from rocke.lang import Value, const, loop, maximum, schedule_fence, schedule_interleaved
from rocke.parts import OnlineSoftmax
from rocke.tile import Tile, Turns
from rocke_family_attention._kernels._forward._loaders import Loader
from rocke_family_attention._kernels._forward._math import Math
from rocke_family_attention._kernels._forward._online_softmax import Scores
from rocke_family_attention._kernels._forward._work_tile import WorkTile
from rocke_family_attention._kernels._tiles import Operand
from rocke_family_attention._spec._forward_traits import Traits

_Loader = TypeVar("_Loader", bound=Loader[Any])


@frozen(eq=False)
class _Carried:
    """What one step leaves the next. When interleaved, `weights` still await their values."""

    softmax: OnlineSoftmax[Tile]
    weights: Tile | None
    loader: dict[str, Any]


def mainloop(
    traits: Traits, work: WorkTile, math: Math, loader: _Loader, turns: Turns
) -> tuple[OnlineSoftmax[Tile], _Loader]:
    """The softmax over all of the work tile's keys."""
    spec = traits.spec

    def step(index: Value, carried: _Carried, *, masked: bool) -> _Carried:
        step = _Step(traits, math, loader.resumed(carried.loader), turns, carried)
        order = step.interleaved if spec.interleave else step.paced if math.is_paced else step.plain
        return order(index, masked)

    carried, first = _Carried(math.initial(), None, loader.state), const(int(spec.interleave), i32)
    if spec.interleave:
        carried = step(const(0, i32), carried, masked=True)
    else:
        turns.wait()
    middle = maximum(work.k_loop.masked_steps if spec.mask_free else work.k_loop.steps, first)
    carried = loop(middle, functools.partial(step, masked=True), carried, start=first)
    if spec.mask_free:
        carried = loop(
            work.k_loop.steps, functools.partial(step, masked=False), carried, start=middle
        )

    state, loader = carried.softmax, loader.resumed(carried.loader)
    loader.release_queries()
    if carried.weights is None:
        turns.give()
    else:
        (values,) = loader.wait("v")
        state = evolve(state, output=math.add(carried.weights, values, state.output).result())
        loader.release("v", values)
    return state, loader


class _Step:
    """One step, in any of the orders. It spends what it is given."""

    def __init__(
        self, traits: Traits, math: Math, loader: Loader[Any], turns: Turns, carried: _Carried
    ) -> None:
        self._traits, self._math, self._loader, self._turns = traits, math, loader, turns
        self._state, self._last_weights = carried.softmax, carried.weights
        self._values: list[Operand] = []

    def plain(self, index: Value, masked: bool) -> _Carried:
        math, loader = self._math, self._loader
        finish = self._start_scores(self._wait_for_keys(needs_values=True), index, masked)
        self._turns.give()
        scores = finish()
        weights, state = math.weigh(scores, scores.rescaled(self._state.output))
        weights = math.rounded(weights)

        values = self._wait_for_values()
        loader.prefetch("k")
        self._turns.wait()
        schedule_fence()
        output = math.add(weights, values, state.output).result()
        loader.release("v", values)
        loader.prefetch("v")
        return _Carried(evolve(state, output=output), None, loader.state)

    def paced(self, index: Value, masked: bool) -> _Carried:
        loader = self._loader
        scores = self._start_scores(self._wait_for_keys(needs_values=True), index, masked)()
        output = scores.rescaled(self._state.output)
        values = self._wait_for_values()
        loader.prefetch("k")
        state = self._math.weigh_and_add(scores, values, output)
        loader.release("v", values)
        loader.prefetch("v")
        return _Carried(state, None, loader.state)

    def interleaved(self, index: Value, masked: bool) -> _Carried:
        math, loader = self._math, self._loader
        keys = self._wait_for_keys(needs_values=self._last_weights is not None)
        if self._last_weights is None:
            scores = self._start_scores(keys, index, masked, is_first=True)()
            weights, state = math.weigh(scores, self._state.output)
        else:
            self._turns.wait()
            finish = self._start_scores(keys, index, masked)
            # Lanes exchange their maxima through LDS, which would have to follow all reads of V.
            if self._traits.v.reader:
                finish()
            values = self._wait_for_values()
            schedule_fence()
            product = math.add(self._last_weights, values, self._state.output)
            self._turns.give()
            weights, state = math.weigh(finish(), self._state.output)
            count = self._traits.pv.instructions
            schedule_interleaved(count, exponentials=-(-len(weights.layout.elements) // count))
            output = product.result()
            loader.release("v", values)
            state = evolve(state, output=finish().rescaled(output))
        for tensor in "kv":
            loader.prefetch(tensor)
        # Only now are the registers of the last weights free.
        return _Carried(state, math.rounded(weights), loader.state)

    def _wait_for_keys(self, *, needs_values: bool) -> Operand:
        together = needs_values and not self._traits.spec.staggered
        keys, *self._values = self._loader.wait("kv" if together else "k")
        return keys

    def _wait_for_values(self) -> Operand:
        return (self._values or self._loader.wait("v"))[0]

    def _start_scores(
        self, keys: Operand, index: Value, masked: bool, *, is_first: bool = False
    ) -> Callable[[], Scores]:
        """Starts Q·Kᵀ, and returns a function that waits for the scores.

        The first step always moves `row_max`.
        """
        loader, spec, acc = self._loader, self._traits.spec, None
        is_v_due, lazy = spec.staggered and not is_first, spec.lazy and not is_first
        score = self._math.scorer(index, masked=masked)  # Its loads are due before those below.
        if spec.early_v:
            loader.prefetch("v", more=is_v_due)
        for part, queries in enumerate(loader.queries, 1):
            loader.prefetch("k")
            schedule_fence()
            product = self._math.multiply(queries, keys, acc)
            if part < spec.k_slices:
                acc = product.result()
                loader.release("k", keys)
                (keys,) = loader.wait("k")
        loader.prefetch("v", more=is_v_due)

        @functools.cache
        def finish() -> Scores:
            products = product.result()
            loader.release("k", keys)
            return self._math.shift(self._state, score(products), index, lazy=lazy)

        return finish
