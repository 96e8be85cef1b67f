"""Picks a tile's elements by indices that are known only at run time, through scratch memory."""

from __future__ import annotations

from typing import Any

from rocke.ir import i32
from rocke.lang import const, current_target, load, store, where
from rocke.lang._scratch import begin_trip, end_writes
from rocke.layout import span
from rocke.tile._addressing import along, run_bits, runs
from rocke.tile._tile import Tile

_WORD_BYTES = 4


def look_up(table: Tile, index: Tile, *, over: str, staggered: bool = False) -> Tile:
    """The table's elements at `index` along `over`, in the layout of `index`.

    `index` has all the table's other axes, and no element past its end. A negative one gives 0.

    Args:
        staggered: Leave a word free after each row of banks, so that indices which are a power of
            two apart do not conflict. It costs two instructions for each index.
    """
    dtype, shape = table.dtype, table.layout.shape
    strides, size = dict[str, int](), dtype.bytes
    for axis in reversed(list(shape)):
        strides[axis], size = size, size * shape[axis]

    def offsets(like: Tile, at: Tile) -> Tile:
        others = (Tile.coordinates(like.layout, x) * n for x, n in strides.items() if x != over)
        return sum(others, at.to(i32) * strides[over])

    word = max(_WORD_BYTES, dtype.bytes)
    row_bits = (current_target().banks.banks * _WORD_BYTES).bit_length() - 1

    def moved(offset: Any) -> Any:
        return offset + (offset >> row_bits) * word if staggered else offset

    base, layout = begin_trip(moved(size) + dtype.bytes), table.layout
    places = moved(offsets(table, Tile.coordinates(layout, over))).spread(layout, 1)
    last = list(shape)[-1]
    most = min(word // dtype.bytes, span(shape[last])) if staggered else 1
    for run in runs(layout, run_bits(layout, along(layout, last), most)):
        elements = table.registers(run)
        stored = elements if len(run) > 1 else elements[0]
        store(base + places[run[0]][0], stored, align=len(run) * dtype.bytes)
    # Reading this needs no mask to be kept.
    store(base + moved(size), const(0, dtype), align=dtype.bytes)
    end_writes()
    found = where(index < 0, moved(size), moved(offsets(index, index)))
    return found.each(lambda place: load(base + place, dtype, align=dtype.bytes))
