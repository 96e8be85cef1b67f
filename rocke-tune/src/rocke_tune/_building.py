"""Compiles specs in other processes, because tracing a kernel holds the interpreter's lock."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from attrs import frozen

from rocke import (
    CompiledKernel,
    CompileError,
    LaunchError,
    Plan,
    RockeError,
    compile_kernel,
    families,
)
from rocke.ir import Type
from rocke.plugin import Family, Request, Resources
from rocke.target import Target
from rocke.tuning import Point, find_toolchain, local_target, matching_gpu


@frozen(kw_only=True)
class Binary:
    """A compiled kernel, in a form that can leave its process. `ops` names those that it uses."""

    name: str
    threads: int
    parameters: tuple[tuple[str, Type], ...]
    code: bytes
    debug_sites: str
    llvm_ir: str
    ops: frozenset[str]


Built = tuple[Binary, ...] | str
"""A spec's kernels, or why it has none."""


def _build(family_name: str, arch: str, spec: Any, *, compute_units: int, is_timed: bool) -> Built:
    family, target = families()[family_name], local_target(arch, compute_units)
    binaries = []
    try:
        for launch in family.program(spec, target).launches:
            compiled = compile_kernel(kernel := launch.build(), target)
            if is_timed and (device := matching_gpu(target)):
                # A driver that compiles what it loads caches that, and so spares the parent.
                with contextlib.suppress(LaunchError), device.activate():
                    device.load(compiled.binary, compiled.name)
            binaries.append(
                Binary(
                    name=compiled.name,
                    threads=compiled.threads,
                    parameters=compiled.parameters,
                    code=compiled.binary,
                    debug_sites=compiled.debug_sites,
                    llvm_ir=compiled.llvm_ir,
                    ops=frozenset(op.name for op in kernel.walk()),
                )
            )
    except RockeError as error:
        return f"it does not compile: {error}"
    return tuple(binaries)


def _start_worker() -> None:
    """Ctrl-C is the parent's to handle. If the parent is killed, nobody else would end this."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def build_all(
    family: Family, target: Target, specs: list[Any], jobs: int, *, is_timed: bool
) -> Iterator[tuple[Any, Built]]:
    """Each spec as it is finished."""
    find_toolchain(target)  # without one, say so once
    build = functools.partial(_build, family.name, target.name, compute_units=target.compute_units)
    if min(jobs, len(specs)) <= 1:
        yield from ((spec, build(spec, is_timed=False)) for spec in specs)
        return
    context = multiprocessing.get_context("spawn")  # a GPU's driver does not survive a fork
    with contextlib.ExitStack() as stack:
        pool = ProcessPoolExecutor(min(jobs, len(specs)), context, _start_worker)
        stack.callback(pool.shutdown, cancel_futures=True)
        try:
            futures = {pool.submit(build, spec, is_timed=is_timed): spec for spec in specs}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BrokenProcessPool:
            raise CompileError(
                "a process that was compiling died, perhaps for lack of memory; use fewer --jobs"
            ) from None


@frozen
class _Origin:
    llvm_ir: str
    _target: Target

    def resources(self, binary: bytes) -> Resources:
        return find_toolchain(self._target).resources(binary)

    def assembly(self) -> str:
        return find_toolchain(self._target).assembly(self.llvm_ir)


@frozen(eq=False)
class Workshop:
    """The compiled specs of one family for one target."""

    family: Family
    target: Target
    built: Mapping[Any, Built]

    def failure(self, point: Point) -> str | None:
        return built if isinstance(built := self.built[point.spec], str) else None

    def binaries(self, point: Point) -> tuple[Binary, ...]:
        return () if isinstance(built := self.built[point.spec], str) else built

    def plan(self, point: Point, request: Request) -> Plan:
        kernels = tuple(
            CompiledKernel(
                name=each.name,
                target=self.target,
                threads=each.threads,
                parameters=each.parameters,
                binary=each.code,
                debug_sites=each.debug_sites,
                origin=_Origin(each.llvm_ir, self.target),
            )
            for each in self.binaries(point)
        )
        return Plan(
            request=request,
            spec=point.spec,
            target=self.target,
            kernels=kernels,
            family=self.family,
            program=point.program,
        )
