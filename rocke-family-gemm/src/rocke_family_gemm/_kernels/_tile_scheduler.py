"""The tile scheduler: which tile of C each work tile's index stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping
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


class TileScheduler:
    """Maps an index to its work tile. It declares the kernel parameters that it needs.

    Args:
        sizes: The rows and the columns of C.

    Attributes:
        count: How many work tiles there are, or None if the grid has just one workgroup for each.
    """

    def __init__(self, builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]) -> None:
        self._traits, self._sizes, self._total = traits, sizes, builder.parameter("jobs", i32)
        self.count = self._total if traits.spec.persistent else None

    def work_tile(self, index: Value) -> WorkTile:
        return rasterise(self._swizzled(index), self._sizes, self._traits.mma.shape, self._band)

    def zero_uncovered(self, builder: KernelBuilder, c: TensorView) -> None:
        """Writes zeros to the rows that no work tile covers, of which a dense C has none."""

    @property
    def _band(self) -> int:
        """The rows of tiles in a band of the raster order, which is 1 without `chiplet_swizzle`.

        The workgroups that share a cache at one time then cover about a square of C.
        """
        spec, target = self._traits.spec, self._traits.target
        rows = math.isqrt(target.compute_units // target.dies * spec.tile_n // spec.tile_m)
        return 1 << max(rows.bit_length() - 1, 0) if spec.chiplet_swizzle else 1

    def _swizzled(self, index: Value) -> Value:
        """Remaps an index so that each die gets a run of tiles. Workgroups go to dies in turn."""
        if not self._traits.spec.chiplet_swizzle:
            return index
        turn, die = divmod_unsigned(index, self._traits.target.dies)
        each, spare = divmod_unsigned(self._total, self._traits.target.dies)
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
