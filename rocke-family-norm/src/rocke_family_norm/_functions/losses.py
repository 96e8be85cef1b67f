"""Cross-entropy and its gradient, with torch's arguments."""

from __future__ import annotations

import rocke
from rocke.family import ArrayLike, DTypeLike


def cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None,
    size_average: bool | None = None, ignore_index: int = -100, reduce: bool | None = None,
    reduction: str = "mean", label_smoothing: float = 0.0,
    *, out_dtype: DTypeLike | None = None, return_statistics: bool = False, arch: str | None = None,
) -> ArrayLike | tuple[ArrayLike, ...]:  # fmt: skip
    """`-weight[target] * log_softmax(input)[target]`, as torch's `cross_entropy` has it.

    Args:
        input: Logits of `[C]`, `[N, C]` or `[N, C, ...]`, in fp16, bf16 or fp32.
        target: Class indices in int64 or int32, with the input's other axes. One that is neither a
            class nor `ignore_index` has a loss of NaN. Probabilities are refused.
        weight: `[C]`, in any of the input's three types.
        size_average, reduce: torch has deprecated these, and they are refused.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the targets' total weight.
        label_smoothing: The share of each target that is spread evenly over the classes.
        out_dtype: Of the loss. By default it is the input's.
        return_statistics: Give `(loss, statistics, total_weight)`, for `cross_entropy_backward`.
    """
    if size_average is not None or reduce is not None:
        raise rocke.ArgumentError("size_average and reduce are not supported; pass reduction")
    return rocke.run(
        "cross_entropy", input, target, weight, ignore_index=ignore_index, reduction=reduction,
        label_smoothing=label_smoothing, out_dtype=out_dtype, return_statistics=return_statistics,
        arch=arch,
    )  # fmt: skip


def cross_entropy_backward(
    grad_output: ArrayLike, input: ArrayLike, target: ArrayLike, statistics: ArrayLike,
    total_weight: ArrayLike, weight: ArrayLike | None = None,
    *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0,
    out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """The gradient of `cross_entropy` with respect to `input`, in its shape and type.

    Args:
        grad_output: The gradient of the loss, in its shape.
        statistics, total_weight: What `cross_entropy` saved. Pass the rest as it got them.
        out: Where to write. With `out=input`, the gradient replaces the logits.
    """
    return rocke.run(
        "cross_entropy_backward", input, target, weight=weight, grad_output=grad_output,
        statistics=statistics, total_weight=total_weight, ignore_index=ignore_index,
        reduction=reduction, label_smoothing=label_smoothing, out=out, arch=arch,
    )  # fmt: skip
