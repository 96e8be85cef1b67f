"""Tile schedulers: which work tiles a workgroup takes, and where each of them lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from attrs import Factory, frozen

from rocke.ir import i32, i64
from rocke.lang import (
    Value,
    block_id,
    ceil_div,
    current_target,
    divmod_unsigned,
    loop,
    maximum,
    minimum,
    uniform,
    when,
    where,
)
from rocke.lang._footprint import INDEPENDENT
from rocke.lang._tracer import fail, tracer
from rocke.tile._view import Size, TensorView, constant, narrow, wide


@frozen(eq=False)
class WorkTile:
    """One tile of a result, over all of the summed axis or over a range of it.

    Attributes:
        plane: `batch * splits + split`, which numbers the planes of partial results.
        origin: Its first element, as i64s. With a range, the summed axis is there too.
        lengths: The length of that range, by its axis.
        owned: How far from the origin it may write, if that is not to the result's edge.
    """

    plane: Value
    batch: Value
    split: Value
    origin: Mapping[str, Value]
    lengths: Mapping[str, Value] = Factory(dict)
    owned: Mapping[str, Value] = Factory(dict)

    def part(self, view: TensorView) -> TensorView:
        """Its part of a view, along those of its axes that the view has."""
        origin, lengths = (
            {axis: value for axis, value in values.items() if axis in view.extents}
            for values in (self.origin, self.lengths)
        )
        return view.at(**origin).limit(**lengths)


@frozen(eq=False)
class SplitK:
    """`count` work tiles share each tile of the result, and each sums `length` of `axis`.

    The length is a whole number of steps.
    """

    axis: str
    count: Size
    length: Size


class TileScheduler:
    """Cuts a batch of results into work tiles, and deals those to the workgroups.

    Another order is a subclass with its own `work_tile` or `each`.

    Args:
        sizes, tile: The extents of one result and of a work tile, the slowest axis first.
        count: How many work tiles there are, in all the batch. By default, those of one result.
        workgroups: The size of a persistent grid. With None, the grid has `count` workgroups.
        swizzle: Gives each die a compact block of the result, for the sake of its cache.
        cluster: The axis along which the workgroups of a cluster take neighbouring tiles, in the
            order of their ranks. Its tiles, and `count` with them, are rounded up to whole
            clusters, so some may lie past its end. `workgroups` must be whole clusters too.
    """

    def __init__(
        self,
        sizes: Mapping[str, Size],
        tile: Mapping[str, int],
        *,
        count: Size | None = None,
        workgroups: Size | None = None,
        swizzle: bool = False,
        split: SplitK | None = None,
        cluster: str | None = None,
    ) -> None:
        if missing := tile.keys() - sizes.keys():
            fail(f"the sizes lack the tile's axis {min(missing)!r}")
        if cluster is not None and cluster not in tile:
            fail(f"a cluster lies along one of the tile's axes, {list(tile)}; not {cluster!r}")
        self._cluster, self._ranks = cluster, tracer().cluster if cluster else 1
        if (known := constant(workgroups)) and known % self._ranks:
            fail(f"{known} workgroups are not whole clusters of {self._ranks}")
        tile = {
            axis: size * self._ranks if axis == cluster else size for axis, size in tile.items()
        }
        self._sizes, self._tile, self._split = sizes, tile, split
        self._workgroups, self._swizzle, self._has_spare = workgroups, swizzle, False
        if count is None:
            count = math.prod(_counts(sizes, tile), start=narrow(split.count if split else 1))
            count = count * self._ranks if self._ranks > 1 else count
        self.count = narrow(count)

    def each(self, body: Callable[[WorkTile], object]) -> None:
        """Runs `body` on this workgroup's work tiles. None may read what another writes."""
        is_exact = self._workgroups is None and not self._has_spare
        count = None if is_exact else self.count
        each_index(lambda index: body(self.work_tile(index)), count, workgroups=self._workgroups)

    def work_tile(self, index: Value) -> WorkTile:
        """The work tile with that number."""
        index, rank = divmod_unsigned(index, self._ranks) if self._ranks > 1 else (index, None)
        plane, origin = raster(self._swizzled(index), self._sizes, self._tile, self._band)
        if self._cluster and rank is not None:
            origin[self._cluster] += rank.to(i64) * (self._tile[self._cluster] // self._ranks)
        batch, part = divmod_unsigned(plane, self._split.count if self._split else 1)
        if not (split := self._split):
            return WorkTile(plane, batch, part, origin)
        origin[split.axis] = part.to(i64) * split.length
        return WorkTile(plane, batch, part, origin, {split.axis: wide(split.length)})

    @property
    def _band(self) -> int:
        """The rows of tiles in a band. Workgroups that share a cache then cover about a square."""
        if not self._swizzle or len(self._tile) < 2:
            return 1
        target, (*_, height, width) = current_target(), self._tile.values()
        rows = math.isqrt(target.compute_units // target.dies // self._ranks * width // height)
        return 1 << max(rows.bit_length() - 1, 0)

    def _swizzled(self, index: Value) -> Value:
        """Remaps an index so that each die gets a run of tiles. Workgroups go to dies in turn."""
        if not self._swizzle:
            return index
        turn, die = divmod_unsigned(index, current_target().dies)
        count = self.count // self._ranks if self._ranks > 1 else self.count
        each, spare = divmod_unsigned(count, current_target().dies)
        return die * each + minimum(die, spare) + turn


def _counts(sizes: Mapping[str, Size], tile: Mapping[str, int]) -> list[Value]:
    return [ceil_div(wide(sizes[axis]), size).to(i32) for axis, size in tile.items()]


def raster(
    index: Value, sizes: Mapping[str, Size], tile: Mapping[str, int], band: int = 1
) -> tuple[Value, dict[str, Value]]:
    """The plane and the i64 origin of the tile with that number. The last axis counts fastest.

    Along the last two axes, the order goes down each column of a `band` of rows, band after band.
    """
    counts, places = _counts(sizes, tile), list[Value]()
    if len(counts) > 1:
        *counts, rows, columns = counts
        index, within = divmod_unsigned(index, rows * columns)
        if band > 1:
            bands, within = divmod_unsigned(within, columns * band)
            column, row = divmod_unsigned(within, minimum(rows - bands * band, band))
            places = [row + bands * band, column]
        else:
            places = list(divmod_unsigned(within, columns))
    for count in reversed(counts):
        index, place = divmod_unsigned(index, count)
        places.insert(0, place)
    plane, pairs = uniform(index), zip(tile.items(), places, strict=True)
    return plane, {axis: uniform(place).to(i64) * size for (axis, size), place in pairs}


def each_index(
    body: Callable[[Value], object],
    count: Value | None = None,
    *,
    workgroups: Size | None = None,
    in_pairs: bool = False,
) -> None:
    """Runs `body` on the numbers of this workgroup's work tiles. None may read what another writes.

    Args:
        count: How many there are. With None, the grid has a workgroup for each, and no more.
        workgroups: So many persistent workgroups take the numbers in turn. With None, each takes
            only its own.
        in_pairs: They take two neighbours at a time, which evens out a long tile and a short one.
            Workgroups beyond the persistent ones then take none.
    """

    def below_count(index: Value) -> None:
        when(count is None or index < count, lambda: body(index))

    def run(index: Value, _: None) -> None:
        tracer().note(INDEPENDENT)
        body(index)

    def run_of_pair(turn: Value, _: None) -> None:
        tracer().note(INDEPENDENT)
        below_count((turn & -2) * stride + 2 * block_id() + (turn & 1))

    if count is None:
        if workgroups is not None:
            fail("persistent workgroups need the count of work tiles")
        body(block_id())
    elif workgroups is None:  # From a loop, a compiler would hoist the epilogue's values.
        below_count(block_id())
    elif not in_pairs:
        loop(count, run, None, start=block_id(), step=workgroups)
    else:
        stride = narrow(workgroups)
        pairs = ceil_div(count - 2 * block_id(), 2 * maximum(stride, 1))
        loop(where(block_id() < stride, 2 * pairs, 0), run_of_pair, None)
