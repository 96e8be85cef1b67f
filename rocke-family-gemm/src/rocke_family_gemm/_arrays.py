"""From a user's arrays to the request that they pose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.plugin import Call, Tensor
from rocke_family_gemm import _formats
from rocke_family_gemm._broadcast import Fused, block_readings, broadcast
from rocke_family_gemm._formats import FLOAT4, INPUT_DTYPES, OUTPUT_DTYPES, can_multiply
from rocke_family_gemm._inputs import GATED, OF_SUMS
from rocke_family_gemm._problem import VECTOR_BYTES
from rocke_family_gemm._request import GemmRequest, known_activation, known_dtype, overlaps_itself

_Copies = list[tuple[Tensor, Tensor]]


def bind(
    planned: GemmRequest | None,
    arch: str,
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    *,
    out_dtype: object = None,
    activation: object = None,
    epilogue: object = None,
    fast_accum: object = None,
    scale_b_blocks: object = None,
    **inputs: object,
) -> Iterator[Call]:
    """The tensors as they lie; then, for a plan that cannot take those, dense copies of some."""
    if planned:
        activation = planned.activation if activation is None else activation
        epilogue = planned.epilogue if epilogue is None else epilogue
        fast_accum = planned.fast_accum if fast_accum is None else fast_accum
    is_plain = all(x is None for x in (known_activation(activation), epilogue, *inputs.values()))
    dtype = result_dtype(planned, a, b, out, out_dtype, is_plain=is_plain)
    left, right, product = _operands(a, b)
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    shape = result_shape(product, right.shape[-1], activation)
    if out is not None:
        check_output(out, shape)
    given = out and _as_matrices(out, has_rows, has_columns)
    found = order_of(left, "R") + order_of(right, "C") + (order_of(given, "R") if given else "R")
    layout = planned.layout if planned else found

    def spread(name: str, tensor: Tensor) -> Tensor:
        whole = broadcast(name, tensor, product if name in OF_SUMS else shape)
        return _as_matrices(whole, has_rows, has_columns)

    scaled, readings = scaled_shapes(left, right), block_readings(scale_b_blocks, activation)
    fused = Fused.of(inputs, spread, planned.inputs if planned else "", scaled, readings)
    result = out or a.empty(shape, dtype, transposed=layout[2] == "C" and has_rows and has_columns)
    c = _as_matrices(result, has_rows, has_columns)
    matrices = {"a": left, "b": right, "c": c, **fused.arrays}
    orders = dict(zip("abc", layout, strict=True)) | dict.fromkeys(fused.arrays, layout[2])
    is_aliased = overlaps_itself(result.shape, result.strides) or any(
        map(result.may_overlap, (a, b, *fused.clobbered_by(c)))
    )

    def call(copied: set[str]) -> Call:
        stacks, before, after = stacked(matrices, orders, copied | ({"c"} if is_aliased else set()))
        fields = {"activation": activation, "epilogue": epilogue, **fused.fields(stacks, layout[2])}
        fields["fast_accum"] = False if fast_accum is None else fast_accum
        return Call(
            request=_describe(stacks, layout, arch, fields),
            tensors=stacks,
            outputs=frozenset("c"),
            result=result,
            before=before,
            after=after,
            in_place=frozenset((name, "c") for name in fused.alike(c)),
        )

    yield call(set())
    turned = {name for name, has, needs in zip("abc", found, layout, strict=True) if has != needs}
    yield call(turned - ({"c"} if out is None else set()))
    yield call(set(fused.arrays))
    yield call(set(matrices))


def stacked(
    matrices: Mapping[str, Tensor], orders: Mapping[str, str], copied: set[str]
) -> tuple[dict[str, Tensor], _Copies, _Copies]:
    """Each with one batch axis, and the copies to make before and after. Those lie in `orders`."""
    stacks, before, after = {}, [], []
    for name, tensor in matrices.items():
        stack = None if name in copied else _stack(tensor)
        if stack is None:
            copy = tensor.empty(tensor.shape, tensor.dtype, transposed=orders[name] == "C")
            stack = _stack(copy)
            if name == "c":
                after.append((tensor, copy))
            else:
                before.append((copy, tensor))
        assert stack
        stacks[name] = stack
    return stacks, before, after


def numbers_along_k(a: Tensor) -> int:
    return a.shape[-1] * (2 if a.dtype == FLOAT4 else 1)


def scaled_shapes(a: Tensor, b: Tensor) -> dict[str, tuple[int, ...]]:
    depth = numbers_along_k(a)
    return {"scale_a": (*a.shape[:-1], depth), "scale_b": (*b.shape[:-2], depth, b.shape[-1])}


def result_shape(product: tuple[int, ...], columns: int, activation: object) -> tuple[int, ...]:
    if known_activation(activation) != GATED:
        return product
    if columns % 2:
        raise ArgumentError(f"b has {columns} columns; {GATED} needs two halves, [gate | up]")
    return (*product[:-1], columns // 2)


def result_dtype(
    planned: GemmRequest | None,
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    out_dtype: object,
    *,
    is_plain: bool,
) -> str:
    for name, value in ("a", a), ("b", b), ("out", a if out is None else out):
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise ArgumentError(f"{name} is a {kind}; pass a NumPy array or a device tensor")
    known_dtype("a's dtype", a.dtype, INPUT_DTYPES)
    if not can_multiply(a.dtype, known_dtype("b's dtype", b.dtype, INPUT_DTYPES)):
        raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; convert one of them")

    result = planned.dtype_of("c") if planned else _formats.result_dtype(a.dtype, is_plain=is_plain)
    if out_dtype is not None:
        result = known_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    if out is None:
        return result
    if known_dtype("out's dtype", out.dtype, OUTPUT_DTYPES) != result and out_dtype is not None:
        raise ArgumentError(f"out is {out.dtype}, but out_dtype is {result}; leave one of them out")
    return out.dtype


def _as_matrices(tensor: Tensor, has_rows: bool, has_columns: bool) -> Tensor:
    """With an axis of one element for each that a vector lacks."""
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    if not has_columns:
        axes.append((1, 0))
    if not has_rows:
        axes.insert(-1, (1, 0))
    return tensor.view(*zip(*axes, strict=True))


def _operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Both with the same batch axes, by the rules of `a @ b`, and the shape of the result."""
    problem = f"cannot multiply shapes {a.shape} and {b.shape}"
    if not (a.shape and b.shape):
        raise ArgumentError(f"{problem}: each needs at least one axis")
    left, right = _as_matrices(a, len(a.shape) > 1, True), _as_matrices(b, True, len(b.shape) > 1)
    if left.shape[-1] != right.shape[-2]:
        raise ArgumentError(f"{problem}: K is {left.shape[-1]} in a, but {right.shape[-2]} in b")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ArgumentError(f"{problem}: their batch axes must be equal, or 1") from None

    def spread(tensor: Tensor) -> Tensor:
        own = [
            stride * (n > 1) for n, stride in zip(tensor.shape[:-2], tensor.strides, strict=False)
        ]
        strides = [0] * (len(batch) - len(own)) + own
        return tensor.view(batch + tensor.shape[-2:], (*strides, *tensor.strides[-2:]))

    return spread(left), spread(right), (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def check_output(out: Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ArgumentError(f"out has the shape {out.shape}, but the product has {shape}")
    if not out.writable:
        raise ArgumentError("out is read-only; pass a writable array")
    if out.size and any(n > 1 and not stride for n, stride in zip(shape, out.strides, strict=True)):
        raise ArgumentError(f"out repeats its elements (strides {out.strides}); pass a copy of it")


def _stack(tensor: Tensor) -> Tensor | None:
    """With one batch axis, if its own can be merged and it lies on whole elements."""
    batch = [axis for axis in zip(tensor.shape[:-2], tensor.strides, strict=False) if axis[0] > 1]
    if tensor.size and (
        any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(batch))
        or any(offset % tensor.itemsize for offset in (tensor.address, *tensor.strides))
    ):
        return None
    shape = (math.prod(tensor.shape[:-2]), *tensor.shape[-2:])
    return tensor.view(shape, (batch[-1][1] if batch else 0, *tensor.strides[-2:]))


def order_of(tensor: Tensor, default: str) -> str:
    if min(tensor.shape[-2:]) <= 1:
        return default
    rows, columns = (abs(stride) or math.inf for stride in tensor.strides[-2:])
    return "R" if columns <= rows else "C"


def _describe(
    stacks: Mapping[str, Tensor], layout: str, arch: str, fields: dict[str, Any]
) -> GemmRequest:
    fields |= {"out_dtype": stacks["c"].dtype, "layout": layout, "arch": arch}
    fields |= strides_of(stacks, layout)
    a, b = stacks["a"], stacks["b"]
    fields |= {"dtype": a.dtype, "dtype_b": b.dtype, "batch": a.shape[0]}
    return GemmRequest(a.shape[1], b.shape[2], numbers_along_k(a), **fields)


def strides_of(stacks: Mapping[str, Tensor], layout: str) -> dict[str, int]:
    """And the alignments, by the names of a request's fields."""
    fields: dict[str, int] = {}
    for operand, order in zip("abc", layout, strict=True):
        stack = stacks[operand]
        if stack.size:
            batch, rows, columns = (stride // stack.itemsize for stride in stack.strides)
            lead, step = (rows, columns) if order == "R" else (columns, rows)
            fields |= {f"batch_stride_{operand}": batch, f"ld{operand}": lead}
            fields[f"inc{operand}"] = step
            fields[f"align_{operand}"] = math.gcd(stack.address, VECTOR_BYTES)
    return fields
