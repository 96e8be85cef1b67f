"""Finds ROCm's libraries. Nothing is loaded until a compiler or a device is asked for."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from rocke import ArgumentError, UnsupportedError

_OPT = Path("/opt")
_MAPS = Path("/proc/self/maps")
_ROOTS = ("ROCM_PATH", "ROCM_HOME")
_WHEELS = ("torch", "_rocm_sdk_core")
"""The packages in whose `lib` pip installs ROCm. They are found, and never imported."""


def find_library(stem: str, variable: str) -> str:
    """The path or name of the first `lib<stem>.so` that loads. It stays loaded.

    A library that `variable` names must load: nothing is tried in its place.
    """
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    roots = tuple(os.environ.get(name, "") for name in _ROOTS)
    found, failures = _search(stem, os.environ.get(variable, ""), torch, roots)
    if found:
        return found
    if os.environ.get(variable):
        raise ArgumentError(f"{variable} names a library that does not load: {failures[0]}")
    raise UnsupportedError("; ".join([f"no lib{stem}.so (set {variable} or ROCM_PATH)", *failures]))


@functools.cache
def _search(
    stem: str, chosen: str, torch: str | None, roots: tuple[str, ...]
) -> tuple[str | None, list[str]]:
    failures = []
    for candidate in [chosen] if chosen else _candidates(stem, torch, roots):
        try:
            ctypes.CDLL(candidate)
        except OSError as error:
            if chosen or "/" in candidate:
                failures.append(str(error))
        else:
            is_bare = "/" not in candidate
            return next(iter(_already_mapped(stem) if is_bare else ()), candidate), failures
    return None, failures


def _candidates(stem: str, torch: str | None, roots: tuple[str, ...]) -> Iterator[str]:
    # A process can start only one HIP runtime. So the host's comes first, and then the one that
    # torch would load if it were imported later.
    if torch:
        yield from _libraries(Path(torch).parent / "lib", stem)
    yield from _already_mapped(stem)
    for package in filter(None, map(PathFinder.find_spec, _WHEELS)):
        for location in package.submodule_search_locations or ():
            yield from _libraries(Path(location, "lib"), stem)
    chosen = [Path(root) for root in roots if root]
    folders = [folder for root in chosen for folder in (*_newest_first(root, "core-*"), root)]
    for folder in (*folders, *_newest_first(_OPT, "rocm*/core-*"), *_newest_first(_OPT, "rocm*")):
        yield from _libraries(folder / "lib", stem)
    # The unversioned name comes with the development package only.
    yield f"lib{stem}.so"
    yield from (f"lib{stem}.so.{major}" for major in range(9, 1, -1))


def _libraries(folder: Path, stem: str) -> list[str]:
    files = (path.resolve() for path in _newest_first(folder, f"lib{stem}.so*"))
    return [str(file) for file in dict.fromkeys(files)]


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    def version(path: Path) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", path.resolve().name)]

    return sorted(sorted(folder.glob(pattern)), key=version, reverse=True)


def _already_mapped(stem: str) -> list[str]:
    try:
        maps = _MAPS.read_text(errors="replace")
    except OSError:
        return []
    return list(dict.fromkeys(re.findall(rf" (/.*/lib{stem}\.so[.\d]*)$", maps, re.MULTILINE)))
