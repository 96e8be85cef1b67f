"""Linear algebra over GF(2) on a layout's bases, for planning exchanges."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from attrs import evolve

from rocke.layout import Layout, Point


class Subspace:
    """The span of some points. Those that lie in the span of earlier ones are never used."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self.points: list[Point] = []
        self._rows: list[tuple[str, int, Point, int]] = []  # a pivot, its row, and what makes that
        for point in points:
            self.add(point)

    def add(self, point: Point) -> Point:
        """Gives the one bit of one axis that it is the first to reach, or else the origin."""
        rest, made_of = self._reduced(point)
        made_of |= 1 << len(self.points)
        self.points.append(point)
        for axis, at in rest.items():
            self._rows.append((axis, at & -at, rest, made_of))
            return Point(**{axis: at & -at})
        return rest

    def solve(self, point: Point) -> int | None:
        """A bit for each of the points whose XOR is this one, if it lies in their span."""
        rest, made_of = self._reduced(point)
        return None if rest else made_of

    def _reduced(self, point: Point) -> tuple[Point, int]:
        made_of = 0
        for axis, bit, row, sources in self._rows:
            if point[axis] & bit:
                point, made_of = point ^ row, made_of ^ sources
        return point, made_of


def independent(points: Iterable[Point]) -> list[Point]:
    """Those that do not lie in the span of the ones before them."""
    space = Subspace()
    return [point for point in points if space.add(point)]


@functools.lru_cache(maxsize=256)
def plain(layout: Layout) -> Layout:
    """A similar layout in which each bit of each axis is one basis, and any other basis is zero."""
    space = Subspace()
    register, lane, wave = (
        [space.add(basis) for basis in bases]
        for bases in (layout.register, layout.lane, layout.wave)
    )
    return evolve(layout, register=filter(None, register), lane=lane, wave=wave)


def bits_where(truths: Iterable[object]) -> int:
    return sum(1 << bit for bit, truth in enumerate(truths) if truth)


def from_waves(layout: Layout, bases: Iterable[Point]) -> Layout:
    """The layout in which these bases of its waves count through further registers instead."""
    moved = tuple(bases)
    wave = [Point() if basis in moved else basis for basis in layout.wave]
    return evolve(layout, register=layout.register + moved, wave=wave)


def remapped(layout: Layout, axis: str, extent: int, move: Callable[[int], int]) -> Layout:
    """With a linear map applied to one axis. Registers that then add nothing are dropped."""
    register, lane, wave = (
        [Point(**{**basis, axis: move(basis[axis])}) for basis in bases]
        for bases in (layout.register, layout.lane, layout.wave)
    )
    return Layout({**layout.shape, axis: extent}, independent(register), lane, wave)


def coarsened(layout: Layout, axis: str, size: int) -> Layout:
    """That of one element for each `size` neighbours along the axis."""
    return remapped(layout, axis, layout.shape[axis] // size, lambda at: at // size)
