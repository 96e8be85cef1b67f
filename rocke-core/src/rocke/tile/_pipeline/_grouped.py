"""The tile scheduler of grouped problems, which finds each work tile's group on the device.

Work tiles go through the groups in order, and each group's rows begin a new tile. Every lane sums a
run of the groups once, and keeps where it begins. A work tile then searches the lanes, and one run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from attrs import frozen

from rocke.ir import i32, i64
from rocke.lang import (
    Value,
    ceil_div,
    const,
    current_target,
    divmod_unsigned,
    lane_id,
    load,
    loop,
    minimum,
    read_lane,
    uniform,
    where,
)
from rocke.lang._tracer import fail
from rocke.tile._pipeline._scheduler import TileScheduler, WorkTile, raster
from rocke.tile._view import Size, narrow, wide


@frozen(eq=False)
class GroupSizes:
    """An array, on the device, of how many rows each group has.

    Attributes:
        stride: In bytes.
        to_high_word: The bytes from a size to its upper half: 4 for int64, and 0 for int32.
    """

    base: Value
    count: Size
    stride: Size = 4
    to_high_word: Size = 0


@frozen(eq=False)
class _Start:
    """Where a group begins: its first row, and how many rows of tiles come before it."""

    group: Value
    row: Value
    tile: Value


class _Groups:
    """The groups. Whatever their sizes hold, none has a negative size or passes `total`.

    Attributes:
        rows, tiles: How many rows, and rows of tiles, all the groups have.
    """

    def __init__(self, sizes: GroupSizes, total: Value, tile_rows: int) -> None:
        self._base, self._stride, self._count = sizes.base, sizes.stride, narrow(sizes.count)
        self._to_high_word, self._total = narrow(sizes.to_high_word), total
        self._tile_rows, lanes = tile_rows, current_target().wave_size
        self._run, zero = ceil_div(self._count, lanes), const(0, i32)

        first = lane_id() * self._run
        rows = loop(self._run, lambda at, row: row + self._size(first + at, row), zero)
        row = _exclusive_scan(rows, lambda a, b: minimum(a + b, total))
        end = loop(self._run, lambda _, x: self._after(x)[0], _Start(first, row, zero))
        self._of_lane = _Start(first, row, _exclusive_scan(end.tile, operator.add))
        last = zero + lanes - 1
        self.tiles = uniform(read_lane(self._of_lane.tile + end.tile, last))
        self.rows = uniform(read_lane(end.row, last))

    def find(self, tile: Value) -> tuple[_Start, Value]:
        """The last group that begins by this row of tiles, which so is not empty; and its size."""
        own, lane = self._of_lane, const(0, i32)
        for bit in reversed(range(current_target().wave_size.bit_length() - 1)):
            further = lane + (1 << bit)
            lane = where(read_lane(own.tile, further) <= tile, further, lane)

        def step(_: Value, state: tuple[_Start, Value]) -> tuple[_Start, Value]:
            """Moves to the next group, unless this one holds the tile."""
            start, (after, size) = state[0], self._after(state[0])
            pairs = (after.group, start.group), (after.row, start.row), (after.tile, start.tile)
            return _Start(*(where(after.tile <= tile, *pair) for pair in pairs)), size

        first = _Start(lane * self._run, read_lane(own.row, lane), read_lane(own.tile, lane))
        start, size = loop(self._run, step, (first, const(0, i32)))
        return _Start(uniform(start.group), uniform(start.row), uniform(start.tile)), uniform(size)

    def _after(self, start: _Start) -> tuple[_Start, Value]:
        """The next group, and this one's size."""
        size = self._size(start.group, start.row)
        tile = start.tile + divmod_unsigned(size + (self._tile_rows - 1), self._tile_rows)[0]
        return _Start(start.group + 1, start.row + size, tile), size

    def _size(self, group: Value, row: Value) -> Value:
        """The size of a group that begins at `row`. An int32 is read as its own high word."""
        address = self._base + minimum(group, self._count - 1).to(i64) * self._stride
        low, high = load(address, i32), load(address + self._to_high_word, i32)
        room, is_vast = self._total - row, (low < 0) | ((high > 0) & (self._to_high_word > 0))
        size = where(is_vast, room, minimum(low, room))
        return where((high < 0) | (group >= self._count), 0, size)


def _exclusive_scan(value: Value, add: Callable[[Value, Value], Value]) -> Value:
    """The sum of `value` over the lower lanes."""
    lane, lanes = lane_id(), current_target().wave_size

    def from_below(value: Value, by: int) -> Value:
        return where(lane >= by, read_lane(value, (lane - by) & lanes - 1), 0)

    for bit in range(lanes.bit_length() - 1):
        value = add(value, from_below(value, 1 << bit))
    return from_below(value, 1)


class GroupedScheduler(TileScheduler):
    """A scheduler whose rows, along the first of two axes, come in groups.

    It counts the work tiles on the device, so launch a grid for the most that there can be. A work
    tile's `batch` is its group. Every thread must make it.

    Attributes:
        rows: How many rows the groups cover.
    """

    def __init__(
        self,
        groups: GroupSizes,
        sizes: Mapping[str, Size],
        tile: Mapping[str, int],
        *,
        workgroups: Size | None = None,
        swizzle: bool = False,
    ) -> None:
        if len(tile) != 2:
            fail(f"a grouped scheduler's tile has two axes, not {list(tile)}")
        self._down, self._across = down, across = tuple(tile)
        self._groups = _Groups(groups, narrow(sizes[down]), tile[down])
        self._columns = ceil_div(wide(sizes[across]), tile[across]).to(i32)
        self.rows, count = self._groups.rows, self._groups.tiles * self._columns
        super().__init__(sizes, tile, count=count, workgroups=workgroups, swizzle=swizzle)
        self._has_spare = True

    def work_tile(self, index: Value) -> WorkTile:
        index, down = self._swizzled(index), self._down
        start, size = self._groups.find(divmod_unsigned(index, self._columns)[0])
        own = {down: size.to(i64), self._across: self._sizes[self._across]}
        _, origin = raster(index - start.tile * self._columns, own, self._tile, self._band)
        owned = {down: size.to(i64) - origin[down]}
        origin[down] = start.row.to(i64) + origin[down]
        return WorkTile(start.group, start.group, const(0, i32), origin, owned=owned)
