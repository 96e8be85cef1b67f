"""Takes the state of a loop or a branch apart into its values, and puts it together again."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from rocke.ir import SSAValue
from rocke.lang._tracer import fail
from rocke.lang._value import Value
from rocke.layout import Layout

State = TypeVar("State")


def _parts(state: Any) -> dict[Hashable, Any] | None:
    if isinstance(state, tuple | list):
        return dict(enumerate(state))
    if isinstance(state, dict):
        return state
    if attrs.has(type(state)) and not isinstance(state, Layout):
        return {field.name: getattr(state, field.name) for field in attrs.fields(type(state))}
    return None


def values_of(state: object, like: object, path: str = "state") -> list[SSAValue]:
    """The values in `state`, which may differ from `like` in nothing else."""
    if isinstance(state, Value) and isinstance(like, Value):
        if state.type != like.type:
            fail(f"{path} changes from {like.type} to {state.type}")
        return [state.ssa]
    parts, expected = _parts(state), _parts(like)
    if parts is not None and expected is not None and parts.keys() == expected.keys():
        if attrs.has(type(like)) and type(state) is not type(like):
            fail(f"{path} changes from a {type(like).__name__} to a {type(state).__name__}")
        return [
            v for key in expected for v in values_of(parts[key], expected[key], f"{path}.{key}")
        ]
    if isinstance(state, Value) or isinstance(like, Value) or parts or expected or state != like:
        fail(f"{path} changes from {like!r} to {state!r}; only traced values can, so use const()")
    return []


def rebuild(like: State, values: Sequence[SSAValue]) -> State:
    """`like` with other values in it."""
    rebuilt: State = _rebuild(like, iter(values))
    return rebuilt


def _rebuild(like: Any, values: Iterator[SSAValue]) -> Any:
    if isinstance(like, Value):
        return Value(next(values), like.type)
    old = _parts(like) or {}
    new = {key: _rebuild(part, values) for key, part in old.items()}
    if all(new[key] is part for key, part in old.items()):
        return like
    if isinstance(like, dict):
        return new
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(new.values())
    record = copy.copy(like)
    for name, part in new.items():
        object.__setattr__(record, str(name), part)
    return record
