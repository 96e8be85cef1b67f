"""A pipeline as it is declared, and what its workgroup needs. Only `run` needs a kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from attrs import Factory, field, frozen

from rocke._errors import SpecError, choices
from rocke.target import Target
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._memory import Memory
from rocke.tile._pipeline._pingpong import PingPong, way_to_take_turns
from rocke.tile._pipeline._pipe import Pipe
from rocke.tile._pipeline._roles import Roles
from rocke.tile._pipeline._store import Store, StorePath, TmaStore


@frozen(eq=False)
class Pipeline:
    """All that a kernel loads and stores. Raises `SpecError` if `target` cannot run it.

    If a load goes by TMA, the workgroup is warp-specialised: a producer is added to the consumers.

    Attributes:
        consumers: The threads that do the math.
        together: Groups of loads that are always opened, waited for and released together. By TMA,
            a group shares its mbarriers.
        scratch_bytes: What `Pipe.with_scratch` must lend. It is the loads' own memory, unless a
            producer is refilling that.
        other_bytes: The kernel's other shared memory, which the choice of paths leaves room for.
        pingpong: Whether parts of the workgroup take turns at their `Pipe.matrix_work`.
        producer_registers: The fewest that leave a producer room to work out where its tiles lie.
    """

    target: Target = field(repr=False)
    consumers: int
    loads: Mapping[str, Load]
    stores: Mapping[str, Store] = Factory(dict)
    together: Sequence[Sequence[str]] = field(default=(), kw_only=True)
    scratch_bytes: int = field(default=0, kw_only=True)
    other_bytes: int = field(default=0, kw_only=True)
    pingpong: bool = field(default=False, kw_only=True)
    producer_registers: int = field(default=32, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if both := self.loads.keys() & self.stores.keys():
            raise SpecError(f"{min(both)!r} names both a load and a store")
        grouped = [name for group in self.together for name in group]
        for name in grouped:
            if name not in self.loads:
                raise SpecError(f"no load {name!r}; {choices(name, self.loads)}")
            if grouped.count(name) > 1:
                raise SpecError(f"the load {name!r} is in two groups")
        for group in self.together:
            loads = [self.loads[name] for name in group]
            if len({(x.route, x.stages, x.slices, x.late, x.overlay) for x in loads}) > 1:
                raise SpecError(f"the loads {list(group)} go together, so they must go alike")
        routes = {load.route for load in self.loads.values()}
        if self.pingpong and self.has_producer and routes & {"staged", "direct"}:
            raise SpecError("ping-pong under a producer needs loads by TMA or to registers")
        _ = self._turns

    @property
    def has_producer(self) -> bool:
        return any(load.route == "tma" for load in self.loads.values())

    @property
    def threads(self) -> int:
        """The threads in a workgroup."""
        return self._roles.threads if self._roles else self.consumers

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a workgroup. It may be more than the target has."""
        return self._memory.bytes + sum(store.bytes for store in self._tma_stores.values())

    @property
    def boxes(self) -> dict[str, Mapping[str, int]]:
        """Of each load and store that goes by TMA, its tensor map's box, the fastest axis first."""
        loaded = {name: load.box for name, load in self.loads.items() if load.route == "tma"}
        return {**loaded, **{name: store.box for name, store in self._tma_stores.items()}}

    @property
    def paths(self) -> dict[str, StorePath]:
        """Of each store, its stated path or else the best one.

        That is TMA under a producer, if the store is mapped and there is room; else LDS, if the
        store is not coalesced and the scratch memory holds its tile; else the direct one.
        """
        return {
            name: "tma" if name in self._tma_stores else store.path_beside(self._memory.scratch)
            for name, store in self.stores.items()
        }

    def run(self, body: Callable[[Pipe], object]) -> None:
        """Traces `body` once, as the rest of a kernel of `threads` threads.

        Under a producer the consumers run it, and the producer runs the part that TMA depends on.
        """
        pipe = Pipe(self.loads, self.stores, self._tma_stores, self._memory)
        pipe._run(body, self.threads, self._roles, self._turns)

    @property
    def _roles(self) -> Roles | None:
        roles = Roles(self.target, self.consumers, self.producer_registers)
        return roles if self.has_producer else None

    @property
    def _turns(self) -> type[PingPong]:
        if not self.pingpong:
            return PingPong
        return way_to_take_turns(self.target, self.consumers, has_producer=self.has_producer)

    def _laid_out(self, *scratch_bytes: int) -> Memory:
        stated = (store.tile_bytes for store in self.stores.values() if store.path == "lds")
        scratch = max([self.scratch_bytes, *stated, *scratch_bytes])
        return Memory(self.target, self.loads, self.together, scratch)

    @functools.cached_property
    def _memory(self) -> Memory:
        """A producer's buffers cannot be lent, so beside them a store may get memory of its own."""
        room = self.target.shared_bytes - self.other_bytes
        room -= sum(store.bytes for store in self._tma_stores.values())
        larger = (
            self._laid_out(store.tile_bytes)
            for name, store in self.stores.items()
            if self.has_producer
            and not (store.path or name in self._tma_stores or store.is_coalesced)
        )
        fitting = (memory for memory in larger if memory.bytes <= room)
        return max([self._laid_out(), *fitting], key=lambda memory: memory.bytes)

    @functools.cached_property
    def _tma_stores(self) -> dict[str, TmaStore]:
        """They share the memory that is left, unless the loads alone are already too much."""
        wanted = {
            name: store
            for name, store in self.stores.items()
            if store.path == "tma" or (not store.path and store.mapped and self.has_producer)
        }
        found, room = {}, self.target.shared_bytes - self.other_bytes - self._laid_out().bytes
        for name, x in wanted.items() if room >= 0 else ():
            with contextlib.nullcontext() if x.path else contextlib.suppress(SpecError):
                share = room // len(wanted)
                found[name] = TmaStore.of(self.target, x.layout, x.dtype, x.fastest, share)
        return found
