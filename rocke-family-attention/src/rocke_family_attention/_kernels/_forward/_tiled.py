"""The kernel on the matrix units. One body serves uniform waves and warp specialisation."""

from __future__ import annotations

import contextlib
import functools

from rocke.ir import KernelDef
from rocke.lang import KernelBuilder, afresh, maximum
from rocke.target import Target
from rocke.tile import Pipe
from rocke_family_attention._kernels._eight_bit._operands import Quantised
from rocke_family_attention._kernels._forward._mainloop import Mainloop
from rocke_family_attention._kernels._forward._math_8bit import math_for
from rocke_family_attention._kernels._forward._work_tile import WorkTile, each_work_tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._varlen import clear_results
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Traits


def build_tiled(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    def each(pipe: Pipe) -> None:
        each_work_tile(traits, parameters, functools.partial(_attend, traits, pipe))

    traits = Traits(spec, target)
    with KernelBuilder(name, threads=traits.pipeline.threads, target=target) as builder:
        given = Parameters(builder, spec)
        clear_results(given, traits.pipeline.threads)
        parameters = Quantised(given) if spec.products == "int8" else given
        traits.pipeline.run(each)
    return builder.kernel


def _attend(traits: Traits, pipe: Pipe, work: WorkTile) -> None:
    spec, math = traits.spec, math_for(traits, work)
    slices = enumerate(traits.query_slices)
    held = pipe.hold({name: work.query_source(n * traits.slice) for n, name in slices})
    if passes_through := spec.queries == "registers":
        with held as tiles:
            queries = [math.queries(x.read(traits.qk.operand("q"))) for x in tiles.values()]

    steps = work.k_loop.steps
    if spec.interleave and spec.producer:  # The first step is always taken, so it must be sent.
        steps = maximum(steps, 1)
    sources = {tensor: work.key_source(tensor) for tensor in ("vk" if spec.early_v else "kv")}
    with pipe.open(sources, steps=steps) as streams:
        if not passes_through:
            stored = held.wait().values()
            queries = [x if spec.queries == "lds" else math.queries(x) for x in stored]
        mainloop = Mainloop(traits, math, pipe, streams, queries)
        carried = mainloop.run(work.k_loop)
        if not passes_through:
            held.release()
        state = mainloop.finish(carried)
    with contextlib.nullcontext() if spec.producer else afresh():
        math.write(state, pipe)
