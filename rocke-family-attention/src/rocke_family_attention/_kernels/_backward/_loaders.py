"""How one job's tiles reach its waves: they fetch them, or a producer delivers them.

A feed is changed in place. What a loop has to carry of it is its `state`. Tiles go by their
features, as in `Design`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from attrs import evolve

from rocke.ir import i8, i32
from rocke.lang import Value, const, loop, schedule_fence, where
from rocke.tile import (
    Channel,
    Parcel,
    Ring,
    SharedTile,
    Slot,
    TensorView,
    Tile,
    load_tile,
    take,
    wait,
)
from rocke_family_attention._kernels._backward._renormalise import renormalising_steps
from rocke_family_attention._kernels._backward._work_tile import Job
from rocke_family_attention._spec._backward_traits import Design
from rocke_family_attention._spec._workspace import STATISTICS

Operand = Tile | SharedTile

_Line = TypeVar("_Line", Ring, Channel)


class Feed(Generic[_Line]):
    """One job's tiles.

    Attributes:
        is_before_walk: Steps that renormalise may be left. Once none is, a tile is cheaper to find.
    """

    def __init__(self, design: Design, job: Job) -> None:
        self._design, self._job = design, job
        self.state: dict[str, _Line] = {}
        self.held: dict[str, Operand] = {}
        self.is_before_walk = True

    def resumed(self, state: dict[str, _Line]) -> Self:
        feed = copy.copy(self)
        feed.state = dict(state)
        return feed

    def take(self) -> dict[str, Operand]:
        """The next step's tiles."""
        raise NotImplementedError

    def put_back(self, features: str, tile: Operand) -> None:
        assert isinstance(tile, SharedTile)
        name = self._design.passing[features]
        self.state[name] = self.state[name].put_back(tile)


class Fetching(Feed[Ring]):
    def __init__(self, design: Design, job: Job, memory: Slot, extra_steps: Value | None) -> None:
        """The first `extra_steps` are a walk of their own, after which the job's begins."""
        super().__init__(design, job)
        routes, counts = design.routes, design.slots
        sizes = [routes[name].tile_bytes for name in routes for _ in range(counts[name])]
        self._loan, free = memory.split(sizes)
        slots = {name: [free.pop(0) for _ in range(counts[name])] for name in routes}
        if design.spec.held == "lds":
            coming = [routes[x].fetch(slots[x][0], job.view(x)) for x in design.held.values()]
            self.held.update(zip(design.held, wait(*coming), strict=True))
        else:
            for x, name in design.held.items():
                self.held[x] = load_tile(job.view(name), design.pairs[x].operand(design.own))
        self._extra_steps = extra_steps
        for name in design.passing.values():
            source = functools.partial(self._source, name)
            self.state[name] = Ring.start(routes[name], slots[name], source, lean=design.spec.lean)
            self._keep_order(name)
        for count in range(1, design.buffers):
            self._top_up(count)

    def _source(self, name: str, step: Value, _: object) -> TensorView:
        if (extra := self._extra_steps) is not None:
            step -= where(step < extra, 0, extra) if self.is_before_walk else extra
        return self._job.view(name, step)

    def _top_up(self, count: int) -> None:
        for name in self._design.passing.values():
            self.state[name] = self.state[name].top_up(count, functools.partial(self._source, name))
            self._keep_order(name)

    def _keep_order(self, name: str) -> None:
        """So that the wait for one staged tile leaves the others in flight."""
        if self.state[name].is_staged:
            schedule_fence()

    def take(self) -> dict[str, Operand]:
        self._top_up(1)
        tiles, rings = take(*self.state.values())
        self.state = dict(zip(self.state, rings, strict=True))
        self._top_up(self._design.buffers - 1)
        return dict(zip(self._design.passing, tiles, strict=True))

    def close(self) -> Slot:
        slots = [slot for ring in self.state.values() for slot in ring.close()]
        slots += [tile.release() for tile in self.held.values() if isinstance(tile, SharedTile)]
        return self._loan.reclaim(slots)


def _parcel(design: Design, job: Job, name: str, step: Value | None = None) -> Parcel:
    route = design.routes[name]
    if name != STATISTICS:
        return Parcel(job.mapped(name, step), route.shape, route.dtype)
    in_bytes = {**route.shape, "q": design.step * route.dtype.bytes}
    return Parcel(job.mapped(name, step), in_bytes, i8)


class Delivery(Feed[Channel]):
    def __init__(self, design: Design, job: Job, channels: Sequence[Channel]) -> None:
        super().__init__(design, job)
        self.state = dict(zip(design.routes, channels, strict=True))
        self.held = {x: self._receive(name) for x, name in design.held.items()}

    def _receive(self, name: str, step: Value | None = None) -> Operand:
        parcel = _parcel(self._design, self._job, name, step)
        (tile,), self.state[name] = self.state[name].receive(parcel)
        route = self._design.routes[name]
        layout = evolve(parcel, shape=route.shape, dtype=route.dtype).layout
        return evolve(tile, layout=layout, dtype=route.dtype)

    def take(self) -> dict[str, Operand]:
        return {x: self._receive(name, const(0, i32)) for x, name in self._design.passing.items()}

    def close(self) -> list[Channel]:
        for x, name in self._design.held.items():
            tile = self.held[x]
            assert isinstance(tile, SharedTile)
            self.state[name] = self.state[name].put_back(tile)
        return list(self.state.values())


def send(design: Design, job: Job, channels: Sequence[Channel]) -> list[Channel]:
    """The producer's side of a `Delivery`."""
    state = dict(zip(design.routes, channels, strict=True))

    def both(step: Value, pair: dict[str, Channel]) -> dict[str, Channel]:
        return {name: line.send(_parcel(design, job, name, step)) for name, line in pair.items()}

    for name in design.held.values():
        state[name] = state[name].send(_parcel(design, job, name))
    passing = loop(job.steps, both, {name: state[name] for name in design.passing.values()})
    if design.own == "q":
        # Both walks take the same tiles, so the first need not wait to know of the second.
        passing = loop(renormalising_steps(design, job), both, passing)
    return list((state | passing).values())
