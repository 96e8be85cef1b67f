"""Runs seeded random programs of `rocke.dsl`, and compares them with their meaning in NumPy.

    python tools/random_kernels.py 0 50 --arch gfx950 gfx1201

It prints each program that fails. All the arithmetic is exact, so results must be equal.
"""

import argparse
import linecache
import math
import random
import sys
import traceback
from collections import Counter

import numpy as np

import random_programs
from rocke.testing.guards import guarded


def kernel_of(program):
    scope, name = {"__name__": __name__}, f"<program {id(program)}>"
    linecache.cache[name] = len(program.source), None, program.source.splitlines(True), name
    exec(compile(program.source, name, "exec"), scope)
    return scope["program"]


def arrays_of(program):
    """The arguments, each lying in memory in a way of its own."""
    choose, arrays = random.Random(program.source), {}
    for name, tensor in program.arguments.items():
        array = tensor.for_numpy().array
        if tensor.dtype in ("u4", "i4"):
            arrays[name] = (array[..., ::2] & 15 | array[..., 1::2] << 4).astype(np.uint8)
        elif tensor.kind == "In" and 0 in tensor.values.strides and array.size:
            first = tuple(slice(None if x else 1) for x in tensor.values.strides)
            arrays[name] = np.broadcast_to(placed(array[first], choose), array.shape)
        elif tensor.kind != "Out":
            arrays[name] = placed(array, choose)
    return arrays


def build(program, arch):
    """Compiles and assembles it, and gives what it takes of the GPU."""
    plan = kernel_of(program).plan(**arrays_of(program), **program.options, arch=arch)
    return plan.kernels[-1].resources


def check(program, arch):
    """Runs it between guards, with the checker on, and compares the results."""
    with guarded(arch) as guards:
        results = guards.call(
            kernel_of(program), **arrays_of(program), **program.options, arch=arch
        )
    results = results if isinstance(results, tuple) else (results,)
    for (name, wanted), found in zip(program.expected.items(), results, strict=True):
        wrong = np.argwhere(found != wanted.array)
        assert not len(wrong), (
            f"{name} has {len(wrong)} wrong of {found.size}: {found[*wrong[0]]} at "
            f"{wrong[0]}, for {wanted.array[*wrong[0]]}"
        )


def placed(array, choose):
    """A copy that may be transposed, padded, misaligned, strided or reversed."""
    order = (
        choose.sample(range(array.ndim), array.ndim) if choose.random() < 0.3 else range(array.ndim)
    )
    first, step, spare = choose.choice(
        [(0, 1, 0)] * 6 + [(0, 1, 16), (1, 1, 3), (0, 2, 0), (0, -1, 0)]
    )
    *outer, inner = (array.shape[axis] for axis in order)
    shape = (*outer, first + inner * abs(step) + spare)
    memory = np.zeros(math.prod(shape) * array.itemsize + 256, np.uint8)
    view = np.ndarray(shape, array.dtype, memory, -memory.ctypes.data % 256)
    view = view[..., first : first + inner * abs(step)][..., ::step].transpose(np.argsort(order))
    view[...] = array
    return view


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--arch", nargs="+", default=["gfx950", "gfx1201"])
    parser.add_argument("--build", action="store_true", help="assemble them, and run nothing")
    parser.add_argument("--brief", action="store_true", help="print errors without programs")
    options, outcomes = parser.parse_args(), Counter()
    for seed in range(options.first, options.stop or options.first + 1):
        each = random_programs.program(seed)
        for arch in options.arch:
            try:
                (build if options.build else check)(each, arch)
                outcomes["passed"] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed} fails on {arch}: {error!r:.400}", flush=True)
                if not options.brief:
                    print(f"{each}\n{traceback.format_exc(-6)}")
                break
    print(dict(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
