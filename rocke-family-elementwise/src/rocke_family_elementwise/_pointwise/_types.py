"""The formulas that the family takes, and the types that they are computed in and give."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

from rocke import ArgumentError
from rocke.formula import Dialect, Step, steps_of
from rocke.plugin import dtype_name

TENSORS, NUMBERS = ("x0", "x1", "x2", "x3"), ("n0", "n1", "n2", "n3")
DIALECT = Dialect(arguments=(*TENSORS, *NUMBERS), module="rocke_family_elementwise")

NUMBER_TYPES = {"bool": "bool", "int": "int64", "float": "fp32"}
"""The type that each kind of Python's numbers has beside tensors of a lower category."""

_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
_FLOATS = ("fp16", "bf16", "fp32", "fp64")
_FLOAT8 = tuple(map(dtype_name, ("fp8", "bf8", "fp8_fnuz", "bf8_fnuz")))
DTYPES = (*_FLOATS, *_FLOAT8, *_INTEGERS, "bool")

_TRUTHS = {"lt", "le", "eq", "ne", "and", "or"}
_ON_BOOLS = {*DIALECT.arguments, *_TRUTHS, "add", "mul", "abs", "minimum", "maximum", "where"}
_ON_INTEGERS = {*_ON_BOOLS, "sub", "neg", "relu", "ceil", "floor", "round", "trunc", "pow", "whole"}
_ON_FP64 = {*_ON_INTEGERS, "number", "div", "sqrt", "rsqrt"} - {"pow"}


def category(dtype: str) -> int:
    """0 for truth values, 1 for integers, and 2 for floats."""
    return 0 if dtype == "bool" else 1 if dtype in _INTEGERS else 2


def _promoted(dtypes: Iterable[str]) -> str | None:
    """As `torch.promote_types`, with an 8-bit float counting as fp32."""
    own = {"fp32" if dtype in _FLOAT8 else dtype for dtype in dtypes}
    own |= {"int16"} if own >= {"uint8", "int8"} else set()
    own |= {"fp32"} if own >= {"fp16", "bf16"} else set()
    return max(own, key=("bool", *_INTEGERS, *_FLOATS).index, default=None)


def _operations(steps: Iterable[Step]) -> set[str]:
    """Their names. A number that an integer type could hold is `whole`."""

    def is_whole(bits: str) -> bool:
        return (number := float.fromhex(bits)).is_integer() and abs(number) < 2**31

    return {"whole" if x[0] == "number" and is_whole(x[1]) else x[0] for x in steps}


@functools.lru_cache(maxsize=1024)
def result_type(formula: str, tensors: Collection[tuple[str, bool]], numbers: str) -> str:
    """The result's type by torch's rules, from each tensor's type and whether it has axes.

    A tensor with no axes counts only if its category is above those of the tensors that have some,
    and a number only if its is above them all. The formula may need a higher one still.
    """
    steps = steps_of(DIALECT, formula)
    used = _operations(steps)
    tiers = (
        _promoted(dtype for dtype, has_axes in tensors if has_axes),
        _promoted(dtype for dtype, has_axes in tensors if not has_axes),
        _promoted(NUMBER_TYPES[kind] for kind in numbers.split(",") if kind),
        "bool" if used <= _ON_BOOLS else "int64" if used <= _ON_INTEGERS else "fp32",
    )
    dtype = max(filter(None, tiers), key=category)
    logical = (steps[at] for step in steps if step[0] in ("and", "or") for at in step[1:])
    types = dict(zip(TENSORS, (dtype for dtype, _ in tensors), strict=False))
    if category(dtype) and any(x[0] == "number" or types.get(x[0]) in _INTEGERS for x in logical):
        raise ArgumentError(
            "& and | take truth values, and not an integer's bits; compare it first"
        )
    return "bool" if steps[-1][0] in _TRUTHS else dtype


@functools.lru_cache(maxsize=1024)
def working_type(formula: str, tensors: Collection[str], numbers: str, result: str) -> str:
    """The type that the formula is computed in: one of 32 or 64 bits that holds the operands."""
    used = _operations(steps_of(DIALECT, formula))
    if used <= _ON_INTEGERS and "float" not in numbers and max(map(category, tensors)) < 2:
        compares_a_number = numbers and used & {*_TRUTHS, "minimum", "maximum"}
        is_wide = "int64" in (*tensors, result) or compares_a_number
        return "int64" if is_wide else "int32"
    if used <= _ON_FP64:
        return "fp64" if "fp64" in (*tensors, result) else "fp32"
    if result == "fp64":
        raise ArgumentError(
            f"{min(used - _ON_FP64)} is computed in fp32, and cannot give fp64; cast to fp32 first"
        )
    return "fp32"
