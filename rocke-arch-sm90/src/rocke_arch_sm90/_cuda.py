"""Launches through the CUDA driver API, in each device's primary context, which torch uses too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any, NoReturn

from rocke import LaunchError, UnsupportedError
from rocke.plugin import no_fork, pack_arguments
from rocke_arch_sm90._shared_memory import dynamic_bytes

_HANDLE = POINTER(c_void_p)
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxGetCurrent": [_HANDLE],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuModuleLoadDataEx": [_HANDLE, c_char_p, c_uint, POINTER(c_int), _HANDLE],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuMemAlloc_v2": [_HANDLE, c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
}

CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "CU_JIT_ERROR_LOG_BUFFER": 5,
    "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": 6,
    "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9,
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
    "CU_TENSOR_MAP_DATA_TYPE_UINT8": 0,
    "CU_TENSOR_MAP_DATA_TYPE_UINT16": 1,
    "CU_TENSOR_MAP_DATA_TYPE_UINT32": 2,
    "CU_TENSOR_MAP_INTERLEAVE_NONE": 0,
    "CU_TENSOR_MAP_SWIZZLE_128B": 3,
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": 2,
    "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": 0,
}
_MAP_MODES = [
    CONSTANTS[f"CU_TENSOR_MAP_{mode}"]
    for mode in ("INTERLEAVE_NONE", "SWIZZLE_128B", "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE")
]
_MAP_TYPES = {size: CONSTANTS[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"] for size in (1, 2, 4)}
_CLUSTER = re.compile(rb"^\.reqnctapercluster (\d+)", re.MULTILINE)
_MAP_BYTES = 128
_MapRoom = ctypes.c_char * (2 * _MAP_BYTES)
_WIDE, _NARROW = ([struct.Struct(code * rank).pack for rank in range(6)] for code in "qi")
"""By the count of integers, what makes a C array of them."""
_ONES = _NARROW[5](*[1] * 5)


class _Driver:
    def __init__(self, path: str) -> None:
        self.dll = ctypes.CDLL(path)
        for name, arguments in SIGNATURES.items():
            getattr(self.dll, name).argtypes = arguments
        self.unchecked = ctypes.CDLL(path)
        """The same functions with no `argtypes`, which take microseconds. An int is a C `int`."""
        self.call("cuInit", 0)
        self.devices = [CudaDevice(self, n) for n in range(self.integer("cuDeviceGetCount"))]

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.dll, name)(*arguments):
            self.fail(name, status)

    def fail(self, name: str, status: int) -> NoReturn:
        self.dll.cuGetErrorString(status, byref(text := c_char_p()))
        raise LaunchError(f"{name} failed: {(text.value or b'').decode()} (error {status})")

    def integer(self, name: str, *arguments: object) -> int:
        self.call(name, byref(result := c_int()), *arguments)
        return result.value

    def handle(self, name: str, *arguments: object) -> int:
        self.call(name, byref(result := c_void_p()), *arguments)
        return result.value or 0

    @contextlib.contextmanager
    def owned(self, create: str, destroy: str, *arguments: object) -> Iterator[int]:
        handle = self.handle(create, *arguments)
        try:
            yield handle
        finally:
            getattr(self.dll, destroy)(handle)  # after a fault it fails too, and must not hide that


@functools.cache
def _open(path: str) -> _Driver | str:
    try:
        return _Driver(path)
    except OSError:
        return f"no NVIDIA driver ({path})"
    except AttributeError as error:
        return f"the NVIDIA driver is older than CUDA 12: {error}"
    except LaunchError as error:
        return str(error)


_opening = threading.Lock()


def devices(path: str | None) -> list[CudaDevice]:
    with _opening:
        driver = _open(path or "libcuda.so.1")
    if isinstance(driver, str):
        raise UnsupportedError(driver)
    current = driver.integer("cuCtxGetDevice") if driver.handle("cuCtxGetCurrent") else 0
    return sorted(driver.devices, key=lambda device: device.ordinal != current)


class CudaDevice:
    def __init__(self, driver: _Driver, ordinal: int) -> None:
        self._cuda, self.ordinal = driver, ordinal
        self._device = driver.integer("cuDeviceGet", ordinal)
        self._kernels: dict[tuple[bytes, str], int] = {}
        self._shared_bytes: dict[int, int] = {}
        self._clusters: dict[int, int] = {}
        self._loading = threading.Lock()
        driver.call("cuDeviceGetName", name := ctypes.create_string_buffer(256), 256, self._device)
        self.name: str = name.value.decode(errors="replace")

        def attribute(name: str) -> int:
            number = CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"]
            return driver.integer("cuDeviceGetAttribute", number, self._device)

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch, self.compute_units = f"sm{major}{minor}", attribute("MULTIPROCESSOR_COUNT")

    @functools.cached_property
    def _context(self) -> c_void_p:
        return c_void_p(self._cuda.handle("cuDevicePrimaryCtxRetain", self._device))

    def activate(self) -> AbstractContextManager[None]:
        return self

    def __enter__(self) -> None:
        if status := self._cuda.unchecked.cuCtxPushCurrent_v2(self._context):
            self._cuda.fail("cuCtxPushCurrent_v2", status)

    def __exit__(self, *_: object) -> None:
        if status := self._cuda.unchecked.cuCtxPopCurrent_v2(byref(c_void_p())):
            self._cuda.fail("cuCtxPopCurrent_v2", status)

    def load(self, binary: bytes, name: str) -> int:
        with no_fork(), self._loading:
            if (binary, name) not in self._kernels:
                # Loading touches no stream, but a graph capture in progress would take offence.
                mode = c_int(CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"])
                self._cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
                try:
                    module = self._assemble(binary)
                    function = self._cuda.handle("cuModuleGetFunction", module, name.encode())
                    size = self._shared_bytes[function] = dynamic_bytes(binary)
                    most = CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
                    self._cuda.call("cuFuncSetAttribute", function, most, size)
                finally:
                    self._cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
                if cluster := _CLUSTER.search(binary):
                    self._clusters[function] = int(cluster[1])
                self._kernels[binary, name] = function
            return self._kernels[binary, name]

    def _assemble(self, ptx: bytes) -> int:
        log = ctypes.create_string_buffer(2048)
        names = ("CU_JIT_ERROR_LOG_BUFFER", "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES")
        options = (c_int * 2)(*(CONSTANTS[name] for name in names))
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            return self._cuda.handle("cuModuleLoadDataEx", ptx, 2, options, values)
        except LaunchError as error:
            raise LaunchError(f"{error}\n{log.value.decode(errors='replace')}".strip()) from None

    def prepare(
        self, kernel: int, grid: Sequence[int], threads: int, arguments: Sequence[bytes]
    ) -> Callable[[int], None]:
        if grid[0] % (cluster := self._clusters.get(kernel, 1)):
            raise LaunchError(
                f"the kernel runs in clusters of {cluster} workgroups, but the grid has {grid[0]} "
                "along x; round it up to a multiple"
            )
        leading = c_void_p(kernel), *grid, threads, 1, 1, self._shared_bytes[kernel]
        return functools.partial(self._launch, leading, *pack_arguments(arguments))

    def _launch(self, leading: tuple[Any, ...], pointers: bytes, _: object, stream: int) -> None:
        # The context is nearly always right, and asking first would cost every launch.
        if self._cuda.unchecked.cuLaunchKernel(*leading, c_void_p(stream), pointers, None):
            with self.activate():
                self._cuda.call("cuLaunchKernel", *leading, stream, pointers, None)

    def tensor_map(
        self,
        address: int,
        itemsize: int,
        extents: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> bytes:
        room, rank = _MapRoom(), len(extents)
        skip = -ctypes.addressof(room) % _MAP_BYTES
        status = self._cuda.unchecked.cuTensorMapEncodeTiled(
            byref(room, skip), _MAP_TYPES[itemsize], rank, c_void_p(address), _WIDE[rank](*extents),
            _WIDE[rank](*strides, 0), _NARROW[rank](*box), _ONES, *_MAP_MODES,
        )  # fmt: skip
        if status:
            self._cuda.fail("cuTensorMapEncodeTiled", status)
        return room.raw[skip : skip + _MAP_BYTES]

    def owns(self, address: int) -> bool:
        ordinal, attribute = c_int(-1), CONSTANTS["CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"]
        self._cuda.dll.cuPointerGetAttribute(byref(ordinal), attribute, address)
        return ordinal.value == self.ordinal

    def synchronize(self, stream: int) -> None:
        self._cuda.call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        self._cuda.call("cuStreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def time(self, launch: Callable[[], None], stream: int) -> float:
        event = functools.partial(self._cuda.owned, "cuEventCreate", "cuEventDestroy_v2", 0)
        with event() as start, event() as end:
            self._cuda.call("cuEventRecord", start, stream)
            launch()
            self._cuda.call("cuEventRecord", end, stream)
            self._cuda.call("cuEventSynchronize", end)
            self._cuda.call("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return milliseconds.value / 1000

    def allocate(self, size: int) -> AbstractContextManager[int]:
        return self._cuda.owned("cuMemAlloc_v2", "cuMemFree_v2", size)

    def register(self, address: int, size: int, *, writable: bool) -> AbstractContextManager[int]:
        raise LaunchError("host arrays reach a GPU through copies")

    def clear(self, address: int, size: int, stream: int) -> None:
        self._cuda.call("cuMemsetD8Async", address, 0, size, stream)

    def upload(self, destination: int, source: int, size: int) -> None:
        self._cuda.call("cuMemcpyHtoD_v2", destination, source, size)
        self.synchronize(0)  # from pageable memory, the copy may return before it has landed

    def download(self, destination: int, source: int, size: int) -> None:
        self._cuda.call("cuMemcpyDtoH_v2", destination, source, size)
