"""rocKE: write GPU kernels in Python and ship them.

This module dispatches, compiles and runs. Kernels are written with `rocke.lang` and `rocke.tile`,
and shipped with `rocke.plugin`.
"""

import importlib_metadata as _metadata

from rocke._compile import CompiledKernel, compile_kernel, lower_kernel_to_llvm
from rocke._devices import Emulation, emulate, get_device_arch, get_target
from rocke._dispatch import Choice, Verdict, dispatch, run
from rocke._errors import (
    ArgumentError,
    CompileError,
    IRError,
    LaunchError,
    PluginError,
    RockeError,
    SpecError,
    UnsupportedError,
)
from rocke._plan import Plan
from rocke.ir import KernelDef

__version__ = _metadata.version("rocke-core")

__all__ = [
    "ArgumentError", "Choice", "CompileError", "CompiledKernel", "Emulation", "IRError",
    "KernelDef", "LaunchError", "Plan", "PluginError", "RockeError", "SpecError",
    "UnsupportedError", "Verdict", "compile_kernel", "dispatch", "emulate", "get_device_arch",
    "get_target", "lower_kernel_to_llvm", "run",
]  # fmt: skip
