"""Finds the rows in a file of shapes: a table that a spreadsheet saved, or JSON in a log."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rocke._errors import ArgumentError

MAX_BYTES = 128 * 2**20
MAX_LINES = 2_000_000

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100
_HEADER_CHARACTERS = 4000
_QUOTED = re.compile(r"\"[^\"]*\"|['\"]")
_OBJECT = re.compile(r'\{\s*"')
_RULE = re.compile(r"[\s:=+`-]*")
"""Empty cells, the line under a header, or a fence."""
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|#+)")
"""Such as `#DIV/0!`, or a number that is too wide for its column."""
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


class Row(NamedTuple):
    """`separator` is empty unless it is a table's."""

    line: int
    names: tuple[str, ...]
    cells: Sequence[Any]
    separator: str = ""


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    separator: str


@functools.lru_cache(maxsize=1024)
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
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    if text.count("\n") > MAX_LINES:
        raise ArgumentError(f"it has over {MAX_LINES} lines; leave out those that repeat")
    return text


def _split(lines: Sequence[str] | Iterator[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


class Table:
    """A text's rows under their headers. Files that were joined may each have their own.

    Args:
        is_header: Whether these columns state a shape.
        is_read: Whether a column is more than a label or a note.
        families: Their names, which mark no row of totals.
        note: It is told of what is passed over.
    """

    def __init__(
        self,
        text: str,
        is_header: Callable[[Collection[str]], bool],
        is_read: Callable[[str], bool],
        families: Collection[str],
        note: Callable[[str], None],
    ) -> None:
        self._lines, self._families = text.split("\n"), families
        self._is_header, self._is_read, self._note = is_header, is_read, note
        top = itertools.takewhile(lambda x: not _OBJECT.search(x), self._lines[:_HEADER_WITHIN])
        self.header = next(filter(None, (self._header(n) for n, _ in enumerate(top, 1))), None)

    def rows(self) -> Iterator[Row]:
        if header := self.header:
            self._check_above(header)
        while header:
            header = yield from self._rows_under(header)

    def _header(self, line: int) -> Header | None:
        names, separator = _columns(self._lines[line - 1][:_HEADER_CHARACTERS])
        return Header(line, names, separator) if self._is_header(names) else None

    def _check_above(self, header: Header) -> None:
        """A file that was sorted has its header among its rows."""
        for line, text in enumerate(self._lines[: header.line - 1], 1):
            cells = _cells(text[:_HEADER_CHARACTERS], header.separator)
            is_numeric = sum(map(str.isdigit, cells)) >= min(3, len(cells))
            if len(cells) == len(header.names) and is_numeric and not text.startswith("#"):
                raise ArgumentError(
                    f"line {line} may be a shape or a title, as the header is on line "
                    f"{header.line}; move the header up, or begin a title with '# '"
                )

    def _rows_under(self, header: Header) -> Generator[Row, None, Header | None]:
        """Returns the next header."""
        _, names, separator = header
        width = sum(map(bool, names))
        for line, cells in self._records(header):
            if _RULE.fullmatch("".join(cells)):
                continue
            has_number = any(map(str.isdigit, cells))
            filled, is_hashed = list(filter(None, cells)), self._is_hashed(line)
            following = None if has_number else self._header(line)
            if following and (not is_hashed or self._replaces(header, following)):
                return following
            if is_hashed and (not has_number or self._is_comment(line, names[0], cells[0])):
                if has_number and len(cells) == len(names) and not self._is_read(names[0]):
                    self._note(
                        f"line {line} is a comment; if {cells[0][:40]!r} is a label, quote it"
                    )
                continue
            is_text = len(filled) == 1 and (filled[0][0].isalpha() or filled[0][:2] == "# ")
            family = dict(zip(names, cells, strict=False)).get("family", "").lower()
            is_summary = _SUMMARY.fullmatch(filled[0]) and family not in self._families
            if is_summary or (is_text and width > 1):
                self._note(f"line {line} is not a shape, and is passed over: {filled[0][:60]!r}")
            else:
                self._check_width(header, line, cells)
                yield Row(line, names, cells, separator)
        return None

    def _is_hashed(self, line: int) -> bool:
        return self._lines[line - 1].lstrip(" \ufeff").startswith("#")

    def _replaces(self, header: Header, hashed: Header) -> bool:
        """A line that begins with `#` is a comment, unless the headers are written so."""
        is_prose = hashed.separator == " " and not all(map(self._is_read, hashed.names))
        if is_prose or hashed.names == header.names:
            return False
        if not self._is_hashed(header.line):
            self._note(f"line {hashed.line} is a comment; if it is a header, remove its #")
        return self._is_hashed(header.line)

    def _check_width(self, header: Header, line: int, cells: Sequence[str]) -> None:
        """A row may lack its last cells, if it is plain that those are the ones."""
        _, names, separator = header
        if any(cells[len(names) :]):
            remedy = f"quote a value that holds {separator!r}"
        elif separator == " " and len(cells) < len(names) and self._may_have_gap(header, line):
            remedy = "blanks do not show which are left out, so write - for an empty one"
        else:
            return
        raise ArgumentError(
            f"line {line} has {len(cells)} cells, and the header has {len(names)}; {remedy}"
        )

    def _may_have_gap(self, header: Header, line: int) -> bool:
        """Not if the row has no room for an empty cell, or each of its cells is under its name."""
        above, text = (self._lines[x - 1].expandtabs().rstrip() for x in (header.line, line))
        if header.names[0] and text == _trimmed(text, " "):
            return False
        pairs = zip(re.finditer(r"\S+", above), re.finditer(r"\S+", text), strict=False)
        is_apart = (name.end() <= x.start() or x.end() <= name.start() for name, x in pairs)
        return not header.names[0] or any(is_apart)

    def _records(self, header: Header) -> Iterator[tuple[int, list[str]]]:
        separator, line = header.separator, header.line + 1
        lines = (self._lines[index] for index in range(header.line, len(self._lines)))
        reader = _split((f"{_trimmed(text, separator)}\n" for text in lines), separator)
        try:
            for cells in reader:
                # A spreadsheet's note may have several lines. Two lone quotes look the same.
                spanning = "\n".join(cell for cell in cells if "\n" in cell)
                parts = map(str.strip, re.split(f"[{separator}\n]", spanning))
                if separator in spanning and any(map(str.isdigit, parts)):
                    raise csv.Error(
                        "a quote is never closed on this line, so the numbers after it may be a "
                        'shape or a part of its text; remove it, or write a lone one as """"'
                    )
                yield line, [cell.strip() for cell in cells]
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise ArgumentError(f"line {line}: {error}") from None

    def _is_comment(self, line: int, column: str, first: str) -> bool:
        """For a line that begins with `#` and holds numbers."""
        if not first[1:2].strip() or first.lstrip("#").startswith(" "):
            return True
        if self._is_read(column):
            return not _SPREADSHEET_ERROR.fullmatch(first)
        if not (first[1].isdigit() or _SPREADSHEET_ERROR.fullmatch(first)):
            raise ArgumentError(
                f"line {line} may be a comment, or a shape with the label {first[:40]!r}; "
                "put a blank after a comment's #, or quote the label"
            )
        return False


@functools.lru_cache(maxsize=64)
def _columns(header: str) -> tuple[tuple[str, ...], str]:
    """Their names, and their separator. A name may hold another one, most often a blank."""
    sniffer, unquoted = csv.Sniffer(), _QUOTED.sub("_", header).strip()
    sniffer.preferred = sorted(_SEPARATORS, key=lambda x: (x == " ", -unquoted.count(x)))
    # The last blank is the separator of a single column.
    separator = sniffer.sniff(f"{unquoted} ", _SEPARATORS).delimiter
    return tuple(map(column_name, _cells(header, separator))), separator


def _trimmed(text: str, separator: str) -> str:
    """Where blanks divide the cells, any run of them is one."""
    return " ".join(text.split()) if separator == " " else text


def _cells(text: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(_split([_trimmed(text, separator)], separator), [])]


def json_rows(text: str, note: Callable[[str], None]) -> Iterator[Row]:
    """Whatever lies between the objects is a log's own text, or a list's punctuation."""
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
        yield Row(line, tuple(column_name(name) for name, _ in pairs), [x for _, x in pairs])
