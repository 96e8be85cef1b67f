"""Chooses among a kernel's constants, by timing them on a call's own arrays."""

from __future__ import annotations

import hashlib
import inspect
import logging
import marshal
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rocke._compile import _cache
from rocke._errors import LaunchError, SpecError
from rocke._kernel._constants import Fields
from rocke._runtime._plan import Arguments, Plan
from rocke.plugin import Call, Tensor
from rocke.target import Target

Planner = Callable[[Fields], Plan]

_REPEATS = 15
_log = logging.getLogger("rocke")
_timing = threading.Lock()
"""Threads that timed at once would slow each other's kernels."""


def _legal(options: Sequence[Fields], planner: Planner) -> Iterator[tuple[Fields, Plan]]:
    """The options that the target can run. If there are none, it raises the first one's error."""
    refusals: list[SpecError] = []
    for constants in options:
        try:
            plan = planner(constants)
        except SpecError as error:
            refusals.append(error)
            _log.debug("rocke: %s is skipped: %s", constants, error)
        else:
            yield constants, plan
    if len(refusals) == len(options):
        raise refusals[0]


def first_legal(options: Sequence[Fields], planner: Planner) -> tuple[Fields, Plan]:
    return next(_legal(options, planner))


def size_class(shape: Sequence[int], strides: Sequence[int]) -> object:
    """It is equal for sizes that round up to the same powers of two, and strides alike."""
    sizes = [max(size - 1, 0).bit_length() for size in shape]
    return sizes, [0 if stride == 1 else math.gcd(stride, 16) for stride in strides]


class Tuner:
    """Keeps one function's winners, for each class of sizes."""

    def __init__(self, function: Callable[..., Any], options: Sequence[Fields]) -> None:
        self._function, self._options = inspect.unwrap(function), options
        self._winners: dict[str, Fields] = {}

    def best(
        self, planner: Planner, call: Call, bound: Arguments, target: Target
    ) -> tuple[Fields, Plan]:
        forms = {
            name: (size_class(x.shape, [y // x.itemsize for y in x.strides]), x.address % 16)
            for name, x in call.tensors.items()
        }
        words = {x: y for x, y in call.request.facts().items() if isinstance(y, bool | str)}
        key = repr((target.name, target.compute_units, forms, words))
        if key not in self._winners:
            with _timing:
                if key not in self._winners:
                    self._winners[key] = self._winner(key, planner, call, bound)
        return first_legal([self._winners[key], *self._options], planner)

    def _winner(self, key: str, planner: Planner, call: Call, bound: Arguments) -> Fields:
        """The first binary stands for the helpers and globals that it uses, and the compiler."""
        name, first = self._function.__name__, first_legal(self._options, planner)[1]
        code = marshal.dumps(self._function.__code__, 0) + first.kernels[-1].binary
        key = repr(("tuned", hashlib.sha256(code).hexdigest(), self._options, key))
        kept = _cache.load(key)
        for constants in (x for x in self._options if repr(x).encode() == kept):
            return constants
        device = bound.place.device
        if device and device.is_capturing(bound.place.stream):
            raise LaunchError(f"{name} cannot be tuned in a graph; call it before capturing")
        timed = [(_seconds(y, call, bound), x) for x, y in _legal(self._options, planner)]
        for seconds, constants in timed:
            _log.info("rocke: %s takes %.1f us with %s", name, seconds * 1e6, constants)
        _, winner = min(timed, key=lambda each: each[0])
        _cache.store(key, repr(winner).encode())
        return winner


def _seconds(plan: Plan, call: Call, bound: Arguments) -> float:
    """What the caller passed to be written is put back afterwards."""
    passed = {x.storage for x in bound.named.values() if isinstance(x, Tensor)}
    results = call.result if isinstance(call.result, tuple) else (call.result,)
    # A native view does not keep its tensor's memory.
    copies = [(x, x.empty(x.shape, x.dtype)) for x in results if x.storage in passed]
    pairs = [(x.storage.native(x), y.storage.native(y)) for x, y in copies]
    for array, copy in pairs:
        copy[...] = array
    try:
        return statistics.median(plan._execute(call, bound, None, _REPEATS).seconds)
    finally:
        for array, copy in pairs:
            array[...] = copy
