"""Runs a workgroup's jobs, each a pipeline and an epilogue, under any schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from attrs import frozen

from rocke.lang import Value, afresh, block_id, loop, maximum, when, where
from rocke.lang._footprint import INDEPENDENT
from rocke.lang._state import State
from rocke.lang._tracer import fail, tracer
from rocke.target import Target
from rocke.tile._channel import Channel, Crew, Parcel
from rocke.tile._pipeline import Consume, Schedule, Stream, count_steps, pipeline
from rocke.tile._shared import Slot, shared_memory
from rocke.tile._view import wide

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


class Walk:
    """Where a job's steps start, in the order in which a schedule takes them.

    With it, a step can load what the next one needs beside its tiles, and keep that in the state.
    """

    def __init__(self, streams: Sequence[Stream], over: str, schedule: Schedule) -> None:
        self._depth = streams[0].shape[over]
        self._last = wide(maximum(count_steps(streams, over) - 1, 0)) * self._depth
        self.first = wide(0) if schedule.producer else self._last

    def after(self, start: Value) -> Value:
        """After the final step comes the first again."""
        return where(start == self._last, 0, start + self._depth)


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
    def crew(self) -> Crew:
        """For a schedule with a producer."""
        channel = self.schedule.buffers, self.step_bytes
        return Crew(self.target, self.consumers, [channel], self.scratch_bytes)

    @property
    def threads(self) -> int:
        return self.crew.threads if self.schedule.producer else self.consumers

    @property
    def shared_bytes(self) -> int:
        """The scratch memory is the pipeline's own, unless a producer is refilling that."""
        if self.schedule.producer:
            return self.crew.shared_bytes
        return max(self.schedule.buffers * self.step_bytes, self.scratch_bytes)


def _parcel(stream: Stream, **start: Value) -> Parcel:
    mapped = stream.view.mapped or fail("a producer reads only views that have a tensor map")
    return Parcel(mapped.moved(start), stream.shape, stream.view.dtype)


def run_jobs(
    job: Callable[[Value], Job[State]],
    workgroup: Workgroup,
    *,
    count: Value | None = None,
    stride: int | None = None,
) -> None:
    """Run `job(block_id())`, and with `stride`, every stride-th job after it; all below `count`.

    Without a `count`, the grid has a workgroup for each job, and no more. Either way, no job may
    read or write what another writes.

    `job` only describes: it may be called for the producer and again for the consumers.
    """

    def each(body: Callable[[Job[State], _Carried], _Carried], carried: _Carried) -> None:
        def run(index: Value, carried: _Carried) -> _Carried:
            tracer().note(INDEPENDENT)
            return body(job(index), carried)

        if count is None:
            body(job(block_id()), carried)
        elif stride is None:  # From a loop, a compiler would hoist the epilogue's values.
            when(block_id() < count, lambda: body(job(block_id()), carried))
        else:
            loop(count, run, carried, start=block_id(), step=stride)

    def in_turn(job: Job[State], memory: Slot) -> Slot:
        state, memory = pipeline(
            job.streams, job.consume, job.state, memory, over=job.over, schedule=workgroup.schedule
        )
        with afresh():
            return job.finish(state, memory)

    if stride is not None and count is None:
        fail("jobs with a stride need a count")
    if tracer().threads != workgroup.threads:
        fail(f"this schedule needs {workgroup.threads} threads, not {tracer().threads}")
    if not workgroup.schedule.producer:
        each(in_turn, shared_memory(workgroup.shared_bytes))
        return

    def produce(job: Job[State], channel: Channel) -> Channel:
        def step(index: Value, channel: Channel) -> Channel:
            start = {job.over: index * job.streams[0].shape[job.over]}
            return channel.send(*(_parcel(stream, **start) for stream in job.streams))

        return loop(count_steps(job.streams, job.over), step, channel)

    def consume(job: Job[State], carried: tuple[Channel, Slot]) -> tuple[Channel, Slot]:
        def step(index: Value, carried: tuple[State, Channel]) -> tuple[State, Channel]:
            tiles, channel = carried[1].receive(*map(_parcel, job.streams))
            state = job.consume(carried[0], tiles, wide(index) * job.streams[0].shape[job.over])
            return state, channel.put_back(*tiles)

        channel, scratch = carried
        state, channel = loop(count_steps(job.streams, job.over), step, (job.state, channel))
        return channel, job.finish(state, scratch)

    workgroup.crew.run(
        lambda channels: each(produce, channels[0]),
        lambda channels, scratch: each(consume, (channels[0], scratch)),
    )
