"""Embedding, transposes and permutations. They move elements of 1, 2, 4 or 8 bytes, bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

import rocke
from rocke.family import ArrayLike


def embedding(
    input: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:
    """`weight[input]`, as `torch.nn.functional.embedding`. An index outside the table gives zeros.

    Args:
        input: Indices of any shape, in int32 or int64. A negative one is outside the table.
        weight: The table, [entries, width].
        padding_idx: The entry that gets no gradient. It is looked up like any other.
        scale_grad_by_freq: Divide an entry's gradient by how often `input` has it.
        out: The array to fill, [*input.shape, width].

    Raises:
        UnsupportedError: For `max_norm`, whose `norm_type` is then of no use, and for `sparse`.
    """
    if max_norm is not None:
        raise rocke.UnsupportedError("embedding has no max_norm; scale the weight's rows first")
    if sparse:
        raise rocke.UnsupportedError("embedding has no sparse gradient; pass sparse=False")
    return rocke.run("embedding", input, weight, out=out, padding_idx=padding_idx, arch=arch)


def permute(
    input: ArrayLike, dims: Sequence[int], *, out: ArrayLike | None = None, arch: str | None = None
) -> ArrayLike:
    """A dense copy whose axis n is the input's axis `dims[n]`: torch's `permute().contiguous()`.

    Args:
        input: With up to 8 axes, and any strides.
        dims: Each axis once. A negative one counts from the end.
        out: The array to fill, with any strides.
    """
    if not isinstance(dims, Sequence) or isinstance(dims, str):
        raise rocke.ArgumentError(f"dims is {dims!r:.40}; pass a sequence of axes")
    return rocke.run("permute", input, out=out, dims=tuple(dims), arch=arch)


def transpose(
    input: ArrayLike,
    dim0: int = -2,
    dim1: int = -1,
    *,
    out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:
    """A dense copy with two axes swapped, by default the last two. See `permute`."""
    return rocke.run("permute", input, out=out, swap=(dim0, dim1), arch=arch)
