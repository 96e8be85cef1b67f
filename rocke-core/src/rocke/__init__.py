"""rocKE: write GPU kernels in Python and ship them.

This module dispatches, compiles and runs. Kernels are written with `rocke.dsl`, or explicitly with
`rocke.lang` and `rocke.tile`, and shipped with `rocke.family` and `rocke.plugin`.
"""

import importlib as _importlib
import typing as _typing

from rocke import _compile  # noqa: F401  It notes the time.
from rocke._dispatch._choice import Choice, dispatch, families
from rocke._dispatch._verdicts import Verdict
from rocke._errors import (
    ArgumentError,
    BundleError,
    CheckError,
    CompileError,
    DeviceAssertionError,
    IRError,
    LaunchError,
    PluginError,
    RockeError,
    SpecError,
    UnsupportedError,
)
from rocke._fork import no_fork as _no_fork
from rocke._runtime._devices import Emulation, emulate, get_device_arch, get_target, targets
from rocke.ir import KernelDef

if _typing.TYPE_CHECKING:
    from rocke._bundle import Bundle, build_bundle, open_bundle, warm_up
    from rocke._compile._compiler import (
        compile_kernel,
        compile_stages,
        default_flavor,
        lower_kernel_to_llvm,
    )
    from rocke._compile._lowering import serialize_for_engine
    from rocke._dispatch._ranges import RequestRange
    from rocke._dispatch._run import run
    from rocke._kernel import Kernel, kernel
    from rocke._runtime._kernel import CompiledKernel
    from rocke._runtime._plan import Plan
    from rocke._runtime._serving import serve

    __version__: str

__all__ = [
    "ArgumentError",
    "Bundle",
    "BundleError",
    "CheckError",
    "Choice",
    "CompileError",
    "CompiledKernel",
    "DeviceAssertionError",
    "Emulation",
    "IRError",
    "Kernel",
    "KernelDef",
    "LaunchError",
    "Plan",
    "PluginError",
    "RequestRange",
    "RockeError",
    "SpecError",
    "UnsupportedError",
    "Verdict",
    "build_bundle",
    "compile_kernel",
    "compile_stages",
    "default_flavor",
    "dispatch",
    "emulate",
    "families",
    "get_device_arch",
    "get_target",
    "kernel",
    "lower_kernel_to_llvm",
    "open_bundle",
    "run",
    "serialize_for_engine",
    "serve",
    "targets",
    "warm_up",
]  # fmt: skip

# What dispatch does not need is loaded when it is first asked for.
_LATER = {
    "_bundle": ("Bundle", "build_bundle", "open_bundle", "warm_up"),
    "_dispatch._ranges": ("RequestRange",),
    "_kernel": ("Kernel", "kernel"),
    "_runtime._kernel": ("CompiledKernel",),
    "_compile._compiler": (
        "compile_kernel",
        "compile_stages",
        "default_flavor",
        "lower_kernel_to_llvm",
    ),
    "_compile._lowering": ("serialize_for_engine",),
    "_runtime._plan": ("Plan",),
    "_dispatch._run": ("run",),
    "_runtime._serving": ("serve",),
}


@_no_fork()
def _load(name: str) -> object:
    if name == "__version__":
        return _importlib.import_module("importlib_metadata").version("rocke-core")
    for module, names in _LATER.items():
        if name in names:
            globals()[name] = getattr(_importlib.import_module(f"rocke.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'rocke' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _typing.TYPE_CHECKING:  # or a checker would take any misspelt name for one of them
    __getattr__ = _load
