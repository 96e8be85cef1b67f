"""Reads a file of shapes as requests. Its columns are the fields of a family's request."""

from __future__ import annotations

import contextlib
import difflib
import re
import typing
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import attrs

from rocke._errors import ArgumentError, choices
from rocke._registry import registry
from rocke._shape import key_of, kind_of, shape_fields
from rocke._tuning._rows import Row, column_name, find_rows, read_text
from rocke.plugin import Family, Request

MAX_SHAPES = 2000

_BLANK = ("", "none", "null", "na", "n/a", "nan", "-")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\u2019\s_])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})(e[+-]?\d{1,2})?", re.IGNORECASE)


def read_shapes(
    path: Path,
    *,
    family: str | None = None,
    arch: str | None = None,
    defaults: Mapping[str, str] | None = None,
    note: Callable[[str], None],
) -> list[Request]:
    """The distinct ones, in order.

    Args:
        family: Of the rows that name none. Rows that name another are left out.
        arch: It replaces the rows' own.
        defaults: Values for the columns that a row lacks, or leaves blank.
        note: It is told once of each thing that is passed over.
    """
    reader = _Reader(family, arch, defaults or {}, lambda text: note(f"{path}: {text}"))
    try:
        return reader.read(read_text(path))
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


class _Columns:
    """A family's fields, by the names of their columns."""

    def __init__(self, family: Family) -> None:
        self.family, hints = family, typing.get_type_hints(family.request)
        fields = list(shape_fields(family.request))
        self.aliases = {column_name(field.alias): field.alias for field in fields}
        self.kinds = {column_name(field.alias): kind_of(hints[field.name]) for field in fields}
        self.required = [column_name(f.alias) for f in fields if f.default is attrs.NOTHING]

    def __str__(self) -> str:
        return f"{self.family.name} needs {', '.join(map(self.aliases.__getitem__, self.required))}"


class _Reader:
    def __init__(
        self,
        family: str | None,
        arch: str | None,
        defaults: Mapping[str, str],
        note: Callable[[str], None],
    ) -> None:
        installed = [registry().get("families", family, "family")] if family else None
        self._families = {f.name: _Columns(f) for f in installed or registry().all("families")}
        self._is_filtered, self._arch, self._tell = bool(family), arch, note
        self._defaults = {column_name(name): value for name, value in defaults.items()}
        self._known = {name for each in self._families.values() for name in each.aliases}
        self._noted: set[str] = set()
        self._headers: set[tuple[str, ...]] = set()
        for name in sorted(self._defaults.keys() - self._known):
            remedy = choices(name, sorted(self._known))
            raise ArgumentError(f"no request has the field {name!r}; {remedy}")

    def read(self, text: str) -> list[Request]:
        needs = "; ".join(map(str, self._families.values()))
        if (rows := find_rows(text, self._is_header, self._note)) is None:
            raise ArgumentError(f"it has neither JSON nor a header with a shape's columns: {needs}")
        seen: set[str] = set()
        shapes: dict[object, Request] = {}
        for row in rows:
            try:
                self._check_header(tuple(name for name, _ in row.cells))
                cells = {n: v for n, v in row.cells if n in self._known or n in ("family", "arch")}
                if (text := repr(cells)) not in seen and (request := self._request(row, cells)):
                    shapes.setdefault((type(request), request.arch, repr(key_of(request))), request)
            except ArgumentError as error:
                raise ArgumentError(f"line {row.line}: {error}") from None
            seen.add(text)
            if len(shapes) > MAX_SHAPES:
                raise ArgumentError(f"it has over {MAX_SHAPES} distinct shapes; split it")
        if not shapes:
            raise ArgumentError(f"it has no shapes: {needs}")
        return list(shapes.values())

    def _note(self, text: str) -> None:
        if text not in self._noted and len(self._noted) < 20:
            self._noted.add(text)
            self._tell(text)

    def _fitting(self, names: Collection[str]) -> list[_Columns]:
        return [
            each
            for each in self._families.values()
            if each.aliases.keys() & names and {*names, *self._defaults} >= {*each.required}
        ]

    def _is_header(self, names: Collection[str]) -> bool:
        return bool(self._fitting(names))

    def _check_header(self, names: tuple[str, ...]) -> None:
        """A misspelt column would leave its field at the default, and tune another shape."""
        if names in self._headers:
            return
        self._headers.add(names)
        own = {name for each in self._fitting(names) for name in each.aliases}
        for name in names:
            if name in own and names.count(name) > 1:
                raise ArgumentError(f"there are two columns {name!r}; remove one")
            if own and name not in self._known and name not in ("family", "arch"):
                if near := difflib.get_close_matches(name[:99], own - {*names}, 1, cutoff=0.8):
                    raise ArgumentError(
                        f"no field is called {name!r}; did you mean {near[0]!r}? Rename the column"
                    )
                self._note(f"the column {name[:60]!r} is no field, and is passed over")

    def _request(self, row: Row, cells: Mapping[str, Any]) -> Request | None:
        given = {n: v for n, v in cells.items() if str(v).strip().lower() not in _BLANK}
        if not (columns := self._family_of(row, cells, given)):
            return None
        arch = self._arch or (str(given["arch"]) if "arch" in given else None)
        for name in given.keys() - {"family", "arch", *columns.aliases}:
            self._note(f"{columns.family.name} has no field {name!r}, which is passed over")
        given = self._defaults | given
        if missing := [columns.aliases[name] for name in columns.required if name not in given]:
            raise ArgumentError(f"it has no value for {', '.join(missing)}")
        fields = {
            alias: _value(alias, given[name], columns.kinds[name], row.separator)
            for name, alias in columns.aliases.items()
            if name in given
        }
        make: Callable[..., Request] = columns.family.request
        try:
            return make(**fields, arch=arch)
        except ArgumentError:
            lower = {name: v.lower() if isinstance(v, str) else v for name, v in fields.items()}
            with contextlib.suppress(ArgumentError):
                return make(**lower, arch=arch)
            raise

    def _family_of(
        self, row: Row, cells: Mapping[str, Any], given: Mapping[str, Any]
    ) -> _Columns | None:
        if not given:
            self._note(f"line {row.line} has no shape, and is passed over")
            return None
        if "family" in given:
            names = {each.lower(): each for each in self._families}
            if (name := str(given["family"]).strip().lower()) in names:
                return self._families[names[name]]
            if not self._is_filtered:
                raise ArgumentError(f"unknown family {name[:60]!r}; {choices(name, names)}")
            self._note(f"the shapes of {name[:60]!r} are passed over")
            return None
        fitting = self._fitting(given) or self._fitting(cells)
        if len(fitting) > 1:
            both = " and ".join(each.family.name for each in fitting)
            raise ArgumentError(f"it could be a shape of {both}; pass --family")
        required = {name for each in self._families.values() for name in each.required}
        if not fitting and not row.separator and len(given.keys() & required) < 2:
            self._note(f"line {row.line} has no shape, and is passed over")  # another event
            return None
        if not fitting:
            needs = "; ".join(map(str, self._families.values()))
            raise ArgumentError(f"it has too few fields for a shape: {needs}")
        return fitting[0]


def _value(name: str, given: Any, kind: type, separator: str) -> object:
    text = str(given).strip()
    if kind is str and isinstance(given, str | int | float):
        return text
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    text = text.replace("\u2212", "-")
    if kind in (int, float) and type(given) in (int, float):
        if kind is float or isinstance(given, int) or given.is_integer():
            return kind(given)
    elif kind is float and _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    elif kind is int and (number := _integer(name, text, separator)) is not None:
        return number
    wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
    raise ArgumentError(f"{name} is {given!r:.40}; write {wanted}")


def _integer(name: str, text: str, separator: str) -> int | None:
    """With its thousands marked, or with a fraction of zeros."""
    if (grouped := _GROUPED.fullmatch(text)) and len(text) < 30:
        digits, mark = text.replace(grouped[1], ""), grouped[1]
        could_be_fraction = mark == "." or (mark == "," != separator)
        if could_be_fraction and text.partition(mark)[2] == "000":
            raise ArgumentError(
                f"{name} is {text}, which may mean {digits[:-3]} or {digits}; write one of them"
            )
        return int(digits)
    if both := re.fullmatch(r"([1-9]\d{0,2}([,.\s])\d{3}(?:\2\d{3}){0,8})[.,]0+", text):
        return int(both[1].replace(both[2], ""))
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    if int(number.as_tuple().exponent) > 0:
        raise ArgumentError(f"{name} is {text}, which may be rounded; write all its digits")
    return int(number) if number == int(number) else None
