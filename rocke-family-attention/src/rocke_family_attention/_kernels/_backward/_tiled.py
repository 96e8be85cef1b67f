"""The kernels on the matrix units: which waves do what, and when. No count or barrier is here.

    take | scores, pulls | weights | changes | sums | put back

Where products are asynchronous, the weights are computed while the pulls are multiplied. In
ping-pong, a team holds the turn while it starts products, and never during its other work.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

from rocke.ir import KernelDef
from rocke.lang import (
    KernelBuilder,
    Value,
    afresh,
    loop,
    schedule_fence,
    schedule_interleaved,
)
from rocke.tile import Channel, Slot, Turns, shared_memory, store_coalesced, store_tile
from rocke_family_attention._kernels._backward._loaders import Delivery, Feed, Fetching, send
from rocke_family_attention._kernels._backward._math import Gradients, Math, Normaliser, Weigher
from rocke_family_attention._kernels._backward._work_tile import Job, Share, count_jobs
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._tile_scheduler import each_job, each_turn
from rocke_family_attention._spec._backward_traits import Design

_Carried = TypeVar("_Carried")
_Feed = TypeVar("_Feed", bound=Feed[Any])
_Lines = dict[str, Any]
_State = tuple[Gradients, _Lines]


def build_tiled(name: str, design: Design) -> KernelDef:
    with KernelBuilder(name, threads=design.threads, target=design.target) as builder:
        parameters = Parameters(builder, design.spec.forward)
        (_with_producer if design.spec.producer else _alone)(design, parameters)
    return builder.kernel


def _afresh_if(condition: bool) -> contextlib.AbstractContextManager[None]:
    return afresh() if condition else contextlib.nullcontext()


def _alone(design: Design, parameters: Parameters) -> None:
    def differentiate(job: Job, memory: Slot) -> Slot:
        # An address that this shared with the walk would stay in a register while it renormalises.
        with _afresh_if(design.own == "q"):
            math = Math(design, job)
            if design.own == "q" and design.spec.held == "lds":
                schedule_fence()  # or out, dout and the held tiles are all in registers at once
            feed = Fetching(design, job, memory, math.extra_steps)
        gradients, feed = _walk(design, job, math, feed, Turns(1))
        memory = feed.close()
        with afresh():
            for name, tile in math.finish(gradients).items():
                if prod(tile.layout.shape.values()) * tile.dtype.bytes <= memory.size:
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
            math = Math(design, job)
            gradients, feed = _walk(design, job, math, Delivery(design, job, channels), turns)
            channels = feed.close()
            # With fresh addresses here, ptxas makes a persistent kernel's loop 4% slower.
            with _afresh_if(not design.is_persistent):
                for name, tile in math.finish(gradients).items():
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
    """A job that meets nothing writes zeros."""
    is_packed = "cu_seqlens_q" in parameters

    def run(number: Value, carried: _Carried) -> _Carried:
        share = Share(design, parameters, number)

        def differentiate(row: Value, carried: _Carried) -> _Carried:
            return body(Job(design, share, row), carried)

        rows = share.first_row, share.stride, share.count
        return each_turn(*rows, differentiate, carried, is_packed=is_packed)

    jobs = count_jobs(design, parameters)
    each_job(parameters, jobs, run, carried, persistent=design.is_persistent)


def _walk(
    design: Design, job: Job, math: Math, feed: _Feed, turns: Turns
) -> tuple[Gradients, _Feed]:
    def step(index: Value, state: _State, *, masked: bool) -> _State:
        own, weigh = feed.resumed(state[1]), math.weigher(index, masked=masked)
        return _step(design, math, own, turns, weigh, state[0], masked), own.state

    lines = _renormalise(design, math, feed) if design.own == "q" else feed.state
    state, middle = (math.nothing(), lines), math.masked_steps
    if design.spec.mask_free:
        state = loop(middle, functools.partial(step, masked=True), state)
        state = loop(job.steps, functools.partial(step, masked=False), state, start=middle)
    else:
        state = loop(job.steps, functools.partial(step, masked=True), state)
    return state[0], feed.resumed(state[1])


def _renormalise(design: Design, math: Math, feed: Feed[Any]) -> _Lines:
    """A walk for the scores alone, which gives the queries their peaks. Mostly it has no steps."""

    def step(index: Value, state: tuple[Normaliser, _Lines]) -> tuple[Normaliser, _Lines]:
        own = feed.resumed(state[1])
        tiles = own.take()
        products = design.pairs["d"].start(own.held["d"], tiles["d"]).result()
        for x, tile in tiles.items():
            own.put_back(x, tile)
        schedule_fence()  # or the mask's tests are all made first, and crowd the scalar registers
        return math.renormalise(index, state[0], products), own.state

    assert math.extra_steps is not None
    with contextlib.ExitStack() as addresses:
        addresses.enter_context(afresh())
        found, lines = loop(math.extra_steps, step, (math.empty_normaliser(), feed.state))
        if design.spec.producer:  # Its consumers have the registers to keep the prologue's.
            addresses.close()
        math.settle(found)
    feed.is_before_walk = False
    return lines


def _step(
    design: Design,
    math: Math,
    feed: Feed[Any],
    turns: Turns,
    weigh: Weigher,
    sums: Gradients,
    masked: bool,
) -> Gradients:
    tiles = feed.take()
    turns.wait()
    schedule_fence()
    pairs = {x: mma.start(feed.held[x], tiles[x], paced=True) for x, mma in design.pairs.items()}
    turns.give()

    weights, terms = weigh(pairs["d"].result(), tiles), {}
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
        x: design.sums[x].start(tile, tiles[x], sums[x], paced=True) for x, tile in terms.items()
    }
    turns.give()
    for x in [x for x in tiles if x not in products]:
        feed.put_back(x, tiles[x])
    gradients = {}
    for x, product in products.items():
        gradients[x] = product.result()
        feed.put_back(x, tiles[x])
    return gradients
