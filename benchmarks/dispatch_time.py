"""The CPU time of `rocke.dispatch`, for a request that it has seen and for a new shape.

    python benchmarks/dispatch_time.py [ARCH ...]

It needs no GPU. Each figure is the median over rounds, of the mean of one round's requests. A
round is timed once with its requests made beforehand, and once with their construction.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import rocke
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

CALLS, ROUNDS = 200, 15
WEIGHTS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
HEADS = {"nhead_q": 32, "nhead_k": 8, "hdim_q": 128, "dtype": "bf16"}

Make = Callable[[], object]


def product(draw: random.Random, arch: str) -> Make:
    return partial(GemmRequest, draw.randint(1, 16384), *draw.choice(WEIGHTS), "bf16", arch=arch)


def prefill(draw: random.Random, arch: str) -> Make:
    sizes = dict.fromkeys(("seqlen_q", "seqlen_k"), draw.randint(65, 8192))
    batch = draw.randint(1, 16)
    return partial(AttentionRequest, batch=batch, **sizes, **HEADS, causal="top_left", arch=arch)


def decode(draw: random.Random, arch: str) -> Make:
    sizes = {"batch": draw.randint(1, 64), "seqlen_q": 1, "seqlen_k": draw.randint(1, 32768)}
    return partial(AttentionRequest, **sizes, **HEADS, arch=arch)


def microseconds(makers: Sequence[Make], *, constructs: bool) -> float:
    requests = [] if constructs else [make() for make in makers]
    start = time.process_time()
    if constructs:
        for make in makers:
            rocke.dispatch(make())
    for request in requests:
        rocke.dispatch(request)
    return (time.process_time() - start) / len(makers) * 1e6


def measure(kind: Callable[[random.Random, str], Make], arch: str) -> list[float]:
    """A repeated and a new request without their construction, and then with it."""
    draw, seen, rounds = random.Random(0), set(), []

    def unseen() -> Make:
        while (key := repr(make := kind(draw, arch))) in seen:
            pass
        seen.add(key)
        return make

    for _ in range(ROUNDS):
        made = (again := unseen())()
        rocke.dispatch(made)
        rounds.append(
            (
                microseconds([lambda made=made: made] * CALLS, constructs=False),
                microseconds([unseen() for _ in range(CALLS)], constructs=False),
                microseconds([again] * CALLS, constructs=True),
                microseconds([unseen() for _ in range(CALLS)], constructs=True),
            )
        )
    return list(map(statistics.median, zip(*rounds, strict=True)))


def main() -> None:
    print(f"{'us':16} repeated     new  ratio | constructed     new  ratio")
    for arch in sys.argv[1:] or ("gfx950", "sm90"):
        for kind in product, prefill, decode:
            old, new, made_old, made_new = measure(kind, arch)
            alone = f"{old:8.1f} {new:7.1f} {new / old:6.1f}"
            made = f"{made_old:11.1f} {made_new:7.1f} {made_new / made_old:6.1f}"
            print(f"{arch:7} {kind.__name__:8} {alone} | {made}", flush=True)


if __name__ == "__main__":
    main()
