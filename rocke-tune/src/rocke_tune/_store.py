"""Adds entries to a tuning table on disk. It is whole at every moment, so a sweep can resume."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rocke import ArgumentError
from rocke.tuning import dump_entries, read_entries

MAX_ENTRIES = 10_000
"""At about 1,600 bytes each, so many fit in the largest table that the core reads."""

_SHARE_OF_TIME = 0.05
"""Writing a large table may take this much of a sweep."""


class Store:
    """`write(path, data)` replaces the file atomically."""

    def __init__(self, path: Path, write: Callable[[Path, bytes], None]) -> None:
        self._path, self._write, self._due = path, write, 0.0
        self._unsaved: list[dict[str, Any]] = []
        if not os.access(path.resolve().parent, os.W_OK):
            raise ArgumentError(f"cannot write {path}: its folder is missing or read-only")
        self.entries = self._read()

    def add(self, entry: dict[str, Any]) -> bool:
        """False if the table has a timed entry for the shape, and this one is only counted."""
        if _outranks(self.entries.get(_key(entry)), entry):
            return False
        self._unsaved.append(entry)
        if (start := time.monotonic()) >= self._due:
            self.save()
            self._due = start + (time.monotonic() - start) / _SHARE_OF_TIME
        return True

    def save(self) -> None:
        """Another sweep may be adding to the same table."""
        if not self._unsaved:
            return
        with _locked(self._path.resolve().parent):
            entries = self._read()
            for entry in self._unsaved:
                if not _outranks(entries.get(key := _key(entry)), entry):
                    entries[key] = entry
            self._write(self._path, dump_entries(entries.values()))
        self.entries, self._unsaved = entries, []

    def _read(self) -> dict[str, dict[str, Any]]:
        is_new = not self._path.exists() or not self._path.stat().st_size
        return {} if is_new else {_key(entry): entry for entry in read_entries(self._path)}


def _key(entry: Mapping[str, Any]) -> str:
    return json.dumps([entry["family"], entry["arch"], entry["facts"]], sort_keys=True)


def _outranks(old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> bool:
    return old is not None and old.get("basis") == "timed" != new["basis"]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder, because the file is replaced. Some network file systems cannot lock one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
