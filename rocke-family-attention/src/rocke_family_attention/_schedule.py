"""When the tiled kernel fetches, waits and computes. No count or barrier is written here.

A step has these stages, and `_Step` tops each ring up at the first point where that can pay:

    take K | scores | softmax | take V | values            plain
    take K | scores | take V | last values, softmax        interleaved
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from attrs import evolve, frozen

from rocke.ir import i32
from rocke.lang import Value, const, loop, maximum, schedule_fence, schedule_interleaved
from rocke.tile import Product, Ring, SharedTile, Slot, TensorView, Tile, load_tile, take, wait
from rocke_family_attention._block import Block
from rocke_family_attention._design import Design
from rocke_family_attention._softmax import Softmax

Operand = Tile | SharedTile


class Math(Protocol):
    def nothing(self) -> Softmax[Tile]: ...
    def queries(self, stored: Operand) -> Operand: ...
    def multiply(self, queries: Operand, keys: Operand, plus: Tile | None) -> Product: ...
    def score(
        self, state: Softmax[Tile], products: Tile, step: Value, *, masked: bool
    ) -> tuple[Tile, Tile]: ...
    def weigh(
        self, state: Softmax[Tile], scores: Tile, peak: Tile
    ) -> tuple[Tile, Tile, Softmax[Tile]]: ...
    def rounded(self, weights: Tile) -> Tile: ...
    def add(self, weights: Tile, values: Operand, output: Tile) -> Product: ...


@frozen(eq=False)
class _Carried:
    """From one step to the next. When interleaved, `weights` still await their values."""

    softmax: Softmax[Tile]
    weights: Tile | None
    rings: dict[str, Ring]


def walk(design: Design, block: Block, math: Math, memory: Slot) -> tuple[Softmax[Tile], Slot]:
    """The softmax over all of the block's keys. Gives the memory back."""
    spec, slices = design.spec, design.spec.k_slices
    views = [block.queries("q", "d").at(d=part * design.slice) for part in range(slices)]
    queries: Sequence[Operand] = []
    if spec.queries == "registers":
        loan, slots = memory.split(design.q_sizes)
        shared = wait(*map(design.q.fetch, slots, views))
        queries = [math.queries(tile.read(design.of_scores.operand("q"))) for tile in shared]
        memory = loan.reclaim([tile.release() for tile in shared])

    loan, slots = memory.split(design.ring_sizes + design.q_sizes * (spec.queries == "lds"))
    feed = _Feed.start(design, block, slots)
    if spec.queries == "lds":
        queries = wait(*map(design.q.fetch, slots[-slices:], views))
    elif spec.queries == "direct":
        queries = [math.queries(load_tile(view, design.of_scores.operand("q"))) for view in views]

    def step(index: Value, carried: _Carried, *, masked: bool) -> _Carried:
        step = _Step(design, math, queries, _Feed(design, block, carried.rings), carried)
        return (step.interleaved if spec.interleave else step.plain)(index, masked)

    carried, first = _Carried(math.nothing(), None, feed.rings), const(int(spec.interleave), i32)
    if spec.interleave:
        carried = step(const(0, i32), carried, masked=True)
    middle = maximum(block.masked_steps if spec.mask_free else block.steps, first)
    carried = loop(middle, functools.partial(step, masked=True), carried, start=first)
    if spec.mask_free:
        carried = loop(block.steps, functools.partial(step, masked=False), carried, start=middle)

    state, feed = carried.softmax, _Feed(design, block, carried.rings)
    if carried.weights is not None:
        (values,) = feed.take("v")
        state = evolve(state, output=math.add(carried.weights, values, state.output).result())
        feed.put_back("v", values)
    slots = [slot for ring in feed.rings.values() for slot in ring.close()]
    slots += [tile.release() for tile in queries if isinstance(tile, SharedTile)]
    return state, loan.reclaim(slots)


class _Feed:
    """The rings of K and V, as one stretch of code changes them."""

    def __init__(self, design: Design, block: Block, rings: dict[str, Ring]) -> None:
        self.rings, self._design, self._block = dict(rings), design, block
        spec = design.spec
        # How many tiles are on their way between steps. One buffer is in use until then, unless it
        # is the only one. A staggered V can even be fetched in the step that needs it.
        self.ahead = {
            "k": max(spec.k_buffers - 1, 1),
            "v": max(spec.v_buffers - 1, int(not spec.staggered)),
        }

    @classmethod
    def start(cls, design: Design, block: Block, slots: Sequence[Slot]) -> _Feed:
        feed, spec = cls(design, block, {}), design.spec
        first, sources = 0, {x: functools.partial(feed._view, x, 0) for x in "kv"}
        for tensor, route, count, parts in (
            ("k", design.k, spec.k_buffers, spec.k_slices),
            ("v", design.v, spec.v_buffers, 1),
        ):
            own, first = slots[first : first + count], first + count
            feed.rings[tensor] = Ring.start(route, own, sources[tensor], parts)
        # In the order of the later steps, or the waits would have to suit the worse of the two.
        for count in range(1, max(feed.ahead.values()) + 1):
            for tensor in "vk" if spec.early_v else "kv":
                ring = feed.rings[tensor]
                feed.rings[tensor] = ring.top_up(min(count, feed.ahead[tensor]), sources[tensor])
        return feed

    def _view(self, tensor: str, begun: int, step: Value, part: int) -> TensorView:
        """So many parts of the first step, which alone can be ragged, have been fetched before."""
        view = self._block.keys_at(tensor, step, is_whole=part < begun)
        return view.at(d=part * self._design.slice) if part else view

    def top_up(self, tensor: str, count: int | None = None) -> None:
        count = self.ahead[tensor] if count is None else count
        ring = self.rings[tensor]
        source = functools.partial(self._view, tensor, self.ahead[tensor] + ring.is_staged)
        self.rings[tensor] = ring.top_up(count, source)

    def take(self, tensors: str) -> list[Operand]:
        for tensor in tensors:
            self.top_up(tensor, 1)
        tiles, rings = take(*(self.rings[tensor] for tensor in tensors))
        self.rings.update(zip(tensors, rings, strict=True))
        return tiles

    def put_back(self, tensor: str, tile: Operand) -> None:
        self.rings[tensor] = self.rings[tensor].put_back(tile)


class _Step:
    """One step, in either order. It spends what it is given."""

    def __init__(
        self, design: Design, math: Math, queries: Sequence[Operand], feed: _Feed, carried: _Carried
    ) -> None:
        self._design, self._math, self._queries, self._feed = design, math, queries, feed
        self._state, self._last_weights = carried.softmax, carried.weights
        self._values: list[Operand] = []

    def plain(self, index: Value, masked: bool) -> _Carried:
        math, feed = self._math, self._feed
        scores = self._start_scores(index, masked, needs_values=True)
        weights, decay, state = math.weigh(self._state, *scores())
        weights, output = math.rounded(weights), state.output * decay

        values = self._take_values()
        feed.top_up("k")
        schedule_fence()
        output = math.add(weights, values, output).result()
        feed.put_back("v", values)
        feed.top_up("v")
        return _Carried(evolve(state, output=output), None, feed.rings)

    def interleaved(self, index: Value, masked: bool) -> _Carried:
        math, feed = self._math, self._feed
        scores = self._start_scores(index, masked, needs_values=self._last_weights is not None)
        if self._last_weights is None:
            weights, _, state = math.weigh(self._state, *scores())
        else:
            # Lanes exchange their peaks through LDS, which would have to follow all reads of V.
            if self._design.v.reader:
                scores()
            values = self._take_values()
            schedule_fence()
            output = math.add(self._last_weights, values, self._state.output)
            weights, decay, state = math.weigh(self._state, *scores())
            state = evolve(state, output=output.result() * decay)
            turns = self._design.of_values.instructions
            exponentials = -(-len(weights.layout.elements) // turns)
            schedule_interleaved(turns, exponentials=exponentials)
            schedule_fence()
            feed.put_back("v", values)
        for tensor in "kv":
            feed.top_up(tensor)
        # Only now are the registers of the last weights free.
        return _Carried(state, math.rounded(weights), feed.rings)

    def _take_values(self) -> Operand:
        return (self._values or self._feed.take("v"))[0]

    def _start_scores(
        self, index: Value, masked: bool, *, needs_values: bool
    ) -> Callable[[], tuple[Tile, Tile]]:
        """Gives the means to wait for the scores and their peak."""
        feed, spec, sums = self._feed, self._design.spec, None
        v_count = feed.ahead["v"] + (spec.staggered and needs_values)
        keys, *self._values = feed.take("kv" if needs_values and not spec.staggered else "k")
        if spec.early_v:
            feed.top_up("v", v_count)
        for part, queries in enumerate(self._queries, 1):
            feed.top_up("k")
            schedule_fence()
            product = self._math.multiply(queries, keys, sums)
            if part < spec.k_slices:
                sums = product.result()
                feed.put_back("k", keys)
                (keys,) = feed.take("k")
        feed.top_up("v", v_count)

        @functools.cache
        def finish() -> tuple[Tile, Tile]:
            products = product.result()
            feed.put_back("k", keys)
            return self._math.score(self._state, products, index, masked=masked)

        return finish
