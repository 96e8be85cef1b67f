"""The kernels of examples/kernels on the local GPU, tuned, each beside its fastest peer in torch.

    python benchmarks/gpu_short_kernels.py [NAME...]

A ratio is the peer's time over ours. Each kernel is also timed on shapes that it was not made for.
"""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rocke
from rocke.dsl import In, Out, bf16, dot, grid, pipelined, zeros
from rocke_tune._benchmark import interleaved

ROUNDS = 30
Case = tuple[str, tuple[torch.Tensor, ...], torch.Tensor, str, Callable[[], Any]]
"""Its name, the kernel's arguments, the right result, and the peer with its name."""


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def softmax() -> Iterator[Case]:
    for shape in (16384, 4096), (65536, 1000), (2048, 32000), (512, 131072), (16384, 4099):
        x = normal(*shape)
        copy = torch.empty_like(x)
        yield str(shape), (x,), x.float().softmax(-1), "a copy", lambda x=x, y=copy: y.copy_(x)


def cluster_softmax() -> Iterator[Case]:
    yield from (case for case in softmax() if case[2].shape[1] > 8192)


def matmul() -> Iterator[Case]:
    shapes = (4096, 4096, 4096, 0), (4096, 4096, 4096, 1), (3000, 5120, 2560, 1)
    for m, n, k, is_turned in *shapes, (2048, 4099, 2048, 1), (2048, 2048, 4099, 1):
        a, b = normal(m, k), normal(n, k).T if is_turned else normal(k, n)
        name = f"{m}x{n}x{k}{', B by columns' * is_turned}"
        yield name, (a, b), a.float() @ b.float(), "cuBLAS", lambda a=a, b=b: a @ b


def stream_k_matmul() -> Iterator[Case]:
    for m, n, k in (512, 512, 32768), (128, 4096, 14336), (1536, 1536, 8192):
        a, b = normal(m, k), normal(k, n)
        yield f"{m}x{n}x{k}", (a, b), a.float() @ b.float(), "cuBLAS", lambda a=a, b=b: a @ b


@rocke.kernel(tune={"BN": [128, 256], "persistent": [False, True]})
def multicast_matmul(
    a: In["m k", bf16], b: In["k n", bf16], c: Out["m n", bf16], *, BN, persistent
):
    """The example's product, in which two workgroups fetch each tile of B together."""
    n, m = grid(n=BN, m=128, persistent=persistent, cluster=2)
    sums = zeros(m, n)
    for k in pipelined(k=64):
        sums += dot(a[m, k], b[k, n])
    c[m, n] = sums


def flash_attention() -> Iterator[Case]:
    for batch, length, features in (4, 4096, 128), (8, 1500, 128), (4, 4096, 64):
        qkv = tuple(normal(batch, heads, length, features) for heads in (32, 8, 8))

        def cudnn(qkv: Any = qkv) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                attend = torch.nn.functional.scaled_dot_product_attention
                return attend(*qkv, is_causal=True, enable_gqa=True)

        yield f"{batch}x{length}, D{features}", qkv, cudnn().float(), "cuDNN", cudnn


def example(name: str) -> Any:
    path = Path(__file__).parents[1] / "examples" / "kernels" / f"{name}.py"
    return runpy.run_path(str(path))[name]


def main(names: list[str]) -> None:
    print(torch.cuda.get_device_name())
    every = softmax, cluster_softmax, matmul, stream_k_matmul, flash_attention
    runs = {cases.__name__: (example(cases.__name__), cases) for cases in every}
    runs["multicast_matmul"] = multicast_matmul, matmul
    runs["unsplit_matmul"] = example("matmul"), stream_k_matmul
    for title in names or runs:
        kernel, cases = runs[title]
        print(title)
        for name, arguments, right, peer, theirs in cases():
            if not (kernel(*arguments).float() - right).norm() < 2**-7 * right.norm():
                raise SystemExit(f"{title} {name} is wrong")
            sides = {"rocKE": lambda k=kernel, x=arguments: k(*x), peer: theirs}
            ours, others = (t * 1e6 for t in interleaved(torch, sides, ROUNDS, graph=True).values())
            chosen = kernel.explain(*arguments).partition(" on ")[0]
            print(
                f"{name:30}{ours:7.0f} us, {peer} {others:7.0f} us  {others / ours:.2f}  {chosen}"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
