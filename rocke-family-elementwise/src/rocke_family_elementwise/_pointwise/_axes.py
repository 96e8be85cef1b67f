"""Finds the fewest axes over which some tensors of one shape can be walked together.

Sizes and strides meet only operators and comparisons here, so they may be symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rocke.plugin import Tensor

OUTER = tuple(f"outer{number}" for number in range(5, -1, -1))
AXES = (*OUTER, "rows", "col")
"""A tile has the last two. `outer0` is the next to them."""

_MOST_ROWS = 2**30 - 1
_FEW_ELEMENTS = 1024
"""Two axes that have fewer together would leave most of a workgroup idle."""


class Axis(NamedTuple):
    """An axis's size, and each tensor's stride along it."""

    size: int
    strides: tuple[int, ...]


def axes_of(tensors: Sequence[Tensor]) -> list[Axis]:
    strides = zip(*(tensor.strides for tensor in tensors), strict=True)
    return list(map(Axis, tensors[0].shape, strides))


def coalesced(tensors: Sequence[Tensor]) -> list[Axis]:
    """The axes in the order of the first tensor's memory, merged where all step evenly over two.

    The last but one is that along which another tensor is contiguous, if there is such an axis.
    """
    if not tensors[0].size:
        return [Axis(0, (0,) * len(tensors))]
    axes: list[Axis] = []
    for axis in sorted(axes_of(tensors), key=lambda axis: abs(axis.strides[0])):
        if axis.size == 1:
            continue
        if axes and _follows(axis, axes[0]) and (len(axes) == 1 or _fits(axis, axes[0])):
            axes[0] = Axis(axis.size * axes[0].size, axes[0].strides)
        else:
            axes.insert(0, axis)
    if len(axes) > 2:
        axes.insert(len(axes) - 2, axes.pop(_rows_among(axes, tensors)))
    return axes


def _follows(outer: Axis, inner: Axis) -> bool:
    return all(a == b * inner.size for a, b in zip(outer.strides, inner.strides, strict=True))


def _fits(outer: Axis, inner: Axis) -> bool:
    return outer.size * inner.size <= _MOST_ROWS


def _rows_among(axes: Sequence[Axis], tensors: Sequence[Tensor]) -> int:
    """The place of the axis that a tile should have beside the last."""
    *others, last = axes
    for place, axis in enumerate(others):
        strides = zip(tensors, axis.strides, last.strides, strict=True)
        if any(own == tensor.itemsize and theirs != 0 for tensor, own, theirs in strides):
            return place
    if others[-1].size * last.size >= _FEW_ELEMENTS:
        return len(others) - 1
    return max(range(len(others)), key=lambda place: others[place].size)


def viewed(tensors: Sequence[Tensor], axes: Sequence[Axis]) -> list[Tensor]:
    """Each tensor over all of `AXES`, of which those are the last."""
    axes = [*[Axis(1, (0,) * len(tensors))] * (len(AXES) - len(axes)), *axes]
    shape = [axis.size for axis in axes]
    return [x.view(shape, [axis.strides[n] for axis in axes]) for n, x in enumerate(tensors)]
