"""Layouts: where each element of a tile lives.

A layout is a linear map over GF(2). Each bit of a register, lane or wave number (or of an offset
into shared memory) has a *basis*, a point of the tile. An index holds the element at the XOR of
the bases of its set bits. This 4x8 tile has two elements in each of 16 lanes:

    Layout({"row": 4, "col": 8}, register=steps("col", 1, 2),
           lane=steps("col", 2, 8) + steps("row", 1, 4))

A zero basis makes copies. An extent such as 96 is a power of two (its *span*, 32) repeated an odd
number of times; the repeats are the outermost part of the register number or of the offset.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence

from attrs import Factory, field, frozen

from rocke._errors import IRError

__all__ = ["Layout", "Point", "combine", "rank", "span", "steps"]


class Point(Mapping[str, int]):
    """Coordinates by axis name. A missing axis is 0, and `^` is addition over GF(2)."""

    __slots__ = ("_coordinates",)

    def __init__(self, /, **coordinates: int) -> None:
        self._coordinates: dict[str, int] = {}
        for axis in sorted(coordinates):
            if at := coordinates[axis]:
                self._coordinates[axis] = at

    def __getitem__(self, axis: str) -> int:
        return self._coordinates.get(axis, 0)

    def __contains__(self, axis: object) -> bool:
        return axis in self._coordinates

    def __iter__(self) -> Iterator[str]:
        return iter(self._coordinates)

    def items(self) -> ItemsView[str, int]:
        return self._coordinates.items()

    def __len__(self) -> int:
        return len(self._coordinates)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Point) and self._coordinates == other._coordinates

    def __hash__(self) -> int:
        return hash(tuple(self._coordinates.items()))

    def __xor__(self, other: Point) -> Point:
        if not (self._coordinates and other._coordinates):
            return self if self._coordinates else other
        total = self._coordinates.copy()
        for axis, at in other._coordinates.items():
            total[axis] = total.get(axis, 0) ^ at
        return Point(**total)

    def __repr__(self) -> str:
        return f"Point({', '.join(f'{axis}={at}' for axis, at in self.items())})"

    def without(self, axis: str) -> Point:
        return Point(**{**self, axis: 0})


@functools.lru_cache(maxsize=1024, typed=True)
def steps(axis: str, start: int, stop: int) -> tuple[Point, ...]:
    """The bases that count along `axis` from the power of two `start` up to `stop`."""
    return tuple(
        Point(**{axis: 1 << bit}) for bit in range(start.bit_length() - 1, stop.bit_length() - 1)
    )


def span(extent: int) -> int:
    """The largest power of two that divides `extent`."""
    return extent & -extent


def combine(bases: Sequence[int], index: int) -> int:
    """The XOR of the bases at the set bits of `index`."""
    total = 0
    for basis in bases:
        if not index:
            break
        if index & 1:
            total ^= basis
        index >>= 1
    return total


def rank(vectors: Iterable[int]) -> int:
    """How many of these bit vectors are independent."""
    basis: list[int] = []
    for vector in vectors:
        for pivot in basis:
            if vector ^ pivot < vector:
                vector ^= pivot
        if vector:
            basis.append(vector)
    return len(basis)


def _points(bases: Iterable[Point]) -> tuple[Point, ...]:
    return tuple(bases)


@functools.lru_cache(maxsize=256)
def _sums(origins: tuple[Point, ...], bases: tuple[Point, ...]) -> tuple[Point, ...]:
    points = [Point()]
    for basis in bases:
        points += [point ^ basis for point in points]
    return tuple(origin ^ point for origin in origins for point in points)


@frozen(cache_hash=True)
class Layout:
    """A tile held in registers (`register`, `lane`, `wave`) or in shared memory (`offset`).

    `padding=(n, p)` leaves p elements unused after every n; n is a power of two.
    """

    shape: Mapping[str, int] = field(eq=lambda shape: tuple(shape.items()))
    register: tuple[Point, ...] = field(default=(), converter=_points)
    lane: tuple[Point, ...] = field(default=(), converter=_points)
    wave: tuple[Point, ...] = field(default=(), converter=_points)
    offset: tuple[Point, ...] = field(default=(), converter=_points)
    padding: tuple[int, int] = Factory(lambda: (1, 0))

    def __attrs_post_init__(self) -> None:
        if any(extent < 1 for extent in self.shape.values()):
            raise IRError(f"a tile's extents must be positive, not {dict(self.shape)}")
        held = self.register + self.lane + self.wave
        if held and self.offset:
            raise IRError("a layout is for registers or for shared memory, not for both")
        for basis in held + self.offset:
            if any(not 0 < at < span(self.shape.get(axis, 1)) for axis, at in basis.items()):
                raise IRError(f"{basis} lies outside the span of the tile {dict(self.shape)}")
        bits = self.block_size.bit_length() - 1
        if rank(map(self._pack, held + self.offset)) != bits or len(self.offset) > bits:
            raise IRError(f"the bases miss or repeat elements of the tile {dict(self.shape)}")
        if self.padding[0].bit_count() != 1 or self.padding[1] < 0:
            raise IRError(f"padding {self.padding} must be (a power of two, at least 0)")

    @functools.cached_property
    def block_size(self) -> int:
        """The elements in one repeat."""
        return math.prod(map(span, self.shape.values()))

    @functools.cached_property
    def blocks(self) -> tuple[Point, ...]:
        """The origin of each repeat."""
        starts = (range(0, extent, span(extent)) for extent in self.shape.values())
        origins = itertools.product(*starts)
        return tuple(Point(**dict(zip(self.shape, origin, strict=True))) for origin in origins)

    @functools.cached_property
    def elements(self) -> tuple[Point, ...]:
        """The element in each register of thread 0. Another thread's is its own origin XOR this."""
        return _sums(self.blocks, self.register)

    def element(self, register: int, lane: int = 0, wave: int = 0) -> Point:
        """The element that one register of one thread holds."""
        point = self.elements[register]
        for bases, index in ((self.lane, lane), (self.wave, wave)):
            for bit, basis in enumerate(bases):
                if index >> bit & 1:
                    point ^= basis
        return point

    def offset_of(self, point: Point) -> int:
        """Where in shared memory an element is, before padding. Linear within a repeat."""
        block = within = 0
        for axis, extent in self.shape.items():
            length = span(extent)
            repeat, at = divmod(point[axis], length)
            block = block * (extent // length) + repeat
            within ^= combine(self._inverse[axis], at)
        return block * self.block_size + within

    def padded(self, offset: int) -> int:
        return offset + offset // self.padding[0] * self.padding[1]

    @property
    def size(self) -> int:
        """The elements of shared memory that the tile takes, its padding included."""
        return self.padded(math.prod(self.shape.values()))

    def renamed(self, names: Mapping[str, str]) -> Layout:
        """The same layout with some axes called otherwise."""

        def rename(point: Mapping[str, int]) -> dict[str, int]:
            return {names.get(axis, axis): at for axis, at in point.items()}

        dimensions = (self.register, self.lane, self.wave, self.offset)
        register, lane, wave, offset = ([Point(**rename(b)) for b in d] for d in dimensions)
        return Layout(rename(self.shape), register, lane, wave, offset, self.padding)

    def onto(self, axes: Iterable[str]) -> Layout:
        """That of a tile with only these axes, which the same threads can broadcast to this one."""
        shape = {axis: self.shape[axis] for axis in axes}

        def projected(bases: Iterable[Point]) -> list[Point]:
            return [Point(**{axis: basis[axis] for axis in shape}) for basis in bases]

        register: list[Point] = []
        for basis in projected(self.register):
            if rank(map(self._pack, (*register, basis))) > len(register):
                register.append(basis)
        return Layout(shape, register, projected(self.lane), projected(self.wave))

    def _pack(self, point: Point) -> int:
        packed = 0
        for axis, extent in self.shape.items():
            packed = packed * span(extent) + point[axis]
        return packed

    @functools.cached_property
    def _inverse(self) -> Mapping[str, list[int]]:
        """For each bit of each axis, the offset that it stands for (Gauss-Jordan elimination)."""
        if len(self.offset) != self.block_size.bit_length() - 1:
            raise IRError("this layout is for registers; shared memory needs one with `offset`")
        rows = [(self._pack(basis), 1 << bit) for bit, basis in enumerate(self.offset)]
        for index in range(len(rows)):
            point, offset = rows[index]
            rows = [
                (p ^ point, o ^ offset) if other != index and p & span(point) else (p, o)
                for other, (p, o) in enumerate(rows)
            ]
        solved = dict(rows)
        return {
            axis: [solved[self._pack(unit)] for unit in steps(axis, 1, span(extent))]
            for axis, extent in self.shape.items()
        }
