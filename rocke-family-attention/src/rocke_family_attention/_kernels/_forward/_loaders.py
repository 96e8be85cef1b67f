"""How one job's Q, K and V reach its waves: they fetch them, or a producer delivers them.

A feed is changed in place. What a loop has to carry of it is its `state`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from attrs import evolve

from rocke.ir import i32
from rocke.lang import Value, const, loop, maximum, minimum
from rocke.tile import (
    Channel,
    Loan,
    Parcel,
    Ring,
    SharedTile,
    Slot,
    TensorView,
    load_tile,
    take,
    wait,
)
from rocke_family_attention._kernels._forward import _tma as _maps
from rocke_family_attention._kernels._forward._math import Math, Operand
from rocke_family_attention._kernels._forward._work_tile import Block
from rocke_family_attention._spec._forward_traits import Design

_Line = TypeVar("_Line", Ring, Channel)


class Feed(Generic[_Line]):
    def __init__(self, design: Design, block: Block) -> None:
        self._design, self._block = design, block
        self.state: dict[str, _Line] = {}
        self.queries: Sequence[Operand] = []

    def resumed(self, state: dict[str, _Line]) -> Self:
        feed = copy.copy(self)
        feed.state = dict(state)
        return feed

    def top_up(self, tensor: str, *, more: bool = False) -> None:
        """A good point to fetch. With `more`, the step's own tile is yet to be taken."""

    def drop_queries(self) -> None:
        """They are not needed again."""

    def take(self, tensors: str) -> list[Operand]:
        raise NotImplementedError

    def put_back(self, tensor: str, tile: Operand) -> None:
        raise NotImplementedError


class Fetching(Feed[Ring]):
    _loan: Loan

    @classmethod
    def start(cls, design: Design, block: Block, math: Math, memory: Slot) -> Fetching:
        feed, spec, held = cls(design, block), design.spec, design.of_scores.operand("q")
        views = [block.queries("q", "d").at(d=n * design.slice) for n in range(spec.k_slices)]
        if spec.queries == "registers":
            loan, slots = memory.split(design.q_sizes)
            shared = wait(*map(design.q.fetch, slots, views))
            feed.queries = [math.queries(tile.read(held)) for tile in shared]
            memory = loan.reclaim([tile.release() for tile in shared])

        stay = design.q_sizes * (spec.queries == "lds")
        feed._loan, slots = memory.split(design.ring_sizes + stay)
        feed._open_rings(slots)
        if spec.queries == "lds":
            feed.queries = wait(*map(design.q.fetch, slots[-len(views) :], views))
        elif spec.queries == "direct":
            feed.queries = [math.queries(load_tile(view, held)) for view in views]
        return feed

    def _ahead(self, tensor: str) -> int:
        """How many tiles are on their way between steps.

        One buffer is in use until then, unless it is the only one. A staggered V can even be
        fetched in the step that needs it.
        """
        spec = self._design.spec
        if tensor == "k":
            return max(spec.k_buffers - 1, 1)
        return max(spec.v_buffers - 1, int(not spec.staggered))

    def _open_rings(self, slots: Sequence[Slot]) -> None:
        design, spec = self._design, self._design.spec
        first, sources = 0, {x: functools.partial(self._view, x, 0) for x in "kv"}
        for tensor, route, count, parts in (
            ("k", design.k, spec.k_buffers, spec.k_slices),
            ("v", design.v, spec.v_buffers, 1),
        ):
            own, first = slots[first : first + count], first + count
            self.state[tensor] = Ring.start(route, own, sources[tensor], parts, lean=spec.lean)
        # In the order of the later steps, or the waits would have to suit the worse of the two.
        for count in range(1, max(map(self._ahead, "kv")) + 1):
            for tensor in "vk" if spec.early_v else "kv":
                ring = self.state[tensor]
                self.state[tensor] = ring.top_up(min(count, self._ahead(tensor)), sources[tensor])

    def _view(self, tensor: str, begun: int, step: Value, part: int) -> TensorView:
        """So many parts of the first step, which alone can be ragged, have been fetched before."""
        view = self._block.keys_at(tensor, step, is_whole=part < begun)
        return view.at(d=part * self._design.slice) if part else view

    def _fill(self, tensor: str, count: int) -> None:
        ring = self.state[tensor]
        source = functools.partial(self._view, tensor, self._ahead(tensor) + ring.is_staged)
        self.state[tensor] = ring.top_up(count, source)

    def top_up(self, tensor: str, *, more: bool = False) -> None:
        self._fill(tensor, self._ahead(tensor) + more)

    def take(self, tensors: str) -> list[Operand]:
        for tensor in tensors:
            self._fill(tensor, 1)
        tiles, rings = take(*(self.state[tensor] for tensor in tensors))
        self.state.update(zip(tensors, rings, strict=True))
        return tiles

    def put_back(self, tensor: str, tile: Operand) -> None:
        self.state[tensor] = self.state[tensor].put_back(tile)

    def close(self) -> Slot:
        slots = [slot for ring in self.state.values() for slot in ring.close()]
        slots += [tile.release() for tile in self.queries if isinstance(tile, SharedTile)]
        return self._loan.reclaim(slots)


def _parcel(design: Design, block: Block, tensor: str, step: Value | None = None) -> Parcel:
    route, features = getattr(design, tensor), "dv" if tensor == "v" else "d"
    if tensor == "q":
        return Parcel(_maps.rows(block, tensor, features), route.shape, route.dtype)
    step = const(0, i32) if step is None else step
    if tensor == "v" and design.spec.transposes_values:
        return Parcel(_maps.transposed_values(block, step), route.shape, route.dtype)
    mapped = _maps.keys(block, tensor, features, step)
    return Parcel(mapped, route.shape, route.dtype, design.spec.page_parts)


class Delivery(Feed[Channel]):
    @classmethod
    def start(cls, design: Design, block: Block, channels: Sequence[Channel]) -> Delivery:
        feed = cls(design, block).resumed(dict(zip("qkv", channels, strict=True)))
        feed.queries = feed.take("q")
        return feed

    def drop_queries(self) -> None:
        self.put_back("q", self.queries[0])

    def take(self, tensors: str) -> list[Operand]:
        taken: list[Operand] = []
        for tensor in tensors:
            parcel = _parcel(self._design, self._block, tensor)
            tiles, self.state[tensor] = self.state[tensor].receive(parcel)
            wanted = self._design.transposed if tensor == "v" else None
            taken += [evolve(tile, layout=wanted or tile.layout) for tile in tiles]
        return taken

    def put_back(self, tensor: str, tile: Operand) -> None:
        assert isinstance(tile, SharedTile)
        self.state[tensor] = self.state[tensor].put_back(tile)

    def close(self) -> list[Channel]:
        return list(self.state.values())


def send(design: Design, block: Block, channels: Sequence[Channel]) -> list[Channel]:
    """The producer's side of a `Delivery`. Unless V is early, it runs a step behind K."""
    spec, (q, k, v) = design.spec, channels
    steps, lag = maximum(block.walk.steps, int(spec.interleave)), int(not spec.early_v)

    def sent(channel: Channel, tensor: str, step: Value) -> Channel:
        return channel.send(_parcel(design, block, tensor, step))

    def both(step: Value, pair: list[Channel]) -> list[Channel]:
        return [sent(pair[0], "k", step), sent(pair[1], "v", step - lag)]

    q, lead = q.send(_parcel(design, block, "q")), minimum(steps, lag)
    k = loop(lead, lambda step, k: sent(k, "k", step), k)
    k, v = loop(steps, both, [k, v], start=lead)
    return [q, k, loop(steps, lambda step, v: sent(v, "v", step), v, start=steps - lead)]
