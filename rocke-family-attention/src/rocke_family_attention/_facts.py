"""The limits of a problem, and the expressions over its fields that several modules share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, where
from rocke.plugin import Fact, Input
from rocke_family_attention._tensors import (
    FLOATS,
    MAIN,
    OPTIONAL,
    primal,
    stored_type,
)

MAX_SIZE = 2**29
"""Kernels count positions in 32 bits, and add a window to them."""

VECTOR_BYTES = 16

MASK_RUNS = (0, 1, 2, 4)
"""Most matrix instructions give a thread the scores of four neighbouring keys."""

Steps = Iterator[Input | Fact | Condition]


def has(*names: str) -> Expr:
    return any_of(field(f"inputs.{name}") != "" for name in names)


def any_of(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, terms)


def all_of(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, terms)


def is_fp8(dtype: str) -> Expr:
    return all_of(field(dtype) != name for name in FLOATS)


def element_bytes(tensor: str) -> Term:
    if (tensor := primal(tensor)) in MAIN:
        name = {"q": "dtype", "out": "out_dtype"}.get(tensor, "kv_dtype")
        return where(field(name) == "fp32", 4, where(is_fp8(name), 1, 2))
    size: Term = 1
    for dtype in OPTIONAL[tensor].dtypes:
        size = where(field(f"inputs.{tensor}") == dtype, stored_type(dtype).bytes, size)
    return size


IS_PAGED, IS_SPARSE = field("page_size") > 0, has("block_mask", "block_indices")

IS_INDEXED = IS_PAGED | has("cache_batch_idx")
PAGES = ceil_div(field("seqlen_k"), maximum(field("page_size"), 1))
PACKED_Q, PACKED_K = has("cu_seqlens_q"), has("cu_seqlens_k") & ~IS_PAGED
PACKED = dict.fromkeys(("q", "out", "lse"), PACKED_Q) | dict.fromkeys("kv", PACKED_K)
IS_BHSD = (field("layout") == "BHSD") & ~PACKED_Q & ~IS_PAGED
