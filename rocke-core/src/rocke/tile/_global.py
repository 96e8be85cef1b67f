"""Moves tiles between global memory and registers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from rocke.ir import Scalar, Vector, i1, i8, i16, i32
from rocke.lang import (
    Value,
    branch,
    compute,
    const,
    current_target,
    emit,
    maximum,
    minimum,
    wave_id,
    when,
)
from rocke.lang._footprint import Footprint, Tiling
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point, span, steps
from rocke.tile._addressing import (
    MAX_ACCESS_BYTES,
    PerThread,
    Run,
    along,
    is_first_copy,
    linear,
    run_bits,
    runs,
)
from rocke.tile._gathered import GatheredView, by_element
from rocke.tile._paged import PagedView
from rocke.tile._tile import Tile, assemble, on_demand
from rocke.tile._view import TensorView, constant, integer, origin_of, wide

_SEGMENT_BYTES, _SEGMENT_LANES = 64, 8
"""Neighbouring lanes stay in one row until they reach either."""

_NEAR_BYTES = 2**31 - 16

_MANY_ACCESSES, _ROW_LANES = 16, 32
"""Beyond so many narrow accesses of a thread, only so many lanes stay in one row."""


def is_piecemeal(accesses: int, size: int) -> bool:
    """Whether a thread's accesses are so many and so narrow that their addresses cost more
    registers than their data, as where rows are not aligned.
    """
    return accesses > _MANY_ACCESSES and size <= i32.bytes


def coalesced(shape: Mapping[str, int], view: TensorView, *, then: str | None = None) -> Layout:
    """A layout in which neighbouring lanes touch neighbouring vectors of `view`.

    With `then`, each thread also holds a run along that axis, so it can transpose in registers.
    """
    require_axes(view, shape)
    return in_vectors(shape, view.dtype, view.fastest, view.width, then=then)


def in_vectors(
    shape: Mapping[str, int], dtype: Scalar, fastest: str, width: int, *, then: str | None
) -> Layout:
    lanes, threads = current_target().wave_size, tracer().team
    if threads < lanes or threads.bit_count() != 1:
        fail(f"tiles need a power of two of waves of {lanes} lanes, not {threads} threads")
    longest = MAX_ACCESS_BYTES // dtype.bytes
    share = max(1, math.prod(map(span, shape.values())) // threads)
    width = min(width, longest, span(shape[fastest]), share)
    own = steps(fastest, 1, width)
    first: tuple[Point, ...] = ()
    if then and then != fastest:
        own += steps(then, 1, min(longest, span(shape[then]), share // width))
        # Where a thread's run is short, nearby lanes complete it, or they would crowd a few banks.
        segment = min(_SEGMENT_BYTES // dtype.bytes, _SEGMENT_LANES * width)
        first = steps(fastest, 1, min(span(shape[fastest]), segment))
        first += steps(then, 1, min(longest, span(shape[then])))
    axes = dict.fromkeys([fastest, *reversed(list(shape))])
    bases = dict.fromkeys([*first, *(b for a in axes for b in steps(a, 1, span(shape[a])))])
    rest = [basis for basis in bases if basis not in own]
    if then and is_piecemeal(share // width, width * dtype.bytes):
        # A thread's accesses in one row share an address and a mask, so it takes few rows.
        rest.sort(key=lambda basis: basis[fastest] >= _ROW_LANES * width)
    return dealt(shape, own, rest)


def dealt(shape: Mapping[str, int], own: tuple[Point, ...], rest: list[Point]) -> Layout:
    """Registers get the bases `own`; the `rest` go to lanes, to waves, and then to registers."""
    lanes, threads = current_target().wave_size.bit_length() - 1, tracer().team.bit_length() - 1
    rest = rest + [Point()] * (threads - len(rest))
    return Layout(shape, (*own, *rest[threads:]), rest[:lanes], rest[lanes:threads])


def load_tile(view: TensorView, layout: Layout) -> Tile:
    """The tile at the view's origin. It is zero where the view ends."""
    access = Access(view, layout, chains=True)
    access.note(writes=False)
    return assemble(
        layout, access.runs, access.load_all([layout.elements[r[0]] for r in access.runs])
    )


def tile_loader(view: TensorView, layout: Layout) -> Callable[[Sequence[int]], Value]:
    """Like `load_tile(view, layout).registers`, but each part is loaded when it is first asked for.

    Use it in one region only: it remembers what it has loaded.
    """
    access = Access(view, layout)

    def load_run(run: Run) -> Value:
        access.note(writes=False)
        return access.load(layout.elements[run[0]])

    return on_demand(access.runs, load_run)


def store_tile(view: TensorView, tile: Tile) -> None:
    """Write a tile at the view's origin, as far as the view reaches."""
    if not isinstance(tile, Tile):
        fail("store_tile takes a tile in registers; wait() for a shared one, and read() it")
    if tile.dtype != view.dtype:
        fail(f"cannot store {tile.dtype} in a tensor of {view.dtype}; convert it with .to()")
    access = Access(view, tile.layout, only=is_first_copy(tile.layout))
    access.note(writes=True)
    for run in access.runs:
        access.store(tile.layout.elements[run[0]], tile.registers(run))


def require_axes(view: TensorView, shape: Mapping[str, int]) -> None:
    if view.extents.keys() != shape.keys():
        fail(f"the view has the axes {list(view.extents)}, but the tile has {list(shape)}")


def _require_near(view: TensorView, shape: Mapping[str, int]) -> None:
    """As far as constants tell."""
    elements = 1
    for axis, size in shape.items():
        extent = constant(view.extents[axis])
        length = size if extent is None else min(size, extent)
        elements += max(length - 1, 0) * (constant(view.strides[axis]) or 0)
    if (reach := elements * view.dtype.bytes + (constant(view.skipped) or 0)) > _NEAR_BYTES:
        fail(
            f"a tile of {dict(shape)} reaches {reach} bytes > the {_NEAR_BYTES} that `near` "
            "promises; use a smaller tile, or near=False"
        )


@functools.lru_cache(maxsize=256)
def _owners(layout: Layout, writes: bool) -> Hashable:
    """Of the threads that hold copies of an element, all read it, and the first writes it."""
    own, bases = frozenset(layout.elements), layout.lane + layout.wave
    threads = 1 << sum(bool(basis) or not writes for basis in bases)
    return (own, bases) if len(own) * threads == math.prod(layout.shape.values()) else None


def words_of(type: Vector) -> Scalar | Vector:
    """The type in which an access moves such a vector."""
    return {8: i8, 16: i16, 32: i32}.get(type.bits) or Vector(i32, type.bits // 32)


class Access:
    """The vector accesses with which the threads that hold `layout` cover a view.

    If it `chains`, each of many rows' offsets follows from the last, so that no scalar register
    holds a multiple of the stride for it.
    """

    def __init__(
        self,
        view: TensorView,
        layout: Layout,
        *,
        only: Value | None = None,
        limit: int = 0,
        chains: bool = False,
    ) -> None:
        require_axes(view, layout.shape)
        limit = min(view.width, (limit or MAX_ACCESS_BYTES) // view.dtype.bytes)
        self.runs = runs(layout, run_bits(layout, along(layout, view.fastest), limit))
        self._view, self._layout, self._shape = view, layout, layout.shape
        self._type = Vector(view.dtype, len(self.runs[0]))
        self._only = const(True, i1) if only is None else only
        self._positions = {
            axis: PerThread(layout, operator.itemgetter(axis)) for axis in layout.shape
        }
        self._terms: dict[tuple[str, int], tuple[Value, Value, int]] = {}
        self._shared_terms: dict[tuple[str, Value], tuple[Value | None, Value, Value]] = {}
        self._latest: dict[tuple[str, Value], tuple[int, Value]] = {}
        self._is_chained = chains and is_piecemeal(len(self.runs), self._type.bits // 8)
        self._pages = view if isinstance(view, PagedView) and view.suits(layout) else None
        places = view.places(layout) if isinstance(view, GatheredView) else ()
        self._places = list(map(by_element, places))
        self._windows: dict[int, Value] = {}
        if self._pages:
            self._open_pages(self._pages, layout)
        elif view.near:
            _require_near(view, layout.shape)
            self._windows[0] = compute("window", view.base, view.enabled)

    def note(self, *, writes: bool, queue: str | None = None, is_atomic: bool = False) -> None:
        """Call it before the accesses, so that a barrier can be derived for them."""
        view, owners = self._view, None if self._places else _owners(self._layout, writes)
        is_spread = any(any(basis.values()) for basis in self._layout.wave)
        tiling = Tiling(
            self._shape,
            view.dtype.bytes,
            owners,
            is_spread,
            integer(view.skipped),
            view._transforms,
        )
        tracer().note_access(Footprint(origin_of(view), writes, tiling, queue, is_atomic))

    def _open_pages(self, view: PagedView, layout: Layout) -> None:
        of_wave = linear(wave_id(), [basis[view.axis] & -view.rows for basis in layout.wave])
        firsts = sorted({element[view.axis] & -view.rows for element in layout.elements})
        for first, run in zip(firsts, view.find([of_wave ^ x for x in firsts]), strict=True):
            self._windows[first] = compute("window", run.base, run.enabled & view.enabled)

    def load(self, element: Point) -> Value:
        return self.load_all([element])[0]

    def load_all(self, elements: Sequence[Point]) -> list[Value]:
        type = words_of(self._type)  # A compiler would unpack narrow elements at once, and so wait.

        def near(window: Value, offset: Value, mask: Value, plus: int) -> Value:
            return compute("window_load", window, offset, mask, type=type, immediate=plus)

        def far(address: Value, valid: Value) -> Value:
            load = functools.partial(compute, "global_load", type=type, align=type.bits // 8)
            return branch(valid, lambda: load(address), lambda: const(0, type))

        if self._windows:
            words = [near(*self.in_window(element)) for element in elements]
        else:  # Finding a place may take a load too, and those can all be waited for together.
            words = [far(*place) for place in list(map(self.locate, elements))]
        return [each.bitcast(self._type) for each in words]

    def store(self, element: Point, value: Value) -> None:
        if self._windows:
            window, offset, mask, plus = self.in_window(element)
            words = value.bitcast(words_of(self._type))
            emit("window_store", window, offset, mask, words, immediate=plus)
        else:
            address, valid = self.locate(element)
            align = self._type.bits // 8
            when(valid & self._only, lambda: emit("global_store", address, value, align=align))

    def in_window(self, element: Point) -> tuple[Value, Value, Value, int]:
        """Of an access to a near view: the window, the offset, the mask, and a constant to add."""
        offset, mask, immediate = wide(self._view.skipped).to(i32), self._only, 0
        for axis in self._shape:
            if (axis, element[axis]) not in self._terms:
                self._terms[axis, element[axis]] = self._term(axis, element)
            variable, inside, plus = self._terms[axis, element[axis]]
            offset, mask, immediate = offset + variable, mask & inside, immediate + plus
        if self._places:
            further, inside = (place(element) for place in self._places)
            offset, mask = offset + further.to(i32) * self._view.dtype.bytes, mask & inside
        run = element[self._pages.axis] & -self._pages.rows if self._pages else 0
        return self._windows[run], offset, mask & self._is_present(element), immediate % 2**31

    def _is_present(self, element: Point) -> Value:
        if not isinstance(view := self._view, PagedView):
            return const(True, i1)
        own, common = self._positions[view.axis].split(element)
        return own >= view.absent - common

    def _term(self, axis: str, element: Point) -> tuple[Value, Value, int]:
        view, (own, common) = self._view, self._positions[axis].split(element)
        stride, extent = view.strides[axis], view.extents[axis]
        within = self._pages.rows - 1 if self._pages and self._pages.axis == axis else -1
        if (axis, own) not in self._shared_terms:
            room = None
            if extent is not None:
                room = minimum(maximum(wide(extent), 0), self._shape[axis]).to(i32) - own
            step = wide(stride).to(i32) * view.dtype.bytes
            self._shared_terms[axis, own] = room, step, (own & within) * step
        room, step, offset = self._shared_terms[axis, own]
        # With the constant alone on one side, no register holds it for each access.
        inside = const(True, i1) if room is None else room > common
        if isinstance(stride, int):
            return offset, inside, (common & within) * stride * view.dtype.bytes
        row, offset = self._latest.get((axis, own), (0, offset))
        offset += step * ((common & within) - row)
        if self._is_chained:
            self._latest[axis, own] = common & within, offset
        return offset, inside, 0

    def locate(self, element: Point) -> tuple[Value, Value]:
        """The address of the thread's own element, and whether the view reaches it."""
        parts = {axis: position.split(element) for axis, position in self._positions.items()}
        at = {axis: own + common for axis, (own, common) in parts.items()}
        address, valid = self._view.when(self._is_present(element)).locate(at)
        if self._places:
            further, inside = (place(element) for place in self._places)
            return address + wide(further) * self._view.dtype.bytes, valid & inside
        return address, valid
