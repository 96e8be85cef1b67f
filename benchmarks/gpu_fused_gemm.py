"""Fused and grouped GEMM on the local GPU, beside what torch does for the same result.

The sides take turns, and are replayed from graphs. Each result is first checked against float64.

python benchmarks/gpu_fused_gemm.py [fused] [grouped]
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import rocke
from rocke_family_gemm import grouped_matmul, matmul
from rocke_tune._benchmark import OURS, import_torch, interleaved

ROUNDS = 20
torch = import_torch()
functional = torch.nn.functional


def normal(*shape: int, scale: float = 1) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale


def require_right(result: Any, exact: Any) -> None:
    """One rounding to bf16, and a margin for the sum in fp32 of terms whose total is about 1."""
    if not ((result.double() - exact).abs() <= exact.abs() * 2**-8 + 2**-12).all():
        sys.exit("a result is wrong")


def report(name: str, flops: int, sides: Mapping[str, Callable[[], Any]]) -> None:
    seconds = interleaved(torch, sides, ROUNDS, graph=True)
    ours = seconds.pop(OURS)
    ratios = ", ".join(f"{time / ours:.3f} of {side}" for side, time in seconds.items())
    print(f"{name:44} {ours * 1e6:7.1f} us {flops / ours / 1e12:4.0f} TFLOP/s  {ratios}")


def gated(y: Any) -> Any:
    gate, up = y.chunk(2, dim=-1)
    return functional.silu(gate) * up


def fused(request: Any) -> None:
    m, n, k = request.M, request.N, request.K
    x, w, bias, residual = normal(m, k), normal(n, k, scale=k**-0.5), normal(n), normal(m, n)
    exact = functional.linear(x.double(), w.double(), bias.double())

    def compare(name: str, then: Callable[[Any], Any], **options: Any) -> None:
        ours = functools.partial(matmul, x, w.T, bias=bias, **options)
        require_right(ours(), then(exact))
        sides = {OURS: ours, "torch": lambda: then(functional.linear(x, w, bias))}
        report(f"{m}x{n}x{k}, bias, {name}", 2 * m * n * k, sides)

    compare("GELU", functional.gelu, activation="gelu")
    compare("gated SiLU", gated, activation="gated_silu")
    compare("residual", lambda y: y + residual, residual=residual)


def grouped(request: Any) -> None:
    """Each row goes to a group at random, and some groups are four times as likely as others."""
    total, n, k, groups = request.total, request.N, request.K, request.groups
    a, b = normal(total, k), normal(groups, n, k, scale=k**-0.5).mT
    chosen = torch.multinomial(torch.rand(groups, device="cuda") * 3 + 1, total, replacement=True)
    sizes = torch.bincount(chosen, minlength=groups)
    ends, ours = sizes.cumsum(0, dtype=torch.int32), functools.partial(grouped_matmul, a, b, sizes)
    pairs = zip(a.split(sizes.tolist()), b, strict=True)
    require_right(ours(), torch.cat([x.double() @ y.double() for x, y in pairs]))
    sides = {OURS: ours, "torch._grouped_mm": lambda: torch._grouped_mm(a, b, ends)}
    report(f"{total}x{n}x{k} in {groups} groups", 2 * total * n * k, sides)


SETS = {"fused": (fused, "gemm", "large"), "grouped": (grouped, "grouped_gemm", "experts")}


def main(names: list[str]) -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for measure, family, shapes in map(SETS.__getitem__, names or SETS):
        for request in rocke.families()[family].conformance.benchmarks[shapes]:
            measure(request)


if __name__ == "__main__":
    main(sys.argv[1:]) if {*sys.argv[1:]} <= SETS.keys() else sys.exit(__doc__)
