"""Views of tensors in global memory, with named axes, and transforms of their coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from attrs import Factory, evolve, frozen

from rocke.ir import Scalar, i1, i32, i64
from rocke.lang import Value, branch, compute, const, divmod_unsigned, emit, load, maximum, minimum
from rocke.lang._footprint import Integer, Origin
from rocke.lang._tracer import fail, tracer

Size = Value | int
Coordinates = dict[str, Value]

_Transform = Callable[[Coordinates, Value], tuple[Coordinates, Value]]
"""From a view's coordinates and whether they are in range, to those of the view under it."""


def wide(size: Size) -> Value:
    return size.to(i64) if isinstance(size, Value) else const(size, i64)


def narrow(size: Size) -> Value:
    return size.to(i32) if isinstance(size, Value) else const(size, i32)


def constant(size: Size | None) -> int | None:
    """Its value, if that is known while building."""
    if isinstance(size, Value):
        return tracer().constants.get(size.ssa)
    return None if size is None else int(size)


def integer(size: Size) -> Integer:
    known = constant(size)
    return size.ssa if isinstance(size, Value) and known is None else known or 0


def origin_of(view: TensorView, **moved: Size) -> Origin:
    """Where its base lies in the view that it is a part of, or would after `at(**moved)`."""
    strides = {axis: integer(stride) for axis, stride in view.strides.items()}
    origin = tracer().origins.get(view.base.ssa)
    if not origin or any(origin.strides.get(axis) != strides[axis] for axis in strides):
        origin = Origin(view.base.ssa, strides)
    starts = {axis: (*origin.starts.get(axis, ()), integer(by)) for axis, by in moved.items()}
    return evolve(origin, starts={**origin.starts, **starts})


@frozen(eq=False)
class MappedView:
    """A tensor as TMA knows it, and where in it a view begins.

    The engine stops at the tensor's own edges, so a view of it may be limited only to whole tiles.

    Attributes:
        map: A `tensor_map_ptr` parameter.
        origin: Along each of the map's three to five axes, the fastest first.
        packs: For an axis of the tiles, how many of their rows one step along it stands for. The
            map's box then has that many along the axis before it.
        unit: How many of the map's elements make one of the tiles', as in a map of bytes.
    """

    map: Value
    origin: Mapping[str, Size]
    packs: Mapping[str, int] = Factory(dict)
    unit: int = 1

    def moved(self, by: Mapping[str, Size]) -> MappedView:
        """Further along some of a tile's axes, by whole packs."""
        origin, fastest = dict(self.origin), next(iter(self.origin))
        for axis in filter(by.__contains__, self.origin):
            further = by[axis] * self.unit if axis == fastest and self.unit > 1 else by[axis]
            origin[axis] = narrow(origin[axis]) + narrow(further) // self.packs.get(axis, 1)
        return evolve(self, origin=origin)

    def emit(self, kind: str, shared: Value, *signal: Value) -> None:
        """One of the engine's ops, for the box at the origin."""
        operands = shared, self.map, *map(narrow, self.origin.values()), *signal
        emit(f"tensor_{kind}_{len(self.origin)}d", *operands)


@frozen(eq=False)
class TensorView:
    """Elements of `dtype` at `base + sum(coordinate * stride)`. Strides count elements.

    Past an extent, loads give zeros and stores do nothing; an extent of None is not checked.
    A promise that a constant breaks is an `IRError`.

    Attributes:
        fastest: The axis along which memory is best walked. By default the last.
        width: A promise that along `fastest` the stride is 1, and that groups of this many
            elements are aligned and lie wholly inside or wholly outside the extent.
        near: A promise that no stride is negative and that any one tile lies within 2**31 - 16
            bytes of its first element, which the workgroup shares. Accesses then need no branch
            and no 64-bit arithmetic, and can be asynchronous.
        mapped: Lets TMA load and store the tensor.
        skipped: Bytes to add to `base`, which the promise of `near` covers too. Views that differ
            only in these share their 64-bit address. Each thread may have its own.
    """

    base: Value
    dtype: Scalar
    extents: Mapping[str, Size | None]
    strides: Mapping[str, Size]
    fastest: str = ""
    width: int = 1
    near: bool = False
    mapped: MappedView | None = None
    _enabled: Value | None = None
    _transforms: tuple[_Transform, ...] = ()
    skipped: Size = 0

    def __attrs_post_init__(self) -> None:
        if not self._transforms and self.extents.keys() != self.strides.keys():
            fail(f"extents {list(self.extents)} and strides {list(self.strides)} differ in axes")
        if self.width.bit_count() != 1:
            fail(f"a view's width is a power of two, not {self.width}")
        if self.fastest:
            self._require(self.fastest)
        else:
            object.__setattr__(self, "fastest", next(reversed(list(self.extents)), ""))
        if not self._transforms:
            self._check_promises()

    def _check_promises(self) -> None:
        """As far as constants tell. No stride is ever taken along an axis of one element."""
        for axis, size in self.strides.items():
            stride, extent = constant(size), constant(self.extents[axis])
            if axis == self.fastest:
                self._require_whole_groups(f"the extent of {axis!r}", extent and max(extent, 0))
            if stride is None or extent in (0, 1):
                continue
            if self.near and stride < 0:
                fail(
                    f"`near` promises no negative stride, but {axis!r} has {stride}; use near=False"
                )
            if axis != self.fastest:
                self._require_whole_groups(f"the stride of {axis!r}", stride)
            elif self.width > 1 and stride != 1:
                fail(
                    f"width={self.width} promises a stride of 1 along {axis!r}, but it is "
                    f"{stride}; use width=1, or name another axis as `fastest`"
                )
        skipped = constant(self.skipped) or 0
        self._require_whole_groups("the count of elements skipped", skipped // self.dtype.bytes)
        if self.near and skipped < 0:
            fail(f"`near` promises no negative offset, but {skipped} bytes are skipped; use at()")

    def _require_whole_groups(self, what: str, count: int | None) -> None:
        if count and count % self.width:
            fail(
                f"width={self.width} promises aligned groups of {self.width} elements, but {what} "
                f"is {count}; use width={math.gcd(count, self.width)}"
            )

    @property
    def enabled(self) -> Value:
        return const(True, i1) if self._enabled is None else self._enabled

    def at(self, **origin: Size) -> TensorView:
        """The part from `origin` on. No origin is negative, and each keeps the width's promise."""
        self._require(*origin)
        for axis, start in origin.items():
            if (known := constant(start) or 0) < 0:
                fail(f"the origin along {axis!r} is {known} < 0; use pad() for what lies before")
            if axis == self.fastest:
                self._require_whole_groups(f"the origin along {axis!r}", known)
        starts = {axis: wide(start) for axis, start in origin.items()}
        extents = {
            axis: extent if extent is None or axis not in starts else wide(extent) - starts[axis]
            for axis, extent in self.extents.items()
        }
        if not self._transforms:
            base, mapped = (
                self.base + self._bytes(starts),
                self.mapped and self.mapped.moved(starts),
            )
            tracer().origins[base.ssa] = origin_of(self, **origin)
            return evolve(self, base=base, extents=extents, mapped=mapped)

        def shift(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            return at | {axis: at[axis] + start for axis, start in starts.items()}, valid

        return evolve(self, extents=extents, transforms=(shift, *self._transforms))

    def select(self, **index: Size) -> TensorView:
        """One slice, which no longer has those axes. The index is trusted to be in range."""
        fastest, width = ("", 1) if self.fastest in index else (self.fastest, self.width)
        moved = evolve(self, width=width).at(**index)
        extents = {axis: size for axis, size in moved.extents.items() if axis not in index}
        sliced = functools.partial(evolve, moved, extents=extents, fastest=fastest)
        if not self._transforms:
            return sliced(strides={axis: self.strides[axis] for axis in extents})

        def fix(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            return at | dict.fromkeys(index, const(0, i64)), valid

        return sliced(transforms=(fix, *moved._transforms))

    def limit(self, **sizes: Size) -> TensorView:
        """At most the first `sizes` elements."""
        self._require(*sizes)
        extents = dict(self.extents)
        for axis, size in sizes.items():
            extent, known = extents[axis], constant(size) or 0
            if axis == self.fastest and 0 < known < (constant(extent) or math.inf):
                self._require_whole_groups(f"the limit of {axis!r}", known)
            extents[axis] = size if extent is None else minimum(wide(extent), wide(size))
        return evolve(self, extents=extents)

    def unchecked(self, *axes: str) -> TensorView:
        """For tiles that are known to lie inside the extents of `axes`."""
        self._require(*axes)
        return evolve(self, extents={**self.extents, **dict.fromkeys(axes)})

    def when(self, condition: Value) -> TensorView:
        """This view if `condition` holds, which the workgroup agrees on; else an empty one."""
        return evolve(self, enabled=self.enabled & condition, mapped=None)

    def pad(self, axis: str, before: Size = 0, after: Size = 0) -> TensorView:
        """`axis` with zeros in front and behind."""
        extent = self._extent(axis)

        def unpad(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            inner = at[axis] - wide(before)
            return at | {axis: inner}, valid & (inner >= 0) & (inner < extent)

        return self._under((axis,), {axis: wide(before) + extent + wide(after)}, unpad)

    def merge(self, *axes: str, into: str) -> TensorView:
        """Several axes as one, in which the last of them counts fastest."""
        extents = [self._extent(axis) for axis in axes]

        def separate(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            at = dict(at)
            rest = at.pop(into)
            for axis, extent in zip(axes[:0:-1], extents[:0:-1], strict=True):
                rest, at[axis] = divmod_unsigned(rest, extent + (extent == 0).to(i64))
            return at | {axes[0]: rest}, valid

        total = extents[0]
        for extent in extents[1:]:
            total *= extent
        return self._under(axes, {into: total}, separate)

    def unmerge(self, axis: str, /, **into: Size) -> TensorView:
        """One axis as several, of which the last counts fastest."""
        extent = self._extent(axis)

        def join(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            at, joined = dict(at), const(0, i64)
            for part, size in into.items():
                joined = joined * wide(size) + at.pop(part)
            return at | {axis: joined}, valid & (joined < extent)

        return self._under((axis,), into, join)

    def indirect(self, axis: str, table: Value, length: Size, *, near: bool = False) -> TensorView:
        """`axis` in the order of `length` i32 indices at `table`. One out of range gives zeros.

        If the table is `near`, as a view can be, a tile's indices are all loaded together.
        """
        extent = self._extent(axis)

        def look_up(at: Coordinates, valid: Value) -> tuple[Coordinates, Value]:
            offset = at[axis] * i32.bytes
            if near:
                window = compute("window", table, const(True, i1))
                entry = compute("window_load", window, narrow(offset), valid, type=i32, immediate=0)
            else:
                entry = branch(valid, lambda: load(table + offset, i32), lambda: const(0, i32))
            index = wide(entry)
            return at | {axis: index}, valid & (index >= 0) & (index < extent)

        return self._under((axis,), {axis: length}, look_up)

    def locate(self, coordinates: Mapping[str, Size]) -> tuple[Value, Value]:
        """The address of one element, and whether it is there."""
        at, valid = {axis: wide(coordinates[axis]) for axis in self.extents}, self.enabled
        for axis, extent in self.extents.items():
            if extent is not None:
                valid &= at[axis] < wide(extent)
        for transform in self._transforms:
            at, valid = transform(at, valid)
        return self.base + (self._bytes(at) + wide(self.skipped)), valid

    def _bytes(self, at: Coordinates) -> Value:
        elements = sum((at[axis] * wide(self.strides[axis]) for axis in at), const(0, i64))
        return elements * self.dtype.bytes

    def _under(
        self, old: tuple[str, ...], new: Mapping[str, Size], transform: _Transform
    ) -> TensorView:
        kept = {axis: extent for axis, extent in self.extents.items() if axis not in old}
        if taken := kept.keys() & new.keys():
            fail(f"the view already has the axis {min(taken)!r}")
        changed = self.fastest in old
        return evolve(
            self,
            extents=kept | dict(new),
            fastest=list(new)[-1] if changed else self.fastest,
            width=1 if changed else self.width,
            near=False,
            mapped=None,
            transforms=(transform, *self._transforms),
        )

    def _extent(self, axis: str) -> Value:
        self._require(axis)
        extent = self.extents[axis]
        return (
            fail(f"the extent of {axis!r} is not known")
            if extent is None
            else maximum(wide(extent), 0)
        )

    def _require(self, *axes: str) -> None:
        for axis in axes:
            if axis not in self.extents:
                fail(f"the view has no axis {axis!r}; it has {', '.join(self.extents)}")
