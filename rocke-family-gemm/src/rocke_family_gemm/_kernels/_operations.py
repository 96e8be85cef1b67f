"""The operations of an epilogue's formula, on vectors of fp32. They treat NaN as torch does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from rocke.ir import f32
from rocke.lang import Value, erf, exp, log, sigmoid, sqrt, tanh, where
from rocke.parts import ACTIVATIONS


def _truth(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*operands).to(f32)


OPERATIONS: Mapping[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: _truth(getattr(operator, name)) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": _truth(lambda a, b: (a != 0) & (b != 0)),
    "or": _truth(lambda a, b: (a != 0) | (b != 0)),
    "where": lambda condition, a, b: where(condition != 0, a, b),
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),
    "sqrt": sqrt,
    "log": log,
    "exp": exp,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": sigmoid,
    **ACTIVATIONS,
}
