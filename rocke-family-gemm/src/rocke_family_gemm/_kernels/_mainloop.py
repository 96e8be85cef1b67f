"""The main loop's body: multiplies one K step's tiles, with their block scales, and accumulates."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import f32, i8, i32, i64
from rocke.lang import KernelBuilder, Value, ceil_div, decode, fma, minimum, schedule_fence
from rocke.layout import Layout, Point, span
from rocke.tile import SharedTile, Stream, TensorView, Tile, Walk, load_tile
from rocke_family_gemm._inputs import SCALES
from rocke_family_gemm._kernels._tensors import declare_batch, projected
from rocke_family_gemm._spec._traits import Traits

_UNIT = 127
"""The e8m0 that stands for 1."""


@frozen(eq=False)
class MainloopState:
    """An accumulator for each half of B, and the next step's scales by their stream's number."""

    accs: list[Tile]
    scales: dict[int, Tile]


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
    """The steps along K of one work tile, whose streams are A and each half of B.

    Args:
        blocks: The block scales of its matrix in the batch.
        origins: Where each stream begins along its other axis than K, as its scales count.
        first: Where the streams begin along K.
    """

    def __init__(
        self,
        traits: Traits,
        streams: Sequence[Stream],
        blocks: Mapping[str, TensorView],
        origins: Sequence[Value],
        first: Value | int,
    ) -> None:
        self._design, self._mma, self._first = traits, traits.mma, first
        self._axes = "m" + "n" * traits.halves
        self._places = {
            number: (blocks[axis], origins[number])
            for number, axis in enumerate(self._axes)
            if axis in blocks
        }
        self._blocks = {SCALES[name]: traits.block_of(name) for name in traits.block_scales}
        self._k_loop = Walk(streams, "k", traits.schedule)

    def begin(self) -> MainloopState:
        zeros = self._mma.zeros().to(self._design.acc_dtype)
        return MainloopState([zeros] * self._design.halves, self._load(self._k_loop.first))

    def __call__(
        self, state: MainloopState, tiles: Sequence[Tile | SharedTile], start: Value
    ) -> MainloopState:
        following = self._k_loop.after(start)
        if self._design.schedule.producer or not state.scales:
            coming = self._load(following)
            return MainloopState(self._multiply(state, tiles), coming)
        # Loaded any earlier they would need other registers, and moving them would wait for every
        # copy in flight.
        accs = self._multiply(state, tiles)
        schedule_fence()
        return MainloopState(accs, self._load(following))

    def _multiply(self, state: MainloopState, tiles: Sequence[Tile | SharedTile]) -> list[Tile]:
        traits, mma = self._design, self._mma
        a, *halves = map(self._widened, tiles, self._axes) if traits.is_widened else tiles
        pairs = list(enumerate(zip(halves, state.accs, strict=True), 1))
        if traits.promotes:
            return [
                mma.fold(self._adder(number), acc, a, b, *self._factors(state.scales, number))
                for number, (b, acc) in pairs
            ]
        products = [
            mma.start(a, b, acc, scales=self._e8m0_scales(state.scales, number))
            for number, (b, acc) in pairs
        ]
        return [product.result() for product in products]

    def _widened(self, tile: Tile | SharedTile, axis: str) -> Tile:
        spec, held = self._design.spec, tile.read(self._mma.operand(axis))
        stored, wide = spec.dtype_a if axis == "m" else spec.dtype_b, self._mma.atom.dtype
        held = held.in_chunks(min(4, 1 << len(held.layout.register)))
        return held.map(lambda chunk: decode(chunk, stored, wide))

    def _load(self, start: Value) -> dict[int, Tile]:
        """Loads a step's block scales. That is done a step ahead, so that no product waits."""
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
        axis, layout = self._axes[number], self._mma.sums
        # The second half of B can begin anywhere in a block, unless it has blocks of its own.
        is_aligned = number < 2 or self._design.block_scales["scale_b"].by_halves
        size = math.gcd(span(layout.shape[axis]), self._blocks[axis][axis]) if is_aligned else 1
        return size, projected(layout, {axis: size})

    def _adder(self, half: int) -> Callable[..., Value]:
        """How a step is scaled and accumulated. Multiplying the scales first costs registers."""
        held = [len(self._groups(x)[1].elements) if x in self._places else 1 for x in (0, half)]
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
            if self._design.is_microscaled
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
