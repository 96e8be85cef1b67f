"""The dense cases that every target must pass, their random inputs, and what is expected."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rocke import SpecError, get_target
from rocke.expr import field
from rocke.plugin import Array, Case, Conformance, Expected, dtype_name, numpy_dtype
from rocke.target import Target
from rocke_family_gemm._formats import FLOAT4, FLOAT8, FLOAT16
from rocke_family_gemm._inputs import BEFORE_ACTIVATION, NUMBER, SCALES, Kind, read_inputs
from rocke_family_gemm._signature._dense import GemmRequest
from rocke_family_gemm._signature._matrices import LAYOUTS, OPERANDS, VECTOR_BYTES
from rocke_family_gemm._spec._atoms import Atom
from rocke_family_gemm._spec._legality import resolve

_GUARD = 64
"""Elements of NaN on either side of each matrix."""
_POISON = 0x77
"""The byte that stands in for NaN in types that have none. It is large as int8 and as fp4."""


def _has_nan(dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "i" and dtype_name(dtype) != FLOAT4


def _allocate(request: GemmRequest, operand: str) -> Array:
    """The operand with the request's strides and alignment, amid NaN."""
    dtype = numpy_dtype(request.dtype_of(operand))
    shape, strides = request.geometry(operand)
    reaches = [stride * max(0, extent - 1) for extent, stride in zip(shape, strides, strict=True)]
    before, after = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    buffer = np.full(before + after + 3 * _GUARD, np.nan if _has_nan(dtype) else _POISON, dtype)

    start = (_GUARD + before) * dtype.itemsize
    alignment = math.gcd(getattr(request, f"align_{operand}"), VECTOR_BYTES)
    start += (alignment - buffer.ctypes.data - start) % VECTOR_BYTES
    steps = [stride * dtype.itemsize for stride in strides]
    stack: Array = np.ndarray(shape, dtype, buffer.view(np.uint8), start, steps)
    stack = stack if request.layout[OPERANDS.index(operand)] == "R" else stack.swapaxes(1, 2)
    return stack[0] if request.batch == 1 else stack


def gemm_inputs(
    request: GemmRequest, random: np.random.Generator, fill: float | None = None
) -> dict[str, Array]:
    a, b, out = (_allocate(request, operand) for operand in OPERANDS)
    for array in (a, b):
        array[...] = _random_operand(random, array) if fill is None else fill
    kinds = read_inputs(request.inputs)
    fused = {x: _random_input(request, x, kinds[x], out, random) for x in kinds if x not in SCALES}
    fused |= {x: _random_scale(request, x, kinds[x], random) for x in kinds if x in SCALES}
    options = {"activation": request.activation, "epilogue": request.epilogue}
    return {"a": a, "b": b, "out": out, **fused, **{k: v for k, v in options.items() if v}}


def _random_operand(random: np.random.Generator, like: Array) -> Array:
    if not _has_nan(like.dtype):
        return random.integers(0, 256, like.shape, np.uint8).view(like.dtype)
    return random.standard_normal(like.shape, np.float32)


def _random_scale(request: GemmRequest, name: str, kind: Kind, random: np.random.Generator) -> Any:
    """A dense scale of that kind, which a batch shares."""
    if kind.dtype == NUMBER:
        return random.uniform(0.5, 2)
    length = (request.M if name == "scale_a" else request.N) if kind.axes else 1
    shape = length, 1
    if kind.block:
        shape = kind.blocks_along(length), -(-request.K // kind.block[1])
    values = np.exp2(random.uniform(-3, 1, shape)).astype(numpy_dtype(kind.dtype))
    return values if name == "scale_a" else values.T


def _random_input(
    request: GemmRequest, name: str, kind: Kind, out: Array, random: np.random.Generator
) -> Any:
    """A dense input of the epilogue, in C's order. Only the residual has a batch."""
    rows = request.M if "m" in kind.axes else 1
    columns = (request.N if name in BEFORE_ACTIVATION else out.shape[-1]) if "n" in kind.axes else 1
    batch = out.shape[:-2] if name == "residual" else ()
    if request.layout[2] == "R":
        values = random.standard_normal((*batch, rows, columns), np.float32)
    else:
        values = random.standard_normal((*batch, columns, rows), np.float32).swapaxes(-1, -2)
    is_number = kind.dtype == NUMBER
    return random.uniform(0.5, 2) if is_number else values.astype(numpy_dtype(kind.dtype))


def _expect(request: GemmRequest, inputs: Mapping[str, Any]) -> list[Expected]:
    from rocke_family_gemm._reference._float64 import (  # Few need them.
        finished,
        product,
        real,
        rounded,
    )

    kinds = read_inputs(request.inputs)
    a, b = (
        real(inputs[x], inputs.get(f"scale_{x}"), kinds.get(f"scale_{x}"), is_b=x == "b")
        for x in "ab"
    )
    acc = product(a, b, _lost_share(request))
    result = finished(acc, inputs, request.activation, request.epilogue)
    return [rounded(result, request.dtype_of("c"))]


def _lost_share(request: GemmRequest) -> float:
    """The share of Σ|a·b| that the target's inexact accumulators may lose on random data."""
    target, formats = get_target(request.arch), (request.dtype, request.dtype_of("b"))

    def of(atom: Atom) -> float:
        growth = 1 + request.fast_accum * request.K / 2048
        short = 2.0 ** (4 - atom.sum_bits) * growth if atom.sum_bits else 0
        return short + atom.sum_error * math.sqrt(request.K) * 2.0**-23

    atoms: list[Atom] = [*target.mma_atoms, *target.scaled_mma_atoms, *target.shared_mma_atoms]
    return max((of(atom) for atom in atoms if atom.formats == formats), default=0)


def _case(
    target: Target,
    name: str,
    shape: tuple[int, int, int],
    candidate: str | None = None,
    spec: Mapping[str, object] | None = None,
    **fields: Any,
) -> Case:
    request = GemmRequest(*shape, **{"dtype": "bf16", **fields}, arch=target.name)
    return Case(name=name, request=request, candidate=candidate, spec=spec)


def _cases(target: Target) -> Iterator[Case]:
    case = functools.partial(_case, target)
    yield case("large", (300, 264, 200), "large")
    yield case("large-rrr-fp16", (257, 264, 136), "large", dtype="fp16", layout="RRR")
    yield case("medium", (129, 136, 264), "medium")
    yield case("medium-split", (70, 72, 2056), "medium", out_dtype="fp32")
    for rows in (1, 17, 64):
        yield case(f"skinny-m{rows}", (rows, 136, 1096))
    for layout in LAYOUTS:
        yield case(f"layout-{layout}", (72, 88, 104), "general", layout=layout)
    for shape in (0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (67, 45, 133):
        yield case("shape-{}x{}x{}".format(*shape), shape)
    yield case("padded-rows", (70, 72, 80), lda=96, ldb=88, ldc=104)
    yield case("unaligned", (33, 40, 48), lda=51, align_b=2, align_c=2)
    yield case("strided-output", (33, 40, 48), ldc=130, incc=3)
    yield case("reversed", (33, 40, 48), lda=-48, incb=-1, ldc=-40)
    yield case("batched", (33, 72, 1032), batch=3, batch_stride_b=0, batch_stride_c=2400)
    yield case("empty-batch", (8, 8, 8), batch=0)
    for depth in (1, 7, 133):
        request = GemmRequest(19, 21, depth, lda=depth + 3, ldb=depth + 5, ldc=24, arch=target.name)
        ones = functools.partial(gemm_inputs, request, fill=1)
        yield Case(name=f"ones-k{depth}", request=request, inputs=ones)

    small = {"tile_m": 64, "tile_n": 64, "tile_k": 32, "warp_m": 2, "warp_n": 2}
    copies = (False, True) if target.copy_atoms else (False,)
    for pipeline, direct in itertools.product(("mem", "compv3", "compv4"), copies):
        spec = {**small, "pipeline": pipeline, "direct_to_lds": direct}
        name = f"{pipeline}-direct" if direct else pipeline
        yield case(name, (72, 88, 168), spec=spec, layout="RRR")
    turns = {"tile_m": 32, "tile_n": 64, "tile_k": 32, "warp_m": 2, "warp_n": 4}
    for direct in copies:
        spec = {**turns, "pipeline": "pingpong", "direct_to_lds": direct, "persistent": True}
        with contextlib.suppress(SpecError):
            resolve({**spec, "name": "case"}, target)
            shape = 40, 64 * (target.compute_units // 2) + 8, 200
            yield case("pingpong-direct" if direct else "pingpong", shape, spec=spec, layout="RRR")
    for copy in target.copy_atoms:
        spec = {**small, "direct_to_lds": True, "vector_a": copy.bytes // 2}
        yield case(f"copy-{copy.op}", (72, 88, 72), spec=spec)
    for atom in (each for each in target.mma_atoms if dtype_name(each.dtype) in FLOAT16):
        spec = small | dict(
            zip(("warp_tile_m", "warp_tile_n", "warp_tile_k"), atom.shape, strict=True)
        )
        yield case(f"atom-{atom.op}", (72, 88, 72), spec=spec, dtype=dtype_name(atom.dtype))
    if target.tensor_copy:
        yield from _producer_cases(target)
    yield case("cshuffle", (72, 88, 72), spec={**small, "epilogue": "cshuffle"})
    yield case("warp-k", (72, 88, 200), spec={**small, "tile_k": 64, "warp_n": 1, "warp_k": 2})
    yield case(
        "odd-tile", (200, 104, 104), spec={**small, "tile_m": 192, "tile_n": 96, "warp_m": 4}
    )
    tiny = {"tile_m": 32, "tile_n": 16, "tile_k": 32, "warp_m": 2, "warp_n": 1}
    spec = {**tiny, "persistent": True, "chiplet_swizzle": True, "epilogue": "cshuffle"}
    yield case("persistent", (7 * 32 - 5, 16 * (target.compute_units // 3), 40), spec=spec)
    yield from _fused_cases(target)
    yield from _narrow_cases(target)


def _fused_cases(target: Target) -> Iterator[Case]:
    case = functools.partial(_case, target)
    inputs = "bias:fp32,residual:bf16,output_scale:number"
    yield case("fused", (67, 88, 40), "general", inputs=inputs, activation="gelu", batch=2)
    fields: dict[str, Any] = {"inputs": "bias:bf16,y0:fp32_row", "epilogue": "tanh(x / 64) * y0"}
    yield case("fused-gated-split", (17, 144, 1096), activation="gated_silu", **fields)
    if target.tensor_copy:
        ring = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "warp_m": 8, "warp_n": 1}
        spec = {**ring, "pipeline": "producer", "epilogue": "engine", "persistent": True}
        fields = {"inputs": inputs, "activation": "gated_silu", "layout": "RRR"}
        yield case("fused-engine", (300, 400, 136), spec=spec, **fields)


def _narrow_cases(target: Target) -> Iterator[Case]:
    """The 8- and 4-bit cases: in the target's own floats if it has any, and in ones it widens."""
    case = functools.partial(_case, target)
    is_fnuz = any(atom.encoding.endswith("fnuz") for atom in target.mma_atoms)
    (fp8, bf8), (foreign, _) = (FLOAT8[1::2], FLOAT8[::2])[:: 1 if is_fnuz else -1]
    rows, blocks = "scale_a:fp32_row,scale_b:fp32_column", "scale_a:fp32_1x128,scale_b:fp32_128x128"
    yield case("fp8-rows", (67, 88, 208), "general", dtype=foreign, inputs=rows, layout="RRR")
    if target.wave_size < 64 and not target.shared_mma_atoms:
        return
    yield case("fp8-blocks", (40, 136, 336), dtype=fp8, dtype_b=bf8, inputs=blocks)
    halves: dict[str, Any] = {"inputs": f"{blocks}_halves", "activation": "gated_silu"}
    yield case("fp8-halves", (40, 448, 144), dtype=fp8, **halves)
    yield case("int8", (17, 72, 1104), dtype="int8")
    if target.scaled_mma_atoms:
        powers = "scale_a:e8m0_1x32,scale_b:e8m0_32x1"
        yield case("mxfp8", (67, 88, 208), "general", dtype=fp8, inputs=powers)
        yield case("mxfp4", (67, 88, 416), "general", dtype=FLOAT4, inputs=powers)
    if target.shared_mma_atoms:
        ring = {"tile_m": 128, "tile_n": 256, "tile_k": 128, "warp_m": 8, "warp_n": 1}
        spec = {**ring, "pipeline": "producer", "epilogue": "engine", "persistent": True}
        for name, inputs in ("rows", rows), ("blocks", blocks):
            yield case(f"fp8-engine-{name}", (300, 400, 400), spec=spec, dtype=fp8, inputs=inputs)


def _producer_cases(target: Target) -> Iterator[Case]:
    case = functools.partial(_case, target)
    ring = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "pipeline": "producer", "stages": 3}
    for layout in ("RCR", "RRC", "CCC", "CRR"):
        spec = {**ring, "warp_m": 4, "warp_n": 2}
        yield case(f"producer-{layout}", (200, 264, 456), spec=spec, layout=layout)

    ring |= {"warp_m": 4, "warp_n": 1}
    spec = {**ring, "tile_m": 192, "tile_n": 64, "tile_k": 128, "stages": 2}
    yield case("producer-odd-tile", (200, 136, 456), spec=spec, layout="CCR")
    spec = {**ring, "tile_m": 64, "warp_k": 2, "split_k": 5, "epilogue": "cshuffle"}
    yield case("producer-persistent", (333, 520, 328), spec={**spec, "persistent": True}, batch=2)

    ring["warp_m"] = 8
    for atom in (each for each in target.shared_mma_atoms if each.dtype.bits == 16):
        spec = {**ring, **dict.fromkeys(("tile_n", "warp_tile_n"), atom.shape[1])}
        yield case(f"atom-{atom.op}", (136, 264, 200), spec=spec, dtype=dtype_name(atom.dtype))
    spec = {**ring, "epilogue": "engine", "persistent": True, "chiplet_swizzle": True}
    shape = 300, 128 * (target.compute_units // 2) + 8, 72
    for out_dtype in ("bf16", "fp32"):
        yield case(f"engine-{out_dtype}", shape, spec=spec, out_dtype=out_dtype, batch=2)


def _peers(torch: Any, inputs: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """What a benchmark compares with: `torch.matmul`, which has one type and no epilogue."""
    a, b, out = (inputs[name] for name in ("a", "b", "out"))
    is_plain = out.dtype == a.dtype and a.element_size() == 2 and len(inputs) == 3
    return {"torch": lambda: torch.matmul(a, b, out=out)} if is_plain else {}


_SHAPES = {
    "large": [
        *((size, size, size) for size in (2048, 4096, 8192)),
        *[(4096, 14336, 4096), (8192, 1280, 8192), (6043, 5120, 2880)],
    ],
    "skinny": [
        (m, n, k) for n, k in [(8192, 8192), (28672, 4096), (384, 7168)] for m in (1, 16, 64, 256)
    ],
}

CONFORMANCE = Conformance(
    example=GemmRequest(512, 512, 512),
    cases=_cases,
    inputs=gemm_inputs,
    expect=_expect,
    benchmarks={
        name: [GemmRequest(*shape, "bf16") for shape in shapes] for name, shapes in _SHAPES.items()
    },
    peers=_peers,
    flops=2 * field("batch") * field("M") * field("N") * field("K"),
)
