"""How a work tile's Q, K and V reach its waves: all of them load, or a producer uses TMA.

A loader is changed in place. What a loop has to carry of it is its `state`.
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
from rocke_family_attention._kernels._forward._math import Math
from rocke_family_attention._kernels._forward._work_tile import WorkTile
from rocke_family_attention._kernels._tiles import Operand
from rocke_family_attention._spec._forward_traits import Traits

_Pipeline = TypeVar("_Pipeline", Ring, Channel)


class Loader(Generic[_Pipeline]):
    def __init__(self, traits: Traits, work: WorkTile) -> None:
        self._traits, self._work = traits, work
        self.state: dict[str, _Pipeline] = {}
        self.queries: Sequence[Operand] = []

    def resumed(self, state: dict[str, _Pipeline]) -> Self:
        loader = copy.copy(self)
        loader.state = dict(state)
        return loader

    def prefetch(self, tensor: str, *, more: bool = False) -> None:
        """Marks a good point to load. With `more`, the step's own tile is yet to be waited for."""

    def release_queries(self) -> None:
        """Releases Q, which is not needed again."""

    def wait(self, tensors: str) -> list[Operand]:
        raise NotImplementedError

    def release(self, tensor: str, tile: Operand) -> None:
        raise NotImplementedError


class UniformLoader(Loader[Ring]):
    """Every wave both loads and computes."""

    _loan: Loan

    @classmethod
    def start(cls, traits: Traits, work: WorkTile, math: Math, memory: Slot) -> UniformLoader:
        loader, spec, held = cls(traits, work), traits.spec, traits.qk.operand("q")
        views = [work.queries("q", "d").at(d=n * traits.slice) for n in range(spec.k_slices)]
        if spec.queries == "registers":
            loan, slots = memory.split(traits.q_sizes)
            shared = wait(*map(traits.q.fetch, slots, views))
            loader.queries = [math.queries(tile.read(held)) for tile in shared]
            memory = loan.reclaim([tile.release() for tile in shared])

        stay = traits.q_sizes * (spec.queries == "lds")
        loader._loan, slots = memory.split(traits.ring_sizes + stay)
        loader._open_rings(slots)
        if spec.queries == "lds":
            loader.queries = wait(*map(traits.q.fetch, slots[-len(views) :], views))
        elif spec.queries == "direct":
            loader.queries = [math.queries(load_tile(view, held)) for view in views]
        return loader

    def _ahead(self, tensor: str) -> int:
        """How many tiles are on their way between steps.

        One buffer is in use until then, unless it is the only one. A staggered V can even be
        loaded in the step that needs it.
        """
        spec = self._traits.spec
        if tensor == "k":
            return max(spec.k_buffers - 1, 1)
        return max(spec.v_buffers - 1, int(not spec.staggered))

    def _open_rings(self, slots: Sequence[Slot]) -> None:
        traits, spec = self._traits, self._traits.spec
        first, sources = 0, {x: functools.partial(self._view, x, 0) for x in "kv"}
        for tensor, route, count, parts in (
            ("k", traits.k, spec.k_buffers, spec.k_slices),
            ("v", traits.v, spec.v_buffers, 1),
        ):
            own, first = slots[first : first + count], first + count
            self.state[tensor] = Ring.start(route, own, sources[tensor], parts, lean=spec.lean)
        # In the order of the later steps, or the waits would have to suit the worse of the two.
        for count in range(1, max(map(self._ahead, "kv")) + 1):
            for tensor in "vk" if spec.early_v else "kv":
                ring = self.state[tensor]
                self.state[tensor] = ring.top_up(min(count, self._ahead(tensor)), sources[tensor])

    def _view(self, tensor: str, begun: int, step: Value, part: int) -> TensorView:
        """A part's view. Only the first step can be ragged, and `begun` parts of it are past."""
        view = self._work.keys_at(tensor, step, is_whole=part < begun)
        return view.at(d=part * self._traits.slice) if part else view

    def _fill(self, tensor: str, count: int) -> None:
        ring = self.state[tensor]
        source = functools.partial(self._view, tensor, self._ahead(tensor) + ring.is_staged)
        self.state[tensor] = ring.top_up(count, source)

    def prefetch(self, tensor: str, *, more: bool = False) -> None:
        self._fill(tensor, self._ahead(tensor) + more)

    def wait(self, tensors: str) -> list[Operand]:
        for tensor in tensors:
            self._fill(tensor, 1)
        tiles, rings = take(*(self.state[tensor] for tensor in tensors))
        self.state.update(zip(tensors, rings, strict=True))
        return tiles

    def release(self, tensor: str, tile: Operand) -> None:
        self.state[tensor] = self.state[tensor].put_back(tile)

    def close(self) -> Slot:
        slots = [slot for ring in self.state.values() for slot in ring.close()]
        slots += [tile.release() for tile in self.queries if isinstance(tile, SharedTile)]
        return self._loan.reclaim(slots)


def _tma_load(traits: Traits, work: WorkTile, tensor: str, step: Value | None = None) -> Parcel:
    route, features = getattr(traits, tensor), "dv" if tensor == "v" else "d"
    if tensor == "q":
        return Parcel(work.mapped_rows(tensor, features), route.shape, route.dtype)
    step = const(0, i32) if step is None else step
    if tensor == "v" and traits.spec.transposes_values:
        return Parcel(work.mapped_transposed(step), route.shape, route.dtype)
    mapped = work.mapped_keys(tensor, features, step)
    return Parcel(mapped, route.shape, route.dtype, traits.spec.page_parts)


class TmaLoader(Loader[Channel]):
    """The consumers' side of the pipelines that a producer fills by TMA."""

    @classmethod
    def start(cls, traits: Traits, work: WorkTile, pipelines: Sequence[Channel]) -> TmaLoader:
        loader = cls(traits, work).resumed(dict(zip("qkv", pipelines, strict=True)))
        loader.queries = loader.wait("q")
        return loader

    def release_queries(self) -> None:
        self.release("q", self.queries[0])

    def wait(self, tensors: str) -> list[Operand]:
        taken: list[Operand] = []
        for tensor in tensors:
            tma_load = _tma_load(self._traits, self._work, tensor)
            tiles, self.state[tensor] = self.state[tensor].receive(tma_load)
            wanted = self._traits.transposed if tensor == "v" else None
            taken += [evolve(tile, layout=wanted or tile.layout) for tile in tiles]
        return taken

    def release(self, tensor: str, tile: Operand) -> None:
        assert isinstance(tile, SharedTile)
        self.state[tensor] = self.state[tensor].put_back(tile)

    def close(self) -> list[Channel]:
        return list(self.state.values())


def produce_tiles(traits: Traits, work: WorkTile, pipelines: Sequence[Channel]) -> list[Channel]:
    """The producer's side of a `TmaLoader`. Unless V is early, it runs a step behind K."""
    spec, (q, k, v) = traits.spec, pipelines
    steps, lag = maximum(work.k_loop.steps, int(spec.interleave)), int(not spec.early_v)

    def sent(pipeline: Channel, tensor: str, step: Value) -> Channel:
        return pipeline.send(_tma_load(traits, work, tensor, step))

    def both(step: Value, pair: list[Channel]) -> list[Channel]:
        return [sent(pair[0], "k", step), sent(pair[1], "v", step - lag)]

    q, lead = q.send(_tma_load(traits, work, "q")), minimum(steps, lag)
    k = loop(lead, lambda step, k: sent(k, "k", step), k)
    k, v = loop(steps, both, [k, v], start=lead)
    return [q, k, loop(steps, lambda step, v: sent(v, "v", step), v, start=steps - lead)]
