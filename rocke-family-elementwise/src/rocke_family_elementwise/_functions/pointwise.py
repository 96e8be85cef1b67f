"""Functions of single elements, with torch's names and arguments, and users' own.

Operands broadcast as in NumPy, with up to 8 axes and any strides, and any but one may be a Python
number. Types are promoted as in torch. `out` may be one of the operands.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Sequence
from numbers import Integral
from types import NoneType
from typing import Any

import numpy as np

import rocke
from rocke import ArgumentError, formula
from rocke.family import ArrayLike, DTypeLike, is_number
from rocke.formula import Traced
from rocke_family_elementwise._pointwise._types import DIALECT, NUMBERS, TENSORS

_KINDS: dict[type, str] = {
    float: "float",
    int: "int",
    bool: "bool",
    Traced: "traced",
    NoneType: "none",
}
_DOUBLE, _BITS = struct.Struct("d"), struct.Struct("q")


def _kind_of(operand: object) -> str:
    """It follows from the type alone, and is kept. All that is no number counts as a tensor."""
    is_whole, is_truth = isinstance(operand, Integral), isinstance(operand, np.bool_)
    kind = "int" if is_whole else "float" if is_number(operand) else "tensor"
    return _KINDS.setdefault(type(operand), "bool" if is_truth else kind)


class Pointwise:
    """A function of single elements, as `pointwise` makes one."""

    def __init__(self, function: Callable[..., Any] | str, names: str = "") -> None:
        self._function, self._names = function, names.split()
        self._traced: dict[tuple[str, ...], tuple[str, str]] = {}

    def formula(self, *kinds: str) -> str:
        """Its text in a request, for operands that are each a `tensor`, or a kind of number."""
        return (self._traced.get(kinds) or self._trace(kinds))[0]

    def _trace(self, kinds: tuple[str, ...]) -> tuple[str, str]:
        if "none" in kinds:
            raise ArgumentError(
                f"{self._name(kinds.index('none'))} is None; pass an array or a number"
            )
        names, count = _names_in_formula(kinds), len(kinds)
        text = formula.trace(DIALECT, self._function, names, f"{count} operand{'s' * (count > 1)}")
        return self._traced.setdefault(kinds, (text, ",".join(x for x in kinds if x != "tensor")))

    def _name(self, place: int) -> str:
        return self._names[place] if self._names else f"operand {place}"

    def __call__(
        self,
        *operands: ArrayLike | float,
        out: ArrayLike | None = None,
        out_dtype: DTypeLike | None = None,
        arch: str | None = None,
    ) -> ArrayLike:
        kinds = (*[_KINDS.get(type(x)) or _kind_of(x) for x in operands],)
        if (traced := self._traced.get(kinds)) is None:
            if "traced" in kinds and callable(self._function) and out is out_dtype is None:
                return self._function(*operands)
            traced = self._trace(kinds)
        tensors: Sequence[Any] = operands
        numbers: dict[str, Any] = {}
        if traced[1]:
            tensors = [x for x, kind in zip(operands, kinds, strict=True) if kind == "tensor"]
            values = (
                _bits(*each) for each in zip(operands, kinds, strict=True) if each[1] != "tensor"
            )
            numbers = dict(zip(NUMBERS, values, strict=False), numbers=traced[1])
        try:
            return rocke.run(
                "pointwise", *tensors, out=out, out_dtype=out_dtype, formula=traced[0], arch=arch,
                **numbers,
            )  # fmt: skip
        except ArgumentError as error:
            names = {x: self._name(place) for place, x in enumerate(_names_in_formula(kinds))}
            error.args = (re.sub(r"\b[xn]\d\b", lambda x: names.get(x[0], x[0]), str(error)),)
            raise


def _names_in_formula(kinds: Sequence[str]) -> list[str]:
    count = kinds.count("tensor")
    if not 0 < count <= len(TENSORS) or len(kinds) - count > len(NUMBERS):
        raise ArgumentError(
            f"there are {count} arrays and {len(kinds) - count} numbers; pass 1 to {len(TENSORS)} "
            f"arrays, and up to {len(NUMBERS)} numbers"
        )
    tensors, numbers = iter(TENSORS), iter(NUMBERS)
    return [next(tensors if kind == "tensor" else numbers) for kind in kinds]


def _bits(number: Any, kind: str) -> int:
    """A float goes as an integer, which may be any double, and needs no dispatch for a new one."""
    return _BITS.unpack(_DOUBLE.pack(number))[0] if kind == "float" else int(number)


def pointwise(function: Callable[..., Any] | str) -> Pointwise:
    """Makes one kernel of a function of up to four tensors and four numbers. It may decorate one.

    The result is called as `f(*operands, out=None, out_dtype=None, arch=None)`. The function runs
    once for each pattern of tensors and numbers, on traced values that stand for single elements,
    so what it closes over is fixed from then on. It may use Python's operators, the functions of
    this package, and NumPy's and torch's of the same names.

    Args:
        function: Or a formula's text, in the tensors `x0` to `x3` and the numbers `n0` to `n3`.
    """
    return Pointwise(function)


def _step(name: str, names: str = "input") -> Pointwise:
    """That one operation of a formula."""
    return Pointwise(functools.partial(formula.apply, name), names)


def _unary(name: str, doc: str, function: Callable[[Any], Any] | None = None) -> Callable[..., Any]:
    own = Pointwise(function, "input") if function else _step(name)

    def unary(
        input: ArrayLike, *, out: ArrayLike | None = None, arch: str | None = None
    ) -> ArrayLike:
        return own(input, out=out, arch=arch)

    unary.__name__ = unary.__qualname__ = name
    unary.__doc__ = doc
    return unary


def _binary(name: str, doc: str) -> Callable[..., Any]:
    own = _step(name, "input other")

    def binary(
        input: ArrayLike | float, other: ArrayLike | float, *, out: ArrayLike | None = None,
        arch: str | None = None,
    ) -> ArrayLike:  # fmt: skip
        return own(input, other, out=out, arch=arch)

    binary.__name__ = binary.__qualname__ = name
    binary.__doc__ = doc
    return binary


abs = _unary("abs", "`|input|`.")
ceil = _unary("ceil", "The nearest whole number that is not below it.")
cos = _unary("cos", "The cosine, with an absolute error below 2**-19 for up to 2**24 radians.")
erf = _unary("erf", "The error function.")
exp = _unary("exp", "`e ** input`. A result that is subnormal in fp32 becomes 0.")
exp2 = _unary("exp2", "`2 ** input`. A result that is subnormal in fp32 becomes 0.")
expm1 = _unary("expm1", "`exp(input) - 1`, which keeps its digits near 0.")
floor = _unary("floor", "The nearest whole number that is not above it.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + input)`, which keeps its digits near 0.")
log2 = _unary("log2", "The binary logarithm.")
neg = _unary("neg", "`-input`.")
reciprocal = _unary("reciprocal", "`1 / input`.", lambda x: 1 / x)
relu = _unary("relu", "`maximum(input, 0)`.")
round = _unary("round", "The nearest whole number, or the even one of two.")
rsqrt = _unary("rsqrt", "`1 / sqrt(input)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-input))`.")
silu = _unary("silu", "`input * sigmoid(input)`.")
sin = _unary("sin", "The sine, with an absolute error below 2**-19 for up to 2**24 radians.")
sqrt = _unary("sqrt", "The square root.")
square = _unary("square", "`input * input`.", lambda x: x * x)
tanh = _unary("tanh", "The hyperbolic tangent.")
trunc = _unary("trunc", "The number without its fraction.")
maximum = _binary("maximum", "The larger, or NaN if either is one.")
minimum = _binary("minimum", "The smaller, or NaN if either is one.")
mul = _binary("mul", "`input * other`.")

_PAIR, _SCALED = "input other", "input other alpha"
_ADD, _ADD_SCALED = _step("add", _PAIR), Pointwise(lambda a, b, alpha: a + b * alpha, _SCALED)
_SUB, _SUB_SCALED = _step("sub", _PAIR), Pointwise(lambda a, b, alpha: a - b * alpha, _SCALED)
_DIV, _POW = _step("div", _PAIR), _step("pow", "input exponent")
_POWERS = {
    power: Pointwise(lambda x, _, power=power: x**power, "input exponent")
    for power in (2, 3, 0.5, -0.5, -1, -2)
}
_GELUS = {"none": _step("gelu"), "tanh": _step("gelu_tanh")}
_SOFTPLUS, _SHARP_SOFTPLUS = (
    _step("softplus"),
    Pointwise(
        lambda x, beta, threshold: formula.where(
            x * beta > threshold, x, formula.apply("softplus", x * beta) / beta
        ),
        "input beta threshold",
    ),
)
_LEAKY = Pointwise(lambda x, slope: formula.where(x > 0, x, x * slope), "input negative_slope")
_CLAMPS = {
    (True, True): Pointwise(formula.clamp, "input min max"),
    (True, False): _step("maximum", "input min"),
    (False, True): _step("minimum", "input max"),
}
_WHERE = _step("where", "condition input other")
_CAST = Pointwise("x0", "input")


def _is(operand: object, number: float) -> bool:
    return isinstance(operand, int | float) and operand == number


def add(
    input: ArrayLike | float, other: ArrayLike | float, *, alpha: float = 1,
    out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input + alpha * other`."""
    if _is(alpha, 1):
        return _ADD(input, other, out=out, arch=arch)
    return _ADD_SCALED(input, other, alpha, out=out, arch=arch)


def sub(
    input: ArrayLike | float, other: ArrayLike | float, *, alpha: float = 1,
    out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input - alpha * other`."""
    if _is(alpha, 1):
        return _SUB(input, other, out=out, arch=arch)
    return _SUB_SCALED(input, other, alpha, out=out, arch=arch)


def div(
    input: ArrayLike | float, other: ArrayLike | float, *, rounding_mode: str | None = None,
    out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input / other`, which is a float for integers too. `rounding_mode` must be None."""
    if rounding_mode is not None:
        raise rocke.UnsupportedError(f"div has no rounding_mode {rounding_mode!r}; leave it out")
    return _DIV(input, other, out=out, arch=arch)


def pow(
    input: ArrayLike | float, exponent: ArrayLike | float, *, out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input ** exponent`, which for floats is by `exp2` and `log2`.

    The numbers 2, 3, 0.5, -0.5, -1 and -2 have kernels of their own, which multiply or take a root.
    """
    own = _POWERS.get(exponent, _POW) if isinstance(exponent, int | float) else _POW
    return own(input, exponent, out=out, arch=arch)


def gelu(
    input: ArrayLike, approximate: str = "none", *, out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input * (1 + erf(input / sqrt(2))) / 2`, or with `approximate="tanh"` the usual fit."""
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ArgumentError(f"approximate is {approximate!r:.40}; pass 'none' or 'tanh'")
    return _GELUS[approximate](input, out=out, arch=arch)


def softplus(
    input: ArrayLike, beta: float = 1.0, threshold: float = 20.0, *, out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    if _is(beta, 1) and _is(threshold, 20):  # Beyond 20, the two are equal in fp32.
        return _SOFTPLUS(input, out=out, arch=arch)
    return _SHARP_SOFTPLUS(input, beta, threshold, out=out, arch=arch)


def leaky_relu(
    input: ArrayLike, negative_slope: float = 0.01, *, out: ArrayLike | None = None,
    arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input` where that is positive, and else `input * negative_slope`."""
    return _LEAKY(input, negative_slope, out=out, arch=arch)


def clamp(
    input: ArrayLike, min: ArrayLike | float | None = None, max: ArrayLike | float | None = None,
    *, out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`minimum(maximum(input, min), max)`. One of the bounds may be None."""
    if not (bounds := [bound for bound in (min, max) if bound is not None]):
        raise ArgumentError("min and max are both None; pass at least one")
    return _CLAMPS[min is not None, max is not None](input, *bounds, out=out, arch=arch)


def where(
    condition: ArrayLike, input: ArrayLike | float, other: ArrayLike | float, *,
    out: ArrayLike | None = None, arch: str | None = None,
) -> ArrayLike:  # fmt: skip
    """`input` where the truth values of `condition` hold, and else `other`."""
    return _WHERE(condition, input, other, out=out, arch=arch)


def cast(
    input: ArrayLike, dtype: DTypeLike, *, out: ArrayLike | None = None, arch: str | None = None
) -> ArrayLike:
    """A copy in that type.

    Floats round to nearest even, and are clamped to an 8-bit float's range. They become integers by
    rounding towards zero and clamping, with 0 for NaN. Integers wrap round.
    """
    if dtype is None:
        raise ArgumentError("dtype is None; pass an element type")
    return _CAST(input, out=out, out_dtype=dtype, arch=arch)
