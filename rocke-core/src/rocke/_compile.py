"""From a kernel's IR to a binary: passes, lowering, and a plugin's compiler."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from attrs import field, frozen

from rocke._cache import cached
from rocke._devices import get_target
from rocke._errors import ArgumentError, CompileError, IRError, UnsupportedError, choices
from rocke._launch import launch_on_arrays
from rocke._registry import registry
from rocke.ir import KernelDef, Type, derive_waits, optimize
from rocke.ir._lower import lower
from rocke.ir._verify import require_valid
from rocke.plugin import Resources, Toolchain
from rocke.target import Target


def prepare(kernel: KernelDef, target: Target) -> KernelDef:
    """The kernel after every pass, as it is lowered."""
    if not isinstance(kernel, KernelDef):
        raise ArgumentError(f"expected a KernelDef, such as KernelBuilder.kernel, not {kernel!r}")
    ops = target.op_table
    require_valid(kernel, ops)
    for plugin_pass in sorted(registry().all("passes"), key=lambda p: p.order):
        kernel = plugin_pass.run(kernel, target)
        try:
            require_valid(kernel, ops)
        except IRError as error:
            raise IRError(f"after the pass {plugin_pass.name}, {error}") from None
    kernel = optimize(derive_waits(kernel, ops, target.queues), ops)
    if kernel.threads > target.max_threads:
        raise IRError(f"{kernel.threads} threads > {target.max_threads} cap on {target.name}")
    if kernel.shared_bytes > target.shared_bytes:
        raise IRError(
            f"LDS budget {kernel.shared_bytes} > {target.shared_bytes} cap on {target.name}; "
            "use a smaller tile or fewer stages"
        )
    return kernel


def find_toolchain(target: Target, name: str | None = None) -> Toolchain:
    """The compiler of that name, or the best one that serves `target`."""
    compilers = [registry().get("compilers", name, "compiler")] if name else None
    reasons = []
    for compiler in sorted(compilers or registry().all("compilers"), key=lambda c: -c.priority):
        if compiler.backend == target.backend:
            try:
                toolchain: Toolchain = compiler.open(target)
            except UnsupportedError as error:
                reasons.append(f"{compiler.name}: {error}")
            else:
                return toolchain
    reasons = reasons or [f"none is installed for {target.backend}", *registry().problems]
    raise CompileError(f"no compiler serves {target.name}:" + "".join(f"\n  {r}" for r in reasons))


def choose_flavor(target: Target, flavor: str | None, toolchain: Toolchain | None = None) -> str:
    flavor = flavor or os.environ.get("ROCKE_LLVM_FLAVOR", "").strip().lower()
    if not flavor:
        compilers = [c for c in registry().all("compilers") if c.backend == target.backend]
        if not compilers:
            return target.dialect.default_flavor
        flavor = (toolchain or find_toolchain(target)).flavor
    if flavor not in target.dialect.flavors:
        remedy = choices(flavor, target.dialect.flavors)
        raise ArgumentError(f"no LLVM flavor {flavor!r} for {target.name}; {remedy}")
    return flavor


def flavor_mismatch(flavor: str, toolchain: Toolchain) -> str:
    return f"ROCKE_LLVM_FLAVOR is {flavor}, but the compiler reads {toolchain.flavor}; unset it"


def lower_kernel_to_llvm(
    kernel: KernelDef, arch: str | Target | None = None, *, flavor: str | None = None
) -> str:
    """The LLVM IR of a kernel, by default in the flavor of the compiler in use."""
    target = get_target(arch)
    flavor = choose_flavor(target, flavor)
    return lower(prepare(kernel, target), target.op_table, target.dialect, flavor, lines=False)


@frozen(kw_only=True, eq=False)
class CompiledKernel:
    """A kernel's binary, with what it was made from. Its LLVM IR carries the source lines."""

    name: str
    target: Target
    threads: int
    parameters: tuple[tuple[str, Type], ...]
    llvm_ir: str = field(repr=False)
    binary: bytes = field(repr=False)
    _toolchain: Toolchain = field(repr=False)

    @functools.cached_property
    def resources(self) -> Resources:
        return self._toolchain.resources(self.binary)

    def assembly(self) -> str:
        """The compiler's listing. It compiles again."""
        return self._toolchain.assembly(self.llvm_ir)

    def launch(self, grid: int | Sequence[int], *arguments: object, stream: object = None) -> None:
        """Run `grid` workgroups. Arrays go to pointer parameters; NumPy's are waited for."""
        launch_on_arrays(self, grid, arguments, stream)


def compile_kernel(
    kernel: KernelDef, arch: str | Target | None = None, *, compiler: str | None = None
) -> CompiledKernel:
    """Compile a kernel, through the cache on disk."""
    target = get_target(arch)
    toolchain = find_toolchain(target, compiler)
    kernel = prepare(kernel, target)
    flavor = choose_flavor(target, None, toolchain)
    llvm_ir = lower(kernel, target.op_table, target.dialect, flavor, lines=True)
    key = f"{target.name}\n{toolchain.identity}\n{llvm_ir}"
    try:
        binary = cached(key, lambda: toolchain.compile(llvm_ir))
    except CompileError as error:
        if flavor == toolchain.flavor:
            raise
        raise CompileError(f"{flavor_mismatch(flavor, toolchain)}\n{error}") from None
    return CompiledKernel(
        name=kernel.name,
        target=target,
        threads=kernel.threads,
        parameters=tuple((name, value.type) for name, value in kernel.parameters),
        llvm_ir=llvm_ir,
        binary=binary,
        toolchain=toolchain,
    )
