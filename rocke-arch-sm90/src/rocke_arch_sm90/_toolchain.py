"""LLVM IR to PTX, through llvmlite. The driver assembles the PTX when it loads it."""

from __future__ import annotations

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import llvmlite
from llvmlite import binding

from rocke import CompileError, UnsupportedError
from rocke.plugin import Resources, isolated
from rocke_arch_sm90._dialect import TRIPLE
from rocke_arch_sm90._shared_memory import dynamic_bytes, make_dynamic

_PROCESSOR = "sm_90a"
_NEEDS_PTX_84 = re.compile(r"mma\.sync\S*\.e[45]m[32]\.")
"""The 8-bit `mma.sync`. Only a kernel that has one asks for a driver of CUDA 12.4."""
_REVISION = 2
"""Part of the cache key. Raise it when the options below change the output."""

# LLVM ends the process on an intrinsic that the target lacks, so any but these go to a child.
_UNKNOWN_CALL = re.compile(
    r"@llvm\.(?!([su]min|[su]max|expect)\.|(minnum|maxnum|fma|fabs|sqrt|exp2|log2)\.(v\d+)?f32\("
    r"|(floor|ceil|rint|trunc|copysign|fpto[su]i\.sat\.(v\d+)?i(8|16|32|64))\.(v\d+)?f32\("
    r"|(ctpop|ctlz)\.(v\d+)?i(32|64)\("
    r"|nvvm\.(vote\.any\.sync|shfl\.sync\.(bfly|up)\.i32)\("
    r"|nvvm\.(read\.ptx\.sreg\.(tid\.x|ctaid\.[xyz]|laneid)|ex2\.approx\.ftz\.f32|shfl\.sync\.idx\.i32)\()"
)


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.set_option("rocke", "-nvptx-approx-log2f32")  # the only logarithm that the chip has


def _translate(llvm_ir: str) -> bytes:
    _initialize()
    try:
        module = binding.parse_assembly(llvm_ir, binding.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM rejects the kernel: {error}") from None
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu=_PROCESSOR, features="+ptx84" if _NEEDS_PTX_84.search(llvm_ir) else "+ptx83", opt=3
    )
    options = binding.create_pipeline_tuning_options(speed_level=3)
    # Packing accumulators into pairs would move them while wgmma is still writing them.
    options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return make_dynamic(str(machine.emit_assembly(module))).encode()


def find_ptxas() -> str | None:
    """The path of `ptxas`, from the wheel `nvidia-cuda-nvcc` or else on the `PATH`."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or [] if package else []
    bundled = sorted(str(path) for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return bundled[-1] if bundled else shutil.which("ptxas")


def assemble(ptx: bytes, ptxas: str) -> str:
    """What `ptxas -v` says of a kernel."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        command = [ptxas, "-v", f"-arch={_PROCESSOR}", "kernel.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"ptxas rejects the kernel: {result.stderr.strip()}")
    return result.stdout + result.stderr


class Toolchain:
    def __init__(self) -> None:
        version = ".".join(map(str, binding.llvm_version_info))
        if (major := binding.llvm_version_info[0]) < 22:
            raise UnsupportedError(f"sm90 needs LLVM 22, not {version}; upgrade llvmlite")
        self.identity = f"llvmlite {llvmlite.__version__}, LLVM {version}, PTX revision {_REVISION}"
        self.flavor = f"llvm{min(major, 24)}"

    def compile(self, llvm_ir: str) -> bytes:
        return (
            isolated(_translate, llvm_ir) if _UNKNOWN_CALL.search(llvm_ir) else _translate(llvm_ir)
        )

    def assembly(self, llvm_ir: str) -> str:
        return self.compile(llvm_ir).decode()

    def resources(self, binary: bytes) -> Resources:
        """What a kernel uses. Only `ptxas` allocates registers, so without it they are unknown."""
        shared = dynamic_bytes(binary)
        if not (ptxas := find_ptxas()):
            return Resources(lds_bytes=shared)
        report = assemble(binary, ptxas)
        registers, spilt, stack = (
            sum(map(int, re.findall(rf"(\d+) {what}", report)))
            for what in ("registers", "bytes spill stores", "bytes stack frame")
        )
        return Resources(
            lds_bytes=shared, vector_registers=registers, spills=spilt // 4, scratch_bytes=stack
        )
