"""Binds the operands of a product by the rules of `a @ b`, which named axes cannot state."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rocke import ArgumentError
from rocke.family import Binding, broadcast_shapes, broadcast_to
from rocke.plugin import Tensor
from rocke_family_gemm._formats import FLOAT4, result_dtype
from rocke_family_gemm._inputs import BEFORE_ACTIVATION, GATED, KINDS
from rocke_family_gemm._signature._fused import bind_fused
from rocke_family_gemm._signature._matrices import order_of


def bind_product(call: Binding) -> None:
    """Binds a dense call. If a plan cannot take the arrays as they lie, the fewest are copied."""
    a, b = call.array("a"), call.array("b")
    has_axes = len(a.shape) > 1, len(b.shape) > 1
    left, right = call.tensors["a"], call.tensors["b"] = _operands(a, b)
    product = (*left.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])
    call.fields |= {"batch": math.prod(left.shape[:-2]), "M": left.shape[-2]}
    shape, dtype = result_form(call, left, right, product)

    out = _as_matrices(call.shaped("c", *shape), *has_axes) if "c" in call.given else None
    found = order_of(left, "R") + order_of(right, "C") + (order_of(out, "R") if out else "R")
    layout = call.fields["layout"] = call.planned.layout if call.planned else found
    result = call.result("c", shape, dtype, transposed=layout[2] == "C" and all(has_axes))
    call.tensors["c"] = _as_matrices(result, *has_axes)

    def spread(name: str, array: Tensor) -> Tensor:
        whole = broadcast_to(name, array, product if name in BEFORE_ACTIVATION else shape)
        return _as_matrices(whole, *has_axes)

    fused = bind_fused(call, left, right, spread)
    orders: Mapping[str, str] = dict(zip("abc", layout, strict=True))
    call.transposed = {name for name in call.tensors if orders.get(name, layout[2]) == "C"}
    turned = [x for x, has in zip("abc" if out else "ab", found, strict=False) if has != orders[x]]
    call.fallbacks[:0] = turned, fused


def result_form(
    call: Binding, a: Tensor, b: Tensor, product: tuple[int, ...]
) -> tuple[tuple[int, ...], str]:
    """States N and K, and gives the shape and the type of a new result."""
    fields = call.fields
    fields |= {"N": b.shape[-1], "K": a.shape[-1] * (2 if a.dtype == FLOAT4 else 1)}
    is_fused = fields.get("activation") or fields.get("epilogue") or call.given.keys() & KINDS
    dtype = fields.get("out_dtype") or result_dtype(a.dtype, is_plain=not is_fused)
    return result_shape(product, fields["N"], fields.get("activation")), dtype


def result_shape(product: tuple[int, ...], columns: int, activation: str | None) -> tuple[int, ...]:
    """The shape of C, which is the product's, or with a gate half as wide."""
    if activation != GATED:
        return product
    if columns % 2:
        raise ArgumentError(f"b has {columns} columns; {GATED} needs two halves, [gate | up]")
    return (*product[:-1], columns // 2)


def _as_matrices(tensor: Tensor, has_rows: bool, has_columns: bool) -> Tensor:
    """The array with an axis of one element for each that a vector lacks."""
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    if not has_columns:
        axes.append((1, 0))
    if not has_rows:
        axes.insert(-1, (1, 0))
    return tensor.view(*zip(*axes, strict=True))


def _operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A and B as matrices with the same batch axes."""

    def refuse(why: str) -> ArgumentError:
        return ArgumentError(f"cannot multiply shapes {a.shape} and {b.shape}: {why}")

    if not (a.shape and b.shape):
        raise refuse("each needs at least one axis")
    left, right = _as_matrices(a, len(a.shape) > 1, True), _as_matrices(b, True, len(b.shape) > 1)
    if left.shape[-1] != right.shape[-2]:
        raise refuse(f"K is {left.shape[-1]} in a, but {right.shape[-2]} in b")
    if (batch := broadcast_shapes(left.shape[:-2], right.shape[:-2])) is None:
        raise refuse("their batch axes must be equal, or 1")
    return (
        broadcast_to("a", left, (*batch, *left.shape[-2:])),
        broadcast_to("b", right, (*batch, *right.shape[-2:])),
    )
