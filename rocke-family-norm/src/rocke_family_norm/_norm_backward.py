"""The gradients of the norms. A workgroup sums its rows' part of the weight's, in a fixed order."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rocke import dsl
from rocke.dsl import (
    Range,
    Tensor,
    Tile,
    arange,
    ceil_div,
    current_target,
    f32,
    grid,
    pipelined,
    reduce,
    reduce_cluster,
    sigmoid,
    size,
    tiles,
    zeros,
)
from rocke.expr import Condition, maximum, minimum, where
from rocke.family import Binding, DType, Flag, In, Out, Scratch, Signature, choice, family
from rocke.parts import silu
from rocke.rows import FLOATS, Rows, RowTiling, vector_of


class NormBackwardRequest(Signature, arguments="grad x rstd mean weight bias"):
    """The gradients of RMSNorm, or of LayerNorm if there is a mean."""

    add_unit_offset = Flag(False, help="The result was multiplied by 1 + weight")
    norm_before_gate = Flag(True, help="Whether silu(gate) multiplied the result, or else x")
    x = In("... col", dtypes=FLOATS)
    grad_dtype = DType(FLOATS, x.dtype)
    weight_dtype = DType(FLOATS, x.dtype)
    gate_dtype = DType(FLOATS, x.dtype)
    grad = In("... col", dtype=grad_dtype)
    rstd = In("...", dtype="fp32", vectors=False)
    mean = In("...", dtype="fp32", optional=True, vectors=False)
    weight = In("col", dtype=weight_dtype, optional=True)
    bias = In("col", dtype=weight_dtype, optional=True)
    gate = In("... col", dtype=gate_dtype, optional=True)
    grad_residual = In("... col", dtype=x.dtype, optional=True)
    grad_x = Out("... col", dtype=x.dtype, whole=True)
    grad_weight = Out("col", dtype=weight_dtype, optional=True)
    grad_bias = Out("col", dtype=weight_dtype, optional=True)
    grad_gate = Out("... col", dtype=gate_dtype, optional=True, whole=True)
    has_gate = Condition(gate.is_given | ~grad_gate.is_given, "grad_gate needs a gate")

    parts = minimum((x.size("rows") + 7) // 8, 2**23 // maximum(x.size("col"), 1) + 1, 512)
    """The most workgroups among which the rows are shared."""
    row_totals = Scratch("rows 2", whole=True, vectors=False)
    weight_parts = Scratch("parts col", whole=True)
    bias_parts = Scratch("parts col", whole=True)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """Each of the weight, the bias and the gate gets a gradient if it is given."""
        call.place_inputs()
        for name in filter(call.given.__contains__, ("weight", "bias", "gate")):
            call.result(f"grad_{name}", call.array(name).shape, call.array(name).dtype)


norm_backward = family("norm_backward", NormBackwardRequest, RowTiling, is_pure=True)


class _Terms(NamedTuple):
    """For `y = normal * gain + bias`, before any gate that follows."""

    normal: Tile
    rstd: Tile
    grad_y: Tile
    grad_normal: Tile


def _gain(col: Range, /, *, weight: Tensor | None, add_unit_offset: bool, **_: Any) -> Any:
    if not weight:
        return 1
    return weight[col].to(f32) + 1 if add_unit_offset else weight[col]


def _terms(
    row: Tile, col: Range, gain: Tile | float, /, *, x: Tensor, grad: Tensor, rstd: Tensor,
    mean: Tensor | None, gate: Tensor | None, norm_before_gate: bool, **_: Any,
) -> _Terms:  # fmt: skip
    h, grad_y = x[row, col].to(f32), grad[row, col].to(f32)
    if gate:
        gating = silu(gate[row, col].to(f32))
        h, grad_y = (h, grad_y * gating) if norm_before_gate else (h * gating, grad_y)
    factor = rstd[row]
    return _Terms((h - mean[row] if mean else h) * factor, factor, grad_y, grad_y * gain)


def _sums(terms: _Terms) -> Any:
    both = terms.grad_normal * terms.normal, terms.grad_normal
    return reduce(both, lambda a, b: (a[0] + b[0], a[1] + b[1]), "col", neutral=(0, 0))


@norm_backward.kernel
def totals(config: RowTiling, **others: Any) -> None:
    """A row that does not fit on the chip has its two sums found first."""
    if config.walk == "streamed":
        for row, col in (rows := Rows(config)):
            for number, total in enumerate(
                rows.reduce(_sums(_terms(row, col, _gain(col, **others), **others)))
            ):
                others["row_totals"][row, number] = total


def _parts_in_use(config: RowTiling) -> Tile:
    """As many as are resident at once. A few compute units fit in no cluster of four or more."""
    units = current_target().compute_units * max(512 // config.threads, 1)
    clusters = (units * 11 // 12 if config.cluster > 2 else units) // config.cluster
    return (
        size("parts") if config.walk == "streamed" else dsl.minimum(size("parts"), max(clusters, 1))
    )


@norm_backward.kernel
def along_rows(config: RowTiling, **others: Any) -> None:
    t, parts = SimpleNamespace(**others), _parts_in_use(config)
    part, col = Rows(config).in_parts("parts")
    if part >= parts:
        return
    col = col.start + arange(col=col.size)  # It has zeros past the end, so nothing needs a mask.
    gain, share = _gain(col, **others), 1 / size("col")
    of_weight: Any = 0
    of_bias: Any = 0
    steps = ceil_div(ceil_div(size("rows"), config.rows) - part, parts)
    is_plain = not (t.mean or t.bias or t.gate or t.grad_residual)
    has_room = is_plain and config.cluster == 1 and config.elements <= 16
    for step in pipelined("step", stop=steps, stages=3 if has_room else 2):
        row = (step * parts + part) * config.rows + arange(rows=config.rows)
        normal, factor, grad_y, grad_normal = terms = _terms(row, col, gain, **others)
        of_weight, of_bias = of_weight + grad_y * normal, of_bias + grad_y
        if config.walk == "streamed":
            along, common = t.row_totals[row, 0], t.row_totals[row, 1]
        elif t.mean:
            along, common = reduce_cluster(_sums(terms))
        else:
            along = reduce_cluster((grad_normal * normal).sum("col"))
        grad_h = grad_normal - normal * (along * share)
        grad_h = (grad_h - common * share if t.mean else grad_h) * factor
        if t.gate:
            gate = t.gate[row, col].to(f32)
            if t.norm_before_gate:
                grad_gating = t.grad[row, col] * (normal * gain + (t.bias[col] if t.bias else 0))
            else:
                grad_gating, grad_h = grad_h * t.x[row, col], grad_h * silu(gate)
            if t.grad_gate:
                t.grad_gate[row, col] = grad_gating * sigmoid(gate) * (1 + gate * sigmoid(-gate))
        t.grad_x[row, col] = grad_h + t.grad_residual[row, col] if t.grad_residual else grad_h
    if t.grad_weight:
        t.weight_parts[part, col] = of_weight.sum("rows")
    if t.grad_bias:
        t.bias_parts[part, col] = of_bias.sum("rows")


@norm_backward.kernel
def down_columns(config: RowTiling, **others: Any) -> None:
    col = grid(col=32)
    for name in "weight", "bias":
        if result := others[f"grad_{name}"]:
            total = zeros(col, parts=128)
            for part in tiles(parts=128, stop=_parts_in_use(config)):
                total += others[f"{name}_parts"][part, col]
            result[col] = total.sum("parts")


@norm_backward.candidate
def by_length(problem: type[NormBackwardRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits. A thread keeps six values for each element."""
    col, has_clusters = problem.col, target.max_cluster > 1
    fits = col <= 512 * where(has_clusters, 16 * target.max_cluster, 32)
    cluster = where(fits & has_clusters, choice(1, 2, 4, 8).at_least((col + 8191) // 8192), 1)
    enough = RowTiling.lanes.at_least(maximum((col + 15) // 16, minimum(col // 8, 8), 1))
    lanes = where(fits, minimum(enough, 512), 256)
    elements = where(fits & ~has_clusters & (col > 8192), 32, where(col <= lanes * 8, 8, 16))
    return RowTiling(
        walk=where(fits, "held", "streamed"), threads=maximum(lanes, 256), lanes=lanes,
        elements=elements, vector=vector_of(col, problem.x.itemsize),
        cluster=cluster, registers=128,
    )  # fmt: skip


@norm_backward.reference(
    cases=[
        NormBackwardRequest(
            rows=70, col=33, dtype="fp32", add_unit_offset=True,
            inputs="mean,weight,bias,gate,grad_weight,grad_bias,grad_gate",
        ),
        NormBackwardRequest(rows=2, col=70_000, norm_before_gate=False, inputs="gate,grad_gate"),
        NormBackwardRequest(rows=3, col=9000, inputs="mean,grad_residual"),
        NormBackwardRequest(rows=20, col=4096, dtype="bf16", inputs="weight,grad_weight"),
    ]
)  # fmt: skip
def reference(
    grad: Any, x: Any, rstd: Any, add_unit_offset: bool, norm_before_gate: bool, mean: Any = None,
    weight: Any = None, bias: Any = 0, gate: Any = None, grad_residual: Any = 0,
) -> Any:  # fmt: skip
    chance = 0 if gate is None else 1 / (1 + np.exp(-gate))
    gating = 1 if gate is None else gate * chance
    before, after = (1, gating) if norm_before_gate else (gating, 1)
    gain = 1 if weight is None else weight + add_unit_offset
    normal = (x * before - (0 if mean is None else mean[:, None])) * rstd[:, None]
    grad_normal = grad * after * gain
    grad_h = grad_normal - normal * (grad_normal * normal).mean(1, keepdims=True)
    grad_h = (grad_h - grad_normal.mean(1, keepdims=True) * (mean is not None)) * rstd[:, None]
    grad_gating = grad * (normal * gain + bias) if norm_before_gate else grad_h * x
    return (
        grad_h * before + grad_residual,
        (grad * after * normal).sum(0),
        (grad * after).sum(0),
        grad_gating * (chance + gating * (1 - chance)),
    )
