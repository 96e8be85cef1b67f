"""The kernel on the matrix units: which jobs a workgroup runs, and which of its waves do what."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from rocke.ir import KernelDef
from rocke.lang import (
    KernelBuilder,
    Value,
    afresh,
    block_id,
    branch,
    ceil_div,
    current_target,
    loop,
    minimum,
)
from rocke.target import Target
from rocke.tile import Channel, Slot, Turns, shared_memory
from rocke_family_attention import _maps
from rocke_family_attention._block import Block, count_jobs
from rocke_family_attention._design import Design
from rocke_family_attention._feeds import Delivery, Fetching, send
from rocke_family_attention._narrow_math import math_for
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._prepared import Quantised
from rocke_family_attention._schedule import walk
from rocke_family_attention._spec import AttentionSpec

_Carried = TypeVar("_Carried")


def build_tiled(spec: AttentionSpec, target: Target) -> KernelDef:
    design = Design(spec, target)
    with KernelBuilder(spec.name, threads=design.threads, target=target) as builder:
        given = Parameters(builder, spec)
        parameters = Quantised(given) if spec.products == "int8" else given
        (_with_producer if spec.producer else _alone)(design, parameters)
    return builder.kernel


def _alone(design: Design, parameters: Parameters) -> None:
    def attend(block: Block, memory: Slot) -> Slot:
        math = math_for(design, block)
        feed = Fetching.start(design, block, math, memory)
        state, feed = walk(design, block, math, feed, Turns(1))
        with afresh():
            return math.write(state, feed.close())

    _each_job(design, parameters, attend, shared_memory(max(design.lds_bytes, 1)))


def _with_producer(design: Design, parameters: Parameters) -> None:
    outbox = design.outbox
    memory = outbox.allocate() if outbox else None

    def produce(channels: Sequence[Channel]) -> None:
        _each_job(design, parameters, lambda block, c: send(design, block, c), channels)

    def consume(channels: Sequence[Channel], scratch: Slot) -> None:
        turns = Turns(design.teams if design.spec.pingpong else 1)

        def attend(block: Block, channels: Sequence[Channel]) -> Sequence[Channel]:
            math = math_for(design, block)
            feed = Delivery.start(design, block, channels)
            state, feed = walk(design, block, math, feed, turns)
            if outbox and memory is not None:
                outbox.store(memory, _maps.rows(block, "out", "dv"), math.finish(state))
            else:
                math.write(state, scratch)
            return feed.close()

        _each_job(design, parameters, attend, channels)
        if outbox:
            outbox.close()

    design.crew.run(produce, consume)


def _each_job(
    design: Design,
    parameters: Parameters,
    body: Callable[[Block, _Carried], _Carried],
    carried: _Carried,
) -> None:
    """A job with no rows is skipped."""
    jobs = count_jobs(parameters)

    def run(job: Value, carried: _Carried) -> _Carried:
        block = Block(parameters, design.scores(), minimum(job, jobs - 1))
        return branch(block.has_rows & (job < jobs), lambda: body(block, carried), lambda: carried)

    deal(run, jobs, carried, persistent=design.spec.persistent)


def deal(
    run: Callable[[Value, _Carried], _Carried], jobs: Value, carried: _Carried, *, persistent: bool
) -> None:
    """Runs this workgroup's jobs. A persistent one takes pairs, and may get one past the last."""
    stride = 2 * current_target().compute_units

    def in_pairs(turn: Value, carried: _Carried) -> _Carried:
        return run((turn >> 1) * stride + 2 * block_id() + (turn & 1), carried)

    if persistent:
        loop(2 * ceil_div(jobs - 2 * block_id(), stride), in_pairs, carried)
    else:
        run(block_id(), carried)
