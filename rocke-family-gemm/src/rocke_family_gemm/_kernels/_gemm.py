"""The kernels: the tiled GEMM, and the reduction over the parts of a split K."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Mapping

from attrs import evolve

from rocke.ir import KernelDef, i32, i64, tensor_map_ptr
from rocke.lang import KernelBuilder, Value, afresh, block_id, loop, race_free, schedule_fence
from rocke.tile import (
    GroupedScheduler,
    MappedView,
    Pipe,
    Slot,
    TensorView,
    Tile,
    WorkTile,
    coalesced,
    load_tile,
    raster,
    reduce_across_waves,
    store_tile,
)
from rocke_family_gemm._kernels._epilogue import Epilogue
from rocke_family_gemm._kernels._mainloop import Mainloop, declare_block_scales
from rocke_family_gemm._kernels._tensors import declare_batch
from rocke_family_gemm._kernels._tile_scheduler import declare_scheduler, zero_uncovered
from rocke_family_gemm._spec._traits import Operand, Traits

_MOST_AT_ONCE, _MOST_REGISTERS = 16, 64
"""The parts of a split K that a thread loads before it waits for any, and what they may fill."""


def build_gemm(traits: Traits) -> KernelDef:
    """The GEMM kernel. A work tile is one tile of C, over all of K or over one part of it."""
    spec, threads = traits.spec, traits.pipeline.threads
    with KernelBuilder(traits.kernel_name, threads=threads, target=traits.target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mnk"}
        a, b, c = (_tensor(builder, traits, x, sizes) for x in (traits.a, traits.b, traits.output))
        width = traits.columns(sizes["n"])
        scheduler = declare_scheduler(builder, traits, {"m": sizes["m"], "n": width})
        epilogue = Epilogue.declare(builder, traits, sizes) if spec.split_k == 1 else None
        mainloop = Mainloop(traits, declare_block_scales(builder, traits, sizes), width)
        if isinstance(scheduler, GroupedScheduler):  # Here, it takes no registers from the loop.
            zero_uncovered(builder, traits, c, scheduler.rows)

        def multiply(pipe: Pipe, work: WorkTile) -> None:
            left, right = (x.select(plane=work.batch) for x in (a, b))
            operands = [left, *_halves(traits, right, width)]
            written = [c.select(plane=work.plane)]
            written = written if epilogue else _halves(traits, written[0], width)
            destinations = list(map(work.part, written))
            accs = mainloop(pipe, work, list(map(work.part, operands)))
            with contextlib.nullcontext() if traits.schedule.producer else afresh():
                if spec.warp_k > 1:
                    accs = [pipe.with_scratch(functools.partial(_add_parts, acc)) for acc in accs]
                if epilogue:
                    m, n = (work.origin[axis] for axis in "mn")
                    accs = [epilogue.at(work.batch, m, n, work.owned.get("m"))(accs)]
                with afresh():  # Or each mask of a matrix's loads is kept for the store beside it.
                    for destination, tile in zip(destinations, accs, strict=True):
                        pipe.store(destination, tile, "c", within=work.owned)

        pipeline = evolve(traits.pipeline, loads={**traits.pipeline.loads, **mainloop.scale_loads})
        pipeline.run(lambda pipe: scheduler.each(functools.partial(multiply, pipe)))
    return builder.kernel


def _add_parts(acc: Tile, scratch: Slot) -> tuple[Tile, Slot]:
    """The sum of the parts of K that the waves hold."""
    return reduce_across_waves(acc, operator.add, scratch, over="k")


def build_reduction(traits: Traits, tile: Mapping[str, int], threads: int) -> KernelDef:
    """The kernel that adds a split K's partial sums, in a fixed order, and applies the epilogue."""
    name = f"{traits.kernel_name}_sum"
    with KernelBuilder(name, threads=threads, target=traits.target) as builder:
        sizes = {axis: builder.parameter(axis.upper(), i64) for axis in "mn"}
        partial, c = (_tensor(builder, traits, x, sizes) for x in (traits.output, traits.c))
        epilogue, width = Epilogue.declare(builder, traits, sizes), traits.columns(sizes["n"])
        splits = builder.parameter("splits", i32)
        batch, origin = raster(block_id(), {**sizes, "n": width}, {x: tile[x] for x in "mn"})
        m, n = origin.values()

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
        mapped = MappedView(builder.parameter(f"map_{name}", tensor_map_ptr), origin)
    near = not traits.spec.wide
    return TensorView(base, operand.dtype, extents, strides, inner, operand.vector, near, mapped)
