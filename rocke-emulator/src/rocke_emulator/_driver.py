"""Loads the emulator's library, and wraps what it offers beside the HIP API."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
import threading
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from rocke import LaunchError
from rocke_emulator._results import Counters, KernelFault

TARGETS = ("gfx942", "gfx950", "gfx1151", "gfx1201", "gfx1250")
"""The emulated architectures, in the order of the library's HIP devices."""

_HANDLE = POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "hipHostRegister": (c_int, [c_void_p, c_size_t, c_uint]),
    "hipHostUnregister": (c_int, [c_void_p]),
    "hipModuleGetFunction": (c_int, [_HANDLE, c_void_p, c_char_p]),
    "hipModuleLaunchKernel": (c_int, [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]),
    "hipModuleUnload": (c_int, [c_void_p]),
    "rocke_emulator_argument_size": (c_int64, [c_void_p, c_size_t]),
    "rocke_emulator_count_traffic": (None, [c_void_p, c_size_t]),
    "rocke_emulator_kernel_name": (c_char_p, [c_void_p, c_size_t]),
    "rocke_emulator_listing": (c_char_p, [c_void_p]),
    "rocke_emulator_load": (c_int, [_HANDLE, c_char_p, c_size_t]),
    "rocke_emulator_set_checking": (c_int, [c_int]),
    "rocke_emulator_set_instruction_limit": (c_uint64, [c_uint64]),
    "rocke_emulator_set_interruptible_thread": (None, [c_uint64]),
    "rocke_emulator_take_counters": (None, [c_void_p]),
    "rocke_emulator_take_fault": (c_char_p, [POINTER(c_char_p)]),
}


def library_path() -> Path:
    """The emulator's shared library, which any program can load in place of `libamdhip64`."""
    name = f"librocke_emulator.{'dylib' if sys.platform == 'darwin' else 'so'}"
    # An editable install keeps the sources and the library in two folders of the package.
    for folder in sys.modules["rocke_emulator"].__path__:
        if (path := Path(folder, "lib", name)).exists():
            return path
    raise LaunchError(f"{name} has not been built; install rocke-emulator with pip")


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise LaunchError(f"cannot load the emulator: {error}; reinstall rocke-emulator") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    # Python raises KeyboardInterrupt in that thread, but only once the launch has returned.
    library.rocke_emulator_set_interruptible_thread(threading.main_thread().ident)
    return library


class Driver:
    """The loaded library. Its settings, faults and counters belong to the calling thread."""

    def __init__(self) -> None:
        self.path = library_path()
        self.library = _load(self.path)

    def take_fault(self) -> KernelFault | None:
        """The last failure of a HIP call, if there has been one since the last take."""
        kind = c_char_p()
        message = self.library.rocke_emulator_take_fault(ctypes.byref(kind))
        if message is None or kind.value is None:
            return None
        return KernelFault(message.decode(errors="replace"), kind.value.decode())

    def take_counters(self) -> Counters:
        """The sums over the launches since the last take."""
        names = [field.name for field in dataclasses.fields(Counters)]
        values = (c_uint64 * len(names))()
        self.library.rocke_emulator_take_counters(values)
        return Counters(**dict(zip(names, values, strict=True)))

    def set_checking(self, on: bool) -> bool:
        """Turn the checker on or off, and return how it was."""
        return bool(self.library.rocke_emulator_set_checking(on))

    def set_instruction_limit(self, limit: int) -> int:
        """Set how many instructions a workgroup may execute, and return how it was."""
        return int(self.library.rocke_emulator_set_instruction_limit(limit))
