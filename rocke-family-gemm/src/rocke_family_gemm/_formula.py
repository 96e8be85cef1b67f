"""A user's epilogue as a formula: text that says what the function computes, and nothing else.

    lambda x, gain: (lambda t: t * sigmoid(t))(x * gain)    is    t0 = x * y0; t0 * sigmoid(t0)

Requests, specs, caches, tuning tables and bundles hold only that text. Two functions that do the
same operations have the same formula, and reading a formula runs no code.
"""

from __future__ import annotations

import ast
import functools
import math
import numbers
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from rocke import ArgumentError
from rocke.plugin import choices
from rocke_family_gemm._inputs import OF_FORMULA

MAX_STEPS = 256
_MAX_TEXT, _MAX_NESTING, _MAX_POWER = 2**14, 16, 64
_ARGUMENTS = ("x", *OF_FORMULA)

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|",
}  # fmt: skip
FUNCTIONS = {
    **dict.fromkeys(("abs", "erf", "exp", "gelu", "gelu_tanh", "log", "relu", "sigmoid"), 1),
    **dict.fromkeys(("silu", "sqrt", "tanh"), 1),
    "maximum": 2,
    "minimum": 2,
    "where": 3,
}
"""And how many operands each takes."""

Step = tuple[Any, ...]
"""An operation and the numbers of earlier steps; or `("number", text)`; or an argument's name."""

_Result = TypeVar("_Result")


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
            return self if power == 1 else apply("sqrt", self) if power else _operand(self.steps, 1)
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

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Traced:
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return self._as_numpy(name, operands, options)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Traced:
        return self._as_numpy(function.__name__, operands, options)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            f"torch's {function.__name__} cannot be traced; {_REMEDY}, and pass tensors in "
            "epilogue_inputs"
        )

    def _as_numpy(self, name: str, operands: Any, options: Mapping[str, Any]) -> Traced:
        if name not in _NUMPY or options:
            what = f"{name} with keywords" if name in _NUMPY else name
            raise ArgumentError(f"NumPy's {what} cannot be traced; {_REMEDY}")
        return _NUMPY[name](*operands)


_POWERS = {0.5, -0.5, *range(-_MAX_POWER, _MAX_POWER + 1)}
_REMEDY = "use the functions of rocke_family_gemm.elementwise"


def apply(name: str, *operands: Any) -> Traced:
    for first in operands:
        if type(first) is Traced:
            steps = first.steps
            return Traced(steps, (name, *[_operand(steps, x).number for x in operands]))
    raise ArgumentError(f"{name}() needs a traced value: call it inside an epilogue, on its x")


def _operand(steps: list[Step], value: Any) -> Traced:
    if type(value) is Traced:
        if value.steps is not steps:
            raise ArgumentError("a traced value was kept from another call; use this call's own")
        return value
    if not isinstance(value, (float, int, np.bool_, numbers.Real)):
        raise ArgumentError(
            f"a {type(value).__name__} is neither a traced value nor a number; pass an array in "
            "epilogue_inputs, and take it as an argument"
        )
    return Traced(steps, ("number", float(value).hex()))  # as text, so that -0 is not 0


def clamp(x: Traced, low: Any = None, high: Any = None) -> Traced:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _named(name: str, *, swapped: bool = False) -> Callable[..., Traced]:
    return lambda *operands: apply(name, *operands[:: -1 if swapped else 1])


_NUMPY: Mapping[str, Callable[..., Traced]] = {
    **{x: _named(x) for x in ("add", "exp", "log", "sqrt", "tanh", "maximum", "minimum")},
    "subtract": _named("sub"),
    "multiply": _named("mul"),
    "divide": _named("div"),
    "less": _named("lt"),
    "less_equal": _named("le"),
    "greater": _named("lt", swapped=True),
    "greater_equal": _named("le", swapped=True),
    "equal": _named("eq"),
    "not_equal": _named("ne"),
    "negative": _named("neg"),
    "absolute": _named("abs"),
    "square": lambda x: x * x,
    "power": lambda x, power: x**power,
    "clip": clamp,
    "where": lambda condition, a, b: apply("where", condition, a, b),
}


def formula_of(epilogue: object, inputs: int) -> str:
    """Of a function of x and so many inputs, or of a formula in any spelling.

    A function is run each time, because what it closes over may have changed.
    """
    if isinstance(epilogue, str):
        return _spell(steps_of(epilogue))
    if not callable(epilogue):
        raise ArgumentError(f"epilogue is {epilogue!r:.60}; pass a function of a traced value")
    steps: list[Step] = []
    try:
        result = epilogue(*[Traced(steps, (name,)) for name in _ARGUMENTS[: 1 + inputs]])
    except Exception as error:
        raise ArgumentError(_blame(error, inputs)) from error
    if not isinstance(result, (Traced, numbers.Real)):
        raise ArgumentError(f"the epilogue returned {result!r:.60}; return one traced value")
    last = _operand(steps, result).number
    return _spell(tuple(steps[: last + 1]))


def _blame(error: Exception, inputs: int) -> str:
    cause = str(error) if isinstance(error, ArgumentError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if not (theirs := [frame for frame in frames if frame.filename != __file__]):
        return f"the epilogue cannot take x and {inputs} epilogue_inputs: {cause}"
    return f"the epilogue failed at {theirs[0].filename}:{theirs[0].lineno}: {cause}"


@functools.lru_cache(maxsize=1024)
def _spell(steps: tuple[Step, ...]) -> str:
    """The last step, with what it needs. Equal steps are one, and what is used twice is named."""
    distinct: dict[Step, int] = {}
    same: list[int] = []
    for name, *rest in steps:
        operands = [_literal(*rest)] if name == "number" else [same[at] for at in rest]
        same.append(distinct.setdefault((name, *operands), len(distinct)))
    merged, uses = list(distinct), Counter([same[-1]])
    for number in range(same[-1], -1, -1):
        if uses[number] and merged[number][0] != "number":
            uses.update(merged[number][1:])
    if (count := len(+uses)) > MAX_STEPS:
        raise ArgumentError(f"the epilogue has {count} steps > {MAX_STEPS} cap; use fewer")

    lines: list[str] = []
    spelt: dict[int, tuple[str, int]] = {}

    def spell(number: int) -> tuple[str, int]:
        """The text, and how deeply it nests."""
        name, *rest = merged[number]
        if number in spelt or name == "number" or not rest:
            return spelt.get(number) or (rest[0] if name == "number" else name, 0)
        texts, depths = zip(*map(spell, rest), strict=True)
        if name in _SIGNS or name == "neg":
            text = f"(-{texts[0]})" if name == "neg" else f"({f' {_SIGNS[name]} '.join(texts)})"
        else:
            text = f"{name}({', '.join(map(_bare, texts))})"
        if uses[number] == 1 and max(depths) < _MAX_NESTING:
            return text, max(depths) + 1
        lines.append(f"t{len(lines)} = {_bare(text)}")
        return spelt.setdefault(number, (f"t{len(lines) - 1}", 0))

    last = _bare(spell(same[-1])[0])
    return "; ".join([*lines, last])


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text


def _literal(bits: str) -> str:
    """The shortest text that gives the nearest fp32, whatever NumPy's print options are."""
    with np.errstate(over="ignore"):
        rounded = np.float32(float.fromhex(bits))
    return repr(float(np.format_float_scientific(rounded, unique=True)))


_SYNTAX: Mapping[type, Callable[..., Traced]] = {
    ast.Add: _named("add"),
    ast.Sub: _named("sub"),
    ast.Mult: _named("mul"),
    ast.Div: _named("div"),
    ast.BitAnd: _named("and"),
    ast.BitOr: _named("or"),
    ast.Lt: _named("lt"),
    ast.LtE: _named("le"),
    ast.Eq: _named("eq"),
    ast.NotEq: _named("ne"),
    ast.Gt: _named("lt", swapped=True),
    ast.GtE: _named("le", swapped=True),
    ast.USub: _named("neg"),
    ast.UAdd: Traced.__pos__,
    ast.Invert: Traced.__invert__,
}


@functools.lru_cache(maxsize=1024)
def steps_of(formula: str) -> tuple[Step, ...]:
    """The last is the result."""
    steps: list[Step] = []
    names: dict[str, Any] = {"inf": math.inf, "nan": math.nan}

    def traced(node: ast.expr) -> Traced:
        return _operand(steps, value(node))

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in names or name in _ARGUMENTS:
                return names[name] if name in names else Traced(steps, (name,))
            case ast.Name(name):
                raise ArgumentError(f"{name!r:.40} is unknown; {choices(name, _ARGUMENTS)}")
            case ast.UnaryOp(sign, operand) if type(sign) in _SYNTAX:
                if isinstance(x := value(operand), Traced) or not isinstance(sign, ast.USub):
                    return _SYNTAX[type(sign)](_operand(steps, x))
                return -x
            case ast.BinOp(left, ast.Pow(), right):
                return traced(left) ** value(right)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
                type(sign) in _SYNTAX
            ):
                return _SYNTAX[type(sign)](traced(left), traced(right))
            case ast.Call(ast.Name(name), operands, []) if name in FUNCTIONS:
                if len(operands) != FUNCTIONS[name]:
                    raise ArgumentError(f"{name} takes {FUNCTIONS[name]}, not {len(operands)}")
                return apply(name, *map(traced, operands))
            case ast.Call(ast.Name(name), _, []):
                raise ArgumentError(
                    f"there is no function {name!r:.40}; {choices(name, FUNCTIONS)}"
                )
        raise ArgumentError(f"a formula cannot have {ast.unparse(node)!r:.60}")

    try:
        if len(formula) > _MAX_TEXT:
            raise ArgumentError(f"it has over {_MAX_TEXT} characters")
        match ast.parse(formula.strip()).body:
            case [*lines, ast.Expr(last)]:
                for line in lines:
                    match line:
                        case ast.Assign([ast.Name(name)], right):
                            names[name] = value(right)
                        case _:
                            raise ArgumentError("all but its last part must be NAME = VALUE")
                result = traced(last)
            case _:
                raise ArgumentError("it must end in a value")
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise ArgumentError(f"the epilogue {formula!r:.60} is no formula: {error}") from None
    return tuple(steps[: result.number + 1])


def inputs_of(formula: str) -> list[str]:
    return [name for name in OF_FORMULA if (name,) in steps_of(formula)]


def evaluate(
    formula: str,
    arguments: Mapping[str, _Result],
    operations: Mapping[str, Callable[..., _Result]],
    number: Callable[[float], _Result],
) -> _Result:
    """With any meaning for its operations: a kernel's, or a reference's."""
    values: list[_Result] = []
    for name, *rest in steps_of(formula):
        if name == "number":
            values.append(number(float.fromhex(*rest)))
        else:
            values.append(
                operations[name](*(values[at] for at in rest)) if rest else arguments[name]
            )
    return values[-1]
