"""A kernel's parameters, and the views of the explicit layer that its accesses come to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from attrs import evolve

from rocke._expand._plan import Plan, map_axes
from rocke._expand._streams import name_of
from rocke._trace._nodes import Access, Affine, Node, Storage
from rocke._trace._types import stored_as
from rocke.ir import Scalar, Type, global_ptr, i1, i32, i64, tensor_map_ptr, u32, u64
from rocke.ir._ops import MAP_RANKS
from rocke.lang import KernelBuilder, Value, race_free
from rocke.layout import Layout
from rocke.tile import GatheredView, MappedView, TensorView, Tile


class Views:
    """Args:
    scalar, tile: Give the value of a node.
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

    def parameter(self, name: str, type: Type) -> Value:
        if name not in self._parameters:
            self._parameters[name] = self._builder.parameter(name, type)
        return self._parameters[name]

    def size(self, axis: str) -> Value:
        return self._scalar(self._plan.graph.parameter(axis))

    def _stride(self, tensor: Storage, axis: str) -> Value | int:
        is_unit = axis == tensor.fastest and tensor.vector > 1
        return 1 if is_unit else self.parameter(f"{tensor.name}_stride_{axis}", i64)

    def _base(self, tensor: Storage) -> Value:
        """A call's arrays are checked, so an input overlaps no output unless it is declared to."""
        pointer = self.parameter(tensor.name, global_ptr)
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
        names = {axis: access.ranges.get(axis, f"[{axis}]") for axis in starts}
        unplaced = [axis for axis in access.shape if axis not in names.values()]
        extents: dict[str, Value | None] = dict.fromkeys(unplaced)
        strides: dict[str, Value | int] = dict.fromkeys(unplaced, 0)
        tests = []
        for axis, name in names.items():
            is_checked, start = axis not in access.unchecked, starts[axis]
            extents[name] = self.size(axis) if is_checked and axis in access.ranges else None
            strides[name] = self._stride(tensor, axis)
            if is_checked and axis not in access.ranges:
                tests.append(_is_inside(start, self.size(axis)))
            elif axis not in access.trusted and Affine.of(access.starts[axis]).terms:
                tests.append(start >= 0)
        view = TensorView(self._base(tensor), stored_as(tensor.dtype), extents, strides)
        view = view.at(**{names[axis]: starts[axis] for axis in access.ranges})
        view = view.select(**{names[x]: starts[x] for x in starts if x not in access.ranges})
        view = evolve(view, fastest=access.fastest or "", width=access.width, near=access.is_near)
        for axis, count in access.limits:
            view = view.limit(**{axis: self._scalar(count)})
        if tests:
            view = view.when(functools.reduce(operator.and_, tests))
        if access.places:
            return GatheredView.of(view, functools.partial(self._places, access))
        return evolve(view, mapped=self.in_map(access)) if access in self._mapped else view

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


def _is_inside(index: Value, size: Value) -> Value:
    """Without its sign, a negative index is past any size."""
    unsigned: Scalar = u32 if index.dtype == size.dtype == i32 else u64
    signed = i32 if unsigned == u32 else i64
    return index.to(signed).to(unsigned) < size.to(unsigned)
