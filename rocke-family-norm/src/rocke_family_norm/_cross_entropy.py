"""Cross-entropy against class indices: each row's loss, and then their sum or mean."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile, f32, full, grid, isfinite, log, size, tiles, where, zeros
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
    family,
)
from rocke.parts import OnlineSoftmax
from rocke.plugin import Tensor as Array
from rocke.rows import FLOATS, Rows, RowTiling, positive

_BLOCK = 2048
"""The rows whose losses one workgroup adds."""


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
    losses = Out("...", dtype=out_dtype, optional=True)
    loss = Out("", dtype=out_dtype, optional=True)
    statistics = Out("... 2", dtype="fp32", optional=True, whole=True)
    total_weight = Out("", dtype="fp32", optional=True)
    blocks = ceil_div(Classified.logits.size("rows"), _BLOCK)
    row_losses = Scratch("rows")
    block_losses = Scratch("blocks", whole=True)
    block_weights = Scratch("blocks", whole=True)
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


cross_entropy = family("cross_entropy", CrossEntropyRequest, RowTiling, is_pure=True)


def _merged(a: tuple[Tile, ...], b: tuple[Tile, ...]) -> tuple[Tile, ...]:
    both = OnlineSoftmax(*a[:2]).merge(OnlineSoftmax(*b[:2]))
    return both.row_max, both.row_sum, *map(operator.add, a[2:], b[2:])


@cross_entropy.kernel
def each_row(
    logits: Tensor, labels: Tensor, weight: Tensor | None, losses: Tensor | None,
    statistics: Tensor | None, row_losses: Tensor, ignore_index: Tile, label_smoothing: Tile,
    smooths: bool, config: RowTiling,
) -> None:  # fmt: skip
    for row, col in (rows := Rows(config)):
        scores, label = logits[row, col].to(f32), labels[row]
        chosen, own = logits[row, label].to(f32), OnlineSoftmax[Tile]().update(scores, "col")[2]
        parts = [own.row_max, own.row_sum]
        if smooths:  # Scores are summed from the target's, so that a common offset loses no bits.
            pivot = where(isfinite(chosen), chosen, 0)
            weights = weight[col].to(f32) if weight else full(1.0, col)
            parts += [((pivot - scores) * weights).sum("col"), weights.sum("col")]
        row_max, row_sum, *sums = rows.reduce(tuple(parts), _merged)
        mass = label_weight(label, weight, ignore_index)
        loss = mass * (row_max - chosen + log(row_sum))
        if smooths:
            each = label_smoothing / size("col")
            spread = sums[0] + sums[1] * (row_max - pivot + log(row_sum))
            loss = loss * (1 - label_smoothing) + spread * each
            mass = mass * (1 - label_smoothing) + sums[1] * each
        (losses or row_losses)[row] = where(label == ignore_index, 0, loss)
        if statistics:
            statistics[row, 0] = row_max
            statistics[row, 1] = where(label == ignore_index, 0, mass / row_sum)


@cross_entropy.kernel
def each_block(
    labels: Tensor, weight: Tensor | None, loss: Tensor | None, total_weight: Tensor | None,
    row_losses: Tensor, block_losses: Tensor, block_weights: Tensor, ignore_index: Tile,
) -> None:  # fmt: skip
    row = grid(rows=_BLOCK)
    if loss:
        block_losses[row.start // _BLOCK] = row_losses[row].sum()
    if loss or total_weight:
        weights = label_weight(labels[row], weight, ignore_index)
        block_weights[row.start // _BLOCK] = where(weights == weights, weights, 0).sum()


@cross_entropy.kernel
def total(
    loss: Tensor | None, total_weight: Tensor | None, block_losses: Tensor, block_weights: Tensor,
    reduction: str,
) -> None:  # fmt: skip
    if loss or total_weight:
        losses = weights = zeros()
        for block in tiles(blocks=512):
            losses += block_losses[block].sum() if loss else 0
            weights += block_weights[block].sum()
        if loss:
            loss[()] = losses / weights if reduction == "mean" else losses
        if total_weight:
            total_weight[()] = weights


@cross_entropy.candidate
def by_length(problem: type[CrossEntropyRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits."""
    return RowTiling.holding(problem.logits.size("col"), problem.logits.itemsize, target)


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
