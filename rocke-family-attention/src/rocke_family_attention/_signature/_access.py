"""The facts that say how kernels may reach attention's tensors: in vectors, by 32 bits, by TMA."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from rocke.expr import Expr, field, gcd, maximum, minimum, where
from rocke_family_attention._signature._tensors import Strided

MASK_RUNS = (0, 1, 2, 4)
"""Most matrix instructions give a thread the scores of four neighbouring keys."""


def all_of(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, terms)


def longest_vector(*tensors: Strided, most: int = 8) -> Expr:
    """The elements that one access to any of them can move."""
    return gcd(most, *(tensor.vector(most) for tensor in tensors))


def are_near(*tensors: Strided) -> Expr:
    """Whether 32 bits reach across a tile of positions and features, in each of them."""
    steps = (tensor.stride(axis) for tensor in tensors for axis in tensor.axes[1::2])
    return all_of((step >= 0) & (step < 2**20) for step in steps)


def are_mappable(*tensors: Strided) -> Expr:
    """Whether TMA can be told about each of them, if they are aligned."""

    def is_mappable(tensor: Strided) -> Expr:
        sizes, strides = [*map(tensor.size, tensor.axes)], [*map(tensor.stride, tensor.axes)]
        is_small = (maximum(*sizes) < 2**30) & (maximum(*strides) < 2**36)
        is_near = strides[1] < 2**36 // maximum(sizes[1], 1)
        return (minimum(*sizes) == 0) | ((minimum(*strides) >= 0) & is_small & is_near)

    return all_of(map(is_mappable, tensors))


def longest_mask_run(mask: Strided) -> Expr:
    """The keys in one access to the mask, or 0 if it must be read element by element.

    A tile has up to 1,024 queries of a group of heads. Under a window, it starts at any key.
    """
    batch, head, query, key = map(mask.stride, mask.axes)
    size, keys = mask.itemsize, mask.size("k")
    heads, queries = field("nhead_q") // field("nhead_k"), minimum(field("seqlen_q"), 1024)
    reach = 1.0 * head * (heads - 1) + 1.0 * query * queries
    is_near = (minimum(head, query) >= 0) & (reach * size < 2**30) & ((key == 1) | (keys <= 1))
    run = gcd(MASK_RUNS[-1], field("mask_alignment") // size, keys, batch, head, query)
    # A plan or a bundle that has not seen its masks takes any.
    is_seen = (field("mask_alignment") > 0) & mask.is_given
    return where(is_seen & is_near, where(field("window_left") < 0, run, 1), 0)


def rows_of_blocks(table: Strided, unlimited: int) -> Expr:
    """The blocks of queries that a table has. One that is absent or broadcast sets no limit."""
    size, stride = table.size("q"), table.stride("q")
    return where(((stride != 0) | (size == 0)) & table.is_given, size, unlimited)
