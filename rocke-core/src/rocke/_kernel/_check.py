"""Checks a kernel against its reference on many archs, and reports what each makes of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from rocke._errors import ArgumentError, CheckError, RockeError
from rocke._kernel._tuning import Constants, legal_plans
from rocke._runtime._comparison import run_plan
from rocke._runtime._devices import emulate, get_target, is_emulated, matching_gpu, targets
from rocke._runtime._plan import Arguments, Plan
from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Map, Store, ancestors, inputs_of
from rocke._trace._types import Narrow
from rocke.family import Signature, Size
from rocke.family._reference import conformance_of
from rocke.ir import bf16, f16
from rocke.plugin import Family
from rocke.target import Target

_Inputs = Mapping[str, Any]
_EPSILONS = {f16: 2.0**-10, bf16: 2.0**-7}
_SHORT_SIZES, _LONG_SIZES = (1, 3, 2), (37, 96, 64)


def targets_named(archs: str | Sequence[str]) -> list[Target]:
    if archs == "all":
        return list(targets().values())
    return list(map(get_target, archs.split(",") if isinstance(archs, str) else archs))


def _looked_up(graph: Graph) -> set[str]:
    """The axes that are gathered, or whose index comes from memory."""
    accesses = [node for node in graph.body.walk() if isinstance(node, Access)]
    starts = (item for access in accesses for item in access.starts.items())
    loaded = {x for x, start in starts if any(isinstance(y, Access) for y in ancestors(start))}
    return loaded.union(*(access.gathers for access in accesses))


def sizes_for(
    signature: type[Signature], outline: Sequence[Graph], given: Mapping[str, Any]
) -> dict[str, Sequence[Any]]:
    """Three sizes for each axis: an odd one, one that cuts a tile, and one that fills two."""
    sizes = {name: each if isinstance(each, Sequence) else [each] for name, each in given.items()}
    groups = {
        x: y for tensor in signature.declared.tensors.values() for x, y in tensor.groups.items()
    }
    for name, field in signature.declared.fields.items():
        if not isinstance(field, Size) or name in sizes or (field.is_option and field.default):
            continue
        axis, group = groups.get(name, (name, 1))
        block = max((graph.blocks.get(axis, 0) for graph in outline), default=0)
        most = min(
            (x.wholes[axis] for x in outline if axis in x.wholes and axis not in x.sizes.blocks),
            default=0,
        )
        if most:
            own = (most // 2 | 1, most - most // 4, most)
        elif block > 1:
            own = (
                block + block // 2 | 1,
                2 * block + max(min(16, block // 2), block // 4),
                2 * block,
            )
        else:
            is_long = any(axis in graph.wholes or name in _looked_up(graph) for graph in outline)
            own = _LONG_SIZES if is_long else _SHORT_SIZES
        sizes[name] = [max(size // group, 1) for size in own]
    return sizes


def tolerance_for(outline: Sequence[Graph]) -> float:
    """The rounding error of the narrowest float that is computed, and is used before any store."""
    nodes = [node for graph in outline for node in graph.body.walk()]
    used = {x for node in nodes if not isinstance(node, Store) for x in inputs_of(node)}
    errors = [0.0]
    for node in (x for x in nodes if isinstance(x, Map) and x in used and x.name != "copy"):
        is_exact = node.name in ("where", "bitcast") or any(
            isinstance(x.dtype, Narrow) for x in node.operands
        )
        errors.append(0 if is_exact else _EPSILONS.get(node.dtype, 0))  # type: ignore[arg-type]
    return max(errors)


@frozen(kw_only=True)
class Row:
    """One case on one arch. What was not found out there is None.

    Attributes:
        case: The sizes, the types and any tuned constants.
        where: "emulated", "on the GPU", or "compiled" if nothing here runs the arch.
        error: The largest error, as a share of its tolerance.
        failure: What was wrong, if anything.
        conflicts: The cycles that bank conflicts cost.
    """

    arch: str
    case: str
    where: str = "compiled"
    error: float | None = None
    failure: str | None = None
    registers: int | None = None
    spills: int | None = None
    lds_bytes: int | None = None
    conflicts: int | None = None


@frozen(repr=False)
class Report:
    """What `Kernel.check` found. As text, it is a table."""

    name: str
    rows: Sequence[Row]

    def __repr__(self) -> str:
        table = [("arch", "case", "result", "error", "registers", "spills", "LDS", "conflicts")]
        for row in self.rows:
            result = (
                "FAILED"
                if row.failure
                else row.where
                if row.error is None
                else f"right, {row.where}"
            )
            counts = row.error, row.registers, row.spills, row.lds_bytes, row.conflicts
            texts = (
                "-" if x is None else f"{x:.2f}" if isinstance(x, float) else str(x) for x in counts
            )
            table.append((row.arch, row.case, result, *texts))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        failures = {row.failure: row for row in reversed(self.rows) if row.failure}
        notes = [f"{x.arch}, {x.case}: {x.failure}" for x in reversed(failures.values())]
        return "\n".join(
            [f"{self.name}, with each error as a share of its tolerance:", *lines, *notes]
        )


class Suite:
    """One kernel's cases, with the arguments of `Kernel.check`."""

    def __init__(
        self,
        family: Family,
        outline: Sequence[Graph],
        reference: Callable[..., Any],
        given: _Inputs,
        sizes: Mapping[str, Any],
        ulps: float,
        tolerance: float | None,
    ) -> None:
        self._family, self._given, signature = family, given, family.signature
        tolerance = tolerance_for(outline) if tolerance is None else tolerance
        self._has_arrays = any(name in signature.declared.tensors for name in given)
        values: dict[str, Sequence[Any]]
        if self._has_arrays:
            if sizes:
                raise ArgumentError("pass arrays or `sizes`, but not both")
            if not all(
                isinstance(y, np.ndarray | None)
                for x, y in given.items()
                if x in signature.declared.tensors
            ):
                raise ArgumentError("check() takes NumPy arrays, which it can run on any arch")
            stated = self._request(given, get_target()).stated
            values = {
                x: [stated[x]]
                for x, field in signature.declared.fields.items()
                if not field.is_hidden
            }
        else:
            values = {**sizes_for(signature, outline, sizes), **{x: [y] for x, y in given.items()}}
        for name, field in signature.declared.fields.items():
            if field.default is None and name not in values:
                raise ArgumentError(f"{name} has no default; pass it to check()")
        self._conformance = conformance_of(signature, reference, values, ulps, tolerance)

    def _request(self, inputs: _Inputs, target: Target) -> Any:
        named = Arguments.of(self._family, (), inputs, None, None).named
        return next(iter(self._family.bind(None, target.name, **named))).request

    def _cases(self, target: Target) -> Iterator[tuple[Any, _Inputs]]:
        if self._has_arrays:
            arrays = {x: y for x, y in self._given.items() if isinstance(y, np.ndarray)}
            outputs = (x for x, y in self._family.signature.declared.tensors.items() if y.is_output)
            inputs = {**self._given, **{x: arrays[x].copy("K") for x in outputs if x in arrays}}
            yield self._request(inputs, target), inputs
            return
        for number, case in enumerate(self._conformance.cases(target)):
            yield (
                case.request,
                self._conformance.inputs(case.request, np.random.default_rng(number)),
            )

    def run(
        self,
        archs: Sequence[Target],
        options: Sequence[Constants],
        plan_of: Callable[..., Plan],
        *,
        is_each: bool,
    ) -> Report:
        rows, tuned = (
            [],
            [x for x in options[0] if len({repr(each.get(x)) for each in options}) > 1],
        )
        for target in archs:
            for request, inputs in self._cases(target):
                stated = {
                    x: y for x, y in request.stated.items() if x in self._shown and y is not None
                }
                plans = legal_plans(
                    options, functools.partial(plan_of, self._family, request, target)
                )
                try:
                    for constants, plan in itertools.islice(plans, None if is_each else 1):
                        case = stated | {name: constants.get(name) for name in tuned}
                        rows.append(self._row(plan, inputs, _text(case)))
                except ArgumentError as error:
                    rows.append(Row(arch=target.name, case=_text(stated), failure=str(error)))
        if not rows:
            raise ArgumentError("there is no case to check; pass `sizes` that the kernel allows")
        report = Report(self._family.name, rows)
        if any(row.failure for row in rows):
            raise CheckError(str(report), report)
        return report

    @property
    def _shown(self) -> list[str]:
        fields = self._family.signature.declared.fields.items()
        return [name for name, x in fields if isinstance(x, Size) or x.kind in (str, bool)]

    def _row(self, plan: Plan, inputs: _Inputs, case: str) -> Row:
        used, target = plan.kernels[-1].resources, plan.target
        facts: dict[str, Any] = {"arch": target.name, "case": case, "lds_bytes": used.lds_bytes}
        facts |= {"registers": used.vector_registers, "spills": used.spills}
        if not (is_emulated(target) or matching_gpu(target)):
            return Row(**facts)
        inputs = {x: y.copy("K") if self._is_updated(x) else y for x, y in inputs.items()}
        expected = self._conformance.expect(plan.request, inputs)
        with emulate(check=True) if is_emulated(target) else contextlib.nullcontext() as emulation:
            try:
                _, error, failure = run_plan(plan, inputs, expected)
            except RockeError as fault:
                error, failure = math.inf, str(fault)
        conflicts = emulation.counters["lds_bank_conflicts"] if emulation else None
        where = "emulated" if emulation else "on the GPU"
        return Row(**facts, where=where, error=error, failure=failure, conflicts=conflicts)

    def _is_updated(self, name: str) -> bool:
        tensor = self._family.signature.declared.tensors.get(name)
        return bool(tensor and tensor.is_partial)


def _text(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items() if value != "")
