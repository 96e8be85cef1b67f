"""Software pipelines: walk tensors along an axis, and hand each step's tiles to the math.

The steps run in a fixed order that begins with the last. It alone can be ragged, so a prefetching
loop needs no mask along that axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from attrs import evolve, frozen

from rocke._errors import SpecError
from rocke.ir import i32
from rocke.lang import (
    Value,
    ceil_div,
    const,
    current_target,
    emit,
    loop,
    maximum,
    schedule_fence,
    uniform,
    where,
)
from rocke.lang._state import State
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout
from rocke.target import Target
from rocke.tile._route import Route
from rocke.tile._shared import Pending, SharedTile, Slot, wait
from rocke.tile._tile import Tile
from rocke.tile._turns import one_barrier_apart, require_turns, turn_at_math
from rocke.tile._view import TensorView, wide


@frozen(kw_only=True)
class Schedule:
    """The order of a pipeline's stages.

    Attributes:
        buffers: How many steps' tiles shared memory holds.
        prefetch: Later steps are fetched while this one is computed.
        direct: Tiles are copied straight to shared memory, not staged in registers.
        swizzle: Shared tiles are permuted to avoid bank conflicts.
        producer: One more wave does nothing but drive the target's TMA, and runs ahead
            from one job into the next. It needs `run_jobs`.
        pingpong: Eight waves in two halves take turns: one does the math of a step, from
            registers, while the other reads its next tiles and fetches later ones. A view's
            promise of `near` must then hold for `buffers` tiles in a row.
    """

    buffers: int = 2
    prefetch: bool = True
    direct: bool = False
    swizzle: bool = True
    producer: bool = False
    pingpong: bool = False

    def __attrs_post_init__(self) -> None:
        if self.producer and not (self.prefetch and self.direct and self.swizzle):
            raise SpecError("a producer always prefetches, copies directly and swizzles")
        most = 1 if not self.prefetch else 8 if self.direct else 2
        if not 1 <= self.buffers <= most:
            raise SpecError(
                f"this schedule can use 1 to {most} buffers, not {self.buffers}; "
                "a second needs prefetch, and a third needs direct copies"
            )
        if self.pingpong and (self.producer or self.buffers < 2 + self.direct):
            raise SpecError(
                "ping-pong needs 2 buffers, or 3 or more with direct copies, and no producer"
            )

    def require(self, target: Target, threads: int) -> None:
        """Raises `SpecError` unless so many threads can do the math in this order on `target`."""
        if self.pingpong:
            require_turns(target, threads)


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
    try:
        schedule.require(current_target(), tracer().team)
    except SpecError as error:
        fail(str(error))
    feed = _Feed(streams, over, schedule)
    sizes = [stream.tile_bytes for stream in streams]
    loan, slots = memory.split(sizes * schedule.buffers)
    buffers = [slots[at : at + len(streams)] for at in range(0, len(slots), len(streams))]
    driver = _Driver(feed, consume)
    if schedule.pingpong:
        play = driver.pingpong_direct if schedule.direct else driver.pingpong_staged
        state, slots = play(state, buffers)
    elif not schedule.prefetch:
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
        return [view.when(step < self.steps) for view in self.inner(step)]

    def inner(self, step: Value, plus: int = 0) -> list[TensorView]:
        """The views of a step after the first, which is known to exist.

        Near ones keep the 64-bit address of `step`, whatever `plus` is.
        """

        def moved(view: TensorView) -> TensorView:
            view = view.at(**{over: wide(step - 1) * self._depth})
            if not view.near:
                return view.at(**{over: plus * self._depth})
            skipped = wide(view.strides[over]) * (plus * self._depth * view.dtype.bytes)
            return evolve(view, skipped=skipped + wide(view.skipped))

        over = self._over
        return [moved(stream.view.unchecked(over)) for stream in self.streams]

    def fetch_ahead(self, buffers: Sequence[Sequence[Slot]]) -> list[list[Pending]]:
        """Start the first steps, one for each buffer."""
        return [
            self.fetch(slots, self.later(const(at, i32)) if at else self.first())
            for at, slots in enumerate(buffers)
        ]

    def load(self, views: Sequence[TensorView]) -> list[Tile]:
        """In the order of `refill`, or a loop's waits would have to suit the worse of the two."""
        tiles = []
        for route, view in zip(self._routes, views, strict=True):
            tiles.append(route.load(view))
            if "loads_stay" in tracer().ops:  # A compiler would move some to the loop's start.
                emit("loads_stay")
            schedule_fence()
        return tiles

    def fill(self, slots: Sequence[Slot], tiles: Sequence[Tile]) -> list[Pending]:
        return list(map(Route.fill, self._routes, slots, tiles))

    def refill(
        self, slots: Sequence[Slot], staged: Sequence[Tile], views: Sequence[TensorView]
    ) -> tuple[list[Pending], list[Tile]]:
        """`fill` and `load` for each stream in turn, so a wait leaves the others in flight."""
        pending, loaded = [], []
        for route, slot, tile, view in zip(self._routes, slots, staged, views, strict=True):
            pending.append(route.fill(slot, tile))
            loaded.append(route.load(view))
            schedule_fence()
        return pending, loaded

    def fetch(self, slots: Sequence[Slot], views: Sequence[TensorView]) -> list[Pending]:
        if self._routes[0].direct:
            return list(map(Route.fetch, self._routes, slots, views))
        return self.fill(slots, self.load(views))


def _release(tiles: Sequence[SharedTile]) -> list[Slot]:
    return [tile.release() for tile in tiles]


_Slots = list[Slot]
_Pendings = list[Pending]
_Coming = TypeVar("_Coming")
_Turn = tuple[State, tuple[SharedTile, ...], _Coming, _Slots]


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
            pending, staged = self.feed.refill(slots, staged, self.feed.later(index + 1))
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
            index: Value, carried: tuple[State, _Pendings, _Slots, list[Tile]]
        ) -> tuple[State, _Pendings, _Slots, list[Tile]]:
            state, pending, free, staged = carried
            tiles = wait(*pending)
            pending, staged = self.feed.refill(free, staged, self.feed.later(index + 2))
            return self._math(index, state, tiles), pending, _release(tiles), staged

        staged = self.feed.load(self.feed.first())
        pending, staged = self.feed.refill(first, staged, self.feed.later(const(1, i32)))
        state, pending, free, _ = loop(self.feed.steps, step, (state, pending, free, staged))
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
        in_flight = self.feed.fetch_ahead(ahead)
        state, in_flight, free = loop(self.feed.steps, step, (state, in_flight, free))
        return state, free + _release(wait(*(tile for tiles in in_flight for tile in tiles)))

    def pingpong_direct(self, state: State, buffers: list[_Slots]) -> tuple[State, _Slots]:
        def move(
            in_flight: list[_Pendings], free: _Slots, views: list[TensorView]
        ) -> tuple[_Pendings, list[_Pendings]]:
            return in_flight[0], [*in_flight[1:], self.feed.fetch(free, views)]

        *ahead, free = buffers
        first, *in_flight = self.feed.fetch_ahead(ahead)
        state, tiles, in_flight, free = self._take_turns(
            move, (state, wait(*first), in_flight, free), ahead=len(ahead), period=len(buffers)
        )
        unused = wait(*(tile for tiles in in_flight for tile in tiles))
        return state, free + _release(tiles + unused)

    def pingpong_staged(self, state: State, buffers: list[_Slots]) -> tuple[State, _Slots]:
        def move(
            staged: list[Tile], free: _Slots, views: list[TensorView]
        ) -> tuple[_Pendings, list[Tile]]:
            return self.feed.fill(free, staged), self.feed.load(views)

        first = self.feed.fetch(buffers[0], self.feed.first())
        staged = self.feed.load(self.feed.later(const(1, i32)))
        state, tiles, _, free = self._take_turns(
            move, (state, wait(*first), staged, buffers[1]), ahead=2, period=2
        )
        return state, free + _release(tiles)

    def _take_turns(
        self,
        move: Callable[[_Coming, _Slots, list[TensorView]], tuple[_Pendings, _Coming]],
        carried: _Turn[State, _Coming],
        *,
        ahead: int,
        period: int,
    ) -> _Turn[State, _Coming]:
        """`move` starts on the tiles of the step that is `ahead`, and gives those of the next.

        The main loop goes once round the buffers, so that their addresses are constants, and
        stops while all that it fetches exists. A second loop takes the last steps one by one.
        """

        def step(
            index: Value, carried: _Turn[State, _Coming], views: list[TensorView]
        ) -> _Turn[State, _Coming]:
            state, tiles, coming, free = carried
            held = list(map(SharedTile.read, tiles, self.feed.readers))
            # LLVM 20 waits for every copy before a read, so the newest must follow the reads.
            schedule_fence()
            pending, coming = move(coming, free, views)
            schedule_fence()
            free, tiles = _release(tiles), wait(*pending)
            with turn_at_math():
                return self._math(index, state, held), tiles, coming, free

        def lap(index: Value, carried: _Turn[State, _Coming]) -> _Turn[State, _Coming]:
            for at in range(period):
                carried = step(index + at, carried, self.feed.inner(index + ahead, at))
            return carried

        def last(index: Value, carried: _Turn[State, _Coming]) -> _Turn[State, _Coming]:
            return step(index, carried, self.feed.later(index + ahead))

        steady = maximum(self.feed.steps - ahead, 0) // period * period
        with one_barrier_apart():
            carried = loop(steady, lap, carried, step=period)
            return loop(self.feed.steps, last, carried, start=steady)
