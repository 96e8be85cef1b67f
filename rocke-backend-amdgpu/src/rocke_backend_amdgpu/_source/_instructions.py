"""Translates one LLVM instruction into a C++ expression or statement."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from attrs import frozen

from rocke.ir import Scalar, Type, Vector, i1, i8, i32, i64
from rocke_backend_amdgpu._source._expressions import (
    Expression,
    cast,
    element_of,
    listed,
    type_name,
)
from rocke_backend_amdgpu._source._llvm import (
    Instruction,
    Untranslatable,
    leading_type,
    matched,
    operand,
    split,
)
from rocke_backend_amdgpu._source._writer import Writer

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "udiv": "/", "urem": "%", "shl": "<<", "lshr": ">>",
    "and": "&", "or": "|", "xor": "^", "fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/",
}  # fmt: skip
_SIGNED_OPERATORS = {"sdiv": "/", "srem": "%", "ashr": ">>"}
_LOGICAL_OPERATORS = {"and": "&&", "or": "||", "xor": "!="}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONVERSIONS = ("zext", "trunc", "fpext", "fptrunc", "uitofp", "fptoui")
_SIGNED_CONVERSIONS = ("sext", "sitofp", "fptosi")
_PAIR = "{ i32, i32 }"
_ATOMICS = {
    **{name: f"fetch_{name}" for name in ("add", "and", "or", "xor", "min", "max")},
    **{name: f"fetch_{name[1:]}" for name in ("umin", "umax", "fadd", "fmin", "fmax")},
    "xchg": "exchange_n",
}
_RELAXED, _DEVICE = "__ATOMIC_RELAXED", "__MEMORY_SCOPE_DEVICE"
_ORDERINGS = "acquire|release|acq_rel|seq_cst"


@frozen
class Translator:
    """`values` holds what the instructions' `%names` stand for."""

    _writer: Writer
    _values: Mapping[str, Expression]

    def translate(self, instruction: Instruction) -> Expression | None:
        """What touches memory or other lanes is written at once, and the rest is only returned."""
        match instruction.opcode, instruction.fields:
            case name, [a, b] if name in _OPERATORS or name in _SIGNED_OPERATORS:
                return self._binary(name, *self._pair(a, b))
            case "fneg", [a]:
                value = self._get(a)
                return Expression(f"-({value.text})", value.type, True)
            case "icmp" | "fcmp" as name, [a, b]:
                predicate, _, a = a.partition(" ")
                return self._each(lambda x, y: _compare(name, predicate, x, y), *self._pair(a, b))
            case "select", [condition, a, b]:
                return self._each(_select, *map(self._get, (condition, a, b)))
            case name, [a] if " to " in a and name != "call":
                a, _, type = a.rpartition(" to ")
                return self._convert(name, self._get(a), leading_type(type)[0])
            case "extractelement", [a, index]:
                return self._items(self._get(a))[_number(self._get(index))]
            case "extractvalue", [pair, index] if pair.startswith(_PAIR):
                return self._items(self._values[pair.split()[-1]])[int(index)]
            case "insertelement", [a, item, index]:
                items = self._items(self._get(a))
                items[_number(self._get(index))] = self._get(item)
                return listed(items)
            case "shufflevector", [a, b, indices]:
                items = [*self._items(self._get(a)), *self._items(self._get(b))]
                return listed([items[_number(index)] for index in self._get(indices).items])
            case "getelementptr", [step, base, count] if leading_type(step)[0] == i8:
                pointer = self._get(base)
                return Expression(f"{pointer} + {self._get(count).signed}", pointer.type, True)
            case "load", [type, address, align]:
                loaded = leading_type(type)[0]
                kind = _access(instruction, loaded)
                function = f"load{kind}<{_alignment(align)}, {type_name(loaded)}>"
                return self._run(_call(function, self._get(address)), loaded)
            case "store", [stored, address, align]:
                value = self._get(stored)
                function = f"store{_access(instruction, value.type)}<{_alignment(align)}>"
                return self._run(_call(function, self._get(address), value), None)
            case "fence", [how]:
                scope, order = matched(rf'(?:syncscope\("([\w-]*)"\) )?({_ORDERINGS})', how)
                fence = f'__builtin_amdgcn_fence(__ATOMIC_{order.upper()}, "{scope or ""}")'
                return self._run(fence, None)
            case "atomicrmw", [update, given]:
                operation, _, address = update.partition(" ")
                return self._atomic(operation, self._get(address), self._relaxed(given))
            case "cmpxchg", [address, expected, given]:
                value = self._relaxed(given.removesuffix(" monotonic"))
                return self._compare_exchange(self._get(address), self._get(expected), value)
            case "extractvalue", [pair, "0"] if pair.split()[-3:-1] == ["i1", "}"]:
                return self._values[pair.split()[-1]]
            case "call", [call]:
                return self._intrinsic(call)
            case "call", [code, rest]:
                return self._assembly(code, rest)
        raise Untranslatable

    def _get(self, text: str) -> Expression:
        return operand(text, self._values)

    def _pair(self, first: str, second: str) -> tuple[Expression, Expression]:
        """The second has no type of its own."""
        return (a := self._get(first)), operand(second, self._values, a.type)

    def _run(self, text: str, result: Type | None) -> Expression | None:
        if result:
            return self._writer.copied(Expression(text, result))
        self._writer.line(f"{text};")
        return None

    def _relaxed(self, text: str) -> Expression:
        """The operand of an atomic, which must be relaxed and at the scope of the device."""
        return self._get(*matched(r'(.*) syncscope\("agent"\) monotonic', text))

    def _atomic(self, operation: str, address: Expression, value: Expression) -> Expression:
        type, name = value.type, _ATOMICS.get(operation)
        if name is None:
            raise Untranslatable
        if isinstance(type, Vector):
            return self._add_pair(address, value)
        if operation == "xchg" and isinstance(type, Scalar) and type.kind == "float":
            bits = self._convert("bitcast", value, i32 if type.bits == 32 else i64)
            return self._convert("bitcast", self._atomic(operation, address, bits), type)
        held = str(type) if operation in ("min", "max") else type_name(type)
        arguments = f"(pointer<{held}, 1>){address}, {held}({value.text}), {_RELAXED}"
        return self._writer.copied(
            Expression(f"__scoped_atomic_{name}({arguments}, {_DEVICE})", type)
        )

    def _add_pair(self, address: Expression, pair: Expression) -> Expression:
        """As two atomics, since each half is atomic only by itself anyway."""
        places = (Expression(f"{address} + {2 * at}", address.type, True) for at in range(2))
        olds = map(self._atomic, ("fadd", "fadd"), places, self._items(pair))
        return listed(list(olds))

    def _compare_exchange(
        self, address: Expression, expected: Expression, value: Expression
    ) -> Expression:
        """Of LLVM's pair, only the old value."""
        old = self._writer.copied(expected, "")
        arguments = f"(pointer<{type_name(old.type)}, 1>){address}, &{old}, {value.text}, false"
        orders = f"{_RELAXED}, {_RELAXED}, {_DEVICE}"
        self._writer.line(f"__scoped_atomic_compare_exchange_n({arguments}, {orders});")
        return old

    def _items(self, vector: Expression) -> list[Expression]:
        if vector.items:
            return list(vector.items)
        type = vector.type
        assert isinstance(type, Vector)
        name = self._writer.named(vector)
        return [Expression(f"{name}[{index}]", type.element) for index in range(type.length)]

    def _each(self, function: Callable[..., Expression], *operands: Expression) -> Expression:
        if not isinstance(operands[0].type, Vector):
            return function(*operands)
        return listed([function(*row) for row in zip(*map(self._items, operands), strict=True)])

    def _binary(self, name: str, a: Expression, b: Expression) -> Expression:
        if _has_operators(a.type) and name in _OPERATORS:
            return Expression(f"{a} {_OPERATORS[name]} {b}", a.type, True)
        return self._each(lambda x, y: _scalar_binary(name, x, y), a, b)

    def _convert(self, name: str, a: Expression, type: Type) -> Expression:
        if name == "bitcast":
            if element_of(type) == i1 and getattr(type, "length", 1) == 1:  # its size is a byte's
                bit = self._items(a)[0] if isinstance(a.type, Vector) else a
                return listed([bit]) if isinstance(type, Vector) else bit
            return Expression(_call(f"as<{type_name(type)}>", a), type)
        if name == "addrspacecast":
            return Expression(_call(type_name(type), a), type)
        if name in _CONVERSIONS and _has_operators(a.type) and _has_operators(type):
            return Expression(f"__builtin_convertvector({a.text}, {type_name(type)})", type)
        if name in _CONVERSIONS or name in _SIGNED_CONVERSIONS:
            return self._each(lambda x: _scalar_conversion(name, x, element_of(type)), a)
        raise Untranslatable

    def _intrinsic(self, call: str) -> Expression | None:
        returned, symbol, rest = matched(r"(.*?) @(llvm\.[\w.]+)\((.*)\)", call)
        arguments = list(map(self._get, split(rest)))
        if returned == _PAIR:  # C++ cannot declare it, but clang's builtin gives a vector
            (lanes,) = matched(r"llvm\.amdgcn\.permlane(16|32)\.swap", symbol)
            swap = _call(f"__builtin_amdgcn_permlane{lanes}_swap", *arguments)
            return self._run(swap, Vector(i32, 2))
        result = _result(returned)

        def applied(symbol: str, result: Type | None, *arguments: Expression) -> str:
            types = [argument.type for argument in arguments]
            return _call(self._writer.intrinsic(symbol, result, types), *arguments)

        if isinstance(result, Vector) and result.element == i1:  # clang passes these as integers
            single = re.sub(r"\.v\d+", ".", symbol)
            each = [
                x if isinstance(x.type, Vector) else listed([x] * result.length) for x in arguments
            ]
            if {x.type.length for x in arguments if isinstance(x.type, Vector)} != {result.length}:
                raise Untranslatable
            return self._each(lambda *row: Expression(applied(single, i1, *row), i1), *each)
        return self._run(applied(symbol, result, *arguments), result)

    def _assembly(self, code: str, rest: str) -> Expression | None:
        returned, effects, text = matched(r'(.*?) asm (sideeffect )?"([^"]*)"', code)
        constraints, arguments = matched(r'"([\w=&~{}\[\]:,]*)"\((.*)\)', rest)
        result = _result(returned)
        given = [self._writer.named(self._get(argument)).text for argument in split(arguments)]
        if result:
            given.insert(0, self._writer.copied(Expression("{}", result), "").text)
        kinds = split(constraints)
        clobbers = [f'"{kind[2:-1]}"' for kind in kinds if kind.startswith("~")]
        places = [f'"{kind}"({value})' for kind, value in zip(kinds, given, strict=False)]
        lists = (places[: bool(result)], places[bool(result) :], clobbers)
        sections = _assembly_string(text) + "".join(f" : {', '.join(s)}".rstrip() for s in lists)
        self._writer.line(f"asm{' volatile' * bool(effects)}({sections});")
        return Expression(given[0], result) if result else None


def _call(function: str, *arguments: Expression) -> str:
    return f"{function}({', '.join(argument.text for argument in arguments)})"


def _result(text: str) -> Type | None:
    return None if text == "void" else leading_type(text)[0]


def _number(index: Expression) -> int:
    """Only a constant has one."""
    return int(*matched(r"(\d+)l*", index.as_signed))


def _access(instruction: Instruction, type: Type) -> str:
    """The suffix of the function that loads or stores it."""
    if element_of(type) == i1:  # clang 22 can hang on a nontemporal store of their vectors
        return ""
    if isinstance(type, Vector) and type.length == 3:  # through a pointer, clang would move four
        return "_three"
    return "_nontemporal" * ("!nontemporal" in instruction.metadata)


def _alignment(text: str) -> int:
    return int(*matched(r"align (\d+)", text))


def _has_operators(type: Type) -> bool:
    """Whether it is a vector that C++ computes on whole."""
    return isinstance(type, Vector) and type.element != i1


def _scalar_binary(name: str, a: Expression, b: Expression) -> Expression:
    type = a.type
    assert isinstance(type, Scalar)
    if name in _SIGNED_OPERATORS:
        return cast(f"{a.signed} {_SIGNED_OPERATORS[name]} {b.signed}", type)
    if type == i1 and name in _LOGICAL_OPERATORS:
        return Expression(f"{a} {_LOGICAL_OPERATORS[name]} {b}", type, True)
    if type.bits >= 32:
        return Expression(f"{a} {_OPERATORS[name]} {b}", type, True)
    # C++ would promote a narrow integer to a signed one, and round a narrow float late.
    first = f"u32({a.text})" if type.kind == "int" else a
    return cast(f"{first} {_OPERATORS[name]} {b}", type)


def _scalar_conversion(name: str, a: Expression, type: Type) -> Expression:
    if name in ("fptosi", "fptoui") and type == i1:
        return cast(f"i32({a.text})", type)
    if name == "fptosi":
        return cast(f"{type}({a.text})", type)
    return cast(a.signed if name in _SIGNED_CONVERSIONS else a.text, type)


def _select(condition: Expression, a: Expression, b: Expression) -> Expression:
    either = Expression(f"{condition} ? {a} : {b}", a.type, True)
    return {"true": a, "false": b}.get(condition.text, either)


def _compare(opcode: str, predicate: str, a: Expression, b: Expression) -> Expression:
    """Of floats, C++ has `une` and the ordered relations but `one`."""
    known = "([su]?)(eq|ne|[lg][te])" if opcode == "icmp" else "(o(?!ne)|u(?=ne))(eq|ne|[lg][te])"
    kind, relation = matched(known, predicate)
    x, y = (a.signed, b.signed) if kind == "s" else (a, b)
    return Expression(f"{x} {_RELATIONS[relation]} {y}", i1, True)


def _assembly_string(text: str) -> str:
    """LLVM's escapes and operands, as C++'s."""

    def escaped(match: re.Match[str]) -> str:
        code, number, modifier, other = match.groups()
        if number:
            return f"%{modifier or ''}{number}"
        character = chr(int(code, 16)) if code else other[0]
        return {"$": "$", **{c: f"%{c}" for c in "%{|}"}}.get(character, f"\\{ord(character):03o}")

    special = r"\\([\da-fA-F]{2})|\$\{?(\d+)(?:(?::(\w))?\})?|(\$\$|\\\\?|[%{|}?\0-\x1f])"
    return f'"{re.sub(special, escaped, text)}"'
