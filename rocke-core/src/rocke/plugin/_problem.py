"""A request as data: the fields that a caller sets, and the facts that follow from them.

A bundle carries this, so a program without Python states a problem as a Python user would.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, frozen

from rocke._errors import ArgumentError
from rocke.expr import Condition, Term, evaluate


@frozen(eq=False)
class Input:
    """A field that the caller may set, or must if it has no default.

    Attributes:
        kind: `int`, `float` or `str`. A truth value is an int.
        least, most: Of an int.
        words: What a str may be, if not anything.
        items: The str is a list such as `"a,b:x"`, of these names, each with one of its kinds or
            by default the first. `field("NAME.a")` is that kind, or `""` if `a` is not listed.
    """

    name: str
    kind: type = int
    default: Term | None = None
    least: int = -(2**63)
    most: int = 2**63 - 1
    words: tuple[str, ...] = ()
    items: Mapping[str, Sequence[str]] = Factory(dict)


@frozen(eq=False)
class Fact:
    """One that follows from those before it. It may replace one of them."""

    name: str
    value: Term


@frozen(eq=False)
class Problem:
    """Steps that run in order.

    The inputs' limits and the conditions are checked for callers in C. A request checks itself.

    Attributes:
        alignments: By array, the bytes that must divide its address.
    """

    steps: Sequence[Input | Fact | Condition]
    alignments: Mapping[str, Term] = Factory(dict)

    def facts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """For valid fields, of which None means the default. Lists are sorted, with their kinds."""
        return self._facts(fields, is_checked=False)

    def checked_facts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """`facts`, but the first condition that fails is an `ArgumentError`."""
        return self._facts(fields, is_checked=True)

    def _facts(self, fields: Mapping[str, Any], *, is_checked: bool) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for step in self.steps:
            if isinstance(step, Condition):
                if is_checked and (reason := step.failure(facts)):
                    raise ArgumentError(reason)
            elif isinstance(step, Fact):
                facts[step.name] = evaluate(step.value, facts)
            else:
                value = fields.get(step.name)
                if value is None and step.default is not None:
                    value = evaluate(step.default, facts)
                facts[step.name] = value
                if step.items:
                    listed = dict(item.partition(":")[::2] for item in str(value).split(","))
                    facts |= {f"{step.name}.{name}": listed.get(name, "") for name in step.items}
        return facts
