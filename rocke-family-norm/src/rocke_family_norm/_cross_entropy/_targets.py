"""What the loss and its gradient share: their arguments, and the weight of a target."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import (
    Tensor,
    Tile,
    f32,
    size,
    where,
)
from rocke.expr import Condition
from rocke.family import (
    Binding,
    Flag,
    Float,
    In,
    Int,
    Signature,
    Word,
)
from rocke.plugin import Tensor as Array
from rocke.rows import FLOATS, positive


class Classified(Signature):
    """What the loss and its gradient both take."""

    reduction = Word(("mean", "sum", "none"), help="mean, sum or none")
    ignore_index = Int(-100, help="A target that counts for nothing")
    label_smoothing = Float(0.0, at_least=0, at_most=1)
    smooths = Flag(label_smoothing > 0, hidden=True)
    is_consistent = Condition((smooths == 1) | (label_smoothing == 0), "smoothing needs smooths")
    logits = In("... col", dtypes=FLOATS, keyword="input")
    labels = In("...", dtypes=("int64", "int32"), keyword="target", vectors=False)
    weight = In("col", dtypes=FLOATS, optional=True, random=positive)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """As in torch, the classes are the second axis of an input that has several."""
        logits, labels = call.array("logits"), call.given.get("labels")
        if isinstance(labels, Array) and labels.dtype in (*FLOATS, "fp64"):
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


def distribution(
    target: Any, col: int, weight: Any, ignore_index: int, label_smoothing: float
) -> tuple[Any, Any]:
    """For the references: each class's weight in each row's loss, and that of the row's target."""
    counts, weight = target[:, None] != ignore_index, np.ones(col) if weight is None else weight
    hot = (target[:, None] == np.arange(col)) * weight * counts
    return hot * (1 - label_smoothing) + counts * weight * label_smoothing / col, hot.sum(1)
