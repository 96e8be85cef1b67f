"""The values that a user's function is called with. They note down what is done to them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np
from attrs import frozen

from rocke._dtypes import is_number
from rocke._errors import ArgumentError

_MAX_POWER = 64

Step = tuple[Any, ...]
"""An operation and the numbers of earlier steps; or `("number", text)`; or an argument's name."""


FUNCTIONS = {
    **dict.fromkeys(("abs", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "gelu"), 1),
    **dict.fromkeys(("gelu_tanh", "log", "log1p", "log2", "relu", "round", "rsqrt", "sigmoid"), 1),
    **dict.fromkeys(("silu", "sin", "softplus", "sqrt", "tanh", "trunc"), 1),
    **dict.fromkeys(("maximum", "minimum", "pow"), 2),
    **dict.fromkeys(("clamp", "where"), 3),
}
"""The functions that a formula may call, and how many operands each takes."""


@frozen(kw_only=True, eq=False)
class Dialect:
    """What one family's formulas may hold, and the words in which it tells users of a mistake.

    Attributes:
        arguments: The names that a formula may read.
        lacks: Those of `FUNCTIONS` that it may not call.
        rounds: Its numbers are rounded to fp32.
        noun: What users call their function.
        module: Where they find the functions of traced values.
        arrays_go: Where they pass arrays, as it follows "pass an array".
    """

    arguments: tuple[str, ...]
    lacks: Collection[str] = ()
    rounds: bool = False
    noun: str = "function"
    module: str = "rocke.formula"
    arrays_go: str = "as an operand"

    @property
    def remedy(self) -> str:
        return f"use the functions of {self.module}"


class Steps(list[Step]):
    """What has been done so far in one run of a function."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect


def _operators(name: str) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    return (lambda a, b: apply(name, a, b)), (lambda a, b: apply(name, b, a))


class Traced:
    """The value of one element, while a function is traced. A truth is 1 or 0."""

    __slots__ = ("number", "steps")

    def __init__(self, steps: Steps, step: Step) -> None:
        self.steps, self.number = steps, len(steps)
        steps.append(step)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: object) -> Traced:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Traced:
        name, *rest = self.steps[self.number]
        if name == "number":  # as it is when the formula is read back
            return as_traced(self.steps, -float.fromhex(*rest))
        return apply("neg", self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return apply("abs", self)

    def __invert__(self) -> Traced:
        return apply("eq", self, 0)

    def __pow__(self, power: Any) -> Traced:
        if not (isinstance(power, numbers.Real) and power in _POWERS):
            if "pow" not in self.steps.dialect.lacks:
                return apply("pow", self, power)
            raise ArgumentError(
                f"a power is 0.5, -0.5 or a whole number up to {_MAX_POWER}, not {power!r:.40}; "
                "write exp(power * log(x))"
            )
        if power < 0:
            return apply("div", 1, self**-power)
        if power <= 1:
            return (
                self if power == 1 else apply("sqrt", self) if power else as_traced(self.steps, 1)
            )
        root = self ** (power // 2)
        return root * root * self if power % 2 else root * root

    def __rpow__(self, base: Any) -> Traced:
        return as_traced(self.steps, base) ** self

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "a traced value has no truth in Python; for `if`, max(), min(), `and` and `or`, use "
            "where(), maximum(), minimum(), & and |"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentError(f"a traced value is no Python number; {self.steps.dialect.remedy}")

    def __repr__(self) -> str:
        return "<traced value>"

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        """Offers torch's functions as methods, but for `where`, whose method has another order."""
        if name not in _LIBRARY_FUNCTIONS or name == "where":
            raise AttributeError(f"a traced value has no {name!r}; {self.steps.dialect.remedy}")
        return lambda *operands, **options: _call("torch", name, (self, *operands), options)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Traced:
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return _call("NumPy", name, operands, options)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Traced:
        return _call("NumPy", function.__name__, operands, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, operands: Any, options: Any = None
    ) -> Traced:
        return _call("torch", function.__name__, operands, options or {})


_POWERS = {0.5, -0.5, *range(-_MAX_POWER, _MAX_POWER + 1)}


def apply(name: str, *operands: Any) -> Traced:
    for first in operands:
        if type(first) is Traced:
            if name in (steps := first.steps).dialect.lacks:
                raise ArgumentError(f"{name} cannot be traced here; {steps.dialect.remedy}")
            return Traced(steps, (name, *[as_traced(steps, x).number for x in operands]))
    raise ArgumentError(f"{name}() takes traced values; for numbers, use Python's math")


def as_traced(steps: Steps, value: Any) -> Traced:
    if type(value) is Traced:
        if value.steps is not steps:
            raise ArgumentError("a traced value was kept from another call; use this call's own")
        return value
    if isinstance(value, np.ndarray) and not value.shape:  # NumPy's comparisons wrap a number so.
        value = value[()]
    if not (isinstance(value, float | int) or is_number(value)):
        raise ArgumentError(
            f"a {type(value).__name__} is neither a traced value nor a number; pass an array "
            f"{steps.dialect.arrays_go}, and take it as an argument"
        )
    try:
        return Traced(steps, ("number", float(value).hex()))  # as text, so that -0 is not 0
    except OverflowError:
        raise ArgumentError(
            f"a number in the {steps.dialect.noun} is too large for a float"
        ) from None


def clamp(x: Traced, low: Any = None, high: Any = None) -> Traced:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def rsqrt(x: Traced) -> Traced:
    return x**-0.5 if type(x) is Traced and "rsqrt" in x.steps.dialect.lacks else apply("rsqrt", x)


def _gelu(x: Traced, approximate: str = "none") -> Traced:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def _unary(name: str) -> Callable[..., Traced]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[..., Traced]:
    return lambda a, b: apply(name, a, b)


_LIBRARY_FUNCTIONS: Mapping[str, Callable[..., Traced]] = {
    **{x: _unary(x) for x, count in FUNCTIONS.items() if count == 1},
    **{x: _binary(x) for x in ("add", "sub", "mul", "div", "maximum", "minimum")},
    "subtract": _binary("sub"),
    "multiply": _binary("mul"),
    "divide": _binary("div"),
    "less": _binary("lt"),
    "less_equal": _binary("le"),
    "greater": lambda a, b: apply("lt", b, a),
    "greater_equal": lambda a, b: apply("le", b, a),
    "equal": _binary("eq"),
    "not_equal": _binary("ne"),
    **dict.fromkeys(("negative", "neg"), lambda x: -x),
    "absolute": _unary("abs"),
    "gelu": _gelu,
    "square": lambda x: x * x,
    "rsqrt": rsqrt,
    "rint": _unary("round"),
    **dict.fromkeys(("power", "pow"), lambda x, power: x**power),
    **dict.fromkeys(("clip", "clamp"), lambda x, min=None, max=None: clamp(x, min, max)),
    "where": lambda condition, a, b: apply("where", condition, a, b),
}
"""What can be traced, by NumPy's and torch's names. Each takes only the keywords it obeys."""


def _call(library: str, name: str, operands: Any, options: Mapping[str, Any]) -> Traced:
    traced = (x for x in (*operands, *options.values()) if type(x) is Traced)
    dialect = next((x.steps.dialect for x in traced), None) or Dialect(arguments=())
    if name not in _LIBRARY_FUNCTIONS or (name in dialect.lacks and name not in ("pow", "rsqrt")):
        raise ArgumentError(f"{library}'s {name} cannot be traced; {dialect.remedy}")
    # torch's own wrappers always pass `inplace`.
    options = {key: value for key, value in options.items() if key != "inplace" or value}
    try:
        return _LIBRARY_FUNCTIONS[name](*operands, **options)
    except (TypeError, KeyError):
        given = ", ".join([f"{len(operands)} operands", *options])
        raise ArgumentError(f"{library}'s {name} cannot be traced with {given}") from None
