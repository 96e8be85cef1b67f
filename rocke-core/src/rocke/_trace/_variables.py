"""Finds what a loop's body or a branch changes, among a function's variables and all they hold.

A change may be to a variable, or to a part of a tuple, a list, a dict or an object, whether that
is replaced or changed in place. A function's parts are the `nonlocal` variables that it assigns.
"""

from __future__ import annotations

import collections
import copy
import dis
import functools
import inspect
import types
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from rocke._trace._collectives import Kind
from rocke._trace._elementwise import as_node, broadcast
from rocke._trace._nodes import Node
from rocke._trace._tile import Tile, unwrapped
from rocke._trace._types import promoted
from rocke.ir import f32

Path = tuple[Hashable, ...]
"""A variable's name, and then the keys that lead to a part of its value."""

CONTROL = "_rocke_control"
"""The variables whose names begin so are the rewriter's own."""

_DEEPEST = 8
_FORM = object()
"""The key of the leaf that says what a container is, since that cannot depend on the path."""


@functools.lru_cache(maxsize=1024)
def _nonlocals(code: types.CodeType) -> frozenset[str]:
    stored = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF")
    return frozenset(stored).intersection(code.co_freevars)


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    assigned = _nonlocals(function.__code__)
    return {name: cell for name, cell in cells if name in assigned and cell != types.CellType()}


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, set):
        return dict.fromkeys(value)
    if inspect.isfunction(value):
        return {name: cell.cell_contents for name, cell in _cells(value).items()} or None
    kind = type(value)
    package = kind.__module__.split(".")
    is_opaque = package[0] == "rocke" and package[1:2] != ["parts"]
    if is_opaque or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return None
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    slots = [x.__name__ for x in members if inspect.ismemberdescriptor(x)]
    if not (slots or hasattr(value, "__dict__")):
        return None
    return {x: getattr(value, x) for x in slots if hasattr(value, x)} | getattr(
        value, "__dict__", {}
    )


def _refilled(container: Any, parts: Mapping[Any, Any]) -> Any:
    """The container with those parts. All but a tuple is changed in place."""
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(parts.values())
    if isinstance(container, list | collections.deque):
        container.clear()
        container.extend(parts.values())
    elif isinstance(container, dict | set):
        container.clear()
        container.update(parts)
    elif inspect.isfunction(container):
        for name, part in parts.items():
            _cells(container)[name].cell_contents = part
    else:
        for name in (_parts(container) or {}).keys() - parts.keys():
            object.__delattr__(container, name)
        for name, part in parts.items():
            object.__setattr__(container, name, part)
    return container


def is_same(a: Any, b: Any) -> bool:
    return a is b or (
        type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)
    )


class Snapshot:
    """A function's variables at one moment.

    Attributes:
        leaves: For each variable, its parts that have no parts of their own.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = {x: value for x, value in variables.items() if not x.startswith(CONTROL)}
        self.leaves: dict[str, dict[Path, Any]] = {name: {} for name in self.variables}
        self._containers: dict[Path, tuple[Any, dict[Any, Any]]] = {}
        for name, value in self.variables.items():
            self._add(self.leaves[name], (name,), value, ())

    def _add(
        self, leaves: dict[Path, Any], path: Path, value: Any, within: tuple[int, ...]
    ) -> None:
        parts = None if len(within) > _DEEPEST or id(value) in within else _parts(value)
        if parts is None:
            leaves[path] = value
            return
        self._containers[path] = value, parts
        leaves[(*path, _FORM)] = value.__code__ if inspect.isfunction(value) else type(value)
        for key, part in parts.items():
            self._add(leaves, (*path, key), part, (*within, id(value)))

    def restored(self) -> dict[str, Any]:
        """The variables, with all that they hold as it was."""
        for container, parts in self._containers.values():
            now = _parts(container) or {}
            if now.keys() != parts.keys() or any(now[key] is not parts[key] for key in now):
                _refilled(container, parts)
        return dict(self.variables)

    def shared_with(self, other: Snapshot) -> set[Path]:
        """Where both have one container, so that a change to it was made in place."""
        theirs = other._containers
        return {
            at for at, (x, _) in self._containers.items() if at in theirs and theirs[at][0] is x
        }


def assign(variables: dict[str, Any], path: Path, value: Any, in_place: Collection[Path]) -> None:
    def changed(container: Any, depth: int) -> Any:
        if depth == len(path):
            return value
        parts = _parts(container) or {}
        old = parts[path[depth]]
        if (new := changed(old, depth + 1)) is old:
            return container
        own = container if path[:depth] in in_place else copy.copy(container)
        return _refilled(own, {**parts, path[depth]: new})

    variables[str(path[0])] = changed(variables[str(path[0])], 1)


def joint_kind(a: Any, b: Any) -> Kind | None:
    """That of a variable that may hold either, or None if there is none. It has all their edges.

    A Python float counts as fp32, so that a sum which starts at 0 is not kept in 16 bits.
    """
    given = [x.node if isinstance(x, Tile) else x for x in (a, b)]
    given = [x.item() if isinstance(x, np.generic) else x for x in given]
    if not all(isinstance(x, Node | int | float) for x in given):
        return None
    nodes = [x for x in given if isinstance(x, Node)]
    numbers = [x for x in given if not isinstance(x, Node)]
    shapes = sorted((node.shape for node in nodes), key=len) or [{}]
    if not shapes[0].items() <= shapes[-1].items():
        return None
    dtypes = {node.dtype for node in nodes}
    dtype = next(iter(dtypes)) if len(dtypes) == 1 and not numbers else promoted(dtypes, numbers)
    if numbers and (wide := promoted([dtype])).bits < 32:
        dtype = f32 if wide.kind == "float" else promoted([wide, as_node(numbers[0]).dtype])
    return dtype, shapes[-1], tuple(dict.fromkeys(x for node in nodes for x in node.edges))


def fitted(value: Any, kind: Kind) -> Node:
    """A tile or a number, with that type and shape."""
    return broadcast(as_node(unwrapped(value), kind[0]), kind[1])
