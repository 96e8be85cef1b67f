"""A signature as a kernel sees it: parameters that are declared when they are first used."""

from __future__ import annotations

from collections.abc import Mapping

from rocke._dtypes import FLOAT8, scalar_type
from rocke.family._declarations import Declarations
from rocke.family._tensors import ALIGNMENT, name_of
from rocke.ir import Type, f32, global_ptr, i1, i8, i32, i64
from rocke.lang import KernelBuilder, Value, branch, const, decode, encode, load, store
from rocke.tile import TensorView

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
