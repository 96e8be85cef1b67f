"""Shared memory, as handles that make a race hard to write.

    Slot --fill or copy--> Pending --wait--> SharedTile --release--> Slot

Only a `SharedTile` can be read and only a `Slot` can be written, and each step spends the handle
before it. The steps leave tokens in the IR, from which wait counts and barriers are derived.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from attrs import frozen

from rocke.ir import Scalar, Token, Vector, i64
from rocke.ir._ops import BARRIER_QUEUE
from rocke.lang import (
    Value,
    any_lane,
    branch,
    compute,
    current_target,
    emit,
    lane_id,
    load,
    rarely,
    store,
    wave_id,
)
from rocke.lang._lifting import Liftable
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point
from rocke.target import CopyAtom, Target
from rocke.tile._addressing import MAX_ACCESS_BYTES, PerThread, Run, linear, runs
from rocke.tile._banks import plan_access
from rocke.tile._global import Access, dealt
from rocke.tile._paged import PagedView
from rocke.tile._tile import Tile, assemble, on_demand
from rocke.tile._view import TensorView

_BARRIER = Token(BARRIER_QUEUE)


def shared_memory(size: int) -> Slot:
    """Allocate `size` bytes for the whole kernel. Do so outside its loops."""
    if tracer().loop_depth:
        fail("allocate shared memory before the loop, and make it part of the loop's state")
    engine = current_target().tensor_copy
    align = engine.period if engine else 128
    return Slot(compute("shared_alloc", bytes=size, align=align), size, settled())


def copy_atom(target: Target, vector_bytes: int, tile_bytes: int) -> CopyAtom | None:
    """The widest asynchronous copy for vectors, and tiles' repeats, of these sizes."""
    limit = min(vector_bytes, tile_bytes // target.wave_size)
    fitting = [atom for atom in target.copy_atoms if atom.bytes <= limit]
    return max(fitting, key=lambda atom: atom.bytes, default=None)


def settled() -> Value:
    return compute("settled", type=_BARRIER)


@frozen(eq=False)
class Slot:
    """Shared memory that may be written."""

    _base: Value
    size: int
    _token: Value

    def fill(self, tile: Tile, layout: Layout, *, for_atoms: bool = False) -> Pending:
        """Write a tile from registers.

        With `for_atoms`, a `SharedMmaAtom` may read it. The slot must then start on a panel.
        """
        _require_shape(layout, tile.layout)
        self._take(layout.size * tile.dtype.bytes)
        held, bits, _ = plan_access(layout, tile.layout, tile.dtype)
        address = _addresses(self._base, layout, held, tile.dtype)
        for run in reversed(runs(held, bits)):  # One wait, for the last load, then covers them all.
            store(address(run), tile.registers(run), align=len(run) * tile.dtype.bytes)
        return Pending(self._base, self.size, layout, tile.dtype, for_atoms, compute("mark"))

    def copy(self, view: TensorView, layout: Layout, *, for_atoms: bool = False) -> Pending:
        """Start to copy the tile at the view's origin straight from global memory."""
        size, target = view.dtype.bytes, current_target()
        atom = copy_atom(target, view.width * size, layout.block_size * size)
        if atom is None or not view.near or (isinstance(view, PagedView) and not atom.can_mask):
            fail(f"{target.name} cannot copy this view directly; use fill(load_tile(...))")
        self._take(layout.size * size)

        # A wave's copy lands as one piece, so lanes take the offsets in order, and the layout
        # (its swizzle too) decides what each of them fetches.
        width = atom.bytes // size
        own = width.bit_length() - 1
        held = dealt(layout.shape, layout.offset[:own], list(layout.offset[own:]))
        access = Access(view, held, limit=atom.bytes)
        interval, padding = layout.padding
        if access.runs[0] != tuple(range(width)) or (
            padding and (interval < width * target.wave_size or padding % width)
        ):
            fail(
                f"a direct copy needs a layout with whole vectors along {view.fastest!r}, "
                f"padded only after {width * target.wave_size} elements"
            )
        access.note(writes=False, queue=tracer().ops[atom.op].queue)
        own_part = _padded(layout, linear(wave_id(), list(map(layout.offset_of, held.wave))))
        places = {
            element: self._base + own_part * size + layout.padded(layout.offset_of(element)) * size
            for element in (held.elements[run[0]] for run in access.runs)
        }
        token = (
            _copy_masked(atom, access, places)
            if atom.can_mask
            else _copy(atom, view, access, places)
        )
        return Pending(self._base, self.size, layout, view.dtype, for_atoms, token)

    def read(self, layout: Layout) -> NoReturn:
        fail("a slot holds no tile; fill it, and read the tile that wait() returns")

    def split(self, sizes: Sequence[int]) -> tuple[Loan, list[Slot]]:
        """Smaller slots, one after the other, and the means to get this one back."""
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % MAX_ACCESS_BYTES)
        self._take(starts[-1])
        parts = [
            Slot(self._base + start, size, settled())
            for start, size in zip(starts, sizes, strict=False)
        ]
        return Loan(self._base, self.size, tuple(sorted(sizes)), settled()), parts

    def _take(self, size: int) -> None:
        if size > self.size:
            fail(f"{size} bytes do not fit in a slot of {self.size}")
        tracer().spend(self._token.ssa, "slot")
        tracer().together("wait", self._token.ssa)


def _copy_masked(atom: CopyAtom, access: Access, places: Mapping[Point, Value]) -> Value:
    for element, to in places.items():
        window, offset, mask, plus = access.in_window(element)
        token = compute(atom.op, window, offset + plus, mask, to)
    return token


def _copy(atom: CopyAtom, view: TensorView, access: Access, places: Mapping[Point, Value]) -> Value:
    """A wave whose part crosses an edge of the view takes it through its registers instead."""
    places = {element: to + lane_id() * atom.bytes for element, to in places.items()}
    _, offsets, masks, constants = zip(*map(access.in_window, places), strict=True)

    def directly() -> Value:
        for to, offset, plus in zip(places.values(), offsets, constants, strict=True):
            token = compute(atom.op, view.base + ((offset + plus).to(i64) & 2**32 - 1), to)
        return token

    def through_registers() -> Value:
        for to, value in zip(places.values(), list(map(access.load, places)), strict=True):
            store(to, value, align=atom.bytes)
        return compute("settled", type=Token(tracer().ops[atom.op].queue or ""))

    is_cut = any_lane(~functools.reduce(operator.and_, masks)) | ~view.enabled
    return branch(rarely(is_cut), through_registers, directly)


@frozen(eq=False)
class Loan:
    """A slot that was split."""

    _base: Value
    _size: int
    _sizes: tuple[int, ...]
    _token: Value

    def reclaim(self, parts: Sequence[Slot]) -> Slot:
        """The whole slot, for all of its parts."""
        if (sizes := tuple(sorted(part.size for part in parts))) != self._sizes:
            fail(f"the slot was split into {self._sizes} bytes, but {sizes} came back")
        for token in (self._token, *(part._token for part in parts)):
            tracer().spend(token.ssa, "slot")
        return Slot(self._base, self._size, compute("mark"))


@frozen(eq=False)
class Pending:
    """A tile on its way into shared memory. `wait` makes it readable."""

    _base: Value
    _size: int
    layout: Layout
    dtype: Scalar
    _for_atoms: bool
    _token: Value

    def read(self, layout: Layout) -> NoReturn:
        fail("this tile may not have arrived; read the tile that wait() returns")

    reader = read


def wait(*pending: Pending) -> tuple[SharedTile, ...]:
    """The tiles, once every wave's part of them has arrived."""
    for tile in pending:
        tracer().spend(tile._token.ssa, "pending tile")
    marks = [tile._token for tile in pending if tile._token.type == _BARRIER]
    copies = [tile._token for tile in pending if tile._token.type != _BARRIER]
    for token in copies:
        tracer().together("wait", token.ssa)
    if needs_fence := any(tile._for_atoms for tile in pending):
        emit("tensor_copy_fence")
    if copies or needs_fence:
        marks.append(compute("mark"))
    for mark in marks:
        tracer().together("wait", mark.ssa)
    return tuple(
        SharedTile(t._base, t._size, t.layout, t.dtype, t._for_atoms, settled()) for t in pending
    )


@frozen(eq=False)
class SharedTile(Liftable):
    """A tile that may be read."""

    _base: Value
    _size: int
    layout: Layout
    dtype: Scalar
    for_atoms: bool
    _token: Value

    @classmethod
    def lift(cls, function: object, operands: object, alike: slice) -> NoReturn:
        fail("this tile is in shared memory; compute on what its read(layout) gives")

    def read(self, layout: Layout) -> Tile:
        """The tile, in registers."""
        all_runs, read_run = self._reads(layout)
        return assemble(layout, all_runs, [read_run(run) for run in all_runs])

    def reader(self, layout: Layout) -> Callable[[Sequence[int]], Value]:
        """Like `read(layout).registers`, but each part is read when it is first asked for.

        Use it in one region only: it remembers what it has read.
        """
        return on_demand(*self._reads(layout))

    @property
    def address(self) -> Value:
        """For instructions that read the tile themselves."""
        self.require_held()
        return self._base

    def require_held(self) -> None:
        if self._token.ssa not in tracer().unspent:
            fail("this shared tile was released, and may have been overwritten")

    def release(self) -> Slot:
        """Give the memory up. It is written again only after every wave has come this far."""
        tracer().spend(self._token.ssa, "shared tile")
        return Slot(self._base, self._size, compute("mark"))

    def _reads(self, layout: Layout) -> tuple[list[Run], Callable[[Run], Value]]:
        _require_shape(self.layout, layout)
        atoms = current_target().transpose_atoms
        addressed, bits, atom = plan_access(self.layout, layout, self.dtype, atoms)
        address = _addresses(self._base, self.layout, addressed, self.dtype)
        type = Vector(self.dtype, 1 << len(bits))

        def read_run(run: Run) -> Value:
            self.require_held()
            if atom:
                return compute(atom.op, address(run)).bitcast(type)
            return load(address(run), type, align=type.bits // 8)

        return runs(addressed, bits), read_run


def _require_shape(shared: Layout, held: Layout) -> None:
    if dict(shared.shape) != dict(held.shape):
        fail(f"the shared tile is {dict(shared.shape)}, but the layout is for {dict(held.shape)}")


def _padded(layout: Layout, offset: Value) -> Value:
    interval, padding = layout.padding
    return offset + offset // interval * padding


def _addresses(base: Value, shared: Layout, held: Layout, dtype: Scalar) -> Callable[[Run], Value]:
    offsets = PerThread(held, shared.offset_of)
    bases: dict[Value, Value] = {}

    def address(run: Run) -> Value:
        # Padding distributes over a sum of disjoint bits.
        own, common = offsets.split(held.elements[run[0]])
        if own not in bases:
            bases[own] = base + _padded(shared, own) * dtype.bytes
        return bases[own] + shared.padded(common) * dtype.bytes

    return address
