"""Softmax and log-softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, exp, f32, log, maximum, where
from rocke.family import Binding, DType, Flag, In, Option, Out, Signature, family, read_integer
from rocke.rows import FLOATS, Rows, RowTiling


def bind_along_dim(call: Binding, *inputs: str) -> None:
    """Binds those inputs, which have one shape, and `out`, with the option `dim` as their `col`."""
    shape = call.array(inputs[0]).shape
    rank = max(len(shape), 1)
    dim = read_integer("dim", call.given.get("dim", -1), -rank, rank - 1) % rank
    for name in inputs:
        call.tensors[name] = call.shaped(name, *shape)
    if "out" in call.given:
        call.array("out")
    call.result("out", shape, call.fields.get("out_dtype") or call.fields["dtype"])
    for name, array in call.tensors.items():
        axes = list(zip(array.shape, array.strides, strict=True)) or [(1, 0)]
        axes.append(axes.pop(dim))
        call.tensors[name] = array.view(*zip(*axes, strict=True))
    *rows, col = call.tensors["out"].shape
    call.sizes |= {"rows": tuple(rows), "col": col}


class SoftmaxRequest(Signature):
    """Softmax and log-softmax along the last axis."""

    x = In("... col", dtypes=FLOATS)
    dim = Option(int)
    logarithm = Flag(False, help="Give the log-softmax")
    out_dtype = DType(FLOATS, x.dtype, option=True, help="Of the result")
    out = Out("... col", dtype=out_dtype, in_place=("x",))

    @classmethod
    def arrange(cls, call: Binding) -> None:
        bind_along_dim(call, "x")


softmax = family("softmax", SoftmaxRequest, RowTiling, is_pure=True)


def _shift(highest: Tile) -> Tile:
    """What to subtract from scores, so that a tile of hidden ones has weights of 0."""
    return where(highest == -math.inf, 0, highest)


def _merged(a: tuple[Tile, Tile], b: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
    shift = _shift(row_max := maximum(a[0], b[0]))
    return row_max, a[1] * exp(a[0] - shift) + b[1] * exp(b[0] - shift)


def exponentials(rows: Rows, scores: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    """`exp(scores - own_max)` and this tile's `own_max`; and the row's maximum and sum."""
    scores = scores.filled(-math.inf)
    own_max = scores.max("col")
    weights = exp(scores - _shift(own_max))
    row_max, row_sum = rows.reduce((own_max, weights.sum("col")), _merged)
    return weights, own_max, row_max, row_sum


@softmax.kernel
def kernel(x: Tensor, out: Tensor, logarithm: bool, config: RowTiling) -> None:
    for row, col in (rows := Rows(config)):
        scores = x[row, col].to(f32)
        weights, own_max, row_max, row_sum = exponentials(rows, scores)
        if logarithm:
            out[row, col] = scores - row_max - log(row_sum)
        else:
            out[row, col] = weights * (exp(own_max - row_max) / row_sum)


@softmax.candidate
def by_length(problem: type[SoftmaxRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits."""
    return RowTiling.holding(problem.col, problem.x.itemsize, target, is_lean=~problem.logarithm)


@softmax.reference(
    cases=[
        SoftmaxRequest(rows=70, col=5, dtype="fp32"),
        SoftmaxRequest(rows=2, col=20_002, logarithm=True, out_dtype="fp32"),
        SoftmaxRequest(rows=1, col=140_000, dtype="bf16"),
        SoftmaxRequest(rows=8, col=4096, dtype="bf16"),
    ]
)
def reference(x: Any, logarithm: bool) -> Any:
    logarithms = x - np.logaddexp.reduce(x, 1, keepdims=True)
    return logarithms if logarithm else np.exp(logarithms)
