"""The operations of a formula, on a kernel's vectors. They treat NaN as torch does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from rocke import lang, parts
from rocke.ir import f32
from rocke.lang import Value, where


def _truth(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: function(a, b).to(a.dtype)


def _whole(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x: function(x) if x.dtype.kind == "float" else x


def _rsqrt(x: Value) -> Value:
    """The instruction takes a subnormal number for 0, so such a one is scaled up first."""
    if x.dtype != f32:
        return lang.rsqrt(x)
    is_small = x < 2.0**-126
    root = lang.rsqrt(where(is_small, x * 2.0**24, x))
    return where(is_small, root * 2.0**12, root)


def _pow(base: Value, exponent: Value) -> Value:
    """Integers are squared for each bit. Only 1 and -1 have a negative power that is not 0."""
    if base.dtype.kind == "float":
        return base**exponent

    def step(_: Value, state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        product, square, bits = state
        return where(bits & 1 != 0, product * square, product), square * square, bits >> 1

    product = lang.loop(base.dtype.bits - 1, step, (lang.const(1, base.type), base, exponent))[0]
    return where((exponent < 0) & (abs(base) != 1), 0, product)


OPERATIONS: Mapping[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: _truth(getattr(operator, name)) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": _truth(lambda a, b: (a != 0) & (b != 0)),
    "or": _truth(lambda a, b: (a != 0) | (b != 0)),
    "where": lambda condition, a, b: where(condition != 0, a, b),
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),
    "relu": lambda x: where(x < 0, 0, x),
    "pow": _pow,
    "rsqrt": _rsqrt,
    "round": _whole(lang.rint),
    **{name: _whole(getattr(lang, name)) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(lang, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2")},
    **{name: getattr(lang, name) for name in ("cos", "erf", "sigmoid", "sin", "sqrt", "tanh")},
    **{name: getattr(parts, name) for name in ("gelu", "gelu_tanh", "silu", "softplus")},
}
"""What each step of a formula does to values of one type."""
