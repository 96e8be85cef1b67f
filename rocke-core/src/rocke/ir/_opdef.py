"""How an op is declared, and how one use of it is checked against its declaration."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from attrs import Factory, frozen

from rocke._errors import IRError, choices
from rocke.ir._nodes import Attribute, Op
from rocke.ir._types import (
    Scalar,
    Token,
    Type,
    Vector,
    element_of,
    global_ptr,
    i1,
    i8,
    i16,
    i32,
    i64,
    parse_type,
    shared_ptr,
    with_element,
    wrap,
)


@frozen
class OpDef:
    """All that the builder, the verifier, the passes and the lowering know about an op.

    Attributes:
        operands, results: Names and type patterns. A pattern is a type (`f32x4`), a variable
            (one capital letter), `element(T)`, or `mask(T)`: an `i1` for each element of `T`.
        where: The class of each variable: `int`, `float`, `number`, `vector`, `token`,
            `address` (a global or shared pointer), `index` (i32 or i64), `words` (what one access
            moves), or `data` (all but tokens; the default). Vectors of ints count as `int`.
        attributes: For each, `"int"`, `"ints"`, or the words that it may be.
        rules: Names of further checks, from `RULES`.
        effect: `pure` ops are merged and removed; `read` ops are removed when unused;
            `write` ops stay.
        queue: The op adds one entry to this queue, and goes on before the entry completes.
        llvm: The instructions, one a line, or None where each target supplies them.
            `$a` is an operand, a result or an attribute; `${a.type}` and `${a.suffix}` are its
            type, as LLVM spells and mangles it; `$tmp` is a fresh name; `$$` is a dollar sign.
        doc: What it means, where its template does not say.
    """

    name: str
    operands: Mapping[str, str] = Factory(dict)
    results: Mapping[str, str] = Factory(dict)
    llvm: str | None = None
    where: Mapping[str, str] = Factory(dict)
    attributes: Mapping[str, str | tuple[str, ...]] = Factory(dict)
    rules: tuple[str, ...] = ()
    effect: Literal["pure", "read", "write"] = "pure"
    queue: str | None = None
    doc: str = ""

    def __attrs_post_init__(self) -> None:
        """Every pack holds every plugin's ops, so one that an engine cannot read spoils all."""
        try:
            _check_declaration(self)
        except IRError as error:
            raise IRError(f"the op {self.name!r} is ill-declared: {error}") from None

    def result_types(self, operands: Sequence[Type], given: Type | None = None) -> list[Type]:
        """Infer the results' types. `given` stands for a variable that no operand fixes."""
        if (key := (given, *operands)) not in self._inferred:
            bound = self._match("operand", self.operands, operands, {})
            types = [_expand(pattern, bound) or given for pattern in self.results.values()]
            if None in types:
                raise IRError(f"{self.name} needs the type of its result")
            self._inferred[key] = tuple(filter(None, types))
        return list(self._inferred[key])

    def check(self, op: Op) -> None:
        """Raise an `IRError` unless `op` is a right use of this declaration."""
        key = len(op.operands), *map(_TYPE_OF, (*op.operands, *op.results))
        if key not in self._matching:
            bound = self._match("operand", self.operands, [v.type for v in op.operands], {})
            self._match("result", self.results, [v.type for v in op.results], bound)
            self._matching.add(key)
        if op.attributes or self.attributes:
            self._check_attributes(op)
        for rule in self.rules:
            holds, demand = RULES[rule]
            if not holds(op):
                raise IRError(f"{self.name}: {demand}; found {_describe(op)}")

    @functools.cached_property
    def _inferred(self) -> dict[tuple[Type | None, ...], tuple[Type, ...]]:
        return {}

    @functools.cached_property
    def _matching(self) -> set[tuple[object, ...]]:
        return set()

    def _check_attributes(self, op: Op) -> None:
        if op.attributes.keys() != self.attributes.keys():
            raise IRError(
                f"{self.name} takes the attributes {sorted(self.attributes)}, "
                f"not {sorted(op.attributes)}"
            )
        for name, kind in sorted(self.attributes.items()):
            if not _is_attribute(op.attributes[name], kind):
                expected = kind if isinstance(kind, str) else "one of " + ", ".join(kind)
                raise IRError(f"{self.name}: {name} is {op.attributes[name]!a}, not {expected}")
            if not _has_64_bits(op.attributes[name]):
                raise IRError(f"{self.name}: an integer in {name} has more than 64 bits")

    def _match(
        self, role: str, patterns: Mapping[str, str], types: Sequence[Type], bound: dict[str, Type]
    ) -> dict[str, Type]:
        if len(types) != len(patterns):
            raise IRError(f"{self.name} has {len(patterns)} {role}s, not {len(types)}")
        for pattern, type in zip(patterns.values(), types, strict=True):
            if len(pattern) == 1 and pattern not in bound:
                bound[pattern] = type
                kind = self.where.get(pattern, "data")
                if not _CLASSES[kind](type):
                    raise IRError(f"{self.name} needs its {role} of class {kind}, not {type}")
        for (name, pattern), type in zip(patterns.items(), types, strict=True):
            if (expected := _expand(pattern, bound)) != type:
                raise IRError(f"{self.name}: {role} {name} is {type}, but must be {expected}")
        return bound


_TYPE_OF = operator.attrgetter("type")
_concrete = functools.cache(parse_type)
_WORD = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Z]")
_GENERIC = re.compile(r"[A-Z]|(mask|element)\([A-Z]\)")


def _check_declaration(op: OpDef) -> None:
    for name in (op.name, *op.attributes):
        if not _WORD.fullmatch(name):
            raise IRError(f"{name!r} is not a name; use letters, digits, dots and underscores")
    if op.name in ("for", "while", "if", "yield", "at"):
        raise IRError("its name is a word of the IR's own")
    for pattern in dict.fromkeys((*op.operands.values(), *op.results.values())):
        if not _GENERIC.fullmatch(pattern):
            _concrete(pattern)
    if not all(map(_VARIABLE.fullmatch, op.where)):
        raise IRError(f"a type variable is one capital letter, but `where` has {list(op.where)}")
    for name, kind in op.attributes.items():
        has_words = not isinstance(kind, str) and all(isinstance(word, str) for word in kind)
        if not has_words and kind not in ("int", "ints"):
            raise IRError(f"{name} is {kind!r}; an attribute is 'int', 'ints' or a tuple of words")
    for what, names, known in (
        ("effect", [op.effect], ("pure", "read", "write")),
        ("class", op.where.values(), _CLASSES),
        ("rule", op.rules, RULES),
    ):
        for name in names:
            if name not in known:
                raise IRError(f"unknown {what} {name!r}; {choices(name, known)}")


def _expand(pattern: str, bound: Mapping[str, Type]) -> Type | None:
    if len(pattern) == 1:
        return bound.get(pattern)
    if not pattern.endswith(")"):
        return _concrete(pattern)
    type = bound[pattern[-2]]
    return with_element(type, i1) if pattern.startswith("mask") else element_of(type)


def _is_attribute(value: Attribute, kind: str | tuple[str, ...]) -> bool:
    if kind == "int":
        return type(value) is int
    if kind == "ints":
        return isinstance(value, tuple) and set(map(type, value)) <= {int}
    return not isinstance(kind, str) and value in kind


def _has_64_bits(value: Attribute) -> bool:
    if isinstance(value, tuple):
        return not value or (_has_64_bits(min(value)) and _has_64_bits(max(value)))
    return isinstance(value, str) or -(2**63) <= value < 2**64


def _describe(op: Op) -> str:
    operands, results = ([value.type for value in side] for side in (op.operands, op.results))
    return f"{operands} -> {results} with {dict(op.attributes)!a}"


def _has_kind(kind: str) -> Callable[[Type], bool]:
    return lambda type: (element := element_of(type)) is not None and element.kind == kind


_CLASSES: Mapping[str, Callable[[Type], bool]] = {
    "int": _has_kind("int"),
    "float": _has_kind("float"),
    "number": lambda type: isinstance(type, Scalar | Vector),
    "vector": lambda type: isinstance(type, Vector),
    "address": lambda type: type in (global_ptr, shared_ptr),
    "index": lambda type: type in (i32, i64),
    "words": lambda type: type in (i8, i16, i32, Vector(i32, 2), Vector(i32, 4)),
    "token": lambda type: isinstance(type, Token),
    "data": lambda type: not isinstance(type, Token),
}


def _bits(type: Type) -> int:
    return type.bits if isinstance(type, Scalar | Vector) else 0


def _length(type: Type) -> int:
    return type.length if isinstance(type, Vector) else 0


def _growth(op: Op) -> int:
    return _bits(op.results[0].type) - _bits(op.operands[0].type)


def _constant_fits(op: Op) -> bool:
    element = element_of(op.results[0].type)
    return element is not None and wrap(op.integer("value"), element) == op.integer("value")


def _shuffle_fits(op: Op) -> bool:
    source, indices = op.operands[0].type, op.attributes["indices"]
    assert isinstance(source, Vector) and isinstance(indices, tuple)
    return (
        element_of(op.results[0].type) == source.element
        and _length(op.results[0].type) == len(indices)
        and 0 <= min(indices) <= max(indices) < 2 * source.length
    )


def _atomic_fits(op: Op) -> bool:
    type, operation = str(op.results[0].type), str(op.attributes["operation"])
    if type in ("i32", "i64"):
        return not operation.startswith("f")
    if type in ("f32", "f64"):
        return operation.startswith("f") or operation == "xchg"
    return type in ("f16", "bf16", "f16x2", "bf16x2") and operation == "fadd"


RULES: Mapping[str, tuple[Callable[[Op], bool], str]] = {
    "same_bits": (lambda op: _growth(op) == 0, "the size must stay the same"),
    "wider": (lambda op: _growth(op) > 0, "the result must be wider"),
    "narrower": (lambda op: _growth(op) < 0, "the result must be narrower"),
    "same_shape": (
        lambda op: _length(op.operands[0].type) == _length(op.results[0].type),
        "the number of elements must stay the same",
    ),
    "constant": (_constant_fits, "the value must fit the type"),
    "shuffle": (_shuffle_fits, "each element of the result needs an index into the operands"),
    "index": (
        lambda op: 0 <= op.integer("index") < _length(op.operands[0].type),
        "the index must lie in the vector",
    ),
    "align": (
        lambda op: 0 < op.integer("align") <= 4096 and op.integer("align").bit_count() == 1,
        "the alignment must be a power of two up to 4096",
    ),
    "size": (lambda op: 0 < op.integer("bytes") < 2**31, "the size must be 1 byte to 2 GiB"),
    "atomic": (_atomic_fits, "the type must have that atomic operation"),
}
