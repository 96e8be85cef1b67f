"""A kernel's parameters, and the views of the explicit layer that its accesses come to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping

from attrs import evolve

from rocke._expand._plan import Plan, map_axes
from rocke._expand._spare import needs_guard
from rocke._expand._streams import name_of
from rocke._trace._nodes import Access, Affine, Block, Node, Storage
from rocke._trace._types import stored_as
from rocke.ir import Type, global_ptr, i1, i32, i64, tensor_map_ptr, u32, u64
from rocke.ir._ops import MAP_RANKS
from rocke.lang import KernelBuilder, Value, const, minimum, race_free
from rocke.lang._footprint import Footprint, Origin
from rocke.lang._tracer import tracer
from rocke.layout import Layout
from rocke.tile import GatheredView, MappedView, TensorView, Tile


class Views:
    """Makes views. `scalar` and `tile` give the value of a node.

    Attributes:
        assumed: What is known in the code that is being emitted, by the keys of `stretches`.
        guards: For a loop's body that is being run ahead, whether that step exists.
    """

    def __init__(
        self,
        plan: Plan,
        builder: KernelBuilder,
        scalar: Callable[[Node], Value],
        tile: Callable[[Node, Layout], Tile],
    ) -> None:
        self._plan, self._builder, self._scalar, self._tile = plan, builder, scalar, tile
        self._parameters: dict[str, Value] = {}
        self._mapped = plan.mapped
        # With no gaps between them, parameters load together.
        self._pointers = {x.name: self.parameter(x.name, global_ptr) for x in plan.tensors}
        for name in (x.name for x in plan.tensors if x.is_scratch):
            self._pointers[name] += self.parameter(f"{name}_offset", i64)
        self.assumed: Mapping[Hashable, bool] = {}
        self.guards: dict[Block | None, Value] = {}

    def parameter(self, name: str, type: Type) -> Value:
        if name not in self._parameters:
            self._parameters[name] = self._builder.parameter(name, type)
        return self._parameters[name]

    def size(self, axis: str) -> Value:
        return self._scalar(self._plan.graph.parameter(axis))

    def _stride(self, tensor: Storage, axis: str) -> Value | int:
        is_unit = axis == tensor.fastest and tensor.has_unit_stride
        type = i32 if tensor.near[axis] is None else i64
        return 1 if is_unit else self.parameter(f"{tensor.name}_stride_{axis}", type)

    def _base(self, tensor: Storage) -> Value:
        """A call's arrays are checked, so an input overlaps no output unless it is declared to."""
        pointer = self._pointers[tensor.name]
        return pointer if tensor.is_written else race_free(pointer)

    def whole(self, tensor: Storage) -> TensorView:
        """All of it, under its own axes."""
        extents = {axis: self.size(axis) for axis in tensor.axes}
        strides = {axis: self._stride(tensor, axis) for axis in tensor.axes}
        promises = tensor.fastest, tensor.vector, all(x is None for x in tensor.near.values())
        return TensorView(self._base(tensor), stored_as(tensor.dtype), extents, strides, *promises)

    def of(self, access: Access) -> TensorView:
        """The view whose tile at the origin is the access's."""
        tensor, starts = access.tensor, {x: self._scalar(y) for x, y in access.starts.items()}
        extents: dict[str, Value | None] = dict.fromkeys(access.shape)
        tests = [guard] if (guard := self.guards.get(access.block)) is not None else []
        if needs_guard(self._plan.graph, access):
            name, block, counter = self._plan.graph.grid[-1]
            tests.append(_is_inside(self._scalar(counter).to(i64) * block, self.size(name)))
        for axis, start in starts.items():
            is_checked = axis not in access.unchecked
            if is_checked and axis not in access.ranges:
                tests.append(_is_inside(start, self.size(axis)))
                continue
            if axis not in access.trusted and Affine.of(access.starts[axis]).terms:
                tests.append(start >= 0)
            if is_checked and (access, axis) not in self.assumed:
                size, first = _alike(self.size(axis), start)
                extents[access.ranges[axis]] = size - first
        for axis, limit in access.limits:
            if (access, limit) not in self.assumed:
                extent, count = extents[axis], self._scalar(limit)
                extents[axis] = count if extent is None else minimum(*_alike(extent, count))

        strides = {own: self._stride(tensor, axis) for axis, own in access.ranges.items()}
        view = TensorView(
            self._origin(access, starts),
            stored_as(tensor.dtype),
            extents,
            {**dict.fromkeys(access.shape, 0), **strides},
            access.fastest or "",
            access.uncut_width if (access, tensor.fastest) in self.assumed else access.width,
            access.is_near,
        )
        if tests:
            view = view.when(functools.reduce(operator.and_, tests))
        if access.places:
            return GatheredView.of(view, functools.partial(self._places, access))
        return evolve(view, mapped=self.in_map(access)) if access in self._mapped else view

    def note_aliases(self, load: Access) -> None:
        """In place, a load reads an output, whose later stores must then wait for it.

        `order_accesses` sees that for itself only where the two tiles have one shape.
        """
        for store in self._plan.accesses:
            if load.tensor.name in store.tensor.in_place and store.shape != load.shape:
                tracer().note_access(Footprint(Origin(self._base(store.tensor).ssa), writes=False))

    def _origin(self, access: Access, starts: Mapping[str, Value]) -> Value:
        """The address of its first element, if that lies inside the tensor."""
        tensor, dtype = access.tensor, stored_as(access.tensor.dtype)
        strides = {axis: self._stride(tensor, axis) for axis in starts}
        if not tensor.is_written and all(tensor.near[axis] is None for axis in starts):
            elements = sum((x.to(i32) * strides[axis] for axis, x in starts.items()), const(0, i32))
            return self._base(tensor) + (elements * dtype.bytes).to(u32).to(i64)
        # Barriers are derived from where a view was moved to, along the axes of its tile.
        names = {axis: access.ranges.get(axis, f"[{axis}]") for axis in starts}
        strides = {names[axis]: stride for axis, stride in strides.items()}
        view = TensorView(self._base(tensor), dtype, dict.fromkeys(strides), strides)
        view = view.at(**{names[axis]: starts[axis] for axis in access.ranges})
        return view.select(**{names[x]: starts[x] for x in starts if x not in access.ranges}).base

    def in_map(self, access: Access) -> MappedView:
        origin: dict[str, Value | int] = {
            access.ranges.get(axis, f"[{axis}]"): self._scalar(access.starts[axis])
            for axis in map_axes(access)
        }
        origin |= {"[]": 0} if len(origin) < min(MAP_RANKS) else {}
        return MappedView(self.parameter(f"map_{name_of(access)}", tensor_map_ptr), origin)

    def _places(self, access: Access, layout: Layout) -> tuple[Tile, Tile]:
        own = layout.onto(dict.fromkeys(x for node in access.places for x in node.shape))
        dtype = i32 if access.is_near else i64
        offsets, valid = Tile.full(own, 0, dtype, 1), Tile.full(own, True, i1, 1)
        for axis, node in access.gathers.items():
            index, stride = (
                self._tile(node, own.onto(node.shape)),
                self._stride(access.tensor, axis),
            )
            valid &= index.map(_is_inside, self.size(axis))
            offsets += index.to(dtype) * (stride if isinstance(stride, int) else stride.to(dtype))
        if mask := access.mask:
            valid &= self._tile(mask, own.onto(mask.shape)) if mask.shape else self._scalar(mask)
        return offsets, valid


def _alike(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.dtype == b.dtype else (a.to(i64), b.to(i64))


def _is_inside(index: Value, size: Value) -> Value:
    """Without its sign, a negative index is past any size."""
    index, size = _alike(index, size)
    unsigned = u32 if index.dtype == i32 else u64
    return index.to(unsigned) < size.to(unsigned)
