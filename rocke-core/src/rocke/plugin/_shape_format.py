"""How a family reads the shapes in other tools' files, for `rocke tune`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from attrs import frozen

Values = Mapping[str, Any]


@frozen(kw_only=True)
class ShapeFile:
    """A file that is being read.

    Attributes:
        name: Without its folder.
        arch: The one that replaces the rows' own, if the user named one.
        defaults: The user's text for the fields that a row lacks, by column.
        note: Tells the user something, once.
    """

    name: str
    text: str
    arch: str | None
    defaults: Mapping[str, str]
    note: Callable[[str], None]


@frozen(kw_only=True)
class ShapeFormat:
    """Another tool's way to state a family's problems.

    Columns are named in lower case, with `_` for blanks and hyphens. Those that are not listed
    here are read as in any file, so they may be the request's own fields.

    Attributes:
        columns: Those that it reads, each as `int`, `float`, `bool` or `str`.
        ignored: Those that make no difference to the problem, such as times.
        matches: From a row's columns and the file's name, whether the row is of this format.
        translator: For a file, a function from a row's values, without the blank ones, to the
            request's fields, where None means the default. It raises `UnsupportedError` for a
            row to skip, and `ArgumentError` to refuse the file.
        scan: Finds the rows in a text that is neither a table nor JSON: the number of each one's
            line, and its cells, or else why it cannot be read.
    """

    name: str
    columns: Mapping[str, type]
    ignored: Collection[str] = ()
    matches: Callable[[Collection[str], str], bool]
    translator: Callable[[ShapeFile], Callable[[Values], Values]]
    scan: Callable[[str], Iterable[tuple[int, Mapping[str, str] | str]]] | None = None
