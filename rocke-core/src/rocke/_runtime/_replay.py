"""Makes calls on torch tensors cheap.

What a call does depends on its tensors' shapes, strides, types, devices and alignments, so it is
recorded under those. The recording of a new shape comes from a template, if there is one yet.
Other arguments are recognised by their types and values, so only a call whose other arguments
cannot change is recorded: a function may compute something else the next time.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any

import attrs
import numpy as np
from attrs import frozen

from rocke._errors import ArgumentError
from rocke._registry import Registry
from rocke._runtime._interop import stream_handle
from rocke._runtime._recording import Execution, Recording, record
from rocke._runtime._serving import serving_now
from rocke._runtime._templates import ALIGNMENT, Recipe, Templates
from rocke.target import Target

_MAX_SHAPES = 1024
_PER_THREAD_STREAM = 2
_CONSTANTS = NoneType, Number, str, bytes, Enum, np.generic, np.dtype, Registry, Target


@frozen
class Outcome:
    """A call that went the long way. It has a `recipe` if its family has a signature."""

    execution: Execution
    seconds: list[float]
    recipe: Recipe | None

    @property
    def result(self) -> Any:
        return self.execution.result


class Replayer:
    def __init__(self) -> None:
        self._recordings: dict[Hashable, Recording] = {}
        self._templates = Templates()
        self._met: set[int] = set()

    def __call__(
        self, context: Any, values: tuple[Any, ...], stream: object, run: Callable[[], Outcome]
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
                    skew = address % ALIGNMENT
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
        if is_new := recording is None:
            recording = self._templates.recording(key)
        if recording is None:
            return self._record(key, values, run())

        for allocate, shape, strides in recording.allocations:
            tensors.append(fresh := allocate(shape, strides))
            addresses.append(fresh.data_ptr())
        where = tuple(addresses)
        launches = recording.prepared.get(where) or recording.prepare(tensors, where)
        if launches is None:
            return self._record(key, values, run()) if is_new else run().result
        outline = recording.outline
        handle = outline.current_stream(outline.device.ordinal)
        for launch in launches:
            launch(handle)
        if is_new and self._has_met(hash(key)):
            self._keep(key, recording)
        if outline.written:
            outline.note_writes([tensors[number] for number in outline.written])
        result = outline.result
        return tensors[result] if isinstance(result, int) else tuple(tensors[n] for n in result)

    def _record(self, key: tuple[Any, ...], values: tuple[Any, ...], outcome: Outcome) -> Any:
        of_torch = sys.modules["torch"].Tensor, type(values[0].dtype)
        options = tuple(value for value in values if not isinstance(value, of_torch))
        if _is_constant((key[0], options)) and (recording := record(outcome.execution)):
            self._keep(key, recording)
            if outcome.recipe:
                self._templates.learn(key, outcome.recipe, outcome.execution)
        return outcome.result

    def _has_met(self, digest: int) -> bool:
        """Whether a template has served this shape lately. Most never come again."""
        if digest in self._met:
            return True
        if len(self._met) >= _MAX_SHAPES:
            self._met.clear()
        self._met.add(digest)
        return False

    def _keep(self, key: Hashable, recording: Recording) -> None:
        if len(self._recordings) >= _MAX_SHAPES:
            self._recordings.clear()
        self._recordings[key] = recording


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
