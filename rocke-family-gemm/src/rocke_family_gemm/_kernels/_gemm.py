"""The kernels: the tiled GEMM, and the reduction over the parts of a split K."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from rocke.ir import KernelDef, i32, i64, tensor_map_ptr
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
from rocke_family_gemm._kernels._grouped_scheduler import GroupedScheduler
from rocke_family_gemm._kernels._mainloop import Mainloop, MainloopState, declare_block_scales
from rocke_family_gemm._kernels._tensors import declare_batch
from rocke_family_gemm._kernels._tile_scheduler import TileScheduler, rasterise
from rocke_family_gemm._spec._traits import Operand, Traits

_MOST_AT_ONCE, _MOST_REGISTERS = 16, 64
"""The parts of a split K that a thread loads before it waits for any, and what they may fill."""


def build_gemm(traits: Traits) -> KernelDef:
    """The GEMM kernel. A work tile is one tile of C, over all of K or over one part of it."""
    spec, mma, target, workgroup = traits.spec, traits.mma, traits.target, traits.workgroup
    make_scheduler = GroupedScheduler if traits.is_grouped else TileScheduler
    with KernelBuilder(traits.kernel_name, threads=workgroup.threads, target=target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mnk"}
        a, b, c = (_tensor(builder, traits, x, sizes) for x in (traits.a, traits.b, traits.output))
        width, tma_store = traits.columns(sizes["n"]), traits.tma_store
        scheduler = make_scheduler(builder, traits, {"m": sizes["m"], "n": width})
        epilogue = Epilogue.declare(builder, traits, sizes) if spec.split_k == 1 else None
        splits = builder.parameter("splits", i32) if spec.split_k > 1 else 1
        depth = builder.parameter("split_depth", i64) if spec.split_k > 1 else None
        block_scales = declare_block_scales(builder, traits, sizes)
        memory = tma_store.allocate() if tma_store else None
        scheduler.zero_uncovered(builder, c)  # Here, it takes no registers from the main loop.

        def store(view: TensorView, rows: Value | None, tile: Tile, scratch: Slot) -> Slot:
            own = view if rows is None else view.limit(m=rows)
            if spec.epilogue == "cshuffle":
                return store_coalesced(own, tile, scratch)
            direct = functools.partial(store_tile, own, tile)
            if not (tma_store and memory is not None and view.mapped):
                direct()
            elif rows is None:
                tma_store.store(memory, view.mapped, tile)
            else:  # TMA stops only at the edge of C.
                whole = functools.partial(tma_store.store, memory, view.mapped, tile)
                branch(rows >= spec.tile_m, whole, direct)
            return scratch

        def work_tile(index: Value) -> Job[MainloopState]:
            plane, m, n, rows = scheduler.work_tile(index)
            batch, part = divmod_unsigned(plane, splits)
            operands = [a.select(plane=batch).at(m=m)]
            operands += (x.at(n=n) for x in _halves(traits, b.select(plane=batch), width))
            first: Value | int = 0
            if depth is not None:
                first = part.to(i64) * depth
                operands = [x.at(k=first).limit(k=depth) for x in operands]
            streams = [mma.stream(x) for x in operands]
            scales = {axis: view.select(plane=batch) for axis, view in block_scales.items()}
            mainloop = Mainloop(
                traits, streams, scales, (m, n, n + traits.scaled_columns(width)), first
            )
            state = mainloop.begin()
            written = [c.select(plane=plane)]
            written = written if epilogue else _halves(traits, written[0], width)
            destinations = [view.at(m=m, n=n) for view in written]

            def finish(last: MainloopState, scratch: Slot) -> Slot:
                accs = list(last.accs)
                for half, each in enumerate(accs if spec.warp_k > 1 else ()):
                    accs[half], scratch = reduce_across_waves(each, operator.add, scratch, over="k")
                tiles = [epilogue.at(batch, m, n, rows)(accs)] if epilogue else accs
                with afresh():  # Or each mask of a matrix's loads is kept for the store beside it.
                    for destination, tile in zip(destinations, tiles, strict=True):
                        scratch = store(destination, rows, tile, scratch)
                return scratch

            return Job(streams=streams, over="k", state=state, consume=mainloop, finish=finish)

        stride = target.compute_units if spec.persistent else None
        run_jobs(work_tile, workgroup, count=scheduler.count, stride=stride)
        if tma_store:
            tma_store.close()
    return builder.kernel


def build_reduction(traits: Traits, tile: Mapping[str, int], threads: int) -> KernelDef:
    """The kernel that adds a split K's partial sums, in a fixed order, and applies the epilogue."""
    name = f"{traits.kernel_name}_sum"
    with KernelBuilder(name, threads=threads, target=traits.target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mn"}
        partial, c = (_tensor(builder, traits, x, sizes) for x in (traits.output, traits.c))
        epilogue, width = Epilogue.declare(builder, traits, sizes), traits.columns(sizes["n"])
        splits = builder.parameter("splits", i32)
        batch, m, n, _ = rasterise(block_id(), {**sizes, "n": width}, tile, band=1)

        halves = [half.at(m=m, n=n) for half in _halves(traits, partial, width)]
        layout = coalesced(tile, halves[0].select(plane=0))
        at_once = min(_MOST_AT_ONCE, _MOST_REGISTERS // (len(halves) * len(layout.elements)))

        def add(first: Value, accs: list[Tile]) -> list[Tile]:
            def parts(half: TensorView) -> list[Tile]:
                rest = half.at(plane=batch * splits + first)
                planes = (rest.select(plane=n).when(splits - first > n) for n in range(at_once))
                return [load_tile(plane, layout) for plane in planes]

            loaded = list(map(parts, halves))
            schedule_fence()
            return list(map(sum, loaded, accs))

        accs = loop(splits, add, [Tile.full(layout, 0, partial.dtype)] * len(halves), step=at_once)
        store_tile(c.select(plane=batch).at(m=m, n=n), epilogue.at(batch, m, n)(accs))
    return builder.kernel


def _halves(traits: Traits, view: TensorView, width: Value) -> list[TensorView]:
    """Views of the gate's columns and of the up's; or with no gate, one view of them all.

    TMA reads on from the gate into the up, but those accumulators lie past the edge of C.
    """
    return [view] if traits.halves == 1 else [view.limit(n=width), view.at(n=width)]


def _tensor(
    builder: KernelBuilder, traits: Traits, operand: Operand, sizes: Mapping[str, Value]
) -> TensorView:
    """Declares one stack of matrices, with only the strides that the spec leaves open."""
    name, outer, inner = operand.name, operand.outer, operand.inner
    base, strides = declare_batch(builder, name, traits.spec.batched or name == "partial")
    if name == "partial":  # The partial sums of a gate's two halves lie side by side.
        base = race_free(base)
    strides[outer] = builder.parameter(f"ld{name}", i64)
    strides[inner] = builder.parameter(f"inc{name}", i64) if operand.vector == 1 else 1
    sizes = {**sizes, "n": traits.columns(sizes["n"])} if operand is traits.c else sizes
    extents = {"plane": None, outer: sizes[outer], inner: sizes[inner]}
    mapped = None
    if operand in traits.tma_operands:
        origin = dict.fromkeys((inner, outer, "plane"), 0)
        mapped = Mapped(builder.parameter(f"map_{name}", tensor_map_ptr), origin)
    near = not traits.spec.wide
    return TensorView(base, operand.dtype, extents, strides, inner, operand.vector, near, mapped)
