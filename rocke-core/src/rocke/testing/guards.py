"""Shows that a call stays inside its tensors, and that no result holds old memory.

    with guarded(arch) as guards:
        out = guards.call(matmul, a, b, arch=arch)

Each array, and each result or workspace that rocKE allocates, lies alone between two bands of
poison. The emulator knows only the arrays' own bytes, so a read or a write of a band is a
`KernelFault`. On a GPU the arrays are torch's: a write to a band fails the block as it ends, and
a read of one gives NaN.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import rocke
from rocke._dtypes import library_name, numpy_dtype
from rocke._runtime._devices import is_emulated
from rocke._runtime._interop import convert
from rocke._runtime._replay import Replayer
from rocke.plugin import Array, Tensor

__all__ = ["Guards", "guarded"]

POISON = 0xFF
"""NaN in every float but the FNUZ ones, where it is the lowest value, and -1 in an integer."""
BAND = 1 << 18
ALIGNMENT = 256


class Guards:
    """With a `torch_device`, the arrays that it makes are torch's, and else NumPy's."""

    def __init__(self, torch_device: str | None = None) -> None:
        self._device = torch_device
        self._torch: Any = torch_device and pytest.importorskip("torch")
        self._placed: list[tuple[Any, int, Array]] = []

    def put(self, array: Array) -> Any:
        """A guarded copy with the same strides, whose gaps are poison too, and alignment."""
        if self._torch and min(array.strides, default=0) < 0:
            array = array.copy()  # torch has no negative strides
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        memory: Any = np.full(high - low + 2 * (BAND + ALIGNMENT), POISON, np.uint8)
        memory = memory[-memory.ctypes.data % ALIGNMENT :]
        first = BAND + low % ALIGNMENT + array.ctypes.data - low
        copy: Any = np.ndarray(array.shape, array.dtype, memory, first, array.strides)
        copy[...] = array
        if self._torch:
            memory = self._torch.from_numpy(memory).to(self._device)
            dtype = getattr(self._torch, library_name(array.dtype))
            strides = [stride // array.itemsize for stride in array.strides]
            copy = memory.new_empty(0, dtype=dtype).set_(
                memory.untyped_storage(), first // array.itemsize, array.shape, strides
            )
        self._placed.append((memory, first, array))
        return copy

    def get(self, value: Any) -> Any:
        """A result, or a tuple of them, in NumPy."""
        if isinstance(value, tuple):
            return tuple(map(self.get, value))
        if not self._torch or not isinstance(value, self._torch.Tensor):
            return value
        flat = value.new_empty(value.numel()).copy_(value.reshape(-1))
        dtype = numpy_dtype(value.dtype)
        return flat.view(self._torch.uint8).cpu().numpy().view(dtype).reshape(value.shape)

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call it on guarded copies of its NumPy arrays, and copy back those that it changes.

        An array that is passed twice is copied once. The result is NumPy's.
        """
        arrays = {id(x): x for x in (*arguments, *options.values()) if isinstance(x, np.ndarray)}
        copies = {key: self.put(array) for key, array in arrays.items()}
        result = function(
            *(copies.get(id(x), x) for x in arguments),
            **{name: copies.get(id(x), x) for name, x in options.items()},
        )
        for key, array in arrays.items():
            if (after := self.get(copies[key])).tobytes() != array.tobytes():
                array[...] = after
        return self.get(result)

    def poisoned(self, shape: Sequence[int], dtype: Any, transposed: bool = False) -> Any:
        """A guarded, dense array of poison."""
        dtype = np.dtype(dtype)
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else tuple(shape)
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + ALIGNMENT, POISON, np.uint8)
        array = np.ndarray(stored, dtype, memory, -memory.ctypes.data % ALIGNMENT)
        return self.put(array.swapaxes(-1, -2) if transposed else array)

    def check(self) -> None:
        """Every byte that is no element of an array must still be poison."""
        for memory, first, like in self._placed:
            rest = np.array(memory.cpu().numpy() if self._torch else memory)
            elements = np.ndarray(
                (*like.shape, like.itemsize), np.uint8, rest, first, (*like.strides, 1)
            )
            elements[...] = POISON
            stray = np.flatnonzero(rest != POISON) - first
            assert not stray.size, f"byte {stray[0]} of a {like.dtype}{like.shape} was written"


@contextlib.contextmanager
def guarded(arch: str) -> Iterator[Guards]:
    """Gives `Guards` for that arch, and checks them at the end. It is emulated if it can be."""
    on_gpu = not is_emulated(rocke.get_target(arch))
    guards = Guards("cuda" if on_gpu else None)

    def empty(_: object, shape: Sequence[int], dtype: str, *, transposed: bool = False) -> Any:
        array = guards.poisoned(shape, numpy_dtype(dtype), transposed)
        return convert({"array": array}, None)[0]["array"]

    with (
        contextlib.nullcontext() if on_gpu else rocke.emulate(check=True),
        mock.patch.object(Tensor, "empty", empty),
        # A replay would allocate through torch.
        mock.patch.object(Replayer, "__call__", lambda *arguments: arguments[-1]().result),
    ):
        yield guards
    guards.check()
