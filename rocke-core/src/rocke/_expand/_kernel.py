"""Builds a planned kernel: finds each workgroup's tile of the grid, and emits the body for it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from rocke._expand._emitter import Emitter
from rocke._expand._plan import Plan
from rocke._expand._values import Values
from rocke._trace._text import lines
from rocke.ir import KernelDef, i32
from rocke.lang import (
    KernelBuilder,
    Value,
    branch,
    ceil_div,
    const,
    divmod_unsigned,
    emit,
    maximum,
    uniform,
)
from rocke.tile import Pipe, StreamKScheduler, StreamKTile, TileScheduler, each_index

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
        if graph.register_limit and "register_limit" in graph.target.op_table:
            emit("register_limit", registers=graph.register_limit)
        values = Values(plan, builder)

        def run(pipe: Pipe | None) -> None:
            count = values.views.parameter(WORK_TILES, i32)
            emitter = Emitter(plan, values, pipe)
            with emitter.scope(graph.body):
                _each_tile(plan, values, count, lambda: _body(plan, values, emitter))

        if pipeline.loads or pipeline.stores:
            pipeline.run(run)
        else:
            run(None)
    return builder.kernel


def _body(plan: Plan, values: Values, emitter: Emitter) -> None:
    """Emits a tile's work; twice, if its accesses can be wider where no edge cuts them."""
    graph, views = plan.graph, values.views
    if not (uncut := {(access, access.tensor.fastest): True for access in plan.ragged}):
        emitter.block(graph.body)
        return

    def arm(assumed: Mapping[Any, bool]) -> None:
        views.assumed = assumed
        emitter.block(graph.body)

    is_uncut = (
        values.scalar(axis.counter) < (views.size(axis.name) // axis.block).to(i32)
        for axis in graph.grid
        if any(name == axis.name for _, name in uncut)
    )
    branch(functools.reduce(operator.and_, is_uncut), lambda: arm(uncut), lambda: arm({}))


def _each_tile(plan: Plan, values: Values, count: Value, body: Callable[[], object]) -> None:
    """Emits the body for each of this workgroup's tiles, with the grid's counters bound."""
    graph = plan.graph
    axes = graph.grid[:-1] if graph.run else graph.grid
    counts = {x.name: ceil_div(values.views.size(x.name), x.block).to(i32) for x in graph.grid}
    for name in (name for exchange in graph.exchanges for name in exchange.axes):
        counts[name] = maximum(counts[name], 1)
    last, block, _ = graph.grid[-1] if graph.grid else ("", 0, None)
    is_one_cluster = graph.wholes.get(last, math.inf) <= block * graph.cluster
    if is_one_cluster:  # A constant spares the divisions.
        counts[last] = const(graph.cluster, i32)
    # Neighbours along both axes of a product share operands.
    summed = {name for exchange in graph.exchanges for name in exchange.axes}
    order = sorted(axes, key=lambda axis: axis.name not in summed)
    swizzle = bool(plan.layouts.products) and sum(x.block > 1 for x in order[-2:]) == 2
    ones = {axis.name: 1 for axis in order}

    def at(places: Mapping[str, Value]) -> None:
        for axis in graph.grid:
            values.bind(axis.counter, places[axis.name].to(i32))
        body()

    def in_run(work: StreamKTile) -> None:
        assert graph.run
        values.bind(graph.run.stop, (work.origin[last] + work.lengths[last]).to(i32))
        for counter, value in zip(graph.run.share, work.share, strict=True):
            values.bind(counter, value)
        at(work.origin)

    def in_order(index: Value) -> None:
        places = {}
        for name in list(counts)[:0:-1]:
            index, places[name] = map(uniform, divmod_unsigned(index, counts[name]))
        at(places | dict.fromkeys(list(counts)[:1], index))

    workgroups = plan.workgroups if graph.is_persistent else None
    if graph.run:
        StreamKScheduler(
            counts,
            ones,
            over=last,
            step=1,
            workgroups=plan.workgroups,
            count=count,
            swizzle=swizzle,
        ).each(in_run)
    elif swizzle or (graph.cluster > 1 and not is_one_cluster):
        TileScheduler(
            counts, ones, count=count, workgroups=workgroups, swizzle=swizzle, cluster=last
        ).each(lambda work: at(work.origin))
    else:
        each_index(in_order, count if workgroups else None, workgroups=workgroups)
