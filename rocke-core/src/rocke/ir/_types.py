"""The types of IR values, and their text."""

from __future__ import annotations

import functools
import operator
import re
from typing import Any, Literal

from attrs import astuple, field, frozen

from rocke._errors import IRError, choices

MAX_VECTOR_LENGTH = 1024


_INSTANCES: dict[object, object] = {}


class _Interning(type):
    @functools.lru_cache(maxsize=1024, typed=True)  # noqa: B019  It holds only these few classes.
    def __call__(cls, *fields: Any, **named: Any) -> Any:
        made = super().__call__(*fields, **named)
        return _INSTANCES.setdefault(made.__reduce__(), made)


class _Interned(metaclass=_Interning):
    """Equal types are one object, because tracing compares and hashes them for every op."""

    __slots__ = ()

    def __reduce__(self: Any) -> tuple[type, tuple[object, ...]]:
        return type(self), astuple(self, recurse=False)


@frozen(eq=False, repr=False)
class Scalar(_Interned):
    """An integer (two's complement; `i1` is a truth value) or an IEEE-style float.

    Only the language's values have the unsigned types. In the IR they are the signed ones, and the
    op says how it reads its operands.
    """

    name: str
    kind: Literal["int", "float"]
    bits: int
    llvm: str

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_unsigned(self) -> bool:
        return self.name[0] == "u"

    def __repr__(self) -> str:
        return self.name


@frozen(eq=False, repr=False)
class Vector(_Interned):
    """A short vector that one thread holds."""

    element: Scalar
    length: int = field(converter=operator.index)

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.length <= MAX_VECTOR_LENGTH:
            raise IRError(f"a vector holds 1 to {MAX_VECTOR_LENGTH} elements, not {self.length}")

    @property
    def bits(self) -> int:
        return self.element.bits * self.length

    def __repr__(self) -> str:
        return f"{self.element}x{self.length}"


@frozen(eq=False, repr=False)
class Pointer(_Interned):
    """An address in one of the target's address spaces. Offsets count bytes."""

    space: str

    def __repr__(self) -> str:
        return f"ptr<{self.space}>"


@frozen(eq=False, repr=False)
class Token(_Interned):
    """A place in a queue of unfinished work. It exists at compile time only."""

    queue: str

    def __repr__(self) -> str:
        return f"token<{self.queue}>"


Type = Scalar | Vector | Pointer | Token

i1 = Scalar("i1", "int", 1, "i1")
i8 = Scalar("i8", "int", 8, "i8")
i16 = Scalar("i16", "int", 16, "i16")
i32 = Scalar("i32", "int", 32, "i32")
i64 = Scalar("i64", "int", 64, "i64")
f16 = Scalar("f16", "float", 16, "half")
bf16 = Scalar("bf16", "float", 16, "bfloat")
f32 = Scalar("f32", "float", 32, "float")
f64 = Scalar("f64", "float", 64, "double")
SCALARS = {scalar.name: scalar for scalar in (i1, i8, i16, i32, i64, f16, bf16, f32, f64)}

u8 = Scalar("u8", "int", 8, "i8")
u16 = Scalar("u16", "int", 16, "i16")
u32 = Scalar("u32", "int", 32, "i32")
u64 = Scalar("u64", "int", 64, "i64")
_UNSIGNED = {i8: u8, i16: u16, i32: u32, i64: u64}
_SIGNED = {unsigned: signed for signed, unsigned in _UNSIGNED.items()}

global_ptr = Pointer("global")
shared_ptr = Pointer("shared")
tensor_map_ptr = Pointer("tensor_map")

_TYPE = re.compile(r"(ptr|token)<(\w+)>|([a-z]+\d+)(?:x(\d{1,9}))?", re.ASCII)


def parse_type(text: str) -> Type:
    """The type that prints as `text`."""
    match = _TYPE.fullmatch(text)
    if match and match[1]:
        return Pointer(match[2]) if match[1] == "ptr" else Token(match[2])
    if match and match[3] in SCALARS:
        return Vector(SCALARS[match[3]], int(match[4])) if match[4] else SCALARS[match[3]]
    known = [*SCALARS, "f32x4", "ptr<global>", "token<copy>"]
    raise IRError(f"unknown type {text!r}; {choices(text, known)}")


def parse_parameter_type(text: str) -> Type:
    """As `parse_type`, for what a launch passes, which may be unsigned."""
    return next((type for type in _SIGNED if type.name == text), None) or parse_type(text)


def element_of(type: Type) -> Scalar | None:
    """A scalar itself, or a vector's element."""
    if isinstance(type, Vector):
        return type.element
    return type if isinstance(type, Scalar) else None


def with_element(type: Type, element: Scalar) -> Scalar | Vector:
    """The type of the same shape with other elements."""
    return Vector(element, type.length) if isinstance(type, Vector) else element


@functools.cache
def signed(type: Type) -> Any:
    """The type that stands for this one in the IR. Only unsigned integers change."""
    element = element_of(type)
    return with_element(type, _SIGNED[element]) if element in _SIGNED else type


def unsigned(type: Type) -> Any:
    """The type with unsigned integers in place of signed ones."""
    element = element_of(type)
    return with_element(type, _UNSIGNED[element]) if element in _UNSIGNED else type


def wrap(value: int, scalar: Scalar) -> int:
    """`value` as a constant of `scalar` is stored: signed for integers, else a bit pattern."""
    value &= (1 << scalar.bits) - 1
    if scalar.kind == "int" and scalar.bits > 1 and value >> (scalar.bits - 1):
        return value - (1 << scalar.bits)
    return value
