"""The kernels on the matrix units: which waves do what, and when. No count or barrier is here.

    take | scores, pulls | weights | changes | sums | put back

Where products are asynchronous, the weights are computed while the pulls are multiplied. In
ping-pong, a team holds the turn while it starts products, and never during its other work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from attrs import evolve

from rocke.ir import KernelDef
from rocke.lang import (
    KernelBuilder,
    Value,
    afresh,
    branch,
    loop,
    minimum,
    schedule_fence,
    schedule_interleaved,
)
from rocke.tile import Channel, Slot, Turns, shared_memory, store_coalesced, store_tile
from rocke_family_attention._backward._design import Design
from rocke_family_attention._backward._feeds import Delivery, Feed, Fetching, send
from rocke_family_attention._backward._job import Job, count_jobs
from rocke_family_attention._backward._math import Math, Sums
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._tiled import deal

_Carried = TypeVar("_Carried")
_Feed = TypeVar("_Feed", bound=Feed[Any])
_State = tuple[Sums, dict[str, Any]]


def build_tiled(name: str, design: Design) -> KernelDef:
    with KernelBuilder(name, threads=design.threads, target=design.target) as builder:
        parameters = Parameters(builder, design.spec.forward)
        (_with_producer if design.spec.producer else _alone)(design, parameters)
    return builder.kernel


def _alone(design: Design, parameters: Parameters) -> None:
    def differentiate(job: Job, memory: Slot) -> Slot:
        equations = Math(design, job)
        sums, feed = _walk(design, job, equations, Fetching(design, job, memory), Turns(1))
        memory = feed.close()
        with afresh():
            for name, tile in equations.finish(sums).items():
                if math.prod(tile.layout.shape.values()) * tile.dtype.bytes <= memory.size:
                    memory = store_coalesced(job.destination(name), tile, memory)
                else:
                    store_tile(job.destination(name), tile)
        return memory

    _each_job(design, parameters, differentiate, shared_memory(design.lds_bytes))


def _with_producer(design: Design, parameters: Parameters) -> None:
    memory = {name: outbox.allocate() for name, outbox in design.outboxes.items()}

    def produce(channels: Sequence[Channel]) -> None:
        _each_job(design, parameters, lambda job, c: send(design, job, c), channels)

    def consume(channels: Sequence[Channel], _: Slot) -> None:
        turns = Turns(design.teams if design.spec.pingpong else 1)

        def differentiate(job: Job, channels: Sequence[Channel]) -> Sequence[Channel]:
            equations = Math(design, job)
            sums, feed = _walk(design, job, equations, Delivery(design, job, channels), turns)
            channels = feed.close()
            for name, tile in equations.finish(sums).items():
                if name in memory:
                    design.outboxes[name].store(memory[name], job.mapped(name), tile)
                else:
                    store_tile(job.destination(name), tile)
            return channels

        _each_job(design, parameters, differentiate, channels)
        for outbox in design.outboxes.values():
            outbox.close()

    design.crew.run(produce, consume)


def _each_job(
    design: Design,
    parameters: Parameters,
    body: Callable[[Job, _Carried], _Carried],
    carried: _Carried,
) -> None:
    """A job with no rows is skipped. One that meets nothing writes zeros."""
    jobs = count_jobs(design, parameters)

    def run(number: Value, carried: _Carried) -> _Carried:
        job = Job(design, parameters, minimum(number, jobs - 1))
        return branch(job.has_rows & (number < jobs), lambda: body(job, carried), lambda: carried)

    deal(run, jobs, carried, persistent=design.is_persistent)


def _walk(design: Design, job: Job, math: Math, feed: _Feed, turns: Turns) -> tuple[Sums, _Feed]:
    def step(index: Value, state: _State, *, masked: bool) -> _State:
        own = feed.resumed(state[1])
        return _step(design, math, own, turns, index, state[0], masked), own.state

    state, middle = (math.nothing(), feed.state), job.masked_steps
    if design.spec.mask_free:
        state = loop(middle, functools.partial(step, masked=True), state)
        state = loop(job.steps, functools.partial(step, masked=False), state, start=middle)
    else:
        state = loop(job.steps, functools.partial(step, masked=True), state)
    return state[0], feed.resumed(state[1])


def _step(
    design: Design,
    math: Math,
    feed: Feed[Any],
    turns: Turns,
    index: Value,
    sums: Sums,
    masked: bool,
) -> Sums:
    weigh, tiles = math.weigher(index, masked=masked), feed.take()
    turns.wait()
    schedule_fence()
    pairs = {x: mma.start(feed.held[x], tiles[x], paced=True) for x, mma in design.pairs.items()}
    turns.give()

    weights, terms = weigh(pairs["d"].result(), tiles), {}
    sums = math.counted(sums, weights)
    if "dv" in design.sums:
        terms["dv"] = math.rounded(math.kept(weights), "dv")
    if "d" in design.sums:
        schedule_interleaved(0, exponentials=0)
        pulls = pairs["dv"].result()
        if "dv" not in design.sums:
            feed.put_back("dv", tiles.pop("dv"))
        terms["d"] = math.rounded(math.changes(weights, pulls, tiles, masked=masked), "d")

    turns.wait()
    schedule_fence()
    products = {
        x: design.sums[x].start(tile, tiles[x], sums.gradients[x], paced=True)
        for x, tile in terms.items()
    }
    turns.give()
    for x in [x for x in tiles if x not in products]:
        feed.put_back(x, tiles[x])
    gradients = {}
    for x, product in products.items():
        gradients[x] = product.result()
        feed.put_back(x, tiles[x])
    return evolve(sums, gradients=gradients)
