"""A gated activation, with a result that may be quantised."""

from __future__ import annotations

from typing import Any

from rocke import ArgumentError
from rocke.dsl import Tensor, f32
from rocke.expr import where
from rocke.family import Binding, In, Option, family
from rocke.rows import QuantisedRows, Rows, RowTiling, quantised_reference, store_quantised
from rocke_family_elementwise._gated import _common as common


class GatedRequest(QuantisedRows, arguments="x up"):
    """An activation of a gate, times an up projection. Without `up`, a row of `x` has both."""

    up = In("... col", dtype=QuantisedRows.dtype, optional=True)
    options = common.options(up.is_given)
    drops_scales = Option(bool)
    width = where(up.is_given, QuantisedRows.col, 2 * QuantisedRows.col)
    x = In("... width", dtype=QuantisedRows.dtype)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """A caller that `drops_scales` could make nothing of codes whose scales were found."""
        common.place_operands(call)
        super().arrange(call)
        if call.given.get("drops_scales") and "scales" in call.results:
            raise ArgumentError(
                f"out is {call.array('out').dtype}, which needs a scale; pass one to "
                "silu_and_mul_quant, or let gated_activation find them"
            )


gated = family("gated_activation", GatedRequest, RowTiling, is_pure=True)


@gated.kernel
def kernel(x: Tensor, up: Tensor | None, order: str, config: RowTiling, **others: Any) -> None:
    for row, col in (rows := Rows(config)):
        operands = common.load_operands(x, up, row, col, order, config)
        gate, factor = common.limited(*operands, **others)
        gate = common.activated(gate, **others)
        if (
            others["out"].dtype == x.dtype
        ):  # As if it were stored, as vLLM and transformers have it.
            gate = gate.to(x.dtype).to(f32)
        store_quantised(rows, (row, col), gate * factor, **others)


@gated.candidate
def in_tiles(problem: type[GatedRequest], target: Any) -> RowTiling:
    """Gives each tile of a row a workgroup of its own."""
    return RowTiling.tiling(problem.col, problem.x.itemsize, group=problem.group_size)


_NEEDS_THE_ROW = GatedRequest.scales.is_given & (GatedRequest.group_size == 0)


@gated.candidate(rank=where(_NEEDS_THE_ROW, 5, 20))
def by_length(problem: type[GatedRequest], target: Any) -> RowTiling:
    """Holds a row on the chip if it fits, to find its scale."""
    return RowTiling.holding(
        problem.col, problem.x.itemsize, target, group=problem.group_size, is_heavy=True
    )


@gated.reference(
    cases=[
        GatedRequest(rows=5, col=33, dtype="fp32", activation="gelu", inputs="up"),
        GatedRequest(
            rows=3, col=1000, order="interleaved", alpha=1.702, beta=1, limit=1.5, out_dtype="int8",
            inputs="scales",
        ),
        GatedRequest(rows=8, col=4096, dtype="bf16"),
    ]
)  # fmt: skip
def reference(x: Any, order: str, up: Any = None, **others: Any) -> Any:
    return quantised_reference(
        common.exact(*common.exact_operands(x, up, order), **others), **others
    )
