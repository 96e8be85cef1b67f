"""The kernel on the matrix units: which of a workgroup's waves do what, for each work tile."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rocke.ir import KernelDef
from rocke.lang import KernelBuilder, afresh
from rocke.target import Target
from rocke.tile import Channel, Slot, Turns, shared_memory
from rocke_family_attention._kernels._eight_bit._operands import Quantised
from rocke_family_attention._kernels._forward._loaders import (
    TmaLoader,
    UniformLoader,
    produce_tiles,
)
from rocke_family_attention._kernels._forward._mainloop import mainloop
from rocke_family_attention._kernels._forward._math_8bit import math_for
from rocke_family_attention._kernels._forward._work_tile import WorkTile, each_work_tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._varlen import clear_results
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Traits


def build_tiled(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    traits = Traits(spec, target)
    with KernelBuilder(name, threads=traits.threads, target=target) as builder:
        given = Parameters(builder, spec)
        clear_results(given, traits.threads)
        parameters = Quantised(given) if spec.products == "int8" else given
        (_warp_specialised if spec.producer else _uniform)(traits, parameters)
    return builder.kernel


def _uniform(traits: Traits, parameters: Parameters) -> None:
    def attend(work: WorkTile, memory: Slot) -> Slot:
        math = math_for(traits, work)
        loader = UniformLoader.start(traits, work, math, memory)
        state, loader = mainloop(traits, work, math, loader, Turns(1))
        with afresh():
            return math.write(state, loader.close())

    each_work_tile(traits, parameters, attend, shared_memory(max(traits.lds_bytes, 1)))


def _warp_specialised(traits: Traits, parameters: Parameters) -> None:
    tma_store = traits.tma_store
    memory = tma_store.allocate() if tma_store else None

    def produce(pipelines: Sequence[Channel]) -> None:
        each_work_tile(traits, parameters, functools.partial(produce_tiles, traits), pipelines)

    def consume(pipelines: Sequence[Channel], scratch: Slot) -> None:
        turns = Turns(traits.warpgroups if traits.spec.pingpong else 1)

        def attend(work: WorkTile, pipelines: Sequence[Channel]) -> Sequence[Channel]:
            math = math_for(traits, work)
            loader = TmaLoader.start(traits, work, pipelines)
            state, loader = mainloop(traits, work, math, loader, turns)
            if tma_store and memory is not None:
                tma_store.store(memory, work.mapped_rows("out", "dv"), math.finish(state))
            else:
                math.write(state, scratch)
            return loader.close()

        each_work_tile(traits, parameters, attend, pipelines)
        if tma_store:
            tma_store.close()

    traits.roles.run(produce, consume)
