"""A kernel's constants: their defaults, what `tune` lists, and what a call gives."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocke._errors import ArgumentError, PluginError, choices
from rocke.family import Choice, Config
from rocke.family._specs import WAVES
from rocke.family._tracing import place_of

Fields = Mapping[str, Any]
"""A value for each constant, as a spec holds it."""

Tune = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]

_PLAIN = (int, float, bool, str)


def spelt(fields: Fields) -> list[str]:
    """As a call would give them."""
    return [f"{name}={str(value).strip('<>')}" for name, value in fields.items()]


class Constants:
    """Those of one function. A spec holds only numbers and text, so a word stands for all else.

    Attributes:
        names: The function's keyword-only parameters, and `waves`.
    """

    def __init__(self, function: Callable[..., Any], tune: Tune) -> None:
        self._place = place_of(function)
        self._words, self._meanings = dict[object, str](), dict[str, Any]()
        parameters = inspect.signature(function).parameters.values()
        own = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
        self.names, self._required = [*dict.fromkeys([*own, WAVES])], list(own)
        defaults = {name: x for name, x in own.items() if x is not inspect.Parameter.empty}
        self._space = [self.fields(defaults | dict(each)) for each in self._listed(tune)]

    def _listed(self, tune: Tune) -> Sequence[Fields]:
        lists = tune.values() if isinstance(tune, Mapping) else [None]
        if all(isinstance(each, list | tuple | range) and each for each in lists):
            tune = [dict(zip(tune, x, strict=True)) for x in itertools.product(*lists)]  # type: ignore
        if not isinstance(tune, list | tuple) or not all(isinstance(x, Mapping) for x in tune):
            raise PluginError(
                f"{self._place}: `tune` is a dict of lists or a list of dicts, not {tune!r:.80}"
            )
        for name in (name for each in tune for name in each if name not in self.names):
            remedy = choices(name, self.names)
            raise PluginError(f"{self._place}: `tune` has {name!r}, which follows no `*`; {remedy}")
        return tune or [{}]

    def fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {x: y if type(y) in _PLAIN else self._field(x, y) for x, y in values.items()}

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        try:
            key = type(value), value, repr(value) if isinstance(value, tuple) else None
            if known := self._words.get(key):
                return known
        except TypeError:
            raise ArgumentError(
                f"{self._place}: the constant {name} is a {type(value).__name__}, which could "
                "change; pass something hashable, such as a tuple"
            ) from None
        is_unnamed = " at 0x" in (text := getattr(value, "__name__", repr(value)))
        label = type(value).__name__ if is_unnamed else text
        words = (f"<{label}{n or ''}>" for n in itertools.count())
        word = next(x for x in words if self._meanings.setdefault(x, value) is value)
        return self._words.setdefault(key, word)

    def meaning(self, field: Any) -> Any:
        return self._meanings.get(field, field)

    def options(self, given: Fields) -> list[Fields]:
        """What there is to choose from, with a call's constants in place of the others."""
        every = [each | dict(given) for each in self._space]
        for name in (name for name in self._required for each in every if name not in each):
            raise ArgumentError(
                f"{self._place} needs the constant {name}; pass it, or give it a default"
            )
        names = [name for name in self.names if any(name in each for each in every)]
        whole = ({name: each.get(name, 0) for name in names} for each in every)
        return list({repr(each): each for each in whole}.values())

    def config(self, options: Sequence[Fields]) -> type[Config]:
        def space() -> Iterator[dict[str, Any]]:
            return map(dict, options)

        values = {x: tuple(dict.fromkeys(each[x] for each in options)) for x in options[0]}
        body: dict[str, Any] = {name: Choice(each, is_open=True) for name, each in values.items()}
        hooks = {"space": staticmethod(space), "meaning": staticmethod(self.meaning)}
        for name in body.keys() & {*hooks, "choices"}:
            raise PluginError(f"{self._place} cannot have a constant {name!r}; use another name")
        return type("Constants", (Config,), body | hooks)
