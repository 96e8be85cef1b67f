"""Runs one kernel of a code object on NumPy arrays, in place."""

from __future__ import annotations

import ctypes
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rocke import ArgumentError, LaunchError
from rocke_emulator._bundle import unbundled
from rocke_emulator._driver import Driver
from rocke_emulator._results import Counters

Argument: TypeAlias = NDArray[Any] | np.generic | bytes | None

_READ_ONLY = 0x08  # hipHostRegisterReadOnly
_MOST_RUNS = 2**16


def run(
    code_object: bytes,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[Argument],
    kernel: str | None = None,
    lds_bytes: int = 0,
    check: bool = True,
) -> Counters:
    """Emulate a kernel to its end, and return what it executed.

    `grid` counts workgroups and `block` their work-items, on up to three axes. In `args` an array
    is a pointer to its first element, `None` is a null pointer, and NumPy scalars and `bytes` go
    by value. `kernel` may be left out if the code object has only one. `lds_bytes` is added to
    the LDS that the kernel declares.

    Raises `KernelFault` if the code object is corrupt or the kernel goes wrong, and
    `rocke.ArgumentError`, before anything runs, if the launch does not fit the kernel.
    """
    geometry = [*_axes("grid", grid), *_axes("block", block), _count("lds_bytes", lds_bytes, 0)]
    driver = Driver()
    with ExitStack() as stack:
        module = stack.enter_context(load_module(driver, unbundled(code_object)))
        name, function = _find_kernel(driver, module, kernel)
        values = [_by_value(index, arg) for index, arg in enumerate(args)]
        _match_signature(driver, name, function, values)
        for arg in args:
            if isinstance(arg, np.ndarray) and arg.nbytes:
                _register(driver, stack, arg, check)
        stack.callback(driver.set_checking, driver.set_checking(check))

        driver.take_counters()
        pointers = (ctypes.c_char_p * len(values))(*values)
        launch = driver.library.hipModuleLaunchKernel
        _require(driver, launch(function, *geometry, None, pointers, None))
        return driver.take_counters()


@contextmanager
def load_module(driver: Driver, code_object: bytes) -> Iterator[ctypes.c_void_p]:
    """The HIP module of a code object for any emulated target."""
    if not isinstance(code_object, bytes | bytearray | memoryview):
        raise ArgumentError(f"code_object must be bytes, not {type(code_object).__name__}")
    image, module = bytes(code_object), ctypes.c_void_p()
    _require(driver, driver.library.rocke_emulator_load(ctypes.byref(module), image, len(image)))
    try:
        yield module
    finally:
        driver.library.hipModuleUnload(module)


def _require(driver: Driver, status: int) -> None:
    if status == 0:
        return
    fault = driver.take_fault()
    if fault and fault.kind in ("invalid_argument", "no_such_kernel"):
        raise ArgumentError(str(fault))
    raise fault or LaunchError(f"the emulator failed with HIP error {status}")


def _count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or not least <= value < 2**32:
        raise ArgumentError(f"{name} must be an integer from {least} to 2**32 - 1, not {value!r}")
    return operator.index(value)


def _axes(name: str, sizes: Sequence[int]) -> list[int]:
    if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} must be a tuple of one to three sizes, not {sizes!r}")
    return [_count(f"each size of {name}", size, 1) for size in (*sizes, 1, 1)[:3]]


def _find_kernel(
    driver: Driver, module: ctypes.c_void_p, kernel: str | None
) -> tuple[str, ctypes.c_void_p]:
    if kernel is None:
        found = (driver.library.rocke_emulator_kernel_name(module, i) for i in itertools.count())
        names = [os.fsdecode(name) for name in itertools.takewhile(lambda n: n is not None, found)]
        if len(names) != 1:
            raise ArgumentError(f"the code object has the kernels {names}; choose with kernel=")
        kernel = names[0]
    function = ctypes.c_void_p()
    find = driver.library.hipModuleGetFunction
    _require(driver, find(ctypes.byref(function), module, os.fsencode(kernel)))
    return kernel, function


def _by_value(index: int, arg: Argument) -> bytes:
    if isinstance(arg, np.generic):
        return arg.tobytes()
    if isinstance(arg, bytes):
        return arg
    if arg is None:
        return bytes(8)
    if not isinstance(arg, np.ndarray):
        raise ArgumentError(
            f"args[{index}] is of type {type(arg).__name__}, which has no size; "
            "pass an array, bytes, None or a NumPy scalar such as np.int32(n)"
        )
    if arg.dtype.hasobject:
        raise ArgumentError(f"args[{index}] holds Python objects; pass an array of numbers")
    return np.uint64(arg.ctypes.data).tobytes()


def _match_signature(
    driver: Driver, name: str, function: ctypes.c_void_p, values: Sequence[bytes]
) -> None:
    found = (driver.library.rocke_emulator_argument_size(function, i) for i in itertools.count())
    sizes = list(itertools.takewhile(lambda size: size >= 0, found))
    if len(values) != len(sizes):
        raise ArgumentError(
            f"kernel {name} takes {len(sizes)} arguments, of {sizes} bytes, not {len(values)}"
        )
    for index, (value, size) in enumerate(zip(values, sizes, strict=True)):
        if len(value) != size:
            raise ArgumentError(f"args[{index}] has {len(value)} bytes; kernel {name} takes {size}")


def _register(driver: Driver, stack: ExitStack, array: NDArray[Any], guard_gaps: bool) -> None:
    """Let kernels read from the array's lowest element to its highest, and write its elements.

    A wide load may well take in padding and discard it, but a store there destroys something.
    """

    def add(address: int, size: int, flags: int) -> None:
        _require(driver, driver.library.hipHostRegister(address, size, flags))
        stack.callback(driver.library.hipHostUnregister, address)

    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array.ctypes.data + sum(span for span in spans if span < 0)
    extent = sum(map(abs, spans)) + array.itemsize
    add(lowest, extent, _READ_ONLY)
    if array.flags.writeable:
        starts, length = _runs(array) if guard_gaps else ([0], extent)
        for start in starts:
            add(lowest + start, length, 0)


def _runs(array: NDArray[Any]) -> tuple[list[int], int]:
    """The offsets and the length of an array's runs of bytes. Too many are joined, gaps and all."""
    starts, length = [0], array.itemsize
    remaining = array.size
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if len(starts) == 1 and (stride <= length or remaining > _MOST_RUNS):
            length += (size - 1) * stride
        else:
            starts = [index * stride + start for index in range(size) for start in starts]
        remaining //= size
    return starts, length
