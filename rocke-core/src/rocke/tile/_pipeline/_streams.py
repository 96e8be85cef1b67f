"""The loops of a pipeline, and its one buffer protocol: prefetch, wait, release.

`each` calls those three in the usual order, and a kernel that knows a better one calls them itself
in `loop`. They mean the same on every route, and none of them says a word about a wait count or a
barrier.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from rocke._errors import choices
from rocke.ir import i32
from rocke.lang import Value, const, loop, maximum, minimum, schedule_fence
from rocke.lang._state import State
from rocke.lang._tracer import fail, tracer
from rocke.tile._pipeline._buffers import Buffers, Operand, arrive, drain
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._pingpong import OneBarrierApart, PingPong
from rocke.tile._pipeline._sources import Found, Place, Steps
from rocke.tile._pipeline._tma import TmaBuffers
from rocke.tile._shared import Slot
from rocke.tile._view import narrow

Tiles = dict[str, Operand]
"""A step's tiles, by the names of their loads."""


class Streams:
    """Some loads, on their way through the steps of one loop. `Pipe.open` gives it.

    It changes in place, and belongs to the region that opened it. Each call of `each` or `loop`
    goes on where the last one stopped, with the tiles that are already on their way.
    """

    def __init__(
        self,
        loads: Mapping[str, Load],
        steps: Steps,
        slots: Mapping[str, Sequence[Slot]],
        by_tma: Sequence[TmaBuffers],
        turns: PingPong,
        on_close: Callable[[list[Slot]], object],
    ) -> None:
        self._steps, self._turns, self._on_close = steps, turns, on_close
        self._own = [
            Buffers(name, load, slots[name], functools.partial(self._find, name, load))
            for name, load in loads.items()
            if load.route != "tma"
        ]
        self._by_tma, self._names = by_tma, list(loads)
        self._every: list[Buffers | TmaBuffers] = [*self._own, *by_tma]
        self._block: object = tracer().blocks[-1]
        # The present step runs at the place `_at + _plus`, which is `_least + _plus` or later.
        self._at, self._plus, self._least = const(0, i32), 0, 0
        self._sure = -math.inf  # So many steps after it are known to exist.
        self._is_finished = False
        for buffers in by_tma:
            buffers.open()
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()

    # The loops.

    def each(
        self,
        body: Callable[[Value, Tiles, State], State],
        state: State,
        *,
        stop: Value | int | None = None,
    ) -> State:
        """`state = body(step, tiles, state)` for each step that is left, or for those below `stop`.

        The tiles are released after the body, unless it has done that. The body may be traced more
        than once. With `last_first`, `stop` counts the steps as they come.
        """

        def step(number: Value, state: State) -> State:
            state = body(number, self.next(), state)
            self._finish_step()
            return state

        if isinstance(self._turns, OneBarrierApart):
            return self._each_in_turns(self._turns, body, state, stop)
        # To move a tile from one stage's registers to another's, a wave would wait for every load.
        deep = [x.load.stages for x in self._own if not x.is_shared and x.load.prefetch]
        return self._run(step, state, stop, 1 if self._by_tma else math.lcm(*deep))

    def loop(
        self,
        body: Callable[[Value, State], State],
        state: State,
        *,
        stop: Value | int | None = None,
    ) -> State:
        """As `each`, for a `body(step, state)` that prefetches, waits and releases for itself."""
        if isinstance(self._turns, OneBarrierApart):
            fail("on this target, ping-pong needs the order of each(); use that, or turn it off")
        return self._run(body, state, stop, 1)

    def once(self, body: Callable[[Value, State], State], state: State) -> State:
        """One step of `loop`, outside any loop. It may leave a tile for the next to wait for.

        With a producer, the step must exist.
        """
        self._require_region()
        state = body(self._steps.number(self._at), state)
        self._end_step()
        self._at, self._least = self._at + 1, self._least + 1
        return state

    def first_pass(self, body: Callable[[Value, State], State], state: State) -> State:
        """As `loop`, over all the steps if they come `twice`, and else over none."""
        if (count := self._steps.first_pass) is None:
            fail("these steps have no first pass left; open them with `twice`")
        state = self._repeat(body, state, const(0, i32), count)
        self._steps.first_pass = None
        return state

    # The buffer protocol.

    def prefetch(self, *names: str, is_due: bool = False) -> None:
        """Marks a good point to start these loads' tiles, as far `ahead` as there is room.

        With `is_due`, the step's own tile is yet to be waited for, and does not count.
        """
        for buffers in self._named(names):
            if isinstance(buffers, Buffers):
                buffers.prefetch(buffers.load.depth + is_due)

    def wait(self, *names: str) -> list[Operand]:
        """The next tile of each of these loads, or of all, for the price of one barrier."""
        named = self._named(names)
        own = [buffers for buffers in named if isinstance(buffers, Buffers)]
        for buffers in own:
            buffers.prefetch(1)
        arrive(own)
        tiles: Tiles = {buffers.name: buffers.take() for buffers in own}
        for other in named:
            tiles |= other.wait() if isinstance(other, TmaBuffers) else {}
        return [tiles[name] for name in names or self._names]

    def release(self, *names: str) -> None:
        """Frees the buffer of each of these loads' oldest tile, or of all."""
        for buffers in self._named(names):
            buffers.release()

    def next(self) -> Tiles:
        """Waits for a step's tiles, and prefetches later ones before the math begins."""
        if any(x.load.slices > 1 or x.load.late for x in self._every):
            fail("slices and late loads have an order of their own; wait() for them in loop()")
        for buffers in self._own:
            load = buffers.load
            if load.route == "staged" and not (load.prefetch or load.lean) and buffers.lacks(1):
                buffers.stage()  # All of these are loaded before any is waited for.
        self._prefetch_in_order(1)
        tiles = dict(zip(self._names, self.wait(), strict=True))
        full = (x for x in self._own if x.is_shared and x.load.depth == x.load.stages)
        read = [buffers for buffers in full if buffers.load.reader]
        tiles |= {buffers.name: buffers.read(tiles[buffers.name]) for buffers in read}
        for buffers in read:
            buffers.release_early()
        needs_fence = any(
            x.lacks(x.load.depth) and not x.load.keeps_staged and (x.is_shared or not self._by_tma)
            for x in self._own
        )
        self._prefetch_in_order()
        if needs_fence:
            schedule_fence()
        return tiles

    def close(self) -> None:
        """Releases what is held, and waits for what is still on its way."""
        self._require_region()
        if self._by_tma and not self._is_finished:
            self._skip_the_rest()
        for buffers in self._by_tma:
            if buffers.asked:
                fail(
                    f"the producer sends {buffers.name!r} once for each step; wait for it as often"
                )
            buffers.close()
        self._block = None
        self._on_close(drain(self._own))

    # How those are done.

    def _start(self) -> None:
        """Starts the first tiles in the order of later steps, or a wait would suit the worse."""
        for buffers in self._own:
            if buffers.load.keeps_staged:
                buffers.stage()
        for count in range(1, max((x.load.depth for x in self._own), default=0) + 1):
            if isinstance(self._turns, OneBarrierApart):
                self._move(count)
            else:
                self._prefetch_in_order(count, is_capped=True)

    def _prefetch_in_order(self, count: int | None = None, *, is_capped: bool = False) -> None:
        """Fences each staged load, so that the wait for one leaves the others in flight."""
        for buffers in self._own:
            depth = buffers.load.depth
            wanted = depth if count is None else min(count, depth) if is_capped else count
            if buffers.lacks(wanted):
                buffers.prefetch(wanted)
                if buffers.load.keeps_staged:
                    schedule_fence()

    def _move(self, most: float = math.inf) -> None:
        """Starts one more tile of each load, with all the writes before all the staged loads."""
        started = [x for x in self._own if x.lacks(int(min(most, x.load.depth)))]
        for buffers in started:
            buffers.start()
        for buffers in started:
            if buffers.load.keeps_staged:
                buffers.stage()

    def _finish_step(self) -> None:
        """Releases the step's tiles. Registers that have only now become free are refilled."""
        for buffers in self._every:
            if buffers.counts[0]:
                buffers.release()
        if due := [x for x in self._own if not x.is_shared and x.lacks(x.load.depth)]:
            schedule_fence()
            self.prefetch(*(buffers.name for buffers in due))

    def _each_in_turns(
        self,
        turns: OneBarrierApart,
        body: Callable[[Value, Tiles, State], State],
        state: State,
        stop: Value | int | None,
    ) -> State:
        """The math is done from registers, and a move ends by waiting for the next step's tiles."""
        shared = [buffers for buffers in self._own if buffers.is_shared]
        for buffers in shared:
            if not 0 < buffers.load.depth < buffers.load.stages or buffers.load.slices > 1:
                fail(f"ping-pong needs {buffers.name!r} whole, prefetched, and in 2 stages or more")

        def step(number: Value, state: State) -> State:
            tiles = dict(zip(self._names, self.wait(), strict=True))
            tiles |= {buffers.name: buffers.read(tiles[buffers.name]) for buffers in shared}
            # LLVM 20 waits for every copy before a read, so the newest must follow the reads.
            schedule_fence()
            self._move()
            schedule_fence()
            for buffers in shared:
                buffers.release_early()
            arrive(shared)
            with turns.math():
                state = body(number, tiles, state)
            self._finish_step()
            return state

        arrive(shared)
        with turns.apart():  # Once round the buffers, their addresses are constants.
            return self._run(step, state, stop, max((x.load.stages for x in self._own), default=1))

    def _run(
        self,
        body: Callable[[Value, State], State],
        state: State,
        stop: Value | int | None,
        unroll: int,
    ) -> State:
        """An unrolled loop goes on while all that it fetches exists, and another takes the rest."""
        if self._steps.first_pass is not None:
            fail("these steps may come twice; begin with first_pass()")
        start, count = self._at, self._steps.count
        end = count if stop is None else minimum(narrow(stop), count)
        if unroll > 1:
            ahead = max(x.load.depth + x.load.keeps_staged for x in self._own)
            sure = count - ahead if stop is None else minimum(end, count - ahead)
            steady = start + maximum(sure - start, 0) // unroll * unroll
            state, start = self._repeat(body, state, start, steady, unroll), steady
        state = self._repeat(body, state, start, end)
        self._at, self._is_finished = maximum(end, self._at), self._is_finished or stop is None
        return state

    def _repeat(
        self,
        body: Callable[[Value, State], State],
        state: State,
        start: Value,
        stop: Value,
        unroll: int = 1,
    ) -> State:
        def iteration(index: Value, carried: tuple[State, list[Any]]) -> tuple[State, list[Any]]:
            state = self._restore(*carried)
            self._block, self._at = tracer().blocks[-1], index
            self._sure = math.inf if unroll > 1 else 0
            for self._plus in range(unroll):
                state = body(self._steps.number(index + self._plus), state)
                self._end_step()
            for buffers, before in zip(self._every, counts, strict=True):
                if buffers.counts != before:
                    fail(
                        f"a step must prefetch, wait for and release {buffers.name!r} equally often"
                    )
            return state, [buffers.save() for buffers in self._every]

        self._require_region()
        outside, counts = (self._block, self._at, self._sure), [x.counts for x in self._every]
        carried = state, [buffers.save() for buffers in self._every]
        state = self._restore(*loop(stop, iteration, carried, start=start, step=unroll))
        (self._block, self._at, self._sure), self._plus = outside, 0
        return state

    def _restore(self, state: State, saved: Iterable[Any]) -> State:
        for buffers, own in zip(self._every, saved, strict=True):
            buffers.restore(own)
        return state

    def _end_step(self) -> None:
        for buffers in self._every:
            buffers.asked -= buffers.load.slices

    def _skip_the_rest(self) -> None:
        """The producer sends every step, whether it is wanted or not."""

        def skip(_: Value, state: None) -> None:
            for buffers in sorted(self._by_tma, key=lambda buffers: buffers.load.late):
                for _slice in range(buffers.load.slices):
                    buffers.wait()
                    buffers.release()

        own, self._every = self._every, list(self._by_tma)
        if self._steps.first_pass is not None:
            self.first_pass(skip, None)
        self._run(skip, None, None, 1)
        self._every = own

    def _find(self, name: str, load: Load, tile: int) -> Found:
        lead, part = divmod(tile, load.slices)
        place = Place(
            self._at + lead if lead else self._at,
            self._plus,
            is_later=self._least + self._plus + lead > 0,
            exists=lead <= self._sure,
            is_close=isinstance(self._turns, OneBarrierApart) and self._sure > 0,
        )
        return self._steps.find(name, place, part)

    def _named(self, names: Sequence[str]) -> list[Buffers | TmaBuffers]:
        self._require_region()
        by_name: dict[str, Buffers | TmaBuffers] = {x.name: x for x in self._own}
        by_name |= {name: buffers for buffers in self._by_tma for name in buffers.loads}
        for name in names:
            if name not in by_name:
                fail(f"no load {name!r} is open here; {choices(name, self._names)}")
            if isinstance(found := by_name[name], TmaBuffers) and found.loads.keys() - set(names):
                fail(f"the loads {list(found.loads)} go together; name them all")
        return list(dict.fromkeys(by_name[name] for name in names or self._names))

    def _require_region(self) -> None:
        if self._block is None:
            fail("these streams are closed")
        if self._block is not tracer().blocks[-1]:
            fail("streams cannot advance in another loop or branch; open them inside it")


class Held:
    """Tiles that stay in their buffers until they are released. `Pipe.hold` gives it."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._tiles = streams, Tiles()

    def wait(self) -> Tiles:
        """The tiles. Unless a producer has sent them, the first call loads them."""
        if not self._tiles:
            streams = self._streams
            tiles = streams.once(lambda *_: streams.wait(), list[Operand]())
            self._tiles, streams._is_finished = dict(zip(streams._names, tiles, strict=True)), True
        return self._tiles

    def release(self) -> None:
        """Frees their buffers, for the next work tile's."""
        self._streams.close()

    def __enter__(self) -> Tiles:
        return self.wait()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.release()
