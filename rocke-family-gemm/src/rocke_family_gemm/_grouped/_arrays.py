"""From a user's arrays to the grouped request that they pose."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from rocke import ArgumentError
from rocke.plugin import Call, Tensor
from rocke_family_gemm._arrays import (
    check_output,
    numbers_along_k,
    order_of,
    result_dtype,
    result_shape,
    scaled_shapes,
    stacked,
    strides_of,
)
from rocke_family_gemm._broadcast import Fused, block_readings, broadcast
from rocke_family_gemm._grouped._problem import OF_EACH_GROUP
from rocke_family_gemm._grouped._request import GroupedGemmRequest
from rocke_family_gemm._inputs import OF_SUMS
from rocke_family_gemm._request import known_activation, overlaps_itself


def bind(
    planned: GroupedGemmRequest | None,
    arch: str,
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    out: Tensor | None = None,
    *,
    out_dtype: object = None,
    activation: Any = None,
    epilogue: Any = None,
    fast_accum: Any = None,
    scale_b_blocks: object = None,
    **inputs: object,
) -> Iterator[Call]:
    """The tensors as they lie; then, for a plan that cannot take those, dense copies of some."""
    if planned:
        activation = planned.activation if activation is None else activation
        epilogue = planned.epilogue if epilogue is None else epilogue
        fast_accum = planned.fast_accum if fast_accum is None else fast_accum
    is_plain = all(x is None for x in (known_activation(activation), epilogue, *inputs.values()))
    single = planned.as_batch(0, 0) if planned else None
    dtype = result_dtype(single, a, b, out, out_dtype, is_plain=is_plain)
    _check_shapes(a, b, group_sizes)
    total, (groups, _, columns) = a.shape[0], b.shape
    shape = result_shape((total, columns), columns, activation)
    if out is not None:
        check_output(out, shape)

    def spread(name: str, tensor: Tensor) -> Tensor:
        return broadcast(name, tensor, (groups, total, columns if name in OF_SUMS else shape[1]))

    inputs = {name: _with_rows(name, value, groups, columns) for name, value in inputs.items()}
    scaled = scaled_shapes(a.view((groups, *a.shape), (0, *a.strides)), b)
    readings = block_readings(scale_b_blocks, activation)
    fused = Fused.of(inputs, spread, planned.inputs if planned else "", scaled, readings)
    fused = evolve(fused, arrays={name: _unrepeated(x) for name, x in fused.arrays.items()})
    result = out or a.empty(shape, dtype)
    c, layout = _as_stack(result), planned.layout if planned else f"R{order_of(b, 'C')}R"
    matrices = {"a": _as_stack(a), "b": b, "c": c, "group_sizes": _as_stack(group_sizes)}
    matrices |= fused.arrays
    orders = dict.fromkeys(matrices, "R") | {"b": layout[1]}
    is_aliased = overlaps_itself(result.shape, result.strides) or any(
        map(result.may_overlap, (a, b, group_sizes, *fused.clobbered_by(c)))
    )

    def call(copied: set[str]) -> Call:
        stacks, before, after = stacked(matrices, orders, copied | ({"c"} if is_aliased else set()))
        sizes, fields = stacks["group_sizes"], fused.fields(stacks, "R")
        placed: dict[str, float | None] = {**strides_of(stacks, layout)}
        placed["inc_group_sizes"] = sizes.strides[-1] // sizes.itemsize
        placed["zero_ungrouped"] = int(out is None)
        for placement in fields.pop("placements"):
            placed |= placement.fields()
        request = GroupedGemmRequest(
            *(total, columns, numbers_along_k(a), groups, a.dtype),
            dtype_b=b.dtype,
            fast_accum=False if fast_accum is None else fast_accum,
            out_dtype=dtype,
            sizes_dtype=sizes.dtype,
            layout=layout,
            activation=activation,
            epilogue=epilogue,
            arch=arch,
            placed=tuple(placed.items()),
            **fields,
        )
        return Call(
            request=request,
            tensors=stacks,
            outputs=frozenset("c"),
            result=result,
            # Rows of `out` that are in no group keep what they hold, also by way of a copy.
            before=[*before, *((copy, tensor) for tensor, copy in after)],
            after=after,
            in_place=frozenset((name, "c") for name in fused.alike(c)),
        )

    yield call(set())
    yield call(set(matrices) - {"b"})
    yield call(set(matrices))


def _check_shapes(a: Tensor, b: Tensor, sizes: object) -> None:
    if not isinstance(sizes, Tensor):
        kind = type(sizes).__name__
        raise ArgumentError(f"group_sizes is a {kind}; pass an int32 or int64 array beside a and b")
    problem = f"cannot multiply shapes {a.shape} and {b.shape} by groups"
    if (len(a.shape), len(b.shape)) != (2, 3):
        raise ArgumentError(f"{problem}: a is [total, K], and b is [groups, K, N]")
    if a.shape[1] != b.shape[1]:
        raise ArgumentError(f"{problem}: K is {a.shape[1]} in a, but {b.shape[1]} in b")
    if sizes.shape != b.shape[:1]:
        raise ArgumentError(
            f"group_sizes has the shape {sizes.shape}, but b has {b.shape[0]} groups; "
            "pass one size for each"
        )


def _as_stack(tensor: Tensor) -> Tensor:
    missing = 3 - len(tensor.shape)
    return tensor.view((1,) * missing + tensor.shape, (0,) * missing + tensor.strides)


def _with_rows(name: str, value: object, groups: int, width: int) -> object:
    """Inputs broadcast to [groups, rows, columns], but of some, two axes are [groups, columns]."""
    if not (name in OF_EACH_GROUP and isinstance(value, Tensor)):
        return value
    if name == "scale_b" and value.shape == (groups,):
        if groups == width > 1:
            raise ArgumentError(
                f"scale_b has the shape {value.shape}, and b has as many groups as columns; pass "
                f"({groups}, 1) for one in each group, or (1, {width}) for one in each column"
            )
        return value.view((groups, 1, 1), (*value.strides, 0, 0))
    if len(value.shape) != 2:
        return value
    (count, columns), (outer, inner) = value.shape, value.strides
    if count not in (1, groups):
        raise ArgumentError(
            f"{name} has the shape {value.shape}; pass a row for each of {groups} groups"
        )
    return value.view((count, 1, columns), (outer, 0, inner))


def _unrepeated(stack: Tensor) -> Tensor:
    """One matrix, if all the groups share it. So it compares with C, and a copy of it is small."""
    groups, *others = stack.shape
    return stack if stack.strides[0] else stack.view((min(groups, 1), *others), stack.strides)
