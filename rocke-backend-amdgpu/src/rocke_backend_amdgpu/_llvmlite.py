"""The embedded compiler: LLVM from llvmlite, and our own linker."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite
from attrs import frozen
from llvmlite import binding

from rocke import CompileError
from rocke_backend_amdgpu._dialect import TRIPLE
from rocke_backend_amdgpu._link import link
from rocke_backend_amdgpu._negation import with_scalar_negations

_REVISION = 3
"""Part of the cache key. Raise it when the options below or the linker change the output."""


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@frozen
class Embedded:
    processor: str

    @property
    def llvm_major(self) -> int:
        return int(binding.llvm_version_info[0])

    @property
    def identity(self) -> str:
        version = ".".join(map(str, binding.llvm_version_info))
        return f"llvmlite {llvmlite.__version__}, LLVM {version}, revision {_REVISION}"

    def translate(self, llvm_ir: str, assembly: bool) -> bytes:
        if assembly:
            module, machine = self._optimized(llvm_ir)
            return str(machine.emit_assembly(module)).encode()
        return link(self.relocatable(llvm_ir))

    def relocatable(self, llvm_ir: str) -> bytes:
        module, machine = self._optimized(llvm_ir)
        return bytes(machine.emit_object(module))

    def _optimized(self, llvm_ir: str) -> tuple[Any, Any]:
        _initialize()
        try:
            module = binding.parse_assembly(llvm_ir, binding.create_context())
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM {self.llvm_major} rejects the kernel: {error}") from None
        machine = binding.Target.from_triple(TRIPLE).create_target_machine(
            cpu=self.processor, opt=3, reloc="pic", codemodel="default"
        )
        options = binding.create_pipeline_tuning_options(speed_level=3)
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        if (repaired := with_scalar_negations(text := str(module))) != text:
            module = binding.parse_assembly(repaired, binding.create_context())
        return module, machine
