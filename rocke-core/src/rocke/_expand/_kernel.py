"""Builds a planned kernel: finds each workgroup's tile of the grid, and emits the body for it."""

from __future__ import annotations

import functools

from rocke._expand._emitter import Emitter
from rocke._expand._plan import Plan
from rocke._expand._values import Values
from rocke._trace._text import lines
from rocke.ir import KernelDef, i32
from rocke.lang import KernelBuilder, Value, ceil_div, divmod_unsigned, uniform
from rocke.tile import Pipe, TileScheduler, each_index

WORK_TILES = "work_tiles"
"""The parameter that counts the tiles of the grid."""


class _Text:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in lines(self._plan.graph.body))


def build(name: str, plan: Plan) -> KernelDef:
    graph, pipeline = plan.graph, plan.pipeline
    options = {"threads": pipeline.threads, "target": graph.target, "cluster": graph.cluster}
    with KernelBuilder(name, **options) as builder:  # type: ignore[arg-type]
        builder.note_stage("tiles", _Text(plan))
        values = Values(plan, builder)

        def run(pipe: Pipe | None) -> None:
            count = values.views.parameter(WORK_TILES, i32)
            body = functools.partial(_work_tile, plan, values, Emitter(plan, values, pipe), count)
            if graph.is_persistent:
                each_index(body, count, workgroups=graph.target.compute_units)
            else:
                each_index(body)

        if pipeline.loads or pipeline.stores:
            pipeline.run(run)
        else:
            run(None)
    return builder.kernel


def _work_tile(plan: Plan, values: Values, emitter: Emitter, count: Value, index: Value) -> None:
    graph = plan.graph
    with emitter.scope(graph.body):
        counts: dict[str, Value | int] = {
            name: ceil_div(values.views.size(name), block).to(i32) for name, block, _ in graph.grid
        }
        counts |= {graph.grid[-1].name: graph.cluster} if graph.cluster > 1 else {}
        is_of_products = plan.layouts.products and sum(x.block > 1 for x in graph.grid[-2:]) == 2
        if is_of_products and graph.cluster == 1:  # Neighbours along both axes share operands.
            ones = dict.fromkeys(counts, 1)
            origin = TileScheduler(counts, ones, count=count, swizzle=True).work_tile(index).origin
            places = [origin[name].to(i32) for name in counts]
        else:
            places = []
            for tiles in list(counts.values())[:0:-1]:
                index, place = map(uniform, divmod_unsigned(index, tiles))
                places.insert(0, place)
            places.insert(0, index)
        for axis, place in zip(graph.grid, places, strict=False):
            values.bind(axis.counter, place)
        emitter.block(graph.body)
