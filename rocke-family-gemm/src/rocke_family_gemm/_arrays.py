"""From a user's arrays to the request that they pose."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.plugin import Array, Call, numpy_dtype
from rocke_family_gemm._request import (
    INPUT_DTYPES,
    OUTPUT_DTYPES,
    VECTOR_BYTES,
    GemmRequest,
    known_dtype,
    overlaps_itself,
)


def bind(
    planned: GemmRequest | None,
    a: Array,
    b: Array,
    out: Array | None = None,
    *,
    out_dtype: object = None,
    arch: str | None = None,
) -> Iterator[Call]:
    """The arrays as they lie; then, for a plan that cannot take those, dense copies of them."""
    dtype, result_dtype = _dtypes(planned, a, b, out, out_dtype)
    stack_a, stack_b, shape = _stacks(a, b)
    if out is not None:
        _check_output(out, shape)
    stacked = (len(stack_a), stack_a.shape[1], stack_b.shape[2])

    def call(layout: str, stacks: Mapping[str, Array], *, in_place: bool) -> Call:
        request = _describe(stacks, layout, dtype, result_dtype, arch)

        def finish() -> Array:
            if out is None:
                return stacks["c"].reshape(shape)
            if not in_place:
                out[...] = stacks["c"].reshape(shape)
            return out

        return Call(request=request, arrays=stacks, outputs=frozenset("c"), finish=finish)

    def fresh(order: str) -> Array:
        return _dense(stacked, numpy_dtype(result_dtype), order)

    stack_c = None if out is None else _usable_output(out, stacked, a, b)
    orders = _order(stack_a, "R"), _order(stack_b, "C"), _order(stack_c, "R")
    layout = planned.layout if planned else "".join(orders)
    stacks = {"a": stack_a, "b": stack_b, "c": fresh(layout[2]) if stack_c is None else stack_c}
    yield call(layout, stacks, in_place=stack_c is not None)

    copies = {"a": _copy(stack_a, layout[0]), "b": _copy(stack_b, layout[1])}
    yield call(layout, {**copies, "c": fresh(layout[2])}, in_place=False)


def _dtypes(
    planned: GemmRequest | None, a: Array, b: Array, out: Array | None, out_dtype: object
) -> tuple[str, str]:
    for name, array in ("a", a), ("b", b), ("out", a if out is None else out):
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise ArgumentError(f"{name} is a {type(array).__name__}; pass a NumPy array")
    dtype = known_dtype("a's dtype", a.dtype, INPUT_DTYPES)
    if (other := known_dtype("b's dtype", b.dtype, INPUT_DTYPES)) != dtype:
        raise ArgumentError(f"a is {dtype} and b is {other}; convert one with astype()")

    result = planned.out_dtype or planned.dtype if planned else dtype
    if out_dtype is not None:
        result = known_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    if out is None:
        return dtype, result
    actual = known_dtype("out's dtype", out.dtype, OUTPUT_DTYPES)
    if out_dtype is not None and actual != result:
        raise ArgumentError(f"out is {actual}, but out_dtype is {result}; leave one of them out")
    return dtype, actual


def _stacks(a: Array, b: Array) -> tuple[Array, Array, tuple[int, ...]]:
    """Both as stacks of matrices, by the rules of `a @ b`, and the shape of the result."""
    a, b = np.asarray(a), np.asarray(b)
    problem = f"cannot multiply shapes {a.shape} and {b.shape}"
    if not (a.ndim and b.ndim):
        raise ArgumentError(f"{problem}: each needs at least one axis")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ArgumentError(f"{problem}: K is {left.shape[-1]} in a, but {right.shape[-2]} in b")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ArgumentError(f"{problem}: their batch axes must be equal, or 1") from None

    def stack(array: Array) -> Array:
        matrix = array.shape[-2:]
        whole = np.broadcast_to(array if _on_elements(array) else array.copy(), batch + matrix)
        return whole.reshape(math.prod(batch), *matrix)

    return stack(left), stack(right), (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def _check_output(out: Array, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ArgumentError(f"out has the shape {out.shape}, but the product has {shape}")
    if not out.flags.writeable:
        raise ArgumentError("out is read-only; pass a writable array")
    if out.size and any(n > 1 and not stride for n, stride in zip(shape, out.strides, strict=True)):
        raise ArgumentError(f"out repeats its elements (strides {out.strides}); pass a copy of it")


def _usable_output(out: Array, stacked: tuple[int, int, int], *inputs: Array) -> Array | None:
    """`out` as a stack, if the kernel can write it directly."""
    stack = np.asarray(out).reshape(stacked)
    if (
        not _on_elements(stack)
        or not np.may_share_memory(stack, out)
        or overlaps_itself(stack.shape, stack.strides)
        or any(np.may_share_memory(out, array) for array in inputs)
    ):
        return None
    return stack


def _on_elements(array: Array) -> bool:
    return not any(offset % array.itemsize for offset in (array.ctypes.data, *array.strides))


def _order(stack: Array | None, default: str) -> str:
    if stack is None or min(stack.shape[1:]) <= 1:
        return default
    rows, columns = (abs(stride) or math.inf for stride in stack.strides[1:])
    return "R" if columns <= rows else "C"


def _dense(shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Array:
    batch, rows, columns = shape
    if order == "R":
        return np.empty(shape, dtype)
    return np.empty((batch, columns, rows), dtype).swapaxes(1, 2)


def _copy(stack: Array, order: str) -> Array:
    copy = _dense(stack.shape, stack.dtype, order)
    copy[...] = stack
    return copy


def _describe(
    stacks: Mapping[str, Array], layout: str, dtype: str, out_dtype: str, arch: str | None
) -> GemmRequest:
    fields: dict[str, Any] = {}
    for (operand, stack), order in zip(stacks.items(), layout, strict=True):
        if stack.size:
            batch, rows, columns = (stride // stack.itemsize for stride in stack.strides)
            lead, step = (rows, columns) if order == "R" else (columns, rows)
            fields |= {f"batch_stride_{operand}": batch, f"ld{operand}": lead}
            fields[f"inc{operand}"] = step
            fields[f"align_{operand}"] = math.gcd(stack.ctypes.data, VECTOR_BYTES)
    batch, m, k = stacks["a"].shape
    n = stacks["b"].shape[2]
    return GemmRequest(
        m, n, k, dtype, out_dtype=out_dtype, layout=layout, batch=batch, arch=arch, **fields
    )
