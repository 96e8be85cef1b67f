"""What can be told of a kernel's values without running it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Set

from rocke.ir._nodes import LOOPS, KernelDef, Op, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import CORE_OPS
from rocke.ir._types import global_ptr, i32, i64

Sum = frozenset[tuple[int, int]]
"""An integer, as multiples of numbered unknowns. Unknown 0 is the number 1."""

_PER_THREAD = {"thread_id", "atomic", "atomic_compare_exchange"}
_LANELESS = frozenset({*CORE_OPS, "uniform_load"} - _PER_THREAD)
"""The ops whose results differ only where their operands do. Any other may read the lane."""

_REACH = 40
"""How many ops back an integer is followed."""


class Dataflow:
    """Which values differ between threads, where pointers come from, and how integers relate."""

    def __init__(self, kernel: KernelDef, ops: Mapping[str, OpDef], cut: Set[SSAValue]) -> None:
        """Pointers are not followed through those in `cut`."""
        self._ops = ops
        self._users: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        self._makers: dict[SSAValue, tuple[Op, int]] = {}  # and the loops round the value
        self._per_thread: list[SSAValue] = []
        self._scan(kernel.ops, 0)
        self._varying = self._reached(self._per_thread, lambda _: True)
        self._pointers_into = {
            start: self._reached([start], lambda x: x.type is global_ptr and x not in cut)
            for _, start in kernel.parameters
            if start.type is global_ptr
        }
        self._sums: dict[SSAValue, Sum] = {}
        self._unknowns: dict[Hashable, int] = {1: 0}
        self._depths = [0]

    def is_uniform(self, value: SSAValue) -> bool:
        """Whether all the threads of a workgroup are certain to agree on it."""
        return value not in self._varying

    def parameters_of(self, pointer: SSAValue) -> frozenset[SSAValue]:
        """Those from which a pointer to global memory may have been computed."""
        return frozenset(x for x, within in self._pointers_into.items() if pointer in within)

    def sum_of(self, *values: SSAValue | int) -> Sum:
        """Equal sums are equal values, if nothing overflows. A pointer counts as an integer."""
        return _combined((self._sum(value, _REACH), 1) for value in values)

    def depth(self, sums: Iterable[Sum]) -> int:
        """Of the loops round these values, how many can change them, from the outermost on."""
        return max((self._depths[unknown] for terms in sums for unknown, _ in terms), default=0)

    def _scan(self, block: Iterable[Op], depth: int) -> None:
        users, makers = self._users, self._makers
        for op in block:
            for result in op.results:
                makers[result] = op, depth
            if op.regions:
                self._scan_control(op, depth)
                continue
            for operand in op.operands:
                users[operand] += op.results
            if op.name not in _LANELESS:
                self._per_thread += op.results

    def _scan_control(self, op: Op, depth: int) -> None:
        is_loop = op.name in LOOPS
        for region in op.regions:
            for control in op.controls:
                self._users[control] += op.results + region.arguments[:1]
            for source, result in zip(region.yielded, op.results, strict=True):
                self._users[source].append(result)
            for argument in region.arguments:
                self._makers[argument] = op, depth + 1
            for carried in (op.initial, region.yielded) if is_loop else ():
                for source, *targets in zip(carried, op.carried, op.results, strict=True):
                    self._users[source] += targets
            self._scan(region.ops, depth + is_loop)

    def _reached(self, sources: list[SSAValue], via: Callable[[SSAValue], bool]) -> set[SSAValue]:
        reached, pending = set(sources), list(sources)
        while pending:
            for user in self._users.get(pending.pop(), ()):
                if user not in reached and via(user):
                    reached.add(user)
                    pending.append(user)
        return reached

    def _sum(self, value: SSAValue | int, reach: int) -> Sum:
        if isinstance(value, int):
            return frozenset([(0, value)] if value else [])
        if value not in self._sums:
            self._sums[value] = self._derive(value, reach)
        return self._sums[value]

    def _derive(self, value: SSAValue, reach: int) -> Sum:
        op, depth = self._makers.get(value, (None, 0))
        if op and reach and op.name == "for" and value is op.regions[0].arguments[0]:
            start, step = (self._sum(bound, reach - 1) for bound in op.operands[:3:2])
            return _combined([(start, 1), (self._unknown(value, depth), _divisor(step))])
        if not (op and reach) or op.regions or self._ops[op.name].effect != "pure":
            return self._unknown(value, depth)

        sums = [self._sum(operand, reach - 1) for operand in op.operands]
        key = (op.name, op.results.index(value), value.type, *op.attributes.items(), *sums)
        opaque = self._unknown(key, self.depth(sums))
        if value.type not in (i32, i64) and op.name != "offset":
            return opaque
        match op.name, sums:
            case "const", _:
                return self._sum(op.integer("value"), reach)
            case "sext" | "trunc" | "uniform", [a]:
                return a
            case "add" | "offset" | "sub", [a, b]:
                return _combined([(a, 1), (b, -1 if op.name == "sub" else 1)])
            case "mul", [a, b]:
                for factor, other in ((a, b), (b, a)):
                    if (number := _number(factor)) is not None:
                        return _combined([(other, number)])
                return _combined([(opaque, _divisor(a) * _divisor(b))])
            case "shl", [a, b] if 0 < (bits := _number(b) or 0) < 64:
                return _combined([(a, 1 << bits)])
            case "select" | "min" | "max", [*_, a, b]:
                return _combined([(opaque, math.gcd(_divisor(a), _divisor(b)))])
        return opaque

    def _unknown(self, key: Hashable, depth: int) -> Sum:
        if key not in self._unknowns:
            self._unknowns[key] = len(self._depths)
            self._depths.append(depth)
        return frozenset([(self._unknowns[key], 1)])


def modulo(terms: Sum, divisor: int) -> Sum:
    return frozenset((unknown, times % divisor) for unknown, times in terms if times % divisor)


def _combined(parts: Iterable[tuple[Sum, int]]) -> Sum:
    total = Counter[int]()
    for terms, factor in parts:
        for unknown, times in terms:
            total[unknown] += times * factor
    return frozenset(term for term in total.items() if term[1])


def _number(terms: Sum) -> int | None:
    return None if any(unknown for unknown, _ in terms) else sum(times for _, times in terms)


def _divisor(terms: Sum) -> int:
    return math.gcd(*(times for _, times in terms))
