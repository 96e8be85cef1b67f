"""The memory-bound kernels on the local GPU, each beside a copy of as many bytes.

    python benchmarks/gpu_memory_bound.py [NAME...] [--widths N,N...]

A ratio is the copy's time over ours. An input has 256 MiB in bf16.
"""

from __future__ import annotations

import argparse
import statistics
from typing import Any

import torch

import memory_bound
from memory_bound import WIDTHS
from rocke.plugin import numpy_dtype
from rocke_tune._benchmark import interleaved

ELEMENTS, ROUNDS = 2**27, 15


class Tensors:
    def normal(self, *shape: int, dtype: str = "bf16") -> torch.Tensor:
        return torch.randn(shape, device="cuda").to(getattr(torch, numpy_dtype(dtype).name))

    def of(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(values).cuda()


def checked(case: memory_bound.Case, width: int) -> memory_bound.Work | None:
    """Its work, once that has given the right result."""
    if work := case(Tensors(), -(-ELEMENTS // width), width):
        right = work.expected(torch).float()
        result = work.call()
        bound = 2**-4 if result.itemsize == 1 else 2**-7
        if not (result.float().view_as(right) - right).norm() <= bound * right.norm():
            raise SystemExit(f"{case.__name__} is wrong for rows of {width}")
    return work


def times(work: memory_bound.Work) -> tuple[float, float]:
    """Its seconds, and those of a copy: the faster of the driver's and a kernel's."""
    count = (work.read + work.written) // 4
    source, copy = (torch.empty(count, dtype=torch.bfloat16, device="cuda") for _ in "ab")
    sides = {
        "rocKE": work.call,
        "driver": lambda: copy.copy_(source),
        "kernel": lambda: torch.neg(source, out=copy),
    }
    ours, *theirs = interleaved(torch, sides, ROUNDS, graph=True).values()
    torch.cuda.empty_cache()  # Each graph has a pool of its own.
    return ours, min(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--widths", type=lambda text: [*map(int, text.split(","))], default=WIDTHS)
    options = parser.parse_args()
    print(
        f"{torch.cuda.get_device_name():28}", *(f"{x:7}" for x in options.widths), "   mean  worst"
    )
    for case in memory_bound.cases(options.names):
        ratios = []
        print(f"{case.__name__:28}", end="")
        for width in options.widths:
            if work := checked(case, width):
                ours, theirs = times(work)
                ratios.append(theirs / ours)
            print(f"{ratios[-1]:8.2f}" if work else f"{'':8}", end="", flush=True)
        print(f"{statistics.geometric_mean(ratios):8.2f}{min(ratios):7.2f}" if ratios else "")


if __name__ == "__main__":
    main()
