"""A plan: one spec's compiled kernels, callable on arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from attrs import field, frozen

from rocke._compile import CompiledKernel
from rocke._errors import ArgumentError
from rocke._launch import run
from rocke.expr import Condition, Facts, evaluate
from rocke.plugin import Array, Call, Family, Program, Request
from rocke.target import Target

_WORKSPACE_ALIGNMENT = 16


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)


@frozen(kw_only=True, eq=False)
class Plan:
    """Call it with the family's arrays. Sizes may differ from the request's where the spec allows.

    Attributes:
        kernels: In launch order.
    """

    request: Request
    spec: Any
    target: Target
    kernels: tuple[CompiledKernel, ...]
    _family: Family = field(repr=False)
    _program: Program = field(repr=False)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that the planned request needs."""
        return int(evaluate(self._program.workspace_bytes, self._facts(self.request)))

    def __call__(
        self, *arrays: Any, stream: object = None, workspace: Array | None = None, **options: Any
    ) -> Any:
        """Run, and wait for the result. Without `workspace`, scratch memory is allocated."""
        call, facts = self._accept(self._family.bind(self.request, *arrays, **options))
        self._run(call, facts, workspace, stream)
        return call.finish()

    def time(self, *arrays: Any, repeats: int = 10, **options: Any) -> list[float]:
        """The seconds of each of some runs after a first, by the device's clock, without copies."""
        call, facts = self._accept(self._family.bind(self.request, *arrays, **options))
        return self._run(call, facts, None, None, repeats)

    def _run(
        self, call: Call, facts: Facts, workspace: Array | None, stream: object, repeats: int = 0
    ) -> list[float]:
        scratch = _workspace(workspace, evaluate(self._program.workspace_bytes, facts), call)
        steps = [
            (
                kernel,
                [evaluate(count, facts) for count in launch.grid],
                [evaluate(launch.arguments[name], facts) for name, _ in kernel.parameters],
            )
            for kernel, launch in zip(self.kernels, self._program.launches, strict=True)
        ]
        arrays, outputs = {**call.arrays, "workspace": scratch}, {*call.outputs, "workspace"}
        return run(steps, arrays, outputs, stream, repeats)

    def _facts(self, request: Request) -> Facts:
        return {**request.facts(), **self.target.facts}

    def _accept(self, calls: Iterable[Call]) -> tuple[Call, Facts]:
        for call in calls:
            facts = self._facts(call.request)
            if (reason := first_failure(self._program.conditions, facts)) is None:
                return call, facts
        raise ArgumentError(f"this plan cannot take these arrays: {reason}; dispatch for them anew")


def _workspace(given: Array | None, size: int, call: Call) -> Array:
    if given is None:
        spare = np.empty(size + _WORKSPACE_ALIGNMENT, np.uint8)
        return spare[-spare.ctypes.data % _WORKSPACE_ALIGNMENT :][:size]
    if not (
        isinstance(given, np.ndarray)
        and given.flags.c_contiguous
        and given.flags.writeable
        and not given.dtype.hasobject
    ):
        raise ArgumentError("the workspace must be a writable, contiguous NumPy array")
    if given.nbytes < size:
        raise ArgumentError(f"the workspace has {given.nbytes} bytes, but this call needs {size}")
    if size and given.ctypes.data % _WORKSPACE_ALIGNMENT:
        raise ArgumentError(f"the workspace must be aligned to {_WORKSPACE_ALIGNMENT} bytes")
    used = given.reshape(-1).view(np.uint8)[:size]
    for name, array in call.arrays.items():
        if np.may_share_memory(used, array):
            raise ArgumentError(f"the workspace overlaps {name}; give it memory of its own")
    return used
