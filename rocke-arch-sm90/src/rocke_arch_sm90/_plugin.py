"""Registers the target, its compiler and its runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rocke.plugin import Compiler, Device, Runtime, Toolchain, hookimpl, no_fork
from rocke.target import Target
from rocke_arch_sm90._target import TARGET

_DLPACK_CUDA = 2
_DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")


def _toolchain(target: Target) -> Toolchain:
    from rocke_arch_sm90 import _toolchain

    return _toolchain.Toolchain()


@no_fork()
def _devices(path: str | None) -> Sequence[Device]:
    from rocke_arch_sm90 import _cuda

    return _cuda.devices(path)


def _present() -> list[str]:
    return [f"an NVIDIA GPU at {folder.name}" for folder in sorted(_DRIVER_GPUS.glob("*"))]


@hookimpl
def rocke_targets() -> list[Target]:
    return [TARGET]


@hookimpl
def rocke_compilers() -> list[Compiler]:
    return [Compiler(name="llvmlite-ptx", backend="nvptx", open=_toolchain)]


@hookimpl
def rocke_runtimes() -> list[Runtime]:
    return [Runtime(name="cuda", dlpack_device=_DLPACK_CUDA, devices=_devices, present=_present)]
