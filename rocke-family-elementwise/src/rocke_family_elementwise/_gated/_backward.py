"""The gradients of a gated activation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke.dsl import Tensor, Tile, erf, exp, f32, sigmoid, stack, where
from rocke.expr import Condition
from rocke.expr import where as choose
from rocke.family import Binding, In, Out, Signature, family
from rocke.rows import FLOATS, Rows, RowTiling
from rocke_family_elementwise._gated import _common as common


class GatedBackwardRequest(Signature, arguments="grad x up"):
    """The gradients of a gated activation's operands, from that of its result."""

    grad = In("... col", dtypes=FLOATS)
    up = In("... col", dtype=grad.dtype, optional=True)
    options = common.options(up.is_given)
    width = choose(up.is_given, grad.size("col"), 2 * grad.size("col"))
    x = In("... width", dtype=grad.dtype)
    grad_x = Out("... width", dtype=grad.dtype, whole=True)
    grad_up = Out("... col", dtype=grad.dtype, optional=True)
    has_both = Condition(up.is_given == grad_up.is_given, "grad_up goes with up, so pass both")

    @classmethod
    def arrange(cls, call: Binding) -> None:
        common.place_operands(call)
        if "up" in call.given:
            call.result("grad_up", (up := call.place("up")).shape, up.dtype)


gated_backward = family("gated_activation_backward", GatedBackwardRequest, RowTiling, is_pure=True)


def _slope(gate: Tile, /, *, activation: str, alpha: Tile, threshold: Tile, **_: Any) -> Any:
    """The activation's derivative."""
    if activation == "relu":
        return (~(gate <= threshold)).to(f32)
    if activation == "gelu":
        return (1 + erf(gate * 0.5**0.5)) * 0.5 + gate * exp(gate * gate * -0.5) * math.tau**-0.5
    if activation == "silu":
        share = common.sigmoid_of(gate, alpha)
        return share * (1 + alpha * gate * (1 - share))
    scale, cubic = (8 / math.pi) ** 0.5, 0.044715 * gate * gate
    share = sigmoid(scale * gate * (1 + cubic))
    return share + share * (1 - share) * gate * scale * (1 + 3 * cubic)


@gated_backward.kernel
def kernel(
    grad: Tensor, x: Tensor, up: Tensor | None, grad_x: Tensor, grad_up: Tensor | None, order: str,
    config: RowTiling, **others: Any,
) -> None:  # fmt: skip
    for row, col in Rows(config):
        d_out, given = grad[row, col].to(f32), common.load_operands(x, up, row, col, order, config)
        gate, factor = common.limited(*given, **others)
        d_gate = d_out * factor * _slope(gate, **others)
        d_up = d_out * common.activated(gate, **others)
        if others["has_limit"]:
            d_gate = where(given[0] <= others["limit"], d_gate, 0)
            d_up = where(abs(given[1]) <= others["limit"], d_up, 0)
        if grad_up:
            grad_x[row, col], grad_up[row, col] = d_gate, d_up
        elif order == "interleaved":
            pairs = stack(i=(d_gate, d_up)).merge("col", "i")
            grad_x[row, common.pairs_of(col)] = common.in_pairs(pairs, config)
        else:
            first, second = common.halves_of(col, order)
            grad_x[row, first], grad_x[row, second] = d_gate, d_up


@gated_backward.candidate
def in_tiles(problem: type[GatedBackwardRequest], target: Any) -> RowTiling:
    """Gives each tile of a row a workgroup of its own."""
    return RowTiling.tiling(problem.col, problem.x.itemsize)


@gated_backward.reference(
    cases=[
        GatedBackwardRequest(
            rows=5, col=33, dtype="fp32", activation="gelu_tanh", inputs="up,grad_up"
        ),
        GatedBackwardRequest(rows=3, col=1000, order="interleaved", alpha=1.702, beta=1, limit=1.3),
        GatedBackwardRequest(rows=8, col=4096, dtype="bf16"),
    ]
)  # fmt: skip
def reference(grad: Any, x: Any, order: str, up: Any = None, **others: Any) -> Any:
    """By central differences, so that it shares no derivative with the kernel."""
    grads, step = (np.empty_like(x), None if up is None else np.empty_like(up)), 2.0**-20
    gate, factor = common.exact_operands(x, up, order)
    for into, (a, b) in zip(common.exact_operands(*grads, order), np.eye(2) * step, strict=True):
        above, below = (common.exact(gate + n * a, factor + n * b, **others) for n in (1, -1))
        into[...] = grad * (above - below) / (2 * step)
    return grads
