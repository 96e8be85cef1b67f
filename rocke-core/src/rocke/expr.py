"""Selection rules as data: expressions over named facts, written with Python's operators.

    rows = ceil_div(field("M"), 128)
    rows.evaluate({"M": 300})     # 3
    rows.to_data()                # nested lists, ready for JSON

Values are integers, truth values, strings and floats; `**` gives a float. Use
`&`, `|` and `~` for and, or and not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from attrs import frozen

from rocke._errors import ArgumentError, choices

__all__ = [
    "Condition", "Expr", "Facts", "Term", "ceil_div", "evaluate", "field", "from_data", "gcd",
    "maximum", "minimum", "to_data", "where",
]  # fmt: skip

Facts = Mapping[str, int | float | str]

_MAX_DEPTH = 100
_BINARY: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "min": min,
    "max": max,
    "gcd": math.gcd,
}
_ARITY = {"field": 1, "where": 3} | dict.fromkeys(_BINARY, 2)

_Operator = Callable[["Expr", "Term"], "Expr"]


def _operators(name: str) -> tuple[_Operator, _Operator]:
    return (lambda a, b: Expr(name, (a, b))), (lambda a, b: Expr(name, (b, a)))


@frozen(eq=False)
class Expr:
    """An operator and its operands."""

    operator: str
    operands: tuple[Term, ...]

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")
    __pow__, __rpow__ = _operators("**")
    __lt__, __gt__ = _operators("<")
    __le__, __ge__ = _operators("<=")
    __hash__ = object.__hash__

    def __eq__(self, other: Term) -> Expr:  # type: ignore[override]
        return Expr("==", (self, other))

    def __ne__(self, other: Term) -> Expr:  # type: ignore[override]
        return Expr("!=", (self, other))

    def __and__(self, other: Term) -> Expr:
        return where(self, other, False)

    def __or__(self, other: Term) -> Expr:
        return where(self, True, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Expr:
        return where(self, False, True)

    def __bool__(self) -> NoReturn:
        raise ArgumentError("a rule has no truth in Python; use where(), and & | ~")

    def evaluate(self, facts: Facts) -> Any:
        if self.operator == "field":
            name = str(self.operands[0])
            if name not in facts:
                raise ArgumentError(f"a rule reads the field {name!r}; {choices(name, facts)}")
            return facts[name]
        first = evaluate(self.operands[0], facts)
        if self.operator == "where":
            return evaluate(self.operands[1 if first else 2], facts)
        return _apply(self.operator, first, evaluate(self.operands[1], facts))

    def to_data(self) -> list[object]:
        return [self.operator, *map(to_data, self.operands)]


Term = Expr | int | float | str
"""An expression or a constant."""


def _apply(name: str, first: Any, second: Any) -> Any:
    """The binary operator of that name, which refuses text and the division of floats."""
    types = type(first), type(second)
    if str in types and name not in ("==", "!="):
        raise ArgumentError(f"a rule computes {first!r} {name} {second!r} on text")
    if not (float in types and name in ("//", "%", "gcd")):
        try:
            return _BINARY[name](first, second)
        except (ArithmeticError, ValueError):
            pass
    raise ArgumentError(f"a rule computes {first} {name} {second}")


def evaluate(term: Term, facts: Facts) -> Any:
    return term.evaluate(facts) if isinstance(term, Expr) else term


def to_data(term: Term) -> object:
    return term.to_data() if isinstance(term, Expr) else term


def from_data(data: object, _depth: int = 0) -> Term:
    """The inverse of `to_data`, for up to 100 levels."""
    if _depth > _MAX_DEPTH:
        raise ArgumentError(f"a rule nests more than {_MAX_DEPTH} deep")
    match data:
        case int() | float() | str():
            return data
        case ["field", str(name)]:
            return field(name)
        case [str(name), *operands] if name != "field" and _ARITY.get(name) == len(operands):
            return Expr(name, tuple(from_data(operand, _depth + 1) for operand in operands))
    raise ArgumentError(f"a rule is a number, a string or [operator, ...], not {data!r:.80}")


def field(name: str) -> Expr:
    """A fact of the request (`M`), the target (`target.dies`) or the spec (`spec.tile_m`)."""
    return Expr("field", (name,))


def where(condition: Term, a: Term, b: Term) -> Expr:
    """`a if condition else b`. Only the chosen one is evaluated."""
    return Expr("where", (condition, a, b))


def _folded(name: str) -> Callable[..., Expr]:
    def function(first: Term, second: Term, *rest: Term) -> Expr:
        pair = Expr(name, (first, second))
        return function(pair, *rest) if rest else pair

    return function


minimum, maximum, gcd = _folded("min"), _folded("max"), _folded("gcd")


def ceil_div(a: Expr, b: Expr | int) -> Expr:
    return (a + (b - 1)) // b


@frozen
class Condition:
    """Something that must hold, and what to say if it does not. `{M}` in `reason` is a fact."""

    holds: Term
    reason: str

    def failure(self, facts: Facts) -> str | None:
        if evaluate(self.holds, facts):
            return None
        reason = self.reason
        for name, value in facts.items():
            reason = reason.replace(f"{{{name}}}", str(value))
        return reason or "a condition does not hold"


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)
