"""Seeded random kernels: well-formed ones over all of a target's ops, and their text damaged."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence

from rocke import IRError
from rocke.ir import (
    Attribute,
    KernelDef,
    Location,
    Op,
    OpDef,
    Parameter,
    Region,
    Scalar,
    SSAValue,
    Token,
    Type,
    Vector,
    global_ptr,
    i1,
    i32,
    i64,
    tensor_map_ptr,
)
from rocke.ir._types import SCALARS, element_of, parse_type, wrap
from rocke.target import Target

_NUMBERS = [*SCALARS.values(), *(Vector(s, n) for s in SCALARS.values() for n in (1, 2, 4))]
_FILES = ("a.py", "dir/b.py", 'quo"te\\.py', "naïve\t😀.py", "\ud800.py")
_PARTIAL = ("shl", "lshr", "ashr", "udiv", "urem", "truncdiv")
_FOLDED = (*_PARTIAL, "add", "sub", "mul", "and", "or", "xor", "min", "max", "icmp", "select")
_FOLDED += ("sext", "zext", "trunc", "offset")


def random_kernel(seed: int, target: Target, size: int = 120) -> KernelDef:
    """It verifies. It is rich in constants, twins and dead values, and it computes nonsense."""
    return _Generator(random.Random(seed), target).kernel(size)


class _Generator:
    def __init__(self, choose: random.Random, target: Target) -> None:
        self._random, self._ops = choose, target.op_table
        dialect = target.dialect
        spelt = {*dialect.templates, *dialect.flavors[dialect.default_flavor].templates}
        spelt |= {key.partition(".")[0] for key in spelt} | {"shared_alloc"}
        usable = [op for op in self._ops.values() if op.llvm is not None or op.name in spelt]
        self._usable = [op for op in usable if len(op.operands) < 40]
        self._has_maps = "tensor_map" in dialect.address_spaces

    def kernel(self, size: int) -> KernelDef:
        types = [global_ptr, i32, i64, *self._random.sample(list(SCALARS.values())[1:], 3)]
        types += [tensor_map_ptr] * self._has_maps
        parameters = tuple(Parameter(f"p{n}", SSAValue(type)) for n, type in enumerate(types))
        scope = [value for _, value in parameters]
        threads = self._random.choice([1, 64, 256])
        return KernelDef("random", threads, parameters, tuple(self._block(scope, size, 0)))

    def _block(self, scope: list[SSAValue], size: int, depth: int) -> list[Op]:
        ops: list[Op] = []
        for _ in range(size):
            luck = self._random.random()
            if luck < 0.04 and depth < 4:
                self._control(scope, ops, size // 5, depth)
            elif luck < 0.25:
                recent = [value for value in scope[-6:] if element_of(value.type)] or scope[1:2]
                stored = (scope[0], self._random.choice(recent))
                self._add(scope, ops, Op("global_store", stored, (), {"align": 1}))
            elif luck < 0.33 and ops and not (twin := self._random.choice(ops)).regions:
                results = tuple(SSAValue(value.type) for value in twin.results)
                self._add(scope, ops, Op(twin.name, twin.operands, results, twin.attributes))
            else:
                folded = self._ops[self._random.choice(_FOLDED)]
                self._use(folded if luck < 0.7 else self._random.choice(self._usable), scope, ops)
        return ops

    def _add(self, scope: list[SSAValue], ops: list[Op], op: Op) -> None:
        line = self._random.choice([1, 2, 3, 70000, -5, 2**40])
        place = Location(self._random.choice(_FILES), line) if self._random.random() < 0.7 else None
        ops.append(Op(op.name, op.operands, op.results, op.attributes, op.regions, place))
        scope += op.results

    def _value(self, type: Type, scope: list[SSAValue], ops: list[Op]) -> SSAValue:
        there, element = [value for value in scope if value.type == type], element_of(type)
        if there and (not element or self._random.random() < 0.6):
            return self._random.choice(there[-5:])
        if not element:
            raise IRError(f"there is no {type} yet")
        number = self._random.choice([0, 0, 1, 1, -1, 3, 7, 1 << element.bits - 1, 2**64 // 7])
        self._add(scope, ops, Op("const", (), (SSAValue(type),), {"value": wrap(number, element)}))
        return scope[-1]

    def _use(self, declared: OpDef, scope: list[SSAValue], ops: list[Op]) -> None:
        """Tries types until some fit."""
        for _ in range(30):
            common = self._random.choice([i32, *self._random.choices(_NUMBERS, k=2)])
            others = self._random.choices(_NUMBERS, k=3)
            given = self._random.choice([common, Token("barrier"), *others])
            if declared.name in _PARTIAL and element_of(common) == i1:
                continue
            try:
                types = [_type_for(pattern, common) for pattern in declared.operands.values()]
                results = tuple(map(SSAValue, declared.result_types(types, given)))
                attributes = {k: self._attribute(v, given) for k, v in declared.attributes.items()}
                declared.check(Op(declared.name, tuple(map(SSAValue, types)), results, attributes))
                operands = [self._value(type, scope, ops) for type in types]
            except IRError:
                continue
            # Seldom a divisor or a shift that is refused.
            if declared.name in _PARTIAL and self._random.random() < 0.98:
                by = Op("const", (), (SSAValue(common),), {"value": self._random.randint(1, 7)})
                self._add(scope, ops, by)
                operands[1] = by.results[0]
            self._add(scope, ops, Op(declared.name, tuple(operands), results, attributes))
            return

    def _attribute(self, kind: str | Sequence[str], result: Type) -> Attribute:
        if kind == "int":
            return self._random.choice([0, 1, 2, 4, 16, 100])
        if kind == "ints":
            return tuple(self._random.choices(range(4), k=getattr(result, "length", 1)))
        return self._random.choice(kind)

    def _control(self, scope: list[SSAValue], ops: list[Op], size: int, depth: int) -> None:
        types = [value.type for value in self._random.choices(scope, k=self._random.randrange(4))]
        name = self._random.choice(["for", "while", "if", "if"])
        if name == "while":
            types.insert(0, i1)

        def region(arguments: Sequence[Type]) -> Region:
            values = tuple(map(SSAValue, arguments))
            inner = [*scope, *values]
            body = self._block(inner, size, depth + 1)
            yielded = tuple(self._value(type, inner, body) for type in types)
            return Region(values, (*body, Op("yield", yielded)))

        counter: Scalar = self._random.choice([i32, i64])
        forms: dict[str, tuple[list[Type], list[list[Type]]]] = {
            "for": ([counter, counter, counter, *types], [[counter, *types]]),
            "while": (types, [types]),
            "if": ([i1], [[], []]),
        }
        wanted, arguments = forms[name]
        operands = tuple(self._value(type, scope, ops) for type in wanted)
        regions = tuple(map(region, arguments))
        results = tuple(map(SSAValue, types))
        self._add(scope, ops, Op(name, operands, results, {}, regions))


def _type_for(pattern: str, common: Type) -> Type:
    if len(pattern) == 1:
        return global_ptr if pattern == "P" else common
    if pattern.startswith("mask"):
        return Vector(i1, common.length) if isinstance(common, Vector) else i1
    return element_of(common) or common if pattern.startswith("element") else parse_type(pattern)


_NOISE = ("%", "%1", '"', "\\", "é", "\0", "{", "}", "(", ",", "-", "i32", "f32x0", "ptr<far>")
_NOISE += ("yield", "for", "if", "ad", "\r", "\n", "//", "9" * 20, "[]", '"x"', "[1]", "at", "'")
_NOISE += ("while",)


def damaged(text: str, seed: int) -> str:
    """With a few tokens or lines replaced, dropped, repeated or moved."""
    choose = random.Random(seed)
    pieces = text.splitlines(True) if choose.random() < 0.1 else re.findall(r"[%\w.<>-]+|\W", text)
    kinds = list(map(_kind, pieces))
    for _ in range(choose.randint(1, 2)):
        at = choose.choices(range(len(pieces)), [len(piece.strip()) for piece in pieces])[0]
        alike = [piece for piece, kind in zip(pieces, kinds, strict=True) if kind == kinds[at]]
        noise = ["", pieces[at] * 2, pieces[at][1:], choose.choice(_NOISE)]
        pieces[at] = choose.choice(alike if choose.random() < 0.7 else noise)
    return "".join(pieces)


def _kind(piece: str) -> str:
    is_type = re.fullmatch(r"b?[if]\d+(x\d+)?|\w+<\w+>", piece)
    return "type" if is_type else re.sub(r"\d", "0", re.sub("[a-z]", "a", piece[:1]))
