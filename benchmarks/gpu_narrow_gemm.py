"""The large GEMM shapes in fp8 and int8 on the local GPU, beside torch. Results are bf16.

Each side's error is the largest, as a share of the sum of the terms' sizes, against float64 on the
first rows. torch's int8 product has int32 results and no scales, and so has ours there.

python benchmarks/gpu_narrow_gemm.py [KIND ...]
"""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

import rocke
from rocke_family_gemm import matmul
from rocke_tune._benchmark import interleaved

ROUNDS, CHECKED_ROWS = 20, 256
KINDS = ("tensor", "row", "block", "tensor-fast", "row-fast", "int8")

Shape = tuple[int, int, int]
Side = Callable[..., torch.Tensor]


def scales(rows: int, depth: int, block: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Column-major, as torch wants A's; and one for each element."""
    shape = -(-depth // block[1]), -(-rows // block[0])
    own = (torch.rand(shape, device="cuda") + 0.5).T
    spread = own.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return own, spread[:rows, :depth].double()


def problem(kind: str, m: int, n: int, k: int) -> tuple[Side, Side, torch.Tensor, torch.Tensor]:
    """Both sides, and the real values of A's first rows and of B."""
    if kind == "int8":
        a, b = (torch.randint(-128, 128, (x, k), device="cuda", dtype=torch.int8) for x in (m, n))
        ours = functools.partial(matmul, a, b.T)
        return ours, lambda: torch._int_mm(a, b.T), a[:CHECKED_ROWS].double(), b.T.double()
    a, b = (torch.randn(x, k, device="cuda").to(torch.float8_e4m3fn) for x in (m, n))
    name, _, fast = kind.partition("-")
    blocks = {"tensor": ((m, k), (n, k)), "row": ((1, k),) * 2, "block": ((1, 128), (128, 128))}
    (scale_a, each_a), (scale_b, each_b) = map(scales, (m, n), (k, k), blocks[name])
    scale_b = scale_b.contiguous().T
    if name == "row":
        scale_a, scale_b = scale_a.reshape(-1)[:, None], scale_b.reshape(-1)[None]
    options: dict[str, Any] = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": torch.bfloat16}
    return (
        functools.partial(matmul, a, b.T, **options, fast_accum=bool(fast)),
        functools.partial(torch._scaled_mm, a, b.T, **options, use_fast_accum=bool(fast)),
        a[:CHECKED_ROWS].double() * each_a[:CHECKED_ROWS],
        (b.double() * each_b).T,
    )


def compare(kind: str, shape: Shape) -> float | None:
    ours, theirs, a, b = problem(kind, *shape)
    exact, sizes, sides = a @ b, a.abs() @ b.abs(), {"rocKE": ours}
    allowed = 2**-8 * exact.abs() + 2**-10 * (1 + ("fast" in kind) * shape[2] / 2048) * sizes
    if not ((ours()[:CHECKED_ROWS] - exact).abs() <= allowed * (kind != "int8")).all():
        raise SystemExit(f"{kind} {shape} is wrong")
    try:
        theirs()
        sides["torch"] = theirs
    except (RuntimeError, ValueError, NotImplementedError) as error:
        print(f"torch refuses: {str(error).splitlines()[0]:.80}")
    seconds, line = interleaved(torch, sides, ROUNDS), f"{kind:12}{shape!s:22}"
    for side, time in seconds.items():
        worst = ((sides[side]()[:CHECKED_ROWS] - exact).abs() / sizes).max()
        line += f"{side} {2e-12 * shape[0] * shape[1] * shape[2] / time:5.0f} T/s, {worst:.1e}  "
    ratio = seconds["torch"] / seconds["rocKE"] if "torch" in seconds else None
    print(line, f"{ratio:.2f}" if ratio else "")
    return ratio


def main(kinds: list[str]) -> None:
    torch.manual_seed(0)
    requests = rocke.families()["gemm"].conformance.benchmarks["large"]
    shapes = [(x.M, x.N, x.K) for x in requests]  # type: ignore[attr-defined]
    for kind in kinds or KINDS:
        if ratios := list(filter(None, (compare(kind, shape) for shape in shapes))):
            print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.3f}\n")


if __name__ == "__main__":
    main(sys.argv[1:]) if set(sys.argv[1:]) <= set(KINDS) else sys.exit(f"{__doc__}\n{KINDS}")
