"""Loads one plugin, and checks what it declares."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import importlib_metadata
import pluggy
from attrs import Factory, frozen

from rocke._errors import PluginError, choices
from rocke.expr import Condition, Expr
from rocke.ir import CORE_OPS
from rocke.plugin import Candidate, Heuristic, Pass
from rocke.plugin._hooks import API_VERSION, KINDS, PROJECT, Hooks


@frozen
class Source:
    """Where a plugin comes from. Its metadata is slow to parse, and only messages need it.

    One that `is_deferred` has only families and their candidates, and is loaded on demand.
    """

    name: str
    load: Callable[[], object]
    _metadata: importlib_metadata.Distribution | None = None
    is_deferred: bool = False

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


def collect(source: Source) -> Plugin:
    """Whatever goes wrong becomes the plugin's `error`."""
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
                family = item.family if kind == "candidates" else name
                if source.is_deferred and not (
                    kind == "families" or (family in declared["families"] and kind == "candidates")
                ):
                    raise PluginError(
                        f"rocke_{kind} gave {name!r}, but a plugin in {PROJECT}.families may "
                        f"give only families and their candidates; use the group {PROJECT}"
                    )
                declared[kind][name] = item
    except (Exception, SystemExit) as error:  # whatever it raises, the others must keep working
        return Plugin(source, {}, f"{type(error).__name__}: {error}")
    return Plugin(source, dict(declared))
