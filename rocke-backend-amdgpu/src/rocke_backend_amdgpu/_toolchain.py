"""Makes either compiler safe to call, and its code safe to run.

LLVM ends the process when it meets an intrinsic that the processor lacks. A module that uses only
those known to be there is compiled in this process. Any other goes to a child process.
"""

from __future__ import annotations

import functools
import re
from typing import Protocol

import msgpack
from attrs import frozen

from rocke import CompileError, UnsupportedError
from rocke.plugin import Resources, isolated
from rocke.target import Target
from rocke_backend_amdgpu import _errata
from rocke_backend_amdgpu._dialect import HAS_ERRATA, NO_PACKED_F32, flavor_of
from rocke_backend_amdgpu._elf import Elf

_NT_AMDGPU_METADATA = 32

_TO_LDS = r"amdgcn\.raw\.ptr\.buffer\.load\.lds\([^,]+, [^,]+, i32 "
_EVERYWHERE = (
    r"([su]min|[su]max|ctpop|ctlz)\.(v\d+)?i(8|16|32|64)\(",
    r"(minnum|maxnum|fma|fabs|sqrt|exp2|log2)\.(v\d+)?f(16|32)\(",
    r"amdgcn\.(workitem\.id\.x|workgroup\.id\.[xyz]|readfirstlane\.i32|ds\.bpermute)\(",
    r"(expect\.i1|amdgcn\.(perm|mbcnt\.(lo|hi)))\(",
    r"amdgcn\.(sched(\.group)?\.barrier|s\.(barrier|setprio)|exp2\.f32)\(",
    r"amdgcn\.(update\.dpp|readlane)\.i32\(",
    r"(floor|ceil|rint|trunc|copysign|fpto[su]i\.sat\.(v\d+)?i(8|16|32|64))\.(v\d+)?f32\(",
    r"amdgcn\.(log|sqrt|rsq|rcp|sin|cos)\.f32\(",
    r"amdgcn\.make\.buffer\.rsrc(\.p8)?\.p1\(",
    r"amdgcn\.raw\.ptr\.buffer\.(load|store)\.(i8|i16|i32|v2i32|v4i32)\(",
)
_CDNA3 = (
    *_EVERYWHERE,
    r"amdgcn\.(s\.waitcnt|ballot\.i64)\(",
    r"amdgcn\.mfma\.f32\.(16x16x16|32x32x8)(f16|bf16\.1k)\(",
    _TO_LDS + "4,",
)
_CDNA4 = (
    *_CDNA3,
    r"amdgcn\.permlane(16|32)\.swap\(",
    r"amdgcn\.mfma\.f32\.(16x16x32|32x32x16)\.b?f16\(",
    r"amdgcn\.ds\.read\.tr16\.b64\.v4i16\(",
    _TO_LDS + "16,",
)
_GFX11 = (
    *_EVERYWHERE,
    r"amdgcn\.(s\.waitcnt|ballot\.i32|permlanex16\.i32)\(",
    r"amdgcn\.wmma\.f32\.16x16x16\.(f16\.v8f32\.v16f16|bf16\.v8f32\.v16i16)\(",
)
_GFX12 = (
    *_EVERYWHERE,
    r"amdgcn\.(s\.wait\.dscnt|ballot\.i32|permlanex16\.i32)\(",
    r"amdgcn\.wmma\.f32\.16x16x16\.(f16\.v8f32\.v8f16|bf16\.v8f32\.v8i16)\(",
)
_GFX1250 = (
    *_EVERYWHERE,
    r"amdgcn\.(s\.wait\.(dscnt|asynccnt)|ballot\.i32|permlanex16\.i32)\(",
    r"amdgcn\.wmma\.f32\.16x16x32\.(b?f16)\.v8f32\.v16b?f16\(",
    r"amdgcn\.(global\.load\.async\.to\.lds\.b(32|64|128)|ds\.load\.tr16\.b128\.v8i16)\(",
)
_KNOWN = {
    "gfx942": _CDNA3,
    "gfx950": _CDNA4,
    "gfx1151": _GFX11,
    "gfx1201": _GFX12,
    "gfx1250": _GFX1250,
}


@functools.cache
def _unknown_call(processor: str) -> re.Pattern[str]:
    known = "|".join(_KNOWN[processor])
    return re.compile(rf'call (?!\w+ asm sideeffect "",)[^@\n]*+(?!@llvm\.(?:{known}))')


class Engine(Protocol):
    """A compiler. It can be pickled."""

    @property
    def processor(self) -> str: ...
    @property
    def llvm_major(self) -> int: ...
    @property
    def identity(self) -> str: ...
    def translate(self, llvm_ir: str, assembly: bool) -> bytes: ...


@frozen
class Toolchain:
    engine: Engine

    @property
    def identity(self) -> str:
        return self.engine.identity

    @property
    def flavor(self) -> str:
        return flavor_of(self.engine.llvm_major)

    def compile(self, llvm_ir: str) -> bytes:
        return self._translate(llvm_ir, assembly=False)

    def assembly(self, llvm_ir: str) -> str:
        return self._translate(llvm_ir, assembly=True).decode()

    def resources(self, binary: bytes) -> Resources:
        notes = dict(Elf(binary).notes())
        (kernel,) = msgpack.unpackb(notes[_NT_AMDGPU_METADATA])["amdhsa.kernels"]
        return Resources(
            vector_registers=kernel[".vgpr_count"],
            scalar_registers=kernel[".sgpr_count"],
            spills=kernel[".vgpr_spill_count"] + kernel[".sgpr_spill_count"],
            scratch_bytes=kernel[".private_segment_fixed_size"],
            lds_bytes=kernel[".group_segment_fixed_size"],
        )

    def _translate(self, llvm_ir: str, *, assembly: bool) -> bytes:
        processor = self.engine.processor
        if processor in _KNOWN and not _unknown_call(processor).search(llvm_ir):
            return self.engine.translate(llvm_ir, assembly)
        try:
            return isolated(self.engine.translate, llvm_ir, assembly)
        except CompileError as error:
            raise CompileError(f"the kernel does not compile for {processor}: {error}") from None


@frozen
class _Repairing(Toolchain):
    """See `_errata`."""

    @property
    def identity(self) -> str:
        return f"{self.engine.identity}, repairs {_errata.REVISION}"

    def compile(self, llvm_ir: str) -> bytes:
        return _errata.repaired(super().compile(llvm_ir))

    def assembly(self, llvm_ir: str) -> str:
        binary = functools.partial(super().compile, llvm_ir)
        return _errata.repaired_listing(super().assembly(llvm_ir), binary)

    def _translate(self, llvm_ir: str, *, assembly: bool) -> bytes:
        return super()._translate(llvm_ir.replace(NO_PACKED_F32, ""), assembly=assembly)


def serving(target: Target, engine: Engine) -> Toolchain:
    if flavor_of(engine.llvm_major) not in target.dialect.flavors:
        first = min(target.dialect.flavors)
        raise UnsupportedError(
            f"{engine.identity} does not know {target.name}, which needs {first}"
        )
    return _Repairing(engine) if engine.processor == HAS_ERRATA else Toolchain(engine)
