"""Fills the cache on disk from other processes, because tracing holds the interpreter's lock.

They are plain subprocesses: a GPU's driver does not survive a fork, and `multiprocessing` would run
the caller's script again. They report no errors. Whatever they could not do, the caller does itself
when it asks for the kernels, and so meets the error.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rocke._compile._kernels import compiled_kernels
from rocke._errors import ArgumentError
from rocke._registry import registry
from rocke._runtime._devices import get_target, matching_gpu, with_compute_units
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._serving import serving_now
from rocke.plugin import Family
from rocke.target import Target

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it._work()"
_WORTH_A_PROCESS = 3
"""Starting one takes about as long as compiling a program."""


def precompile(
    programs: Sequence[tuple[Family, Any, Target]],
    *,
    jobs: int | None,
    compiler: str | None = None,
    loads: bool = False,
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Compile these specs in up to `jobs` processes, by default one for each core.

    Args:
        loads: Load them on the local GPU too. A driver that compiles what it loads caches that.
        progress: It is called after each, from another thread.
    """
    if jobs is None:
        jobs = min(len(os.sched_getaffinity(0)), len(programs) // _WORTH_A_PROCESS)
    elif type(jobs) is not int or jobs < 1:
        raise ArgumentError(f"jobs is {jobs!r}; pass a count from 1, or None for every core")
    if (jobs := min(jobs, len(programs))) < 2 or not serving_now().may_compile:
        return
    tasks: collections.deque[str] = collections.deque()
    for family, spec, target in programs:
        task = family.name, family.spec_fields(spec), target.name, target.compute_units
        with contextlib.suppress(TypeError):  # A spec that is not data stays here.
            tasks.append(json.dumps([*task, compiler, loads]))

    def feed(worker: subprocess.Popen[str]) -> None:
        assert worker.stdout
        with contextlib.suppress(IndexError, OSError):
            while True:
                print(tasks.popleft(), file=worker.stdin, flush=True)
                if not worker.stdout.readline():
                    return
                progress()

    with contextlib.ExitStack() as stack:
        pool, workers = stack.enter_context(ThreadPoolExecutor(jobs)), []
        with contextlib.suppress(OSError):
            for _ in range(jobs):
                workers.append(worker := _start())
                stack.callback(_stop, worker)
        list(pool.map(feed, workers))


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable or "python3", "-c", _MAIN, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    with contextlib.suppress(OSError), worker:  # This closes its pipes, and waits.
        pass


def load(kernels: Sequence[CompiledKernel]) -> None:
    """Load them on the local GPU that runs them, if there is one."""
    for kernel in kernels:
        if device := matching_gpu(kernel.target):
            with device.activate():
                device.load(kernel.binary, kernel.name)


def _work() -> None:
    """Answers each line with an empty one. It ends with its input, and so with its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Plugins may print.
        for line in sys.stdin:
            name, fields, arch, compute_units, compiler, loads = json.loads(line)
            with contextlib.suppress(Exception):
                family = registry().get("families", name, "family")
                target = with_compute_units(get_target(arch), compute_units)
                kernels = compiled_kernels(
                    family, family.validate(fields, target), target, compiler
                )
                load(kernels if loads else ())
            print(file=answers, flush=True)
