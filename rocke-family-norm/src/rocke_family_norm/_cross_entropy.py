"""Cross-entropy against class indices: each row's loss, and then their sum or mean."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from rocke import ArgumentError, expr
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
    size,
    tiles,
    where,
    zeros,
)
from rocke.expr import Condition, ceil_div
from rocke.family import (
    Binding,
    DType,
    Flag,
    Float,
    In,
    Int,
    Option,
    Out,
    Scratch,
    Signature,
    Word,
    choice,
    family,
)
from rocke.parts import OnlineSoftmax
from rocke.plugin import Tensor as Array
from rocke.rows import FLOATS, Rows, RowTiling, positive

_BLOCK, _FEW = 2048, 8192
"""The rows whose losses a workgroup adds; and so few that a single one adds them all."""


class Classified(Signature):
    """What the loss and its gradient both take."""

    reduction = Word(("mean", "sum", "none"), help="mean, sum or none")
    ignore_index = Int(-100, help="A target that counts for nothing")
    label_smoothing = Float(0.0, at_least=0, at_most=1)
    smooths = Flag(label_smoothing > 0, hidden=True)
    is_consistent = Condition((smooths == 1) | (label_smoothing == 0), "smoothing needs smooths")
    logits = In("... col", dtypes=FLOATS, keyword="input")
    labels = In("...", dtypes=("int64", "int32"), keyword="target")
    weight = In("col", dtypes=FLOATS, optional=True, random=positive)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """As in torch, the classes are the second axis of an input that has several."""
        logits, labels = call.array("logits"), call.given.get("labels")
        if isinstance(labels, Array) and labels.dtype in (*FLOATS, "fp64", "float64"):
            raise ArgumentError(
                f"target is {labels.dtype}, but class probabilities are not supported; pass class "
                "indices, in int64 or int32"
            )
        if not logits.shape:
            raise ArgumentError("input has no axes; it needs one for the classes")
        call.tensors["logits"] = turned = classes_last(logits)
        call.sizes |= {"rows": turned.shape[:-1], "col": turned.shape[-1]}


def classes_last(array: Array) -> Array:
    shape, strides = array.shape, array.strides
    return array.view(*((*x[:1], *x[2:], *x[1:2]) for x in (shape, strides)))


def label_weight(label: Tile, weight: Tensor | None, ignore_index: Tile) -> Tile:
    """It is 0 for an ignored target, and NaN for one that is no class."""
    own = where(
        (label >= 0) & (label < size("col")), weight[label].to(f32) if weight else 1.0, math.nan
    )
    chosen: Tile = where(label == ignore_index, 0, own)
    return chosen


class CrossEntropyRequest(Classified, arguments="input target weight"):
    """Cross-entropy of logits against class indices."""

    return_statistics = Option(bool)
    out_dtype = DType(FLOATS, Classified.logits.dtype, option=True, help="Of the loss")
    losses = Out("...", dtype=out_dtype, optional=True, whole=True)
    loss = Out("", dtype=out_dtype, optional=True)
    statistics = Out("... 2", dtype="fp32", optional=True, whole=True)
    total_weight = Out("", dtype="fp32", optional=True)
    blocks = ceil_div(Classified.logits.size("rows"), _BLOCK)
    of_rows = Scratch("rows 2", whole=True)  # The losses, and the targets' weights
    of_blocks = Scratch("blocks 2", whole=True)
    has_loss = Condition(
        ((Classified.reduction == "none") == losses.is_given) & (losses.is_given != loss.is_given),
        "a reduction of 'none' gives losses, and any other gives loss",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        super().arrange(call)
        name, shape = ("losses", call.sizes["rows"])
        name, shape = (name, shape) if call.fields.get("reduction") == "none" else ("loss", ())
        call.result(name, shape, call.fields.get("out_dtype") or call.fields["dtype"])
        if call.given.get("return_statistics"):
            call.result("statistics", (*call.sizes["rows"], 2), "fp32")
            call.result("total_weight", (), "fp32")


class Tiling(RowTiling):
    """The last kernel `adds` the rows' losses, or else the sums of blocks of them."""

    adds = choice("blocks", "rows")


cross_entropy = family("cross_entropy", CrossEntropyRequest, Tiling, is_pure=True)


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
    for row, col in (rows := Rows(config)):
        scores, label = logits[row, col], labels[row]
        *_, own = OnlineSoftmax[Tile]().update(every := scores.filled(-math.inf).to(f32), "col")
        vector, place = divmod(label.to(i32) - col.start, config.vector)
        chosen = every.split("col", i=config.vector).take("i", place).take("col", vector)
        parts = [own.row_max, own.row_sum, chosen]
        if smooths:
            weights = weight[col].to(f32) if weight else full(1.0, col)
            parts += [weights.sum("col"), (_below(own.row_max, scores) * weights).sum("col")]
        row_max, row_sum, chosen, *sums = rows.reduce(tuple(parts), _merged)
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
            of_rows[row, 0], of_rows[row, 1] = loss, where(isnan(own_weight), 0, own_weight)
        if statistics:
            statistics[row, 0] = row_max
            statistics[row, 1] = where(label == ignore_index, 0, mass / row_sum)


@cross_entropy.kernel
def each_block(of_rows: Tensor, of_blocks: Tensor, adds: str, **others: Any) -> None:
    if adds == "blocks" and (others["loss"] or others["total_weight"]):
        row, both = grid(rows=_BLOCK), arange(i=2)
        of_blocks[row.start // _BLOCK, both] = of_rows[row, both].sum("rows")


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
    """Holds a row on the chip if it fits."""
    logits = problem.logits
    adds = expr.where(logits.size("rows") <= _FEW, "rows", "blocks")
    return Tiling(**vars(RowTiling.holding(logits.size("col"), logits.itemsize, target)), adds=adds)


def distribution(
    target: Any, col: int, weight: Any, ignore_index: int, label_smoothing: float
) -> tuple[Any, Any]:
    """For the references: each class's weight in each row's loss, and that of the row's target."""
    counts, weight = target[:, None] != ignore_index, np.ones(col) if weight is None else weight
    hot = (target[:, None] == np.arange(col)) * weight * counts
    return hot * (1 - label_smoothing) + counts * weight * label_smoothing / col, hot.sum(1)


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
    return (
        losses,
        loss,
        np.stack([row_max, shares.sum(1) / np.exp(lse - row_max)], 1),
        weights.sum(),
    )
