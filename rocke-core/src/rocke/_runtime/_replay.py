"""Makes repeated calls on torch tensors cheap.

What a call does depends on its tensors' shapes, strides, types, devices and alignments, so a
first call is recorded under those. What it passes to the driver depends also on their addresses,
and is kept for each recent set of them; torch's allocator hands the same few out again and again.
Other arguments are recognised by their types and values, so only a call whose other arguments
cannot change is recorded: a function may compute something else the next time.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any

import attrs
import numpy as np
from attrs import Factory, frozen

from rocke._errors import ArgumentError
from rocke._registry import Registry
from rocke._runtime._interop import Torch, stream_handle
from rocke._runtime._launch import Step
from rocke._runtime._serving import serving_now
from rocke.plugin import Call, Device, Tensor
from rocke.target import Target

_MAX_FORMS = 1024
_MAX_ADDRESSES = 512
_ALIGNMENT = 16
_PER_THREAD_STREAM = 2
_CONSTANTS = NoneType, Number, str, bytes, Enum, np.generic, np.dtype, Registry, Target


@frozen(kw_only=True)
class Execution:
    """A call that has run. `arguments` are the user's, converted, in the order given."""

    result: Any
    arguments: Sequence[Any]
    call: Call
    tensors: Mapping[str, Tensor]
    steps: Sequence[Step]
    seconds: list[float]


@frozen(kw_only=True)
class _Recording:
    """Tensors are numbered: first the arguments, then the allocations."""

    device: Device
    current_stream: Callable[[int], int]
    allocations: list[Callable[[], Any]]
    numbers: dict[str, int]
    filled: list[int]
    """Those that have elements, and so must have an address."""
    written: list[int]
    """The arguments that are written."""
    note_writes: Callable[[list[Any]], None]
    apart: list[tuple[int, int, int, int, set[int]]]
    """Two tensors of which one is written, the bytes that each spans, and the distances between
    them that are known to be safe even if those spans meet."""
    result: int | tuple[int, ...]
    steps: list[Step]
    prepared: dict[tuple[int, ...], list[Callable[[int], None]]] = Factory(dict)

    def prepare(self, addresses: tuple[int, ...]) -> list[Callable[[int], None]] | None:
        if not all(addresses[number] for number in self.filled):
            return None
        for first, second, first_size, second_size, safe in self.apart:
            distance = addresses[first] - addresses[second]
            if -first_size < distance < second_size and distance not in safe:
                return None
        if len(self.prepared) >= _MAX_ADDRESSES:
            self.prepared.clear()
        named = {name: addresses[number] for name, number in self.numbers.items()}
        with self.device.activate():
            launches = [step.prepare(self.device, named) for step in self.steps]
        return self.prepared.setdefault(addresses, launches)


class Replayer:
    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(
        self, context: Any, values: tuple[Any, ...], stream: object, run: Callable[[], Execution]
    ) -> Any:
        """`run().result`. Apart from `values`, it may depend only on `context`."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(values[0], tensor_type := torch.Tensor):
            return run().result
        if stream is not None and values[0].is_cuda:
            # As the current stream, so that allocations and copies are ordered on it as well.
            handle, device = stream_handle(stream), values[0].device
            if handle != torch.cuda.current_stream(device).cuda_stream:
                with torch.cuda.stream(_torch_stream(torch, handle, device)):
                    return self(context, values, None, run)

        form, addresses, tensors = [context], [], []
        try:
            for value in values:
                if value is None:
                    pass
                elif isinstance(value, tensor_type):
                    addresses.append(address := value.data_ptr())
                    tensors.append(value)
                    skew = address % _ALIGNMENT
                    value = (
                        value.shape,
                        value.stride(),
                        value.dtype,
                        value.get_device(),
                        value.is_neg(),
                        skew,
                    )
                else:
                    value = type(value), value  # 1, 1.0 and True are equal
                form.append(value)
            recording = self._recordings.get(key := tuple(form))
        except (TypeError, RuntimeError):  # a value with no hash, or a tensor with no memory
            return run().result
        if recording is None:
            of_torch = tensor_type, type(values[0].dtype)
            options = tuple(value for value in values if not isinstance(value, of_torch))
            return self._record(key, run()) if _is_constant((context, options)) else run().result

        for allocate in recording.allocations:
            tensors.append(fresh := allocate())
            addresses.append(fresh.data_ptr())
        launches = recording.prepared.get(where := tuple(addresses)) or recording.prepare(where)
        if launches is None:
            return run().result
        handle = recording.current_stream(recording.device.ordinal)
        for launch in launches:
            launch(handle)
        if recording.written:
            recording.note_writes([tensors[number] for number in recording.written])
        result = recording.result
        return tensors[result] if isinstance(result, int) else tuple(tensors[n] for n in result)

    def _record(self, key: Hashable, execution: Execution) -> Any:
        call, given = execution.call, [v for v in execution.arguments if isinstance(v, Tensor)]
        results = call.result if isinstance(call.result, tuple) else (call.result,)
        storages = list(
            dict.fromkeys(t.storage for t in (*given, *results, *execution.tensors.values()))
        )
        if call.before or call.after or not all(isinstance(s, Torch) for s in storages):
            return execution.result

        numbers = {name: storages.index(t.storage) for name, t in execution.tensors.items()}
        sizes = {name: t.bounds[1] - t.address for name, t in execution.tensors.items() if t.size}
        written = {*call.outputs, "workspace"}
        result = tuple(storages.index(tensor.storage) for tensor in results)
        sources = [storage.source for storage in storages[len(given) :]]

        def safe(x: str, y: str) -> set[int]:
            """Slices of one tensor that interleave now will do so wherever that tensor lies."""
            now = execution.tensors[x].address - execution.tensors[y].address
            return {now, 0} if {(x, y), (y, x)} & call.in_place else {now}

        assert storages[0].device
        if len(self._recordings) >= _MAX_FORMS:
            self._recordings.clear()
        self._recordings[key] = _Recording(
            device=storages[0].device,
            current_stream=_current_stream(),
            allocations=list(map(_allocator, sources)),
            numbers=numbers,
            filled=[numbers[name] for name in sizes],
            written=[numbers[name] for name in call.outputs if numbers[name] < len(given)],
            note_writes=sys.modules["torch"].autograd.graph.increment_version,
            apart=[
                (numbers[x], numbers[y], sizes[x], sizes[y], safe(x, y))
                for x, y in itertools.combinations(sizes, 2)
                if {x, y} & written and numbers[x] != numbers[y]
            ],
            result=result if isinstance(call.result, tuple) else result[0],
            steps=[step for step in execution.steps if all(step.grid)],
        )
        return execution.result


def _is_constant(value: Any) -> bool:
    """Whether all that ever equals it means what it means now."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, type):
        return issubclass(value, np.generic)
    if isinstance(value, _CONSTANTS) or value is serving_now():
        return True
    if callable(value) or (kind := type(value)).__hash__ is vars(object)["__hash__"]:
        return False
    if dataclasses.is_dataclass(value):
        return all(_is_constant(getattr(value, x.name)) for x in dataclasses.fields(value))
    return attrs.has(kind) and _is_constant(attrs.astuple(value, recurse=False))


def _torch_stream(torch: Any, handle: int | None, device: Any) -> Any:
    if handle == _PER_THREAD_STREAM:
        raise ArgumentError("torch cannot use the per-thread default stream; pass another")
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


def _allocator(like: Any) -> Callable[[], Any]:
    """torch's own compiler uses the private functions, which know only the current device."""
    torch, device = sys.modules["torch"], like.device
    form = tuple(like.shape), like.stride()
    usual = functools.partial(torch.empty_strided, *form, dtype=like.dtype, device=device)
    try:
        fastest = functools.partial(torch._C._dynamo.guards._empty_strided_cuda, *form, like.dtype)
        current, ordinal = torch._C._cuda_getDevice, device.index
    except AttributeError:
        return usual
    return lambda: fastest() if current() == ordinal else usual()


def _current_stream() -> Callable[[int], int]:
    """torch's own compiler uses the private function, which makes no stream object."""
    torch = sys.modules["torch"]
    fastest = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return fastest or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)
