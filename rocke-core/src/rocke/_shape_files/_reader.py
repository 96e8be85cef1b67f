"""Reads a file of shapes as requests. Its columns are a family's fields, or a format's."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rocke._dispatch._shapes import key_of, make_request
from rocke._errors import ArgumentError, UnsupportedError, choices
from rocke._registry import registry
from rocke._runtime._devices import get_target
from rocke._shape_files._columns import Columns, Fields
from rocke._shape_files._rows import Row, Table, column_name, json_rows, read_text
from rocke._shape_files._values import is_blank, read_value
from rocke.plugin import Request
from rocke.plugin._shape_format import ShapeFile, ShapeFormat, Values

MAX_SHAPES = 100_000

_MOST_TOLD = 20
"""Notes, or reasons for skipping rows."""
_LINES_TOLD = 5


def read_shapes(
    path: Path,
    *,
    family: str | None = None,
    arch: str | None = None,
    defaults: Mapping[str, str] | None = None,
    note: Callable[[str], None],
    skipped: dict[int, str] | None = None,
    keeps_hidden: bool = False,
) -> list[Request]:
    """The distinct requests in a file of shapes, in order.

    Args:
        family: Of the rows that name none. Rows that name another are left out.
        arch: It replaces the rows' own.
        defaults: Values for the columns that a row lacks, or leaves blank.
        note: It is told once of each thing that is passed over or skipped.
        skipped: It gets the reason, by line, for each row of another tool's that no request states.
        keeps_hidden: Read the columns that say where a call's arrays lay, such as `alignment`.
    """
    notes: dict[str, None] = {}
    skipped = {} if skipped is None else skipped
    try:
        file = ShapeFile(
            name=path.name,
            text=read_text(path),
            arch=arch,
            defaults={column_name(name): value for name, value in (defaults or {}).items()},
            note=notes.setdefault,
        )
        return _Reader(file, family, skipped, keeps_hidden).read()
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    finally:
        for text in (*_first(list(notes), "notes"), *_first(_by_reason(skipped), "reasons")):
            note(f"{path}: {text}")


def _first(texts: list[str], noun: str) -> list[str]:
    more = len(texts) - _MOST_TOLD
    return texts[:_MOST_TOLD] + [f"and {more} more such {noun}"] * (more > 0)


def _by_reason(skipped: Mapping[int, str]) -> list[str]:
    lines: dict[str, list[int]] = {}
    for line, reason in skipped.items():
        lines.setdefault(reason, []).append(line)

    def subject(own: list[int]) -> str:
        first, more = ", ".join(map(str, own[:_LINES_TOLD])), len(own) - _LINES_TOLD
        if len(own) == 1:
            return f"line {first} is"
        return f"lines {first} and {more} more are" if more > 0 else f"lines {first} are"

    return [f"{subject(own)} skipped: {reason}" for reason, own in lines.items()]


class _Distinct:
    """Requests that differ in their facts. Those are slow to derive, so sizes are tried first."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._first: dict[object, Request] = {}
        self._keys: dict[object, set[str]] = {}

    def add(self, fields: Fields, request: Request) -> None:
        required = (getattr(request, fields.aliases[name], None) for name in fields.required)
        hidden = getattr(request, "_placement", ())
        sizes = (fields, request.arch, hidden, *required)
        if (first := self._first.setdefault(sizes, request)) is not request:
            if first == request:
                return
            if sizes not in self._keys:
                self._keys[sizes] = {repr(key_of(first))}
            if (key := repr(key_of(request))) in self._keys[sizes]:
                return
            self._keys[sizes].add(key)
        self.requests.append(request)


class _Reader:
    def __init__(
        self, file: ShapeFile, family: str | None, skipped: dict[int, str], keeps_hidden: bool
    ) -> None:
        plugins = registry()
        families = (
            [plugins.get("families", family, "family")] if family else plugins.all("families")
        )
        self._columns = Columns(families, file.defaults, file.name, file.note)
        self._file, self._is_filtered, self._skipped = file, bool(family), skipped
        self._translators: dict[str, Callable[[Values], Values]] = {}
        self._shapes = _Distinct()
        self._is_log, self._keeps_hidden = False, keeps_hidden
        for name in sorted(file.defaults.keys() - self._columns.known):
            remedy = choices(name, sorted(self._columns.known))
            raise ArgumentError(f"no request has the field {name!r}; {remedy}")

    def read(self) -> list[Request]:
        seen: dict[str, str | None] = {}
        for row in self._rows():
            if (text := repr(row[1:])) not in seen:
                seen[text] = self._add(row)
            if reason := seen[text]:
                self._skipped[row.line] = reason
            if len(self._shapes.requests) > MAX_SHAPES:
                raise ArgumentError(f"it has over {MAX_SHAPES} distinct shapes; split it")
        if self._skipped and not self._shapes.requests:
            raise ArgumentError("it has no shapes but those that are skipped")
        if not self._shapes.requests:
            raise ArgumentError(f"it has no shapes: {self._columns}")
        return self._shapes.requests

    def _rows(self) -> Iterator[Row]:
        file, columns = self._file, self._columns
        table = Table(file.text, columns.is_header, columns.is_read, columns.families, file.note)
        for format in (x for fields in columns.families.values() for x in fields.formats):
            found = iter(format.scan(file.text) if format.scan else ())
            if not (first := next(found, None)):
                continue
            if not self._has_own_shapes(table, format):
                self._is_log = True
                return self._scanned(itertools.chain([first], found))
            file.note(
                f"what it quotes of {format.name}, from line {first[0]} on, is passed over; to "
                "tune that too, put it in a file of its own"
            )
        if table.header:
            return table.rows()
        objects = json_rows(file.text, file.note)
        if row := next(objects, None):
            return itertools.chain([row], objects)
        raise ArgumentError(
            f"it has neither JSON nor a header with a shape's columns: {columns}. "
            "A header has one kind of separator. If it is a workbook, save it as CSV"
        )

    def _has_own_shapes(self, table: Table, format: ShapeFormat) -> bool:
        """Then a line of another tool's is a title or a note."""
        if table.header:
            return not format.matches(table.header.names, "")
        with contextlib.suppress(ArgumentError):  # a log's other text need not be JSON
            rows = json_rows(self._file.text, lambda _: None)
            return any(self._columns.is_header(row.names) for row in rows)
        return False

    def _scanned(self, found: Iterator[tuple[int, Mapping[str, str] | str]]) -> Iterator[Row]:
        for line, cells in found:
            if isinstance(cells, str):
                self._skipped[line] = cells
            else:
                yield Row(line, tuple(map(column_name, cells)), list(cells.values()))

    def _add(self, row: Row) -> str | None:
        """Returns the reason, if the row is skipped. Nobody can mend a line of a program's log."""
        try:
            given = {n: x for n, x in zip(row.names, row.cells, strict=False) if not is_blank(x)}
            if fields := self._family_of(row, given):
                self._shapes.add(fields, self._request(row, fields, given))
        except UnsupportedError as error:
            return str(error)
        except ArgumentError as error:
            if self._is_log:
                return str(error)
            raise ArgumentError(f"line {row.line}: {error}") from None
        return None

    def _family_of(self, row: Row, given: Values) -> Fields | None:
        columns = self._columns
        if "family" in given:
            if (name := str(given["family"]).strip().lower()) in columns.families:
                return columns.families[name]
            if not self._is_filtered:
                remedy = choices(name, columns.families)
                raise ArgumentError(f"unknown family {name[:60]!r}; {remedy}")
            self._file.note(f"the shapes of {name[:60]!r} are passed over")
            return None
        fitting = columns.fitting(tuple(given)) or columns.fitting(row.names)
        if len(fitting) > 1:
            both = " and ".join(each.family.name for each in fitting)
            raise ArgumentError(f"it could be a shape of {both}; pass --family")
        if fitting and not columns.known.isdisjoint(given):
            return fitting[0]
        required = {name for each in columns.families.values() for name in each.required}
        if self._is_log or len(given.keys() & required) >= 2:
            raise ArgumentError(f"it has too few fields for a shape: {columns}")
        self._file.note(f"line {row.line} has no shape, and is passed over")  # another event
        return None

    def _request(self, row: Row, fields: Fields, given: Values) -> Request:
        format, unread = self._columns.reading(fields, row.names)
        available = given.keys() | self._file.defaults.keys()
        passed_over = {name: x for name, x in given.items() if name in unread}
        self._columns.check_unread(fields, passed_over, has_dtype="dtype" in available)
        theirs = format.columns if format else {}
        stated = {
            alias: read_value(alias, given[name], fields.kinds[name], row.separator)
            for name, alias in fields.aliases.items()
            if name in given and name not in theirs
        }
        for name in sorted(given.keys() & fields.hidden.keys() - theirs.keys()):
            if self._keeps_hidden and not format:
                own = fields.hidden[name]
                stated[own.name] = read_value(own.name, given[name], own.kind, row.separator)
            else:
                self._file.note(f"the column {name!r} is no field, and is passed over")
        if "arch" in given and "arch" not in theirs:
            stated["arch"] = str(given["arch"])
        if missing := [fields.aliases[name] for name in fields.required if name not in available]:
            raise ArgumentError(f"it has no value for {', '.join(missing)}")
        if not format:
            return self._make(fields, stated)
        translated = self._translated(format, row, given)
        if twice := sorted(stated.keys() & translated.keys()):
            raise ArgumentError(f"{format.name}'s columns state {twice[0]} too; remove that column")
        try:
            if "arch" in translated:
                stated["arch"] = get_target(self._file.arch or translated["arch"]).name
            return self._make(fields, {**translated, **stated})
        except ArgumentError as error:
            raise UnsupportedError(str(error)) from None

    def _translated(self, format: ShapeFormat, row: Row, given: Values) -> Values:
        if format.name not in self._translators:
            self._translators[format.name] = format.translator(self._file)
        values = {
            name: read_value(name, cell, format.columns[name], row.separator)
            for name, cell in given.items()
            if name in format.columns
        }
        return self._translators[format.name](values)

    def _make(self, fields: Fields, stated: Values) -> Request:
        values: dict[str, Any] = {name: x for name, x in stated.items() if x is not None}
        for name, text in self._file.defaults.items():
            if (alias := fields.aliases.get(name)) and alias not in stated:
                values[alias] = read_value(alias, text, fields.kinds[name], "")
        values["arch"] = self._file.arch or values.get("arch")
        try:
            return make_request(fields.family, values)
        except ArgumentError:
            lower = {name: x.lower() if isinstance(x, str) else x for name, x in values.items()}
            with contextlib.suppress(ArgumentError):
                return make_request(fields.family, lower)
            raise
