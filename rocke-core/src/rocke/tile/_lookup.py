"""Picks a tile's elements by indices that are known only at run time, through scratch memory."""

from __future__ import annotations

from rocke.ir import i32
from rocke.lang import const, load, store, where
from rocke.lang._scratch import begin_trip, end_writes
from rocke.tile._tile import Tile


def look_up(table: Tile, index: Tile, *, over: str) -> Tile:
    """The table's elements at `index` along `over`, in the layout of `index`.

    `index` has all the table's other axes, and no element past its end. A negative one gives 0.
    """
    dtype, shape = table.dtype, table.layout.shape
    strides, size = dict[str, int](), dtype.bytes
    for axis in reversed(list(shape)):
        strides[axis], size = size, size * shape[axis]

    def offsets(like: Tile, along: Tile) -> Tile:
        others = (Tile.coordinates(like.layout, x) * n for x, n in strides.items() if x != over)
        return sum(others, along.to(i32) * strides[over])

    base, layout = begin_trip(size + dtype.bytes), table.layout
    places = offsets(table, Tile.coordinates(layout, over))
    for place, element in zip(places.spread(layout, 1), table.spread(layout, 1), strict=True):
        store(base + place[0], element[0], align=dtype.bytes)
    store(base + size, const(0, dtype), align=dtype.bytes)  # Reading this needs no mask to be kept.
    end_writes()
    places = where(index < 0, size, offsets(index, index))
    return places.each(lambda place: load(base + place, dtype, align=dtype.bytes))
