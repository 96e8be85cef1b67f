"""Finds the rows in a file of shapes: a table that a spreadsheet saved, or JSON in a log."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rocke._errors import ArgumentError

MAX_BYTES = 16 * 2**20

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100
_OBJECT = re.compile(r'\{\s*"')
_RULE = re.compile(r"[\s:=+`-]*")
"""An empty cell, the line under a header, or a fence."""
_NO_COMMENT = re.compile(r"#([A-Z/0]+[!?]|N/A|#+|\d+\W*[A-Za-z].*)")
"""A spreadsheet's error, a number too wide for its column, or a label such as `#2 proj`."""
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


class Row(NamedTuple):
    """The cells are pairs of a column and a value. `separator` is empty for JSON."""

    line: int
    cells: Sequence[tuple[str, Any]]
    separator: str


def column_name(text: str) -> str:
    """Case, blanks and hyphens do not matter."""
    return re.sub(r"[\s_-]+", "_", text.strip().lstrip("#\ufeff").strip()).lower()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"it cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"it has over {MAX_BYTES} bytes; leave out the lines that repeat")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError("it is a workbook or an archive; save it as CSV")
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_rows(
    text: str, is_header: Callable[[Collection[str]], bool], note: Callable[[str], None]
) -> Iterator[Row] | None:
    """None if it has neither a header nor JSON. `note` is told of what is passed over."""
    lines = text.split("\n", _HEADER_WITHIN)
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        if _OBJECT.search(line):
            break
        for separator in _SEPARATORS:
            names = list(map(column_name, next(_split(line[:10_000], separator), (0, []))[1]))
            if is_header(names):
                return _table("\n".join(lines[number + 1 :]), number + 1, names, separator, note)
    return _objects(text, note) if _OBJECT.search(text) else None


def _split(text: str, separator: str, before: int = 0) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        text = re.sub(r"(?m)^[ \t]+|(?<=\S)[ \t]+$", "", text).replace("\t", " ")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line, has_open_quote = before + 1, text.count('"') % 2
    try:
        for cells in reader:
            if reader.line_num + before > line and has_open_quote:
                raise csv.Error("a quote is never closed")
            yield line, [cell.strip() for cell in cells]
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(f"line {line}: {error}") from None


def _table(
    text: str, before: int, names: list[str], separator: str, note: Callable[[str], None]
) -> Iterator[Row]:
    width = len(list(filter(None, names)))
    for line, cells in _split(text, separator, before):
        filled = list(filter(None, cells))
        if all(map(_RULE.fullmatch, cells)) or _is_comment(filled):
            continue
        if list(filter(None, map(column_name, cells))) == list(filter(None, names)):
            continue
        if _SUMMARY.fullmatch(filled[0]) or (len(filled) == 1 < width and filled[0][0].isalpha()):
            note(f"line {line} is not a shape, and is passed over: {filled[0][:60]!r}")
        elif any(cells[len(names) :]):
            raise ArgumentError(
                f"line {line} has {len(cells)} cells, and the header has {len(names)}; "
                f"quote a value that holds {separator!r}"
            )
        else:
            yield Row(
                line, [pair for pair in zip(names, cells, strict=False) if pair[0]], separator
            )


def _is_comment(cells: Sequence[str]) -> bool:
    is_data = _NO_COMMENT.fullmatch(cells[0]) and any(cell[0].isdigit() for cell in cells[1:])
    return cells[0].startswith("#") and not is_data


def _objects(text: str, note: Callable[[str], None]) -> Iterator[Row]:
    """Whatever lies between them is a log's own text, or a list's punctuation."""
    decoder, end, line, counted = json.JSONDecoder(object_pairs_hook=tuple), 0, 1, 0
    while found := _OBJECT.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        if text[text.rfind("\n", end, start) + 1 or end : start].lstrip().startswith(("#", "//")):
            end = text.find("\n", start) % (len(text) + 1)
            continue
        try:
            pairs, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            rest = text[start:].strip()
            if "\n" in rest or rest.endswith(("}", "]")):
                cause = getattr(error, "msg", "a number is too long, or it nests too deeply")
                raise ArgumentError(f"line {line} is not JSON: {cause}") from None
            note(f"line {line}, the last, is cut short, and is passed over")
            return
        yield Row(line, [(column_name(name), value) for name, value in pairs], "")
