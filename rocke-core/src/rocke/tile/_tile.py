"""A tile held in the registers of a workgroup."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from attrs import frozen

from rocke._errors import IRError
from rocke.ir import Scalar, Vector, i1
from rocke.lang import Value, maximum, minimum, vector
from rocke.lang._lifting import Liftable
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
class Tile(Liftable):
    """Each thread's registers, in order, as vectors of one length.

    Operators and `elementwise` functions work element by element. A number, a scalar value, or a
    tile that lacks some of the axes (as `reduce` gives) is spread over the rest, on either side.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to these operators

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
        return Tile(layout, tuple(self.spread(layout, min(self.width, 1 << len(layout.register)))))

    def in_chunks(self, width: int) -> Tile:
        """The same registers as vectors of that length, which a loop then carries packed."""
        return Tile(self.layout, tuple(self.spread(self.layout, width)))

    def each(self, function: Callable[..., Value], *others: Tile) -> Tile:
        """`map` for a function of scalars, such as one that loads."""
        columns = [tile.spread(self.layout, 1) for tile in (self, *others)]
        results = (function(*(item[0] for item in row)) for row in zip(*columns, strict=True))
        return Tile(self.layout, tuple(vector([result]) for result in results))

    def map(self, function: Callable[..., Value], *others: Tile | Value | float) -> Tile:
        """Apply an element-wise function of vectors to this tile and `others`."""
        result: Tile = self.lift(function, (self, *others), slice(0))
        return result

    @classmethod
    def lift(cls, function: Callable[..., Any], operands: Sequence[Any], alike: slice) -> Any:
        for operand in operands:
            if isinstance(operand, Liftable) and not isinstance(operand, Tile):
                return operand.lift(function, operands, alike)
        tiles = [operand for operand in operands if isinstance(operand, Tile)]
        layout = functools.reduce(_covering, (tile.layout for tile in tiles))
        width = next((tile for tile in tiles if tile.layout is layout), tiles[0]).width
        count = len(layout.elements) // width
        columns = (
            x.spread(layout, width) if isinstance(x, Tile) else [x] * count for x in operands
        )
        results = tuple(map(function, *columns))
        if isinstance(results[0], tuple):
            return tuple(cls(layout, chunks) for chunks in zip(*results, strict=True))
        return cls(layout, results)

    def sum(self, axis: str | Sequence[str]) -> Tile:
        """The sum along an axis, or along several, in the tile's own type."""
        return self._reduced(operator.add, axis)

    def max(self, axis: str | Sequence[str]) -> Tile:
        """The largest element along an axis, or along several. As in `maximum`, NaNs lose."""
        return self._reduced(operator.or_ if self.dtype == i1 else maximum, axis)

    def min(self, axis: str | Sequence[str]) -> Tile:
        """The smallest element along an axis, or along several. As in `minimum`, NaNs lose."""
        return self._reduced(operator.and_ if self.dtype == i1 else minimum, axis)

    def _reduced(self, combine: Callable[[Value, Value], Value], over: str | Sequence[str]) -> Tile:
        from rocke.tile._reduce import reduce  # It is written in terms of this class.

        return reduce(self, combine, over=over)

    def to(self, dtype: Scalar) -> Tile:
        return self.map(lambda chunk: chunk.to(dtype))

    def spread(self, theirs: Layout, width: int) -> list[Value]:
        """The chunks in a layout that gives each thread elements that it has."""
        if width == self.width and theirs == self.layout:
            return list(self.chunks)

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
            _refuse(theirs, mine)
        indices = [register[element] for element in wanted]
        return [self.registers(indices[at : at + width]) for at in range(0, len(indices), width)]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __xor__, __rxor__ = _operators(operator.xor)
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

    def __abs__(self) -> Tile:
        return self.map(abs)

    def __invert__(self) -> Tile:
        return self.map(operator.invert)

    def __bool__(self) -> bool:
        fail("a tile has no truth in Python; choose with where(condition, a, b)")


def _covering(a: Layout, b: Layout) -> Layout:
    """The layout that has the axes of both."""
    if b.shape.keys() <= a.shape.keys():
        return a
    if a.shape.keys() <= b.shape.keys():
        return b
    lane, wave = (
        [Point(**{**x, **y}) for x, y in zip(*bases, strict=False)]
        for bases in ((a.lane, b.lane), (a.wave, b.wave))
    )
    try:
        return Layout({**a.shape, **b.shape}, dict.fromkeys(a.register + b.register), lane, wave)
    except IRError:
        _refuse(a, b)


def _refuse(a: Layout, b: Layout) -> NoReturn:
    tiles = f"tiles of {dict(a.shape)} and {dict(b.shape)}"
    for axis, extent in a.shape.items():
        if b.shape.get(axis, extent) != extent:
            fail(f"{tiles} differ in their extent along {axis!r}")
    fail(f"{tiles} are not held by the same threads; move one with convert_layout()")


def require_tile(tile: object, verb: str) -> Tile:
    if not isinstance(tile, Tile):
        hint = "; call its read(layout) first" if hasattr(tile, "read") else ""
        fail(f"{verb} takes a tile in registers, not a {type(tile).__name__}{hint}")
    return tile


def require_axis(layout: Layout, axis: str) -> None:
    if axis not in layout.shape:
        fail(f"the tile has no axis {axis!r}; it has {', '.join(layout.shape) or 'none'}")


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
