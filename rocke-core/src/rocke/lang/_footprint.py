"""What the tracer notes of each access to global memory, for `order_accesses` to read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from attrs import Factory, frozen

from rocke.ir import SSAValue

Integer = SSAValue | int

ACCESS = "access"
"""Names the op that stands for a footprint."""

TOGETHER = "together"
"""The first so many `threads` all run the block that has this op, or else none of them does."""

INDEPENDENT = "independent"
"""No iteration of the loop whose body has this op depends on another."""

APART = "apart"
"""From this op on, some waves may run so many `barriers` ahead of the others."""

NOTES = frozenset({ACCESS, TOGETHER, INDEPENDENT, APART})
"""The ops that only `order_accesses` reads. No finished kernel has one."""


@frozen(eq=False)
class Origin:
    """A pointer, as `anchor` and so many strides along each axis."""

    anchor: SSAValue
    strides: Mapping[str, Integer] = Factory(dict)
    starts: Mapping[str, tuple[Integer, ...]] = Factory(dict)


@frozen(eq=False)
class Tiling:
    """How a workgroup covers a tile.

    Attributes:
        owners: Equal for two accesses that give each element to the same thread. None if several
            threads access one element.
        is_spread: Whether the waves hold different elements.
        skipped: Bytes beyond the origin.
        transforms: What else the addresses depend on.
    """

    shape: Mapping[str, int]
    element_bytes: int
    owners: Hashable
    is_spread: bool
    skipped: Integer
    transforms: tuple[Hashable, ...]


@frozen(eq=False)
class Footprint:
    """A tile's access, or with no `tiling` one thread's. An asynchronous copy joins a `queue`."""

    origin: Origin
    writes: bool
    tiling: Tiling | None = None
    queue: str | None = None
    is_atomic: bool = False
