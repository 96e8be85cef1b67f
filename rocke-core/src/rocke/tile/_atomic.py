"""Atomic updates of a tensor by a tile."""

from __future__ import annotations

import functools
import operator

from rocke.ir import Vector, i16, i32, i64
from rocke.lang import Value, branch, compute, const, current_target, vector
from rocke.lang._atomic import operation_of
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, steps
from rocke.tile._addressing import is_first_copy
from rocke.tile._global import Access
from rocke.tile._reduce import reduce
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

_COPY = "copy of the element"


def atomic_tile(
    operation: str, view: TensorView, tile: Tile, *, returns: bool = False, in_words: bool = False
) -> Tile | None:
    """Combine a tile into the view with `rocke.lang.atomic`, as far as the view reaches.

    It is done once for each element, however many threads hold it. With `returns`, every holder
    gets what was in memory before, and 0 where the view ends.

    Some targets update a 16-bit float by rewriting the aligned 4 bytes round it. There the view
    needs a `width` of 2 or more, or else `in_words`, a promise that its tensor has all of each such
    word that it has half of.
    """
    if not isinstance(tile, Tile):
        fail("atomic_tile takes a tile in registers; wait() for a shared one, and read() it")
    if tile.dtype != view.dtype:
        fail(f"cannot combine {tile.dtype} into a tensor of {view.dtype}; convert it with .to()")
    name, layout = operation_of(operation, tile.dtype), tile.layout
    target = current_target()
    if not in_words and view.width * view.dtype.bytes < target.min_atomic_bytes:
        fail(
            f"an atomic on one {view.dtype} rewrites {target.min_atomic_bytes} bytes on "
            f"{target.name}, which could leave the tensor; promise width=2 or in_words, or use f32"
        )
    is_first = is_first_copy(layout)
    access = Access(view, layout, limit=max(4, view.dtype.bytes))  # Halves go in pairs.
    access.note(writes=True, is_atomic=True)

    def update(address: Value, valid: Value, values: Value) -> list[Value]:
        value = values if values.length > 1 else values[0]
        old = branch(
            valid if is_first is None else valid & is_first,
            functools.partial(compute, "atomic", address, value, operation=name),
            lambda: const(0, value.type),
        )
        return list(old) if isinstance(old.type, Vector) else [old]

    found: dict[Point, Value] = {}
    for run in access.runs:
        elements = [layout.elements[register] for register in run]
        if elements[0] not in found:
            olds = update(*access.locate(elements[0]), tile.registers(run))
            found.update(zip(elements, olds, strict=True))
    if not returns:
        return None
    before = Tile(layout, tuple(vector([found[element]]) for element in layout.elements))
    return before if is_first is None else _to_every_holder(before)


def _to_every_holder(tile: Tile) -> Tile:
    """Gives the first holder's bits to the others, which have zeros."""
    layout, bits = tile.layout, Vector({16: i16, 32: i32, 64: i64}[tile.dtype.bits], 1)
    copies = 1 << sum(not basis for basis in layout.lane + layout.wave)
    numbers = iter(steps(_COPY, 1, copies))
    lane, wave = ([basis or next(numbers) for basis in x] for x in (layout.lane, layout.wave))
    apart = Layout({**layout.shape, _COPY: copies}, layout.register, lane, wave)
    words = Tile(apart, tuple(chunk.bitcast(bits) for chunk in tile.chunks))
    joined = reduce(words, operator.or_, over=_COPY).read(layout)
    return joined.map(lambda chunk: chunk.bitcast(Vector(tile.dtype, chunk.length)))
