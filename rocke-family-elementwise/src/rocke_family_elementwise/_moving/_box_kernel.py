"""The kernel that moves the boxes of `_boxes.py`.

Vectors that cross axes have no index in the language, so its body is in the explicit layer. All
boxes have one shape, so a thread works out its offsets once for several.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve

from rocke import dsl
from rocke.ir import Scalar, Vector, i32, i64, u32
from rocke.lang import (
    Value,
    branch,
    const,
    count_leading_zeros,
    divmod_unsigned,
    lane_id,
    minimum,
    mul_high,
    race_free,
    read_lane,
    uniform,
    vector,
    where,
)
from rocke.layout import Layout, Point
from rocke.tile import GatheredView, TensorView, Tile, coalesced, load_tile, look_up, store_tile
from rocke_family_elementwise._moving._axes import AXES
from rocke_family_elementwise._moving._boxes import ELEMENTS, ONE
from rocke_family_elementwise._moving._words import TILE_BYTES


class _Axis(NamedTuple):
    """One axis as the kernel knows it. Each field after its size is a fact of the problem."""

    name: str
    size: Value
    box: Value
    boxes: Value
    input_inner: Value
    input_fraction: Value
    out_fraction: Value


def _dot(indices: Sequence[Value], steps: Sequence[Any], dtype: Any = i32) -> Any:
    pairs = zip(indices, steps, strict=True)
    return sum(x.to(dtype) * (y if isinstance(y, int) else y.to(dtype)) for x, y in pairs)


_Sum = tuple[Tile, Sequence[Any], Scalar]
"""The numbers of some elements, a step for each axis, and a type."""


def _weighed(axes: Sequence[_Axis], tensor: str, wanted: Sequence[_Sum]) -> Any:
    """For the elements that have those numbers for a tensor, their indices times the steps.

    An index is `floor(box * frac(number / (inner * box)))`, which takes two multiplications.
    """

    def add(number: int, totals: list[Tile]) -> list[Tile]:
        axis = axes[number]
        fraction = getattr(axis, f"{tensor}_fraction").to(u32) * (2**32 // ONE)

        def term(numbers: Tile, steps: Sequence[Any], dtype: Scalar) -> Tile:
            indices = numbers.each(lambda x: mul_high(x.to(u32) * fraction, axis.box.to(u32)))
            return indices.each(lambda x: _dot([x], [steps[number]], dtype))

        return [total + term(*each) for total, each in zip(totals, wanted, strict=True)]

    totals = [Tile.full(numbers.layout, 0, dtype, 1) for numbers, _, dtype in wanted]
    for number, axis in enumerate(axes):
        adding = partial(add, number, totals)
        # Of many axes, a box spans only a few.
        totals = branch(axis.box > 1, adding, totals.copy) if len(axes) > 3 else adding()
    return totals


def _origin(axes: Sequence[_Axis], lead: Value, box: Value) -> list[Value]:
    """A box's first indices. Boxes count along the axis `lead`, and then in the output's order.

    So those that share a cache line of either tensor are moved at about the same time.
    """
    pairs = [(axis, lead == AXES.index(axis.name)) for axis in axes]
    count: Any = math.prod(where(is_lead, axis.boxes, 1) for axis, is_lead in pairs)
    box, leading = divmod_unsigned(box, count)
    origin: list[Value] = []
    for axis, is_lead in pairs[::-1]:
        box, own = divmod_unsigned(box, where(is_lead, 1, axis.boxes))
        origin.insert(0, where(is_lead, leading, own) * axis.box)
    return origin


class _Work:
    """The workgroup's boxes. Each lane works out where one of them lies.

    To compare all of an element's indices with a box's edges at once, they are the fields of a
    word, each with a spare bit above it.

    Attributes:
        units: The lowest bit of each field.
        carries: The spare bits.
        past: The word of an element that lies outside the box.
        bias: Added to such a word, it sets one of those if the element lies outside the tensor.
    """

    def __init__(
        self, axes: Sequence[_Axis], lead: Value, box: Value, boxes: Value, *, is_near: bool
    ) -> None:
        self.axes, self.origin, self.is_near = axes, _origin(axes, lead, box), is_near
        bits = [32 - count_leading_zeros(axis.box - 1) for axis in axes]
        shifts = itertools.accumulate((n + 1 for n in bits[:-1]), initial=const(0, i32))
        self.units = [1 << shift for shift in shifts]
        self.carries: Any = sum(unit << n for unit, n in zip(self.units, bits, strict=True))
        self.past = axes[-1].box * self.units[-1]
        left = [minimum(x.size - at, x.box) for x, at in zip(axes, self.origin, strict=True)]
        self.bias = self.carries - where(box < boxes, _dot(left, self.units), 0)


def _of_lane(value: Value, lane: int) -> Value:
    """An integer of one lane, as one that the whole wave holds."""
    words = read_lane(value, const(lane, i32)).bitcast(Vector(i32, value.dtype.bits // 32))
    return vector([uniform(word) for word in words]).bitcast(value.type)


class _Side:
    """Where the threads' elements of the workgroup's boxes lie in one tensor.

    Attributes:
        layout: Over a box's vectors, `run`, and their elements.
        numbered: The same, over the elements' numbers.
        sources: For the output, a tile of the numbers that its elements have for the input.
    """

    def __init__(self, name: str, whole: TensorView, work: _Work, width: int) -> None:
        axes, self._work = work.axes, work
        steps = [whole.strides[axis.name] for axis in axes]
        self._starts = _dot(work.origin, steps, i64) * whole.dtype.bytes
        elements = min(TILE_BYTES // whole.dtype.bytes, ELEMENTS)
        volume: Any = math.prod(axis.box for axis in axes)
        extents, strides = {"run": None, "i": None}, {"run": 0, "i": 1}
        self._view = TensorView(whole.base, whole.dtype, extents, strides, "i", width, work.is_near)
        self.layout = own = coalesced({"run": elements // width, "i": width}, self._view)
        register, lane, wave = (
            [Point(i=basis["run"] * width + basis["i"]) for basis in bases]
            for bases in (own.register, own.lane, own.wave)
        )
        self.numbered = Layout({"i": elements}, register, lane, wave)
        numbers = Tile.coordinates(own.onto(["run"]), "run") * width
        dtype = i32 if work.is_near else i64
        wanted: list[_Sum] = [(numbers, steps, dtype), (numbers, work.units, i32)]
        if name == "out":
            every = Tile.coordinates(self.numbered, "i")
            wanted.append((every, [axis.input_inner for axis in axes], u32))
        self._offsets, words, *self.sources = _weighed(axes, name, wanted)
        self._words = where(numbers < volume, words, work.past)

    def box(self, number: int) -> TensorView:
        """The workgroup's box of that number."""
        start = race_free(self._view.base + _of_lane(self._starts, number))
        is_inside = (self._words + _of_lane(self._work.bias, number)) & self._work.carries == 0
        return GatheredView.of(evolve(self._view, base=start), lambda _: (self._offsets, is_inside))


def copy_boxes(source: dsl.Tensor, target: dsl.Tensor, config: Any) -> None:
    """A workgroup moves `depth` boxes, and works out where they go while it loads them."""
    names = AXES[-config.rank :]
    sizes = (x if y == "size" else f"{y}_{x}" for x in names for y in _Axis._fields[1:])

    def body(x: Any, y: Any, first: Value, boxes: Value, lead: Value, *values: Value) -> None:
        each = iter(values)
        axes = [_Axis(name, *(next(each) for _ in _Axis._fields[1:])) for name in names]
        work = _Work(axes, lead, first + lane_id(), boxes, is_near=config.offset_bits == 32)
        reads = _Side("input", x, work, config.reads)
        held = [load_tile(reads.box(n), reads.layout) for n in range(config.depth)]
        writes = _Side("out", y, work, config.writes)
        for n, tile in enumerate(held):
            table = Tile(reads.numbered, tile.chunks)
            moved = look_up(table, writes.sources[0], over="i", staggered=True)
            store_tile(writes.box(n), Tile(writes.layout, moved.chunks))

    numbers = map(dsl.size, ["boxes", "box_lead", *sizes])
    dsl.explicit(body, source, target, dsl.grid(boxes=config.depth).start, *numbers)
