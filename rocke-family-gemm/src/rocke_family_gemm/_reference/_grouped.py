"""The grouped cases that every target must pass, their random inputs, and what is expected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from attrs import evolve

from rocke.expr import field
from rocke.plugin import Case, Conformance, Expected, numpy_dtype
from rocke.target import Target
from rocke_family_gemm._reference._cases import CONFORMANCE as GEMM_CONFORMANCE
from rocke_family_gemm._reference._cases import gemm_inputs
from rocke_family_gemm._signature._binding import result_shape
from rocke_family_gemm._signature._grouped import PER_GROUP, GroupedGemmRequest


def _inputs(
    request: GroupedGemmRequest, random: np.random.Generator, sizes: Sequence[int] | None = None
) -> dict[str, Any]:
    """Random inputs with these group sizes. By default, each row goes to a group at random."""
    groups = request.groups
    if sizes is None:
        sizes = random.multinomial(request.total, [1 / groups] * groups).tolist() if groups else []
    inputs = gemm_inputs(request.as_batch(request.total, 1), random)
    b = gemm_inputs(request.as_batch(0, groups), random)["b"]
    inputs["b"] = b[None] if groups == 1 else b
    inputs["group_sizes"] = np.array(sizes, numpy_dtype(request.sizes_dtype))
    for name in PER_GROUP:
        if isinstance(first := inputs.get(name), np.ndarray):
            inputs[name] = random.choice(first.ravel(), (groups, *first.shape))
    return inputs


def _expect(request: GroupedGemmRequest, inputs: Mapping[str, Any]) -> list[Expected]:
    """Each group's dense result. Rows in no group stay as in `out`, or are 0 in a new result."""
    shape = result_shape((request.total, request.N), request.N, request.activation)
    values = inputs["out"].astype(np.float64) if "out" in inputs else np.zeros(shape)
    tolerance, start = np.zeros_like(values), 0
    for group, size in enumerate(inputs["group_sizes"].tolist()):
        rows = slice(start, min(start + max(size, 0), request.total))
        if count := rows.stop - start:
            own = {name: _part(name, x, group, rows) for name, x in inputs.items()}
            (expected,) = GEMM_CONFORMANCE.expect(request.as_batch(count, 1), own)
            values[rows], tolerance[rows], start = expected.values, expected.tolerance, rows.stop
    return [Expected(values, tolerance)]


def _part(name: str, array: Any, group: int, rows: slice) -> Any:
    array = array[group] if np.ndim(array) == 3 else array
    has_rows = name not in ("b", "scale_b") and np.ndim(array) == 2 and len(array) > 1
    return array[rows] if has_rows else array


def _cases(target: Target) -> Iterator[Case]:
    def case(
        name: str, total: int, sizes: Sequence[int], candidate: str | None = None, **fields: Any
    ) -> Case:
        fields = {"dtype": "bf16", **fields, "arch": target.name}
        request = GroupedGemmRequest(total, 144, 160, len(sizes), **fields)
        inputs = functools.partial(_inputs, request, sizes=sizes)
        return Case(name=name, request=request, candidate=candidate, inputs=inputs)

    large = case("large", 600, [0, 257, 0, 1, 300, 0], None if target.tensor_copy else "large")
    yield large
    experts = {"inputs": "bias:fp32,output_scale:fp32_row", "activation": "gated_silu"}
    yield case("experts", 150, [3, 0, 0, 0, 1] * 29 + [34], layout="RRR", **experts)
    yield case("bad-sizes", 70, [5, -(2**32) + 1, 2, 2**32, 9], "general", sizes_dtype="int64")
    scales = "scale_a:fp32_1x128,scale_b:fp32_128x128"
    yield case("fp8-blocks", 150, [33, 0, 110], dtype="float8_e4m3fn", inputs=scales)

    def without_out(random: np.random.Generator) -> dict[str, Any]:
        inputs = _inputs(cast(GroupedGemmRequest, large.request), random, [0, 130, -4, 0, 1, 0])
        return {name: array for name, array in inputs.items() if name != "out"}

    yield evolve(large, name="new-result", inputs=without_out)


def _peers(torch: Any, inputs: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """What a benchmark compares with. torch takes where each group ends, and only bf16."""
    a, b, ends = inputs["a"], inputs["b"], inputs["group_sizes"].cumsum(0, dtype=torch.int32)
    is_plain = len(inputs) == 4 and inputs["out"].dtype == a.dtype == torch.bfloat16
    return {"torch": lambda: torch._grouped_mm(a, b, ends)} if is_plain else {}


_EXPERTS = [
    # total, N, K and groups
    (8192, 14336, 4096, 8),
    (8192, 4096, 14336, 8),
    (32768, 1536, 2048, 128),
    (32768, 2048, 768, 128),
    (16384, 4096, 7168, 32),
    (8192, 2048, 2048, 256),
    (512, 1536, 2048, 128),
    (64, 14336, 4096, 8),
]

GROUPED_CONFORMANCE = Conformance(
    example=GroupedGemmRequest(512, 256, 256, 8),
    cases=_cases,
    inputs=_inputs,
    expect=_expect,
    benchmarks={"experts": [GroupedGemmRequest(*shape, "bf16") for shape in _EXPERTS]},
    peers=_peers,
    flops=2 * field("total") * field("N") * field("K"),
)
