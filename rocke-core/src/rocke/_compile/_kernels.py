"""From a choice to a plan: its kernels come from a bundle, from memory, or from the compiler."""

from __future__ import annotations

import functools
from typing import Any, Protocol

from rocke._compile._cache import cache_dir
from rocke._compile._compiler import choose_flavor, compile_kernel, compile_lowered, find_toolchain
from rocke._compile._counts import shared_spec
from rocke._compile._lowering import backend
from rocke._compile._spec_cache import lowered_kernels
from rocke._compile._stages import dump_folder
from rocke._registry import registry
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._plan import Plan
from rocke._runtime._serving import require_compiling, served_plan
from rocke.plugin import Family, Program, Request
from rocke.target import Target


class _Choice(Protocol):
    @property
    def request(self) -> Request: ...
    @property
    def target(self) -> Target: ...
    @property
    def spec(self) -> Any: ...
    @property
    def kernel_id(self) -> str: ...


def plan_for(choice: _Choice, family: Family, program: Program, compiler: str | None) -> Plan:
    plan: Plan | None = served_plan(choice) if compiler is None else None
    if plan:
        return plan
    require_compiling(choice.kernel_id)
    return Plan(
        request=choice.request,
        spec=choice.spec,
        target=choice.target,
        kernels=compiled_kernels(family, choice.spec, choice.target, compiler),
        family=family,
        program=program,
    )


def compiled_kernels(
    family: Family, spec: Any, target: Target, compiler: str | None
) -> tuple[CompiledKernel, ...]:
    """A spec's kernels, from memory, from the disk or from the compiler."""
    toolchain = find_toolchain(target, compiler)
    flavor = choose_flavor(target, None, toolchain)
    setting = (registry(), toolchain.identity, flavor, cache_dir(), backend(), dump_folder())
    return _kernels(family, shared_spec(family, spec, target), target, compiler, setting)


@functools.lru_cache(maxsize=256)
def _kernels(
    family: Family, spec: Any, target: Target, compiler: str | None, setting: tuple[object, ...]
) -> tuple[CompiledKernel, ...]:
    """`setting` is all else that the result depends on."""
    if dump_folder():  # The cache of specs would skip the stages.
        launches = family.program(spec, target).launches
        return tuple(compile_kernel(each.build(), target, compiler=compiler) for each in launches)
    toolchain = find_toolchain(target, compiler)
    flavor = choose_flavor(target, None, toolchain)
    kernels = lowered_kernels(family, spec, target, flavor)
    return tuple(compile_lowered(kernel, target, toolchain, flavor) for kernel in kernels)
