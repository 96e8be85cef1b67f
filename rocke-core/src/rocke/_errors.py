"""The errors that rocKE raises. All derive from `RockeError`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping

_LONGEST = 200


class RockeError(Exception):
    """Base of every error that rocKE and its plugins raise."""


class ArgumentError(RockeError, ValueError):
    """A request, an array or an option is wrong. Nothing was launched."""


class SpecError(ArgumentError):
    """A spec is malformed, or cannot be built for the target."""


class UnsupportedError(RockeError):
    """No candidate serves the request. `reasons` says why each one declined."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})


class IRError(RockeError):
    """A kernel is ill-formed: found while building, parsing or verifying it."""


class CapacityError(IRError):
    """A kernel needs more shared memory than its target has."""


class CheckError(RockeError):
    """`Kernel.check` found a wrong result or a fault. `report` has all that it found."""

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report = report


class CompileError(RockeError):
    """No compiler serves the target, or the compiler rejected a kernel."""


class LaunchError(RockeError):
    """No device can run a kernel, or the driver reported a failure."""


class DeviceAssertionError(RockeError, AssertionError):
    """A kernel's `debug_assert` failed. What the launch has written is not to be relied on."""


class BundleError(RockeError):
    """A bundle is missing, damaged, of a later version, or for other GPUs."""


class PluginError(RockeError):
    """An installed plugin is broken, or clashes with another."""


def choices(wrong: object, known: Iterable[object]) -> str:
    """The remedy for an unknown name: the nearest known one, and then all of them."""
    names = [str(name) for name in known]
    short = [name for name in names if len(name) < _LONGEST] * (len(str(wrong)) < _LONGEST)
    near = difflib.get_close_matches(str(wrong), short, n=1, cutoff=0.75)
    hint = f"did you mean {near[0]!a}? " if near else ""
    return f"{hint}choose from {', '.join(names) or '(none)'}"
