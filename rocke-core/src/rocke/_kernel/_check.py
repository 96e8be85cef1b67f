"""Runs a kernel's cases on many archs, and compares the results with its reference."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from rocke._errors import ArgumentError, CheckError, RockeError, SpecError
from rocke._kernel._calls import Caller
from rocke._kernel._cases import Cases
from rocke._kernel._constants import spelt
from rocke._kernel._report import Report, Row
from rocke._runtime._comparison import run_plan
from rocke._runtime._devices import emulate, get_target, is_emulated, is_on_gpu, targets
from rocke._runtime._plan import Arguments, Plan
from rocke.expr import evaluate
from rocke.family import ALIGNMENT, Signature, Size
from rocke.plugin import Array, Conformance, Expected, numpy_dtype
from rocke.target import Target

_Inputs = Mapping[str, Any]

_OLD_BYTE, _GUARD_BYTES = 0x7F, 256
"""What lies round each array, and in each output at first, is huge or NaN in any type."""


@frozen
class _Case:
    """Attributes:
    lie: How its arrays are laid out: "dense", "sliced", "transposed", or "" for as they are.
    """

    inputs: _Inputs
    expect: Callable[[], Sequence[Expected]]
    lie: str

    def fresh_inputs(self) -> dict[str, Any]:
        relay = functools.partial(_relaid, lie=self.lie) if self.lie else _copied
        return {x: relay(y) if isinstance(y, np.ndarray) else y for x, y in self.inputs.items()}


def _guarded(array: Array, strides: Sequence[int], skew: int = 0) -> Array:
    """A copy with those strides, so many bytes past an aligned address, among old bytes."""
    spans = [max(size - 1, 0) * stride for size, stride in zip(array.shape, strides, strict=True)]
    memory = np.full(sum(map(abs, spans)) + 3 * _GUARD_BYTES, _OLD_BYTE, np.uint8)
    start = _GUARD_BYTES - sum(span for span in spans if span < 0)
    start += (skew - memory.ctypes.data - start) % ALIGNMENT
    copy = np.ndarray(array.shape, array.dtype, memory, start, strides)
    copy[...] = array
    return copy


def _copied(array: Array) -> Array:
    return _guarded(array, array.strides, array.ctypes.data % ALIGNMENT)


def _relaid(array: Array, lie: str) -> Array:
    order = list(range(array.ndim))[::-1]
    order[:2] = order[:2][:: -1 if lie == "transposed" else 1]
    strides, step = [0] * array.ndim, array.itemsize
    for axis in order:
        strides[axis], step = step, step * array.shape[axis] + ALIGNMENT * (lie == "sliced")
    return _guarded(array, strides)


def _old_outputs(request: Signature) -> Iterator[tuple[str, Array]]:
    facts = request.facts()
    for keyword, tensor in request.declared.keywords.items():
        if tensor.is_output and not tensor.is_partial and evaluate(tensor.is_given, facts):
            shape = [evaluate(tensor.size(axis), facts) for axis in tensor.axes]
            dtype = numpy_dtype(evaluate(tensor.dtype, facts))
            old = np.full(math.prod(shape) * dtype.itemsize, _OLD_BYTE, np.uint8)
            yield keyword, old.view(dtype).reshape(shape)


def _random_cases(conformance: Conformance, target: Target) -> Iterator[_Case]:
    """The second, which cuts its tiles, comes again with its arrays laid out otherwise."""
    requests = [case.request for case in conformance.cases(target)]
    if not requests:
        raise ArgumentError("there is no case to check; pass `sizes` that the kernel allows")
    for number, request in enumerate(map(_as_signature, requests)):
        inputs = conformance.inputs(request, np.random.default_rng(number))
        expect = functools.cache(functools.partial(conformance.expect, request, inputs))
        options = {name: getattr(request, name) for name in request.declared.options}
        arguments = {**inputs, **dict(_old_outputs(request)), **options}
        yield _Case(arguments, expect, "dense")
        has_rows = any(np.ndim(each) > 1 for each in arguments.values())
        if has_rows and number == min(1, len(requests) - 1):
            yield from (_Case(arguments, expect, lie) for lie in ("sliced", "transposed"))


def _as_signature(request: Any) -> Signature:
    assert isinstance(request, Signature)
    return request


def _request(caller: Caller, inputs: _Inputs, target: Target) -> Signature:
    named = Arguments.of(caller.family, (), inputs, None, None).named
    return _as_signature(next(iter(caller.family.bind(None, target.name, **named))).request)


def _cases(
    caller: Caller, cases: Cases, given: _Inputs, sizes: Mapping[str, Any], target: Target
) -> list[_Case]:
    declared = caller.builder.signature.declared
    arrays = {x: y for x, y in given.items() if x in declared.keywords and y is not None}
    if not arrays:
        scalars = {x: y for x, y in given.items() if x not in declared.keywords}
        return list(_random_cases(cases.conformance({**sizes, **scalars}), target))
    if sizes:
        raise ArgumentError("pass arrays or `sizes`, but not both")
    for name in (x for x, y in arrays.items() if not isinstance(y, np.ndarray)):
        raise ArgumentError(
            f"check() takes NumPy arrays, which it can run on any arch, but {name} is a "
            f"{type(arrays[name]).__name__}; convert it with np.asarray"
        )
    request = _request(caller, given, target)
    own = {x: [getattr(request, x)] for x, y in declared.fields.items() if not y.is_hidden}
    expect = functools.partial(cases.conformance(own).expect, request, given)
    return [_Case(given, functools.cache(expect), "")]


def _run(plan: Plan, case: _Case, label: str) -> Row:
    used, target = plan.kernels[-1].resources, plan.target
    row = Row(
        arch=target.name,
        case=label,
        registers=used.vector_registers,
        spills=used.spills,
        lds_bytes=used.lds_bytes,
    )
    if not (is_emulated(target) or is_on_gpu(target)):
        return row
    inputs, expected = case.fresh_inputs(), case.expect()
    tensors = _as_signature(plan.request).declared.keywords.items()
    names = [
        x for x, y in tensors if y.is_output and (not y.is_optional or inputs.get(x) is not None)
    ]
    with emulate(check=True) if is_emulated(target) else contextlib.nullcontext() as emulation:
        try:
            _, error, failure = run_plan(plan, inputs, expected, names)
        except RockeError as fault:
            error, failure = math.inf, str(fault)
    conflicts = emulation.counters["lds_bank_conflicts"] if emulation else None
    where = "emulated" if emulation else "on the GPU"
    return evolve(row, where=where, error=error, failure=failure, conflicts=conflicts)


def _rows(caller: Caller, case: _Case, target: Target, is_each: bool) -> list[Row]:
    """A kernel may decline transposed arrays, and a choice may be illegal, but not all of them."""
    request, options, rows = _request(caller, case.fresh_inputs(), target), caller.options, []
    fields = request.declared.fields.items()
    shown = {
        x: getattr(request, x) for x, y in fields if isinstance(y, Size) or y.kind in (str, bool)
    }
    tuned = [name for name in options[0] if len({repr(each[name]) for each in options}) > 1]
    for constants in options:
        stated = shown | {name: constants[name] for name in tuned}
        words = spelt({name: x for name, x in stated.items() if x not in ("", None)})
        label = " ".join(words + [case.lie] * (case.lie not in ("", "dense")))
        try:
            plan = caller.plan(request, target, constants)
        except SpecError as error:
            rows.append(Row(arch=target.name, case=label, where="declined", refusal=str(error)))
        else:
            rows.append(_run(plan, case, label))
            if not is_each:
                return rows[-1:]
    if all(row.refusal for row in rows):
        return [evolve(rows[0], failure=None if case.lie == "transposed" else rows[0].refusal)]
    return rows


def check(
    caller: Caller,
    cases: Cases,
    given: _Inputs,
    sizes: Mapping[str, Any],
    archs: str | Sequence[str],
    *,
    is_each: bool,
) -> Report:
    names = targets() if archs == "all" else archs.split(",") if isinstance(archs, str) else archs
    if not (chosen := list(map(get_target, names))):
        raise ArgumentError("there is no arch to check; name one in `archs`, or install one")
    every = _cases(caller, cases, given, sizes, chosen[0])
    rows = [row for x in chosen for case in every for row in _rows(caller, case, x, is_each)]
    report = Report(caller.family.name, rows)
    if any(row.failure for row in rows):
        raise CheckError(str(report), report)
    return report
