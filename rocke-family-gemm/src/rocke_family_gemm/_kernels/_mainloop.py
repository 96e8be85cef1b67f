"""One step along K: the product of its tiles, with the scales of its blocks, added to the sums."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import f32, global_ptr, i8, i32, i64
from rocke.lang import KernelBuilder, Value, ceil_div, decode, fma, minimum, schedule_fence
from rocke.layout import Layout, Point, span
from rocke.tile import SharedTile, Stream, TensorView, Tile, Walk, load_tile
from rocke_family_gemm._inputs import SCALES
from rocke_family_gemm._spec._traits import Design

_UNIT = 127
"""The e8m0 that stands for 1."""

_Reader = Callable[[Value], Tile]
"""From where a step starts along K, one operand's scales."""


@frozen(eq=False)
class Sums:
    """A job's sums for each half of B, and the scales of its next step by their stream's number."""

    tiles: list[Tile]
    scales: dict[int, Tile]


def declare_blocks(
    builder: KernelBuilder, design: Design, sizes: Mapping[str, Value]
) -> dict[str, TensorView]:
    """The scales that vary along K, by their other axis. Their extents count blocks."""
    views = {}
    for name, kind in design.blocks.items():
        axis, base = SCALES[name], builder.parameter(name, global_ptr)
        strides = {
            "plane": builder.parameter(f"batch_stride_{name}", i64) if design.spec.batched else 0,
            axis: builder.parameter(f"ld_{name}", i64),
            "k": builder.parameter(f"inc_{name}", i64),
        }
        counts = {x: ceil_div(sizes[x], size) for x, size in design.block_of(name).items()}
        if kind.by_halves:
            counts[axis] = kind.blocks_along(sizes[axis])
        dtype = f32 if kind.dtype == "fp32" else i8
        extents = {"plane": None, **counts}
        views[axis] = TensorView(base, dtype, extents, strides, near=not design.spec.wide)
    return views


class Steps:
    """Of one job, whose streams are A and each half of B.

    Args:
        blocks: Those of its plane.
        origins: Where each stream begins along its other axis than K, as its scales count.
        first: Where the streams begin along K.
    """

    def __init__(
        self,
        design: Design,
        streams: Sequence[Stream],
        blocks: Mapping[str, TensorView],
        origins: Sequence[Value],
        first: Value | int,
    ) -> None:
        self._design, self._mma, self._first = design, design.mma, first
        self._axes = "m" + "n" * design.halves
        self._places = {
            number: (blocks[axis], origins[number])
            for number, axis in enumerate(self._axes)
            if axis in blocks
        }
        self._blocks = {SCALES[name]: design.block_of(name) for name in design.blocks}
        self._walk = Walk(streams, "k", design.schedule)

    def begin(self) -> Sums:
        zeros = self._mma.zeros().to(self._design.sum_dtype)
        return Sums([zeros] * self._design.halves, self._load(self._walk.first))

    def __call__(self, sums: Sums, tiles: Sequence[Tile | SharedTile], start: Value) -> Sums:
        following = self._walk.after(start)
        if self._design.schedule.producer or not sums.scales:
            coming = self._load(following)
            return Sums(self._multiply(sums, tiles), coming)
        # Loaded any earlier they would need other registers, and moving them would wait for every
        # copy in flight.
        totals = self._multiply(sums, tiles)
        schedule_fence()
        return Sums(totals, self._load(following))

    def _multiply(self, sums: Sums, tiles: Sequence[Tile | SharedTile]) -> list[Tile]:
        design, mma = self._design, self._mma
        a, *halves = map(self._widened, tiles, self._axes) if design.is_widened else tiles
        pairs = list(enumerate(zip(halves, sums.tiles, strict=True), 1))
        if design.folds:
            return [
                mma.fold(self._adder(number), total, a, b, *self._factors(sums.scales, number))
                for number, (b, total) in pairs
            ]
        products = [
            mma.start(a, b, total, scales=self._powers(sums.scales, number))
            for number, (b, total) in pairs
        ]
        return [product.result() for product in products]

    def _widened(self, tile: Tile | SharedTile, axis: str) -> Tile:
        spec, held = self._design.spec, tile.read(self._mma.operand(axis))
        stored, wide = spec.dtype_a if axis == "m" else spec.dtype_b, self._mma.atom.dtype
        held = held.in_chunks(min(4, 1 << len(held.layout.register)))
        return held.map(lambda chunk: decode(chunk, stored, wide))

    def _load(self, start: Value) -> dict[int, Tile]:
        """They are loaded a step ahead, so that no product waits for them."""
        scales = {}
        for number, (view, origin) in self._places.items():
            axis = self._axes[number]
            block = self._blocks[axis]
            depth = (start + self._first) // block["k"]
            if self._design.is_microscaled:
                corner = view.at(**{axis: origin, "k": depth})
                scales[number] = load_tile(corner, self._mma.scales(axis))
            else:
                column = view.when(depth < _extent(view, "k")).select(k=depth)
                scales[number] = _gather(column, origin, block[axis], *self._groups(number))
        return scales

    def _groups(self, number: int) -> tuple[int, Layout]:
        """How many neighbouring rows always share a scale, and who holds each such group."""
        axis, sums = self._axes[number], self._mma.sums
        # The second half of B can begin anywhere in a block, unless it has blocks of its own.
        is_aligned = number < 2 or self._design.blocks["scale_b"].by_halves
        size = math.gcd(span(sums.shape[axis]), self._blocks[axis][axis]) if is_aligned else 1
        return size, _grouped(sums, axis, size)

    def _adder(self, half: int) -> Callable[..., Value]:
        """The scales' products save multiplications, but each takes a register."""
        held = [len(self._groups(x)[1].elements) if x in self._places else 1 for x in (0, half)]
        are_many = min(held) > 1 and 4 * math.prod(held) > len(self._mma.sums.elements)
        return _add_scaled_twice if are_many else _add_scaled

    def _factors(self, scales: Mapping[int, Tile], half: int) -> list[Tile]:
        """Each with a value for every row, or every column, of the sums."""
        factors = []
        for number in filter(scales.__contains__, (0, half)):
            axis, (size, groups) = self._axes[number], self._groups(number)
            rows = _grouped(self._mma.sums, axis, 1)
            places = (
                groups.elements.index(Point(**{axis: x[axis] // size})) for x in rows.elements
            )
            factors.append(Tile(rows, tuple(scales[number].chunks[place] for place in places)))
        return factors

    def _powers(self, scales: Mapping[int, Tile], half: int) -> list[Tile]:
        """What a scaled atom takes."""
        return [
            scales[number] if number in scales else Tile.full(self._mma.scales(axis), _UNIT, i8)
            for number, axis in ((0, "m"), (half, "n"))
            if self._design.is_microscaled
        ]


def _extent(view: TensorView, axis: str) -> Value:
    extent = view.extents[axis]
    assert isinstance(extent, Value)
    return extent


def _add_scaled(total: Value, part: Value, *factors: Value) -> Value:
    part = part.to(f32)
    return fma(part, functools.reduce(operator.mul, factors), total) if factors else total + part


def _add_scaled_twice(total: Value, part: Value, first: Value, second: Value) -> Value:
    return fma(part.to(f32) * first, second, total)


def _grouped(layout: Layout, axis: str, size: int) -> Layout:
    """Along that axis alone, with each `size` neighbours taken as one."""
    register, lane, wave = (
        [Point(**{axis: basis[axis] // size}) for basis in bases]
        for bases in (layout.register, layout.lane, layout.wave)
    )
    return Layout({axis: layout.shape[axis] // size}, filter(None, register), lane, wave)


def _gather(column: TensorView, origin: Value, block: int, size: int, groups: Layout) -> Tile:
    """The scale of each group of `size` rows from `origin` on. Rows past the end take the last."""
    (axis,) = groups.shape
    column = column.at(**{axis: origin // block})
    last = minimum(_extent(column, axis) - 1, groups.shape[axis]).to(i32)
    one = Layout({axis: 1}, (), [Point()] * len(groups.lane), [Point()] * len(groups.wave))

    def scale(group: Value) -> Value:
        index = minimum(((origin % block).to(i32) + group * size) // block, last)
        view = evolve(
            column.unchecked(axis), skipped=index.to(i64) * column.strides[axis] * f32.bytes
        )
        return load_tile(view, one).chunks[0][0]

    return Tile.coordinates(groups, axis).each(scale)
