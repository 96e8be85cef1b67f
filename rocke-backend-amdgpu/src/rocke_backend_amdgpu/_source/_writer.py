"""Collects a kernel's statements, and the declarations that they need."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator

from rocke.ir import Location, Type
from rocke_backend_amdgpu._source._expressions import Expression, type_name

_WIDTH = 100

_TYPES = """\
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f16 = _Float16;
using bf16 = __bf16;
using f32 = float;
using f64 = double;
template <class T, int Space> using pointer = T __attribute__((address_space(Space)))*;
using global_ptr = pointer<char, 1>;
using shared_ptr = pointer<char, 3>;
using constant_ptr = pointer<char, 4>;
using window_ptr = __amdgpu_buffer_rsrc_t;"""
_VECTOR = re.compile(r"\b(bool|u\d+|b?f\d+)x(\d+)\b")

_AS = """\
template <class To, class From> {qualifiers} To as(From value) {{
  return __builtin_bit_cast(To, value);
}}"""
_ACCESS = """\
template <int Align, class T, int Space>
{qualifiers} {signature} {{
  typedef T __attribute__((aligned(Align), may_alias)) Cell;
  {statement};
}}"""
_CELL = "(pointer<Cell, Space>)address"
_THREE = "3 * sizeof(value[0])"
_ACCESSES = {
    "load": f"return *{_CELL}",
    "store": f"*{_CELL} = value",
    "load_nontemporal": f"return __builtin_nontemporal_load({_CELL})",
    "store_nontemporal": f"__builtin_nontemporal_store(value, {_CELL})",
    "load_three": f"T value;\n  __builtin_memcpy(&value, {_CELL}, {_THREE});\n  return value",
    "store_three": f"__builtin_memcpy({_CELL}, &value, {_THREE})",
}


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location: Location | None = None
        self._noted: Location | None = None
        self._intrinsics: dict[str, str] = {}
        self._numbers = itertools.count()
        self._depth = 1

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        indent = "  " * self._depth
        if self.location and self.location != self._noted:
            self._noted = self.location
            file = re.sub(r"[^\w.-]", "_", self.location.file.rpartition("/")[2], flags=re.ASCII)
            self.lines.append(f"{indent}// {file}:{self.location.line}")
        self.lines.append(wrapped(text, indent))

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
        self.location = None

    def named(self, value: Expression) -> Expression:
        """As a constant that is computed here, once."""
        if value.text.isidentifier():
            return value
        return self.copied(value)

    def copied(self, value: Expression, qualifier: str = "const ") -> Expression:
        self.line(f"{qualifier}{type_name(value.type)} {(name := self.fresh())} = {value.text};")
        return Expression(name, value.type)

    def intrinsic(self, symbol: str, result: Type | None, parameters: list[Type]) -> str:
        """Declares it under LLVM's own name, since clang has builtins for only some."""
        name = symbol.replace("llvm.amdgcn.", "amdgcn.").replace(".", "_")
        signature = f"{name}({', '.join(map(type_name, parameters))})"
        returned = type_name(result) if result else "void"
        self._intrinsics[name] = wrapped(f'__device__ {returned} {signature} __asm("{symbol}");')
        return name

    def declarations(self, qualifiers: str) -> list[str]:
        """Paragraphs of them. `qualifiers` are those of the functions that they define."""
        body = re.sub(r'"[^"]*"|//.*', "", "\n".join(self.lines))
        intrinsics = "\n".join(text for _, text in sorted(self._intrinsics.items()))
        vectors = (
            f"\nusing {element}x{length} = {element} __attribute__((ext_vector_type({length})));"
            for element, length in sorted(set(_VECTOR.findall(body + intrinsics)))
        )
        paragraphs = [_TYPES + "".join(vectors), _AS.format(qualifiers=qualifiers)]
        for name, statement in _ACCESSES.items():
            if f"{name}<" in body:
                result, value = ("T", "") if name.startswith("load") else ("void", ", T value")
                signature = f"{result} {name}(pointer<char, Space> address{value})"
                parts = {"qualifiers": qualifiers, "signature": signature, "statement": statement}
                paragraphs.append(_ACCESS.format(**parts))
        return [*paragraphs, intrinsics] if intrinsics else paragraphs


def wrapped(text: str, indent: str = "") -> str:
    """Broken after commas, and before a label. The strings of assembly may hold either."""
    first, *pieces = [text] if text.startswith("asm") else re.split(r"(?<=,) | (?=__asm)", text)
    lines = [indent + first]
    for piece in pieces:
        if len(lines[-1]) + len(piece) < _WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"{indent}    {piece}")
    return "\n".join(lines)
