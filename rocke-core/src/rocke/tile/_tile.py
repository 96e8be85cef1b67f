"""A tile held in the registers of a workgroup."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from attrs import frozen

from rocke.ir import Scalar, Vector
from rocke.lang import Value, vector
from rocke.lang._tracer import fail
from rocke.lang._value import as_value
from rocke.layout import Layout, Point
from rocke.tile._addressing import PerThread, Run

_Operator = Callable[["Tile", "Tile | Value | float"], "Tile"]


def _operators(function: Callable[[Value, Value], Value]) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: self.map(function, other),
        lambda self, other: self.map(lambda a, b: function(b, a), other),
    )


@frozen(eq=False)
class Tile:
    """Each thread's registers, in order, as vectors of one length.

    Operators work element by element. A number, a scalar value, or a tile that lacks some of the
    axes (as `reduce` gives) is spread over the rest.
    """

    layout: Layout
    chunks: tuple[Value, ...]

    @classmethod
    def full(cls, layout: Layout, value: Value | float, dtype: Scalar, width: int = 0) -> Tile:
        """A tile of one value, in chunks of `width`."""
        width = width or min(4, 1 << len(layout.register))
        chunk = as_value(value, Vector(dtype, width))
        return cls(layout, (chunk,) * (len(layout.elements) // width))

    @classmethod
    def coordinates(cls, layout: Layout, axis: str, start: Value | int = 0) -> Tile:
        """`start` and each element's own coordinate along `axis`, as i32."""
        require_axis(layout, axis)
        position = PerThread(layout, lambda point: point[axis])
        parts = map(position.split, layout.elements)
        return cls(layout, tuple(vector([value + start + constant]) for value, constant in parts))

    @property
    def dtype(self) -> Scalar:
        return self.chunks[0].dtype

    @property
    def width(self) -> int:
        return self.chunks[0].length

    def registers(self, indices: Sequence[int]) -> Value:
        """A vector of some of the thread's registers: 1, 2, 4 or another power of two of them."""
        return gather(self.chunks, indices)

    def read(self, layout: Layout) -> Tile:
        """In a layout that gives each thread elements that it has, as `SharedTile.read` would."""
        if layout == self.layout:
            return self
        return Tile(layout, tuple(self._spread(layout, min(self.width, 1 << len(layout.register)))))

    def in_chunks(self, width: int) -> Tile:
        """The same registers as vectors of that length, which a loop then carries packed."""
        return Tile(self.layout, tuple(self._spread(self.layout, width)))

    def each(self, function: Callable[..., Value], *others: Tile) -> Tile:
        """`map` for a function of scalars, such as one that loads."""
        columns = [tile._spread(self.layout, 1) for tile in (self, *others)]
        results = (function(*(item[0] for item in row)) for row in zip(*columns, strict=True))
        return Tile(self.layout, tuple(vector([result]) for result in results))

    def map(self, function: Callable[..., Value], *others: Tile | Value | float) -> Tile:
        """Apply an element-wise function of vectors to this tile and `others`."""
        columns: list[Sequence[Value | float]] = [
            other._spread(self.layout, self.width)
            if isinstance(other, Tile)
            else [other] * len(self.chunks)
            for other in others
        ]
        return Tile(self.layout, tuple(map(function, self.chunks, *columns)))

    def to(self, dtype: Scalar) -> Tile:
        return self.map(lambda chunk: chunk.to(dtype))

    def _spread(self, theirs: Layout, width: int) -> list[Value]:
        def project(point: Point) -> Point:
            return Point(**{axis: point[axis] for axis in self.layout.shape})

        mine = self.layout
        register = {element: index for index, element in enumerate(mine.elements)}
        wanted = list(map(project, theirs.elements))
        if not (
            mine.shape.items() <= theirs.shape.items()
            and mine.lane + mine.wave == tuple(map(project, theirs.lane + theirs.wave))
            and all(element in register for element in wanted)
        ):
            fail(
                f"tiles of {dict(theirs.shape)} and {dict(mine.shape)} are not held by the same "
                "threads; put the larger first, or use relayout()"
            )
        indices = [register[element] for element in wanted]
        return [self.registers(indices[at : at + width]) for at in range(0, len(indices), width)]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __lt__, __gt__ = _operators(lambda a, b: a < b)
    __le__, __ge__ = _operators(lambda a, b: a <= b)
    __hash__ = object.__hash__

    def __eq__(self, other: Tile | Value | float) -> Tile:  # type: ignore[override]
        return self.map(operator.eq, other)

    def __ne__(self, other: Tile | Value | float) -> Tile:  # type: ignore[override]
        return self.map(operator.ne, other)

    def __neg__(self) -> Tile:
        return self.map(operator.neg)

    def __invert__(self) -> Tile:
        return self.map(operator.invert)

    def __bool__(self) -> bool:
        fail("a tile has no truth in Python; choose with condition.map(where, a, b)")


def require_axis(layout: Layout, axis: str) -> None:
    if axis not in layout.shape:
        fail(f"the tile has no axis {axis!r}; it has {', '.join(layout.shape)}")


def gather(chunks: Sequence[Value], indices: Sequence[int]) -> Value:
    """The chosen elements of the chunks laid end to end."""
    width = chunks[0].length
    sources = list(dict.fromkeys(index // width for index in indices))
    if len(sources) > 2:
        half = len(indices) // 2
        low, high = gather(chunks, indices[:half]), gather(chunks, indices[half:])
        return low.pick(range(len(indices)), then=high)
    local = [sources.index(index // width) * width + index % width for index in indices]
    return chunks[sources[0]].pick(local, then=chunks[sources[-1]])


def assemble(layout: Layout, runs: Sequence[Run], vectors: Sequence[Value]) -> Tile:
    """The tile whose `runs` of registers hold `vectors`."""
    order = [register for run in runs for register in run]
    position, width = sorted(range(len(order)), key=order.__getitem__), len(runs[0])
    starts = range(0, len(order), width)
    return Tile(layout, tuple(gather(vectors, position[at : at + width]) for at in starts))


def on_demand(
    runs: Sequence[Run], fetch: Callable[[Run], Value]
) -> Callable[[Sequence[int]], Value]:
    """A tile's `registers`, of which each run is fetched when it is first needed."""
    place = {register: (run, at) for run in runs for at, register in enumerate(run)}
    fetched = functools.cache(fetch)

    def registers(indices: Sequence[int]) -> Value:
        needed = list(dict.fromkeys(place[index][0] for index in indices))
        starts = {run: number * len(run) for number, run in enumerate(needed)}
        positions = [starts[place[index][0]] + place[index][1] for index in indices]
        return gather(list(map(fetched, needed)), positions)

    return registers
