"""The main loop: multiplies each K step's tiles, with their block scales, and accumulates."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve

from rocke.ir import f32, i8, i32, i64
from rocke.lang import KernelBuilder, Value, ceil_div, decode, fma, minimum
from rocke.layout import Layout, Point, span
from rocke.tile import Load, Pipe, SharedTile, TensorView, Tile, WorkTile, load_tile
from rocke_family_gemm._inputs import SCALES
from rocke_family_gemm._kernels._tensors import declare_batch, projected
from rocke_family_gemm._spec._traits import Traits

_UNIT = 127
"""The e8m0 that stands for 1."""


def declare_block_scales(
    builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]
) -> dict[str, TensorView]:
    """Views of the scales that vary along K, by their other axis. Their extents count blocks."""
    views = {}
    for name, kind in traits.block_scales.items():
        axis = SCALES[name]
        base, strides = declare_batch(builder, name, traits.spec.batched)
        strides[axis] = builder.parameter(f"ld_{name}", i64)
        strides["k"] = builder.parameter(f"inc_{name}", i64)
        counts = {x: ceil_div(sizes[x], size) for x, size in traits.block_of(name).items()}
        if kind.by_halves:
            counts[axis] = kind.blocks_along(sizes[axis])
        dtype = f32 if kind.dtype == "fp32" else i8
        extents = {"plane": None, **counts}
        views[axis] = TensorView(base, dtype, extents, strides, near=not traits.spec.wide)
    return views


class Mainloop:
    """The steps along K. Its operands go by number: A, and then each half of B.

    Args:
        blocks: The block scales, by their other axis than K.
        width: The columns of C.

    Attributes:
        scale_loads: The loads of the scales. They come a step ahead, so that no product waits.
    """

    def __init__(self, traits: Traits, blocks: Mapping[str, TensorView], width: Value) -> None:
        self._traits, self._mma, self._width = traits, traits.mma, width
        self._axes = "m" + "n" * traits.halves
        self._scales = {n: blocks[axis] for n, axis in enumerate(self._axes) if axis in blocks}
        self._blocks = {SCALES[name]: traits.block_of(name) for name in traits.block_scales}
        self.scale_loads = {f"scale {n}": self._scale_load(n) for n in self._scales}

    def __call__(self, pipe: Pipe, work: WorkTile, operands: Sequence[TensorView]) -> list[Tile]:
        """A work tile's accumulators, one for each half of B."""
        traits, names = self._traits, self._traits.pipeline.loads

        def step(_: Value, tiles: Mapping[str, Tile | SharedTile], accs: list[Tile]) -> list[Tile]:
            held = {n: tiles[f"scale {n}"] for n in self._scales}
            scales = {n: tile for n, tile in held.items() if isinstance(tile, Tile)}
            with pipe.matrix_work():
                return self._multiply([tiles[name] for name in names], scales, accs)

        views = dict(zip(names, operands, strict=True))
        scales = {f"scale {n}": functools.partial(self._load_scales, n, work) for n in self._scales}
        with pipe.open({**views, **scales}, over="k", last_first=True) as k_loop:
            return k_loop.each(step, [self._mma.zeros().to(traits.acc_dtype)] * traits.halves)

    def _multiply(
        self, tiles: Sequence[Tile | SharedTile], scales: Mapping[int, Tile], accs: list[Tile]
    ) -> list[Tile]:
        traits, mma = self._traits, self._mma
        a, *halves = map(self._widened, tiles, self._axes) if traits.is_widened else tiles
        pairs = list(enumerate(zip(halves, accs, strict=True), 1))
        if traits.promotes:
            return [
                mma.fold(self._adder(number), acc, a, b, *self._factors(scales, number))
                for number, (b, acc) in pairs
            ]
        products = [
            mma.start(a, b, acc, scales=self._e8m0_scales(scales, number))
            for number, (b, acc) in pairs
        ]
        return [product.result() for product in products]

    def _widened(self, tile: Tile | SharedTile, axis: str) -> Tile:
        spec, held = self._traits.spec, tile.read(self._mma.operand(axis))
        stored, wide = spec.dtype_a if axis == "m" else spec.dtype_b, self._mma.atom.dtype
        held = held.in_chunks(min(4, 1 << len(held.layout.register)))
        return held.map(lambda chunk: decode(chunk, stored, wide))

    def _scale_load(self, number: int) -> Load:
        """Beside the waves' own loads, a second stage would make each step wait for all of them."""
        traits, dtype = self._traits, self._scales[number].dtype
        held = (
            self._mma.scales(self._axes[number])
            if traits.is_microscaled
            else self._groups(number)[1]
        )
        stages = 2 if traits.schedule.producer else 1
        return Load(traits.target, held.shape, dtype, held, route="registers", stages=stages)

    def _load_scales(self, number: int, work: WorkTile, step: Value) -> Tile:
        traits, axis = self._traits, self._axes[number]
        view, block = self._scales[number].select(plane=work.batch), self._blocks[axis]
        origin = work.origin[axis] + (traits.scaled_columns(self._width) if number == 2 else 0)
        depth = (step.to(i64) * traits.spec.tile_k + work.origin.get("k", 0)) // block["k"]
        if traits.is_microscaled:
            return load_tile(view.at(**{axis: origin, "k": depth}), self._mma.scales(axis))
        column = view.when(depth < _extent(view, "k")).select(k=depth)
        return _gather(column, origin, block[axis], *self._groups(number))

    def _groups(self, number: int) -> tuple[int, Layout]:
        """How many neighbouring rows always share a scale, and who holds each such group."""
        axis, layout = self._axes[number], self._mma.sums
        # The second half of B can begin anywhere in a block, unless it has blocks of its own.
        is_aligned = number < 2 or self._traits.block_scales["scale_b"].by_halves
        size = math.gcd(span(layout.shape[axis]), self._blocks[axis][axis]) if is_aligned else 1
        return size, projected(layout, {axis: size})

    def _adder(self, half: int) -> Callable[..., Value]:
        """How a step is scaled and accumulated. Multiplying the scales first costs registers."""
        held = [len(self._groups(x)[1].elements) if x in self._scales else 1 for x in (0, half)]
        are_many = min(held) > 1 and 4 * math.prod(held) > len(self._mma.sums.elements)
        return _add_scaled_twice if are_many else _add_scaled

    def _factors(self, scales: Mapping[int, Tile], half: int) -> list[Tile]:
        """A's and B's scales, each with a value for every row, or column, of the accumulator."""
        factors = []
        for number in filter(scales.__contains__, (0, half)):
            axis, (size, groups) = self._axes[number], self._groups(number)
            rows = projected(self._mma.sums, {axis: 1})
            places = (
                groups.elements.index(Point(**{axis: x[axis] // size})) for x in rows.elements
            )
            factors.append(Tile(rows, tuple(scales[number].chunks[place] for place in places)))
        return factors

    def _e8m0_scales(self, scales: Mapping[int, Tile], half: int) -> list[Tile]:
        """The two scale operands of a scaled atom. One that the call lacks is all ones."""
        return [
            scales[number] if number in scales else Tile.full(self._mma.scales(axis), _UNIT, i8)
            for number, axis in ((0, "m"), (half, "n"))
            if self._traits.is_microscaled
        ]


def _extent(view: TensorView, axis: str) -> Value:
    extent = view.extents[axis]
    assert isinstance(extent, Value)
    return extent


def _add_scaled(acc: Value, part: Value, *factors: Value) -> Value:
    part = part.to(f32)
    return fma(part, functools.reduce(operator.mul, factors), acc) if factors else acc + part


def _add_scaled_twice(acc: Value, part: Value, first: Value, second: Value) -> Value:
    return fma(part.to(f32) * first, second, acc)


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
