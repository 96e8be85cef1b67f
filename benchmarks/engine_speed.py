"""The two engines beside each other and beside LLVM, and selection in C beside Python's dispatch.

python benchmarks/engine_speed.py
"""

from __future__ import annotations

import functools
import gc
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))

import rocke
from engine_build import build, run
from rocke._compile._compiler import find_toolchain
from rocke.ir import KernelDef, Op, Region, SSAValue, optimize, parse, serialize, verify
from rocke.ir._lower import lower
from rocke.target import Target
from rocke.testing import cases
from rocke_engine._engine import native
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

ARCH, FLAVOR, ROUNDS = "gfx950", "llvm22", 5
PREFILL = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096}
PROBLEMS: dict[str, tuple[type, str, dict[str, Any]]] = {
    "gemm": (GemmRequest, "M", {"M": 4096, "N": 4096, "K": 4096, "dtype": "bf16"}),
    "attention": (AttentionRequest, "seqlen_k", {**PREFILL, "hdim_q": 128, "dtype": "bf16"}),
}


def interleaved(*sides: Callable[[], object]) -> list[float]:
    """The shortest seconds of each."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for side, own in zip(sides, times, strict=True):
            gc.collect()
            start = time.process_time()
            side()
            own.append(time.process_time() - start)
    return list(map(min, times))


def repeated(text: str, count: int) -> KernelDef:
    """That kernel's body so many times over. Each has its own parameters, so no op has a twin."""
    copies = [parse(text) for _ in range(count)]
    parameters = [
        p._replace(name=f"{p.name}{n}") for n, c in enumerate(copies) for p in c.parameters
    ]
    condition, ops = SSAValue(rocke.ir.i1), []
    for copy in copies:
        arms = (Region((), (*body, Op("yield"))) for body in (copy.ops, ()))
        ops.append(Op("if", (condition,), (), {}, tuple(arms)))
    unknown = Op("icmp", (next(v for _, v in parameters if v.type == rocke.ir.i32),) * 2)
    unknown = attrs.evolve(unknown, results=(condition,), attributes={"predicate": "eq"})
    return attrs.evolve(copies[0], parameters=tuple(parameters), ops=(unknown, *ops))


def compare(name: str, text: str, target: Target, *, with_llvm: bool) -> None:
    ops, pack = target.op_table, native().Target(target.pack())

    def python_whole() -> KernelDef:
        verify(kernel := parse(text), ops)
        python_lowering(kernel := optimize(kernel, ops))
        return kernel

    def engine_whole() -> Any:
        (kernel := native().Kernel(text)).optimize(pack)
        engine_lowering(kernel)
        return kernel

    def python_lowering(kernel: KernelDef) -> str:
        return lower(kernel, ops, target.dialect, FLAVOR, lines=True)

    def engine_lowering(kernel: Any) -> str:
        return str(kernel.lower(pack, FLAVOR, True))

    lowerings = (
        functools.partial(python_lowering, python_whole()),
        functools.partial(engine_lowering, engine_whole()),
    )
    if (llvm_ir := lowerings[0]()) != lowerings[1]():
        raise SystemExit(f"the engines differ on {name}")
    compiling = [functools.partial(find_toolchain(target).compile, llvm_ir)] * with_llvm
    ours, theirs, whole_ours, whole_theirs, *llvm = interleaved(
        *lowerings, python_whole, engine_whole, *compiling
    )
    count = text.count("\n")
    print(f"{name}, {count} ops; µs an op")
    for what, python, cpp in ("lowering", ours, theirs), ("from text", whole_ours, whole_theirs):
        each = f"Python {python / count * 1e6:6.2f}  C++ {cpp / count * 1e6:5.2f}"
        print(f"  {what:10}{each}  {python / cpp:4.1f} times as fast")
    for seconds in llvm:
        print(f"  Python's lowering takes {ours / seconds:.2f} of LLVM's {seconds:.2f} s")


def lowering() -> None:
    target, texts = rocke.get_target(ARCH), []
    for family, (kind, _, fields) in PROBLEMS.items():
        (kernel,) = rocke.dispatch(kind(**fields, arch=ARCH)).build()
        texts.append(rocke.serialize_for_engine(kernel, target))
        compare(family, texts[-1], target, with_llvm=True)
    for case in (case for family in PROBLEMS for case in cases(family, ARCH)):
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        texts.append(rocke.serialize_for_engine(choice.build()[0], target))
    largest, roomy = max(texts, key=len), attrs.evolve(target, shared_bytes=2**30)
    compare("the largest", largest, target, with_llvm=True)
    for count in (3, 10):
        compare(f"{count} times that", serialize(repeated(largest, count)), roomy, with_llvm=False)


def selection(folder: Path) -> None:
    options = "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_UNITY_BUILD=ON"
    program = build(Path(__file__).with_name("select_time"), folder / "build", *options)
    for family, (kind, size, fields) in PROBLEMS.items():
        rocke.build_bundle(folder / family, [request := kind(**fields, arch=ARCH)], binaries=False)
        words = (word for pair in fields.items() for word in pair)
        output = run(program / "select_time", folder / family, ARCH, family, size, *words)
        again, anew = (float(line) * 1e6 for line in output.split())
        python = min(timeit.repeat(functools.partial(rocke.dispatch, request), number=10**4)) * 100
        print(f"{family}: C selects in {again:.2f} µs, and a new problem in {anew:.1f} µs;")
        print(f"  Python's cached dispatch takes {python:.2f} µs")


if __name__ == "__main__":
    lowering()
    with tempfile.TemporaryDirectory() as scratch:
        selection(Path(scratch))
