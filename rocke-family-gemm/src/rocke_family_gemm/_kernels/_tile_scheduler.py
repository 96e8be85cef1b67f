"""The parameters of the tile schedulers, and the rows of a grouped C that no work tile covers."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.ir import Vector, global_ptr, i8, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    const,
    current_target,
    lane_id,
    loop,
    race_free,
    store,
    wave_id,
    when,
)
from rocke.tile import GroupedScheduler, GroupSizes, SplitK, TensorView, TileScheduler
from rocke_family_gemm._spec._traits import Traits


def declare_scheduler(
    builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]
) -> TileScheduler:
    """The spec's scheduler, over a C of these sizes."""
    spec, tile = traits.spec, {axis: traits.mma.shape[axis] for axis in "mn"}
    workgroups, swizzle = (
        traits.target.compute_units if spec.persistent else None,
        spec.chiplet_swizzle,
    )
    if traits.is_grouped:
        groups = GroupSizes(
            base=builder.parameter("group_sizes", global_ptr),
            stride=builder.parameter("stride_group_sizes", i64),
            to_high_word=builder.parameter("to_high_word", i32),
            count=builder.parameter("groups", i32),
        )
        return GroupedScheduler(groups, sizes, tile, workgroups=workgroups, swizzle=swizzle)
    count, split = builder.parameter("jobs", i32), None
    if spec.split_k > 1:
        split = SplitK("k", builder.parameter("splits", i32), builder.parameter("split_depth", i64))
    return TileScheduler(
        sizes, tile, count=count, workgroups=workgroups, swizzle=swizzle, split=split
    )


def zero_uncovered(builder: KernelBuilder, traits: Traits, c: TensorView, first: Value) -> None:
    """Writes zeros to the rows from `first` on, which are in no group. Every thread calls it."""
    c = c.select(plane=0)
    end, workgroups = builder.parameter("zero_until", i32), builder.parameter("workgroups", i32)
    waves = traits.pipeline.threads // traits.target.wave_size

    def zero_rows() -> None:
        wave = block_id().to(i64) * waves + wave_id().to(i64)
        _zero_rows(c, (first.to(i64), end.to(i64)), wave, workgroups.to(i64) * waves)

    when(first < end, zero_rows)


def _zero_rows(c: TensorView, rows: tuple[Value, Value], wave: Value, waves: Value) -> None:
    """Writes zeros to a range of rows. This wave takes one in every `waves`."""
    size, lanes, width = c.width * c.dtype.bytes, current_target().wave_size, c.extents["n"]
    zeros = const(0, Vector(i32, size // 4) if size > 4 else Vector(i8, size))
    assert width is not None

    def zero_row(m: Value, _: None) -> None:
        def zero_vectors(n: Value, _: None) -> None:
            address, is_inside = c.locate({"m": m, "n": n + (lane_id() * c.width).to(i64)})
            when(is_inside, lambda: store(race_free(address), zeros, align=size))

        loop(width, zero_vectors, None, step=lanes * c.width)

    loop(rows[1], zero_row, None, start=rows[0] + wave, step=waves)
