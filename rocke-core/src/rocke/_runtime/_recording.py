"""What a call on torch tensors did, in a form that can be done again at other addresses.

Tensors are numbered: first the arguments, and then those that the call allocates.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Factory, define, frozen

from rocke._runtime._interop import Torch
from rocke._runtime._launch import Step
from rocke.plugin import Call, Device, Tensor

_MAX_ADDRESSES = 512

Launches = Sequence[Callable[[int], None]]
Allocation = tuple[Callable[[Any, Any], Any], tuple[int, ...], tuple[int, ...]]
"""A function that makes a tensor, and the shape and the strides to pass to it."""


@frozen(kw_only=True)
class Execution:
    """A call that is ready to launch. `arguments` are the user's, converted, in the order given."""

    arguments: Sequence[Any]
    call: Call
    tensors: Mapping[str, Tensor]
    steps: Sequence[Step]

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.call.result if isinstance(self.call.result, tuple) else (self.call.result,)

    @property
    def result(self) -> Any:
        """What the user gets."""
        sources = tuple(result.storage.source for result in self.results)
        return sources if isinstance(self.call.result, tuple) else sources[0]


@frozen(kw_only=True)
class Outline:
    """What a call does whatever its sizes.

    Attributes:
        numbers: The number of each tensor that kernels get.
        filled: Those of them that have elements. A recording's `spans` follow this order.
        backed: The arguments that have elements, and so must have memory.
        written: The arguments that are written.
        apart: Two places in `filled`, of which one is written, and the distances between them that
            are known to be safe even if their spans meet.
    """

    device: Device
    numbers: Mapping[str, int]
    filled: Sequence[int]
    backed: Sequence[int]
    written: Sequence[int]
    apart: Sequence[tuple[int, int, set[int]]]
    result: int | tuple[int, ...]
    current_stream: Callable[[int], int]
    note_writes: Callable[[list[Any]], None]


@define(eq=False)
class Recording:
    """One call's sizes.

    Attributes:
        spans: The bytes from each filled tensor's address to its end.
        launches_at: From the tensors' addresses, the functions that queue the kernels on a stream.
        prepared: Its results for the recent addresses that have come twice, and None for the rest.
            torch hands the same few out again and again, but each layer of a model has its own.
    """

    outline: Outline
    allocations: Sequence[Allocation]
    spans: Sequence[int]
    launches_at: Callable[..., Launches]
    prepared: dict[tuple[int, ...], Launches | None] = Factory(dict)

    def prepare(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> Launches | None:
        """None if a tensor has no memory, or may overlap one that is written."""
        outline, spans = self.outline, self.spans
        for number in outline.backed:
            if not (addresses[number] and tensors[number].untyped_storage().nbytes()):
                return None
        starts = [addresses[number] for number in outline.filled]
        for first, second, safe in outline.apart:
            distance = starts[first] - starts[second]
            if -spans[first] < distance < spans[second] and distance not in safe:
                pair = (tensors[outline.filled[at]] for at in (first, second))
                if not _are_side_by_side(*pair, distance=distance):
                    return None
        if len(self.prepared) >= _MAX_ADDRESSES:
            self.prepared.clear()
        with outline.device.activate():
            launches = self.launches_at(*addresses)
        self.prepared[addresses] = launches if addresses in self.prepared else None
        return launches


def _are_side_by_side(a: Any, b: Any, *, distance: int) -> bool:
    """Whether torch tensors keep to their own columns of a wider one, as Q and K of a QKV do."""

    def steps(tensor: Any) -> list[int]:
        return [stride * tensor.element_size() for stride in tensor.stride()]

    def width(tensor: Any, period: int) -> Any:
        axes = zip(tensor.shape, steps(tensor), strict=True)
        return tensor.element_size() + sum(
            (size - 1) * step for size, step in axes if step % period
        )

    periods = (step for step in steps(a) if step > 0)
    return any(width(b, x) <= distance % x <= x - width(a, x) for x in periods)


def record(execution: Execution, *, keeps_distances: bool = True) -> Recording | None:
    """None if it copies arrays, or has one that is not torch's.

    Args:
        keeps_distances: Slices of one tensor that interleave now will do so wherever that tensor
            lies, as long as the sizes stay the same.
    """
    call, tensors = execution.call, execution.tensors
    given = [value for value in execution.arguments if isinstance(value, Tensor)]
    every = (*given, *execution.results, *tensors.values())
    storages = list(dict.fromkeys(tensor.storage for tensor in every))
    if call.before or call.after or not all(isinstance(each, Torch) for each in storages):
        return None
    if any("complex" in tensor.dtype for tensor in given):  # A replay would miss a lazy conjugate.
        return None

    numbers = {name: storages.index(tensor.storage) for name, tensor in tensors.items()}
    spans = {name: t.bounds[1] - t.address for name, t in tensors.items() if t.size}
    result = tuple(storages.index(tensor.storage) for tensor in execution.results)
    fresh = [storage.source for storage in storages[len(given) :]]
    steps, device = [step for step in execution.steps if all(step.grid)], storages[0].device
    assert device

    def safe(x: str, y: str) -> set[int]:
        now = {tensors[x].address - tensors[y].address} if keeps_distances else set()
        return now | {0} if {(x, y), (y, x)} & call.in_place else now

    def launches_at(*addresses: int) -> Launches:
        named = {name: addresses[number] for name, number in numbers.items()}
        return [step.prepare(device, named) for step in steps]

    outline = Outline(
        device=device,
        numbers=numbers,
        filled=[numbers[name] for name in spans],
        backed=[number for number, tensor in enumerate(given) if tensor.size],
        written=[numbers[name] for name in call.outputs if numbers[name] < len(given)],
        apart=[
            (first, second, safe(x, y))
            for (first, x), (second, y) in itertools.combinations(enumerate(spans), 2)
            if {x, y} & {*call.outputs, "workspace"} and numbers[x] != numbers[y]
        ],
        result=result if isinstance(call.result, tuple) else result[0],
        current_stream=_current_stream(),
        note_writes=sys.modules["torch"].autograd.graph.increment_version,
    )
    allocations = [(_allocator(x.dtype, x.device), tuple(x.shape), x.stride()) for x in fresh]
    return Recording(outline, allocations, list(spans.values()), launches_at)


def _allocator(dtype: Any, device: Any) -> Callable[[Any, Any], Any]:
    """torch's own compiler uses the private functions, which know only the current device."""
    torch = sys.modules["torch"]
    usual = functools.partial(torch.empty_strided, dtype=dtype, device=device)
    try:
        fastest = torch._C._dynamo.guards._empty_strided_cuda
        current, ordinal = torch._C._cuda_getDevice, device.index
    except AttributeError:
        return usual
    return lambda shape, strides: (
        fastest(shape, strides, dtype) if current() == ordinal else usual(shape, strides)
    )


def _current_stream() -> Callable[[int], int]:
    """torch's own compiler uses the private function, which makes no stream object."""
    torch = sys.modules["torch"]
    fastest = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return fastest or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)
