"""The values that a user's epilogue is called with. They note down what is done to them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from rocke import ArgumentError
from rocke_family_gemm._formats import is_number

_MAX_POWER = 64

Step = tuple[Any, ...]
"""An operation and the numbers of earlier steps; or `("number", text)`; or an argument's name."""


def _operators(name: str) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    return (lambda a, b: apply(name, a, b)), (lambda a, b: apply(name, b, a))


class Traced:
    """An fp32 value of one element of C, while the epilogue is traced. A truth is 1 or 0."""

    __slots__ = ("number", "steps")

    def __init__(self, steps: list[Step], step: Step) -> None:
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

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "a traced value has no truth in Python; for `if`, max(), min(), `and` and `or`, use "
            "where(), maximum(), minimum(), & and |"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentError(f"a traced value is no Python number; {_REMEDY}")

    def __repr__(self) -> str:
        return "<traced value>"

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        """Offers torch's functions as methods, but for `where`, whose method has another order."""
        if name not in _LIBRARY_FUNCTIONS or name == "where":
            raise AttributeError(f"a traced value has no {name!r}; {_REMEDY}")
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
_REMEDY = "use the functions of rocke_family_gemm.elementwise"


def apply(name: str, *operands: Any) -> Traced:
    for first in operands:
        if type(first) is Traced:
            steps = first.steps
            return Traced(steps, (name, *[as_traced(steps, x).number for x in operands]))
    raise ArgumentError(
        f"{name}() takes an epilogue's traced values; for numbers, use Python's math"
    )


def as_traced(steps: list[Step], value: Any) -> Traced:
    if type(value) is Traced:
        if value.steps is not steps:
            raise ArgumentError("a traced value was kept from another call; use this call's own")
        return value
    if isinstance(value, np.ndarray) and not value.shape:  # NumPy's comparisons wrap a number so.
        value = value[()]
    if not (isinstance(value, float | int) or is_number(value)):
        raise ArgumentError(
            f"a {type(value).__name__} is neither a traced value nor a number; pass an array in "
            "epilogue_inputs, and take it as an argument"
        )
    try:
        return Traced(steps, ("number", float(value).hex()))  # as text, so that -0 is not 0
    except OverflowError:
        raise ArgumentError("a number in the epilogue is too large for a float") from None


def clamp(x: Traced, low: Any = None, high: Any = None) -> Traced:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _gelu(x: Traced, approximate: str = "none") -> Traced:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def _unary(name: str) -> Callable[..., Traced]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[..., Traced]:
    return lambda a, b: apply(name, a, b)


_LIBRARY_FUNCTIONS: Mapping[str, Callable[..., Traced]] = {
    **{
        x: _unary(x)
        for x in ("abs", "erf", "exp", "log", "relu", "sigmoid", "silu", "sqrt", "tanh")
    },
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
    "rsqrt": lambda x: x**-0.5,
    **dict.fromkeys(("power", "pow"), lambda x, power: x**power),
    **dict.fromkeys(("clip", "clamp"), lambda x, min=None, max=None: clamp(x, min, max)),
    "where": lambda condition, a, b: apply("where", condition, a, b),
}
"""What can be traced, by NumPy's and torch's names. Each takes only the keywords it obeys."""


def _call(library: str, name: str, operands: Any, options: Mapping[str, Any]) -> Traced:
    if name not in _LIBRARY_FUNCTIONS:
        raise ArgumentError(f"{library}'s {name} cannot be traced; {_REMEDY}")
    # torch's own wrappers always pass `inplace`.
    options = {key: value for key, value in options.items() if key != "inplace" or value}
    try:
        return _LIBRARY_FUNCTIONS[name](*operands, **options)
    except (TypeError, KeyError):
        given = ", ".join([f"{len(operands)} operands", *options])
        raise ArgumentError(f"{library}'s {name} cannot be traced with {given}") from None
