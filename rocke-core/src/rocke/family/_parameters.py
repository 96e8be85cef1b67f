"""A signature as a kernel sees it: parameters that are declared when they are first used."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

from attrs import evolve

from rocke._dtypes import FLOAT8, scalar_type
from rocke._errors import choices
from rocke.family._declarations import Declarations
from rocke.family._scalars import Float, Int
from rocke.family._tensors import ALIGNMENT, name_of
from rocke.ir import Type, f32, global_ptr, i1, i8, i32, i64
from rocke.lang import KernelBuilder, Value, block_id, branch, const, decode, encode, load, store
from rocke.lang._tracer import fail
from rocke.layout import Layout
from rocke.tile import TensorView, Tile, coalesced, load_tile, store_tile

Index = Value | int


class Parameters:
    """The facts and the tensors of a problem. A launch passes each by its name.

    Args:
        dtypes: The type of each tensor that the kernel is given.
        vector: The elements in one access along a last axis, as far as 16 bytes hold them.
    """

    def __init__(
        self, builder: KernelBuilder, declared: Declarations, dtypes: Mapping[str, str], vector: int
    ) -> None:
        self.dtypes, self._vector = dict(dtypes), vector
        self._builder, self._tensors = builder, declared.tensors
        self._values: dict[str, Value] = {}

    def __contains__(self, tensor: str) -> bool:
        return tensor in self.dtypes

    def fact(self, name: str, type: Type = i32) -> Value:
        if name not in self._values:
            self._values[name] = self._builder.parameter(name, type)
        return self._values[name]

    def pointer(self, name: str) -> Value:
        return self.fact(name, global_ptr)

    def size(self, tensor: str, axis: str) -> Value:
        return self.fact(name_of(self._tensors[tensor].size(axis)), i64)

    def stride(self, tensor: str, axis: str) -> Value:
        return self.fact(name_of(self._tensors[tensor].stride(axis)), i64)

    def width(self, tensor: str) -> int:
        """The elements in the longest access to that tensor."""
        most = ALIGNMENT // scalar_type(self.dtypes[tensor]).bytes
        return min(self._vector, most) if self._tensors[tensor].is_vectorised else 1

    def view(self, tensor: str, last: str = "") -> TensorView:
        """The whole of that tensor, with its last axis called `last` if that is given."""
        dtype = scalar_type(self.dtypes[tensor])
        if not self._tensors[tensor].axes:
            return TensorView(self.pointer(tensor), dtype, {}, {})
        *axes, own = self._tensors[tensor].axes
        last, width = last or own, self.width(tensor)
        extents: dict[str, Index | None] = {axis: self.size(tensor, axis) for axis in axes}
        strides: dict[str, Index] = {axis: self.stride(tensor, axis) for axis in axes}
        extents[last] = self.size(tensor, own)
        strides[last] = 1 if width > 1 else self.stride(tensor, own)
        return TensorView(self.pointer(tensor), dtype, extents, strides, last, width)

    def address(self, tensor: str, at: Mapping[str, Index]) -> Value:
        """Where one element lies. Nothing checks the indices."""
        offset = const(0, i64)
        for axis in self._tensors[tensor].axes:
            index = at[axis]
            offset += self.stride(tensor, axis) * (
                index.to(i64) if isinstance(index, Value) else index
            )
        return self.pointer(tensor) + offset * scalar_type(self.dtypes[tensor]).bytes

    def read(self, tensor: str, valid: Value | None = None, **at: Index) -> Value:
        """One element, as an integer or a float of 32 bits or more. It is 0 unless `valid`."""
        return self.fetch(tensor, self.address(tensor, at), valid)

    def fetch(self, tensor: str, address: Value, valid: Value | None) -> Value:
        """`read`, for an element whose address is known."""
        dtype = self.dtypes[tensor]
        type = scalar_type(dtype)
        if valid is None:
            stored = load(address, type)
        else:
            stored = branch(valid, lambda: load(address, type), lambda: const(0, type))
        if dtype == "bool" or "int" in dtype:
            return stored if type.bits >= 32 else stored.to(i32)
        return stored if dtype == "fp64" else decode(stored, dtype)

    def write(self, tensor: str, value: Value, **at: Index) -> None:
        """Rounds it to the tensor's type, and stores it as one element."""
        store(self.address(tensor, at), _stored(value, self.dtypes[tensor]))


def _stored(value: Value, dtype: str) -> Value:
    if dtype == "bool":
        return value.to(i1).to(i8)
    if dtype in FLOAT8 or (dtype == "int8" and value.dtype.kind == "float"):
        return encode(value.to(f32), dtype)
    return value.to(scalar_type(dtype))


class Block:
    """The part of one tensor that a workgroup has.

    Attributes:
        view: It starts at the workgroup's tile, and repeats along the tile's axes that it lacks.
    """

    def __init__(self, name: str, tile: WorkTile) -> None:
        self._name, self._tile, self._dtype = name, tile, tile.parameters.dtypes[name]
        own = self._whole = tile.parameters.view(name)
        lacking = {x: getattr(tile.size, x) for x in tile._shape if x not in own.extents}
        strides = {**dict.fromkeys(lacking, 0), **own.strides}
        spread = evolve(own, extents={**lacking, **own.extents}, strides=strides)
        self.view = spread.at(**tile._origin)

    def load(self) -> Tile:
        """Its elements, with zeros past the tensor's edges. Floats come as fp32 or wider."""
        tensor = self._tile._declared.tensors[self._name]
        if tensor.is_output and not tensor.is_partial:
            fail(f"{self._name} holds nothing yet; to update it, declare it with partial=True")
        stored = load_tile(self.view, self._tile.layout)
        if self._dtype in FLOAT8:
            return stored.map(lambda chunk: decode(chunk, self._dtype))
        if self._dtype == "bool":
            return stored.to(i1)
        return stored.to(f32) if self._dtype in ("fp16", "bf16") else stored

    def store(self, values: Tile) -> None:
        """Rounds them to the tensor's type. They must have just the tensor's axes."""
        axes, origin = self._whole.extents.keys(), self._tile._origin
        if shared := [axis for axis in origin if axis not in axes]:
            fail(
                f"{self._name} lacks the axis {shared[0]!r}, so the workgroups along it would "
                "overwrite each other; name that axis in the kernel's `whole`"
            )
        if not isinstance(values, Tile) or values.layout.shape.keys() != axes:
            given = list(values.layout.shape) if isinstance(values, Tile) else "no tile"
            fail(f"{self._name} takes a tile with the axes {list(axes)}, not {given}")
        view = self.view if self.view.extents.keys() == axes else self._whole.at(**origin)
        store_tile(view, values.map(lambda chunk: _stored(chunk, self._dtype)))


class WorkTile:
    """What a family's kernel is given. It has an attribute for each name in the signature.

    A tensor is a `Block`, or None if it is absent. A number, or an input with no axes, is a
    `Value`. A word or a flag is a Python constant.

    Attributes:
        size: Has the size of each axis, as an i32.
        parameters: Reaches any element of a tensor, for what does not go by tiles.
    """

    def __init__(
        self,
        parameters: Parameters,
        declared: Declarations,
        spec: Any,
        shape: Mapping[str, int],
        whole: Collection[str],
    ) -> None:
        self.parameters, self._declared, self._spec, self._shape = parameters, declared, spec, shape
        sizes = {axis: parameters.fact(axis, i64).to(i32) for axis in declared.axes}
        self.size = types.SimpleNamespace(**sizes)
        self._origin: dict[str, Value] = {}
        index = block_id()
        tiled = [axis for axis in shape if axis not in whole]
        for axis in reversed(tiled):
            tiles = (sizes[axis] + (shape[axis] - 1)) // shape[axis]
            is_first = axis == tiled[0]
            self._origin[axis] = (index if is_first else index % tiles) * shape[axis]
            index = index if is_first else index // tiles

    @functools.cached_property
    def layout(self) -> Layout:
        """How the threads share the tile. Every block is loaded and stored in it."""
        whole = (x for x in self._declared.tensors.values() if set(x.axes) == set(self._shape))
        if not (first := next((x for x in whole if x.name in self.parameters), None)):
            fail(f"no tensor has just the tile's axes, {', '.join(self._shape)}; use its view")
        return coalesced(self._shape, self.parameters.view(first.name))

    def __getattr__(self, name: str) -> Any:
        if tensor := self._declared.tensors.get(name):
            if name not in self.parameters:
                return None
            is_number = not (tensor.axes or tensor.is_output)
            return self.parameters.read(name) if is_number else Block(name, self)
        if isinstance(field := self._declared.fields.get(name), Int | Float):
            return self.parameters.fact(name, f32 if isinstance(field, Float) else i64)
        if field is None:
            known = choices(name, [*self._declared.tensors, *self._declared.fields])
            fail(f"the signature has no {name!r}; {known}")
        return getattr(self._spec, name)
