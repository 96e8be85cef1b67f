"""C++ expressions, with the IR's types.

Integers are unsigned, because the IR's arithmetic wraps. An op that reads a sign casts.
"""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from attrs import frozen

from rocke.ir import Pointer, Scalar, Type, Vector, f32, f64, i1

_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_LARGEST_DECIMAL = 1 << 20  # Beyond it, an integer is more likely a mask than a size.


@frozen
class Expression:
    """It prints as an operator's operand.

    Attributes:
        items: A vector's elements, where it is written as their list.
        as_signed: An integer as a signed one, where that needs no cast.
    """

    text: str
    type: Type
    needs_brackets: bool = False
    items: tuple[Expression, ...] = ()
    as_signed: str = ""

    def __str__(self) -> str:
        return f"({self.text})" if self.needs_brackets else self.text

    @property
    def signed(self) -> str:
        if self.type == i1:
            return f"(-i32({self.text}))"
        return self.as_signed or f"{self.type}({self.text})"


def type_name(type: Type) -> str:
    if isinstance(type, Vector):
        return f"{type_name(type.element)}x{type.length}"
    if isinstance(type, Pointer):
        return f"{type.space}_ptr"
    assert isinstance(type, Scalar)
    return "bool" if type == i1 else f"u{type.bits}" if type.kind == "int" else type.name


def element_of(type: Type) -> Type:
    return type.element if isinstance(type, Vector) else type


def cast(text: str, type: Type) -> Expression:
    """An integer is cut to the type's bits, where C++ would compare it with 0 for a `bool`."""
    return Expression(f"bool(1 & ({text}))" if type == i1 else f"{type_name(type)}({text})", type)


def listed(items: Sequence[Expression]) -> Expression:
    element = items[0].type
    assert isinstance(element, Scalar)
    type = Vector(element, len(items))
    text = f"{type_name(type)}{{{', '.join(item.text for item in items)}}}"
    return Expression(text, type, items=tuple(items))


def constant(type: Type, value: int) -> Expression:
    """`value` is a float's bit pattern, and a vector has it in every element."""
    if isinstance(type, Vector):
        every = listed([constant(type.element, value)] * type.length)
        return every if value else Expression(f"{type_name(type)}{{}}", type, items=every.items)
    assert isinstance(type, Scalar)
    bits = value % (1 << type.bits)
    if type == i1:
        return Expression(("false", "true")[bits], type)
    if type.kind == "float":
        return Expression(_float(type, bits), type)
    number = bits - (bits >> (type.bits - 1) << type.bits)
    suffix = {32: "u", 64: "ull"}.get(type.bits)
    if abs(number) > _LARGEST_DECIMAL:
        return Expression(f"{bits:#x}{suffix}", type)
    text = f"{number}{suffix}" if suffix and number >= 0 else f"{type_name(type)}({number})"
    return Expression(text, type, as_signed=f"{number}{'ll' * (type.bits == 64)}")


def _float(type: Scalar, bits: int) -> str:
    number = np.array(bits, f"u{type.bytes}").view(_FLOATS[type.name])[()]
    with np.errstate(invalid="ignore"):
        if not np.isfinite(number):
            return f"as<{type}>(u{type.bits}({bits:#x}))"
    if type == f64:
        return repr(float(number))
    text = f"{np.float32(number)!s}f"  # the fewest digits that give the same bits
    return text if type == f32 else f"{type}({text})"
