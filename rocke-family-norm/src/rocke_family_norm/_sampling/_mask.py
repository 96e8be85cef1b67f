"""Sets the logits that top-k, top-p or min-p rejects to -inf."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke.dsl import Tensor, full, grid, i32, where
from rocke.family import Config, In, Out, Scratch, family
from rocke_family_norm._sampling._filters import (
    FilteredRows,
    PerRow,
    groups_for,
    kept_by_sorting,
    shares,
)
from rocke_family_norm._sampling._search import Search
from rocke_family_norm._sampling._summary import Row, summarise


class MaskRequest(FilteredRows, arguments="logits k p"):
    """The logits, with -inf for those that min-p, top-k or top-p rejects."""

    logits = In("... col", dtype=FilteredRows.dtype)
    top_k = PerRow(int, keyword="k")
    top_p = PerRow(float, keyword="p", random=shares)
    groups = groups_for(FilteredRows.col, FilteredRows.has_top_k_or_p)
    cuts = Scratch("rows", vectors=False)
    first_ties = Scratch("rows", dtype=i32, vectors=False)
    out = Out("... col", dtype=FilteredRows.dtype, in_place=("logits",))


mask_logits = family("mask_logits", MaskRequest, is_pure=True)
mask_logits.kernel(summarise)


@mask_logits.kernel
def find_cuts(**given: Any) -> None:
    row = Row(grid("rows"), given, searches=bool(given["groups"]))
    top, masses = row.summary()
    search = Search(row, top)
    cut, first_tie = search.min_p_cut, full(0)
    if given["groups"] and search.has_top_k_or_p and top > -math.inf:
        cut, mass, target = search.run(masses.sum())
        # Top-p drops as many of the tokens at its cut as it can spare, from the first column on.
        if (spare := (mass - target) / search.weights(cut)) >= 1:
            first_tie = search.column_past(lambda x: where(x == cut, 1.0, 0.0), spare)
    given["cuts"][row.index], given["first_ties"][row.index] = cut, first_tie


@mask_logits.kernel
def mask(logits: Tensor, cuts: Tensor, first_ties: Tensor, out: Tensor, block: int) -> None:
    row, col = grid("rows", col=block)
    x, cut = logits[row, col], cuts[row]
    out[row, col] = where((x < cut) | ((x == cut) & (col < first_ties[row])), -math.inf, x)


@mask_logits.candidate
def by_bisection(problem: type[MaskRequest], target: Any) -> Config:
    """Searches the scores near each row's cut, and then masks the rows."""
    return Config()


@mask_logits.reference(
    cases=[
        MaskRequest(rows=3, col=77, inputs="min_p"),
        MaskRequest(rows=4, col=1000, dtype="fp32", inputs="top_k,top_p"),
    ]
)
def reference(logits: Any, **given: Any) -> Any:
    given |= {f"top_{name}": given[name] for name in "kp" if name in given}
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return np.where(kept_by_sorting(logits, weights, given, splits_ties=True), logits, -np.inf)
