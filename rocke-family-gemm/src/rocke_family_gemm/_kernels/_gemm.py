"""The kernels: the tiled product, and the sum over the parts of a split K."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from rocke.ir import KernelDef, global_ptr, i32, i64, tensor_map_ptr
from rocke.lang import (
    KernelBuilder,
    Value,
    afresh,
    block_id,
    branch,
    divmod_unsigned,
    loop,
    race_free,
    schedule_fence,
)
from rocke.tile import (
    Job,
    Mapped,
    Slot,
    TensorView,
    Tile,
    coalesced,
    load_tile,
    reduce_across_waves,
    run_jobs,
    store_coalesced,
    store_tile,
)
from rocke_family_gemm._kernels._epilogue import Epilogue
from rocke_family_gemm._kernels._mainloop import Steps, Sums, declare_blocks
from rocke_family_gemm._kernels._tile_scheduler import Walker, every_tile, place_in_bands
from rocke_family_gemm._spec._traits import Design, Operand

_MOST_AT_ONCE, _MOST_REGISTERS = 16, 64
"""The parts of a split K that a thread loads before it waits for any, and what they may fill."""


def build_product(design: Design, walker: Walker = every_tile) -> KernelDef:
    """Each job is one tile of C, or that tile's sum over one part of K."""
    spec, mma, target, workgroup = design.spec, design.mma, design.target, design.workgroup
    with KernelBuilder(design.kernel_name, threads=workgroup.threads, target=target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mnk"}
        a, b, c = (_tensor(builder, design, x, sizes) for x in (design.a, design.b, design.product))
        width, outbox = design.columns(sizes["n"]), design.outbox
        walk = walker(builder, design, {"m": sizes["m"], "n": width})
        epilogue = Epilogue.declare(builder, design, sizes) if spec.split_k == 1 else None
        splits = builder.parameter("splits", i32) if spec.split_k > 1 else 1
        depth = builder.parameter("split_depth", i64) if spec.split_k > 1 else None
        blocks = declare_blocks(builder, design, sizes)
        memory = outbox.allocate() if outbox else None
        if walk.zero_rest:  # Before the jobs, while it competes for no registers.
            walk.zero_rest(c.select(plane=0))

        def store(view: TensorView, rows: Value | None, tile: Tile, scratch: Slot) -> Slot:
            own = view if rows is None else view.limit(m=rows)
            if spec.epilogue == "cshuffle":
                return store_coalesced(own, tile, scratch)
            direct = functools.partial(store_tile, own, tile)
            if not (outbox and memory is not None and view.mapped):
                direct()
            elif rows is None:
                outbox.store(memory, view.mapped, tile)
            else:  # The engine stops only at the edge of C.
                whole = functools.partial(outbox.store, memory, view.mapped, tile)
                branch(rows >= spec.tile_m, whole, direct)
            return scratch

        def job(index: Value) -> Job[Sums]:
            plane, m, n, rows = walk.place(index)
            batch, part = divmod_unsigned(plane, splits)
            operands = [a.select(plane=batch).at(m=m)]
            operands += (x.at(n=n) for x in _halves(design, b.select(plane=batch), width))
            first: Value | int = 0
            if depth is not None:
                first = part.to(i64) * depth
                operands = [x.at(k=first).limit(k=depth) for x in operands]
            streams = [mma.stream(x) for x in operands]
            scales = {axis: view.select(plane=batch) for axis, view in blocks.items()}
            steps = Steps(design, streams, scales, (m, n, n + design.scaled_columns(width)), first)
            state = steps.begin()
            written = [c.select(plane=plane)]
            written = written if epilogue else _halves(design, written[0], width)
            destinations = [view.at(m=m, n=n) for view in written]

            def finish(last: Sums, scratch: Slot) -> Slot:
                sums = list(last.tiles)
                for half, each in enumerate(sums if spec.warp_k > 1 else ()):
                    sums[half], scratch = reduce_across_waves(each, operator.add, scratch, over="k")
                tiles = [epilogue.at(batch, m, n, rows)(sums)] if epilogue else sums
                with afresh():  # Or each mask of a matrix's loads is kept for the store beside it.
                    for destination, tile in zip(destinations, tiles, strict=True):
                        scratch = store(destination, rows, tile, scratch)
                return scratch

            return Job(streams=streams, over="k", state=state, consume=steps, finish=finish)

        stride = target.compute_units if spec.persistent else None
        run_jobs(job, workgroup, count=walk.jobs, stride=stride)
        if outbox:
            outbox.close()
    return builder.kernel


def build_sum(design: Design, tile: Mapping[str, int], threads: int) -> KernelDef:
    """Adds the partial sums in their own order, so every run gives the same bits; and finishes."""
    name = f"{design.kernel_name}_sum"
    with KernelBuilder(name, threads=threads, target=design.target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mn"}
        partial, c = (_tensor(builder, design, x, sizes) for x in (design.product, design.c))
        epilogue, width = Epilogue.declare(builder, design, sizes), design.columns(sizes["n"])
        splits = builder.parameter("splits", i32)
        batch, m, n, _ = place_in_bands(block_id(), {**sizes, "n": width}, tile, band=1)

        halves = [half.at(m=m, n=n) for half in _halves(design, partial, width)]
        layout = coalesced(tile, halves[0].select(plane=0))
        at_once = min(_MOST_AT_ONCE, _MOST_REGISTERS // (len(halves) * len(layout.elements)))

        def add(first: Value, sums: list[Tile]) -> list[Tile]:
            def parts(half: TensorView) -> list[Tile]:
                rest = half.at(plane=batch * splits + first)
                planes = (rest.select(plane=n).when(splits - first > n) for n in range(at_once))
                return [load_tile(plane, layout) for plane in planes]

            loaded = list(map(parts, halves))
            schedule_fence()
            return list(map(sum, loaded, sums))

        sums = loop(splits, add, [Tile.full(layout, 0, partial.dtype)] * len(halves), step=at_once)
        store_tile(c.select(plane=batch).at(m=m, n=n), epilogue.at(batch, m, n)(sums))
    return builder.kernel


def _halves(design: Design, view: TensorView, width: Value) -> list[TensorView]:
    """The gate's columns and the up's; or with no gate, all of them.

    A copy engine reads on from the gate into the up, but those sums lie past the edge of C.
    """
    return [view] if design.halves == 1 else [view.limit(n=width), view.at(n=width)]


def _tensor(
    builder: KernelBuilder, design: Design, operand: Operand, sizes: Mapping[str, Value]
) -> TensorView:
    """Declares one stack of matrices, with only the strides that the spec leaves open."""
    name, outer, inner = operand.name, operand.outer, operand.inner
    stacked = design.spec.batched or name == "partial"
    base = builder.parameter(name, global_ptr)
    if name == "partial":  # The sums of a gate's two halves lie side by side.
        base = race_free(base)
    strides = {
        "plane": builder.parameter(f"batch_stride_{name}", i64) if stacked else 0,
        outer: builder.parameter(f"ld{name}", i64),
        inner: builder.parameter(f"inc{name}", i64) if operand.vector == 1 else 1,
    }
    sizes = {**sizes, "n": design.columns(sizes["n"])} if operand is design.c else sizes
    extents = {"plane": None, outer: sizes[outer], inner: sizes[inner]}
    mapped = None
    if operand in design.mapped:
        origin = dict.fromkeys((inner, outer, "plane"), 0)
        mapped = Mapped(builder.parameter(f"map_{name}", tensor_map_ptr), origin)
    near = not design.spec.wide
    return TensorView(base, operand.dtype, extents, strides, inner, operand.vector, near, mapped)
