"""Software pipelines: walk tensors along an axis, and hand each step's tiles to the math.

The steps run in a fixed order that begins with the last. It alone can be ragged, so a prefetching
loop needs no mask along that axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from attrs import frozen

from rocke._errors import SpecError
from rocke.ir import i32
from rocke.lang import (
    Value,
    ceil_div,
    const,
    current_target,
    loop,
    maximum,
    schedule_fence,
    uniform,
    where,
)
from rocke.lang._state import State
from rocke.lang._tracer import fail
from rocke.layout import Layout
from rocke.tile._route import Route
from rocke.tile._shared import Pending, SharedTile, Slot, wait
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView, wide


@frozen(kw_only=True)
class Schedule:
    """The order of a pipeline's stages.

    Attributes:
        buffers: How many steps' tiles shared memory holds.
        prefetch: Later steps are fetched while this one is computed.
        direct: Tiles are copied straight to shared memory, not staged in registers.
        swizzle: Shared tiles are permuted to avoid bank conflicts.
        producer: One more wave does nothing but drive the target's copy engine, and runs ahead
            from one job into the next. It needs `run_jobs`.
    """

    buffers: int = 2
    prefetch: bool = True
    direct: bool = False
    swizzle: bool = True
    producer: bool = False

    def __attrs_post_init__(self) -> None:
        if self.producer and not (self.prefetch and self.direct and self.swizzle):
            raise SpecError("a producer always prefetches, copies directly and swizzles")
        most = 1 if not self.prefetch else 8 if self.direct else 2
        if not 1 <= self.buffers <= most:
            raise SpecError(
                f"this schedule can use 1 to {most} buffers, not {self.buffers}; "
                "a second needs prefetch, and a third needs direct copies"
            )


@frozen(eq=False)
class Stream:
    """A tensor to walk, the shape of its tiles, and the layout in which the math reads them.

    Only a producer's streams can do without `reader`.
    """

    view: TensorView
    shape: Mapping[str, int]
    reader: Layout | None = None

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.shape.values()) * self.view.dtype.bytes


def count_steps(streams: Sequence[Stream], over: str) -> Value:
    extent = streams[0].view.extents.get(over)
    depths = {stream.shape.get(over) for stream in streams}
    if extent is None or len(depths) != 1 or None in depths:
        fail(f"the streams need an extent along {over!r}, and tiles that agree along it")
    known = {size for s in streams if isinstance(size := s.view.extents.get(over), int)}
    if len(known) > 1:
        fail(f"the streams' extents along {over!r} differ: {sorted(known)}")
    return uniform(ceil_div(maximum(wide(extent), 0), streams[0].shape[over]).to(i32))


Consume = Callable[[State, Sequence[Tile | SharedTile], Value], State]
"""From the state, a step's tiles, and the i64 at which they start along the walk: the new state."""


def pipeline(
    streams: Sequence[Stream],
    consume: Consume[State],
    state: State,
    memory: Slot,
    *,
    over: str,
    schedule: Schedule,
) -> tuple[State, Slot]:
    """`state = consume(state, tiles, start)` for each step along `over`. Gives the memory back.

    The steps come in a fixed order, but the last comes first. `tile.read(reader)` gives a tile's
    registers under every schedule.

    The streams agree in their extent and their tile along `over`, and have under 2**31 steps.
    `memory` holds `schedule.buffers` tiles of each.
    """
    if schedule.producer:
        fail("a producer outlives one walk; use run_jobs()")
    feed = _Feed(streams, over, schedule)
    sizes = [stream.tile_bytes for stream in streams]
    loan, slots = memory.split(sizes * schedule.buffers)
    buffers = [slots[at : at + len(streams)] for at in range(0, len(slots), len(streams))]
    driver = _Driver(feed, consume)
    if not schedule.prefetch:
        state, slots = driver.serial(state, *buffers)
    elif schedule.buffers == 1:
        run = driver.refill_after_reading if schedule.direct else driver.wait_in_registers
        state, slots = run(state, *buffers)
    elif schedule.direct:
        state, slots = driver.ring(state, buffers)
    else:
        state, slots = driver.double_buffer(state, *buffers)
    return state, loan.reclaim(slots)


class _Feed:
    """Brings one step's tiles from global to shared memory."""

    def __init__(self, streams: Sequence[Stream], over: str, schedule: Schedule) -> None:
        self.streams, self._over = streams, over
        self.steps, self._depth = count_steps(streams, over), streams[0].shape[over]
        self.readers = [
            s.reader or fail("this schedule needs each stream's reader") for s in streams
        ]
        self._routes = [
            Route(
                current_target(),
                stream.shape,
                stream.view.dtype,
                fastest=stream.view.fastest,
                width=stream.view.width,
                reader=stream.reader,
                direct=schedule.direct,
                banks="swizzled" if schedule.swizzle else "plain",
            )
            for stream in streams
        ]

    def first(self) -> list[TensorView]:
        return self.checked(const(0, i32))

    def checked(self, step: Value) -> list[TensorView]:
        """The views of any step."""
        return [s.view.at(**{self._over: self.start(step)}) for s in self.streams]

    def start(self, step: Value) -> Value:
        return wide(where(step == 0, maximum(self.steps - 1, 0), step - 1)) * self._depth

    def later(self, step: Value) -> list[TensorView]:
        """The views of a step after the first. Past the last step, they are empty."""
        origin, exists = {self._over: wide(step - 1) * self._depth}, step < self.steps
        return [s.view.unchecked(self._over).at(**origin).when(exists) for s in self.streams]

    def load(self, views: Sequence[TensorView]) -> list[Tile]:
        return list(map(Route.load, self._routes, views))

    def fill(self, slots: Sequence[Slot], tiles: Sequence[Tile]) -> list[Pending]:
        return list(map(Route.fill, self._routes, slots, tiles))

    def fetch(self, slots: Sequence[Slot], views: Sequence[TensorView]) -> list[Pending]:
        if self._routes[0].direct:
            return list(map(Route.fetch, self._routes, slots, views))
        return self.fill(slots, self.load(views))


def _release(tiles: Sequence[SharedTile]) -> list[Slot]:
    return [tile.release() for tile in tiles]


_Slots = list[Slot]
_Pendings = list[Pending]


@frozen
class _Driver(Generic[State]):
    """The schedules. Each orders the same stages; none says a word about waits or barriers."""

    feed: _Feed
    consume: Consume[State]

    def _math(self, index: Value, state: State, tiles: Sequence[Tile | SharedTile]) -> State:
        return self.consume(state, tiles, self.feed.start(index))

    def serial(self, state: State, slots: _Slots) -> tuple[State, _Slots]:
        def step(index: Value, carried: tuple[State, _Slots]) -> tuple[State, _Slots]:
            state, slots = carried
            tiles = wait(*self.feed.fetch(slots, self.feed.checked(index)))
            return self._math(index, state, tiles), _release(tiles)

        return loop(self.feed.steps, step, (state, slots))

    def wait_in_registers(self, state: State, slots: _Slots) -> tuple[State, _Slots]:
        def step(
            index: Value, carried: tuple[State, _Slots, list[Tile]]
        ) -> tuple[State, _Slots, list[Tile]]:
            state, slots, staged = carried
            pending = self.feed.fill(slots, staged)
            staged = self.feed.load(self.feed.later(index + 1))
            schedule_fence()
            tiles = wait(*pending)
            return self._math(index, state, tiles), _release(tiles), staged

        staged = self.feed.load(self.feed.first())
        return loop(self.feed.steps, step, (state, slots, staged))[:2]

    def refill_after_reading(self, state: State, slots: _Slots) -> tuple[State, _Slots]:
        def step(index: Value, carried: tuple[State, _Pendings]) -> tuple[State, _Pendings]:
            state, pending = carried
            tiles = wait(*pending)
            held = list(map(SharedTile.read, tiles, self.feed.readers))
            pending = self.feed.fetch(_release(tiles), self.feed.later(index + 1))
            schedule_fence()
            return self._math(index, state, held), pending

        pending = self.feed.fetch(slots, self.feed.first())
        state, pending = loop(self.feed.steps, step, (state, pending))
        return state, _release(wait(*pending))

    def double_buffer(self, state: State, first: _Slots, free: _Slots) -> tuple[State, _Slots]:
        def step(
            index: Value, carried: tuple[State, _Pendings, _Slots]
        ) -> tuple[State, _Pendings, _Slots]:
            state, pending, free = carried
            staged = self.feed.load(self.feed.later(index + 1))
            schedule_fence()
            tiles = wait(*pending)
            state = self._math(index, state, tiles)
            schedule_fence()
            return state, self.feed.fill(free, staged), _release(tiles)

        pending = self.feed.fetch(first, self.feed.first())
        state, pending, free = loop(self.feed.steps, step, (state, pending, free))
        return state, free + _release(wait(*pending))

    def ring(self, state: State, buffers: list[_Slots]) -> tuple[State, _Slots]:
        def step(
            index: Value, carried: tuple[State, list[_Pendings], _Slots]
        ) -> tuple[State, list[_Pendings], _Slots]:
            state, in_flight, free = carried
            tiles = wait(*in_flight[0])
            newest = self.feed.fetch(free, self.feed.later(index + len(in_flight)))
            schedule_fence()
            return self._math(index, state, tiles), [*in_flight[1:], newest], _release(tiles)

        *ahead, free = buffers
        in_flight = [
            self.feed.fetch(slots, self.feed.later(const(at, i32)) if at else self.feed.first())
            for at, slots in enumerate(ahead)
        ]
        state, in_flight, free = loop(self.feed.steps, step, (state, in_flight, free))
        return state, free + _release(wait(*(tile for tiles in in_flight for tile in tiles)))
