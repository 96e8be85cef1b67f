"""Registers the compilers, the runtime and the HIP lowering. Each loads on first use."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from rocke.ir import KernelDef
from rocke.plugin import Compiler, Device, Lowering, Runtime, Template, Toolchain, hookimpl, no_fork
from rocke.target import Target
from rocke_backend_amdgpu import _kfd

_DLPACK_ROCM = 10
_COMGR_LIB = "ROCKE_COMGR_LIB"


def _comgr(target: Target) -> Toolchain:
    from rocke_backend_amdgpu import _comgr, _discovery, _toolchain

    path = _discovery.find_library("amd_comgr", _COMGR_LIB)
    return _toolchain.serving(target, _comgr.Comgr(path, target.processor))


def _llvmlite(target: Target) -> Toolchain:
    from rocke_backend_amdgpu import _llvmlite, _toolchain

    return _toolchain.serving(target, _llvmlite.Embedded(target.processor))


@no_fork()
def _devices(path: str | None) -> Sequence[Device]:
    from rocke_backend_amdgpu import _hip

    return _hip.devices(path)


def _hip_source(kernel: KernelDef, target: Target) -> str:
    from rocke_backend_amdgpu._source import hip_source

    return hip_source(kernel, target)


@hookimpl
def rocke_lowerings() -> list[Lowering]:
    return [Lowering(name="hip", lower=_hip_source)]


@hookimpl
def rocke_compilers() -> list[Compiler]:
    """The embedded LLVM leads, so that a card gets the very code that the tests ran."""
    return [
        Compiler(name="llvmlite", backend="amdgpu", open=_llvmlite),
        Compiler(name="comgr", backend="amdgpu", priority=-1, chosen_by=_COMGR_LIB, open=_comgr),
    ]


@hookimpl
def rocke_templates() -> list[Template]:
    def values(name: str) -> dict[str, str]:
        return {"processor": name if re.fullmatch(r"gfx9(0a|[45]\d)", name) else "gfx942"}

    folder, requires = Path(__file__).with_name("arch_template"), ("rocke-backend-amdgpu",)
    return [Template(name="cdna", kind="arch", folder=folder, requires=requires, values=values)]


@hookimpl
def rocke_runtimes() -> list[Runtime]:
    return [
        Runtime(
            name="hip",
            dlpack_device=_DLPACK_ROCM,
            devices=_devices,
            present=_kfd.gpus,
            chosen_by="ROCKE_HIP_LIB",
        )
    ]
