"""Counts how the memory-bound kernels read their inputs on AMD's targets, on the emulator.

    python benchmarks/amd_memory_bound.py [NAME...] [--archs A,A...] [--widths N,N...] [--rows N]

A cell such as `1.00/16` has the bytes read over those that must be, and the mean bytes in a lane's
read of the input that has the narrowest. These are counts, and not times. It is a miss, marked `!`,
to read more than once, in less than the 16 bytes that a row's alignment allows, or with spills.
A row that does not fit on the chip is marked `~`, and may be read again.

Each array is counted by itself. Those that rows or heads share, such as weights and angles, those
with a few values for a row, such as indices, and partial sums stay in the cache. They are left out,
and the last column gives the most that lanes read from them, over the bytes that must be read.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import memory_bound
import rocke
import rocke_emulator
from rocke._runtime import _plan
from rocke.plugin import numpy_dtype

ELEMENTS = 2**16
ROW_BYTES = 2**17
"""What fits on the chip: a row's sums, and its inputs or the row in fp32, whichever is more.

It is a quarter of a CDNA workgroup's registers. With twice as much, LLVM spills most kernels.
"""
SMALL = 1 / 8
"""An array with under this share of the largest input's bytes has only a few values for a row."""
PARTIAL = 1 / 2
"""A workspace that is read for under this share of the input holds partial sums."""


class Arrays:
    """Makes NumPy arrays, and lists them."""

    def __init__(self) -> None:
        self.made: list[np.ndarray] = []
        self._random = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: str = "bf16") -> np.ndarray:
        return self.of(self._random.standard_normal(shape, np.float32).astype(numpy_dtype(dtype)))

    def of(self, values: np.ndarray) -> np.ndarray:
        self.made.append(values.copy())
        return self.made[-1]


class _Blanks(Arrays):
    """Its arrays are only for their sizes."""

    def normal(self, *shape: int, dtype: str = "bf16") -> np.ndarray:
        self.made.append(np.zeros(shape, numpy_dtype(dtype)))
        return self.made[-1]


class Count(NamedTuple):
    """One call's reads, as shares of the bytes that it must read, and what else is wrong."""

    times: float
    cached: float
    access_bytes: float
    fits: bool
    misses: Sequence[str]

    def __str__(self) -> str:
        mark = "!" if self.misses else " " if self.fits else "~"
        return f"{self.times:.2f}/{self.access_bytes:.3g}{mark}"


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


@contextlib.contextmanager
def _launches() -> Iterator[tuple[list[Any], list[tuple[np.ndarray, rocke_emulator.Traffic]]]]:
    """Lists the kernels that run in the block, and their traffic in each array, scratch too."""
    kernels, moved, run = [], [], _plan.run

    def counted_run(steps: Any, tensors: Any, *rest: Any) -> Any:
        owners = (_owner(tensor.storage.source) for tensor in tensors.values())
        arrays = list({id(array): array for array in owners}.values())
        kernels.extend(step.kernel for step in steps)
        with rocke_emulator.traffic(*arrays) as counts:
            moved.extend(zip(arrays, counts, strict=True))
            return run(steps, tensors, *rest)

    with mock.patch.object(_plan, "run", counted_run), rocke.emulate(check=True):
        yield kernels, moved


def count(case: memory_bound.Case, arch: str, rows: int, width: int) -> Count | None:
    """None for a width that the case cannot have."""
    if not (work := case(new := Arrays(), rows, width)):
        return None
    case(taller := _Blanks(), 2 * rows + 128, width)  # A case may round its rows up.
    growing = [x for x, y in zip(new.made, taller.made, strict=True) if x.size != y.size]
    with _launches() as (kernels, moved):
        work.call(arch=arch)

    inputs, shared = {*map(id, growing)}, {*map(id, new.made)} - {*map(id, growing)}
    shared |= {*map(id, work.shared)}
    work = work._replace(read=work.read - sum(array.nbytes for array in work.shared))
    least = SMALL * max(x.nbytes for x, y in moved if y.reads and id(x) not in shared)
    read, narrowest, misses = Counter[str](), 16.0, []
    for array, own in ((x, y) for x, y in moved if y.reads):
        is_partial = id(array) not in inputs and own.bytes_read < PARTIAL * work.read
        is_cached = id(array) in shared or array.nbytes < least or is_partial
        read["cached" if is_cached else "input" if id(array) in inputs else "own"] += own.bytes_read
        if not is_cached:
            narrowest = min(narrowest, mean := own.bytes_read / own.reads)
            if mean < math.gcd(16, width * array.itemsize):
                misses.append(f"it reads {array.dtype} in accesses of {mean:.3g} bytes")
    rows = max(rows, *(array.size // width for array in growing))
    times = (read["input"] + read["own"]) / work.read
    fits = max(work.read / rows, 4 * width) + work.kept <= ROW_BYTES
    if fits and times > 1:
        misses.append(f"it reads {times:.3f} times what it must")
    if read["input"] < (1 - 2 * SMALL) * work.read:
        misses.append("its kernels read less than the case says, or read a copy of an input")
    if spills := sum(kernel.resources.spills for kernel in kernels):
        misses.append(f"it spills {spills} registers")
    return Count(times, read["cached"] / work.read, narrowest, fits, misses)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="Cases, or modules of them")
    parser.add_argument("--archs", default=",".join(rocke_emulator.TARGETS))
    parser.add_argument("--widths", default=",".join(map(str, memory_bound.WIDTHS)))
    parser.add_argument("--rows", type=int, help=f"By default, enough for {ELEMENTS} elements")
    options = parser.parse_args(arguments)
    widths, misses = [*map(int, options.widths.split(","))], []
    print(f"{'counted on the emulator':36}", *(f"{x:9} " for x in widths), " cached")
    for case in memory_bound.cases(options.names):
        for arch in options.archs.split(","):
            print(f"{case.__name__:28}{arch:8}", end="")
            cached = 0.0
            for width in widths:
                rows = options.rows or 8 * math.ceil(ELEMENTS / width / 8)
                if found := count(case, arch, rows, width):
                    cached = max(cached, found.cached)
                    misses += (f"{case.__name__}, {arch}, {width}: {x}" for x in found.misses)
                print(f"{found or ''!s:>11}", end="", flush=True)
            print(f"{cached:8.2f}")
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
