"""A user's function as a formula: text that says what the function computes, and nothing else.

    lambda x, gain: (lambda t: t * sigmoid(t))(x * gain)    is    t0 = x * y0; t0 * sigmoid(t0)

Requests, specs, caches, tuning tables and bundles hold only that text. Two functions that do the
same operations have the same formula, and reading a formula runs no code.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rocke._dtypes import is_number
from rocke._errors import ArgumentError, choices
from rocke.formula import _traced
from rocke.formula._traced import (
    FUNCTIONS,
    Dialect,
    Step,
    Steps,
    Traced,
    apply,
    as_traced,
)

MAX_STEPS = 256
_MAX_TEXT, _MAX_NESTING = 2**14, 16

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|",
}  # fmt: skip

_Result = TypeVar("_Result")


def trace(dialect: Dialect, function: Any, arguments: Sequence[str], described: str) -> str:
    """The formula of a function that takes those arguments, or of a formula in any spelling.

    Args:
        described: The arguments as users know them, should the function not take them.
    """
    if isinstance(function, str):
        return _spell(dialect, steps_of(dialect, function))
    noun, steps = dialect.noun, Steps(dialect)
    if not callable(function):
        raise ArgumentError(f"{noun} is {function!r:.60}; pass a function of a traced value")
    try:
        result = function(*[Traced(steps, (name,)) for name in arguments])
    except Exception as error:
        raise ArgumentError(_blame(error, noun, described)) from error
    if not (isinstance(result, Traced) or is_number(result)):
        raise ArgumentError(f"the {noun} returned {result!r:.60}; return one traced value")
    last = as_traced(steps, result).number
    return _spell(dialect, tuple(steps[: last + 1]))


def _blame(error: Exception, noun: str, described: str) -> str:
    is_ours = isinstance(error, ArgumentError)
    cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if theirs := [frame for frame in frames if frame.filename not in (__file__, _traced.__file__)]:
        return f"the {noun} failed at {theirs[0].filename}:{theirs[0].lineno}: {cause}"
    return cause if is_ours else f"the {noun} cannot take {described}: {cause}"


@functools.lru_cache(maxsize=1024)
def _spell(dialect: Dialect, steps: tuple[Step, ...]) -> str:
    """The text of the last step. Equal steps become one, and what is used twice is named."""
    distinct: dict[Step, int] = {}
    same: list[int] = []
    for name, *rest in steps:
        operands = [_literal(dialect, *rest)] if name == "number" else [same[at] for at in rest]
        same.append(distinct.setdefault((name, *operands), len(distinct)))
    merged, uses = list(distinct), Counter([same[-1]])
    for number in range(same[-1], -1, -1):
        if uses[number] and merged[number][0] != "number":
            uses.update(merged[number][1:])
    if (count := len(+uses)) > MAX_STEPS:
        raise ArgumentError(f"the {dialect.noun} has {count} steps > {MAX_STEPS} cap; use fewer")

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


def _literal(dialect: Dialect, bits: str) -> str:
    """The shortest text that gives the number, whatever NumPy's print options are."""
    if not dialect.rounds:
        return repr(float.fromhex(bits))
    with np.errstate(over="ignore"):
        rounded = np.float32(float.fromhex(bits))
    return repr(float(np.format_float_scientific(rounded, unique=True)))


_SYNTAX: Mapping[type, Callable[..., Traced]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip


@functools.lru_cache(maxsize=1024)
def steps_of(dialect: Dialect, formula: str) -> tuple[Step, ...]:
    """Parses a formula into its steps, of which the last is the result."""
    steps, known = Steps(dialect), [name for name in FUNCTIONS if name not in dialect.lacks]
    names: dict[str, Any] = {"inf": math.inf, "nan": math.nan}

    def traced(node: ast.expr) -> Traced:
        return as_traced(steps, value(node))

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in names or name in dialect.arguments:
                return names[name] if name in names else Traced(steps, (name,))
            case ast.Name(name):
                raise ArgumentError(f"{name!r:.40} is unknown; {choices(name, dialect.arguments)}")
            case ast.UnaryOp(sign, operand) if type(sign) in _SYNTAX:
                if isinstance(x := value(operand), Traced) or isinstance(sign, ast.Invert):
                    return _SYNTAX[type(sign)](as_traced(steps, x))
                return _SYNTAX[type(sign)](x)
            case ast.BinOp(left, ast.Pow(), right):
                return traced(left) ** value(right)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
                type(sign) in _SYNTAX
            ):
                return _SYNTAX[type(sign)](traced(left), traced(right))
            case ast.Call(ast.Name(name), operands, []) if name in known:
                if len(operands) != FUNCTIONS[name]:
                    raise ArgumentError(f"{name} takes {FUNCTIONS[name]}, not {len(operands)}")
                function = _traced.clamp if name == "clamp" else functools.partial(apply, name)
                return function(*map(traced, operands))
            case ast.Call(ast.Name(name), _, []):
                raise ArgumentError(f"there is no function {name!r:.40}; {choices(name, known)}")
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
        cause = str(error) or "it nests too deeply"
        raise ArgumentError(f"the {dialect.noun} {formula!r:.60} is no formula: {cause}") from None
    return tuple(steps[: result.number + 1])


def evaluate(
    steps: Sequence[Step],
    arguments: Mapping[str, _Result],
    operations: Mapping[str, Callable[..., _Result]],
    number: Callable[[float], _Result],
) -> _Result:
    """Evaluates steps with any meaning for its operations: a kernel's, or a reference's."""
    values: list[_Result] = []
    for name, *rest in steps:
        if name == "number":
            values.append(number(float.fromhex(*rest)))
        else:
            values.append(
                operations[name](*(values[at] for at in rest)) if rest else arguments[name]
            )
    return values[-1]
