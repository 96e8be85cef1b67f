"""The shape of a box, which serves axes that are too short for tiles of powers of two.

A *box* has a few thousand elements, and any extent along each axis. A workgroup reads one in the
input's order and writes it in the output's, so both sides move long runs, in vectors that may cross
axes. All of this is facts of the problem, so a caller in C has it too.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rocke.expr import Expr, ceil_div, field, gcd, maximum, minimum, where
from rocke.family import ALIGNMENT, In
from rocke.plugin import Fact
from rocke_family_elementwise._moving._axes import AXES
from rocke_family_elementwise._moving._words import LINE_BYTES, TILE_BYTES

ELEMENTS = 4096
ONE = 2**30
"""The unit of the fractions by which kernels multiply, in place of dividing."""


def _product(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, terms, 1)


def _of(name: str, axes: Sequence[str] = AXES) -> list[Expr]:
    return [field(f"{name}_{axis}") for axis in axes]


def _evened(size: Expr, most: Expr, unit: Expr) -> Expr:
    """An extent up to `most` that cuts an axis into as few boxes, about equally."""
    count = ceil_div(size, most // unit * unit)
    return where(most >= size, size, ceil_div(ceil_div(size, count), unit) * unit)


def _extents(source: In, target: In) -> Iterator[Fact]:
    """First each tensor gets a run as long as a square's side. Then the box fills its room."""
    itemsize: Any = source.itemsize
    yield Fact("box_room", minimum(TILE_BYTES // itemsize, ELEMENTS))
    room, side = field("box_room"), where(itemsize < 8, math.isqrt(ELEMENTS), 32)
    for number, axis in reversed(list(enumerate(AXES))):
        yield Fact(f"step_{axis}", maximum(source.stride(axis), 0 - source.stride(axis)))
        step, own = field(f"step_{axis}"), maximum(target.stride(axis), 0 - target.stride(axis))
        yield Fact(f"nearest_{axis}", maximum(where(step == 0, own, minimum(step, own)), 1))
        left = room // _product(_of("least", AXES[number + 1 :]))
        wanted = minimum(field(axis), side // field(f"nearest_{axis}"), left)
        yield Fact(f"least_{axis}", maximum(wanted, 1))
    for number, axis in reversed(list(enumerate(AXES))):
        others = _product([*_of("least", AXES[:number]), *_of("box", AXES[number + 1 :])])
        yield Fact(f"most_{axis}", room // others)
        most, step = field(f"most_{axis}"), field(f"nearest_{axis}")
        unit: Any = 1
        for size, times in (ALIGNMENT, 1), (LINE_BYTES, 4):  # It had best end on one of those.
            whole = size // gcd(size, step * itemsize)
            unit = where(most >= times * whole, whole, unit)
        yield Fact(f"unit_{axis}", unit)
        yield Fact(f"box_{axis}", _evened(maximum(field(axis), 1), most, field(f"unit_{axis}")))


def _numbering(tensor: In, inner: Sequence[Any]) -> Iterator[Fact]:
    """How a box's elements are numbered for a tensor, and how many in a row make a vector.

    Args:
        inner: For each axis, the elements of a box from one index to the next.
    """
    name, multiples = tensor.name, []
    for axis, count in zip(AXES, inner, strict=True):
        yield Fact(f"{name}_inner_{axis}", count)
        size, extent, stride = field(axis), field(f"box_{axis}"), tensor.stride(axis)
        count = field(f"{name}_inner_{axis}")
        yield Fact(f"{name}_fraction_{axis}", ((ONE - 1) // (count * extent) + 1) % ONE)
        in_a_run = where(extent < size, gcd(extent, size) * stride, 0)
        apart = gcd(stride, where(extent > 1, count, 0))
        multiples.append(where(size <= 1, 0, where(stride == count, in_a_run, apart)))
    aligned = gcd(field(f"{name}_alignment"), ALIGNMENT) // tensor.itemsize
    yield Fact(f"{name}_run", gcd(maximum(aligned, 1), field("box_volume"), *multiples))


def box_facts(source: In, target: In) -> Iterator[Fact]:
    """The shape of a box, and all that kernels and rules need to know of it."""
    yield from _extents(source, target)
    extents, steps = _of("box"), _of("step")
    yield Fact("box_volume", _product(extents))
    for axis, extent in zip(AXES, extents, strict=True):
        yield Fact(f"boxes_{axis}", ceil_div(field(axis), extent))
    yield Fact("boxes", _product(counts := _of("boxes")))
    yield nearest("box_lead", [count > 1 for count in counts])

    def inner(axis: int) -> Any:
        is_faster = (x < steps[axis] if n < axis else x <= steps[axis] for n, x in enumerate(steps))
        faster = (where(x, y, 1) for x, y in zip(is_faster, extents, strict=True))
        return _product(x for n, x in enumerate(faster) if n != axis)

    yield from _numbering(source, [*map(inner, range(len(AXES)))])
    yield from _numbering(target, [_product(extents[n + 1 :]) for n in range(len(AXES))])

    def is_near(tensor: Any) -> Any:
        strides = [*map(tensor.stride, AXES)]
        reach = sum(stride * (extent - 1) for stride, extent in zip(strides, extents, strict=True))
        return (minimum(*strides) >= 0) & (reach < (2**31 - 32) // tensor.itemsize)

    yield Fact("box_is_near", is_near(source) & is_near(target))


def nearest(name: str, is_eligible: Sequence[Expr]) -> Fact:
    """Of the first axes, the eligible one along which the input steps least, or else the last."""
    keys = (
        where(test, minimum(step, 2**58), 2**59) * 8 + (7 - number)
        for number, (test, step) in enumerate(zip(is_eligible, _of("step"), strict=False))
    )
    return Fact(name, 7 - minimum(*keys) % 8)
