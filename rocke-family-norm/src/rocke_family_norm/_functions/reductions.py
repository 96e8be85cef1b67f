"""Reductions, with torch's arguments.

`dim` is an axis, several, or None for all. `keepdim` keeps each of them, with one element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import rocke
from rocke.family import ArrayLike, DTypeLike, read_dtype, read_integer
from rocke_family_norm._reduce import ReduceRequest


class Extremes(NamedTuple):
    """What `max` and `min` give along an axis."""

    values: ArrayLike
    indices: ArrayLike


def _reduce(op: str, input: Any, dim: Any, keepdim: bool, dtype: Any = None, **options: Any) -> Any:
    if dtype is not None:
        options["out_dtype"] = read_dtype("dtype", dtype, ReduceRequest.out_dtype.words)
    dim = () if dim is None else tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    return rocke.run("reduce", input, op=op, dim=dim, keepdim=keepdim, **options)


def _locate(op: str, input: Any, dim: Any, keepdim: bool, **options: Any) -> Any:
    dim = None if dim is None else read_integer("dim", dim)
    return _reduce(op, input, dim, keepdim, return_indices=True, **options)


def _extremes(op: str, input: Any, dim: Any, keepdim: bool, arch: str | None) -> Any:
    if dim is None:
        return _reduce(op, input, None, keepdim, arch=arch)
    return Extremes(*_locate(op, input, dim, keepdim, return_values=True, arch=arch))


def sum(
    input: ArrayLike, dim: Sequence[int] | int | None = None, keepdim: bool = False,
    *, dtype: DTypeLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """The sum along `dim`: an axis, several, or None for all. Of no elements it is 0.

    `input` is fp16, bf16, fp32, int32 or int64, and is first converted to `dtype`. That is also the
    result's type: by default the input's, or int64 for integers. Floats are added pairwise in fp32,
    in an order that depends on no stride, no other row and no target.
    """
    return _reduce("sum", input, dim, keepdim, dtype, arch=arch)


def mean(
    input: ArrayLike, dim: Sequence[int] | int | None = None, keepdim: bool = False,
    *, dtype: DTypeLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`sum` over the count of elements. Of none it is NaN. Integers need a float `dtype`."""
    return _reduce("mean", input, dim, keepdim, dtype, arch=arch)


def prod(
    input: ArrayLike, dim: Sequence[int] | int | None = None, keepdim: bool = False,
    *, dtype: DTypeLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """The product along `dim`, with the types and the order of `sum`. Of no elements it is 1."""
    return _reduce("prod", input, dim, keepdim, dtype, arch=arch)


def amax(
    input: ArrayLike, dim: Sequence[int] | int | None = None, keepdim: bool = False,
    *, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """The largest along `dim`, or NaN if there is one. An empty axis is an `ArgumentError`."""
    return _reduce("max", input, dim, keepdim, arch=arch)


def amin(
    input: ArrayLike, dim: Sequence[int] | int | None = None, keepdim: bool = False,
    *, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """The smallest along `dim`, or NaN if there is one. An empty axis is an `ArgumentError`."""
    return _reduce("min", input, dim, keepdim, arch=arch)


def argmax(
    input: ArrayLike, dim: int | None = None, keepdim: bool = False, *, arch: str | None = None
) -> ArrayLike:
    """The int64 index of the first NaN or largest element along `dim`, or in all the input."""
    return _locate("max", input, dim, keepdim, arch=arch)


def argmin(
    input: ArrayLike, dim: int | None = None, keepdim: bool = False, *, arch: str | None = None
) -> ArrayLike:
    """The int64 index of the first NaN or smallest element, as for `argmax`."""
    return _locate("min", input, dim, keepdim, arch=arch)


def max(
    input: ArrayLike, dim: int | None = None, keepdim: bool = False, *, arch: str | None = None
) -> ArrayLike | Extremes:
    """`amax` of all the elements; or along a `dim`, the pair of its `values` and `indices`."""
    return _extremes("max", input, dim, keepdim, arch)


def min(
    input: ArrayLike, dim: int | None = None, keepdim: bool = False, *, arch: str | None = None
) -> ArrayLike | Extremes:
    """`amin` of all the elements; or along a `dim`, the pair of its `values` and `indices`."""
    return _extremes("min", input, dim, keepdim, arch)
