"""A workgroup whose waves part ways: a producer drives TMA, and consumers compute.

They meet in *channels*, which are rings of buffers. Each buffer has two signals: *full* ends a
phase when its tiles have landed, and *free* when every consumer has let them go.

    channel = channel.send(parcel)                  # the producer
    (tile,), channel = channel.receive(parcel)      # the consumers, in the same order
    channel = channel.put_back(tile)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import Op, Scalar, i32, shared_ptr
from rocke.ir._nodes import walk
from rocke.lang import (
    Value,
    branch,
    compute,
    const,
    current_target,
    emit,
    read_lane,
    wave_id,
    when,
    where,
)
from rocke.lang._footprint import TOGETHER
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point, span
from rocke.target import Target, TensorCopyAtom
from rocke.tile._banks import panel_box, panels
from rocke.tile._shared import SharedTile, Slot, settled
from rocke.tile._view import Mapped

_SIGNAL_BYTES = 8


def tma() -> TensorCopyAtom:
    return current_target().tensor_copy or fail(f"{current_target().name} has no TMA")


@frozen(eq=False)
class Parcel:
    """A tile of two axes, at the origin of a mapped tensor.

    Its rows may come in equal `parts`, such as the pages of a cache. Each lane of the wave then has
    the origin of one part, and the map's box has no more rows than a part.
    """

    source: Mapped
    shape: Mapping[str, int]
    dtype: Scalar
    parts: int = 1

    @property
    def bytes(self) -> int:
        return math.prod(self.shape.values()) * self.dtype.bytes

    @property
    def _fastest(self) -> str:
        return next(iter(self.source.origin))

    @property
    def layout(self) -> Layout:
        return panels(self.shape, self._fastest, self.dtype, tma())

    def copy(self, address: Value, signal: Value) -> None:
        layout, engine = self.layout, tma()
        (along, width), (across, height) = panel_box(
            self.shape, self._fastest, self.dtype, engine
        ).items()
        each, rest = divmod(self.shape[across], self.parts)
        if rest or span(each) * engine.row_bytes < engine.period:
            fail(f"{self.parts} parts cannot fill {self.shape[across]} rows in whole boxes")
        rows, columns = range(0, each, math.gcd(height, each)), range(0, self.shape[along], width)
        for part in range(self.parts):
            source = self.source if self.parts == 1 else self._in_lane(part)
            for row, column in itertools.product(rows, columns):
                offset = layout.offset_of(Point(**{across: part * each + row, along: column}))
                to = address + offset * self.dtype.bytes
                source.moved({across: row, along: column}).emit("copy", to, signal)

    def _in_lane(self, lane: int) -> Mapped:
        origin = {
            axis: read_lane(at, const(lane, i32)) if isinstance(at, Value) else at
            for axis, at in self.source.origin.items()
        }
        return evolve(self.source, origin=origin)


class _Buffers:
    """Where a channel lies. It is no record, so a loop does not carry it."""

    def __init__(self, count: int, size: int, base: Value, signals: Value) -> None:
        self.count, self._size, self._base, self._signals = count, size, base, signals

    def full(self, buffer: Value | int) -> Value:
        return self._signals + buffer * _SIGNAL_BYTES

    def free(self, buffer: Value | int) -> Value:
        return self.full(buffer) + self.count * _SIGNAL_BYTES

    def after(self, buffer: Value) -> Value:
        return where(buffer == self.count - 1, 0, buffer + 1)

    def places(self, buffer: Value, parcels: Sequence[Parcel]) -> list[tuple[Parcel, Value]]:
        *starts, total = itertools.accumulate((parcel.bytes for parcel in parcels), initial=0)
        if total != self._size:
            fail(f"these tiles take {total} bytes, but the channel's buffers hold {self._size}")
        base = self._base + buffer * total
        return [(parcel, base + start) for parcel, start in zip(parcels, starts, strict=True)]


@frozen(eq=False)
class Channel:
    """One side's place in a ring of buffers. It is part of a loop's state."""

    _buffers: _Buffers
    _next: Value
    _parity: Value
    _held: tuple[Value, ...] = ()

    def send(self, *parcels: Parcel) -> Channel:
        """Fill the next buffer, once it is free."""
        full = self._buffers.full(self._next)
        emit("signal_wait", self._buffers.free(self._next), self._parity ^ 1)
        emit("signal_announce", full, bytes=sum(parcel.bytes for parcel in parcels))
        for parcel, address in self._buffers.places(self._next, parcels):
            parcel.copy(address, full)
        return self._advanced()

    def receive(self, *parcels: Parcel) -> tuple[list[SharedTile], Channel]:
        """The next buffer's tiles, once they have landed."""
        if len(self._held) == self._buffers.count:
            fail("all of this channel's buffers are held, so no tile can come; put one back")
        emit("signal_wait", self._buffers.full(self._next), self._parity)
        tiles = [
            SharedTile(address, parcel.bytes, parcel.layout, parcel.dtype, True, settled())
            for parcel, address in self._buffers.places(self._next, parcels)
        ]
        return tiles, evolve(self._advanced(), held=(*self._held, self._next))

    def put_back(self, *tiles: SharedTile) -> Channel:
        """Free the buffer that has been held longest. These are its tiles."""
        if not self._held:
            fail("this channel has handed out no tiles; use the one that receive() returned")
        for tile in tiles:
            tile.release()
        # Without this, the next copy can overtake a read that the thread has only issued.
        latest = reversed(tracer().blocks[-1])
        unfenced = itertools.takewhile(lambda op: op.name != "tensor_copy_fence", latest)
        if any(map(_reads_shared_memory, walk(list(unfenced)))):
            emit("tensor_copy_fence")
        emit("signal_arrive", self._buffers.free(self._held[0]))
        return evolve(self, held=self._held[1:])

    def _advanced(self) -> Channel:
        following = self._buffers.after(self._next)
        return evolve(self, next=following, parity=self._parity ^ (following == 0).to(i32))


def _reads_shared_memory(op: Op) -> bool:
    declared = tracer().ops.get(op.name)
    is_read = declared is not None and declared.effect == "read"
    return is_read and any(operand.type == shared_ptr for operand in op.operands)


@frozen
class Crew:
    """A workgroup of consumers and a producer.

    Attributes:
        consumers: The threads that do the math.
        channels: Each one's count of buffers, and the bytes of one of them.
        scratch_bytes: More shared memory, for the consumers.
        producer_registers: The fewest that leave it room to work out where a job lies.
    """

    target: Target
    consumers: int
    channels: Sequence[tuple[int, int]]
    scratch_bytes: int = 0
    producer_registers: int = 32

    @property
    def threads(self) -> int:
        """Where registers change hands, idle waves fill the producer's group."""
        pool, lanes = self.target.register_pool, self.target.wave_size
        is_short = pool and self.consumers > pool.waves * lanes
        return self.consumers + lanes * (pool.waves if pool and is_short else 1)

    @property
    def shared_bytes(self) -> int:
        rings = (count * (size + 2 * _SIGNAL_BYTES) for count, size in self.channels)
        return sum(rings) + self.scratch_bytes

    def run(
        self,
        produce: Callable[[list[Channel]], object],
        consume: Callable[[list[Channel], Slot], object],
    ) -> None:
        """Each gets its side of the channels, and the consumers the scratch memory too."""
        if tracer().threads != self.threads:
            fail(f"this schedule needs {self.threads} threads, not {tracer().threads}")
        waves = self.consumers // self.target.wave_size
        rings, scratch = self._allocate()

        def initialize() -> None:
            for ring in rings:
                for buffer in range(ring.count):
                    emit("signal_init", ring.full(buffer), count=1)
                    emit("signal_init", ring.free(buffer), count=waves)
            emit("tensor_copy_fence")

        when(wave_id() == waves, initialize)
        emit("barrier")
        zero, shares = const(0, i32), self._shares()
        channels = [Channel(ring, zero, zero) for ring in rings]

        def consumers() -> None:
            tracer().note(TOGETHER, threads=self.consumers)
            if shares:
                emit("registers_grow", count=shares[0])
            consume(channels, Slot(scratch, self.scratch_bytes, settled()))

        def producer() -> None:
            if shares:
                emit("registers_shrink", count=shares[1])
            when(wave_id() == waves, lambda: produce(channels))

        tracer().team = self.consumers
        branch(wave_id() < waves, consumers, producer)
        tracer().team = self.threads

    def _allocate(self) -> tuple[list[_Buffers], Value]:
        base = compute("shared_alloc", bytes=self.shared_bytes, align=tma().period)
        scratch = base + sum(count * size for count, size in self.channels)
        signals, rings = scratch + self.scratch_bytes, []
        for count, size in self.channels:
            rings.append(_Buffers(count, size, base, signals))
            base, signals = base + count * size, signals + 2 * count * _SIGNAL_BYTES
        return rings, scratch

    def _shares(self) -> tuple[int, int] | None:
        """The registers of a consumer's thread and of the producer's, if they change hands."""
        pool, others = self.target.register_pool, self.threads - self.consumers
        if not pool or others == self.target.wave_size:
            return None

        def each(registers: int, threads: int) -> int:
            return min(registers // threads // pool.step * pool.step, pool.most)

        total = each(pool.registers, self.threads) * self.threads
        consumer = each(total - self.producer_registers * others, self.consumers)
        return consumer, each(total - consumer * self.consumers, others)


class Turns:
    """The consumers' teams take turns at the matrix unit, so one's other work hides behind it.

    Every team calls `wait` and `give` alternately, and as often as the others. One team needs none.
    """

    def __init__(self, teams: int) -> None:
        self._teams, self._threads = teams, tracer().team // teams
        self._own = wave_id() // (self._threads // current_target().wave_size)
        when(self._own == teams - 1, self.give)

    def wait(self) -> None:
        if self._teams > 1:
            emit("turn_wait", self._own, threads=2 * self._threads)

    def give(self) -> None:
        if self._teams > 1:
            emit("turn_give", (self._own + 1) % self._teams, threads=2 * self._threads)
