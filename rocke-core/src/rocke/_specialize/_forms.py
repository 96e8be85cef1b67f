"""Decides what to specialise on, and when compiling is worth its cost.

A call's *form* is all of its values but the numbers that have been seen to vary. So a head size or
an alignment stays a constant for as long as a process uses only one. Of a number that varies, the
form has the type, and whether it is 0.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from attrs import Factory, define

from rocke._fork import no_fork

_MEETINGS = 3
"""A form is compiled when it has been met so often. That costs several interpretations."""
_MAX_FORMS = 256

T = TypeVar("T")


def _getter(places: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    if not places:
        return lambda values: ()
    (only,) = places
    return lambda values: (values[only],)


@define(eq=False)
class Form(Generic[T]):
    """`compiled` is its owner's to fill, once it `is_due`. `varying` has its variables' places."""

    varying: Sequence[Any]
    meetings: int = 0
    compiled: list[T] = Factory(list)

    @property
    def is_due(self) -> bool:
        return self.meetings >= _MEETINGS


class Forms(Generic[T]):
    """The forms of calls that have values at the same places: keys, or a sequence's indices."""

    def __init__(self, places: Sequence[Any]) -> None:
        self._places = places
        self._seen: dict[Any, int | float] = {}
        self._vary(())

    def _vary(self, varying: Sequence[Any]) -> None:
        fixed = [place for place in self._places if place not in varying]
        forms: dict[Hashable, Form[T]] = {}
        # One assignment, so that another thread sees all of the change or none of it.
        self._state = _getter(fixed), _getter(varying), varying, forms

    def find(self, values: Any) -> tuple[Form[T] | None, tuple[Any, ...]]:
        """The form of these values if it has been met, and its variables' values."""
        get_fixed, get_varying, _, forms = self._state
        given = get_varying(values)
        return forms.get((get_fixed(values), *map(type, given), *map(bool, given))), given

    def meet(self, values: Any) -> Form[T]:
        """Count a call that no compiled function served."""
        numbers = {p: values[p] for p in self._places if type(values[p]) in (int, float)}
        changed = {p for p, value in numbers.items() if self._seen.setdefault(p, value) != value}
        if not changed <= set(varying := self._state[2]):
            self._vary([place for place in self._places if place in changed or place in varying])
        get_fixed, get_varying, varying, forms = self._state
        if len(forms) >= _MAX_FORMS:
            forms.clear()
        given = get_varying(values)
        key = get_fixed(values), *map(type, given), *map(bool, given)
        form = forms.setdefault(key, Form(varying))
        form.meetings += 1
        return form


Build = Callable[[Mapping[str, Any], Sequence[str]], Callable[..., T | None]]
"""From some fields and the names of those that vary, a function of these. It may give None."""


class Specialized(Generic[T]):
    """A function of named fields, which is compiled for each form that it meets often."""

    def __init__(self, build: Build[T]) -> None:
        self._build = build
        self._forms: dict[tuple[str, ...], Forms[Callable[..., T | None]]] = {}

    def __call__(self, fields: Mapping[str, Any]) -> T | None:
        """None means that the caller must interpret."""
        try:
            forms = self._forms.get(names := tuple(fields)) or self._add(names)
            form, values = forms.find(fields)
            if not (form and form.compiled):
                if not (form := forms.meet(fields)).is_due:
                    return None
                self._compile(form, fields)
                values = _getter(form.varying)(fields)
            return form.compiled[0](*values)
        except Exception:  # whatever went wrong, the interpreter will meet it too, and word it
            return None

    def _add(self, names: tuple[str, ...]) -> Forms[Any]:
        if len(self._forms) >= _MAX_FORMS:
            self._forms.clear()
        return self._forms.setdefault(names, Forms(names))

    @no_fork()
    def _compile(self, form: Form[Any], fields: Mapping[str, Any]) -> None:
        try:
            form.compiled.append(self._build(fields, form.varying))
        finally:
            form.compiled.append(lambda *_: None)  # so that a failure is not repeated
