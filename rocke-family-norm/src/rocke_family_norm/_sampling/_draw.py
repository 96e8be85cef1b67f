"""Draws a token from each row: the first at which the sum of weights passes a random share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile, arange, full, grid, i32, i64, philox, u32, where
from rocke.expr import Condition
from rocke.family import Binding, Config, DType, Flag, Float, In, Int, Out, Size, family
from rocke.lang import numpy_random
from rocke_family_norm._sampling._filters import (
    FilteredRows,
    PerRow,
    kept_by_sorting,
    of_rows,
    shares,
)
from rocke_family_norm._sampling._search import Search, first_past
from rocke_family_norm._sampling._summary import Row, summarise

_LIKELY, _ATTEMPTS = 0.75, 4
"""With only a top-p, and one as high as that, so many draws from the whole row are tried first."""


class SampleRequest(FilteredRows, arguments="logits"):
    """A token from each row, with a temperature, min-p, top-k and top-p."""

    from_probs = Flag(False, help="The rows are probabilities, and take no temperature")
    joint = Flag(False, help="Top-p counts the whole row, and not just what the others keep")
    temperature_value = Float(1.0, at_least=0, help="For all rows. 0 is greedy")
    seed_value = Int(0, help="For all rows")
    offset_value = Int(0, help="For all rows")
    row_step = Int(1, at_least=0, at_most=1, help="With 0, a row's number is no part of its draw")
    index_dtype = DType(("int32", "int64"), help="Of the indices and the tokens")
    sources = Size(FilteredRows.rows, help="The rows of the logits, if there are indices")
    thresholds = Size(sources, help="Of top_k and top_p: one for each source, or else each token")
    top_k = PerRow(int, axes="*thresholds")
    top_p = PerRow(float, axes="*thresholds", random=shares)
    logits = In("*sources col", dtype=FilteredRows.dtype)
    indices = In(
        "...",
        dtype=index_dtype,
        optional=True,
        random=lambda r, n: r.integers(0, 2, n),
        vectors=False,
    )
    temperature = PerRow(float, random=shares)
    seed = PerRow(int, "int64", "uint64")
    offset = PerRow(int, "int64", "uint64")
    tokens = Out("...", dtype=index_dtype, vectors=False)
    has_tokens = Condition(FilteredRows.col > 0, "a row has no token to draw")
    has_rows = Condition(
        indices.is_given | (sources == FilteredRows.rows),
        "sources is {sources}, but rows is {rows}; pass indices",
    )
    has_thresholds = Condition(
        (thresholds == sources) | (thresholds == FilteredRows.rows),
        "thresholds is {thresholds}, but there are {sources} sources and {rows} rows",
    )
    has_no_temperature = Condition(
        (from_probs == 0) | (~temperature.is_given & (temperature_value == 1)),
        "probabilities take no temperature",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        super().arrange(call)
        if (temperature := call.fields.get("temperature_value", 0)) < 0:
            raise ArgumentError(f"temperature is {temperature}; it must be at least 0")
        try:
            shape = call.place("logits").shape
        except ArgumentError as error:
            name = "probs" if call.fields.get("from_probs") else "logits"
            raise ArgumentError(str(error).replace("logits", name)) from None
        call.sizes["thresholds"] = lead = shape[:-1]
        if "indices" not in call.given:
            call.sizes["rows"] = lead
        elif math.prod(tokens := call.place("indices").shape) != math.prod(lead):
            own = (call.array(name).shape for name in ("top_k", "top_p") if name in call.given)
            call.sizes["thresholds"] = tokens if any(x == tokens for x in own) else lead
        if "seed" in call.given and "row_step" not in call.fields:
            call.fields["row_step"] = 1 if call.array("seed").size == 1 else 0


sample = family("sample", SampleRequest, is_pure=True)
sample.kernel(summarise)


def _share(row: Row, attempt: Tile | int) -> Tile:
    """A uniform number in [0, 1)."""
    key, counter = (row.parameter(name).to(i64) for name in ("seed", "offset"))
    words = key, key >> 32, counter, counter >> 32, row.index * row.given.row_step, full(attempt)
    share: Tile = (philox(*(word.to(u32) for word in words))[0] >> 8) * 2.0**-24
    return share


def _unfiltered(row: Row, top: Tile, masses: Tile, amount: Tile) -> Tile:
    """The token at which the whole row's weights pass `amount`: first its block, then in that."""
    block = first_past(masses, "blocks", amount)
    amount -= where(arange(blocks=masses.shape["blocks"]) < block, masses, 0).sum()
    weights = row.weights(row.block_scores(block), top)
    token: Tile = block * row.given.block + first_past(weights, "col", amount)
    return token


@sample.kernel
def draw(groups: int, joint: bool, tokens: Tensor, **others: Any) -> None:
    row = Row(grid("rows"), {"groups": groups, **others}, searches=groups > 0)
    top, masses = row.summary()
    search, whole_mass = Search(row, top), masses.sum()
    is_random = ~row.is_greedy & (top > -math.inf)
    is_filtered = is_random & search.has_filter if groups else full(False)
    # Most draws from the whole row pass a high top-p, and to check one is cheaper than to search.
    tries = is_filtered & search.has_only_top_p & (search.top_p >= _LIKELY)
    token, is_done = full(0), False
    for attempt in range(is_filtered.to(i32), where(tries, 1 + _ATTEMPTS, 1)):
        share = where(is_random, _share(row, attempt), 0)
        token, is_done = _unfiltered(row, top, masses, share * whole_mass), True
        if groups and tries:
            is_done = row.mass_above(row.scores(token), top) < search.top_p * whole_mass
        if is_done:
            break
    if groups and not is_done:
        cut, mass, _ = search.run(whole_mass, joint=joint)
        amount = _share(row, 0) * mass
        token = search.column_past(lambda x: where(x >= cut, search.weights(x), 0), amount)
    tokens[row.index] = token


@sample.candidate
def by_bisection(problem: type[SampleRequest], target: Any) -> Config:
    """Reads the rows once, and searches the scores near each one's cut."""
    return Config()


@sample.reference(
    cases=[
        SampleRequest(
            rows=5, sources=2, col=77, from_probs=True, index_dtype="int64", inputs="indices,seed",
        ),
        SampleRequest(rows=2, col=20_000, dtype="fp32", top_k_value=50, top_p_value=0.9),
    ]
)  # fmt: skip
def reference(logits: Any, from_probs: bool, joint: bool, row_step: int, **given: Any) -> Any:
    scores = logits[given["indices"]] if "indices" in given else logits
    for name in {"top_k", "top_p"} & given.keys() if "indices" in given else ():
        given[name] = given[name][given["indices"] if len(given[name]) == len(logits) else ...]
    top, temperature = scores.max(1, keepdims=True), of_rows("temperature", given)
    if from_probs:
        weights = scores.clip(0) / top
    else:
        weights = np.exp((scores - top) / np.maximum(temperature, 1e-200))
    kept = kept_by_sorting(scores, weights, given, splits_ties=False, joint=joint)
    k, p, min_p = (of_rows(name, given) for name in ("top_k", "top_p", "min_p"))
    tries = ((k <= 0) | (k >= scores.shape[1])) & (min_p <= 0) & (p >= _LIKELY) & (p < 1)
    key, counter = of_rows("seed", given), of_rows("offset", given)
    words = key, key >> 32, counter, counter >> 32, np.c_[: len(scores)] * row_step

    def drawn(sums: Any, attempt: int) -> Any:
        share = (numpy_random.philox(*words, attempt)[0] >> 8) * 2.0**-24 * (temperature > 0)
        return (sums > share * sums[:, -1:]).argmax(1, keepdims=True)

    tokens = drawn((weights * kept).cumsum(1), 0)
    for attempt in range(_ATTEMPTS, 0, -1):
        tried = drawn(weights.cumsum(1), attempt)
        tokens = np.where(tries & np.take_along_axis(kept, tried, 1), tried, tokens)
    return tokens[:, 0]
