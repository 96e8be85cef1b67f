"""The host's time for one call of a plan, beside a Triton launch and `torch.mm`.

    python benchmarks/host_time.py

The product is small, so that the GPU keeps up. The sides take turns, and medians are reported.
"""

import itertools
import statistics
import time

import torch
import triton
import triton.language as tl

import rocke
from rocke_family_gemm import GemmRequest, matmul

SIZE, CALLS, ROUNDS = 128, 200, 40


@triton.jit
def triton_gemm(a, b, c, m, n, k, BLOCK: tl.constexpr):
    rows, columns = (tl.program_id(0) * 64 + tl.arange(0, 64)), tl.arange(0, BLOCK)
    left = tl.load(a + rows[:, None] * k + columns[None, :])
    right = tl.load(b + columns[:, None] + columns[None, :] * k)
    product = tl.dot(left, right).to(tl.bfloat16)
    tl.store(c + rows[:, None] * n + columns[None, :], product, rows[:, None] < m)


def main() -> None:
    a, w, out = torch.randint(-2, 3, (3, SIZE, SIZE), device="cuda").bfloat16()
    b, others = w.T, itertools.cycle([a.clone() for _ in range(64)])
    plan = rocke.dispatch(GemmRequest(4096, 4096, 4096, "bf16")).compile()
    expected = (a.double() @ b.double()).bfloat16()

    def launch_triton() -> torch.Tensor:
        triton_gemm[(SIZE // 64,)](a, b, out, SIZE, SIZE, SIZE, BLOCK=SIZE)
        return out

    sides = {
        "Triton launch": launch_triton,
        "plan(a, b, out=)": lambda: plan(a, b, out=out),
        "plan(a, b, out=), 64 a's in turn": lambda: plan(next(others), b, out=out),
        "plan(a, b)": lambda: plan(a, b),
        "matmul(a, b)": lambda: matmul(a, b),
        "torch.mm(a, b)": lambda: torch.mm(a, b),
    }
    for name, call in sides.items():
        out.zero_()
        if not torch.equal(call(), expected):
            raise SystemExit(f"{name} is wrong")

    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, call) in itertools.product(range(ROUNDS), sides.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times[name].append((time.perf_counter() - start) / CALLS)
    print(torch.cuda.get_device_name())
    for name, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["torch.mm(a, b)"])
        print(f"{name:34} {statistics.median(seconds) * 1e6:5.1f} us  {ratio:.2f} of torch.mm's")


if __name__ == "__main__":
    main()
