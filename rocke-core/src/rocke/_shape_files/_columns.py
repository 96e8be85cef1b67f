"""Decides what a file's columns state: which family's shapes, and in which format."""

from __future__ import annotations

import contextlib
import difflib
import functools
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from rocke._dispatch._shapes import hidden_inputs, kind_of, shape_fields
from rocke._dtypes import dtype_name
from rocke._errors import ArgumentError
from rocke._shape_files._rows import column_name
from rocke.plugin import Family
from rocke.plugin._shape_format import ShapeFormat

_OF_ANY_FAMILY = ("family", "arch")


class Fields:
    """A family's fields, by the names of their columns."""

    def __init__(self, family: Family) -> None:
        self.family, hints = family, typing.get_type_hints(family.request)
        fields = list(shape_fields(family.request))
        self.aliases = {column_name(field.alias): field.alias for field in fields}
        self.kinds = {column_name(field.alias): kind_of(hints[field.name]) for field in fields}
        self.defaults = {column_name(field.alias): field.default for field in fields}
        self.required = [name for name, value in self.defaults.items() if value is attrs.NOTHING]
        self.hidden = {column_name(name): each for name, each in hidden_inputs(family).items()}
        self.formats: list[ShapeFormat] = list(getattr(family, "shape_formats", tuple)())

    def __str__(self) -> str:
        return f"{self.family.name} needs {', '.join(map(self.aliases.__getitem__, self.required))}"

    def yields_to(self, other: Fields, names: Collection[str]) -> bool:
        """`X_backward` has the fields of `X`, and a row that could be either is for `X`."""
        is_variant = self.family.name.startswith(f"{other.family.name}_")
        return is_variant and all(name in other.aliases for name in self.aliases.keys() & names)


class Reading(NamedTuple):
    """What is made of some columns. `unread` are labels and notes, or other families' fields."""

    format: ShapeFormat | None
    unread: frozenset[str]


class Columns:
    """Of one file. `defaults` are the columns that the user gave values for."""

    def __init__(
        self,
        families: Iterable[Family],
        defaults: Collection[str],
        file_name: str,
        note: Callable[[str], None],
    ) -> None:
        self.families = {family.name.lower(): Fields(family) for family in families}
        self.known = {name for each in self.families.values() for name in each.aliases}
        self._defaults, self._file_name, self._note = defaults, file_name, note
        self.fitting = functools.lru_cache(maxsize=1024)(self._fitting)
        self.reading = functools.lru_cache(maxsize=1024)(self._reading)

    def __str__(self) -> str:
        return "; ".join(map(str, self.families.values()))

    def is_header(self, names: Collection[str]) -> bool:
        return bool(self.fitting(tuple(names)))

    def is_read(self, name: str) -> bool:
        formats = (x for each in self.families.values() for x in each.formats)
        return name in (*self.known, *_OF_ANY_FAMILY) or any(name in x.columns for x in formats)

    def _fitting(self, names: tuple[str, ...]) -> list[Fields]:
        """The families whose required fields are among these."""
        fitting = [
            each
            for each in self.families.values()
            if each.aliases.keys() & names and {*names, *self._defaults} >= {*each.required}
        ]
        return [each for each in fitting if not any(each.yields_to(x, names) for x in fitting)]

    def _reading(self, fields: Fields, names: tuple[str, ...]) -> Reading:
        """A column that is passed over by mistake would leave a field at its default."""
        format = next((x for x in fields.formats if x.matches(names, self._file_name)), None)
        read = {
            *fields.aliases,
            *fields.hidden,
            *_OF_ANY_FAMILY,
            *(format.columns if format else ()),
        }
        for name in sorted(read.intersection(names)):
            if names.count(name) > 1:
                raise ArgumentError(f"there are two columns {name!r}; remove one")
        unread = frozenset(names) - read - {*(format.ignored if format else ())}
        for name in (name for name in names if name in unread and name not in self.known):
            if near := _resembled(name, sorted(fields.aliases.keys() - {*names}), self._defaults):
                raise ArgumentError(
                    f"no field is called {name[:60]!r}; did you mean {near!r}? Rename the column"
                )
            if name:
                self._note(f"the column {name[:60]!r} is no field, and is passed over")
        return Reading(format, unread)

    def check_unread(self, fields: Fields, cells: Mapping[str, Any], *, has_dtype: bool) -> None:
        """Of the cells that are not blank, and that `fields` has no place for."""
        for name, cell in cells.items():
            if ("type" in name or not has_dtype) and _is_dtype(str(cell)):
                own = ", ".join(x for x in fields.aliases.values() if "dtype" in x) or "a field"
                raise ArgumentError(
                    f"the column {name[:60]!r} holds the type {cell}, but is no field of "
                    f"{fields.family.name}; rename it to {own}, or remove it"
                )
            if name not in self.known:
                continue
            for other in self.families.values():
                is_alike = other.required == fields.required and name in other.aliases
                if is_alike and str(cell).lower() != str(other.defaults[name]).lower():
                    raise ArgumentError(
                        f"{fields.family.name} has no field {name!r}, which {other.family.name} "
                        "has; leave the cell blank, or change the family"
                    )
            self._note(f"{fields.family.name} has no field {name!r}, which is passed over")


def _resembled(name: str, absent: list[str], defaults: Collection[str]) -> str | None:
    """The field that `name` misspells, or has among its words, as `batch_size` has `batch`."""
    within = [x for x in absent if len(x) > 3 and f"_{x}_" in f"_{name}_" and x not in defaults]
    return next(iter(difflib.get_close_matches(name[:99], absent, 1, cutoff=0.8) or within), None)


@functools.lru_cache(maxsize=1024)
def _is_dtype(text: str) -> bool:
    if text[:1].isalpha() and len(text) < 30:
        with contextlib.suppress(ArgumentError):
            return bool(dtype_name(text))
    return False
