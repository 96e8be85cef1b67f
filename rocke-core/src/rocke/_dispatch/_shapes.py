"""A request as a shape: the fields that a file can hold. Dispatch records those that it meets."""

from __future__ import annotations

import contextlib
import functools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from rocke._registry import warn_once
from rocke.plugin import Request


def shape_fields(request_class: type) -> Iterator[Any]:
    fields = attrs.fields(request_class)
    return (f for f in fields if f.name != "arch" and f.metadata.get("option", True))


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


def shape_line(family: str, arch: str | None, request: Request) -> str:
    """The line of JSON that stands for a request in a file of shapes."""
    return json.dumps({"family": family, "arch": arch, **shape_of(request)}, default=str)


@functools.lru_cache(maxsize=4096)
def record(path: str, line: str) -> None:
    """In one write, so that processes can share the file."""
    try:
        with Path(path).expanduser().open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())
    except OSError as error:
        warn_once(f"cannot record shapes in {path}: {error.strerror}")
