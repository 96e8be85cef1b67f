"""Which tile of C each job is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rocke.ir import i32, i64
from rocke.lang import KernelBuilder, Value, ceil_div, divmod_unsigned, minimum, uniform
from rocke.tile import TensorView
from rocke_family_gemm._spec._traits import Design


class Place(NamedTuple):
    """A job's plane (its batch and part of K), and the origin of its tile.

    Attributes:
        rows: How many from there on are the job's to write, if that is not all to the edge of C.
    """

    plane: Value
    m: Value
    n: Value
    rows: Value | None = None


class Walk(NamedTuple):
    """It has no count of `jobs` if the grid has a workgroup for each, and no more.

    Attributes:
        zero_rest: Given C, it writes zeros to what no job covers. Every thread calls it.
    """

    jobs: Value | None
    place: Callable[[Value], Place]
    zero_rest: Callable[[TensorView], None] | None = None


Walker = Callable[[KernelBuilder, Design, Mapping[str, Value]], Walk]
"""It declares the parameters that it needs, and is given the sizes of C."""


def every_tile(builder: KernelBuilder, design: Design, sizes: Mapping[str, Value]) -> Walk:
    jobs = builder.parameter("jobs", i32)

    def place(job: Value) -> Place:
        return place_in_bands(by_die(design, job, jobs), sizes, design.mma.shape, band(design))

    return Walk(jobs if design.spec.persistent else None, place)


def band(design: Design) -> int:
    """With `chiplet_swizzle`, consecutive workgroups walk C in bands of this many rows of tiles.

    Those that share a cache at one time then cover about a square.
    """
    spec, target = design.spec, design.target
    rows = math.isqrt(target.compute_units // target.dies * spec.tile_n // spec.tile_m)
    return 1 << max(rows.bit_length() - 1, 0) if spec.chiplet_swizzle else 1


def by_die(design: Design, job: Value, jobs: Value) -> Value:
    """Workgroups go to the dies in turn. `chiplet_swizzle` gives each die's a run of jobs."""
    if not design.spec.chiplet_swizzle:
        return job
    turn, die = divmod_unsigned(job, design.target.dies)
    each, spare = divmod_unsigned(jobs, design.target.dies)
    return die * each + minimum(die, spare) + turn


def place_in_bands(
    job: Value, sizes: Mapping[str, Value], tile: Mapping[str, int], band: int
) -> Place:
    rows, columns = (ceil_div(sizes[axis], tile[axis]).to(i32) for axis in "mn")
    plane, index = divmod_unsigned(job, rows * columns)
    if band > 1:
        bands, index = divmod_unsigned(index, columns * band)
        column, row = divmod_unsigned(index, minimum(rows - bands * band, band))
        row += bands * band
    else:
        row, column = divmod_unsigned(index, columns)
    return Place(
        uniform(plane), uniform(row).to(i64) * tile["m"], uniform(column).to(i64) * tile["n"]
    )
