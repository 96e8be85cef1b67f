"""Chooses among a kernel's constants, by timing them on a call's own arrays."""

from __future__ import annotations

import hashlib
import logging
import marshal
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rocke._compile import _cache
from rocke._errors import CompileError, IRError, LaunchError, RockeError, SpecError
from rocke._runtime._devices import is_on_gpu
from rocke._runtime._plan import Arguments, Plan
from rocke.plugin import Call, Tensor
from rocke.target import Target

Constants = Mapping[str, Any]
Planner = Callable[[Constants], Plan]

_REPEATS = 15
_log = logging.getLogger("rocke")


def legal_plans(options: Sequence[Constants], planner: Planner) -> Iterator[tuple[Constants, Plan]]:
    """The options that the target can run. If there are none, it raises the first one's error."""
    refusals: list[RockeError] = []
    for constants in options:
        try:
            plan = planner(constants)
        except (SpecError, IRError, CompileError) as error:
            refusals.append(error)
        else:
            yield constants, plan
    if len(refusals) == len(options):
        raise refusals[0]


class Tuner:
    """Keeps one function's winners. Calls whose sizes round to the same powers of two share one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._winners = function, dict[str, bytes]()

    def best(
        self,
        options: Sequence[Constants],
        planner: Planner,
        call: Call,
        bound: Arguments,
        target: Target,
    ) -> Plan:
        first = (
            next(legal_plans(options, planner))[1]
            if len(options) == 1 or not is_on_gpu(target)
            else None
        )
        if first:
            return first
        key = self._key(options, call, target)
        winner = self._winners.get(key) or _cache.load(key)
        if kept := [each for each in options if repr(each).encode() == winner]:
            self._winners[key] = winner or b""
            return next(legal_plans([*kept, *options], planner))[1]
        device = bound.place.device
        if device and device.is_capturing(bound.place.stream):
            raise LaunchError(
                f"{self._function.__name__} cannot be tuned in a graph; call it before capturing"
            )
        timed = [
            (_seconds(plan, call, bound), x, plan) for x, plan in legal_plans(options, planner)
        ]
        for seconds, constants, _ in timed:
            _log.info(
                "rocke: %s takes %.1f us with %s", self._function.__name__, seconds * 1e6, constants
            )
        _, constants, plan = min(timed, key=lambda each: each[0])
        self._winners[key] = repr(constants).encode()
        _cache.store(key, self._winners[key])
        return plan

    def _key(self, options: Sequence[Constants], call: Call, target: Target) -> str:
        code = hashlib.sha256(marshal.dumps(self._function.__code__, 0)).hexdigest()
        forms = {name: _form(tensor) for name, tensor in call.tensors.items()}
        flags = {x: y for x, y in call.request.facts().items() if isinstance(y, bool | str)}
        return repr(("tuned", code, options, target.name, target.compute_units, forms, flags))


def _form(tensor: Tensor) -> object:
    sizes = [max(size - 1, 0).bit_length() for size in tensor.shape]
    return sizes, [(x == tensor.itemsize, x % 16 == 0) for x in tensor.strides], tensor.address % 16


def _seconds(plan: Plan, call: Call, bound: Arguments) -> float:
    """What the caller passed to be written is put back afterwards."""
    passed = (x for x in bound.named.values() if isinstance(x, Tensor))
    results = call.result if isinstance(call.result, tuple) else (call.result,)
    arrays = [x for x in passed if any(x.may_overlap(result) for result in results)]
    copies = [array.empty(array.shape, array.dtype) for array in arrays]
    pairs = [
        (x.storage.native(x), y.storage.native(y)) for x, y in zip(arrays, copies, strict=True)
    ]
    for array, copy in pairs:
        copy[...] = array
    try:
        return statistics.median(plan._execute(call, bound, None, _REPEATS).seconds)
    finally:
        for array, copy in pairs:
            array[...] = copy
