"""Counts the main loops of the dispatched bf16 GEMM and prefill kernels, beside Triton's.

    python benchmarks/amd_counts.py

These are counts of instructions in the final code objects. They are not times.
"""

from __future__ import annotations

import runpy
from collections import Counter
from pathlib import Path

import rocke
from machine_code import main_loop, others_per_mflop
from rocke.plugin import Case, Request
from rocke.testing import run_case
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

_PEER = Path(__file__).parents[1] / "rocke-emulator" / "tests" / "triton_kernels.py"
_KINDS = {"v_mfma": "MFMA", "ds_": "LDS", "buffer_": "global", "global_": "global", "v_": "VALU"}


def summary(binary: bytes) -> str:
    loop = main_loop(binary)
    kinds = Counter(
        next((kind for prefix, kind in _KINDS.items() if i.mnemonic.startswith(prefix)), "scalar")
        for i in loop
    )
    parts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    return f"{others_per_mflop(loop):5.1f} others/MFLOP ({parts})"


def report(name: str, request: Request, small: Request, peer: bytes | None) -> None:
    """`small` is a problem that the same kernel is first checked on."""
    choice = rocke.dispatch(request)
    (kernel,) = choice.compile().kernels
    with rocke.emulate(check=True) as emulation:
        outcome = run_case(Case(name="same kernel", request=small, spec=choice.spec))
    if outcome.failure:
        raise SystemExit(f"{name}: {outcome.failure}")
    print(f"{name}\n  rocKE   {summary(kernel.binary)}")
    if peer:
        print(f"  Triton  {summary(peer)}")
    print(f"  {kernel.resources}")
    print(f"  {emulation.counters['lds_bank_conflicts']} emulated LDS bank conflicts")


def prefill(arch: str, features: int, batch: int, length: int) -> AttentionRequest:
    sizes = {"batch": batch, "seqlen_q": length, "seqlen_k": length, "hdim_q": features}
    heads = {"nhead_q": 8 * batch, "nhead_k": 2 * batch}
    return AttentionRequest(**sizes, **heads, dtype="bf16", causal="top_left", arch=arch)


def main() -> None:
    triton = runpy.run_path(str(_PEER))
    for arch in ("gfx950", "gfx942"):
        gemms = (GemmRequest(size, size, size, "bf16", arch=arch) for size in (4096, 512))
        report(f"{arch} GEMM", *gemms, triton["benchmark_gemm"](arch).binary)
        for features in (64, 128, 256):
            requests = prefill(arch, features, 4, 4096), prefill(arch, features, 1, 300)
            peer = triton["attention"](arch, features).binary if features == 128 else None
            report(f"{arch} causal prefill, D{features}", *requests, peer)


if __name__ == "__main__":
    main()
