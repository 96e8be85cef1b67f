"""The gradient of cross-entropy, from the statistics that the forward pass saved."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, exp, f32, i32, size, where
from rocke.expr import Condition
from rocke.family import Binding, In, Out, family
from rocke.rows import FLOATS, Rows, RowTiling, positive
from rocke_family_norm._cross_entropy._targets import (
    Classified,
    classes_last,
    distribution,
    label_weight,
)


class CrossEntropyBackwardRequest(Classified, arguments="input target"):
    """The gradient of cross-entropy with respect to its logits."""

    grad_output = In("...", dtypes=FLOATS, broadcast=True, vectors=False)
    statistics = In("... 2", dtype="fp32", random=positive, vectors=False)
    total_weight = In("", dtype="fp32", optional=True, random=positive)
    has_total = Condition(
        total_weight.is_given == (Classified.reduction == "mean"),
        "a mean takes total_weight, and no other reduction does",
    )
    out = Out("... col", dtype=Classified.logits.dtype, in_place=("logits",))

    @classmethod
    def arrange(cls, call: Binding) -> None:
        super().arrange(call)
        if call.fields.get("reduction", "mean") != "mean":
            call.given.pop("total_weight", None)
        logits = call.array("logits")
        call.tensors["out"] = classes_last(call.result("out", logits.shape, logits.dtype))


cross_entropy_backward = family(
    "cross_entropy_backward", CrossEntropyBackwardRequest, RowTiling, is_pure=True
)


@cross_entropy_backward.kernel
def kernel(
    logits: Tensor, labels: Tensor, weight: Tensor | None, grad_output: Tensor, statistics: Tensor,
    total_weight: Tile, out: Tensor, reduction: str, ignore_index: Tile, label_smoothing: Tile,
    smooths: bool, config: RowTiling,
) -> None:  # fmt: skip
    for row, col in Rows(config):
        label, gain = labels[row], grad_output[row].to(f32)
        gain = gain / total_weight if reduction == "mean" else gain
        mass = label_weight(label, weight, ignore_index) * (1 - label_smoothing)
        grad = exp(logits[row, col].to(f32) - statistics[row, 0]) * statistics[row, 1]
        grad -= where(col == label.to(i32), mass, 0)
        if smooths:
            grad -= label_smoothing / size("col") * (weight[col] if weight else 1)
        out[row, col] = where(label == ignore_index, 0, grad * gain)


@cross_entropy_backward.candidate
def tiled(problem: type[CrossEntropyBackwardRequest], target: Any) -> RowTiling:
    """Each tile has a workgroup of its own."""
    return RowTiling.tiling(problem.logits.size("col"), problem.logits.itemsize, elements=32)


@cross_entropy_backward.reference(
    cases=[
        CrossEntropyBackwardRequest(
            rows=70, col=11, dtype="fp32", reduction="none", ignore_index=3, label_smoothing=0.25,
            inputs="weight:bf16",
        ),
        CrossEntropyBackwardRequest(rows=8, col=4096, dtype="bf16", inputs="total_weight"),
    ]
)  # fmt: skip
def reference(
    input: Any, target: Any, weight: Any, grad_output: Any, statistics: Any, total_weight: Any,
    reduction: str, ignore_index: int, label_smoothing: float,
) -> Any:  # fmt: skip
    shares, _ = distribution(target, input.shape[1], weight, ignore_index, label_smoothing)
    gain = grad_output * (target != ignore_index) / (total_weight if reduction == "mean" else 1)
    return (np.exp(input - statistics[:, :1]) * statistics[:, 1:] - shares) * gain[:, None]
