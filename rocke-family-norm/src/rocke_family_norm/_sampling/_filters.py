"""What drawing and masking share on the host: the filters' signature, and their reference."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from rocke.dsl import i32
from rocke.expr import Condition, Expr, Term, ceil_div, where
from rocke.family import (
    Binding,
    Constant,
    DType,
    Float,
    In,
    Int,
    Scratch,
    Signature,
    Size,
    choice,
    read_float,
    read_integer,
)
from rocke.rows import FLOATS

GROUP = 32
"""The neighbouring columns whose maximum is kept, so that the search can pass over them."""

RUN = 4
"""The neighbouring columns that are listed together."""

_GROUPS = tuple(1 << bit for bit in range(5, 16))


class PerRow(In):
    """A parameter with a value for each row. A number in its place goes to `NAME_value`."""

    def __init__(self, number: type, *dtypes: str, axes: str = "...", **options: Any) -> None:
        dtypes = dtypes or (("int32", "int64") if number is int else ("fp32", "fp16", "bf16"))
        super().__init__(
            axes, dtypes=dtypes, optional=True, broadcast=True, vectors=False, **options
        )
        self.number = number


def shares(random: Any, shape: tuple[int, ...]) -> Any:
    """Values to test for a parameter from 0 to 1."""
    return random.uniform(0.01, 1, shape)


def groups_for(col: Expr, is_searched: Expr) -> Constant:
    """The tile that holds a row's groups. With 0 there is no search, and no memory for one."""
    enough = choice(*_GROUPS).at_least(ceil_div(col, GROUP))
    return Constant(where(is_searched, enough, 0), at_least=0, values=(0, *_GROUPS), hidden=True)


class FilteredRows(Signature):
    """The base of a signature with top-k, top-p and min-p."""

    rows = Size()
    col = Size(at_most=2**20)
    dtype = DType(FLOATS, help="Of the logits")
    top_k_value = Int(0, help="For all rows. 0 keeps every token")
    top_p_value = Float(1.0, help="For all rows")
    min_p_value = Float(0.0, help="For all rows")
    top_k = PerRow(int)
    top_p = PerRow(float, random=shares)
    min_p = PerRow(float, random=shares)
    has_top_k = top_k.is_given | ((top_k_value > 0) & (top_k_value < col))
    has_top_k_or_p = has_top_k | top_p.is_given | (top_p_value < 1)
    has_filter = has_top_k_or_p | min_p.is_given | (min_p_value > 0)

    _block: Term = where(col <= 1024, 256, where(col <= 16384, 1024, 4096))
    block = Constant(_block, values=(4096, 1024, 256), hidden=True)
    blocks = ceil_div(col, block)
    block_maxes = Scratch("rows blocks", whole=True)
    block_masses = Scratch("rows blocks", whole=True)
    groups = groups_for(col, has_filter)
    has_groups = Condition((groups == 0) | (groups * GROUP >= col), "groups is too few")
    group_maxes = Scratch("rows groups", whole=True)
    live_groups = Scratch("rows groups", dtype=i32, whole=True)
    place = blocks * block
    listed_scores = Scratch("rows place", whole=True)
    runs = place // RUN
    listed_columns = Scratch("rows runs", dtype=i32, whole=True)
    near = 2 * block
    near_scores = Scratch("rows near", whole=True)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        for name, tensor in cls.declared.tensors.items():
            if tensor.number and isinstance(call.given.get(name), numbers.Real):
                read = read_integer if tensor.number is int else read_float
                call.fields[f"{name}_value"] = read(tensor.keyword, call.given.pop(name))


def of_rows(name: str, given: dict[str, Any]) -> Any:
    """For a reference, that parameter as a column."""
    return np.reshape(given.get(name, given[f"{name}_value"]), (-1, 1))


def kept_by_sorting(
    scores: Any, weights: Any, given: dict[str, Any], *, splits_ties: bool, joint: bool = False
) -> Any:
    """The reference: which tokens pass the filters. A row's greatest weight is 1."""
    k, p, min_p = (of_rows(name, given) for name in ("top_k", "top_p", "min_p"))
    order = np.argsort(scores, 1, kind="stable")[:, ::-1]
    scores, weights = (np.take_along_axis(x, order, 1) for x in (scores, weights))
    rank = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    first_equal = np.maximum.accumulate(np.where(scores == np.roll(scores, 1, 1), 0, rank), 1)
    kept = ((first_equal < k) | (k <= 0)) & (weights >= np.minimum(min_p, 1))
    ahead = rank if splits_ties else first_equal
    above = np.take_along_axis(weights.cumsum(1) - weights, ahead, 1)
    total = (weights * (kept | joint)).sum(1, keepdims=True)
    kept &= (above < p * total) | (ahead == 0) | (p >= 1)
    return np.take_along_axis(kept, np.argsort(order, 1), 1)
