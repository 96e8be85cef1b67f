"""Draws a token from each row: the first at which the sum of weights passes a random share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tile, arange, grid, i64, philox, u32, where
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
    logits = In("*sources col", dtype=FilteredRows.dtype)
    indices = In("...", dtype=index_dtype, optional=True, random=lambda r, n: r.integers(0, 2, n))
    temperature = PerRow(float, random=shares)
    seed = PerRow(int, "int64", "uint64")
    offset = PerRow(int, "int64", "uint64")
    tokens = Out("...", dtype=index_dtype)
    has_tokens = Condition(FilteredRows.col > 0, "a row has no token to draw")
    has_rows = Condition(
        indices.is_given | (sources == FilteredRows.rows),
        "sources is {sources}, but rows is {rows}; pass indices",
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
        if "indices" not in call.given:
            call.sizes["rows"] = shape[:-1]
        if "seed" in call.given and "row_step" not in call.fields:
            call.fields["row_step"] = 1 if call.array("seed").size == 1 else 0


sample = family("sample", SampleRequest, is_pure=True)
sample.kernel(summarise)


def _share(row: Row) -> Tile:
    """A uniform number in [0, 1), or 0 for a greedy row."""
    key, counter = (row.parameter(name).to(i64) for name in ("seed", "offset"))
    words = key, key >> 32, counter, counter >> 32, row.index * row.given.row_step
    bits = philox(*(word.to(u32) for word in words), 0)[0]
    return where(row.is_greedy, 0, (bits >> 8) * 2.0**-24)


@sample.kernel
def draw(**given: Any) -> None:
    row = Row(grid("rows"), given, searches=bool(given["groups"]))
    top, masses = row.summary()
    search, share = Search(row, top), where(top > -math.inf, _share(row), 0)
    if given["groups"] and search.has_filter and not row.is_greedy and top > -math.inf:
        cut, mass, _ = search.run(masses.sum(), joint=given["joint"])
        token = search.column_past(lambda x: where(x >= cut, search.weights(x), 0), share * mass)
    else:
        block = first_past(masses, "blocks", amount := share * masses.sum())
        amount -= where(arange(blocks=masses.shape["blocks"]) < block, masses, 0).sum()
        weights = search.weights(row.block_scores(block))
        token = block * given["block"] + first_past(weights, "col", amount)
    given["tokens"][row.index] = token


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
    top, temperature = scores.max(1, keepdims=True), of_rows("temperature", given)
    if from_probs:
        weights = scores.clip(0) / top
    else:
        weights = np.exp((scores - top) / np.maximum(temperature, 1e-200))
    sums = weights * kept_by_sorting(scores, weights, given, splits_ties=False, joint=joint)
    sums = sums.cumsum(1)
    key, counter, number = of_rows("seed", given), of_rows("offset", given), np.c_[: len(scores)]
    bits = numpy_random.philox(key, key >> 32, counter, counter >> 32, number * row_step, 0)[0]
    return (sums > (bits >> 8) * 2.0**-24 * (temperature > 0) * sums[:, -1:]).argmax(1)
