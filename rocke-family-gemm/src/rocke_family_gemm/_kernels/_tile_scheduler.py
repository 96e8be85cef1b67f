"""The tile scheduler: which tile of C each work tile's index stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rocke.ir import i32, i64
from rocke.lang import KernelBuilder, Value, ceil_div, divmod_unsigned, minimum, uniform
from rocke.tile import TensorView
from rocke_family_gemm._spec._traits import Traits


class WorkTile(NamedTuple):
    """A work tile's plane (its batch and part of K), and its origin in C.

    Attributes:
        rows: How many rows from there on it may write, if that is not all to the edge of C.
    """

    plane: Value
    m: Value
    n: Value
    rows: Value | None = None


class TileScheduler(NamedTuple):
    """Maps an index to its work tile.

    Attributes:
        total: How many work tiles there are, or None if the grid has just one workgroup for each.
        zero_ungrouped: Given C, it writes zeros to what no work tile covers. Every thread calls it.
    """

    total: Value | None
    work_tile: Callable[[Value], WorkTile]
    zero_ungrouped: Callable[[TensorView], None] | None = None


SchedulerFactory = Callable[[KernelBuilder, Traits, Mapping[str, Value]], TileScheduler]
"""Makes a scheduler from the sizes of C, and declares the kernel parameters that it needs."""


def dense_scheduler(
    builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]
) -> TileScheduler:
    count = builder.parameter("jobs", i32)

    def work_tile(index: Value) -> WorkTile:
        return rasterise(
            chiplet_swizzled(traits, index, count), sizes, traits.mma.shape, band(traits)
        )

    return TileScheduler(count if traits.spec.persistent else None, work_tile)


def band(traits: Traits) -> int:
    """The rows of tiles in a band of the raster order, which is 1 without `chiplet_swizzle`.

    The workgroups that share a cache at one time then cover about a square of C.
    """
    spec, target = traits.spec, traits.target
    rows = math.isqrt(target.compute_units // target.dies * spec.tile_n // spec.tile_m)
    return 1 << max(rows.bit_length() - 1, 0) if spec.chiplet_swizzle else 1


def chiplet_swizzled(traits: Traits, index: Value, count: Value) -> Value:
    """Remaps an index so that each die gets a run of work tiles. Workgroups go to dies in turn."""
    if not traits.spec.chiplet_swizzle:
        return index
    turn, die = divmod_unsigned(index, traits.target.dies)
    each, spare = divmod_unsigned(count, traits.target.dies)
    return die * each + minimum(die, spare) + turn


def rasterise(
    index: Value, sizes: Mapping[str, Value], tile: Mapping[str, int], band: int
) -> WorkTile:
    """The work tile at an index, going down each column of a band of rows, band after band."""
    rows, columns = (ceil_div(sizes[axis], tile[axis]).to(i32) for axis in "mn")
    plane, index = divmod_unsigned(index, rows * columns)
    if band > 1:
        bands, index = divmod_unsigned(index, columns * band)
        column, row = divmod_unsigned(index, minimum(rows - bands * band, band))
        row += bands * band
    else:
        row, column = divmod_unsigned(index, columns)
    return WorkTile(
        uniform(plane), uniform(row).to(i64) * tile["m"], uniform(column).to(i64) * tile["n"]
    )
