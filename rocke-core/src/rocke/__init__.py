"""rocKE: write GPU kernels in Python and ship them.

This module dispatches, compiles and runs. Kernels are written with `rocke.lang` and `rocke.tile`,
and shipped with `rocke.plugin`.
"""

import importlib_metadata as _metadata

from rocke._bundle import Bundle, build_bundle, open_bundle
from rocke._compile import CompiledKernel, compile_kernel, default_flavor, lower_kernel_to_llvm
from rocke._devices import Emulation, emulate, get_device_arch, get_target, targets
from rocke._dispatch import Choice, Verdict, dispatch, families, run
from rocke._errors import (
    ArgumentError,
    BundleError,
    CompileError,
    IRError,
    LaunchError,
    PluginError,
    RockeError,
    SpecError,
    UnsupportedError,
)
from rocke._lowering import serialize_for_engine
from rocke._plan import Plan
from rocke._serving import serve
from rocke.ir import KernelDef

__version__ = _metadata.version("rocke-core")

__all__ = [
    "ArgumentError", "Bundle", "BundleError", "Choice", "CompileError", "CompiledKernel",
    "Emulation", "IRError", "KernelDef", "LaunchError", "Plan", "PluginError", "RockeError",
    "SpecError", "UnsupportedError", "Verdict", "build_bundle", "compile_kernel",
    "default_flavor", "dispatch", "emulate", "families", "get_device_arch", "get_target",
    "lower_kernel_to_llvm", "open_bundle", "run", "serialize_for_engine", "serve", "targets",
]  # fmt: skip
