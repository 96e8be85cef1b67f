"""How a work tile's operands reach its waves: all of them load, or a producer uses TMA.

A loader is changed in place. What a loop has to carry of it is its `state`. Tiles go by their
features, as in `BackwardTraits`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from attrs import evolve

from rocke.ir import i8, i32
from rocke.lang import Value, const, loop, schedule_fence, where
from rocke.tile import Channel, Parcel, Ring, SharedTile, Slot, TensorView, load_tile, take, wait
from rocke_family_attention._kernels._backward._renormalise import renormalising_steps
from rocke_family_attention._kernels._backward._work_tile import WorkTile
from rocke_family_attention._kernels._tiles import Operand
from rocke_family_attention._spec._backward_traits import BackwardTraits
from rocke_family_attention._spec._workspace import STATISTICS

_Pipeline = TypeVar("_Pipeline", Ring, Channel)


class Loader(Generic[_Pipeline]):
    """The operands of one work tile.

    Attributes:
        is_renormalising: Steps that renormalise may be left. After those, tiles cost less to find.
    """

    def __init__(self, traits: BackwardTraits, work: WorkTile) -> None:
        self._traits, self._work = traits, work
        self.state: dict[str, _Pipeline] = {}
        self.held: dict[str, Operand] = {}
        self.is_renormalising = True

    def resumed(self, state: dict[str, _Pipeline]) -> Self:
        loader = copy.copy(self)
        loader.state = dict(state)
        return loader

    def wait(self) -> dict[str, Operand]:
        """Waits for the next step's tiles."""
        raise NotImplementedError

    def release(self, features: str, tile: Operand) -> None:
        assert isinstance(tile, SharedTile)
        name = self._traits.streamed[features]
        self.state[name] = self.state[name].put_back(tile)


class UniformLoader(Loader[Ring]):
    """Every wave both loads and computes."""

    def __init__(
        self, traits: BackwardTraits, work: WorkTile, memory: Slot, extra_steps: Value | None
    ) -> None:
        """The first `extra_steps` are a loop of their own, after which the main one begins."""
        super().__init__(traits, work)
        routes, counts = traits.routes, traits.slots
        sizes = [routes[name].tile_bytes for name in routes for _ in range(counts[name])]
        self._loan, free = memory.split(sizes)
        slots = {name: [free.pop(0) for _ in range(counts[name])] for name in routes}
        if traits.spec.held == "lds":
            coming = [routes[x].fetch(slots[x][0], work.view(x)) for x in traits.held.values()]
            self.held.update(zip(traits.held, wait(*coming), strict=True))
        else:
            for x, name in traits.held.items():
                layout = traits.score_mmas[x].operand(traits.outer)
                self.held[x] = load_tile(work.view(name), layout)
        self._extra_steps = extra_steps
        for name in traits.streamed.values():
            source = functools.partial(self._source, name)
            self.state[name] = Ring.start(routes[name], slots[name], source, lean=traits.spec.lean)
            self._keep_order(name)
        for count in range(1, traits.buffers):
            self._prefetch(count)

    def _source(self, name: str, step: Value, _: object) -> TensorView:
        if (extra := self._extra_steps) is not None:
            step -= where(step < extra, 0, extra) if self.is_renormalising else extra
        return self._work.view(name, step)

    def _prefetch(self, count: int) -> None:
        for name in self._traits.streamed.values():
            self.state[name] = self.state[name].top_up(count, functools.partial(self._source, name))
            self._keep_order(name)

    def _keep_order(self, name: str) -> None:
        """Fences the loads, so that the wait for one staged tile leaves the others in flight."""
        if self.state[name].is_staged:
            schedule_fence()

    def wait(self) -> dict[str, Operand]:
        self._prefetch(1)
        tiles, rings = take(*self.state.values())
        self.state = dict(zip(self.state, rings, strict=True))
        self._prefetch(self._traits.buffers - 1)
        return dict(zip(self._traits.streamed, tiles, strict=True))

    def close(self) -> Slot:
        slots = [slot for ring in self.state.values() for slot in ring.close()]
        slots += [tile.release() for tile in self.held.values() if isinstance(tile, SharedTile)]
        return self._loan.reclaim(slots)


def _tma_load(
    traits: BackwardTraits, work: WorkTile, name: str, step: Value | None = None
) -> Parcel:
    route = traits.routes[name]
    if name != STATISTICS:
        return Parcel(work.mapped(name, step), route.shape, route.dtype)
    in_bytes = {**route.shape, "q": traits.step * route.dtype.bytes}
    return Parcel(work.mapped(name, step), in_bytes, i8)


class TmaLoader(Loader[Channel]):
    """The consumers' side of the pipelines that a producer fills by TMA."""

    def __init__(
        self, traits: BackwardTraits, work: WorkTile, pipelines: Sequence[Channel]
    ) -> None:
        super().__init__(traits, work)
        self.state = dict(zip(traits.routes, pipelines, strict=True))
        self.held = {x: self._receive(name) for x, name in traits.held.items()}

    def _receive(self, name: str, step: Value | None = None) -> Operand:
        tma_load = _tma_load(self._traits, self._work, name, step)
        (tile,), self.state[name] = self.state[name].receive(tma_load)
        route = self._traits.routes[name]
        layout = evolve(tma_load, shape=route.shape, dtype=route.dtype).layout
        return evolve(tile, layout=layout, dtype=route.dtype)

    def wait(self) -> dict[str, Operand]:
        return {x: self._receive(name, const(0, i32)) for x, name in self._traits.streamed.items()}

    def close(self) -> list[Channel]:
        for x, name in self._traits.held.items():
            tile = self.held[x]
            assert isinstance(tile, SharedTile)
            self.state[name] = self.state[name].put_back(tile)
        return list(self.state.values())


def produce_tiles(
    traits: BackwardTraits, work: WorkTile, pipelines: Sequence[Channel]
) -> list[Channel]:
    """The producer's side of a `TmaLoader`."""
    state = dict(zip(traits.routes, pipelines, strict=True))

    def both(step: Value, pair: dict[str, Channel]) -> dict[str, Channel]:
        return {x: pair[x].send(_tma_load(traits, work, x, step)) for x in pair}

    for name in traits.held.values():
        state[name] = state[name].send(_tma_load(traits, work, name))
    streamed = loop(work.steps, both, {name: state[name] for name in traits.streamed.values()})
    if traits.outer == "q":
        # Both loops take the same tiles, so the first need not wait to know of the second.
        streamed = loop(renormalising_steps(traits, work), both, streamed)
    return list((state | streamed).values())
