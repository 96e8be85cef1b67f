"""Runs a workgroup's jobs, each a pipeline and an epilogue, under any schedule.

With a producer, the waves part ways. The last one fills a ring of buffers, and the others empty
it. Each buffer has two signals: *full* ends a phase when its tiles have landed, and *free* when
every consumer has let them go.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from attrs import frozen

from rocke.ir import Op, i32, shared_ptr
from rocke.ir._nodes import walk
from rocke.lang import (
    Value,
    barrier,
    block_id,
    branch,
    compute,
    const,
    current_target,
    emit,
    loop,
    wave_id,
    when,
    where,
)
from rocke.lang._state import State
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point
from rocke.target import Target, TensorCopyAtom
from rocke.tile._banks import panel_box, panels
from rocke.tile._pipeline import Consume, Schedule, Stream, count_steps, pipeline
from rocke.tile._shared import SharedTile, Slot, settled, shared_memory
from rocke.tile._view import wide

_SIGNAL_BYTES = 8

_Carried = TypeVar("_Carried")


@frozen(kw_only=True, eq=False)
class Job(Generic[State]):
    """`state = consume(state, tiles, start)` at each step along `over`, and then `finish`.

    `finish` takes the last state and the scratch memory, and gives that memory back.
    """

    streams: Sequence[Stream]
    over: str
    state: State
    consume: Consume[State]
    finish: Callable[[State, Slot], Slot]


@frozen(kw_only=True)
class Workgroup:
    """What a schedule makes of a workgroup.

    Attributes:
        consumers: The threads that do the math.
        step_bytes: One step's tiles.
        scratch_bytes: What `finish` needs.
    """

    target: Target
    schedule: Schedule
    consumers: int
    step_bytes: int
    scratch_bytes: int = 0

    @property
    def threads(self) -> int:
        return self.consumers + self.schedule.producer * self.target.wave_size

    @property
    def shared_bytes(self) -> int:
        """The scratch memory is the pipeline's own, unless a producer is refilling that."""
        buffers = self.schedule.buffers
        if self.schedule.producer:
            return buffers * (self.step_bytes + 2 * _SIGNAL_BYTES) + self.scratch_bytes
        return max(buffers * self.step_bytes, self.scratch_bytes)


def run_jobs(
    job: Callable[[Value], Job[State]], workgroup: Workgroup, *, count: Value, stride: int | None
) -> None:
    """Run `job(block_id())`, and with `stride`, every stride-th job after it below `count`.

    `job` only describes: it may be called for the producer and again for the consumers.
    """

    def each(body: Callable[[Job[State], _Carried], _Carried], carried: _Carried) -> None:
        if stride is None:
            body(job(block_id()), carried)
        else:
            loop(
                count, lambda index, c: body(job(index), c), carried, start=block_id(), step=stride
            )

    def in_turn(job: Job[State], memory: Slot) -> Slot:
        state, memory = pipeline(
            job.streams, job.consume, job.state, memory, over=job.over, schedule=workgroup.schedule
        )
        return job.finish(state, memory)

    if tracer().threads != workgroup.threads:
        fail(f"this schedule needs {workgroup.threads} threads, not {tracer().threads}")
    if not workgroup.schedule.producer:
        each(in_turn, shared_memory(workgroup.shared_bytes))
        return

    ring = _Ring(workgroup)

    def consumers() -> None:
        tracer().team = workgroup.consumers
        each(ring.consume, (_Cursor.at(parity=0), ring.scratch()))
        tracer().team = workgroup.threads

    branch(wave_id() < ring.waves, consumers, lambda: each(ring.produce, _Cursor.at(parity=1)))


def _reads_shared_memory(op: Op) -> bool:
    declared = tracer().ops.get(op.name)
    is_read = declared is not None and declared.effect == "read"
    return is_read and any(operand.type == shared_ptr for operand in op.operands)


@frozen(eq=False)
class _Cursor:
    """The next buffer, and the parity of the phase to wait for there."""

    buffer: Value
    parity: Value

    @classmethod
    def at(cls, *, parity: int) -> _Cursor:
        return cls(const(0, i32), const(parity, i32))

    def advanced(self, buffers: int) -> _Cursor:
        wraps = self.buffer == buffers - 1
        return _Cursor(where(wraps, 0, self.buffer + 1), self.parity ^ wraps.to(i32))


class _Ring:
    def __init__(self, workgroup: Workgroup) -> None:
        target = current_target()
        self._atom: TensorCopyAtom = target.tensor_copy or fail(f"{target.name} has no copy engine")
        self._workgroup, self._buffers = workgroup, workgroup.schedule.buffers
        self.waves = workgroup.consumers // target.wave_size
        self._base = compute("shared_alloc", bytes=workgroup.shared_bytes, align=self._atom.period)
        self._scratch = self._base + self._buffers * workgroup.step_bytes
        self._full = self._scratch + workgroup.scratch_bytes
        self._free = self._full + self._buffers * _SIGNAL_BYTES

        def initialize() -> None:
            for buffer in range(self._buffers):
                emit("signal_init", self._full + buffer * _SIGNAL_BYTES, count=1)
                emit("signal_init", self._free + buffer * _SIGNAL_BYTES, count=self.waves)
            emit("tensor_copy_fence")

        when(wave_id() == self.waves, initialize)
        barrier()

    def scratch(self) -> Slot:
        return Slot(self._scratch, self._workgroup.scratch_bytes, settled())

    def produce(self, job: Job[State], cursor: _Cursor) -> _Cursor:
        def step(index: Value, cursor: _Cursor) -> _Cursor:
            full = self._full + cursor.buffer * _SIGNAL_BYTES
            emit("signal_wait", self._free + cursor.buffer * _SIGNAL_BYTES, cursor.parity)
            emit("signal_announce", full, bytes=self._workgroup.step_bytes)
            for stream, address, layout in self._places(job, cursor):
                self._copy(
                    stream, {job.over: index * stream.shape[job.over]}, address, layout, full
                )
            return cursor.advanced(self._buffers)

        return loop(count_steps(job.streams, job.over), step, cursor)

    def consume(self, job: Job[State], carried: tuple[_Cursor, Slot]) -> tuple[_Cursor, Slot]:
        def step(index: Value, carried: tuple[State, _Cursor]) -> tuple[State, _Cursor]:
            state, cursor = carried
            emit("signal_wait", self._full + cursor.buffer * _SIGNAL_BYTES, cursor.parity)
            tiles = [
                SharedTile(address, stream.tile_bytes, layout, stream.view.dtype, True, settled())
                for stream, address, layout in self._places(job, cursor)
            ]
            state = job.consume(state, tiles, wide(index) * job.streams[0].shape[job.over])
            for tile in tiles:
                tile.release()
            # Without this, the next copy can overtake a read that the thread has only issued.
            if any(_reads_shared_memory(op) for op in walk(tracer().blocks[-1])):
                emit("tensor_copy_fence")
            emit("signal_arrive", self._free + cursor.buffer * _SIGNAL_BYTES)
            return state, cursor.advanced(self._buffers)

        cursor, scratch = carried
        state, cursor = loop(count_steps(job.streams, job.over), step, (job.state, cursor))
        return cursor, job.finish(state, scratch)

    def _places(self, job: Job[State], cursor: _Cursor) -> list[tuple[Stream, Value, Layout]]:
        *starts, total = itertools.accumulate((s.tile_bytes for s in job.streams), initial=0)
        if total != self._workgroup.step_bytes:
            fail(f"one step's tiles take {total} bytes, not {self._workgroup.step_bytes}")
        buffer = self._base + cursor.buffer * total
        return [
            (s, buffer + start, panels(s.shape, s.view.fastest, s.view.dtype, self._atom))
            for s, start in zip(job.streams, starts, strict=True)
        ]

    def _copy(
        self, stream: Stream, at: dict[str, Value], address: Value, layout: Layout, signal: Value
    ) -> None:
        view = stream.view
        mapped = view.mapped or fail("a producer reads only views that have a tensor map")
        origin = {axis: wide(x).to(i32) + at.get(axis, 0) for axis, x in mapped.origin.items()}
        box = panel_box(stream.shape, view.fastest, view.dtype, self._atom)
        for starts in itertools.product(*(range(0, stream.shape[a], box[a]) for a in box)):
            corner = Point(**dict(zip(box, starts, strict=True)))
            destination = address + layout.offset_of(corner) * view.dtype.bytes
            coordinates = (start + corner[axis] for axis, start in origin.items())
            emit("tensor_copy", destination, mapped.map, *coordinates, signal)
