"""From a request to a code object with nothing cached, beside Triton's first compile.

    python benchmarks/compile_time.py [ROUNDS]

Each compile has a fresh process and an empty cache, and the two sides take turns. The clock counts
the CPU time of the process and its children. LLVM's share is from reading the text of the module to
writing the object.

As a process's `first` kernel, a compile includes all that its side loads or sets up after its own
import: plugins and LLVM for rocKE, and for Triton a hash of its own files too. As its `second`, it
follows the compile of a small fp16 GEMM.
"""

from __future__ import annotations

import itertools
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_PEER = Path(__file__).parents[1] / "rocke-emulator" / "tests" / "triton_kernels.py"
_ARCHS = ("gfx950", "gfx942")


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def ours(problem: str, arch: str, place: str) -> dict[str, float]:
    import rocke
    from rocke_family_attention import AttentionRequest
    from rocke_family_gemm import GemmRequest

    request: Any = GemmRequest(4096, 4096, 4096, "bf16", arch=arch)
    if problem == "prefill":
        sizes = {"batch": 4, "seqlen_q": 4096, "seqlen_k": 4096, "hdim_q": 128}
        heads = {"nhead_q": 32, "nhead_k": 8}
        request = AttentionRequest(**sizes, **heads, dtype="bf16", causal="top_left", arch=arch)
    if place == "second":
        rocke.dispatch(GemmRequest(64, 64, 64, "fp16", arch=arch)).compile(compiler="llvmlite")
    start = cpu_seconds()
    from rocke_backend_amdgpu._llvmlite import Embedded

    in_llvm, relocatable = [], Embedded.relocatable

    def timed(engine: Embedded, llvm_ir: str) -> bytes:
        before = cpu_seconds()
        result = relocatable(engine, llvm_ir)
        in_llvm.append(cpu_seconds() - before)
        return result

    Embedded.relocatable = timed
    rocke.dispatch(request).compile(compiler="llvmlite")
    (llvm,) = in_llvm
    return {"rocKE": cpu_seconds() - start, "LLVM": llvm}


def theirs(problem: str, arch: str, place: str) -> dict[str, float]:
    kernels = runpy.run_path(str(_PEER))
    if place == "second":
        kernels["Gemm"]("fp16", "RC", 16).compile(arch)
    start = cpu_seconds()
    if problem == "prefill":
        kernels["attention"](arch, 128)
    else:
        kernels["benchmark_gemm"](arch)
    return {"Triton": cpu_seconds() - start}


def in_a_fresh_process(byte_code: str, *arguments: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            **os.environ,
            **dict.fromkeys(("ROCKE_CACHE_DIR", "TRITON_CACHE_DIR"), cache),
            "PYTHONPYCACHEPREFIX": byte_code,
            "PYTHONDONTWRITEBYTECODE": "",
            "OPENBLAS_NUM_THREADS": "1",  # Its idle threads spin.
        }
        command = [sys.executable, __file__, *arguments]
        return dict(json.loads(subprocess.check_output(command, env=variables)))


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as byte_code:

        def both(*case: str) -> dict[str, float]:
            first, second = (in_a_fresh_process(byte_code, side, *case) for side in _SIDES)
            return first | second

        both("prefill", "gfx950", "second")  # This leaves the byte code that an install would.
        for case in itertools.product(("GEMM", "prefill"), _ARCHS, ("first", "second")):
            runs = [both(*case) for _ in range(rounds)]
            total, llvm, triton = (statistics.median(run[key] for run in runs) for key in runs[0])
            print(
                f"{' '.join(case):22} rocKE {total:.2f} s, LLVM {llvm:.2f}, Triton {triton:.2f}: "
                f"{triton / total:.2f} times as fast, {total / llvm:.2f} times LLVM's share"
            )


_SIDES = {"ours": ours, "theirs": theirs}

if __name__ == "__main__":
    if len(sys.argv) == 5:
        print(json.dumps(_SIDES[sys.argv[1]](*sys.argv[2:])))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 5)
