"""What a kernel's prints, assertions and watches record. Tiles write it, and launches read it.

A kernel with such *debug sites* has a last parameter that points to a debug buffer. Each thread
that reaches a site appends one record. The buffer has a `HEADER`, then one i64 for each thread,
then the records of failed assertions, and then all the others.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from rocke._errors import IRError
from rocke.ir import KernelDef, Location, Op
from rocke.layout import Layout, Point

BUFFER = "rocke_debug_buffer"
"""The name of the hidden parameter."""

HEADER = np.dtype(
    [
        (name, np.int64)
        for name in (
            "grid_x",
            "grid_y",
            "is_watching",
            "failures_next",  # the offset at which the next such record starts
            "failures_end",  # none may start here or later, but there is room for the last to end
            "failures_dropped",
            "records_next",
            "records_end",
            "records_dropped",
        )
    ]
)

Kind = Literal["print", "assert", "watch"]


@frozen
class Field:
    """A tile or a value in a record.

    Attributes:
        dtype: The name of its elements' type, as `numpy_dtype` takes it.
        size: The bytes of one element.
        shape: Of one thread's part: its registers, a vector's length, or nothing for a scalar.
        layout: A tile's.
        inside: The number of the field that tells which of a tile's elements exist.
    """

    dtype: str
    size: int
    shape: tuple[int, ...]
    layout: Layout | None = None
    inside: int | None = None


@frozen(eq=False)
class Site:
    """One call of `debug_print`, `debug_assert` or `watch`. Sites are numbered as they are traced.

    Attributes:
        items: Text, and the numbers of fields. An assertion's first is true where it fails, and a
            watch's first is its name.
        loops: For each loop round it, from the outermost on, the number of that loop's first site.
    """

    kind: Kind
    location: Location | None
    items: tuple[str | int, ...]
    fields: tuple[Field, ...]
    loops: tuple[int, ...]

    @functools.cached_property
    def record(self) -> np.dtype[Any]:
        """The form of one thread's record. Its size is a multiple of 8 bytes."""
        head = [("site", "i4"), ("thread", "i4"), ("workgroup", "i8")]
        data = [(str(n), f"u{field.size}", field.shape) for n, field in enumerate(self.fields)]
        return np.dtype([*head, ("iterations", "i8", (len(self.loops),)), *data], align=True)


def describe(sites: Sequence[Site]) -> Op:
    """The op that carries the sites in a kernel's IR."""

    def field(each: Field) -> list[Any]:
        layout: Any = each.layout
        if layout:
            bases = (layout.register, layout.lane, layout.wave)
            layout = [dict(layout.shape), *(list(map(dict, points)) for points in bases)]
        return [each.dtype, each.size, each.shape, layout, each.inside]

    rows = [[p.kind, p.location, p.items, list(map(field, p.fields)), p.loops] for p in sites]
    text = json.dumps(rows, separators=(",", ":"), default=int)
    return Op("debug_sites", attributes={"json": tuple(text.encode())})


def description_of(kernel: KernelDef) -> str:
    """The text that `read_sites` takes, or "" for a kernel with no sites."""
    if not kernel.parameters or kernel.parameters[-1].name != BUFFER:
        return ""
    try:
        (data,) = (op.attributes["json"] for op in kernel.ops if op.name == "debug_sites")
        assert isinstance(data, tuple)
        read_sites(text := bytes(data).decode())
    except (ValueError, TypeError):
        raise IRError(
            f"{kernel.name} has the parameter {BUFFER}, but no readable debug_sites op; "
            "trace it again, or rename the parameter"
        ) from None
    return text


@functools.lru_cache(maxsize=64)
def read_sites(description: str) -> tuple[Site, ...]:
    def field(dtype: str, size: int, shape: Iterable[int], layout: Any, inside: Any) -> Field:
        if layout:
            register, lane, wave = ([Point(**x) for x in points] for points in layout[1:])
            layout = Layout(layout[0], register, lane, wave)
        return Field(dtype, size, tuple(shape), layout, inside)

    return tuple(
        Site(kind, at and Location(*at), tuple(items), tuple(field(*x) for x in fields), (*loops,))
        for kind, at, items, fields, loops in json.loads(description)
    )
