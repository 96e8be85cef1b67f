"""Reads a tuning table, and turns its entries into heuristics.

That needs no family: an entry has the facts that it is for, and every field of its spec. Whether
it is legal is for dispatch to say, each time that it applies.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rocke._errors import ArgumentError
from rocke.expr import Term, field, where
from rocke.plugin._family import Heuristic

FORMAT, VERSION = "rocke.tuning", 1
MAX_TABLE_BYTES = 16 * 2**20

_FIRST = 10**9
"""Beyond the ranks and the priorities that people write."""
_TEXTS, _MAPPINGS = ("family", "arch", "candidate"), ("request", "facts", "spec")


def dump_entries(entries: Iterable[Mapping[str, Any]]) -> bytes:
    """The file of a table with these entries, one to a line. It refuses more than can be read."""
    lines = ",\n".join(map(json.dumps, entries))
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{lines}\n]}}\n'
    if len(text) > MAX_TABLE_BYTES:
        raise ArgumentError(f"the tuning table is full at {MAX_TABLE_BYTES} bytes; use another")
    return text.encode()


def read_entries(path: Path) -> list[dict[str, Any]]:
    """The entries of a table's file, checked for their form."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the tuning table {path}: {error.strerror}") from None
    if len(data) > MAX_TABLE_BYTES:
        raise ArgumentError(f"{path} has over {MAX_TABLE_BYTES} bytes, a tuning table's limit")
    try:
        table = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not a tuning table, or is damaged: {error}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ArgumentError(f"{path} is not a tuning table: its format is not {FORMAT!r}")
    if type(version := table.get("version")) is not int or version < 1:
        raise ArgumentError(f"{path} is damaged: its version is {version!r:.20}, not a count")
    if version > VERSION:
        raise ArgumentError(
            f"{path} is version {version!r:.20}, and this rocKE reads {VERSION}; upgrade it"
        )
    if not isinstance(entries := table.get("entries"), list):
        raise ArgumentError(f"{path} is damaged: it has no list of entries")
    for number, entry in enumerate(entries, 1):
        if fault := _fault_of(entry):
            raise ArgumentError(f"{path} is damaged at entry {number}: {fault}")
    return entries


def _fault_of(entry: object) -> str | None:
    if not isinstance(entry, dict):
        return "it is not an object"
    for name in _TEXTS:
        if not isinstance(entry.get(name), str):
            return f"its {name} is not text"
    for name in _MAPPINGS:
        values = entry.get(name)
        if not isinstance(values, dict) or not all(
            isinstance(value, int | float | str | None) for value in values.values()
        ):
            return f"its {name} is not an object of numbers and text"
    return None if entry["facts"] else "it has no facts"


def all_of(terms: Sequence[Term]) -> Term:
    """As a balanced tree, because a rule's depth is limited."""
    half = len(terms) // 2
    return where(all_of(terms[:half]), all_of(terms[half:]), False) if half else terms[0]


def tuning_table(
    path: str | os.PathLike[str], *, name: str | None = None, priority: int = 0
) -> list[Heuristic]:
    """The entries of a table that `rocke tune` wrote, for `rocke_heuristics` to return.

    Args:
        name: They are called `NAME#1` and so on. By default it is the file's.
        priority: Where tables have the same shape, the highest wins.
    """

    def heuristic(number: int, entry: Mapping[str, Any]) -> Heuristic:
        return Heuristic(
            name=f"{name or Path(path).name}#{number}",
            family=entry["family"],
            candidate=entry["candidate"],
            targets=(entry["arch"],),
            when=all_of([field(fact) == value for fact, value in entry["facts"].items()]),
            spec=entry["spec"],
            rank=-_FIRST - priority,
            priority=_FIRST + priority,
            tuned_for=entry["request"],
        )

    return [heuristic(*pair) for pair in enumerate(read_entries(Path(path)), 1)]
