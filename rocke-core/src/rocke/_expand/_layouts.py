"""The layouts that memory and the shapes of tiles suggest, and how layouts relate."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from rocke._trace._nodes import Access, Shape
from rocke._trace._shapes import remapped
from rocke._trace._types import stored_as
from rocke.ir import f32
from rocke.layout import Layout, Point, span, steps
from rocke.tile._global import in_vectors

_SECTOR_BYTES = 32
"""A wave that takes fewer neighbouring bytes wastes a part of what the cache moves."""


def default_layout(shape: Shape) -> Layout:
    return in_vectors(shape, f32, list(shape)[-1], 4, then=None)


def own_layout(access: Access) -> Layout:
    """The one in which neighbouring lanes take neighbouring vectors."""
    fastest = access.fastest or list(access.shape)[-1]
    return in_vectors(access.shape, stored_as(access.dtype), fastest, access.uncut_width, then=None)


def run_length(bases: tuple[Point, ...], axis: str, extent: int) -> int:
    """How many neighbours along the axis those bases count through."""
    return 1 << len(list(itertools.takewhile(bases.__contains__, steps(axis, 1, span(extent)))))


def access_layout(access: Access, wanted: Layout) -> Layout:
    """`wanted`, unless that scatters a large access so that a change of layout is cheaper."""
    axis, threads = access.fastest, 1 << len(wanted.lane + wanted.wave)
    if not axis or access.size < 4 * threads:
        return wanted
    extent, size = access.shape[axis], stored_as(access.dtype).bytes
    run = run_length(wanted.register + wanted.lane, axis, extent)
    return wanted if run * size >= min(_SECTOR_BYTES, span(extent) * size) else own_layout(access)


def in_whole_sectors(store: Access, layout: Layout) -> Layout:
    """That layout; but if a thread's run takes several stores, neighbouring lanes trade halves.

    Otherwise each store would fill only half of each sector that it touches, as after widening.
    """
    axis, width = store.fastest, store.uncut_width
    if not axis or 2 * width * stored_as(store.dtype).bytes != _SECTOR_BYTES:
        return layout
    run, second = run_length(layout.register, axis, store.shape[axis]), Point(**{axis: width})
    if run <= width or layout.lane[0] != Point(**{axis: run}):
        return layout
    register = [layout.lane[0] if basis == second else basis for basis in layout.register]
    return Layout(layout.shape, register, [second, *layout.lane[1:]], layout.wave)


def holders(layout: Layout) -> Hashable:
    """It is equal for layouts that give each thread the same elements."""
    return frozenset(layout.shape.items()), layout.lane, layout.wave, frozenset(layout.register)


def cut(layout: Layout, shape: Shape) -> Layout:
    """That of a tile with only some of the axes, and the first elements along those."""
    spans = {axis: span(extent) for axis, extent in shape.items()}
    return remapped(layout, shape, lambda at: {x: at[x] % n for x, n in spans.items()}).onto(shape)


def halved(layout: Layout, axis: str) -> Layout:
    """That of the bytes which hold its pairs of neighbours."""
    shape = {**layout.shape, axis: layout.shape[axis] // 2}
    return remapped(layout, shape, lambda at: {**at, axis: at[axis] // 2}).onto(shape)


def doubled(layout: Layout, axis: str) -> Layout:
    """That of the pairs of neighbours which its bytes hold."""

    def moved(bases: tuple[Point, ...]) -> list[Point]:
        return [Point(**{**at, axis: at[axis] * 2}) for at in bases]

    shape, first = {**layout.shape, axis: layout.shape[axis] * 2}, Point(**{axis: 1})
    return Layout(shape, [first, *moved(layout.register)], moved(layout.lane), moved(layout.wave))
