"""Traced values, with Python's operators."""

from __future__ import annotations

import functools
import importlib
import numbers
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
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
    u8,
    u16,
    u32,
)
from rocke.ir._types import element_of, signed, unsigned, with_element, wrap
from rocke.lang._tracer import fail, tracer

_Type = TypeVar("_Type", bound=Type)

# The usual kinds come first, as the abstract ones are slow to test for.
_NUMBER = (int, float, np.generic, numbers.Real)
_INTEGER = (int, np.bool_, numbers.Integral)

_FOR_UNSIGNED = {"ashr": "lshr", "truncdiv": "udiv", "min": "umin", "max": "umax"}
_UFUNCS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow",
    "floor_divide": "floordiv", "remainder": "mod", "left_shift": "lshift", "right_shift": "rshift",
    "bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "less": "lt", "greater": "gt",
    "less_equal": "le", "greater_equal": "ge", "equal": "eq", "not_equal": "ne",
}  # fmt: skip
"""NumPy's names for Python's operators."""


def emit(
    name: str, /, *operands: Value, type: Type | None = None, **attributes: Attribute
) -> tuple[Value, ...]:
    """Add any declared op. `type` is the result's, where the operands do not fix it."""
    given = None if type is None else signed(require_type(type))
    has_unsigned = given is not type
    for operand in operands:
        if not isinstance(operand, Value):
            traced(operand, f"an operand of {name}")
        if operand.type is not operand.ssa.type:
            has_unsigned = True
    results = tracer().emit(name, [operand.ssa for operand in operands], given, attributes)
    if not has_unsigned:
        return tuple(map(Value, results))

    # A result is unsigned if its type variable stands for an unsigned type.
    declared = tracer().ops[name]
    bound = dict(zip(declared.operands.values(), (x.type for x in operands), strict=True))
    variables = (x.removeprefix("element(").removesuffix(")") for x in declared.results.values())
    sources = (bound.get(variable, type) if len(variable) == 1 else None for variable in variables)
    return tuple(
        Value(result, unsigned(result.type) if source and signed(source) is not source else None)
        for result, source in zip(results, sources, strict=True)
    )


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
    return Value(tracer().constant(signed(type), wrap(pattern, element)), type)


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
    types = [operand.type for operand in operands if isinstance(operand, Value)]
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
            if isinstance(number, Value):
                continue
            if number < 0 if element.is_unsigned else number >= 1 << element.bits - 1:
                fail(f"{number} does not fit in {element}; convert the other operand with .to(i64)")
    for value in values:
        if value.type is not type:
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
    if dtype.is_unsigned:
        name = _FOR_UNSIGNED.get(name, name)
    (result,) = tracer().emit(name, [value.ssa for value in values], None, {})
    return Value(result, values[0].type)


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
    if count.type is u32:
        return count.to(i64)
    return count.to(i32) if count.type in (i1, i8, i16, u8, u16) else count


def _comparison(for_ints: str, for_floats: str) -> Any:
    def compare(self: Value, other: Value | float) -> Value:
        if not isinstance(other, (Value, _NUMBER)):
            return NotImplemented
        if self.dtype.kind == "float":
            return compute("fcmp", *unify(self, other), predicate=for_floats)
        if self.dtype == i1 and for_ints not in ("eq", "ne"):
            fail("truth values have no order; convert them with .to(i32)")
        predicate = for_ints.replace("s", "u") if self.dtype.is_unsigned else for_ints
        return compute("icmp", *unify(self, other), predicate=predicate)

    return compare


@functools.cache
def _composite_module() -> ModuleType:
    """It imports this one, and so is loaded at its first use."""
    return importlib.import_module("rocke.lang._operators")


def _composite(name: str) -> tuple[_Operator, _Operator]:
    """The operator of that name in `_operators`, and its reflection."""

    def apply(a: Value | float, b: Value | float) -> Value:
        if not isinstance(a, (Value, _NUMBER)) or not isinstance(b, (Value, _NUMBER)):
            return NotImplemented
        result: Value = getattr(_composite_module(), name)(a, b)
        return result

    return apply, lambda b, a: apply(a, b)


class Value:
    """A value that each thread computes. Operators add ops to the kernel being built.

    Python numbers take the other operand's type. `//` and `%` round down, as in Python, and a
    run-time divisor of 0 counts as 1. Adding to a pointer counts bytes. Integers wrap round, and
    `>>` keeps the sign of a signed one.

    Attributes:
        type: That of `ssa`, or its unsigned counterpart.
    """

    __slots__ = ("ssa", "type")

    def __init__(self, ssa: SSAValue, type: Type | None = None) -> None:
        self.ssa = ssa
        self.type: Type = type or ssa.type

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
        fail(
            "a traced value has no truth in Python; use where(), when() or branch(), and & | ~, "
            "and maximum() and minimum() in place of max() and min()"
        )

    def __float__(self) -> NoReturn:
        fail(
            "a traced value is not known in Python; convert it with .to(f32), and use "
            "rocke.lang's functions, such as exp(), in place of math's"
        )

    def __int__(self) -> NoReturn:
        fail("a traced value is not known in Python; convert it with .to(i32)")

    def __round__(self, digits: int | None = None) -> NoReturn:
        fail("a traced value is not known in Python; use rint() in place of round()")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for its functions, and for an operator with its scalar on the left."""
        name = ufunc.__name__
        if name not in _UFUNCS or method != "__call__" or options:
            fail(f"np.{name} cannot take a traced value; use an operator or rocke.lang's function")
        if any(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            fail("a NumPy array cannot be an operand in a kernel; pass it in, and load from it")
        plain = (x.item() if isinstance(x, np.generic | np.ndarray) else x for x in inputs)
        return getattr(operator, _UFUNCS[name])(*plain)

    def __index__(self) -> NoReturn:
        fail("a traced value is not known in Python; use loop() in place of range()")

    __add__, __radd__ = _operators("add", "fadd")
    __sub__, __rsub__ = _operators("sub", "fsub")
    __mul__, __rmul__ = _operators("mul", "fmul")
    __truediv__, __rtruediv__ = _operators(None, "fdiv")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _composite("shift_left")
    __rshift__, __rrshift__ = _composite("shift_right")
    __floordiv__, __rfloordiv__ = _composite("floor_divide")
    __mod__, __rmod__ = _composite("modulo")
    __pow__, __rpow__ = _composite("power")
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
        if self.dtype.is_unsigned:
            return self
        is_float = self.dtype.kind == "float"
        return compute("fabs", self) if is_float else compute("max", self, -self)

    def __invert__(self) -> Value:
        return self ^ -1

    def to(self, dtype: Scalar) -> Value:
        """Converts it. Floats round to nearest even, integers wrap round, and True is 1.

        A float becomes an integer by rounding towards zero and clamping to the range. NaN gives 0.
        """
        source = self.dtype
        if not isinstance(dtype, Scalar):
            fail(f"{dtype!r} is not a scalar type; use one from rocke.ir, such as f32")
        if source == dtype:
            return self
        if dtype == i1:
            return self != 0
        if source == i1 and dtype.kind == "float":
            return self.to(i32).to(dtype)
        if source.kind == dtype.kind == "int":
            if source.bits == dtype.bits:
                return self.bitcast(with_element(self.type, dtype))
            widen = "zext" if source == i1 or source.is_unsigned else "sext"
            name = "trunc" if dtype.bits < source.bits else widen
        elif source.kind == "int":
            name = "uitofp" if source.is_unsigned else "sitofp"
        elif source.bits == 16 and (dtype.kind == "int" or dtype.bits == 16):
            return self.to(f32).to(dtype)
        elif dtype.kind == "int":
            name = "fptoui_sat" if dtype.is_unsigned else "fptosi_sat"
        else:
            name = "fptrunc" if dtype.bits < source.bits else "fpext"
        return compute(name, self, type=with_element(self.type, dtype))

    def bitcast(self, type: Type) -> Value:
        """The same bits as another type."""
        if type is self.type:
            return self
        if signed(require_type(type)) is self.ssa.type:
            return Value(self.ssa, type)
        is_integer = isinstance(self.type, Scalar) and self.type.kind == "int"
        if (
            is_integer
            and isinstance(type, Vector)
            and signed(type) is Vector(signed(self.dtype), 1)
        ):
            # LLVM 22 aborts if it comes to extract from such a bitcast: it truncates to that size.
            return compute("insert", const(0, type), Value(self.ssa, type.element), index=0)
        return compute("bitcast", self, type=type)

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
