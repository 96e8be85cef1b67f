"""A digest of what modules hold in memory, which a program may have changed since their import."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import operator
import sys
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType

import attrs

_LANGUAGE = [
    "_expand",
    "_trace",
    "dsl",
    "expr",
    "family",
    "ir",
    "lang",
    "layout",
    "parts",
    "target",
    "tile",
]
"""The parts of the core that run while a kernel is traced."""

_MEMOS = frozenset({"_INSTANCES", "_CORE"})
"""What the language remembers as it runs."""

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 5
_FROM_ATTRS = "<attrs", attrs.evolve.__code__.co_filename


def building_modules(package: str) -> list[str]:
    """The loaded modules of a family's package, and of the language."""
    prefixes = f"{package}.", *(f"rocke.{part}." for part in _LANGUAGE)
    return sorted(name for name in sys.modules.copy() if f"{name}.".startswith(prefixes))


def namespace_digest(names: Iterable[str]) -> str:
    """A digest of those modules, which is the same in every process that has not changed them."""
    modules = tuple(map(importlib.import_module, names))
    if not _snapshot(modules).is_current():
        _snapshot.cache_clear()
    return _snapshot(modules).digest


@functools.lru_cache(maxsize=16)
def _snapshot(modules: tuple[ModuleType, ...]) -> _Snapshot:
    return _Snapshot(modules)


class _Snapshot:
    """The digest of some modules, with the values that it saw, which are quick to compare again."""

    def __init__(self, modules: Sequence[ModuleType]) -> None:
        self._modules = {module.__name__ for module in modules}
        self._packages = {name.partition(".")[0] for name in self._modules}
        self._met: dict[int, tuple[str, object]] = {}
        self._seen: list[tuple[Collection[object], list[object]]] = []
        text = "\n".join(self._namespace(vars(module)) for module in modules)
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def is_current(self) -> bool:
        return all(
            len(now) == len(then) and all(map(operator.is_, list(now), then))
            for now, then in self._seen
        )

    def _namespace(self, names: Mapping[str, object]) -> str:
        """Describes the names of a module or a class.

        It leaves out Python's own records, and submodules, which come as they are used.
        """
        self._seen.append((names.values(), list(names.values())))
        return ",".join(
            f"{name}={self._describe(value, 0)}"
            for name, value in dict(names).items()
            if (_is_written(value) if name[:2] == "__" else name not in _MEMOS)
            and type(value) not in (ModuleType, MemberDescriptorType)
        )

    def _describe(self, value: object, depth: int) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if depth > _DEEPEST:
            return type(value).__qualname__
        if id(value) not in self._met:
            self._met[id(value)] = "", value  # It may hold itself.
            text = self._contents(value, depth).encode()
            self._met[id(value)] = hashlib.md5(text, usedforsecurity=False).hexdigest(), value
        return self._met[id(value)][0]

    def _contents(self, value: object, depth: int) -> str:
        if isinstance(value, type):
            is_ours = value.__module__ in self._modules
            return f"{value.__qualname__}({self._namespace(vars(value)) if is_ours else ''})"
        if isinstance(value, dict | list | set):
            live = value.values() if isinstance(value, dict) else value
            self._seen.append((live, list(live)))
        label = type(value).__qualname__
        if isinstance(value, FunctionType):
            label = f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
            module = value.__globals__.get("__name__", "")
        else:
            module = type(value).__module__
        if callable(value) and self._is_the_programs(module):
            return uuid.uuid4().hex  # There is no telling what it reads.
        return f"{label}({','.join([self._describe(part, depth + 1) for part in _parts(value)])})"

    def _is_the_programs(self, module: str) -> bool:
        """Whether code is a mock's, or is in neither these packages, nor Python, nor a wheel."""
        package, loaded = module.partition(".")[0], sys.modules.get(module)
        if package in self._packages or package in sys.stdlib_module_names or not loaded:
            return package == "unittest"
        return "-packages" not in (getattr(loaded, "__file__", None) or "")


def _is_written(value: object) -> bool:
    """Whether a value is callable, and not one of the methods that attrs supplies."""
    file = value.__code__.co_filename if isinstance(value, FunctionType) else ""
    return callable(value) and not file.startswith(_FROM_ATTRS)


def _parts(value: object) -> Iterable[object]:
    """What a value holds. Of a record, only the plain fields count: rules nest deeply."""
    match value:
        case FunctionType():
            parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    parts.append(cell.cell_contents)
            return parts
        case dict():
            return [*value, *value.values()]
        case tuple() | list():
            return value
        case set() | frozenset():
            return sorted(repr(x) if type(x) in _PLAIN else "" for x in value)
        case MethodType() | classmethod() | staticmethod():
            return [value.__func__]
        case functools.partial():
            return value.func, value.args, value.keywords
        case functools.cached_property():
            return [value.func]
        case functools._lru_cache_wrapper():
            return [value.__wrapped__]
        case property():
            return [value.fget]
    fields = attrs.fields(kind) if attrs.has(kind := type(value)) else ()
    held = (getattr(value, field.name, None) for field in fields)
    return [x for x in held if type(x) in _PLAIN or isinstance(x, FunctionType)]
