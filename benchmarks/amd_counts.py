"""Counts the main loop of the dispatched 4096^3 bf16 GEMM, beside Triton's for the same problem.

    python benchmarks/amd_counts.py

These are counts of instructions in the final code objects. They are not times.
"""

from __future__ import annotations

import runpy
from collections import Counter
from pathlib import Path

import rocke
from machine_code import main_loop, others_per_mflop
from rocke.plugin import Case
from rocke.testing import run_case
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


def main() -> None:
    triton_gemm = runpy.run_path(str(_PEER))["benchmark_gemm"]
    for arch in ("gfx950", "gfx942"):
        choice = rocke.dispatch(GemmRequest(4096, 4096, 4096, "bf16", arch=arch))
        (kernel,) = choice.compile().kernels
        request = GemmRequest(512, 512, 512, "bf16", arch=arch)
        with rocke.emulate(check=True) as emulation:
            outcome = run_case(
                Case(name="same kernel", request=request, spec=choice.spec.to_dict())
            )
        if outcome.failure:
            raise SystemExit(f"{arch}: {outcome.failure}")
        print(f"{arch} rocKE   {summary(kernel.binary)}")
        print(f"{arch} Triton  {summary(triton_gemm(arch).binary)}")
        print(f"       {kernel.resources}")
        print(f"       {emulation.counters['lds_bank_conflicts']} emulated LDS bank conflicts")


if __name__ == "__main__":
    main()
