"""What is done to a product's accumulators before they are stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rocke._errors import choices
from rocke.ir import f32
from rocke.lang import encode
from rocke.lang._tracer import fail
from rocke.parts._activations import ACTIVATIONS
from rocke.parts._operands import as_f32

Accumulator = TypeVar("Accumulator")


def epilogue(
    accumulator: Accumulator,
    *,
    scales: Sequence[Any] = (),
    bias: Any = None,
    activation: str | Callable[..., Any] | None = None,
    up: Any = None,
    residual: Any = None,
    output_scale: Any = None,
    dtype: object = f32,
) -> Accumulator:
    """`(activation(accumulator * scales + bias) + residual) * output_scale`, rounded to `dtype`.

    It is computed in fp32, whatever the operands' types, and a step that is not given is left out.

    Args:
        scales: Factors, such as one for each row and one for each column.
        activation: A name in `ACTIVATIONS`, or a function.
        up: A gated activation's second operand, which has had its own scales and bias.
        dtype: Anything that `rocke.lang.encode` rounds to.
    """
    if not isinstance(scales, Sequence):
        fail("scales is a sequence of factors; pass one alone as scales=[scale]")
    activation = next((name for name, x in ACTIVATIONS.items() if x is activation), activation)
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            fail(f"no activation {activation!r}; {choices(activation, ACTIVATIONS)}")
        if "gated" in activation and up is None:
            fail(f"{activation} needs a second operand; pass it as up=")
        activation = ACTIVATIONS[activation] if "gated" in activation or up is None else None
    if up is not None and activation is None:
        fail("only a gated activation takes up=; name one, such as 'gated_silu'")

    x = as_f32(accumulator)
    for scale in scales:
        x = x * as_f32(scale)
    if bias is not None:
        x = x + as_f32(bias)
    if activation is not None:
        x = activation(x) if up is None else activation(x, as_f32(up))
    if residual is not None:
        x = x + as_f32(residual)
    if output_scale is not None:
        x = x * as_f32(output_scale)
    result: Accumulator = x if dtype is f32 else encode(x, dtype)
    return result
