"""The signature of the loss."""

from __future__ import annotations

from rocke.expr import Condition, ceil_div
from rocke.family import (
    Binding,
    DType,
    Option,
    Out,
    Scratch,
)
from rocke.rows import FLOATS
from rocke_family_norm._cross_entropy._targets import Classified

BLOCK = 2048
"""The rows whose losses one workgroup adds."""


class CrossEntropyRequest(Classified, arguments="input target weight"):
    """Cross-entropy of logits against class indices."""

    return_statistics = Option(bool)
    out_dtype = DType(FLOATS, Classified.logits.dtype, option=True, help="Of the loss")
    losses = Out("...", dtype=out_dtype, optional=True, whole=True, vectors=False)
    loss = Out("", dtype=out_dtype, optional=True)
    statistics = Out("... 2", dtype="fp32", optional=True, whole=True, vectors=False)
    total_weight = Out("", dtype="fp32", optional=True)
    blocks = ceil_div(Classified.logits.size("rows"), BLOCK)
    of_rows = Scratch("rows 2", whole=True)  # The losses, and the targets' weights
    of_blocks = Scratch("blocks 2", whole=True)
    has_loss = Condition(
        ((Classified.reduction == "none") == losses.is_given) & (losses.is_given != loss.is_given),
        "a reduction of 'none' gives losses, and any other gives loss",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        super().arrange(call)
        is_each = call.fields.get("reduction") == "none"
        name, shape = ("losses", call.sizes["rows"]) if is_each else ("loss", ())
        call.result(name, shape, call.fields.get("out_dtype") or call.fields["dtype"])
        if call.given.get("return_statistics"):
            call.result("statistics", (*call.sizes["rows"], 2), "fp32")
            call.result("total_weight", (), "fp32")
