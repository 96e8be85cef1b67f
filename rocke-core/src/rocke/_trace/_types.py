"""The types of a tile's elements, and how they are promoted and converted."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from attrs import frozen

from rocke._dtypes import FLOAT4_PAIRS, FLOAT8, POWERS_OF_TWO, dtype_name, scalar_type
from rocke._errors import ArgumentError
from rocke.ir import Scalar, f32, f64, i1, i8, i32, i64
from rocke.lang import Value, decode, encode
from rocke.lang._tracer import fail


@frozen(repr=False)
class Narrow:
    """A type that is stored, and multiplied by `dot`, but is widened for any other arithmetic.

    Attributes:
        name: What `decode` and `encode` call it.
        wide: What arithmetic widens it to.
        array: The type of an array that holds it.
        per_byte: How many lie in a byte. The first is in its low bits.
    """

    name: str
    wide: Scalar
    array: str
    per_byte: int = 1

    def __repr__(self) -> str:
        return self.name


DType = Scalar | Narrow

_BYTES = {name: Narrow(name, f32, name) for name in (*FLOAT8, POWERS_OF_TWO)}
fp8, bf8, fp8_fnuz, bf8_fnuz, e8m0 = (
    _BYTES[dtype_name(name)] for name in ("fp8", "bf8", "fp8_fnuz", "bf8_fnuz", "e8m0")
)
u4, i4 = (Narrow(name, i32, "uint8", 2) for name in ("uint4", "int4"))
fp4 = Narrow("fp4", f32, FLOAT4_PAIRS, 2)


def as_dtype(dtype: object) -> DType:
    """From itself, or from any name or library's type that `dtype_name` takes."""
    if isinstance(dtype, DType):
        return dtype
    try:
        name = dtype_name(dtype)
    except ArgumentError as error:
        fail(str(error))
    special: dict[str, DType] = {**_BYTES, FLOAT4_PAIRS: fp4, "bool": i1}
    return special.get(name) or scalar_type(name)


def held_as(dtype: DType) -> Scalar:
    """The type of the registers that hold it."""
    return i8 if isinstance(dtype, Narrow) else dtype


def stored_as(dtype: DType) -> Scalar:
    """The type of the memory that holds it."""
    return i8 if dtype == i1 else held_as(dtype)


def widened(dtype: DType) -> Scalar:
    return dtype.wide if isinstance(dtype, Narrow) else dtype


def type_of_number(number: float) -> Scalar:
    if isinstance(number, bool):
        return i1
    if isinstance(number, int):
        return i32 if -(2**31) <= number < 2**31 else i64
    return f32


def promoted(dtypes: Iterable[DType], numbers: Iterable[float] = ()) -> Scalar:
    """The type of arithmetic on those: a float before an integer, then the wider or the unsigned.

    A Python number counts only if the others' type cannot hold its kind or its size.
    """
    common = functools.reduce(_wider, map(widened, dtypes), i1)
    for number in numbers:
        if common.kind == "int" and not _fits(number, common):
            common = _wider(common, type_of_number(number))
        if common.kind == "int" and not _fits(number, common):
            if common.bits == 64 or not _fits(number, i64):
                fail(f"{number} does not fit in {common}; convert the other operand with .to()")
            common = i64
    return common


def _fits(number: float, dtype: Scalar) -> bool:
    if isinstance(number, float) or dtype == i1:
        return isinstance(number, bool)
    least = 0 if dtype.is_unsigned else -(1 << dtype.bits - 1)
    return least <= number < least + (1 << dtype.bits)


def _wider(a: Scalar, b: Scalar) -> Scalar:
    if a != b and a.kind == b.kind == "float":
        return f64 if f64 in (a, b) else f32
    return max(a, b, key=lambda each: (each.kind == "float", each.bits, each.is_unsigned))


def converted(value: Value, source: DType, to: DType) -> Value:
    """As `Value.to`. To the 8-bit floats it rounds to nearest even, and clamps."""
    if isinstance(source, Narrow):
        is_direct = isinstance(to, Scalar) and to.kind == "float" and to != f64
        value = decode(value, source.name, widened(to) if is_direct else f32)
    return encode(value.to(f32), to.name) if isinstance(to, Narrow) else value.to(to)
