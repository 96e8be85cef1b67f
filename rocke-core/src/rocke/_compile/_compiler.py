"""From a kernel's IR to a binary: its lowering, and a plugin's compiler."""

from __future__ import annotations

import os
import re

from attrs import frozen

from rocke._compile._cache import load, store
from rocke._compile._lowering import lower_kernel, require_kernel
from rocke._compile._sources import folder_digest
from rocke._compile._stages import dump, dump_folder, stages
from rocke._debug_sites import description_of
from rocke._errors import ArgumentError, CompileError, UnsupportedError, choices
from rocke._fork import no_fork
from rocke._registry import registry
from rocke._runtime._devices import get_target
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._serving import require_compiling
from rocke.ir import KernelDef, Type
from rocke.plugin import Compiler, Resources, Toolchain
from rocke.target import Target


def _preference(compiler: Compiler) -> tuple[bool, int]:
    return not os.environ.get(compiler.chosen_by), -compiler.priority


@no_fork()
def find_toolchain(target: Target, name: str | None = None) -> Toolchain:
    """The compiler of that name, or the best one that serves `target`."""
    compilers = [registry().get("compilers", name, "compiler")] if name else None
    reasons = []
    for compiler in sorted(compilers or registry().all("compilers"), key=_preference):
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
    if re.fullmatch(r"llvm\d\d", flavor) and flavor < (first := min(target.dialect.flavors)):
        raise ArgumentError(
            f"no LLVM flavor {flavor!r} for {target.name}; an LLVM before {first} does not know "
            f"the target's instructions, so use {first} or later"
        )
    return require_flavor(target, flavor)


def require_flavor(target: Target, flavor: str) -> str:
    """It refuses in the words of an engine, which knows only the pack's list."""
    if flavor not in target.dialect.flavors:
        remedy = choices(flavor, sorted(target.dialect.flavors))
        raise ArgumentError(f"no LLVM flavor {flavor!r} for {target.name}; {remedy}")
    return flavor


def default_flavor(arch: str | Target | None = None) -> str:
    """`ROCKE_LLVM_FLAVOR`, or else the flavor of the compiler in use."""
    return choose_flavor(get_target(arch), None)


def flavor_mismatch(flavor: str, toolchain: Toolchain) -> str:
    return f"ROCKE_LLVM_FLAVOR is {flavor}, but the compiler reads {toolchain.flavor}; unset it"


def lower_kernel_to_llvm(
    kernel: KernelDef, arch: str | Target | None = None, *, flavor: str | None = None
) -> str:
    """The LLVM IR of a kernel, by default in the flavor of the compiler in use."""
    target = get_target(arch)
    flavor = choose_flavor(target, flavor)
    return lower_kernel(kernel, target, flavor, lines=False)


@frozen
class Lowered:
    """A kernel's LLVM IR, with what a launch must know of the kernel."""

    name: str
    threads: int
    parameters: tuple[tuple[str, Type], ...]
    llvm_ir: str
    debug_sites: str

    @staticmethod
    def of(kernel: KernelDef, target: Target, flavor: str) -> Lowered:
        llvm_ir = lower_kernel(kernel, target, flavor, lines=True)
        sites = description_of(kernel)
        parameters = kernel.launch_parameters[:-1] if sites else kernel.launch_parameters
        return Lowered(kernel.name, kernel.threads, parameters, llvm_ir, sites)


@frozen
class _Compiled:
    llvm_ir: str
    _toolchain: Toolchain

    def resources(self, binary: bytes) -> Resources:
        return self._toolchain.resources(binary)

    @no_fork()
    def assembly(self) -> str:
        return self._toolchain.assembly(self.llvm_ir)


@no_fork()
def compile_kernel(
    kernel: KernelDef, arch: str | Target | None = None, *, compiler: str | None = None
) -> CompiledKernel:
    """Compile a kernel, through the cache on disk."""
    target = get_target(arch)
    require_compiling(getattr(kernel, "name", "a kernel"))
    toolchain = find_toolchain(target, compiler)
    flavor = choose_flavor(target, None, toolchain)
    if dump_folder():
        require_kernel(kernel, target)
        dump(kernel, target, stages(kernel, target, toolchain, flavor))
    return compile_lowered(Lowered.of(kernel, target, flavor), target, toolchain, flavor)


@no_fork()
def compile_stages(
    kernel: KernelDef, arch: str | Target | None = None, *, compiler: str | None = None
) -> dict[str, str]:
    """A kernel's text at each stage of its compiling, in order, by the stage's name.

    The names are those that its builder noted, and then "traced", "ordered", "pass NAME" for each
    plugin's pass, "waits", "simplified", "llvm" and "assembly". A kernel that was parsed starts at
    "ordered".
    """
    require_kernel(kernel, target := get_target(arch))
    require_compiling(kernel.name)
    toolchain = find_toolchain(target, compiler)
    return dict(stages(kernel, target, toolchain, choose_flavor(target, None, toolchain)))


def compile_lowered(
    kernel: Lowered, target: Target, toolchain: Toolchain, flavor: str
) -> CompiledKernel:
    plugin = folder_digest(type(toolchain).__module__)  # It links the binary, and may repair it.
    key = f"{target.name}\n{toolchain.identity}\n{plugin}\n{kernel.llvm_ir}"
    if (binary := load(key)) is None:
        try:
            binary = toolchain.compile(kernel.llvm_ir)
        except CompileError as error:
            if flavor == toolchain.flavor:
                raise
            raise CompileError(f"{flavor_mismatch(flavor, toolchain)}\n{error}") from None
        store(key, binary)
    return CompiledKernel(
        name=kernel.name,
        target=target,
        threads=kernel.threads,
        parameters=kernel.parameters,
        debug_sites=kernel.debug_sites,
        binary=binary,
        origin=_Compiled(kernel.llvm_ir, toolchain),
    )
