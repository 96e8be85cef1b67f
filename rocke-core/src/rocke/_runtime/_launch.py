"""Runs compiled kernels on tensors. Host arrays are copied to a GPU; an emulator uses them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import numbers
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from attrs import frozen

from rocke._dtypes import numpy_dtype
from rocke._errors import ArgumentError, LaunchError
from rocke._runtime._debug import DebugLaunch
from rocke._runtime._devices import device_for, runs
from rocke._runtime._interop import Place, convert, describe, over
from rocke.ir import Scalar, Type, global_ptr, tensor_map_ptr
from rocke.plugin import Device, Tensor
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
    @property
    def debug_sites(self) -> str: ...


@frozen
class MapArgument:
    """A `TensorMap` with its sizes known. Strides count bytes."""

    array: str
    itemsize: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@frozen
class Step:
    """A checked launch. A pointer's argument is the name of a tensor."""

    kernel: Launchable
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, kernel: Launchable, grid: Sequence[int], values: Sequence[Any]) -> Step:
        return cls(kernel, _grid(kernel, grid), tuple(map(_checked, kernel.parameters, values)))

    def prepare(self, device: Device, addresses: Mapping[str, int]) -> Callable[[int], None]:
        """A function that launches it on a stream."""

        def resolve(parameter: tuple[str, Type], value: Any) -> bytes:
            if isinstance(value, MapArgument):
                form = value.itemsize, value.extents, value.strides, value.box
                return device.tensor_map(addresses[value.array], *form)
            return packer(parameter[1])(addresses[value] if isinstance(value, str) else value)

        function = device.load(self.kernel.binary, self.kernel.name)
        arguments = list(map(resolve, self.kernel.parameters, self.arguments))
        prepare = functools.partial(device.prepare, function, self.grid, self.kernel.threads)
        if not self.kernel.debug_sites:
            return prepare(arguments)
        return DebugLaunch(
            self.kernel.name,
            self.kernel.debug_sites,
            self.grid,
            self.kernel.threads,
            device,
            lambda buffer: prepare([*arguments, packer(global_ptr)(buffer)]),
        )


@frozen
class Clear(Step):
    """Zeroes `size` bytes of the tensor that is its one argument, in place of a launch."""

    size: int

    def prepare(self, device: Device, addresses: Mapping[str, int]) -> Callable[[int], None]:
        address = addresses[str(self.arguments[0])]

        def clear(stream: int) -> None:
            with device.activate():
                device.clear(address, self.size, stream)

        return clear


def launch_on_arrays(kernel: Launchable, grid: Any, values: Sequence[Any], stream: object) -> None:
    names = [name for name, _ in kernel.parameters]
    if len(values) != len(names):
        raise ArgumentError(f"{kernel.name} takes ({', '.join(names)}), not {len(values)} values")
    given, place = convert(dict(zip(names, values, strict=True)), stream)
    tensors = {}
    for name, type in kernel.parameters:
        if type == tensor_map_ptr:
            raise ArgumentError(f"{name} is a tensor map, which only a family's plan can pass")
        if not isinstance(type, Scalar):
            if not isinstance(given[name], Tensor):
                raise ArgumentError(
                    f"{name} is a pointer, so pass an array, not {given[name]!r:.60}"
                )
            tensors[name], given[name] = given[name], name
    grid = tuple(grid) if isinstance(grid, Iterable) else (grid,)
    require_device(place, kernel.target)
    run([Step.of(kernel, grid, list(given.values()))], tensors, None, place)


def require_device(place: Place, target: Target) -> None:
    if place.device and not runs(place.device, target):
        raise ArgumentError(
            f"the tensors are on {describe(place.device)}, which is {place.device.arch}, but the "
            f"kernel is for {target.name}; dispatch with that arch"
        )


def run(
    steps: Sequence[Step],
    tensors: Mapping[str, Tensor],
    outputs: Collection[str] | None,
    place: Place,
    repeats: int = 0,
) -> list[float]:
    """Run the steps in order. Gives the seconds of each repeat.

    `outputs` names the tensors that are written whole. None means that any part of any may be.
    """
    if not (steps := [step for step in steps if all(step.grid)]):
        return [0.0] * repeats
    with contextlib.ExitStack() as stack:
        if device := place.device:
            stack.enter_context(device.activate())
            addresses = {name: tensor.address for name, tensor in tensors.items()}
        else:
            device, in_place = stack.enter_context(device_for(steps[0].kernel.target))
            reach = _registered if in_place else _copied
            addresses = stack.enter_context(reach(device, tensors, outputs))
        launches = [step.prepare(device, addresses) for step in steps]

        def launch_all() -> None:
            for launch in launches:
                launch(place.stream)

        launch_all()
        if place.wait:
            device.synchronize(place.stream)
        return [device.time(launch_all, place.stream) for _ in range(repeats)]


def _grid(kernel: Launchable, grid: Sequence[int]) -> tuple[int, ...]:
    if not 1 <= len(grid) <= 3 or not all(isinstance(n, numbers.Integral) and n >= 0 for n in grid):
        raise ArgumentError(f"a grid is one to three counts of workgroups, not {grid!r}")
    counts, limit = tuple(map(_integer, grid)), kernel.target.max_grid_threads // kernel.threads
    if math.prod(counts) > limit:
        raise ArgumentError(f"grid {counts} > {limit} workgroups on {kernel.target.name}")
    return (*counts, 1, 1)[:3]


def _integer(value: Any) -> Any:
    """NumPy's integers wrap round. A symbol must stay one."""
    return int(value) if isinstance(value, int | np.integer) else value


def _checked(parameter: tuple[str, Type], value: Any) -> Any:
    name, type = parameter
    if not isinstance(type, Scalar):
        return value if isinstance(value, MapArgument) else str(value)
    if type.kind == "float" and isinstance(value, numbers.Real | np.generic):
        return value
    least = 0 if type.is_unsigned else -(1 << type.bits - 1)
    if isinstance(value, numbers.Integral) and least <= _integer(value) < least + (1 << type.bits):
        return _integer(value)
    article = "a" if type.is_unsigned else "an"
    raise ArgumentError(f"{name} is {article} {type}, which cannot hold {value!r:.60}")


@functools.cache
def packer(type: Type) -> Callable[[Any], bytes]:
    """A function from a checked scalar, or an address, to the bytes of its argument."""
    if not isinstance(type, Scalar):
        return struct.Struct("<Q").pack
    if type.kind == "float":
        dtype = numpy_dtype(type)
        return lambda value: np.array(value, dtype).tobytes()
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[type.bytes]
    return struct.Struct("<" + (code.upper() if type.is_unsigned else code)).pack


@contextlib.contextmanager
def _registered(
    device: Device, tensors: Mapping[str, Tensor], outputs: Collection[str] | None
) -> Iterator[dict[str, int]]:
    addresses = dict.fromkeys(tensors, 0)
    with contextlib.ExitStack() as stack:
        for name, tensor in tensors.items():
            if tensor.size:
                low, high = tensor.bounds
                writable = tensor.writable if outputs is None else name in outputs
                mapping = device.register(low, high - low, writable=writable)
                addresses[name] = stack.enter_context(mapping) + tensor.address - low
        yield addresses


@contextlib.contextmanager
def _copied(
    device: Device, tensors: Mapping[str, Tensor], outputs: Collection[str] | None
) -> Iterator[dict[str, int]]:
    """Each array keeps its strides and its alignment, and arrays that overlap still do."""
    bounds = {name: tensor.bounds for name, tensor in tensors.items() if tensor.size}
    addresses, sent = dict.fromkeys(tensors, 0), {}
    with contextlib.ExitStack() as stack:
        for start, end in _merged(bounds.values()):
            skew, size = start % _ALIGNMENT, end - start
            copy = stack.enter_context(device.allocate(skew + size)) + skew
            data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(start)), np.uint8)
            data = data.copy() if outputs is None else data
            device.upload(copy, data.ctypes.data, size)
            for name, (low, high) in bounds.items():
                if start <= low < end:
                    addresses[name] = copy + tensors[name].address - start
                    sent[name] = data[low - start : high - start]
        yield addresses

        # Neither the gaps of a strided array nor what the kernel left alone may be written back:
        # another thread could be using them.
        for name in bounds if outputs is None else bounds.keys() & outputs:
            tensor, received = tensors[name], np.empty_like(sent[name])
            source = addresses[name] + bounds[name][0] - tensor.address
            device.download(received.ctypes.data, source, received.size)
            changed = True if outputs else over(tensor, received) != over(tensor, sent[name])
            if tensor.writable:
                np.copyto(tensor.storage.native(tensor), over(tensor, received), where=changed)
            elif np.any(changed):
                raise LaunchError(f"the kernel wrote to {name}, which is read-only")


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low < merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return merged
