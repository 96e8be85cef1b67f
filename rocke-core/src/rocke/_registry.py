"""Collects every plugin's declarations, once, in an order that installation does not affect."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import runpy
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import importlib_metadata
from attrs import evolve

from rocke._errors import ArgumentError, PluginError, choices
from rocke._fork import no_fork
from rocke._plugins import Plugin, Source, collect
from rocke.plugin import Heuristic, hookimpl, tuning_table
from rocke.plugin._hooks import KINDS, PROJECT
from rocke.target import Target

_log = logging.getLogger("rocke")
_DEFERRABLE = ("families", "candidates")


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    _log.warning("rocke: %s", message)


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
    entries = importlib_metadata.entry_points()
    return [
        Source(entry.value, entry.load, entry.dist, is_deferred=group != PROJECT)
        for group in (PROJECT, f"{PROJECT}.families")
        for entry in entries.select(group=group)
    ]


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


def _names(name: str, item: object) -> tuple[str, ...]:
    return (name, *item.aliases) if isinstance(item, Target) else (name,)


def _without(plugin: Plugin, families: Collection[str]) -> Plugin:
    """A deferred plugin, less those families and their candidates."""
    declared = {
        kind: {name: x for name, x in items.items() if getattr(x, "family", name) not in families}
        for kind, items in plugin.declared.items()
    }
    return evolve(plugin, declared=declared)


class Registry:
    """The declarations of some plugins. A name that two of them take belongs to neither.

    A deferred plugin's family yields to another's of that name, so loading it changes no answer.

    Attributes:
        loaded: The plugins so far.
    """

    def __init__(self, sources: Iterable[Source]) -> None:
        every = sorted(sources, key=lambda source: source.name)
        self.loaded = [collect(source) for source in every if not source.is_deferred]
        self._deferred = [source for source in every if source.is_deferred]
        self._refused: dict[str, str] = {}
        self._shadowed: dict[str, str] = {}
        if owns := [plugin for plugin in self.loaded if plugin.source in _own.values()]:
            self._load_deferred()
            self._deferred = []
        for own in owns:
            self._yield_to_installed(own)
        self._index()

    def _load_deferred(self) -> None:
        installed = [plugin for plugin in self.loaded if plugin.source not in _own.values()]
        taken = {name: x for x in installed for name in x.declared.get("families", ())}
        plugins = list(map(collect, self._deferred))
        for plugin in plugins:
            for name in taken.keys() & plugin.declared.get("families", {}).keys():
                self._shadowed[name] = (
                    f"{taken[name].distribution} has a family {name!r}, so {plugin.distribution}'s "
                    "is not in use; rename or uninstall the first"
                )
        kept = (_without(plugin, self._shadowed) for plugin in plugins)
        self.loaded = sorted([*self.loaded, *kept], key=lambda plugin: plugin.source.name)

    def _complete(self) -> None:
        with no_fork(), _lock:
            if self._deferred:
                self._load_deferred()
                self._index()
                self._deferred = []

    def _index(self) -> None:
        items: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        clashes: dict[tuple[str, str], str] = {}
        owners: defaultdict[tuple[str, str], list[Plugin]] = defaultdict(list)
        for plugin in self.loaded:
            for kind, declared in plugin.declared.items():
                for name in {n for key, item in declared.items() for n in _names(key, item)}:
                    owners[kind, name].append(plugin)
        for (kind, name), plugins in sorted(owners.items()):
            if len(plugins) > 1:
                both = " and ".join(plugin.distribution for plugin in plugins)
                clashes[kind, name] = f"{both} both declare {name!r} in {kind}; uninstall one"
            elif name in plugins[0].declared[kind]:
                items[kind][name] = plugins[0].declared[kind][name]
        self._items, self._clashes, self._owners = items, clashes, dict(owners)

    @property
    def plugins(self) -> list[Plugin]:
        """All of them."""
        self._complete()
        return self.loaded

    def _yield_to_installed(self, own: Plugin) -> None:
        """An installed plugin may export the same family, or have another of its name."""
        others = [
            plugin.declared.get("families", {}) for plugin in self.loaded if plugin is not own
        ]
        for name, family in own.declared.get("families", {}).items():
            if taken := next((each[name] for each in others if name in each), None):
                self.loaded = [plugin for plugin in self.loaded if plugin is not own]
                if taken is not family:
                    reason = f"an installed family is called {name!r}; pass family() another `name`"
                    self._refused[name] = reason

    def require_own(self, family: str, signature: type | None = None) -> None:
        """Raises if this program's family of that name, or a deferred one, lost it to another."""
        if family in self._refused:
            raise PluginError(self._refused[family])
        found = self._items["families"].get(family)
        if found and signature and found.signature is not signature:
            self._complete()
            if family in self._shadowed:
                raise PluginError(self._shadowed[family])

    @property
    def problems(self) -> list[str]:
        """Those of the plugins that are loaded."""
        broken = [f"{p.distribution} is not in use: {p.error}" for p in self.loaded if p.error]
        return [*broken, *self._clashes.values(), *self._refused.values(), *self._shadowed.values()]

    def owner(self, kind: str, name: str) -> str:
        """The distribution that declares it."""
        return self.declarer(kind, name).distribution

    def declarer(self, kind: str, name: str) -> Plugin:
        self.is_taken(kind, name)
        return self._owners[kind, name][0]

    def is_taken(self, kind: str, name: str) -> bool:
        if kind in _DEFERRABLE and (kind, name) not in self._owners:
            self._complete()
        return (kind, name) in self._owners

    def all(self, kind: str) -> list[Any]:
        if kind in _DEFERRABLE:
            self._complete()
        return self.so_far(kind)

    def so_far(self, kind: str) -> list[Any]:
        """Those of the plugins that are loaded. With a family, that is all its candidates."""
        return list(self._items[kind].values())

    def get(self, kind: str, name: str, noun: str) -> Any:
        self.is_taken(kind, name)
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
