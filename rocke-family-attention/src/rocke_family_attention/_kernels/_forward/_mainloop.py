"""When the tiled kernel fetches, waits and computes. No count or barrier is written here.

A step has these stages, and `_Step` tops each ring up at the first point where that can pay:

    take K | scores | softmax | take V | values            plain
    take K | scores | take V | softmax, values             paced
    take K | scores | take V | last values, softmax        interleaved

A paced step computes each weight between the matrix instructions, just ahead of its use. A lazy
softmax takes that order, unless it is interleaved or the matrix instruction reads LDS itself.

In ping-pong, a team holds the turn while it starts products, and never during its softmax.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from attrs import evolve, frozen

from rocke.ir import i32
from rocke.lang import Value, const, loop, maximum, schedule_fence, schedule_interleaved
from rocke.tile import Tile, Turns
from rocke_family_attention._kernels._forward._loaders import Feed
from rocke_family_attention._kernels._forward._math import Math, Operand
from rocke_family_attention._kernels._forward._online_softmax import Scores
from rocke_family_attention._kernels._forward._work_tile import Block
from rocke_family_attention._kernels._softmax import Softmax
from rocke_family_attention._spec._forward_traits import Design

_Feed = TypeVar("_Feed", bound=Feed[Any])


@frozen(eq=False)
class _Carried:
    """From one step to the next. When interleaved, `weights` still await their values."""

    softmax: Softmax[Tile]
    weights: Tile | None
    feed: dict[str, Any]


def walk(
    design: Design, block: Block, math: Math, feed: _Feed, turns: Turns
) -> tuple[Softmax[Tile], _Feed]:
    """The softmax over all of the block's keys."""
    spec = design.spec

    def step(index: Value, carried: _Carried, *, masked: bool) -> _Carried:
        step = _Step(design, math, feed.resumed(carried.feed), turns, carried)
        order = step.interleaved if spec.interleave else step.paced if math.is_paced else step.plain
        return order(index, masked)

    carried, first = _Carried(math.nothing(), None, feed.state), const(int(spec.interleave), i32)
    if spec.interleave:
        carried = step(const(0, i32), carried, masked=True)
    else:
        turns.wait()
    middle = maximum(block.walk.masked_steps if spec.mask_free else block.walk.steps, first)
    carried = loop(middle, functools.partial(step, masked=True), carried, start=first)
    if spec.mask_free:
        carried = loop(
            block.walk.steps, functools.partial(step, masked=False), carried, start=middle
        )

    state, feed = carried.softmax, feed.resumed(carried.feed)
    feed.drop_queries()
    if carried.weights is None:
        turns.give()
    else:
        (values,) = feed.take("v")
        state = evolve(state, output=math.add(carried.weights, values, state.output).result())
        feed.put_back("v", values)
    return state, feed


class _Step:
    """One step, in any of the orders. It spends what it is given."""

    def __init__(
        self, design: Design, math: Math, feed: Feed[Any], turns: Turns, carried: _Carried
    ) -> None:
        self._design, self._math, self._feed, self._turns = design, math, feed, turns
        self._state, self._last_weights = carried.softmax, carried.weights
        self._values: list[Operand] = []

    def plain(self, index: Value, masked: bool) -> _Carried:
        math, feed = self._math, self._feed
        finish = self._start_scores(self._take_keys(needs_values=True), index, masked)
        self._turns.give()
        scores = finish()
        weights, state = math.weigh(scores, scores.rescaled(self._state.output))
        weights = math.rounded(weights)

        values = self._take_values()
        feed.top_up("k")
        self._turns.wait()
        schedule_fence()
        output = math.add(weights, values, state.output).result()
        feed.put_back("v", values)
        feed.top_up("v")
        return _Carried(evolve(state, output=output), None, feed.state)

    def paced(self, index: Value, masked: bool) -> _Carried:
        feed = self._feed
        scores = self._start_scores(self._take_keys(needs_values=True), index, masked)()
        output = scores.rescaled(self._state.output)
        values = self._take_values()
        feed.top_up("k")
        state = self._math.weigh_and_add(scores, values, output)
        feed.put_back("v", values)
        feed.top_up("v")
        return _Carried(state, None, feed.state)

    def interleaved(self, index: Value, masked: bool) -> _Carried:
        math, feed = self._math, self._feed
        keys = self._take_keys(needs_values=self._last_weights is not None)
        if self._last_weights is None:
            scores = self._start_scores(keys, index, masked, is_first=True)()
            weights, state = math.weigh(scores, self._state.output)
        else:
            self._turns.wait()
            finish = self._start_scores(keys, index, masked)
            # Lanes exchange their peaks through LDS, which would have to follow all reads of V.
            if self._design.v.reader:
                finish()
            values = self._take_values()
            schedule_fence()
            product = math.add(self._last_weights, values, self._state.output)
            self._turns.give()
            weights, state = math.weigh(finish(), self._state.output)
            count = self._design.of_values.instructions
            schedule_interleaved(count, exponentials=-(-len(weights.layout.elements) // count))
            output = product.result()
            feed.put_back("v", values)
            state = evolve(state, output=finish().rescaled(output))
        for tensor in "kv":
            feed.top_up(tensor)
        # Only now are the registers of the last weights free.
        return _Carried(state, math.rounded(weights), feed.state)

    def _take_keys(self, *, needs_values: bool) -> Operand:
        together = needs_values and not self._design.spec.staggered
        keys, *self._values = self._feed.take("kv" if together else "k")
        return keys

    def _take_values(self) -> Operand:
        return (self._values or self._feed.take("v"))[0]

    def _start_scores(
        self, keys: Operand, index: Value, masked: bool, *, is_first: bool = False
    ) -> Callable[[], Scores]:
        """Gives the means to wait for them. The first step always moves the peak."""
        feed, spec, sums = self._feed, self._design.spec, None
        is_v_due, lazy = spec.staggered and not is_first, spec.lazy and not is_first
        score = self._math.scorer(index, masked=masked)  # Its loads are due before those below.
        if spec.early_v:
            feed.top_up("v", more=is_v_due)
        for part, queries in enumerate(feed.queries, 1):
            feed.top_up("k")
            schedule_fence()
            product = self._math.multiply(queries, keys, sums)
            if part < spec.k_slices:
                sums = product.result()
                feed.put_back("k", keys)
                (keys,) = feed.take("k")
        feed.top_up("v", more=is_v_due)

        @functools.cache
        def finish() -> Scores:
            products = product.result()
            feed.put_back("k", keys)
            return self._math.shift(self._state, score(products), index, lazy=lazy)

        return finish
