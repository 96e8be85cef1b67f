"""Runs compiled kernels on host arrays: in place on an emulator, and through copies on a GPU."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rocke._devices import device_for
from rocke._dtypes import numpy_dtype
from rocke._errors import ArgumentError
from rocke.ir import Scalar, Type
from rocke.plugin import Array, Device
from rocke.target import Target

_ALIGNMENT = 256


class Launchable(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def target(self) -> Target: ...
    @property
    def threads(self) -> int: ...
    @property
    def parameters(self) -> Sequence[tuple[str, Type]]: ...
    @property
    def binary(self) -> bytes: ...


Step = tuple[Launchable, Sequence[int], Sequence[Any]]
"""A kernel, its grid and its arguments. A pointer's argument is the name of an array."""


def launch_on_arrays(kernel: Launchable, grid: Any, values: Sequence[Any], stream: object) -> None:
    names = [name for name, _ in kernel.parameters]
    if len(values) != len(names):
        raise ArgumentError(f"{kernel.name} takes ({', '.join(names)}), not {len(values)} values")
    arrays, arguments = {}, []
    for (name, type), value in zip(kernel.parameters, values, strict=True):
        if not isinstance(type, Scalar):
            if not isinstance(value, np.ndarray) or value.dtype.hasobject:
                raise ArgumentError(
                    f"{name} is a pointer, so pass a NumPy array, not {value!r:.60}"
                )
            arrays[name], value = value, name
        arguments.append(value)
    outputs = [name for name, array in arrays.items() if array.flags.writeable]
    grid = tuple(grid) if isinstance(grid, Iterable) else (grid,)
    run([(kernel, grid, arguments)], arrays, outputs, stream)


def run(
    steps: Sequence[Step],
    arrays: Mapping[str, Array],
    outputs: Collection[str],
    stream: object,
    repeats: int = 0,
) -> list[float]:
    """Check every step, then run them in order and wait. Gives the seconds of each repeat."""
    handle = _stream_handle(stream)
    ready = [
        (kernel, _grid(kernel, grid), list(map(_encode, kernel.parameters, arguments)))
        for kernel, grid, arguments in steps
    ]
    if not (ready := [step for step in ready if all(step[1])]):
        return [0.0] * repeats
    with device_for(ready[0][0].target) as (device, in_place):
        functions = [device.load(kernel.binary, kernel.name) for kernel, _, _ in ready]
        with (_registered if in_place else _copied)(device, arrays, outputs) as addresses:
            pointers = {name: address.to_bytes(8, "little") for name, address in addresses.items()}

            def launch() -> None:
                for function, (kernel, grid, arguments) in zip(functions, ready, strict=True):
                    encoded = [pointers[v] if isinstance(v, str) else v for v in arguments]
                    device.launch(function, grid, kernel.threads, encoded, handle)

            launch()
            device.synchronize(handle)
            return [device.time(launch, handle) for _ in range(repeats)]


def _stream_handle(stream: object) -> int:
    handle = getattr(stream, "cuda_stream", 0 if stream is None else stream)
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(f"a stream is the driver's handle or a torch stream, not {stream!r}")
    return handle


def _grid(kernel: Launchable, grid: Sequence[int]) -> tuple[int, ...]:
    if not 1 <= len(grid) <= 3 or not all(isinstance(n, numbers.Integral) and n >= 0 for n in grid):
        raise ArgumentError(f"a grid is one to three counts of workgroups, not {grid!r}")
    counts, limit = tuple(map(int, grid)), kernel.target.max_grid_threads // kernel.threads
    if math.prod(counts) > limit:
        raise ArgumentError(f"grid {counts} > {limit} workgroups on {kernel.target.name}")
    return (*counts, 1, 1)[:3]


def _encode(parameter: tuple[str, Type], value: Any) -> bytes | str:
    name, type = parameter
    if not isinstance(type, Scalar):
        return str(value)
    if type.kind == "float" and isinstance(value, numbers.Real | np.generic):
        return np.array(value, numpy_dtype(type)).tobytes()
    if isinstance(value, numbers.Integral) and -(limit := 1 << type.bits - 1) <= int(value) < limit:
        return int(value).to_bytes(type.bytes, "little", signed=True)
    raise ArgumentError(f"{name} is an {type}, which cannot hold {value!r:.60}")


@contextlib.contextmanager
def _registered(
    device: Device, arrays: Mapping[str, Array], outputs: Collection[str]
) -> Iterator[dict[str, int]]:
    addresses = dict.fromkeys(arrays, 0)
    with contextlib.ExitStack() as stack:
        for name, array in arrays.items():
            if array.size:
                low, high = byte_bounds(array)
                mapping = device.register(low, high - low, writable=name in outputs)
                addresses[name] = stack.enter_context(mapping) + array.ctypes.data - low
        yield addresses


@contextlib.contextmanager
def _copied(
    device: Device, arrays: Mapping[str, Array], outputs: Collection[str]
) -> Iterator[dict[str, int]]:
    """Each array keeps its strides and its alignment, and arrays that overlap still do."""
    bounds = {name: byte_bounds(array) for name, array in arrays.items() if array.size}
    addresses = dict.fromkeys(arrays, 0)
    with contextlib.ExitStack() as stack:
        for start, end in _merged(bounds.values()):
            skew = start % _ALIGNMENT
            copy = stack.enter_context(device.allocate(skew + end - start)) + skew
            device.upload(copy, start, end - start)
            for name, (low, _) in bounds.items():
                if start <= low < end:
                    addresses[name] = copy + arrays[name].ctypes.data - start
        yield addresses
        for name in bounds.keys() & outputs:
            # Through a buffer, so that the gaps of a strided array are not written.
            array, (low, high) = arrays[name], bounds[name]
            buffer, first = np.empty(high - low, np.uint8), array.ctypes.data - low
            device.download(buffer.ctypes.data, addresses[name] - first, buffer.size)
            array[...] = np.ndarray(array.shape, array.dtype, buffer, first, array.strides)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low < merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return merged
