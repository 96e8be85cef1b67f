"""The meaning of `rocke.dsl`'s tiles in NumPy, from its docstrings. It imports nothing of rocKE.

Only what `random_programs.py` writes is here.
"""

import functools
import math
import operator
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {
    "i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64,
    "u8": np.uint8, "u16": np.uint16, "u32": np.uint32, "u64": np.uint64,
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64,
    "fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2,
    "fp8_fnuz": ml_dtypes.float8_e4m3fnuz,
}  # fmt: skip


class UndefinedError(Exception):
    """The language refuses this, or its result depends on the order of rounding."""


def require(condition):
    if not condition:
        raise UndefinedError


def is_float(dtype):
    return dtype[0] not in "iu"


def bits(dtype):
    return 1 if dtype == "i1" else np.dtype(DTYPES[dtype]).itemsize * 8


def widened(dtype):
    return "f32" if is_float(dtype) and bits(dtype) == 8 else dtype


def for_sums(dtype):
    return dtype if bits(dtype) >= 32 else "f32" if is_float(dtype) else "i32"


def promoted(*operands):
    def wider(a, b):
        if a != b and is_float(a) and is_float(b):
            return "f64" if "f64" in (a, b) else "f32"
        return max(a, b, key=lambda x: (is_float(x), bits(x), x[0] == "u"))

    common = functools.reduce(wider, (widened(x.dtype) for x in operands if isinstance(x, Tile)))
    for number in (x for x in operands if not isinstance(x, Tile) and not is_float(common)):
        if isinstance(number, float):
            common = "f32"
        elif common == "i1" or (number < 0 and common[0] == "u"):
            require(common != "u64")
            common = "i64" if common == "u32" else "i32"
    return common


def cast(data, dtype):
    data, wanted = np.asarray(data), DTYPES[dtype]
    if data.dtype.kind in "biu" and not is_float(dtype):
        return data.astype(wanted)
    data = data.astype(np.float64)
    if dtype == "i1" or (is_float(dtype) and bits(dtype) > 8):
        return data.astype(wanted)
    limits = ml_dtypes.finfo(wanted) if is_float(dtype) else np.iinfo(wanted)
    return np.clip(data, float(limits.min), float(limits.max)).astype(wanted)


class Edge(NamedTuple):
    """Elements exist only where `mask` holds. It comes from the range along `origin`."""

    mask: "Tile"
    origin: str


def joint(*tiles):
    shape = {}
    for axis, extent in (item for tile in tiles for item in tile.shape.items()):
        require(shape.setdefault(axis, extent) == extent)
    return shape, tuple({id(edge): edge for tile in tiles for edge in tile.edges}.values())


def as_tile(value, dtype=None):
    if not isinstance(value, Tile):
        own = "f64" if isinstance(value, float) else "i64"
        return Tile((), value, own).to(dtype or own[0] + "32")
    return value.to(dtype) if dtype else value


def lifted(function, *operands, gives=None, least="i1"):
    dtype = promoted(*operands)
    dtype = least if dtype == "i1" or (is_float(least) and not is_float(dtype)) else dtype
    tiles = [as_tile(x, dtype) for x in operands]
    shape, edges = joint(*tiles)
    arrays = (x.over(shape).astype(np.float64 if is_float(dtype) else x.data.dtype) for x in tiles)
    return Tile(shape, function(*arrays), gives or dtype, edges).exact()


def _operator(function, **options):
    return (
        lambda a, b: lifted(function, a, b, **options),
        lambda a, b: lifted(function, b, a, **options),
    )


def _name(axis):
    return getattr(axis, "name", axis)


class Tile:
    __hash__ = object.__hash__

    def __init__(self, axes, data, dtype, edges=()):
        self.data, self.dtype, self.edges = np.array(cast(data, dtype)), dtype, tuple(edges)
        self.shape = dict(zip(axes, self.data.shape, strict=True))

    def over(self, shape):
        """Its array, with those axes in that order."""
        own = list(self.shape)
        data = self.data.transpose([own.index(axis) for axis in shape if axis in own])
        return np.broadcast_to(
            data.reshape([self.shape.get(x, 1) for x in shape]), [*shape.values()]
        )

    def exists(self, shape=None, axes=None):
        """By all its edges, or by those along some axes."""
        shape = shape or self.shape
        masks = (x.mask for x in self.edges if axes is None or x.mask.shape.keys() & axes)
        everywhere = np.ones([*shape.values()], bool)
        return functools.reduce(operator.and_, (x.over(shape) for x in masks), everywhere)

    def exact(self):
        """Floats are kept to short multiples of 1/16, so that any order of sums gives the same."""
        if is_float(self.dtype):
            values = self.data.astype(np.float64)[self.exists()] * 16
            require(np.all((values == np.rint(values)) & (abs(values) < 2**21)))
        return self

    __add__, __radd__ = _operator(np.add, least="i32")
    __sub__, __rsub__ = _operator(np.subtract, least="i32")
    __mul__, __rmul__ = _operator(np.multiply, least="i32")
    __truediv__, _ = _operator(np.divide, least="f32")
    __floordiv__, _ = _operator(np.floor_divide, least="i32")
    __mod__, _ = _operator(np.mod, least="i32")
    __pow__, _ = _operator(np.power, least="i32")
    __and__, __rand__ = _operator(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor)
    __lshift__, _ = _operator(np.left_shift)
    __rshift__, _ = _operator(np.right_shift)
    __lt__, __gt__ = _operator(np.less, gives="i1")
    __le__, __ge__ = _operator(np.less_equal, gives="i1")
    __eq__, _ = _operator(np.equal, gives="i1")
    __ne__, _ = _operator(np.not_equal, gives="i1")

    def __neg__(self):
        return lifted(np.negative, self, least="i32")

    def __abs__(self):
        return lifted(np.abs, self, least="i32")

    def __invert__(self):
        return lifted(np.invert, self)

    def __bool__(self):
        return bool(self.data.item())

    def __index__(self):
        return self.data.item()

    def to(self, dtype):
        return Tile(self.shape, self.data, dtype, self.edges).exact()

    def _edges(self, change):
        """With each mask changed. One that is left with no axes ends nothing."""
        masks = ((change(edge.mask), edge) for edge in self.edges)
        return [x if mask is x.mask else Edge(mask, x.origin) for mask, x in masks if mask.shape]

    def _first(self, axes):
        if not self.shape.keys() & axes:
            return self
        data = self.data[tuple(0 if axis in axes else slice(None) for axis in self.shape)]
        return Tile([x for x in self.shape if x not in axes], data, self.dtype)

    def _reduced(self, axes, function, neutral, dtype):
        axes = [axis for axis in map(_name, axes or self.shape) if axis in self.shape]
        data = np.where(self.exists(axes=axes), cast(self.data, dtype), cast(neutral, dtype))
        result = function(data, tuple(map(list(self.shape).index, axes)))
        left = [axis for axis in self.shape if axis not in axes]
        return Tile(left, result, dtype, self._edges(lambda mask: mask._first(axes)))

    def _limit(self, is_highest):
        if is_float(self.dtype):
            return math.inf if is_highest else -math.inf
        if self.dtype == "i1":
            return is_highest
        limits = np.iinfo(self.data.dtype)
        return self.data.dtype.type(limits.max if is_highest else limits.min)

    def sum(self, *axes):
        if is_float(self.dtype):
            abs(self.to("f64"))._reduced(axes, np.sum, 0, "f64").exact()
        return self._reduced(axes, np.sum, 0, for_sums(self.dtype))

    def prod(self, *axes):
        require(not is_float(self.dtype))
        return self._reduced(axes, np.prod, 1, for_sums(self.dtype))

    def mean(self, *axes):
        total, count = self.sum(*axes), full(1, self).sum(*axes)
        dtype = total.dtype if is_float(total.dtype) else "f32"
        if not is_float(total.dtype):
            total = self.to("f64").sum(*axes)
        quotient = total.to(dtype).data / count.over(total.shape).astype(DTYPES[dtype])
        return Tile(total.shape, quotient, dtype, total.edges)

    def _extreme(self, axes, function):
        dtype = for_sums(self.dtype) if is_float(self.dtype) else self.dtype
        return self._reduced(axes, function, self._limit(function is np.min), dtype).exact()

    def max(self, *axes):
        return self._extreme(axes, np.max)

    def min(self, *axes):
        return self._extreme(axes, np.min)

    def any(self, *axes):
        return self.to("i1").max(*axes)

    def all(self, *axes):
        return self.to("i1").min(*axes)

    def _order(self, axis, descending):
        """The stable order along the axis, with what does not exist last."""
        ranks = np.unique(self.to(for_sums(self.dtype)).data, return_inverse=True)[1]
        keys = ranks.reshape(self.data.shape) * (-1 if descending else 1)
        keys = np.where(self.exists(axes=[axis]), keys, self.data.size)
        order = np.argsort(keys, list(self.shape).index(axis), kind="stable")
        return Tile(self.shape, order, "i32", self.edges)

    def argmax(self, axis, descending=True):
        first = self._order(axis, descending)._first([axis])
        return Tile(first.shape, first.data, "i32", self._edges(lambda x: x._first([axis])))

    def argmin(self, axis):
        return self.argmax(axis, descending=False)

    def cumsum(self, axis, reverse=False):
        self.sum(axis)
        return scan(self.to(for_sums(self.dtype)), np.add, axis, reverse=reverse, neutral=0)

    def top_k(self, axis, k):
        places = Tile([axis], np.arange(self.shape[axis]), "i32")
        return tuple(x.slice(axis, 0, k) for x in sort((self, places), axis, descending=True))

    def rename(self, **names):
        if not self.shape.keys() & names:
            return self
        axes = [names.get(axis, axis) for axis in self.shape]
        require(len(set(axes)) == len(axes))
        return Tile(axes, self.data, self.dtype, self._edges(lambda x: x.rename(**names)))

    def split(self, axis, **inner):
        if axis not in self.shape:
            return self
        ((name, size),) = inner.items()
        require(name not in self.shape and self.shape[axis] % size == 0)
        rest = {x: n for x, n in self.shape.items() if x != axis}
        data = self.over(rest | {axis: self.shape[axis]}).reshape(*rest.values(), -1, size)
        return Tile(
            [*rest, axis, name], data, self.dtype, self._edges(lambda x: x.split(axis, **inner))
        )

    def merge(self, axis, inner):
        pair = {axis: self.shape[axis], inner: self.shape[inner]}

        def merged(tile):
            if not tile.shape.keys() & pair:
                return tile
            rest = {x: n for x, n in tile.shape.items() if x not in pair}
            return Tile(
                [*rest, axis], tile.over(rest | pair).reshape(*rest.values(), -1), tile.dtype
            )

        result = merged(self)
        return Tile(result.shape, result.data, self.dtype, self._edges(merged))

    def take(self, axis, index):
        hidden = self.rename(**{axis: "_"})
        is_it = Tile(["_"], np.arange(self.shape[axis]), "i32") == index
        return where(is_it, hidden, hidden * 0).sum("_").to(self.dtype)

    def slice(self, axis, start, stop):
        places = np.arange(1 << (stop - start - 1).bit_length()) + start

        def part(tile):
            if axis not in tile.shape:
                return tile
            data = tile.data.take(places, list(tile.shape).index(axis), mode="clip")
            return Tile(tile.shape, data, tile.dtype)

        end = [Edge(Tile([axis], places < stop, "i1"), "")] * (len(places) > stop - start)
        return Tile(self.shape, part(self).data, self.dtype, [*self._edges(part), *end])


class Range(Tile):
    def __init__(self, name, size, start, stop=None):
        super().__init__([name] * (size > 1), (start + np.arange(size)).squeeze(), "i32")
        self.name, self.size, self.start = name, size, as_tile(start)
        self.stop = self.start + size
        if stop is not None and size > 1:
            self.edges = self.before(stop).edges

    def before(self, stop):
        edge = Edge(Tile(self.shape, self.data < operator.index(stop), "i1"), self.name)
        return Tile(self.shape, self.data, "i32", [*self.edges, edge])


def arange(**blocks):
    ((name, size),) = blocks.items()
    return Range(name, size, 0)


def full(value, *like, dtype=None, **axes):
    value = as_tile(value, dtype)
    shape, edges = joint(value, *like)
    return Tile(shape | axes, value.over(shape | axes), value.dtype, edges)


def where(condition, a, b):
    dtype = promoted(a, b)
    shape, edges = joint(*(tiles := [condition, as_tile(a, dtype), as_tile(b, dtype)]))
    return Tile(shape, np.where(*(x.over(shape) for x in tiles)), dtype, edges)


def maximum(a, b):
    return lifted(np.maximum, a, b, least="i32")


def minimum(a, b):
    return lifted(np.minimum, a, b, least="i32")


def stack(**tiles):
    ((axis, parts),), (shape, edges) = tiles.items(), joint(*next(iter(tiles.values())))
    require(axis not in shape)
    data = np.stack([x.to(promoted(*parts)).over(shape) for x in parts])
    return Tile([axis, *shape], data, promoted(*parts), edges)


def scan(tile, combine, over, *, reverse=False, neutral):
    function = {maximum: np.maximum, operator.xor: np.bitwise_xor}.get(combine, combine)
    at, data = list(tile.shape).index(over), np.where(tile.exists(axes=[over]), tile.data, neutral)
    flip = (lambda x: np.flip(x, at)) if reverse else (lambda x: x)
    return Tile(tile.shape, flip(function.accumulate(flip(data), at)), tile.dtype, tile.edges)


def sort(tiles, over, *, descending=False):
    shape, edges = joint(*tiles)
    require(shape[over].bit_count() == 1 and tiles[0].dtype != "i1")
    order = full(tiles[0], *tiles)._order(over, descending).over(shape)
    arrays = (np.take_along_axis(x.over(shape), order, list(shape).index(over)) for x in tiles)
    return tuple(
        Tile(shape, x, widened(y.dtype), edges) for x, y in zip(arrays, tiles, strict=True)
    )


def reduce(tiles, _combine, over, *, neutral):
    """For the one combining function that the programs use: a sum and a maximum."""
    total, most = (full(x, *tiles) for x in tiles)
    return total.sum(over), most._reduced([over], np.max, neutral[1], most.dtype)


def dot(a, b, over):
    require(all(x.mask.shape.keys() == {over} for x in a.edges + b.edges if over in x.mask.shape))
    return (a.to(for_sums(a.dtype)) * b.to(for_sums(b.dtype))).sum(over)


def explicit(function, *operands, like):
    return function(*operands)


def kept(new, old):
    """A loop's variable after a step: what does not exist leaves it as it was."""
    data = np.where(new.exists(old.shape), new.over(old.shape), old.data)
    return Tile(old.shape, data, old.dtype, old.edges)
