"""The verifier: scopes, types and structure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

from attrs import frozen

from rocke._errors import IRError, choices
from rocke.ir._nodes import MAX_DEPTH, KernelDef, Location, Op, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import CORE_OPS
from rocke.ir._types import Scalar, Type, global_ptr, i1, i32, i64, tensor_map_ptr

_IDENTIFIER = re.compile(r"[A-Za-z_]\w{0,254}", re.ASCII)
_MAX_FAULTS = 100


@frozen
class Diagnostic:
    """One fault. `index` counts ops in program order, and is None for the kernel's header."""

    message: str
    index: int | None = None
    location: Location | None = None

    def __str__(self) -> str:
        place = "header" if self.index is None else f"op {self.index}"
        return f"{self.location or place}: {self.message}"


def verify(kernel: KernelDef, ops: Mapping[str, OpDef] = CORE_OPS) -> list[Diagnostic]:
    """The faults in `kernel`, up to 100. Pass `target.op_table` if it uses a target's own ops."""
    return _Verifier(ops, traced=False).kernel(kernel)


_VALID: WeakKeyDictionary[KernelDef, Mapping[str, OpDef]] = WeakKeyDictionary()


def require_valid(kernel: KernelDef, ops: Mapping[str, OpDef], *, traced: bool = False) -> None:
    """Kernels do not change, so each is verified once for the same ops.

    A `traced` kernel's ops were each held against their declarations as they were made.
    """
    if _VALID.get(kernel) is ops:
        return
    if found := _Verifier(ops, traced).kernel(kernel):
        shown = "".join(f"\n  {diagnostic}" for diagnostic in found[:10])
        more = f"\n  and {len(found) - 10} more" if len(found) > 10 else ""
        raise IRError(f"kernel {kernel.name!a} is ill-formed:{shown}{more}")
    _VALID[kernel] = ops


def _types(values: Iterable[SSAValue]) -> list[Type]:
    return [value.type for value in values]


class _Verifier:
    def __init__(self, ops: Mapping[str, OpDef], traced: bool) -> None:
        self.found: list[Diagnostic] = []
        self._ops, self._traced = ops, traced
        self._visible: set[SSAValue] = set()
        self._defined: dict[SSAValue, Location | None] = {}
        self._count = 0

    def kernel(self, kernel: KernelDef) -> list[Diagnostic]:
        self.header(kernel)
        self.block([value for _, value in kernel.parameters], kernel.ops, None, 0)
        return self.found[:_MAX_FAULTS]

    def header(self, kernel: KernelDef) -> None:
        names = [name for name, _ in kernel.parameters]
        faults = [
            f"{name!a} is not a name: use up to 255 letters, digits and underscores"
            for name in (kernel.name, *names)
            if not (isinstance(name, str) and _IDENTIFIER.fullmatch(name))
        ]
        if len(set(names)) != len(names):
            faults.append(f"parameter names repeat: {', '.join(names)}")
        if type(kernel.threads) is not int or kernel.threads < 1:
            faults.append(f"a workgroup's threads are a positive int, not {kernel.threads!r}")
        faults += [
            f"parameter {name} is {value.type}; pass a scalar or a {global_ptr}"
            for name, value in kernel.parameters
            if value.type not in (global_ptr, tensor_map_ptr)
            and (value.type == i1 or not isinstance(value.type, Scalar))
        ]
        self.found += map(Diagnostic, faults)

    def block(
        self, arguments: Sequence[SSAValue], ops: Sequence[Op], parent: Op | None, depth: int
    ) -> None:
        self._define(arguments, "an argument", self._count, None)
        self._defined.update(dict.fromkeys(arguments, parent.location if parent else None))
        for op in ops:
            if len(self.found) >= _MAX_FAULTS:
                return
            index = self._count
            self._count += 1
            try:
                self._check(op, parent if op is ops[-1] else None, depth)
            except IRError as error:
                self.found.append(Diagnostic(str(error), index, op.location))
            for region in op.regions if depth < MAX_DEPTH else ():
                self.block(region.arguments, region.ops, op, depth + 1)
            self._define(op.results, "a value", index, op.location)
        self._visible.difference_update(arguments, *(op.results for op in ops))

    def _define(
        self, values: Iterable[SSAValue], what: str, index: int, at: Location | None
    ) -> None:
        for value in values:
            if value in self._defined:
                self.found.append(Diagnostic(f"{what} is defined twice", index, at))
            self._defined[value] = at
            self._visible.add(value)

    def _check(self, op: Op, ends: Op | None, depth: int) -> None:
        for position, operand in enumerate(op.operands):
            if operand not in self._visible:
                if self._traced and (made := self._defined.get(operand)):
                    raise IRError(
                        f"this uses a value that {made} made in the body of a loop or a branch "
                        "that has ended; return it from the body, as part of the loop's state or "
                        "as the branch's result"
                    )
                why = "in a region that has ended" if operand in self._defined else "nowhere above"
                raise IRError(f"{op.name}: operand {position} is defined {why}")
        if op.name == "yield":
            _check_yield(op, ends)
        elif op.name in ("for", "while", "if"):
            if depth >= MAX_DEPTH:
                raise IRError(f"loops and branches nest more than {MAX_DEPTH} deep")
            _check_control(op)
        elif op.name not in self._ops:
            raise IRError(f"unknown op {op.name!r}; {choices(op.name, sorted(self._ops))}")
        elif op.regions:
            raise IRError(f"{op.name} takes no region")
        elif not self._traced:
            self._ops[op.name].check(op)


def _check_yield(op: Op, ends: Op | None) -> None:
    if ends is None or op.results or op.regions or op.attributes:
        raise IRError("a yield takes only operands, and stands only at the end of a region")
    if _types(op.operands) != _types(ends.results):
        raise IRError(
            f"yield gives {_types(op.operands)}, but its {ends.name} has {_types(ends.results)}"
        )


def _check_control(op: Op) -> None:
    operands, results = _types(op.operands), _types(op.results)
    if op.name == "for":
        counter = i64 if operands[:1] == [i64] else i32
        expected, arguments = [counter, counter, counter, *results], [[counter, *results]]
    elif op.name == "while":
        if results[:1] != [i1]:
            raise IRError(f"while has the results {results}, but the first must be an i1")
        expected, arguments = results, [results]
    else:
        expected, arguments = [i1], [[], []]
    if op.attributes:
        raise IRError(f"{op.name} takes no attribute")
    if operands != expected:
        raise IRError(f"{op.name} has the operands {operands}, but needs {expected}")
    if (found := [_types(region.arguments) for region in op.regions]) != arguments:
        raise IRError(f"{op.name} has regions that take {found}, but needs {arguments}")
    if not all(region.ops and region.ops[-1].name == "yield" for region in op.regions):
        raise IRError(f"each region of {op.name} must end in a yield")
