"""Finds code that a running program has put into a package, which the package's files lack."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Set
from types import FunctionType, MethodType

_MOCKS = {"unittest"}
_BEHIND_IMPORTS = {"attr", "_pytest"}
"""The packages that hold the code of `attrs` and `pytest`."""


def is_patched(packages: Set[str], imported: Set[str]) -> bool:
    """Whether a loaded module of the packages, or a class of one, holds a callable from elsewhere.

    Args:
        imported: The top-level packages that their files import, with themselves and Python's own.
    """
    modules = sys.modules.copy()
    origins = {
        _module_of(value)
        for name, module in modules.items()
        if name.partition(".")[0] in packages
        for value in _callables(module, name)
    }
    known = (imported | _BEHIND_IMPORTS) - _MOCKS
    # Code that was generated, as a named tuple's is, names no module that exists.
    return any(name.partition(".")[0] not in known for name in origins & modules.keys())


def _callables(holder: object, module: str, within: tuple[type, ...] = ()) -> Iterator[object]:
    for value in list(getattr(holder, "__dict__", {}).values()):
        if isinstance(value, type) and value.__module__ == module and value not in within:
            yield from _callables(value, module, (*within, value))
        elif callable(value) or isinstance(
            value, property | classmethod | functools.cached_property
        ):
            yield value


def _module_of(value: object) -> str:
    """The module that holds its code. `functools.wraps` does not hide that."""
    match value:
        case FunctionType():
            return str(value.__globals__.get("__name__"))
        case MethodType() | classmethod() | staticmethod():
            return _module_of(value.__func__)
        case functools.partial() | functools.cached_property():
            return _module_of(value.func)
        case functools._lru_cache_wrapper():
            return _module_of(value.__wrapped__)
        case property():
            return _module_of(value.fget)
        case type():
            return value.__module__
    return type(value).__module__
