"""A spec's lowered kernels, from the cache on disk if nothing that they depend on has changed.

A stale hit would be a silent wrong result. No key can hold all of a program's memory, so only a
family that says it `is_pure` is served, and only while there is no plugin's pass. An entry serves
only a process in which the modules that built it hold the same functions and constants.
Whatever else cannot be put in the key, such as a spec that holds a function, is traced too.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import zlib
from collections.abc import Mapping
from typing import Any

import attrs

from rocke._compile._cache import load, store
from rocke._compile._compiler import Lowered
from rocke._compile._lowering import backend, chosen_engine
from rocke._compile._namespaces import building_modules, namespace_digest
from rocke._compile._sources import source_digest
from rocke._registry import registry
from rocke.ir._types import parse_parameter_type
from rocke.plugin import Family
from rocke.target import Target

_BUILDING = ("families", "targets", "ops", "engines")
"""The kinds of declaration that have a part in a spec's LLVM IR."""


def lowered_kernels(family: Family, spec: Any, target: Target, flavor: str) -> list[Lowered]:
    key = _key(family, spec, target, flavor)
    if key and (entry := load(key)):
        modules, digest, rows = json.loads(zlib.decompress(entry))
        if namespace_digest(modules) == digest:
            return [
                Lowered(name, threads, tuple((n, parse_parameter_type(t)) for n, t in own), *texts)
                for name, threads, own, *texts in rows
            ]
    launches = family.program(spec, target).launches
    kernels = [Lowered.of(launch.build(), target, flavor) for launch in launches]
    # Tracing imports modules, so a file that was edited meanwhile may have had a part in it.
    if key and key == _key(family, spec, target, flavor):
        rows = [
            (
                k.name,
                int(k.threads),
                [(n, str(t)) for n, t in k.parameters],
                k.llvm_ir,
                k.debug_sites,
            )
            for k in kernels
        ]
        modules = building_modules(_package_of(family))
        stored = json.dumps([modules, namespace_digest(modules), rows])
        store(key, zlib.compress(stored.encode(), 1))
    return kernels


def _package_of(family: Family) -> str:
    return registry().declarer("families", family.name).source.package


def _key(family: Family, spec: Any, target: Target, flavor: str) -> str | None:
    engine, _ = chosen_engine()
    # Whether other deferred plugins are loaded must not change the key.
    own = [
        p
        for p in registry().loaded
        if not p.source.is_deferred or family.name in p.declared.get("families", ())
    ]
    plugins = [p for p in own if any(map(p.declared.get, _BUILDING))]
    if (
        backend() == "both"  # The user asks for the engines to be compared.
        or not family.is_pure
        or registry().all("passes")
        or not all(plugin.source.package for plugin in plugins)
        or family not in registry().so_far("families")
    ):
        return None
    packages = frozenset({"rocke", *(p.source.package for p in own)} - {""})
    try:
        plain = _plain(spec, packages)
    except TypeError:
        return None
    if not (sources := source_digest(packages)):
        return None
    declared = [(p.source.name, [[*p.declared.get(k, ())] for k in _BUILDING]) for p in plugins]
    lowering = flavor, engine and (engine.name, engine.build_id())
    return repr(("lowered", sources, declared, lowering, target.digest, family.name, plain))


def _plain(value: Any, packages: frozenset[str]) -> object:
    """Data whose `repr` tells all of a spec, even fields that its own `repr` or `==` passes over.

    Raises:
        TypeError: It holds more than data, or an object of a class from outside `packages`.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if kind not in (tuple, list, frozenset, dict) and kind.__module__.split(".")[0] not in packages:
        raise TypeError(kind)
    if "<locals>" in kind.__qualname__:  # Two such classes can have one name.
        raise TypeError(kind)
    if isinstance(value, enum.Enum):
        parts = [value.name, value.value]
    elif attrs.has(kind):
        parts = [getattr(value, field.name) for field in attrs.fields(kind)]
    elif dataclasses.is_dataclass(kind):
        parts = [getattr(value, field.name) for field in dataclasses.fields(kind)]
    elif isinstance(value, tuple | list | frozenset | dict):
        parts = list(value.items() if isinstance(value, Mapping) else value)
    else:
        raise TypeError(kind)
    return kind.__module__, kind.__qualname__, [_plain(part, packages) for part in parts]
