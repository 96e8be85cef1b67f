"""Permutation: a copy between two tensors whose axes lie in different orders."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocke import SpecError
from rocke.dsl import Tensor, current_target, grid
from rocke.expr import Condition, Expr, Facts, Term, field, maximum, minimum, where
from rocke.family import (
    ALIGNMENT,
    Binding,
    Config,
    In,
    Int,
    Option,
    Out,
    Signature,
    Size,
    choice,
    family,
)
from rocke.layout import Layout, Point, steps
from rocke.plugin import Fact, Placeholder
from rocke_family_elementwise._moving._axes import AXES, RANK, coalesced, order_of, padded, permuted
from rocke_family_elementwise._moving._box_kernel import copy_boxes
from rocke_family_elementwise._moving._boxes import box_facts, nearest
from rocke_family_elementwise._moving._words import (
    LINE_BYTES,
    POWERS,
    TILE_BYTES,
    as_words,
    movable,
    random_bits,
    result_like,
    word_type,
)

_SIZES = [*map(field, AXES)]
_RUNS = "input_run", "out_run"
_THREADS = 256


def _places(order: Any) -> list[Any]:
    """For each axis, which of the input's own it is."""
    return [order // 10 ** (RANK - 1 - number) % 10 for number in range(RANK)]


def _picked(values: Sequence[Term], number: Expr) -> Any:
    """`values[number]`."""
    return functools.reduce(lambda a, n: where(number == n, values[n], a), range(1, 8), values[0])


class _Permuted(In):
    """A tensor whose axes by default lie as the field `order` says."""

    def dense_stride(self, axis: str, order: Sequence[str] = ()) -> Term:
        places = _places(field("order"))
        own = places[AXES.index(axis)]
        return math.prod(where(x > own, size, 1) for x, size in zip(places, _SIZES, strict=True))

    def sample(self, facts: Facts, random: np.random.Generator) -> Any:
        places = _places(facts["order"])
        return super().sample(facts, random).transpose(np.argsort(places)).copy().transpose(places)


def _has_long_rows(tensor: In, axes: Sequence[str]) -> Any:
    """Whether one of those is its fastest axis, and is long, with vectors as wide as a box's."""
    itemsize, run = tensor.itemsize, field(f"{tensor.name}_run")
    tests = (
        (tensor.stride(x) == 1) & (field(x) * itemsize >= LINE_BYTES // 2) & (field(x) % run == 0)
        for x in axes
    )
    return functools.reduce(operator.or_, tests)


class PermuteRequest(Signature):
    """A dense copy of a tensor with its axes in another order."""

    dtype = word_type()
    d0, d1, d2, d3, d4, d5, d6, d7 = (
        Size(1 if n < RANK - 1 else None, help=f"The result's axis {n}") for n in range(RANK)
    )
    order = Int(
        1234567, at_least=0, at_most=76543210, option=False,
        help="A digit for each of the result's axes: the input's axis that it is",
    )  # fmt: skip
    is_an_order = Condition(
        sum(2.0**place for place in _places(order)) == 2**RANK - 1,
        "order is {order}, but needs each of the digits 0 to 7 once; a first 0 is left out",
    )
    dims = Option(tuple)
    swap = Option(tuple)
    input = _Permuted(" ".join(AXES), dtype=dtype, random=random_bits)
    out = Out(" ".join(AXES), dtype=dtype, whole=True)
    geometry = (
        *box_facts(input, out),
        nearest("input_next", [size > 1 for size in _SIZES[:-1]]),
        Fact("axes", maximum(*(where(x == 1, 0, RANK - n) for n, x in enumerate(_SIZES)))),
    )
    suits_tiles = _has_long_rows(input, AXES) & _has_long_rows(out, AXES[-1:])

    @classmethod
    def arrange(cls, call: Binding) -> None:
        source = permuted(movable(call, "input"), call.given)
        views = source, result_like(call, "input", source.shape)
        # A plan has its own axes, and a compiler would guard each comparison of symbolic strides.
        if isinstance(source, Placeholder) or (call.planned and len(source.shape) == RANK):
            source, target = (padded(as_words(view)) for view in views)
        else:
            source, target = map(padded, coalesced(*views))
            call.fields["order"] = order_of(source)
        call.given |= {"input": source, "out": target}
        call.result("out", target.shape, target.dtype)


class Tiling(Config):
    """How workgroups share the elements.

    Attributes:
        method: Tiles of powers of two along three axes, or the boxes of `_boxes.py`.
        rank: Only so many of the last axes may have more than one element.
        across: The axis, other than the last, along which the input steps least.
        tile_last, tile_across, tile_other: A tile's extents, along those and the last other axis.
        reads, writes: The elements in one access to a box.
        depth: The boxes of a workgroup.
        offset_bits: Of the offsets within a box.
    """

    method = choice("tiles", "boxes")
    waves = choice(4, 2, 8, 16)
    rank = choice(8, 3, 4, 5, 6, 7)
    across = choice(6, 0, 1, 2, 3, 4, 5)
    tile_last = choice(64, *(n for n in POWERS if n != 64))
    tile_across = choice(64, *(n for n in POWERS if n != 64))
    tile_other = choice(*POWERS)
    reads = choice(1, 2, 4, 8, 16)
    writes = choice(1, 2, 4, 8, 16)
    depth = choice(1, 2, 4, 8)
    offset_bits = choice(64, 32)

    def conditions(self) -> Iterator[Condition]:
        yield Condition(field("axes") <= self.rank, f"it has {{axes}} axes, not {self.rank}")
        if self.method == "boxes":
            for name, vector in ("input", self.reads), ("out", self.writes):
                reason = f"{name} has aligned runs of {{{name}_run}} elements, not of {vector}"
                yield Condition(field(f"{name}_run") >= vector, reason)
            is_near = field("box_is_near") | (self.offset_bits == 64)
            yield Condition(is_near, "32-bit offsets do not reach all of a box")

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """The method, and what follows from the strides, stay as the candidate has them."""
        yield from ({"depth": depth} for depth in cls.depth.values)
        sides = 64, 128, 256
        yield from ({"tile_last": a, "tile_across": b} for a in sides for b in sides)


permute = family("permute", PermuteRequest, Tiling, is_pure=True)


def _in_vectors(own: Tensor, other: Tensor, shape: Mapping[str, int], waves: int) -> Layout:
    """The layout in which neighbouring lanes take neighbouring vectors of the tensor `own`.

    A thread also holds the other's vectors as far as it can, so shared memory moves vectors too.
    """
    first, second = (
        steps(x.fastest, 1, min(x.vector, shape.get(x.fastest, 1)))
        for x in (own.storage, other.storage)
    )
    axes = sorted(shape, key=own.storage.fastest.__eq__)[::-1]
    rest = [x for axis in axes for x in steps(axis, 1, shape[axis]) if x not in first + second]
    lanes = current_target().wave_size.bit_length() - 1
    count, bases = lanes + waves.bit_length() - 1, [*rest, *second[::-1]]
    threads = (bases + [Point()] * count)[:count]
    return Layout(shape, [*first, *bases[count:][::-1]], threads[:lanes], threads[lanes:])


@permute.kernel
def kernel(input: Tensor, out: Tensor, config: Tiling) -> None:
    if config.method == "boxes":
        copy_boxes(input, out, config)
        return
    if (across := AXES[config.across]) not in AXES[-config.rank :]:
        raise SpecError(f"{across} is not among the last {config.rank} axes")
    *outer, other, last = (axis for axis in AXES[-config.rank :] if axis != across)
    blocks = {other: config.tile_other, across: config.tile_across, last: config.tile_last}
    ranges = dict(zip([*outer, *blocks], grid(*outer, **blocks), strict=True))
    indices = tuple(ranges.get(axis, 0) for axis in AXES)
    values, shape = input[indices], {axis: n for axis, n in blocks.items() if n > 1}
    if shape and input.storage.fastest != out.storage.fastest:
        values = values.in_layout(_in_vectors(input, out, shape, config.waves))
        values = values.in_layout(_in_vectors(out, input, shape, config.waves))
    out[indices] = values


def _tiles(problem: Any) -> dict[str, Any]:
    """A tile has long runs of both tensors, and the longest of the output."""
    itemsize, across, up = problem.input.itemsize, field("input_next"), Tiling.tile_last.at_least
    stays, vector = problem.input.stride(AXES[-1]) == 1, minimum(*map(field, _RUNS))
    room = minimum(where(stays, TILE_BYTES, 2 * TILE_BYTES) // itemsize, 32 * _THREADS * vector)
    long: Any = up(_picked(_SIZES, across))
    third: Any = up(where(across == 6, _SIZES[5], _SIZES[6]))
    # Where the output's rows are not aligned, the ends of a run write parts of sectors.
    least_run = where(field("out_run") * itemsize < ALIGNMENT, 256, 128)
    wanted = minimum(long, where(stays, 4, where(itemsize <= 2, 128, 64)), room // least_run)
    side = where(stays, maximum(8 * LINE_BYTES // itemsize, room // long // third), room // wanted)
    last = minimum(up(_SIZES[-1]), side)
    along = minimum(long, room // last, maximum(wanted, room // last // where(stays, third, 1)))
    other = minimum(third, room // last // along)
    return {"across": across, "tile_last": last, "tile_across": along, "tile_other": other}


def _boxes(problem: Any, target: Any) -> dict[str, Any]:
    """Several boxes share a thread's offsets, if there are enough to fill the GPU even so."""
    itemsize = problem.input.itemsize
    is_narrow = (itemsize <= 2) & (minimum(*map(field, _RUNS)) * itemsize < ALIGNMENT)
    is_large = field("boxes") >= 32 * target.compute_units
    return {
        "method": "boxes",
        "waves": where(is_narrow, 2, 1) * _THREADS // target.wave_size,
        "reads": field("input_run"),
        "writes": field("out_run"),
        "depth": where(is_large, where((itemsize == 1) | is_narrow, 8, 4), 1),
        "offset_bits": where(field("box_is_near"), 32, 64),
    }


@permute.candidate
def by_axes(problem: Any, target: Any) -> Tiling:
    """Tiles where the fastest axes are long, and otherwise boxes."""
    tiles, boxes = (
        _tiles(problem) | {"waves": _THREADS // target.wave_size},
        _boxes(problem, target),
    )
    fields = {
        name: where(
            field("suits_tiles"), *(x.get(name, getattr(Tiling(), name)) for x in (tiles, boxes))
        )
        for name in tiles | boxes
    }
    return Tiling(rank=Tiling.rank.at_least(field("axes")), **fields)


@permute.reference(
    cases=[
        PermuteRequest(d5=2, d6=3, d7=3001, order=1234576, dtype="int8"),
        PermuteRequest(d4=2, d5=5, d6=9, d7=24, order=1234657, dtype="int64"),
        PermuteRequest(d6=136, d7=200, order=1234576, dtype="bf16"),
    ]
)
def reference(input: Any) -> Any:
    return input
