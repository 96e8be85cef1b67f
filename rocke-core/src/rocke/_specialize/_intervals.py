"""Bounds on a rule's value, where each variable takes every value of a range.

An `Interval` holds every value that its node can take, and may hold more. It says which variables
are to blame for its width, so that a search can split those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rocke._errors import ArgumentError
from rocke._specialize._graph import Node
from rocke.expr import _apply

Blame = frozenset[tuple[Node, int]]
"""Variables, each with a prime by whose remainders to split it; or 1 to split it by size; or 0 if
no operation has asked for either yet."""

_PRIMES = (2, 3, 5, 7)
_POWER_SLACK = 1e-12
"""Unlike the other operations, the C library's `pow` need not be monotonic in its last bit."""


class Interval(NamedTuple):
    """The integers `low`, `low + step` and so on, up to `high`; or with no step, all numbers."""

    low: Any
    high: Any
    step: int
    blame: Blame


class UnboundedError(Exception):
    """A node may fail somewhere in the ranges, or may be one of several values that are text."""

    def __init__(self, blame: Blame) -> None:
        self.blame = blame


class Intervals:
    """Evaluates nodes over one range for each variable. A value is a constant or an `Interval`."""

    def __init__(self, ranges: Mapping[Node, range], wider: Intervals | None = None) -> None:
        """What is constant over `wider` ranges, which hold these, is not evaluated again."""
        self.ranges = ranges
        self._constants: dict[Node, Any] = dict(wider._constants) if wider else {}
        self._intervals: dict[Node, Interval] = {}

    def of(self, node: Node) -> Any:
        if node in self._constants:
            return self._constants[node]
        if known := self._intervals.get(node):
            return known
        match node.operator, node.operands:
            case "constant", _:
                return node.value
            case "variable", _:
                own = self.ranges[node]
                value = _between(own[0], own[-1], own.step, frozenset({(node, 0)}))
            case "settled", (same,):
                value = self.of(same)
            case "where", (condition, a, b):
                if type(holds := self.truth(condition)) is bool:
                    value = self.of(a if holds else b)
                else:
                    value = self._either(a, b, _asking(holds.blame, 1))
            case name, (a, b) if name not in ("call", "tuple"):
                value = _binary(name, self.of(a), self.of(b))
            case _:
                raise UnboundedError(frozenset())
        (self._intervals if type(value) is Interval else self._constants)[node] = value
        return value

    def truth(self, node: Node) -> Any:
        """True, False, or an `Interval` if it may be either."""
        if type(value := self.of(node)) is not Interval:
            return bool(value)
        return value if value.low <= 0 <= value.high else True

    def _either(self, first: Node, second: Node, blame: Blame) -> Any:
        """Only the condition is blamed. Once that is decided, its arm has its own blame."""
        try:
            x, y = self.of(first), self.of(second)
            if type(x) is type(y) is not Interval and x == y:
                return x
            a, b = _as_interval(x), _as_interval(y)
        except UnboundedError:
            raise UnboundedError(blame) from None
        step = math.gcd(a.step, b.step, a.low - b.low) if _are_whole(a, b) else 0
        return _between(min(a.low, b.low), max(a.high, b.high), step, blame)


def _between(low: Any, high: Any, step: int, blame: Blame) -> Any:
    return low if low == high else Interval(low, high, step, blame)


def _as_interval(value: Any) -> Interval:
    if type(value) is Interval:
        return value
    if not (isinstance(value, int) or (type(value) is float and math.isfinite(value))):
        raise UnboundedError(frozenset())
    return Interval(value, value, 0, frozenset())


def _are_whole(*intervals: Interval) -> bool:
    return all(x.step or (x.low == x.high and isinstance(x.low, int)) for x in intervals)


def _binary(name: str, x: Any, y: Any) -> Any:
    if type(x) is not Interval and type(y) is not Interval:
        try:
            return _apply(name, x, y)
        except (ArgumentError, TypeError):
            raise UnboundedError(frozenset()) from None
    if name in ("==", "!=") and not all(isinstance(z, Interval | int | float) for z in (x, y)):
        return name == "!="
    a, b = _as_interval(x), _as_interval(y)
    blame, is_whole = a.blame | b.blame, _are_whole(a, b)
    step = math.gcd(a.step, b.step) if is_whole else 0
    match name:
        case "+":
            return _between(a.low + b.low, a.high + b.high, step, blame)
        case "-":
            return _between(a.low - b.high, a.high - b.low, step, blame)
        case "*":
            corners = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
            step = step and math.gcd(a.low * b.step, b.low * a.step, a.step * b.step)
            return _between(min(corners), max(corners), step, blame)
        case "<" | "<=":
            always, ever = _apply(name, a.high, b.low), _apply(name, a.low, b.high)
            return _between(always, ever, 1, blame)
        case "==" | "!=":
            is_apart = a.high < b.low or b.high < a.low or (step and (a.low - b.low) % step)
            return name == "!=" if is_apart else Interval(False, True, 1, blame)
        case "min" | "max":
            if a.high <= b.low or b.high <= a.low:
                return x if (a.high <= b.low) == (name == "min") else y
            pick, step = min if name == "min" else max, step and math.gcd(step, a.low - b.low)
            return _between(pick(a.low, b.low), pick(a.high, b.high), step, blame)
        case "**" if b.low == b.high and (a.low > 0 or a.low == 0 < b.low):
            low, high = sorted(_binary(name, base, b.low) for base in (a.low, a.high))
            return Interval(low * (1 - _POWER_SLACK), high * (1 + _POWER_SLACK), 0, blame)
        case "//" if is_whole and not b.low <= 0 <= b.high:
            corners = a.low // b.low, a.low // b.high, a.high // b.low, a.high // b.high
            is_even = b.low == b.high and a.step % b.low == 0
            return _between(
                min(corners), max(corners), abs(a.step // b.low) if is_even else 1, blame
            )
        case "%" if is_whole and b.low > 0:
            return _remainder(a, b)
        case "gcd" if is_whole:
            return _common_divisor(*((b, a) if a.low == a.high else (a, b)))
    raise UnboundedError(blame)


def _remainder(a: Interval, b: Interval) -> Any:
    if b.step:
        return _between(0, b.high - 1, 1, a.blame | b.blame)
    if a.low // b.low == a.high // b.low:
        return Interval(a.low % b.low, a.high % b.low, a.step, a.blame)
    step = math.gcd(a.step, b.low)
    least = a.low % step
    return _between(least, least + b.low - step, step, _by_residue(a.blame, b.low // step))


def _common_divisor(a: Interval, b: Interval) -> Any:
    """Of two that are not both constant. If one is, that is `b`."""
    shared = math.gcd(a.low, a.step, b.low, b.step)
    if not (b.step or b.low) and a.low >= 0:
        return a
    if b.step or not b.low:
        sizes = [max(-x.low, x.high) for x in (a, b)]
        most = min((n for n, x in zip(sizes, (a, b), strict=True) if x.low > 0), default=max(sizes))
        return _between(shared * (max(a.low, b.low) > 0), most, shared, a.blame | b.blame)
    # A prime that divides the step more often than it does `a.low` divides no value more often.
    rest = abs(b.low) // shared
    while (common := math.gcd(rest, a.step // shared)) > 1:
        rest //= common
    return _between(shared, shared * rest, shared, _by_residue(a.blame, rest))


def _by_residue(blame: Blame, modulus: int) -> Blame:
    return _asking(blame, next((each for each in _PRIMES if modulus % each == 0), 1))


def _asking(blame: Blame, way: int) -> Blame:
    return frozenset((variable, own or way) for variable, own in blame)
