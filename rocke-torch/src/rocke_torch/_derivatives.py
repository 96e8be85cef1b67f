"""The derivative of a pointwise formula, as another formula. It follows torch's conventions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rocke import formula
from rocke.formula import Traced, apply, erf, exp, log, sigmoid, where

_ARGUMENTS = ("grad", "x0", "x1", "x2", "x3", "n0", "n1", "n2", "n3")
_DIALECT = formula.Dialect(arguments=_ARGUMENTS)


def _gelu_tanh(d: Traced, a: Traced, _: Traced) -> Any:
    scale, cubic = (8 / math.pi) ** 0.5, 0.044715 * a * a
    share = sigmoid(scale * a * (1 + cubic))
    return d * (share + share * (1 - share) * a * scale * (1 + 3 * cubic))


def _extreme(d: Traced, loses: Traced, own: Traced, other: Traced) -> Traced:
    """Two tensors share the gradient at a tie. A number is a bound of `clamp`, and takes none."""
    is_number = other.steps[other.number][0] in ("number", *_ARGUMENTS[5:])
    return where(loses, 0, d if is_number else where(own == other, d * 0.5, d))


_Rule = Callable[..., Any]
_RULES: dict[str, tuple[_Rule | None, ...]] = {
    "add": (lambda d, *_: d, lambda d, *_: d),
    "sub": (lambda d, *_: d, lambda d, *_: -d),
    "mul": (lambda d, a, b, y: d * b, lambda d, a, b, y: d * a),
    "div": (lambda d, a, b, y: d / b, lambda d, a, b, y: -d * (y / b)),
    "pow": (
        lambda d, a, b, y: where(b == 0, 0, d * b * a ** (b - 1)),
        lambda d, a, b, y: d * where((a == 0) & (b >= 0), 0, y * log(a)),
    ),
    "maximum": (
        lambda d, a, b, y: _extreme(d, a < b, a, b),
        lambda d, a, b, y: _extreme(d, b < a, b, a),
    ),
    "minimum": (
        lambda d, a, b, y: _extreme(d, a > b, a, b),
        lambda d, a, b, y: _extreme(d, b > a, b, a),
    ),
    "where": (None, lambda d, test, *_: where(test, d, 0), lambda d, test, *_: where(test, 0, d)),
    "neg": (lambda d, a, y: -d,),
    "abs": (lambda d, a, y: d * ((a > 0) - (a < 0)),),
    "relu": (lambda d, a, y: where(a <= 0, 0, d),),
    "exp": (lambda d, a, y: d * y,),
    "exp2": (lambda d, a, y: d * y * math.log(2),),
    "expm1": (lambda d, a, y: d * exp(a),),
    "log": (lambda d, a, y: d / a,),
    "log2": (lambda d, a, y: d / (a * math.log(2)),),
    "log1p": (lambda d, a, y: d / (a + 1),),
    "sqrt": (lambda d, a, y: d / (2 * y),),
    "rsqrt": (lambda d, a, y: d * -0.5 * y**3,),
    "sin": (lambda d, a, y: d * apply("cos", a),),
    "cos": (lambda d, a, y: -d * apply("sin", a),),
    "tanh": (lambda d, a, y: d * (1 - y * y),),
    "erf": (lambda d, a, y: d * exp(-a * a) * (2 / math.pi**0.5),),
    "sigmoid": (lambda d, a, y: d * y * (1 - y),),
    "softplus": (lambda d, a, y: d * sigmoid(a),),
    "silu": (lambda d, a, y: d * sigmoid(a) * (1 + a * (1 - sigmoid(a))),),
    "gelu": (
        lambda d, a, y: (
            d * ((1 + erf(a * 0.5**0.5)) * 0.5 + a * exp(a * a * -0.5) * math.tau**-0.5)
        ),
    ),
    "gelu_tanh": (_gelu_tanh,),
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), (None,)),
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or"), (None, None)),
}
"""For each operand, from its tangent, the operands and the result, its part of the result's."""


class _Dual(NamedTuple):
    """A value, and its derivative times the gradient, or None if that is 0."""

    value: Traced
    tangent: Traced | None = None


def _applied(name: str, *operands: _Dual) -> _Dual:
    values = [each.value for each in operands]
    result, pairs = apply(name, *values), zip(_RULES[name], operands, strict=True)
    parts = [
        rule(x.tangent, *values, result) for rule, x in pairs if rule and x.tangent is not None
    ]
    return _Dual(result, sum(parts[1:], parts[0]) if parts else None)


@functools.lru_cache(maxsize=1024)
def derivative(text: str, operand: str) -> str:
    """The formula of an operand's gradient before it is summed, in the operands and `grad`."""

    def tangent(grad: Traced, *others: Traced) -> Any:
        pairs = zip(_ARGUMENTS[1:], others, strict=True)
        arguments = {name: _Dual(x, grad if name == operand else None) for name, x in pairs}
        operations = {name: functools.partial(_applied, name) for name in _RULES}

        def number(value: float) -> _Dual:
            return _Dual(Traced(grad.steps, ("number", value.hex())))

        found = formula.evaluate(formula.steps_of(_DIALECT, text), arguments, operations, number)
        return 0 if found.tangent is None else found.tangent

    return formula.trace(_DIALECT, tangent, _ARGUMENTS, "its operands")
