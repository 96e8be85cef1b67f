"""Cross-entropy against class indices: each row's loss, and then their sum or mean."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from rocke import expr
from rocke.dsl import (
    Tensor,
    Tile,
    arange,
    f32,
    full,
    grid,
    i32,
    isnan,
    log,
    reduce,
    size,
    stack,
    tiles,
    where,
    zeros,
)
from rocke.expr import ceil_div
from rocke.family import (
    choice,
    family,
)
from rocke.parts import OnlineSoftmax
from rocke.rows import Rows, RowTiling, vector_of
from rocke_family_norm._cross_entropy._signature import BLOCK, CrossEntropyRequest
from rocke_family_norm._cross_entropy._targets import distribution, label_weight

_FEW = 8192
"""A single workgroup adds the losses of so many rows sooner than a further kernel would."""


class Tiling(RowTiling):
    """The last kernel `adds` the rows' losses, or else the sums of blocks of them."""

    adds = choice("blocks", "rows")


cross_entropy = family("cross_entropy", CrossEntropyRequest, Tiling, is_pure=True)


def _by_lanes(tile: Tile, config: Tiling) -> Tile:
    """With an axis for the threads along a row. `col` then counts each one's vectors."""
    return tile.split("col", lane=config.lanes, i=config.vector)


def _below(highest: Tile, scores: Tile) -> Tile:
    """How far they are below it. Hidden ones are infinitely far, even where all are hidden."""
    gap: Tile = where(highest == -math.inf, 0, highest) - scores
    return gap


def _merged(a: tuple[Tile, ...], b: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Of a maximum, its sum of exponentials, and the target's score.

    With smoothing, then come the sums of the weights, and of the weighted gaps below the maximum.
    """
    both = OnlineSoftmax(*a[:2]).merge(OnlineSoftmax(*b[:2]))
    sums = list(map(operator.add, a[2:], b[2:]))
    for part in (a, b) if len(sums) > 1 else ():
        sums[2] += where(part[0] == -math.inf, 0, both.row_max - part[0]) * part[3]
    return both.row_max, both.row_sum, *sums


@cross_entropy.kernel
def each_row(
    logits: Tensor, labels: Tensor, weight: Tensor | None, losses: Tensor | None,
    statistics: Tensor | None, total_weight: Tensor | None, of_rows: Tensor, ignore_index: Tile,
    label_smoothing: Tile, smooths: bool, config: Tiling,
) -> None:  # fmt: skip
    """Each thread keeps sums of its own, which meet only once the row has ended."""
    for row, col in (rows := Rows(config)):
        scores, label = logits[row, col].to(f32), labels[row]
        vectors = _by_lanes(scores.filled(-math.inf), config)
        *_, own = OnlineSoftmax[Tile]().update(vectors.merge("col", "i"), "col")
        step, place = divmod(label.to(i32) - col.start, config.lanes * config.vector)
        lane, place = divmod(place, config.vector)
        chosen = vectors.take("col", step).take("i", place)
        chosen = where(arange(lane=config.lanes) == lane, chosen, 0)
        parts = [own.row_max, own.row_sum, chosen]
        if smooths:
            weights = weight[col].to(f32) if weight else full(1.0, col)
            weights = _by_lanes(weights.filled(0), config)
            gaps = _below(own.row_max, _by_lanes(scores.filled(0), config))
            parts += [weights.sum("col", "i"), (gaps * weights).sum("col", "i")]
        parts = rows.reduce(tuple(parts), _merged)
        row_max, row_sum, chosen, *sums = reduce(parts, _merged, "lane", neutral=[0] * len(parts))
        mass = own_weight = label_weight(label, weight, ignore_index)
        loss = mass * (row_max - chosen + log(row_sum))
        if smooths:
            each = label_smoothing / size("col")
            spread = sums[1] + sums[0] * log(row_sum)
            loss = loss * (1 - label_smoothing) + spread * each
            mass = mass * (1 - label_smoothing) + sums[0] * each
        loss = where(label == ignore_index, 0, loss)
        if losses:
            losses[row] = loss
        if total_weight or not losses:  # A wild target spoils the loss, but not others' gradients.
            of_rows[row, arange(i=2)] = stack(i=(loss, where(isnan(own_weight), 0, own_weight)))
        if statistics:
            gain = where(label == ignore_index, 0, mass / row_sum)
            statistics[row, arange(i=2)] = stack(i=(row_max, gain))


@cross_entropy.kernel
def each_block(of_rows: Tensor, of_blocks: Tensor, adds: str, **others: Any) -> None:
    if adds == "blocks" and (others["loss"] or others["total_weight"]):
        row, both = grid(rows=BLOCK), arange(i=2)
        of_blocks[row.start // BLOCK, both] = of_rows[row, both].sum("rows")


@cross_entropy.kernel
def total(
    loss: Tensor | None, total_weight: Tensor | None, of_rows: Tensor, of_blocks: Tensor,
    reduction: str, adds: str,
) -> None:  # fmt: skip
    if loss or total_weight:
        terms, steps = (
            (of_rows, tiles(rows=_FEW // 2)) if adds == "rows" else (of_blocks, tiles(blocks=512))
        )
        sums = zeros(i=2)
        for part in steps:
            sums += terms[part, arange(i=2)].sum(part)
        losses, weights = sums.take("i", 0), sums.take("i", 1)
        if loss:
            loss[()] = losses / weights if reduction == "mean" else losses
        if total_weight:
            total_weight[()] = weights


@cross_entropy.candidate
def by_length(problem: type[CrossEntropyRequest], target: Any) -> Tiling:
    """A thread takes up to four steps along a row, or more along a long one, with no exchange."""
    length = problem.logits.size("col")
    vector = vector_of(length, problem.logits.itemsize)
    most = expr.where(vector > 1, 32, 16)
    lanes = Tiling.lanes.at_least(expr.maximum(ceil_div(length, 4 * most), 32 // vector))
    lanes = expr.minimum(lanes, 256)
    share = ceil_div(expr.maximum(length, 1), lanes * vector) * vector
    return Tiling(
        walk=expr.where(share > most, "streamed", "held"), threads=expr.maximum(lanes, 128),
        lanes=lanes, elements=(expr.minimum(share, most) + 3) // 4 * 4, vector=vector,
        registers=expr.where(problem.smooths == 1, 128, 64),
        adds=expr.where(problem.logits.size("rows") <= _FEW, "rows", "blocks"),
    )  # fmt: skip


@cross_entropy.reference(
    cases=[
        CrossEntropyRequest(
            rows=70, col=11, dtype="fp32", reduction="none", ignore_index=3, label_smoothing=0.25,
            labels_dtype="int32", inputs="weight:fp32,losses,statistics,total_weight",
        ),
        CrossEntropyRequest(rows=8, col=4096, dtype="bf16", inputs="loss"),
    ]
)  # fmt: skip
def reference(
    input: Any, target: Any, weight: Any, reduction: str, ignore_index: int, label_smoothing: float
) -> Any:
    shares, weights = distribution(target, input.shape[1], weight, ignore_index, label_smoothing)
    row_max, lse = input.max(1), np.logaddexp.reduce(input, 1)
    losses = (shares * (lse[:, None] - input)).sum(1)
    loss = losses.sum() / (weights.sum() if reduction == "mean" else 1)
    statistics = np.stack([row_max, shares.sum(1) / np.exp(lse - row_max)], 1)
    return losses, loss, statistics, weights.sum()
