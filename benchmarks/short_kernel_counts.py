"""Counts the instructions that examples/kernels execute on gfx950, beside the same ones in Triton.

    python benchmarks/short_kernel_counts.py [NAME...]

Both run on the emulator, on the same arrays and tiles, and must agree. Triton's count is its least
over some counts of warps. These are counts, and not times.
"""

from __future__ import annotations

import dataclasses
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import rocke
import rocke_emulator
import triton_short_kernels

ARCH, ROOT = "gfx950", Path(__file__).parents[1]
_KINDS = "salu", "valu", "mfma", "smem", "vmem", "lds", "branch", "wait", "barrier"
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "fp8e4nv"}
_TYPES |= {"int32": "i32", "uint8": "u8"}
_compile = runpy.run_path(str(ROOT / "rocke-emulator/tests/triton_kernels.py"))["_compile"]
_random = np.random.default_rng(0)


class Case(NamedTuple):
    """`outputs` are Triton's last arrays, and its `sizes` follow them."""

    file: str
    name: str
    inputs: Sequence[np.ndarray]
    options: Mapping[str, Any]
    grid: tuple[int, ...]
    sizes: Sequence[int]
    constants: Mapping[str, int]
    warps: Sequence[int]


def normal(*shape: int, dtype: Any = ml_dtypes.bfloat16) -> np.ndarray:
    return _random.standard_normal(shape).astype(dtype)


def cases() -> Iterator[Case]:
    tile = {"BLOCK": 4096}
    yield Case("softmax", "softmax", [normal(8, 4096)], tile, (8,), [4096], tile, (4, 8))
    arrays = normal(8, 4096), normal(8, 4096), normal(4096)
    yield Case("add_rms_norm", "add_rms_norm", arrays, {}, (8,), [4096], tile, (4, 8))
    tile = {"T": 4, "E": 256, "K": 8}
    yield Case("top_k_softmax", "top_k_softmax", [normal(32, 256)], {}, (8,), [32], tile, (2, 4))
    keys, tile = _random.integers(0, 256, 8192, np.int32), {"BINS": 256, "BLOCK": 1024}
    yield Case("counting_sort", "counting_sort", [keys], {}, (1,), [8192], tile, (2, 4))
    arrays, tile = (normal(256, 4096), normal(4096, 256)), {"BM": 128, "BN": 128}
    yield Case(
        "matmul", "matmul", arrays, tile, (2, 2), [256, 256, 4096], tile | {"BK": 64}, (4, 8)
    )
    weights = _random.integers(0, 256, (256, 2048), np.uint8)
    for rows, tile in (16, {"BM": 16, "BN": 64}), (128, {"BM": 128, "BN": 128}):
        arrays = normal(rows, 4096, dtype=np.float16), weights, normal(256, 32, dtype=np.float16)
        grid, sizes = (1, 256 // tile["BN"]), [rows, 256, 4096, 2048, 32]
        yield Case("int4_matmul", "w4a16", arrays, tile, grid, sizes, tile, (4, 8))
    arrays, tile = [normal(1, 1, 2048, 128) for _ in "qkv"], {"BM": 128, "BN": 64}
    name = "flash_attention"
    yield Case(name, name, arrays, tile, (16, 1), [2048], tile | {"D": 128}, (4, 8))


def executed(counters: Mapping[str, int]) -> dict[str, int]:
    return {kind: counters[kind] for kind in _KINDS if counters[kind]}


def in_triton(case: Case, results: Sequence[np.ndarray], warps: int) -> dict[str, int]:
    kernel, inputs = getattr(triton_short_kernels, case.name), [x.copy() for x in case.inputs]
    count = len(kernel.arg_names) - len(case.constants) - len(case.sizes) - len(inputs)
    arrays = [*inputs, *map(np.zeros_like, results[-count:])]
    types = [*(f"*{_TYPES[x.dtype.name]}" for x in arrays), *["i32"] * len(case.sizes)]
    aligned = [
        x
        for x, size in zip(kernel.arg_names[len(arrays) :], case.sizes, strict=False)
        if not size % 16
    ]
    built = _compile(kernel, ARCH, types, case.constants, aligned=aligned, num_warps=warps)
    arguments = [*arrays, *np.int32(case.sizes), None, None]
    counters = rocke_emulator.run(
        built.binary, case.grid, built.block, arguments, lds_bytes=built.lds_bytes, check=False
    )
    ours, theirs = (x[-1].astype(np.float64) for x in (results, arrays))
    if not np.linalg.norm(ours - theirs) <= 2**-7 * np.linalg.norm(ours):
        raise SystemExit(f"{case.name} differs from Triton's result")
    return executed(dataclasses.asdict(counters))


def main(names: Sequence[str]) -> None:
    print(f"{'':16}{'rocKE':>9}{'Triton':>9}  ratio")
    for case in (case for case in cases() if not names or case.name in names):
        kernel = runpy.run_path(str(ROOT / f"examples/kernels/{case.file}.py"))[case.name]
        with rocke.emulate() as emulation:
            results = kernel(*(x.copy() for x in case.inputs), arch=ARCH, **case.options)
        ours, results = (
            executed(emulation.counters),
            results if type(results) is tuple else [results],
        )
        theirs = min(
            (in_triton(case, results, n) for n in case.warps), key=lambda x: sum(x.values())
        )
        totals = sum(ours.values()), sum(theirs.values())
        print(f"{case.name:16}{totals[0]:9}{totals[1]:9}  {totals[0] / totals[1]:5.2f}")
        for who, counts in ("rocKE", ours), ("Triton", theirs):
            print(f"    {who:8}", ", ".join(f"{count} {kind}" for kind, count in counts.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
