"""A pipeline as the kernel's body sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from attrs import evolve

from rocke._errors import choices
from rocke.lang import Value, branch, compute, emit
from rocke.lang._footprint import Footprint
from rocke.lang._tracer import fail, tracer
from rocke.tile._convert import store_coalesced
from rocke.tile._global import store_tile
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._memory import Memory
from rocke.tile._pipeline._pingpong import PingPong
from rocke.tile._pipeline._roles import Roles
from rocke.tile._pipeline._sources import AnySource, Steps
from rocke.tile._pipeline._store import Store, TmaStore
from rocke.tile._pipeline._streams import Held, Streams
from rocke.tile._pipeline._tma import TmaBuffers, produce
from rocke.tile._shared import Slot, settled
from rocke.tile._tile import Tile
from rocke.tile._view import MappedView, TensorView, origin_of

_Result = TypeVar("_Result")


class Pipe:
    """What `Pipeline.run` gives a kernel's body. It may be used in any loop or branch that all
    the consumers take together, and is no part of their states.
    """

    def __init__(
        self,
        loads: Mapping[str, Load],
        stores: Mapping[str, Store],
        tma_stores: Mapping[str, TmaStore],
        memory: Memory,
    ) -> None:
        self._loads, self._stores, self._tma_stores = loads, stores, tma_stores
        self._memory, self._turns = memory, PingPong()
        self._open: dict[str, bool] = {}  # The open loads, and whether they are merely held.
        self._is_used = False  # Whether any of the waves' own memory has been given back.
        self._is_free_in: object = None  # A block in which no wave still uses what was given back.

    def open(
        self,
        sources: Mapping[str, AnySource],
        *,
        steps: Value | int | None = None,
        over: str | None = None,
        last_first: bool = False,
        twice: Value | None = None,
    ) -> Streams:
        """Starts these loads on the steps of one loop. Close the result, or use it in a `with`.

        Args:
            sources: By load. A view is walked along `over`, by its load's own tile. A function
                gives the view of an i32 step; it is asked only for steps that exist, or for step 0.
                The loads are issued in this order.
            steps: How many there are. By default the first view's extent along `over` tells.
            last_first: Allows the last step to run first, and promises that only it is ragged along
                `over`, in every view. The loop then needs no masks.
            twice: An i1. If it holds, the steps come once more, for `Streams.first_pass`.
        """
        loads = self._named(sources)
        last_first &= not self._by_tma(loads)  # TMA needs no masks anyway.
        return self._begin(loads, Steps(loads, sources, steps, over, last_first, twice), False)

    def hold(self, views: Mapping[str, TensorView | MappedView]) -> Held:
        """Declares that one tile of each of these loads stays, as attention's Q does.

        A producer sends them now, so hold them before opening the loops that use them.
        """
        loads = {x: evolve(load, prefetch=False, ahead=0) for x, load in self._named(views).items()}
        sources = {x: functools.partial(lambda view, _: view, view) for x, view in views.items()}
        return Held(self._begin(loads, Steps(loads, sources, 1, None, False, None), True))

    def matrix_work(self) -> contextlib.AbstractContextManager[None]:
        """Marks a block that starts matrix products. In ping-pong, it runs in the waves' turn."""
        return self._turns.marked(True)

    def other_work(self) -> contextlib.AbstractContextManager[None]:
        """Marks a block within `matrix_work` that is none, such as a softmax."""
        return self._turns.marked(False)

    def store(
        self,
        view: TensorView,
        tile: Tile,
        name: str | None = None,
        *,
        within: Mapping[str, Value] | None = None,
    ) -> None:
        """Writes a tile at the view's origin, as far as the view reaches, by the best path.

        Args:
            name: That of its `Store`, if it has one.
            within: More limits, for a view that ends before its tensor map does.
        """
        if name is not None and name not in self._stores:
            fail(f"no store {name!r}; {choices(name, self._stores)}")
        plain = Store(tile.layout, tile.dtype, view.fastest, width=view.width)
        store = self._stores[name] if name else plain
        own = view.limit(**within) if within else view
        if name and name in self._tma_stores:
            mapped = view.mapped or fail(f"{name!r} is stored by TMA, so its view needs a map")
            tracer().by_tma.append((Footprint(origin_of(view), writes=True), None))
            memory, limits = self._outgoing[name], (within or {}).items()
            whole = functools.partial(self._tma_stores[name].store, memory, mapped, tile)
            if fits := [size >= tile.layout.shape[axis] for axis, size in limits]:
                branch(functools.reduce(Value.__and__, fits), whole, lambda: store_tile(own, tile))
            else:
                whole()
        elif store.path_beside(() if self._in_own_memory() else self._memory.scratch) == "lds":
            self.with_scratch(lambda scratch: (None, store_coalesced(own, tile, scratch)))
        else:
            store_tile(own, tile)

    def with_scratch(self, use: Callable[[Slot], tuple[_Result, Slot]]) -> _Result:
        """Lends shared memory to `use`, which gives a result and the memory back."""
        if taken := self._in_own_memory():
            fail(f"the scratch memory is that of {taken[0]!r}; close or release that first")
        self._claim()
        scratch = self._memory.scratch
        result, _ = use(Slot(self._base + scratch.start, len(scratch), settled()))
        self._is_used, self._is_free_in = True, None
        return result

    def _run(
        self,
        body: Callable[[Pipe], object],
        threads: int,
        roles: Roles | None,
        turns: type[PingPong],
    ) -> None:
        def consume() -> None:
            self._turns = turns()
            body(self)
            if self._open:
                fail(f"the load {next(iter(self._open))!r} is still open; close or release it")
            if self._tma_stores:
                emit("tensor_store_wait")

        if tracer().threads != threads:
            fail(f"this pipeline needs {threads} threads, not {tracer().threads}")
        if len(tracer().blocks) > 1:
            fail("run the pipeline outside any loop or branch, and put those in its body")
        memory = self._memory
        self._outgoing = {name: store.allocate() for name, store in self._tma_stores.items()}
        size = max(memory.bytes, 1)
        self._base = compute("shared_alloc", bytes=size, align=memory.alignment)
        self._tma = [
            TmaBuffers(
                {name: self._loads[name] for name in group},
                self._base + memory.starts[group[0]][0],
                self._base + mbarriers,
            )
            for group, mbarriers in memory.mbarriers.items()
        ]
        if roles:
            roles.run(self._tma, consume)
        else:
            consume()

    def _named(self, names: Collection[str]) -> dict[str, Load]:
        for name in names:
            if name not in self._loads:
                fail(f"no load {name!r}; {choices(name, self._loads)}")
            if name in self._open:
                fail(f"the load {name!r} is already open; close it first, or declare another")
        return {name: self._loads[name] for name in names}

    def _by_tma(self, names: Collection[str]) -> list[TmaBuffers]:
        return [buffers for buffers in self._tma if not buffers.loads.keys().isdisjoint(names)]

    def _in_own_memory(self) -> list[str]:
        return [name for name in self._open if self._loads[name].route in ("staged", "direct")]

    def _begin(self, loads: Mapping[str, Load], steps: Steps, is_held: bool) -> Streams:
        def on_close(slots: Collection[Slot]) -> None:
            for name in loads:
                del self._open[name]
            if slots:
                self._is_used, self._is_free_in = True, None

        if by_tma := self._by_tma(loads):
            self._require_producer_free(by_tma, loads)
            produce(by_tma, steps)
        self._open |= dict.fromkeys(loads, is_held)
        if len({self._loads[name].overlay for name in self._in_own_memory()}) > 1:
            fail(f"the loads {self._in_own_memory()} are open at once, so they need one overlay")
        if not loads.keys().isdisjoint(self._in_own_memory()):
            self._claim()
        slots = {
            name: [
                Slot(self._base + at, load.tile_bytes, settled())
                for at in self._memory.starts[name]
            ]
            for name, load in loads.items()
            if load.route != "tma"
        }
        return Streams(loads, steps, slots, by_tma, self._turns, on_close)

    def _require_producer_free(
        self, by_tma: Collection[TmaBuffers], names: Collection[str]
    ) -> None:
        for buffers in by_tma:
            if buffers.loads.keys() - names:
                fail(f"the loads {list(buffers.loads)} go together; open them all")
        for name, is_held in self._open.items():
            if not is_held and self._loads[name].route == "tma":
                fail(
                    f"the producer is busy with the steps of {name!r}; hold or open the other "
                    "TMA loads before that, or give them another route"
                )

    def _claim(self) -> None:
        """Before the waves write their own memory, all of them have done with its last use."""
        active = tracer()
        is_new = not (self._is_used or active.loop_depth)
        if not is_new and self._is_free_in is not active.blocks[-1]:
            mark = compute("mark").ssa
            active.spend(mark, "mark")
            active.together("wait", mark)
        self._is_free_in = active.blocks[-1]
