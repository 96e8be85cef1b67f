"""The kernel on the matrix units: which jobs a workgroup runs, and which of its waves do what."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from rocke.ir import KernelDef
from rocke.lang import KernelBuilder, Value, afresh
from rocke.target import Target
from rocke.tile import Channel, Slot, Turns, shared_memory
from rocke_family_attention._kernels._eight_bit._operands import Quantised
from rocke_family_attention._kernels._forward import _tma as _maps
from rocke_family_attention._kernels._forward._loaders import Delivery, Fetching, send
from rocke_family_attention._kernels._forward._mainloop import walk
from rocke_family_attention._kernels._forward._math_8bit import math_for
from rocke_family_attention._kernels._forward._work_tile import Block, Job, count_jobs
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._tile_scheduler import each_job, each_turn
from rocke_family_attention._kernels._varlen import clear_results
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Design

_Carried = TypeVar("_Carried")


def build_tiled(spec: AttentionSpec, target: Target) -> KernelDef:
    design = Design(spec, target)
    with KernelBuilder(spec.name, threads=design.threads, target=target) as builder:
        given = Parameters(builder, spec)
        clear_results(given, design.threads)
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

    _each_block(design, parameters, attend, shared_memory(max(design.lds_bytes, 1)))


def _with_producer(design: Design, parameters: Parameters) -> None:
    outbox = design.outbox
    memory = outbox.allocate() if outbox else None

    def produce(channels: Sequence[Channel]) -> None:
        _each_block(design, parameters, lambda block, c: send(design, block, c), channels)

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

        _each_block(design, parameters, attend, channels)
        if outbox:
            outbox.close()

    design.crew.run(produce, consume)


def _each_block(
    design: Design,
    parameters: Parameters,
    body: Callable[[Block, _Carried], _Carried],
    carried: _Carried,
) -> None:
    spec, is_packed = design.spec, "cu_seqlens_q" in parameters

    def run(number: Value, carried: _Carried) -> _Carried:
        job = Job(parameters, number)

        def attend(row: Value, carried: _Carried) -> _Carried:
            return body(Block(job, design.scores(), row), carried)

        rows = job.sequence.queries * spec.packed
        return each_turn(job.first_row, job.stride, rows, attend, carried, is_packed=is_packed)

    each_job(parameters, count_jobs(parameters), run, carried, persistent=spec.persistent)
