"""What the quantising families' calls have in common."""

from __future__ import annotations

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile, f32
from rocke.family import Binding
from rocke.rows import native_fp8


def bind_codes(call: Binding) -> tuple[int, ...]:
    """Binds `x`, and `out`, whose shape it gives. By default the codes are the target's own fp8."""
    if not (shape := call.array("x").shape):
        raise ArgumentError("the input has no axes; it needs one to quantise along")
    call.tensors["x"], call.sizes["col"] = call.array("x"), shape[-1]
    group = call.fields.get("group_size")
    if group and call.given.get("whole_groups") and shape[-1] % group:
        raise ArgumentError(f"group_size is {group}, which does not divide a row of {shape[-1]}")
    if "out" in call.given:
        call.array("out")
    if least := call.fields.get("num_token_padding"):
        if len(shape) != 2:
            raise ArgumentError(f"num_token_padding needs an input of two axes, not of {shape}")
        call.sizes["tokens"] = shape[0]
        shape = (least if least > shape[0] else shape[0], shape[1])
    call.sizes["rows"] = shape[:-1]
    call.result("out", shape, call.fields.get("out_dtype") or native_fp8(call.arch))
    return shape


def smoothed(values: Tile, smooth: Tensor | None, col: Tile) -> Tile:
    """In fp32, and times the columns' smoothing factors if there are any."""
    return values.to(f32) * smooth[col] if smooth else values.to(f32)
