"""A request as a shape: the fields that a file can hold. Dispatch records those that it meets."""

from __future__ import annotations

import contextlib
import functools
import json
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from rocke._compile._counts import shared_spec
from rocke._dispatch._selector import Selector
from rocke._errors import ArgumentError
from rocke._registry import warn_once
from rocke.plugin import Family, Input, Request


def shape_fields(request_class: type) -> Iterator[Any]:
    fields = attrs.fields(request_class)
    return (f for f in fields if f.name != "arch" and f.metadata.get("option", True))


@functools.lru_cache(maxsize=64)
def hidden_inputs(family: Family) -> Mapping[str, Input]:
    """The inputs of its problem that are no fields: Python reads them off a call's arrays."""
    steps = family.problem.steps if family.problem and hasattr(family.request, "stating") else ()
    fields = {field.name for field in shape_fields(family.request)}
    return {x.name: x for x in steps if isinstance(x, Input) and x.name not in fields}


def make_request(family: Family, fields: Mapping[str, Any]) -> Request:
    """The request with these fields, which may include hidden inputs."""
    hidden = {name: x for name, x in fields.items() if name in hidden_inputs(family)}
    request = family.request(**{name: x for name, x in fields.items() if name not in hidden})
    for name, value in hidden.items():
        if not isinstance(value, (kind := hidden_inputs(family)[name].kind, int)):
            raise ArgumentError(f"{name} is {value!r:.40}; pass a value of type {kind.__name__}")
    if hidden:
        request = request.stating(request.stated | hidden, request.arch)
        request.facts()  # This checks them.
    made: Request = request
    return made


def kind_of(hint: object) -> type:
    """What a field's text is read as."""
    return next((k for k in (bool, int, float) if k in (hint, *typing.get_args(hint))), str)


def shape_of(request: Request) -> dict[str, Any]:
    """A request's fields, less those at their default (but `dtype`) or that follow from others."""
    fields = list(shape_fields(type(request)))
    values = ((f, getattr(request, f.name)) for f in fields)
    shape = {f.alias: v for f, v in values if v != f.default or f.name == "dtype"}
    derived = [f.alias for f in fields if f.alias in shape and f.default is None]
    key = key_of(request) if derived else None
    for alias in derived:
        fewer = {name: value for name, value in shape.items() if name != alias}
        with contextlib.suppress(
            TypeError, ValueError
        ):  # it may make no request without that field
            shape = fewer if key_of(type(request)(**fewer)) == key else shape
    return shape


def key_of(request: Request) -> dict[str, Any]:
    """The facts that tell shapes apart: those named like its fields, or if one is not, all."""
    facts, names = request.facts(), [field.name for field in shape_fields(type(request))]
    return {name: facts[name] for name in (names if facts.keys() >= set(names) else facts)}


def shape_line(family: str, arch: str | None, request: Request, **hidden: Any) -> str:
    """The line of JSON that stands for a request in a file of shapes."""
    return json.dumps({"family": family, "arch": arch, **shape_of(request), **hidden}, default=str)


def exact_line(selector: Selector, request: Request) -> str:
    """`shape_line`, with the hidden inputs that it needs to be given this request's kernels."""
    family, target, known = selector.family, selector.target, hidden_inputs(selector.family)
    kind: Any = family.request
    stated: dict[str, Any] = getattr(request, "stated", {})
    fields = {name: value for name, value in stated.items() if name not in known}

    def kernels(hidden: Mapping[str, Any]) -> object:
        with contextlib.suppress(ArgumentError):
            other = kind.stating({**fields, **hidden}, target.name)
            if winner := selector.winner(other):
                return shared_spec(family, winner[2], target)
            served = (each.spec for each in selector.verdicts(other) if not each.reason)
            return next((shared_spec(family, spec, target) for spec in served), None)
        return None

    hidden = {name: stated[name] for name in known if name in stated}
    if hidden:
        # Halving finds the few that matter among many.
        wanted, groups = kernels(hidden), [list(hidden)]
        while groups:
            group = groups.pop()
            if kernels(fewer := {k: v for k, v in hidden.items() if k not in group}) == wanted:
                hidden = fewer
            elif half := len(group) // 2:
                groups += group[:half], group[half:]
    return shape_line(family.name, target.name, request, **hidden)


@functools.lru_cache(maxsize=4096)
def record(path: str, line: str) -> None:
    """In one write, so that processes can share the file."""
    try:
        with Path(path).expanduser().open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())
    except OSError as error:
        warn_once(f"cannot record shapes in {path}: {error.strerror}")
