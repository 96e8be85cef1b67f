"""The gradient of softmax and log-softmax."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.dsl import Tensor, exp, f32
from rocke.family import Binding, Flag, In, Option, Out, Signature, family
from rocke.rows import FLOATS, Rows, RowTiling
from rocke_family_norm._softmax import bind_along_dim


class SoftmaxBackwardRequest(Signature):
    """The gradient of softmax or log-softmax, from its result."""

    grad = In("... col", dtypes=FLOATS)
    result = In("... col", dtype=grad.dtype)
    dim = Option(int)
    logarithm = Flag(False, help="The result is the log-softmax")
    out = Out("... col", dtype=grad.dtype, in_place=("grad",))

    @classmethod
    def arrange(cls, call: Binding) -> None:
        bind_along_dim(call, "grad", "result")


softmax_backward = family("softmax_backward", SoftmaxBackwardRequest, RowTiling, is_pure=True)


@softmax_backward.kernel
def kernel(grad: Tensor, result: Tensor, out: Tensor, logarithm: bool, config: RowTiling) -> None:
    for row, col in (rows := Rows(config)):
        g, y = grad[row, col].to(f32), result[row, col].to(f32)
        out[row, col] = g - exp(y) * rows.sum(g) if logarithm else y * (g - rows.sum(g * y))


@softmax_backward.candidate
def by_length(problem: type[SoftmaxBackwardRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits."""
    return RowTiling.holding(problem.col, problem.grad.itemsize, target)


@softmax_backward.reference(
    cases=[
        SoftmaxBackwardRequest(rows=70, col=5, dtype="fp32", logarithm=True),
        SoftmaxBackwardRequest(rows=2, col=12_000, dtype="bf16"),
    ]
)
def reference(grad: Any, result: Any, logarithm: bool) -> Any:
    if logarithm:
        return grad - np.exp(result) * grad.sum(1, keepdims=True)
    return result * (grad - (grad * result).sum(1, keepdims=True))
