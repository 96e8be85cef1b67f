"""Takes apart the LLVM instructions that templates are made of."""

from __future__ import annotations

import re
from collections.abc import Mapping

from attrs import frozen

from rocke.ir import Pointer, Scalar, Type, Vector, bf16, f16, f32, f64, i1, i8, i16, i32, i64
from rocke_backend_amdgpu._source._expressions import Expression, constant, element_of, listed

_SCALARS = {scalar.llvm: scalar for scalar in (i1, i8, i16, i32, i64, f16, bf16, f32, f64)}
_SPACES = {"1": "global", "3": "shared", "4": "constant", "8": "window"}
_WORDS = {"true": 1, "false": 0, "zeroinitializer": 0, "poison": 0, "undef": 0}

# Each is a promise or a licence that the result is right without.
_FLAGS = "nsw|nuw|nusw|exact|disjoint|nneg|samesign|inbounds"
_FLAGS += "|fast|nnan|ninf|nsz|arcp|contract|afn|reassoc"
_INSTRUCTION = re.compile(rf"(?:(%[\w.]+) = )?(?:tail )?(\w+) (?:(?:{_FLAGS}) )*(.*)")
_TYPE = re.compile(r"(?:<(\d+) x (\w+)>|ptr addrspace\((\d+)\)|(\w+))(?: +|$)")


class Untranslatable(Exception):
    """The instruction is of a form that has no translation."""


@frozen
class Instruction:
    """`result = opcode fields, ...`. Of its metadata, only the names are kept."""

    result: str | None
    opcode: str
    fields: list[str]
    metadata: list[str]

    @classmethod
    def parse(cls, line: str) -> Instruction:
        result, opcode, rest = matched(_INSTRUCTION, line.strip())
        parts = split(rest)
        fields = [part for part in parts if not part.startswith("!")]
        return cls(result, opcode, fields, [p.split()[0] for p in parts if p.startswith("!")])


def matched(pattern: str | re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, text)):
        raise Untranslatable
    return match.groups()


def split(text: str) -> list[str]:
    """At the commas outside brackets and strings."""
    parts, depth = [""], 0
    for token in re.findall(r'"[^"]*"|[^"<>(){}\[\],]+|.', text):
        depth += (token in "<({[") - (token in ">)}]")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def leading_type(text: str) -> tuple[Type, str]:
    """And the rest."""
    if match := _TYPE.match(text):
        length, element, space, scalar = match.groups()
        rest = text[match.end() :]
        if element in _SCALARS:
            return Vector(_SCALARS[element], int(length)), rest
        if space in _SPACES:
            return Pointer(_SPACES[space]), rest
        if scalar in _SCALARS:
            return _SCALARS[scalar], rest
    raise Untranslatable


def operand(text: str, values: Mapping[str, Expression], type: Type | None = None) -> Expression:
    """It starts with its type, unless that is given."""
    if type is None:
        type, text = leading_type(text)
    if text in values:
        return values[text]
    if not isinstance(element := element_of(type), Scalar):
        raise Untranslatable
    if text in _WORDS:
        return constant(type, _WORDS[text])
    if isinstance(type, Vector):
        splat, items = matched(r"splat \((.*)\)|<(.*)>", text)
        parts = [splat] * type.length if splat else split(items)
        return listed([operand(part, values) for part in parts])
    if element.kind == "int":
        return constant(type, int(matched(r"(-?\d+)", text)[0]))
    own_bits, wide_bits, decimal = matched(
        r"0x[HR]([\da-fA-F]{4})|0x([\da-fA-F]{16})|([-+]?\d+\.\d*(?:[eE][-+]?\d+)?)", text
    )
    if own_bits:
        return constant(type, int(own_bits, 16))
    return Expression(f"{type}({decimal or constant(f64, int(wide_bits, 16))})", type)
