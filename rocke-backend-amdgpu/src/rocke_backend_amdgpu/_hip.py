"""Launches through the HIP module API: ROCm's library, or an emulator's."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NoReturn

from rocke import LaunchError, UnsupportedError
from rocke.plugin import no_fork, pack_arguments
from rocke_backend_amdgpu._discovery import find_library
from rocke_backend_amdgpu._elf import require_whole

SIGNATURES: dict[str, list[Any]] = {
    "hipGetErrorString": [c_int],
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipModuleLoadData": [POINTER(c_void_p), c_char_p],
    "hipModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "hipStreamSynchronize": [c_void_p],
    "hipEventCreate": [POINTER(c_void_p)],
    "hipEventDestroy": [c_void_p],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventSynchronize": [c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "hipMalloc": [POINTER(c_void_p), c_size_t],
    "hipPointerGetAttribute": [c_void_p, c_int, c_void_p],
    "hipFree": [c_void_p],
    "hipMemcpy": [c_void_p, c_void_p, c_size_t, c_int],
    "hipMemsetAsync": [c_void_p, c_int, c_size_t, c_void_p],
    "hipHostRegister": [c_void_p, c_size_t, c_uint],
    "hipHostGetDevicePointer": [POINTER(c_void_p), c_void_p, c_uint],
    "hipHostUnregister": [c_void_p],
}

ERROR_NO_DEVICE = 100
POINTER_DEVICE_ORDINAL = 9
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
REGISTER_MAPPED, REGISTER_READ_ONLY = 0x2, 0x8
_UNCHANGED = contextlib.nullcontext()


class Properties(ctypes.Structure):
    """The fields of `hipDeviceProp_tR0600` that are used."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("before", ctypes.c_uint64 * 13),
        ("major", c_int),
        ("minor", c_int),
        ("between", c_int * 5),
        ("multiProcessorCount", c_int),
        ("further", ctypes.c_uint64 * 96),
        ("gcnArchName", ctypes.c_char * 256),
        ("after", ctypes.c_uint64 * 7),
    )


class _Library:
    def __init__(self, path: str) -> None:
        self._path, self._dll = path, ctypes.CDLL(path)
        try:
            for name, arguments in SIGNATURES.items():
                getattr(self._dll, name).argtypes = arguments
        except AttributeError as error:
            raise UnsupportedError(f"{path} is not HIP 6 or later: {error}") from None
        self.unchecked = ctypes.CDLL(path)
        """The same functions with no `argtypes`, which take microseconds. An int is a C `int`."""
        self._dll.hipGetErrorString.restype = c_char_p
        count = c_int()
        self._status = self._dll.hipGetDeviceCount(byref(count))
        self._devices = [HipDevice(self, n) for n in range(0 if self._status else count.value)]

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._dll, name)(*arguments):
            self.fail(name, status)

    def fail(self, name: str, status: int) -> NoReturn:
        raise LaunchError(f"{name} failed: {self._describe(status)}")

    def pointer(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a pointer."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    @contextlib.contextmanager
    def owned(self, create: str, destroy: str, *arguments: object) -> Iterator[int]:
        handle = self.pointer(create, *arguments)
        try:
            yield handle
        finally:
            self.release(destroy, handle)

    def release(self, name: str, address: int) -> None:
        """After a fault this fails too, and its error would hide the fault's."""
        getattr(self._dll, name)(address)

    def current(self) -> int:
        if status := self.unchecked.hipGetDevice(byref(ordinal := c_int())):
            self.fail("hipGetDevice", status)
        return ordinal.value

    def devices(self) -> list[HipDevice]:
        if self._status not in (0, ERROR_NO_DEVICE):
            raise UnsupportedError(f"{self._path} does not start: {self._describe(self._status)}")
        if not self._devices:
            raise UnsupportedError(
                f"{self._path} finds no AMD GPU; if there is one, check the amdgpu driver, your "
                "access to /dev/kfd, and HIP_VISIBLE_DEVICES"
            )
        current = self._devices[self.current()]
        return [current, *(device for device in self._devices if device is not current)]

    def _describe(self, status: int) -> str:
        return f"{self._dll.hipGetErrorString(status).decode()} (error {status})"


_library = functools.cache(_Library)
_opening = threading.Lock()


def devices(path: str | None) -> list[HipDevice]:
    with _opening:
        library = _library(path or find_library("amdhip64", "ROCKE_HIP_LIB"))
    return library.devices()


class HipDevice:
    def __init__(self, library: _Library, ordinal: int) -> None:
        self._hip, self.ordinal = library, ordinal
        self._kernels: dict[tuple[bytes, str], int] = {}
        self._loading = threading.Lock()
        properties = Properties()
        library.call("hipGetDevicePropertiesR0600", byref(properties), ordinal)
        self.name: str = properties.name.decode(errors="replace")
        self.arch: str = properties.gcnArchName.decode()
        # On RDNA, HIP counts workgroup processors, which have two compute units each.
        is_rdna = (10, 0) <= (properties.major, properties.minor) < (12, 5)
        self.compute_units: int = properties.multiProcessorCount * (2 if is_rdna else 1)

    def activate(self) -> AbstractContextManager[None]:
        previous = self._hip.current()
        return _UNCHANGED if previous == self.ordinal else self._switched_from(previous)

    @contextlib.contextmanager
    def _switched_from(self, previous: int) -> Iterator[None]:
        self._hip.call("hipSetDevice", self.ordinal)
        try:
            yield
        finally:
            self._hip.call("hipSetDevice", previous)

    def load(self, binary: bytes, name: str) -> int:
        with no_fork(), self._loading:
            if (binary, name) not in self._kernels:
                # HIP takes no length: it would read a truncated file's missing part from memory.
                require_whole(binary)
                module = self._hip.pointer("hipModuleLoadData", binary)
                function = self._hip.pointer("hipModuleGetFunction", module, name.encode())
                self._kernels[binary, name] = function
            return self._kernels[binary, name]

    def prepare(
        self, kernel: int, grid: Sequence[int], threads: int, arguments: Sequence[bytes]
    ) -> Callable[[int], None]:
        leading = c_void_p(kernel), *grid, threads, 1, 1, 0
        return functools.partial(self._launch, leading, *pack_arguments(arguments))

    def _launch(self, leading: tuple[Any, ...], pointers: bytes, _: object, stream: int) -> None:
        launch = self._hip.unchecked.hipModuleLaunchKernel
        with self.activate():
            if status := launch(*leading, c_void_p(stream), pointers, None):
                self._hip.fail("hipModuleLaunchKernel", status)

    def tensor_map(self, *_: object) -> bytes:
        raise LaunchError(f"{self.arch} has no TMA")

    def owns(self, address: int) -> bool:
        ordinal = c_int(-1)
        with contextlib.suppress(LaunchError):
            self._hip.call(
                "hipPointerGetAttribute", byref(ordinal), POINTER_DEVICE_ORDINAL, address
            )
        return ordinal.value == self.ordinal

    def synchronize(self, stream: int) -> None:
        self._hip.call("hipStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        # An emulator's library has no graphs, and need not have the function.
        ask, capture = getattr(self._hip.unchecked, "hipStreamIsCapturing", None), c_int()
        if ask and (status := ask(c_void_p(stream), byref(capture))):
            self._hip.fail("hipStreamIsCapturing", status)
        return bool(capture.value)

    def time(self, launch: Callable[[], None], stream: int) -> float:
        with self._event() as start, self._event() as end:
            self._hip.call("hipEventRecord", start, stream)
            launch()
            self._hip.call("hipEventRecord", end, stream)
            self._hip.call("hipEventSynchronize", end)
            milliseconds = c_float()
            self._hip.call("hipEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def _event(self) -> AbstractContextManager[int]:
        return self._hip.owned("hipEventCreate", "hipEventDestroy")

    def allocate(self, size: int) -> AbstractContextManager[int]:
        return self._hip.owned("hipMalloc", "hipFree", size)

    @contextlib.contextmanager
    def register(self, address: int, size: int, *, writable: bool) -> Iterator[int]:
        flags = REGISTER_MAPPED | (0 if writable else REGISTER_READ_ONLY)
        self._hip.call("hipHostRegister", address, size, flags)
        try:
            yield self._hip.pointer("hipHostGetDevicePointer", address, 0)
        finally:
            self._hip.release("hipHostUnregister", address)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._hip.call("hipMemsetAsync", address, 0, size, stream)

    def upload(self, destination: int, source: int, size: int) -> None:
        self._hip.call("hipMemcpy", destination, source, size, HOST_TO_DEVICE)

    def download(self, destination: int, source: int, size: int) -> None:
        self._hip.call("hipMemcpy", destination, source, size, DEVICE_TO_HOST)
