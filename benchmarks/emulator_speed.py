"""How fast the emulator runs rocKE's bf16 GEMM, beside NumPy's float32 product on the same cores.

    python benchmarks/emulator_speed.py

These are times of the host's CPU, and say nothing about a GPU's. It fails if a target is missed.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable

import ml_dtypes
import numpy as np

import rocke
import rocke_emulator
from rocke_family_gemm import matmul

MOST_SLOWDOWN, MOST_CHECKING_COST, MOST_MEGABYTES = 50, 4, 300
# BLAS threads spin for a while after a product, and would take the cores from the next contestant.
SETTLING_SECONDS = 0.2


def seconds(function: Callable[[], object]) -> float:
    """The time of the second of two calls, when threads and caches are warm."""
    time.sleep(SETTLING_SECONDS)
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def require_correct(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Within half a bf16 step of float64, plus what summing in float32 can lose."""
    right = b.astype(np.float64)
    right_magnitudes = abs(right)
    for start in range(0, len(a), 64):
        left = a[start : start + 64].astype(np.float64)
        exact = left @ right
        bound = 2.0**-8 * abs(exact) + 2.0**-20 * (abs(left) @ right_magnitudes)
        if not (abs(c[start : start + 64].astype(np.float64) - exact) <= bound).all():
            sys.exit(f"the emulated product is wrong, from row {start} on")


def measure(arch: str, size: int, rounds: int) -> tuple[float, ...]:
    """The median seconds of NumPy, of the emulator, and of the emulator with its checker."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, size, size), np.float32).astype(ml_dtypes.bfloat16)
    a32, b32 = a.astype(np.float32), b.astype(np.float32)

    def emulated(check: bool) -> np.ndarray:
        with rocke.emulate(check=check):
            return matmul(a, b.T, arch=arch)

    for check in (False, True):
        require_correct(emulated(check), a, b.T)
    contestants = [lambda: a32 @ b32.T, lambda: emulated(False), lambda: emulated(True)]
    times = [[seconds(contestant) for contestant in contestants] for _ in range(rounds)]
    return tuple(statistics.median(column) for column in zip(*times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024, help="M, N and K")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    missed = []
    print("target   NumPy ms  emulated ms  x NumPy  checked ms  x emulated")
    for arch in rocke_emulator.TARGETS:
        numpy, plain, checked = measure(arch, options.size, options.rounds)
        print(
            f"{arch}  {numpy * 1e3:9.1f}  {plain * 1e3:11.1f}  {plain / numpy:7.1f}"
            f"  {checked * 1e3:10.1f}  {checked / plain:10.2f}"
        )
        if plain > MOST_SLOWDOWN * numpy:
            missed.append(f"{arch} is over {MOST_SLOWDOWN} times as slow as NumPy")
        if checked > MOST_CHECKING_COST * plain:
            missed.append(f"checking on {arch} costs over {MOST_CHECKING_COST} times a plain run")
    print(f"peak memory, with the compiler and the reference: {peak_megabytes():.0f} MB")
    if peak_megabytes() > MOST_MEGABYTES:
        missed.append(f"the process took over {MOST_MEGABYTES} MB")
    if missed:
        sys.exit("missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
