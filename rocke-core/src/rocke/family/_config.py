"""A config: the choices with which a kernel is compiled. Its legal values are the tuning space."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

from rocke._errors import PluginError, choices
from rocke.expr import Condition, Expr, Term, where


class Choice:
    """One field of a `Config`. On the class it knows its values, and on an instance it is one."""

    def __init__(self, values: tuple[Any, ...], *, is_open: bool = False) -> None:
        """If it `is_open`, those are the values to tune, and any other constant is legal too."""
        if not values or not (is_open or len(set(map(type, values))) == 1):
            raise PluginError(f"a choice needs some values of one type, not {values!r}")
        self.values, self.is_open = values, is_open

    @overload
    def __get__(self, config: None, owner: type) -> Self: ...
    @overload
    def __get__(self, config: object, owner: type) -> Any: ...
    def __get__(self, config: object, owner: type) -> Any:
        return self if config is None else self.values[0]

    def at_least(self, size: Expr) -> Term:
        """The smallest of its values that is not below `size`, or else the largest."""
        chosen: Term
        chosen, *smaller = sorted(self.values, reverse=True)
        for value in smaller:
            chosen = where(size <= value, value, chosen)
        return chosen


def choice(*values: int | str) -> Choice:
    """Declares a field of a `Config` with these legal values. The first is the default."""
    return Choice(values)


class Config:
    """Subclass it with a `choice` for each field. A candidate gives it constants or expressions."""

    def __init__(self, **fields: Term) -> None:
        known = self.choices()
        for name, value in fields.items():
            if name not in known:
                kind = type(self).__name__
                raise PluginError(f"{kind} has no field {name!r}; {choices(name, known)}")
            if not isinstance(value, Expr) and not (
                known[name].is_open or value in known[name].values
            ):
                raise PluginError(f"{name} is {value!r}; {choices(value, known[name].values)}")
        vars(self).update(fields)

    def conditions(self) -> Iterable[Condition]:
        """A hook: what a problem must satisfy, where the kernels rely on more than they show."""
        return ()

    @classmethod
    def choices(cls) -> dict[str, Choice]:
        """Its fields by name, the inherited ones first."""
        members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        return {name: member for name, member in members if isinstance(member, Choice)}

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """What tuning tries, with the defaults first. A subclass may leave some out."""
        known = cls.choices()
        for values in itertools.product(*(each.values for each in known.values())):
            yield dict(zip(known, values, strict=True))

    @classmethod
    def meaning(cls, value: Any) -> Any:
        """What the kernel gets for a field's value. A subclass may let a word stand for more."""
        return value
