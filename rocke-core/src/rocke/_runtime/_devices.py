"""Finds the target that a name means, and a device or an emulator to run it on."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from attrs import Factory, evolve, frozen

from rocke._errors import ArgumentError, LaunchError, UnsupportedError
from rocke._fork import no_fork
from rocke._registry import Registry, registry
from rocke.plugin import Device, Emulator
from rocke.target import Target

_log = logging.getLogger("rocke")
_MAX_UNITS = 2**16
_DEFAULT_ARCH = "ROCKE_ARCH"


def _base_name(arch: str) -> str:
    """Without the features that drivers append, as in `name:sramecc+:xnack-`."""
    return arch.partition(":")[0].strip().lower()


def local_devices() -> tuple[list[Device], list[str]]:
    """The machine's GPUs, and why each runtime that found none did not."""
    devices, reasons = [], []
    for runtime in registry().all("runtimes"):
        try:
            devices += runtime.devices(None)
        except UnsupportedError as error:
            reasons.append(f"{runtime.name}: {error}")
    return devices, reasons


def unopened_gpus() -> Iterator[str]:
    """For each runtime that opens none of the GPUs that its kernel driver shows, why not."""
    for runtime in registry().all("runtimes"):
        try:
            runtime.devices(None)
        except UnsupportedError as error:
            if present := ", ".join(dict.fromkeys(runtime.present())):
                yield f"the kernel driver shows {present}, but {runtime.name} opens no GPU: {error}"


def get_device_arch() -> str | None:
    """The architecture of the local GPU, or None if there is none."""
    devices, _ = local_devices()
    return _base_name(devices[0].arch) if devices else None


def runs(device: Device, target: Target) -> bool:
    return _base_name(device.arch) == target.processor


def matching_gpu(target: Target) -> Device | None:
    """The first local GPU that runs `target`, if there is one."""
    return next((device for device in local_devices()[0] if runs(device, target)), None)


def is_emulated(target: Target) -> bool:
    return any(target.processor in each.targets for each in registry().all("emulators"))


def is_on_gpu(target: Target) -> bool:
    """Whether this thread's launches for it would run on a GPU."""
    return not _emulation.get() and matching_gpu(target) is not None


def targets() -> dict[str, Target]:
    """The installed ones, by name."""
    return {target.name: registry().target(target.name) for target in registry().all("targets")}


def get_target(arch: str | Target | None = None) -> Target:
    """The target of that name. None means `ROCKE_ARCH`, a local GPU's, or else the default one."""
    if isinstance(arch, Target):
        return arch
    if arch is not None and not isinstance(arch, str):
        raise ArgumentError(f"an arch is a name or None, not {arch!r}")
    if arch is None and not (arch := os.environ.get(_DEFAULT_ARCH)):
        known = registry().all("targets")
        local = [
            target for device in local_devices()[0] for target in known if runs(device, target)
        ]
        local.sort(key=lambda target: target.name != target.processor)
        defaults = local[:1] or [target for target in known if target.is_default] or known
        if len(defaults) != 1:
            names = ", ".join(target.name for target in defaults)
            remedy = f"pass one of {names}" if names else "install a rocke-arch-* distribution"
            problems = "".join(f"\n{problem}" for problem in registry().problems)
            raise ArgumentError(f"there is no GPU and no default arch; {remedy}{problems}")
        arch = defaults[0].name
    return registry().target(_base_name(arch))


def with_compute_units(target: Target, count: int) -> Target:
    """The target of a card or a partition that has so many. Asking again gives the same object."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= _MAX_UNITS:
        raise ArgumentError(f"compute_units is {count!r}; it must be an integer, 1 to {_MAX_UNITS}")
    return target if count == target.compute_units else _resized(target, int(count))


@functools.lru_cache(maxsize=256)
def _resized(target: Target, count: int) -> Target:
    return evolve(target, compute_units=count)


def compute_units_of(target: Target, device: Device | None = None) -> int:
    """That device's, or else those of the GPU that would run the target, or else the target's."""
    if not (device or _emulation.get()):
        device = next(iter(_devices_of(target)), None)
    return getattr(device, "compute_units", 0) or target.compute_units


def _devices_of(target: Target) -> list[Device]:
    """The GPUs that run it, with the calling thread's first. Only its own driver is asked."""
    own = (each for each in registry().all("runtimes") if each.name == target.api)
    with contextlib.suppress(UnsupportedError, ArgumentError):  # a launch says why
        return [device for each in own for device in each.devices(None) if runs(device, target)]
    return []


def local_target(arch: str | None, compute_units: int | None = None) -> Target:
    """The target that dispatch chooses for: by default, with the local GPU's compute units."""
    target = get_target(arch)
    return with_compute_units(target, compute_units or compute_units_of(target))


def usual_target(plugins: Registry, arch: str | None) -> Target:
    """`local_target(arch)`, without asking the drivers each time if the answer cannot change."""
    if arch is not None and type(arch) is not str:
        return local_target(arch)
    arch = arch or os.environ.get(_DEFAULT_ARCH) or arch
    libraries = map(os.environ.get, _library_variables(plugins))
    return _steady_target(plugins, arch, _emulation.get() is None, *libraries) or local_target(arch)


@functools.lru_cache(maxsize=8)
def _library_variables(plugins: Registry) -> tuple[str, ...]:
    return tuple(each.chosen_by for each in plugins.all("runtimes") if each.chosen_by)


@functools.lru_cache(maxsize=256)
@no_fork()
def _steady_target(plugins: Registry, arch: str | None, *setting: object) -> Target | None:
    """None if it depends on the calling thread's device. `setting` is all else that it does."""
    target = local_target(arch)
    if arch is None:
        devices = local_devices()[0]
    else:
        devices = [] if _emulation.get() else _devices_of(target)
    kinds = {(_base_name(each.arch), getattr(each, "compute_units", 0)) for each in devices}
    return target if len(kinds) <= 1 else None


@frozen
class Emulation:
    """The settings of an `emulate` block, and what its kernels did.

    `tiles[name][workgroup]` lists a NumPy array for each time that the workgroup of that number got
    to `rocke.tile.watch(name, ...)`.
    """

    check: bool | None = None
    copy: bool = False
    counters: Counter[str] = Factory(Counter)
    tiles: dict[str, dict[int, list[Any]]] = Factory(dict)


_emulation: ContextVar[Emulation | None] = ContextVar("rocke_emulation", default=None)
current_emulation = _emulation.get


@contextlib.contextmanager
def emulate(*, check: bool | None = None, copy: bool = False) -> Iterator[Emulation]:
    """Run this thread's launches on an emulator, even where there is a GPU.

    An inner block cannot turn off what an outer one turned on, and its counts and tiles go to both.

    Args:
        check: Look for races and missing waits. None leaves that to the emulator's default.
        copy: Copy arrays to device memory and back, as for a GPU, and not use them in place.
    """
    outer = _emulation.get() or Emulation()
    emulation = Emulation(
        outer.check or (outer.check if check is None else check), outer.copy or copy
    )
    previous = _emulation.set(emulation)
    try:
        yield emulation
    finally:
        _emulation.reset(previous)
        outer.counters.update(emulation.counters)
        for name, by_workgroup in emulation.tiles.items():
            for workgroup, arrays in by_workgroup.items():
                outer.tiles.setdefault(name, {}).setdefault(workgroup, []).extend(arrays)


@contextlib.contextmanager
def device_for(target: Target) -> Iterator[tuple[Device, bool]]:
    """An active device that runs `target`, and whether it uses host arrays in place."""
    emulation = _emulation.get()
    if not emulation and (gpu := matching_gpu(target)):
        with gpu.activate():
            yield gpu, False
        return

    emulator = emulator_for(target)
    if emulation is None:
        _announce(emulator.name)
        emulation = Emulation()
    runtime = registry().get("runtimes", target.api, "runtime")
    by_name = {_base_name(device.arch): device for device in runtime.devices(emulator.library())}
    device = by_name[target.processor]
    with emulator.observe(emulation.check, emulation.counters), device.activate():
        yield device, not emulation.copy


def emulator_for(target: Target) -> Emulator:
    """The installed emulator that runs `target`. Without one, it raises `LaunchError`."""
    emulators: list[Emulator] = registry().all("emulators")
    for emulator in emulators:
        if emulator.api == target.api and target.processor in emulator.targets:
            return emulator
    devices, reasons = local_devices()
    reasons += (f"found {device.arch}" for device in devices)
    raise LaunchError(
        f"nothing here runs {target.name}: use such a GPU, or install an emulator for it"
        + "".join(f"\n  {reason}" for reason in (*reasons, *registry().problems))
    )


@functools.cache
def _announce(emulator: str) -> None:
    _log.warning("rocke: no matching GPU, so kernels are emulated on the CPU by %s", emulator)
