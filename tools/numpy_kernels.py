"""The meaning of `rocke.dsl`'s tensors and workgroups in NumPy. It imports nothing of rocKE.

A kernel's body runs on these names as plain Python, once for each workgroup.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from numpy_tiles import (
    DTYPES,
    Range,
    Tile,
    arange,
    as_tile,
    dot,
    explicit,
    full,
    kept,
    maximum,
    minimum,
    reduce,
    scan,
    sort,
    stack,
    where,
)


class Tensor:
    def __init__(self, array, dtype, groups):
        self.array, self.dtype, self.groups = array, dtype, groups

    @property
    def at(self):
        return _Indexer(self)

    def __getitem__(self, indices):
        return self.at[indices].load()

    def __setitem__(self, indices, value):
        self.at[indices].store(value)


class _Indexer(NamedTuple):
    tensor: Tensor

    def __getitem__(self, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        return Elements(self.tensor, [as_tile(x) for x in indices])


class Elements(NamedTuple):
    tensor: Tensor
    indices: list

    def _places(self, mask):
        """A tile of which elements it takes, and their indices."""
        taken = full(as_tile(1, "i1") if mask is None else mask, *self.indices)
        pairs = zip(self.indices, self.tensor.groups, strict=True)
        places = [x.over(taken.shape).astype(np.int64) // group for x, group in pairs]
        inside = taken.data & taken.exists()
        for place, size in zip(places, self.tensor.array.shape, strict=True):
            inside = inside & (place >= 0) & (place < size)
        return Tile(taken.shape, inside, "i1", taken.edges), tuple(x[inside] for x in places)

    def load(self, *, fill=0, mask=None):
        taken, places = self._places(mask)
        result = full(fill, taken, dtype=self.tensor.dtype)
        result.data[taken.data] = self.tensor.array[places]
        return result

    def store(self, value, *, mask=None, combine=None):
        tensor, value = self.tensor, as_tile(value, self.tensor.dtype)
        taken, places = self._places(full(1 if mask is None else mask, value, dtype="i1"))
        data = value.over(taken.shape)[taken.data]
        if combine:
            combine.at(tensor.array, places, data)
        else:
            tensor.array[places] = data

    atomic_add = functools.partialmethod(store, combine=np.add)
    atomic_min = functools.partialmethod(store, combine=np.minimum)
    atomic_max = functools.partialmethod(store, combine=np.maximum)
    atomic_or = functools.partialmethod(store, combine=np.bitwise_or)
    atomic_xor = functools.partialmethod(store, combine=np.bitwise_xor)


class Workgroup:
    """The functions that depend on the sizes, and on which workgroup runs.

    Args:
        partials: What earlier workgroups of the launch gave to `reduce_grid`.
    """

    def __init__(self, sizes, place, partials):
        self._sizes, self._place, self._partials, self._blocks = sizes, place, partials, {}

    def size(self, axis):
        return as_tile(self._sizes[axis])

    def grid(self, persistent=False, **blocks):
        self._blocks = blocks
        ranges = [Range(x, n, self._place[x] * n, self._sizes[x]) for x, n in blocks.items()]
        return ranges if len(ranges) > 1 else ranges[0]

    def whole(self, **blocks):
        ((name, block),) = blocks.items()
        return Range(name, block, 0, self._sizes[name])

    def tiles(self, start=0, stop=2**31, reverse=False, stages=None, schedule=None, **blocks):
        ((name, block),) = blocks.items()
        stop = min(operator.index(stop), self._sizes[name])
        starts = range(max(operator.index(start), 0), stop, block)
        return [Range(name, block, at, stop) for at in starts[:: -1 if reverse else 1]]

    pipelined = tiles

    def reduce_grid(self, tile, over):
        key = tuple(at for axis, at in self._place.items() if axis != over)
        total = self._partials[key] = tile + self._partials.get(key, 0)
        return total, (self._place[over] + 1) * self._blocks[over] >= self._sizes[over]


def names(workgroup):
    """All that a program may name."""
    functions = arange, full, where, maximum, minimum, stack, scan, sort, reduce, dot, explicit
    own = "size", "grid", "whole", "tiles", "pipelined", "reduce_grid"
    return {
        **{function.__name__: function for function in (*functions, kept)},
        **{name: getattr(workgroup, name) for name in own},
        **{dtype: dtype for dtype in DTYPES},
        "operator": operator,
        "Schedule": lambda *_, **__: None,
    }
