"""The tile scheduler of grouped GEMM, which finds each work tile's group on the device.

Work tiles go through the groups in order, and each group's rows begin a new tile. Every lane sums a
run of the groups once, and keeps where it begins. A work tile then searches the lanes, and one run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from attrs import frozen

from rocke.ir import Vector, global_ptr, i8, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    ceil_div,
    const,
    current_target,
    divmod_unsigned,
    lane_id,
    load,
    loop,
    minimum,
    race_free,
    read_lane,
    store,
    uniform,
    wave_id,
    when,
    where,
)
from rocke.tile import TensorView
from rocke_family_gemm._kernels._tile_scheduler import TileScheduler, WorkTile, rasterise
from rocke_family_gemm._spec._traits import Traits


@frozen(eq=False)
class _Start:
    """Where a group begins: its first row, and how many rows of tiles come before it."""

    group: Value
    row: Value
    tile: Value


class _Groups:
    """The groups. Whatever `group_sizes` holds, none has a negative size or passes `total`.

    Attributes:
        rows, tiles: How many rows, and rows of tiles, all the groups have.
    """

    def __init__(self, builder: KernelBuilder, total: Value, tile_rows: int) -> None:
        self._base = builder.parameter("group_sizes", global_ptr)
        self._stride = builder.parameter("stride_group_sizes", i64)
        self._to_high_word = builder.parameter("to_high_word", i32)
        self._count, self._total = builder.parameter("groups", i32), total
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


class GroupedScheduler(TileScheduler):
    """Counts the work tiles on the device. The grid is for the most, so some of it may idle."""

    def __init__(self, builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]) -> None:
        self._traits, self._sizes, tile = traits, sizes, traits.mma.shape
        self._groups = _Groups(builder, sizes["m"].to(i32), tile["m"])
        self._columns = ceil_div(sizes["n"], tile["n"]).to(i32)
        self.count = self._total = self._groups.tiles * self._columns

    def work_tile(self, index: Value) -> WorkTile:
        index, tile = self._swizzled(index), self._traits.mma.shape
        start, size = self._groups.find(divmod_unsigned(index, self._columns)[0])
        own = {"m": size.to(i64), "n": self._sizes["n"]}
        _, m, n, _ = rasterise(index - start.tile * self._columns, own, tile, self._band)
        return WorkTile(start.group, start.row.to(i64) + m, n, own["m"] - m)

    def zero_uncovered(self, builder: KernelBuilder, c: TensorView) -> None:
        """Writes zeros to the rows that are in no group. Every thread must call it."""
        c, first = c.select(plane=0), self._groups.rows
        end, workgroups = builder.parameter("zero_until", i32), builder.parameter("workgroups", i32)
        waves = self._traits.workgroup.threads // self._traits.target.wave_size

        def zero_rows() -> None:
            wave = block_id().to(i64) * waves + wave_id().to(i64)
            _zero_rows(c, (first.to(i64), end.to(i64)), wave, workgroups.to(i64) * waves)

        when(first < end, zero_rows)
