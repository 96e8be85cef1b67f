"""Brings a permutation to its simplest form: a copy between two views with few axes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rocke import ArgumentError
from rocke.family import read_integer
from rocke.plugin import Tensor
from rocke_family_elementwise._moving._words import as_words

RANK = 8
AXES = tuple(f"d{number}" for number in range(RANK))
LONGEST = 2**30 - 1


class _Axis(NamedTuple):
    """Its strides are in bytes."""

    size: int
    source: int
    target: int


def permuted(array: Tensor, options: Mapping[str, Any]) -> Tensor:
    """The view that the option `dims` or `swap` asks for."""
    if (rank := len(array.shape)) > RANK:
        raise ArgumentError(f"input has {rank} axes; reshape it to {RANK} or fewer")

    def axis(name: str, value: Any) -> int:
        most = max(rank, 1)  # As in torch, an array with no axes may be transposed.
        return operator.index(read_integer(name, value, -most, most - 1)) % most

    dims = options.get("dims", range(rank))
    if not isinstance(dims, Sequence) or isinstance(dims, str):
        raise ArgumentError(f"dims is {dims!r:.40}; pass a sequence of axes")
    order = [axis("an axis in dims", each) for each in dims] if len(dims) == rank else None
    if order is None or len(set(order)) < rank:
        raise ArgumentError(f"dims is {dims}, but must name each of input's {rank} axes once")
    if "swap" in options:
        if not isinstance(pair := options["swap"], Sequence) or len(pair) != 2:
            raise ArgumentError(f"swap is {pair!r:.40}; pass two axes")
        first, second = map(axis, ("dim0", "dim1"), pair)
        order = [order[{first: second, second: first}.get(n, n)] for n in range(rank)]
    if any(size > LONGEST for size in array.shape):
        raise ArgumentError(f"input has the shape {array.shape}; keep each axis under 2**30")
    return array.view([array.shape[n] for n in order], [array.strides[n] for n in order])


def padded(array: Tensor) -> Tensor:
    """With axes of one element in front."""
    spare = RANK - len(array.shape)
    return array.view((1,) * spare + array.shape, (0,) * spare + array.strides)


def coalesced(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the two with the fewest axes, in the target's order, and with the widest words."""
    given = map(_Axis, source.shape, source.strides, target.strides)
    axes: list[_Axis] = []
    for axis in sorted((x for x in given if x.size != 1), key=lambda x: abs(x.target)):
        inner = axes[-1] if axes else None
        if inner and _continues(inner, axis):
            axes[-1] = inner._replace(size=inner.size * axis.size)
        else:
            axes.append(axis)

    word = itemsize = source.itemsize
    if axes and axes[0].source == axes[0].target == itemsize:
        run, strides = axes[0].size * itemsize, (x for axis in axes[1:] for x in axis[1:])
        offsets = run, source.address, target.address, *strides
        word = next((n for n in (8, 4, 2) if n > word and all(x % n == 0 for x in offsets)), word)
        axes[:1] = [] if run == word else [_Axis(run // word, word, word)]
    shape, reads, writes = ([axis[part] for axis in axes[::-1]] for part in range(3))
    return as_words(source.view(shape, reads), word), as_words(target.view(shape, writes), word)


def _continues(inner: _Axis, outer: _Axis) -> bool:
    steps = inner.size * inner.source, inner.size * inner.target
    return (outer.source, outer.target) == steps and inner.size * outer.size <= LONGEST


def order_of(array: Tensor) -> int:
    """The field `order` of a view with all the axes."""
    keys = [(size != 1, -abs(x)) for size, x in zip(array.shape, array.strides, strict=True)]
    slowest_first = sorted(range(RANK), key=keys.__getitem__)
    return int("".join(str(slowest_first.index(axis)) for axis in range(RANK)))
