"""Traced values, with Python's operators."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from rocke.ir import (
    Attribute,
    Pointer,
    Scalar,
    SSAValue,
    Type,
    Vector,
    bf16,
    f32,
    i1,
    i8,
    i16,
    i32,
    i64,
)
from rocke.ir._types import element_of, with_element, wrap
from rocke.lang._tracer import fail, tracer

_Type = TypeVar("_Type", bound=Type)

# The usual kinds come first, as the abstract ones are slow to test for.
_NUMBER = (int, float, np.generic, numbers.Real)
_INTEGER = (int, np.bool_, numbers.Integral)


def emit(
    name: str, /, *operands: Value, type: Type | None = None, **attributes: Attribute
) -> tuple[Value, ...]:
    """Add any declared op. `type` is the result's, where the operands do not fix it."""
    for operand in operands:
        if not isinstance(operand, Value):
            traced(operand, f"an operand of {name}")
    given = None if type is None else require_type(type)
    results = tracer().emit(name, [operand.ssa for operand in operands], given, attributes)
    return tuple(map(Value, results))


def compute(
    name: str, /, *operands: Value, type: Type | None = None, **attributes: Attribute
) -> Value:
    """`emit` for an op with one result."""
    (result,) = emit(name, *operands, type=type, **attributes)
    return result


def require_type(type: _Type) -> _Type:
    if not isinstance(type, Type):
        fail(f"{type!r} is not an IR type; use one from rocke.ir, such as f32")
    return type


def const(number: float, type: Type) -> Value:
    """A constant. A vector has it in every element. An integer may be given by its bits."""
    element = element_of(require_type(type))
    if element is None or not isinstance(number, _NUMBER):
        fail(f"{number!r} cannot be a constant of type {type}")
    if element.kind == "float":
        pattern = _float_bits(number, element)
    elif not isinstance(number, _INTEGER):
        fail(f"{number!r} is no {element}; convert the other operand with .to(f32)")
    elif not -(2 ** (element.bits - 1)) <= (pattern := int(number)) < 2**element.bits:
        fail(f"{number} does not fit in {element}; convert the other operand with .to(i64)")
    return Value(tracer().constant(type, wrap(pattern, element)))


def _float_bits(number: float, type: Scalar) -> int:
    if type == bf16:
        # By way of fp32, as ml_dtypes rounds. That library takes longer to load than a compile.
        bits = _float_bits(number, f32)
        is_nan = bits & 0x7FFFFFFF > 0x7F800000
        return bits >> 16 & 0x8000 | 0x7FC0 if is_nan else bits + 0x7FFF + (bits >> 16 & 1) >> 16
    with np.errstate(over="ignore"):
        return int(np.array(number, f"f{type.bytes}").view(f"u{type.bytes}"))


def traced(operand: object, what: str) -> Value:
    if not isinstance(operand, Value):
        fail(f"{what} must be a traced value, not {operand!r}; make one with const()")
    return operand


def as_value(operand: Value | float, type: Type) -> Value:
    """A number as a constant of `type`, and a scalar spread over a vector `type`."""
    if not isinstance(operand, Value):
        return const(operand, type)
    if isinstance(type, Vector) and operand.type == type.element:
        return operand.bitcast(Vector(type.element, 1)).pick([0] * type.length)
    return operand


def unify(*operands: Value | float, as_bits: bool = False) -> list[Value]:
    """The operands as values of one type. Nothing is converted silently."""
    types = [operand.ssa.type for operand in operands if isinstance(operand, Value)]
    if not types:
        fail(f"the type of {operands} is unknown; make one of them with const()")
    type = types[0]
    for other in types:
        if isinstance(other, Vector):
            type = other
            break
    values = [as_value(operand, type) for operand in operands]
    if not as_bits and (element := element_of(type)) and element.kind == "int" and element != i1:
        for number in operands:
            if not isinstance(number, Value) and number >= 1 << element.bits - 1:
                fail(f"{number} does not fit in {element}; convert the other operand with .to(i64)")
    for value in values:
        if value.ssa.type is not type:
            fail(f"cannot mix {type} and {value.type}; convert one with .to()")
    return values


def arithmetic(for_ints: str | None, for_floats: str | None, *operands: Value | float) -> Value:
    is_bitwise = for_ints in ("and", "or", "xor")
    values = unify(*operands, as_bits=is_bitwise)
    if (dtype := values[0].dtype) == i1 and not is_bitwise:
        fail("truth values have only & | ^ ~ == and !=; convert them with .to(i32)")
    name = for_floats if dtype.kind == "float" else for_ints
    if name is None:
        hint = "; use // or convert with .to(f32)" if for_floats == "fdiv" else ""
        fail(f"{for_ints or for_floats} is not defined for {values[0].type}{hint}")
    return Value(*tracer().emit(name, [value.ssa for value in values], None, {}))


_Operator = Callable[["Value", "Value | float"], "Value"]


def _operators(for_ints: str | None, for_floats: str | None = None) -> tuple[_Operator, _Operator]:
    def forward(self: Value, other: Value | float) -> Value:
        if not isinstance(other, (Value, _NUMBER)):
            return NotImplemented
        if for_ints == "add" and isinstance(self.type, Pointer):
            return compute("offset", self, _byte_count(other))
        return arithmetic(for_ints, for_floats, self, other)

    def reflected(self: Value, other: Value | float) -> Value:
        return arithmetic(for_ints, for_floats, other, self)

    return forward, reflected


def _byte_count(count: Value | float) -> Value:
    if not isinstance(count, Value):
        return const(count, i32 if abs(count) < 2**31 else i64)
    return count.to(i32) if count.type in (i1, i8, i16) else count


def _comparison(for_ints: str, for_floats: str) -> Any:
    def compare(self: Value, other: Value | float) -> Value:
        if not isinstance(other, (Value, _NUMBER)):
            return NotImplemented
        if self.dtype.kind == "float":
            return compute("fcmp", *unify(self, other), predicate=for_floats)
        if self.dtype == i1 and for_ints not in ("eq", "ne"):
            fail("truth values have no order; convert them with .to(i32)")
        return compute("icmp", *unify(self, other), predicate=for_ints)

    return compare


class Value:
    """A value that each thread computes. Operators add ops to the kernel being built.

    Python numbers take the other operand's type. `//` and `%` round down, as in Python. Adding to
    a pointer counts bytes.
    """

    __slots__ = ("ssa",)
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to these operators

    def __init__(self, ssa: SSAValue) -> None:
        self.ssa = ssa

    @property
    def type(self) -> Type:
        return self.ssa.type

    @property
    def dtype(self) -> Scalar:
        """The type of a scalar, or of a vector's elements."""
        return element_of(self.type) or fail(f"a {self.type} is not a number")

    @property
    def length(self) -> int:
        if not isinstance(self.type, Vector):
            fail(f"a {self.type} is not a vector")
        return self.type.length

    def __repr__(self) -> str:
        return f"<Value {self.type}>"

    def __bool__(self) -> NoReturn:
        fail("a traced value has no truth in Python; use where(), when() or branch(), and & | ~")

    def __index__(self) -> NoReturn:
        fail("a traced value is not known in Python; use loop() in place of range()")

    __add__, __radd__ = _operators("add", "fadd")
    __sub__, __rsub__ = _operators("sub", "fsub")
    __mul__, __rmul__ = _operators("mul", "fmul")
    __truediv__, __rtruediv__ = _operators(None, "fdiv")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("ashr")
    __lt__: _Operator = _comparison("slt", "olt")
    __le__: _Operator = _comparison("sle", "ole")
    __gt__: _Operator = _comparison("sgt", "ogt")
    __ge__: _Operator = _comparison("sge", "oge")
    __eq__: _Operator = _comparison("eq", "oeq")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("ne", "une")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Value:
        return compute("fneg", self) if self.dtype.kind == "float" else 0 - self

    def __abs__(self) -> Value:
        is_float = self.dtype.kind == "float"
        return compute("fabs", self) if is_float else compute("max", self, -self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __floordiv__(self, divisor: Value | int) -> Value:
        if isinstance(divisor, int) and divisor == 0:
            fail("division by zero")
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            return self >> divisor.bit_length() - 1
        quotient = arithmetic("truncdiv", None, self, divisor)
        remainder = self - quotient * divisor
        return quotient - ((remainder != 0) & ((remainder ^ divisor) < 0)).to(self.dtype)

    def __mod__(self, divisor: Value | int) -> Value:
        return self - self // divisor * divisor

    def __rfloordiv__(self, dividend: int) -> Value:
        return const(dividend, self.type) // self

    def __rmod__(self, dividend: int) -> Value:
        return const(dividend, self.type) % self

    def to(self, dtype: Scalar) -> Value:
        """Convert. Floats round to nearest even, or towards zero to integers. True is 1."""
        source = self.dtype
        if not isinstance(dtype, Scalar):
            fail(f"{dtype!r} is not a scalar type; use one from rocke.ir, such as f32")
        if source == dtype:
            return self
        if dtype == i1:
            return self != 0
        if source == i1 and dtype.kind == "float":
            return self.to(i32).to(dtype)
        if source.kind != dtype.kind:
            name = "sitofp" if source.kind == "int" else "fptosi"
        elif source.kind == "int":
            name = "trunc" if dtype.bits < source.bits else "zext" if source == i1 else "sext"
        elif source.bits == dtype.bits:
            return self.to(f32).to(dtype)
        else:
            name = "fptrunc" if dtype.bits < source.bits else "fpext"
        return compute(name, self, type=with_element(self.type, dtype))

    def bitcast(self, type: Type) -> Value:
        """The same bits as another type."""
        return self if type == self.type else compute("bitcast", self, type=type)

    def __getitem__(self, index: int) -> Value:
        """An element of a vector."""
        return compute("extract", self, index=index)

    def __iter__(self) -> Any:
        return (self[index] for index in range(self.length))

    def pick(self, indices: Sequence[int], then: Value | None = None) -> Value:
        """A vector of the chosen elements. Indices past the end go on into `then`."""
        if list(indices) == list(range(self.length)):
            return self
        result = Vector(self.dtype, len(indices))
        other = self if then is None else then
        return compute("shuffle", self, other, type=result, indices=tuple(indices))
