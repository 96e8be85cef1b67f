"""Constant folding and common-subexpression elimination, in one walk.

Only integers are folded. Floats are left to LLVM, which knows the target's rounding.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping

from attrs import evolve

from rocke._errors import IRError
from rocke.ir._dce import eliminate_dead_code
from rocke.ir._nodes import KernelDef, Op, Region, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import CORE_OPS
from rocke.ir._types import element_of, wrap


def optimize(kernel: KernelDef, ops: Mapping[str, OpDef] = CORE_OPS) -> KernelDef:
    """Fold constants, merge equal ops, and drop dead ones."""
    # Dead code goes first as well, or an unused op would decide where its used twin is computed.
    kernel = eliminate_dead_code(kernel, ops)
    kernel = evolve(kernel, ops=tuple(_Simplifier(ops).block(kernel.ops)))
    return eliminate_dead_code(kernel, ops)


_SIGNED: Mapping[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor"}
_NEUTRAL = {"mul": 1, "udiv": 1, "truncdiv": 1, "and": -1} | dict.fromkeys(
    ("add", "sub", "or", "xor", "shl", "lshr", "ashr", "offset"), 0
)
_ABSORBING = {"mul": 0, "and": 0, "or": -1}


def _is_undefined(name: str, by: int, bits: int) -> bool:
    if name in ("shl", "lshr", "ashr"):
        return not 0 <= by < bits
    return by == 0 and name in ("udiv", "urem", "truncdiv")


def _evaluate(name: str, a: int, b: int, bits: int) -> int | None:
    """`a name b` on signed integers, or None for an op that is not folded."""
    unsigned_a, unsigned_b = a % (1 << bits), b % (1 << bits)
    match name:
        case "shl":
            return a << b
        case "ashr":
            return a >> b
        case "lshr":
            return unsigned_a >> b
        case "udiv":
            return unsigned_a // unsigned_b
        case "urem":
            return unsigned_a % unsigned_b
        case "truncdiv":
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return int(_SIGNED[name](a, b)) if name in _SIGNED else None


class _Simplifier:
    def __init__(self, ops: Mapping[str, OpDef]) -> None:
        self._ops = ops
        self._replacement: dict[SSAValue, SSAValue] = {}
        self._integers: dict[SSAValue, int] = {}  # signed, so a true i1 is -1
        self._available: dict[Hashable, Op] = {}

    def block(self, block: Iterable[Op]) -> Iterable[Op]:
        for op in block:
            operands = tuple(self._replacement.get(value, value) for value in op.operands)
            if op.name == "if" and operands[0] in self._integers:
                *body, end = self.block(op.regions[0 if self._integers[operands[0]] else 1].ops)
                self._replacement.update(zip(op.results, end.operands, strict=True))
                yield from body
                continue
            regions = tuple(map(self._region, op.regions))
            op = Op(op.name, operands, op.results, op.attributes, regions, op.location)
            if op.name not in self._ops or self._ops[op.name].effect != "pure":
                yield op
            elif kept := self._pure(op):
                yield kept

    def _region(self, region: Region) -> Region:
        outside = len(self._available)
        ops = tuple(self.block(region.ops))
        while len(self._available) > outside:
            self._available.popitem()
        return Region(region.arguments, ops)

    def _pure(self, op: Op) -> Op | None:
        folded = self._fold(op)
        if isinstance(folded, SSAValue):
            self._replacement[op.results[0]] = folded
            return None
        element = element_of(op.results[0].type) if op.results else None
        if folded is not None and element:
            op = Op("const", (), op.results, {"value": wrap(folded, element)}, (), op.location)
        types = tuple(result.type for result in op.results)
        key = (op.name, op.operands, types, *sorted(op.attributes.items()))
        if (twin := self._available.setdefault(key, op)) is not op:
            self._replacement.update(zip(op.results, twin.results, strict=True))
            return None
        if op.name == "const" and element and element.kind == "int":
            self._integers[op.results[0]] = op.integer("value") * (-1 if element.bits == 1 else 1)
        return op

    def _fold(self, op: Op) -> SSAValue | int | None:
        """The operand or the integer that `op` is equal to, if that is known."""
        known = [self._integers.get(value) for value in op.operands]
        if all(number is None for number in known):
            return None
        if op.name == "select":
            return None if known[0] is None else op.operands[1 if known[0] else 2]
        element = element_of(op.operands[-1].type)
        bits = element.bits if element else 0
        if (last := known[-1]) is not None and _is_undefined(op.name, last, bits):
            # LLVM would drop all that depends on it, down to the kernel's last instruction.
            raise IRError(
                f"{op.location or 'kernel'}: {op.name} of {element} by {last} is undefined"
            )
        match known:
            case [int(a)] if op.name in ("sext", "trunc", "zext"):
                return a % (1 << bits) if op.name == "zext" else a
            case [int(a), int(b)]:
                name = str(op.attributes["predicate"]) if op.name == "icmp" else op.name
                return _evaluate(name, a, b, bits)
            case [None, int(b)]:
                return _identity(op.name, op.operands[0], b)
            case [int(a), None] if op.name in _COMMUTATIVE:
                return _identity(op.name, op.operands[1], a)
        return None


def _identity(name: str, other: SSAValue, constant: int) -> SSAValue | int | None:
    if _NEUTRAL.get(name) == constant:
        return other
    return constant if _ABSORBING.get(name) == constant else None
