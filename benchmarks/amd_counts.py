"""Counts the main loops of the dispatched bf16 GEMM and attention kernels, beside Triton's.

    python benchmarks/amd_counts.py [ARCH...]

These are counts from the final code objects, and from emulating them. They are not times.
It needs LLVM 22's `llvm-objdump-22` and `llvm-mca-22`.
"""

from __future__ import annotations

import dataclasses
import functools
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import rocke
import rocke_emulator
from machine_code import conflicts_per_mflop, main_loop, matrix_busy, others_per_mflop, vm_waits
from rocke._compile._compiler import find_toolchain
from rocke.plugin import Case, Request
from rocke.testing import run_case
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

_PEER = Path(__file__).parents[1] / "rocke-emulator" / "tests" / "triton_kernels.py"
_KINDS = {
    "v_mfma": "matrix",
    "v_wmma": "matrix",
    "ds_": "LDS",
    "buffer_": "global",
    "global_": "global",
    "v_": "VALU",
}
_SIDE = 256
_CDNA, _WMMA = ("gfx950", "gfx942"), ("gfx1151", "gfx1201", "gfx1250")
# Triton's tiles and warps. The first are those for CDNA, which spill on smaller chips, so on the
# WMMA targets its best count of them all is taken.
_GEMMS = [((256, 256, 64), 8), ((256, 128, 64), 8), ((256, 128, 32), 8), ((128, 128, 64), 4)]
_PREFILLS = [(128, 64, 4), (128, 64, 8), (128, 32, 8), (256, 64, 8)]

_Run = Callable[[int], Mapping[str, int]]
"""Emulates a kernel for a K, or a length, and gives the counters."""


def report(who: str, arch: str, binary: bytes, run: _Run, times: int) -> None:
    """At twice the size, a run does all but the main loop so many `times` as often."""
    loop = main_loop(binary)
    kinds = Counter(
        next((kind for prefix, kind in _KINDS.items() if i.mnemonic.startswith(prefix)), "scalar")
        for i in loop
    )
    parts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    resources = find_toolchain(rocke.get_target(arch)).resources(binary)
    conflicts = conflicts_per_mflop(loop, run(512), run(1024), times=times)
    # RDNA has no matrix unit of its own, and the later chips have other counters.
    timing = (
        arch in _CDNA and f"busy {matrix_busy(binary, loop, arch):.0%}, vmcnt {vm_waits(loop)}, "
    )
    print(
        f"  {who:7} {others_per_mflop(loop):5.1f} others/MFLOP ({parts})\n"
        f"{'':10}{timing or ''}"
        f"{resources.vector_registers} vector registers, {resources.spills} spills, "
        f"{conflicts:.1f} conflict cycles/MFLOP"
    )


def report_ours(request: Request, smaller: Callable[[int], Request], times: int) -> None:
    choice = rocke.dispatch(request)

    def run(size: int) -> Mapping[str, int]:
        with rocke.emulate(check=True) as emulation:
            outcome = run_case(Case(name="same kernel", request=smaller(size), spec=choice.spec))
        if outcome.failure:
            raise SystemExit(f"{request}: {outcome.failure}")
        return emulation.counters

    kernel = choice.compile().kernels[0]
    report("rocKE", choice.target.name, kernel.binary, run, times)


def run_peer(kernel: Any, grid: int, arrays: list[int], *scalars: object) -> Mapping[str, int]:
    normal = np.random.default_rng(0).standard_normal
    arguments = [
        *(normal(size).astype(ml_dtypes.bfloat16) for size in arrays),
        *scalars,
        None,
        None,
    ]
    return dataclasses.asdict(
        rocke_emulator.run(
            kernel.binary, (grid,), kernel.block, arguments, lds_bytes=kernel.lds_bytes, check=True
        )
    )


def leanest(arch: str, settings: list[Any], build: Callable[..., Any]) -> tuple[Any, Any]:
    """One of Triton's settings, and its kernel."""
    kernels = {each: build(*each) for each in (settings[:1] if arch in _CDNA else settings)}
    most = rocke.get_target(arch).shared_bytes
    fitting = (pair for pair in kernels.items() if pair[1].lds_bytes <= most)
    setting, kernel = min(fitting, key=lambda pair: others_per_mflop(main_loop(pair[1].binary)))
    print(f"  Triton's tile and warps: {setting}")
    return setting, kernel


def gemm(arch: str, triton: Mapping[str, Any]) -> None:
    def run(k: int) -> Mapping[str, int]:
        return run_peer(peer, 1, [_SIDE * k, _SIDE * k, _SIDE**2], *np.int32([_SIDE, _SIDE, k]))

    def build(tile: tuple[int, int, int], warps: int) -> Any:
        return dataclasses.replace(triton["BENCHMARK_GEMM"], tile=tile, warps=warps).compile(arch)

    print(f"{arch} GEMM")
    request = functools.partial(GemmRequest, dtype="bf16", arch=arch)
    report_ours(request(4096, 4096, 4096), lambda k: request(_SIDE, _SIDE, k), times=1)
    _, peer = leanest(arch, _GEMMS, build)
    report("Triton", arch, peer.binary, run, times=1)


def prefill_request(arch: str, features: int, batch: int, length: int) -> AttentionRequest:
    sizes = {"batch": batch, "seqlen_q": length, "seqlen_k": length, "hdim_q": features}
    heads = {"nhead_q": 8 * batch, "nhead_k": 2 * batch}
    return AttentionRequest(**sizes, **heads, dtype="bf16", causal="top_left", arch=arch)


def prefill(arch: str, features: int, triton: Mapping[str, Any]) -> None:
    def run(length: int) -> Mapping[str, int]:
        grid, scale = length // rows, np.float32(features**-0.5)
        return run_peer(peer, grid, [length * features] * 4, scale, np.int32(length))

    print(f"{arch} causal prefill, D{features}")
    request = functools.partial(prefill_request, arch, features)
    report_ours(request(4, 4096), functools.partial(request, 1), times=2)
    if features == 128 or (features == 64 and arch in _WMMA):
        build = functools.partial(triton["attention"], arch, features)
        (rows, *_), peer = leanest(arch, _PREFILLS, build)
        report("Triton", arch, peer.binary, run, times=2)


def serving(arch: str, queries: int, page_size: int) -> None:
    def request(batch: int, queries: int, keys: int, heads: int = 32) -> AttentionRequest:
        return AttentionRequest(
            batch=batch,
            nhead_q=heads,
            nhead_k=heads // 4,
            seqlen_q=queries,
            seqlen_k=keys,
            hdim_q=128,
            dtype="bf16",
            causal="bottom_right",
            page_size=page_size,
            inputs="block_table,seqused_k" * bool(page_size),
            arch=arch,
        )

    print(f"{arch} {'paged ' * bool(page_size)}{'prefill' if queries > 1 else 'decode'}, D128")
    whole = request(4, queries, queries) if queries > 1 else request(32, 1, 8192)
    report_ours(whole, lambda keys: request(1, 1, keys, heads=4), times=1)


def main() -> None:
    triton = runpy.run_path(str(_PEER))
    for arch in sys.argv[1:] or (*_CDNA, *_WMMA):
        gemm(arch, triton)
        for features in (64, 128, 256):
            prefill(arch, features, triton)
        for queries, page_size in ((4096, 16), (1, 0), (1, 16)):
            serving(arch, queries, page_size)


if __name__ == "__main__":
    main()
