"""What both passes of a gated activation share: its options, where its operands lie, its value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import (
    Range,
    Tensor,
    Tile,
    arange,
    clamp,
    current_target,
    exp2,
    f32,
    reciprocal,
    size,
    where,
)
from rocke.expr import Condition
from rocke.expr import where as choose
from rocke.family import Binding, Flag, Float, Word
from rocke.layout import Layout, Point
from rocke.parts import ACTIVATIONS
from rocke.rows import RowTiling


def options(has_up: Any) -> tuple[Any, ...]:
    """The fields of `activation(min(gate, limit)) * (clamp(up, -limit, limit) + beta)`."""
    activation = Word(("silu", "gelu", "gelu_tanh", "relu")).named("activation")
    order = Word(("gate_up", "up_gate", "interleaved"), help="Of the two in x").named("order")
    alpha = Float(1.0, help="SiLU is gate * sigmoid(alpha * gate)").named("alpha")
    threshold = Float(0.0, help="ReLU is 0 up to this").named("threshold")
    beta = Float(0.0, help="Is added to the up projection").named("beta")
    limit = Float(0.0, at_least=0, help="Of both operands; 0 is none").named("limit")
    has_limit = Flag(choose(limit > 0, 1, 0), hidden=True).named("has_limit")
    return (
        *(activation, order, alpha, threshold, beta, limit, has_limit),
        Condition((has_limit == 1) == (limit > 0), "has_limit must say whether there is a limit"),
        Condition((alpha == 1) | (activation == "silu"), "alpha is for silu, not {activation}"),
        Condition(
            (threshold == 0) | (activation == "relu"), "threshold is for relu, not {activation}"
        ),
        Condition(
            (order == "gate_up") | ~has_up, "the order {order} is for one tensor, so not with up"
        ),
    )


def place_operands(call: Binding) -> None:
    """Binds `x`, and finds `col` from it."""
    if not call.array("x").shape:
        raise ArgumentError("x has no axes; pass an array of at least one")
    width = call.place("x").shape[-1]
    if "up" not in call.given and width % 2:
        raise ArgumentError(
            f"x has {width} along its last axis; it must be even, to have two halves"
        )
    call.sizes["col"] = width if "up" in call.given else width // 2


def pairs_of(col: Range) -> Tile:
    """The indices of both operands of those columns, where they are interleaved."""
    indices: Tile = arange(col=2 * col.size) + 2 * col.start
    return indices


def in_pairs(tile: Tile, config: RowTiling) -> Tile:
    """The tile of interleaved operands, with each pair in the thread that has its column."""
    own = config.layout(current_target())
    register, lane, wave = (
        [Point(**{**at, "col": 2 * at["col"]}) for at in bases]
        for bases in (own.register, own.lane, own.wave)
    )
    return tile.in_layout(Layout(tile.shape, [Point(col=1), *register], lane, wave))


def halves_of(col: Range, order: str) -> tuple[Tile, Tile]:
    """The indices of the gate and of the up projection, where each is a half of a row."""
    return (col, col + size("col")) if order == "gate_up" else (col + size("col"), col)


def load_operands(
    x: Tensor, up: Tensor | None, row: Range, col: Range, order: str, config: RowTiling
) -> tuple[Tile, Tile]:
    """The gate and the up projection, in fp32."""
    if up:
        return x[row, col].to(f32), up[row, col].to(f32)
    if order != "interleaved":
        first, second = (x[row, half].to(f32) for half in halves_of(col, order))
        return first, second
    pairs = in_pairs(x[row, pairs_of(col)], config).to(f32).split("col", i=2)
    return pairs.take("i", 0), pairs.take("i", 1)


def limited(
    gate: Tile, up: Tile, /, *, has_limit: bool, limit: Tile, beta: Tile, **_: Any
) -> tuple[Tile, Tile]:
    """What is activated, and what multiplies that. Subtracting keeps the sign of a zero."""
    if has_limit:
        gate, up = where(gate > limit, limit, gate), clamp(up, -limit, limit)
    return gate, up - (0 - beta)


def sigmoid_of(gate: Tile, alpha: Tile) -> Tile:
    """`sigmoid(alpha * gate)`, at no cost for the factor."""
    return reciprocal(1 + exp2(gate * (alpha * -math.log2(math.e))))


def activated(gate: Tile, /, *, activation: str, alpha: Tile, threshold: Tile, **_: Any) -> Tile:
    if activation == "relu":
        return where(gate <= threshold, 0, gate)
    result: Tile = (
        gate * sigmoid_of(gate, alpha) if activation == "silu" else ACTIVATIONS[activation](gate)
    )
    return result


def exact_operands(x: Any, up: Any, order: str) -> tuple[Any, Any]:
    """The gate and the up projection in NumPy, as views."""
    if up is not None:
        return x, up
    first, second = (x[:, ::2], x[:, 1::2]) if order == "interleaved" else np.split(x, 2, 1)
    return (second, first) if order == "up_gate" else (first, second)


def exact(
    gate: Any, up: Any, /, *, activation: str, alpha: float, threshold: float, beta: float,
    limit: float, **_: Any,
) -> Any:  # fmt: skip
    """The result in NumPy."""
    if limit:
        gate, up = gate.clip(None, limit), up.clip(-limit, limit)
    shares = {
        "silu": lambda x: (1 + np.tanh(alpha * x / 2)) / 2,
        "gelu": lambda x: np.vectorize(math.erfc, otypes=[float])(-x / 2**0.5) / 2,
        "gelu_tanh": lambda x: (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "relu": lambda x: x > threshold,
    }
    return gate * shares[activation](gate) * (up + beta)
