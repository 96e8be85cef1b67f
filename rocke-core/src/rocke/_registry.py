"""Collects every plugin's declarations, once, in an order that installation does not affect."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import runpy
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import importlib_metadata
import pluggy
from attrs import Factory, evolve, frozen

from rocke._errors import ArgumentError, PluginError, choices
from rocke._fork import no_fork
from rocke.expr import Condition, Expr
from rocke.ir import CORE_OPS
from rocke.plugin import Candidate, Heuristic, Pass, hookimpl, tuning_table
from rocke.plugin._hooks import API_VERSION, KINDS, PROJECT, Hooks
from rocke.target import Target

_log = logging.getLogger("rocke")


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    _log.warning("rocke: %s", message)


@frozen
class Source:
    """Where a plugin comes from. Its metadata is slow to parse, and only messages need it."""

    name: str
    load: Callable[[], object]
    _metadata: importlib_metadata.Distribution | None = None

    @property
    def distribution(self) -> str:
        return self._metadata.name if self._metadata else self.name

    @property
    def package(self) -> str:
        """The top-level package of an installed plugin. It is empty for any other."""
        return self.name.partition(":")[0].partition(".")[0].strip() if self._metadata else ""

    @property
    def version(self) -> str:
        return self._metadata.version if self._metadata else "0"


@frozen
class Plugin:
    """What a plugin declared, by kind and name, or why it could not."""

    source: Source
    declared: Mapping[str, Mapping[str, Any]] = Factory(dict)
    error: str | None = None

    @property
    def distribution(self) -> str:
        return self.source.distribution


def installed_sources() -> list[Source]:
    return [*_entry_point_sources(), *_table_sources(), *_own_sources()]


def _own_sources() -> list[Source]:
    for path in filter(None, os.environ.get("ROCKE_KERNELS", "").split(os.pathsep)):
        _run_kernels(Path(path).expanduser().resolve())
    return list(_own.values())


_own: dict[str, Source] = {}
"""The families that this program has made, by name."""

_run_files: set[Path] = set()


def _run_kernels(path: Path) -> None:
    """Runs a file once, for the families that it makes. It may import the files beside it."""
    if path in _run_files:
        return
    if not path.is_file():
        raise ArgumentError(f"ROCKE_KERNELS names {str(path)!r}, which is no file")
    _run_files.add(path)
    sys.path.append(str(path.parent))
    try:
        runpy.run_path(str(path), run_name=path.stem)
    except BaseException:
        _run_files.remove(path)
        raise


def add_own_family(name: str, plugin: object) -> None:
    """Adds a family for the rest of this process, in place of its last one of that name."""
    global _installed
    with no_fork(), _lock:
        _own[name] = Source(f"this program's {name}", lambda: plugin)
        if _installed in _stack:
            _stack[_stack.index(_installed)] = _installed = Registry(installed_sources())
            _installed.require_own(name)


def _entry_point_sources() -> list[Source]:
    entries = importlib_metadata.entry_points(group=PROJECT)
    return [Source(entry.value, entry.load, entry.dist) for entry in entries]


@no_fork()
def signatures() -> dict[str, Any]:
    """The signature of each installed family that has one, by the family's name.

    A module may call it as it is imported, since a later change to `ROCKE_TUNING` still counts.
    """
    known = _stack[-1] if _stack else Registry([*_entry_point_sources(), *_own_sources()])
    families = known.all("families")
    return {family.name: family.signature for family in families if family.signature}


def _table_sources() -> list[Source]:
    """Each table in `ROCKE_TUNING` is a plugin of its own. The first has the last word."""
    listed = filter(None, os.environ.get("ROCKE_TUNING", "").split(os.pathsep))
    paths = list(dict.fromkeys(Path(text).expanduser() for text in listed))
    names = [path.name for path in paths]

    def load(place: int) -> object:
        path = paths[place]
        name = path.name if names.count(path.name) == 1 else f"{path.name}.{place + 1}"
        try:
            heuristics = tuning_table(path, name=name, priority=len(paths) - place)
        except ArgumentError as error:
            warn_once(f"{error}; it is not in use")
            raise

        class Table:
            @hookimpl
            def rocke_heuristics(self) -> list[Heuristic]:
                return heuristics

        return Table()

    return [Source(str(path), functools.partial(load, n)) for n, path in enumerate(paths)]


def _understood(plugin: object) -> object:
    """pluggy would pass over a hook that is not marked, and name no remedy for a misspelt one."""
    if (version := getattr(plugin, "ROCKE_API", 1)) not in range(1, API_VERSION + 1):
        raise PluginError(
            f"it was written for plugin API {version!r}, and this rocKE has {API_VERSION}; "
            "upgrade rocKE, or install another release of the plugin"
        )
    hooks = [f"{PROJECT}_{kind}" for kind in KINDS]
    for name in dir(plugin):
        member = getattr(plugin, name, None)
        is_marked = inspect.isroutine(member) and hasattr(member, f"{PROJECT}_impl")
        if name in hooks and not is_marked:
            raise PluginError(f"{name} is not marked with @hookimpl")
        if is_marked and name not in hooks:
            raise PluginError(f"there is no hook {name!r}; {choices(name, hooks)}")
    return plugin


def _malformed(item: object) -> Iterator[str]:
    """What would make sorting or evaluating it fail for every plugin, or be silently true."""
    rules: dict[str, object] = {}
    if isinstance(item, Candidate):
        if not isinstance(item.spec, Mapping):
            yield "spec must be a mapping"
        if not isinstance(item.conditions, tuple | list) or not all(
            isinstance(each, Condition) for each in item.conditions
        ):
            yield "conditions must be a tuple of Condition"
        else:
            rules = {"rank": item.rank} | {repr(c.reason): c.holds for c in item.conditions}
    elif isinstance(item, Heuristic):
        rules = {"when": item.when, "rank": 0 if item.rank is None else item.rank}
        if not isinstance(item.priority, Real):
            yield "priority must be a number"
        if not (isinstance(item.spec, Mapping) or callable(item.spec)):
            yield "spec must be a mapping or a function"
    elif isinstance(item, Pass) and not isinstance(item.order, Real):
        yield "order must be a number"
    for name, rule in rules.items():
        if not isinstance(rule, Expr | Real):
            yield f"{name} must be a number or a rocke.expr rule, not {rule!r}"


def _collect(source: Source) -> Plugin:
    # A manager of its own for each plugin, so that every fault is laid at the right door.
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    declared: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    try:
        manager.register(_understood(source.load()), source.name)
        manager.check_pending()
        for kind in KINDS:
            expected: type[Any] = KINDS[kind]
            for item in (i for found in getattr(manager.hook, f"rocke_{kind}")() for i in found):
                if not isinstance(item, expected):
                    raise PluginError(f"rocke_{kind} gave {item!r}, not a {expected.__name__}")
                name = f"{item.family}.{item.name}" if kind == "candidates" else item.name
                if fault := next(_malformed(item), None):
                    raise PluginError(f"rocke_{kind} gave {name!r}, whose {fault}")
                if name in declared[kind] or (kind == "ops" and name in CORE_OPS):
                    raise PluginError(f"rocke_{kind} gave the name {name!r}, which is taken")
                declared[kind][name] = item
    except (Exception, SystemExit) as error:  # whatever it raises, the others must keep working
        return Plugin(source, {}, f"{type(error).__name__}: {error}")
    return Plugin(source, dict(declared))


def _names(name: str, item: object) -> tuple[str, ...]:
    return (name, *item.aliases) if isinstance(item, Target) else (name,)


class Registry:
    """The declarations of some plugins. A name that two of them take belongs to neither."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.plugins = [_collect(s) for s in sorted(sources, key=lambda s: s.name)]
        self._refused: dict[str, str] = {}
        for own in [plugin for plugin in self.plugins if plugin.source in _own.values()]:
            self._yield_to_installed(own)
        self._items: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        self._clashes: dict[tuple[str, str], str] = {}
        owners: defaultdict[tuple[str, str], list[Plugin]] = defaultdict(list)
        for plugin in self.plugins:
            for kind, items in plugin.declared.items():
                for name in {n for key, item in items.items() for n in _names(key, item)}:
                    owners[kind, name].append(plugin)
        for (kind, name), plugins in sorted(owners.items()):
            if len(plugins) > 1:
                both = " and ".join(plugin.distribution for plugin in plugins)
                self._clashes[kind, name] = f"{both} both declare {name!r} in {kind}; uninstall one"
            elif name in plugins[0].declared[kind]:
                self._items[kind][name] = plugins[0].declared[kind][name]
        self._owners = dict(owners)

    def _yield_to_installed(self, own: Plugin) -> None:
        """An installed plugin may export the same family, or have another of its name."""
        others = [
            plugin.declared.get("families", {}) for plugin in self.plugins if plugin is not own
        ]
        for name, family in own.declared.get("families", {}).items():
            if taken := next((each[name] for each in others if name in each), None):
                self.plugins = [plugin for plugin in self.plugins if plugin is not own]
                if taken is not family:
                    reason = f"an installed family is called {name!r}; pass family() another `name`"
                    self._refused[name] = reason

    def require_own(self, family: str) -> None:
        """Raises if this program's family of that name lost it to an installed one."""
        if family in self._refused:
            raise PluginError(self._refused[family])

    @property
    def problems(self) -> list[str]:
        broken = [f"{p.distribution} is not in use: {p.error}" for p in self.plugins if p.error]
        return [*broken, *self._clashes.values(), *self._refused.values()]

    def owner(self, kind: str, name: str) -> str:
        """The distribution that declares it."""
        return self._owners[kind, name][0].distribution

    def is_taken(self, kind: str, name: str) -> bool:
        return (kind, name) in self._owners

    def all(self, kind: str) -> list[Any]:
        return list(self._items[kind].values())

    def get(self, kind: str, name: str, noun: str) -> Any:
        if (kind, name) in self._clashes:
            raise PluginError(self._clashes[kind, name])
        if name not in self._items[kind]:
            known = self._items[kind]
            remedy = choices(name, known) if known else "none is installed"
            raise ArgumentError("\n".join([f"unknown {noun} {name!r}; {remedy}", *self.problems]))
        return self._items[kind][name]

    def target(self, name: str) -> Target:
        if ("targets", name) not in self._clashes:
            name = next((t.name for t in self.all("targets") if name in t.aliases), name)
        self.get("targets", name, "arch")
        with no_fork():
            return self._targets[name]

    @functools.cached_property
    def _targets(self) -> dict[str, Target]:
        """With the plugins' ops in them, so that a target's pack is all that lowering needs."""
        ops = self.all("ops")
        return {t.name: evolve(t, ops=(*ops, *t.ops)) if ops else t for t in self.all("targets")}


_lock = threading.RLock()
_stack: list[Registry] = []
_installed: Registry | None = None
_loading = False


def registry() -> Registry:
    global _installed, _loading
    if top := _stack[-1:]:  # without the lock, because every call of a kernel comes here
        return top[0]
    with no_fork(), _lock:
        if not _stack:
            if _loading:
                raise PluginError(
                    "a plugin asked for the registry while it was being loaded; there, and in "
                    'ROCKE_KERNELS, call and check kernels under `if __name__ == "__main__":`'
                )
            _loading = True
            try:
                _stack.append(_installed := Registry(installed_sources()))
            finally:
                _loading = False
        return _stack[-1]


@contextlib.contextmanager
def using(replacement: Registry) -> Iterator[None]:
    with no_fork(), _lock:
        _stack.append(replacement)
    try:
        yield
    finally:
        with no_fork(), _lock:
            _stack.remove(replacement)
