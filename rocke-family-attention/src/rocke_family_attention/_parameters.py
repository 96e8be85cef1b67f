"""A kernel's parameters, declared as it first asks for them. Each is named after a fact."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.ir import Type, f32, global_ptr, i32, i64, tensor_map_ptr
from rocke.lang import (
    KernelBuilder,
    Value,
    branch,
    const,
    decode,
    encode,
    load,
    load_uniform,
    race_free,
    store,
)
from rocke.tile import TensorView
from rocke_family_attention._facts import VECTOR_BYTES
from rocke_family_attention._spec import AttentionSpec
from rocke_family_attention._tensors import FORMS, GRADIENTS, primal, stored_type

Index = Value | int


class Parameters:
    def __init__(self, builder: KernelBuilder, spec: AttentionSpec) -> None:
        self.spec, self.dtypes = spec, spec.dtypes
        self.dtypes |= {gradient: self.dtypes[x] for gradient, x in GRADIENTS.items()}
        self._builder = builder
        self._declared: dict[str, Value] = {}

    def __contains__(self, tensor: str) -> bool:
        return tensor in self.dtypes

    def fact(self, name: str, type: Type = i32) -> Value:
        if name not in self._declared:
            self._declared[name] = self._builder.parameter(name, type)
        return self._declared[name]

    @property
    def splits(self) -> Value | int:
        """The parts into which the keys are divided."""
        return self.fact("splits") if self.spec.splits > 1 else 1

    def pointer(self, name: str) -> Value:
        """No kernel of ours has two threads of a workgroup at an element that one writes."""
        return race_free(self.fact(name, global_ptr))

    def scratch(self, region: str) -> Value:
        """Where a part of the workspace begins."""
        return self.pointer("workspace") + self.fact(f"{region}_offset", i64)

    def map(self, tensor: str) -> Value:
        return self.fact(f"map_{tensor}", tensor_map_ptr)

    def size(self, tensor: str, axis: str) -> Value:
        return self.fact(f"{tensor}_size_{axis}", i64)

    def stride(self, tensor: str, axis: str) -> Value:
        return self.fact(f"{tensor}_stride_{axis}", i64)

    def offset(self, tensor: str) -> Value:
        """The elements from the start of its map to its own."""
        return const(0, i64)

    def width(self, tensor: str) -> int:
        """The elements in its longest access."""
        return min(self.spec.vector, VECTOR_BYTES // stored_type(self.dtypes[tensor]).bytes)

    def view(self, tensor: str, features: str = "d") -> TensorView:
        """Of q, k, v, out or a gradient, with its last axis called `features`."""
        axes, vector = FORMS[primal(tensor)].axes[:-1], self.width(tensor)
        extents: dict[str, Index | None] = {axis: self.size(tensor, axis) for axis in axes}
        strides: dict[str, Index] = {axis: self.stride(tensor, axis) for axis in axes}
        extents[features] = self.size(tensor, "d")
        strides[features] = 1 if vector > 1 else self.stride(tensor, "d")
        dtype, near = stored_type(self.dtypes[tensor]), self.spec.near and tensor in "kv"
        if tensor in "kv" and self.spec.page_size:
            extents["k"] = self.spec.page_size
        return TensorView(self.pointer(tensor), dtype, extents, strides, features, vector, near)

    def address(self, tensor: str, at: Mapping[str, Index]) -> Value:
        offset = const(0, i64)
        for axis in FORMS[primal(tensor)].axes:
            index = at[axis]
            offset += self.stride(tensor, axis) * (
                index.to(i64) if isinstance(index, Value) else index
            )
        return self.pointer(tensor) + offset * stored_type(self.dtypes[tensor]).bytes

    def read(self, tensor: str, valid: Value | None = None, **at: Index) -> Value:
        """One element, as an integer of 32 bits or more, or an fp32. It is 0 unless `valid`."""
        return self.fetch(tensor, self.address(tensor, at), valid)

    def read_uniform(self, tensor: str, *, b: Value) -> Value:
        """A sequence's int32, where the lanes of a wave agree on the sequence."""
        return load_uniform(self.address(tensor, {"b": b}))

    def fetch(self, tensor: str, address: Value, valid: Value | None) -> Value:
        dtype = self.dtypes[tensor]
        type = stored_type(dtype)
        if valid is None:
            stored = load(address, type)
        else:
            stored = branch(valid, lambda: load(address, type), lambda: const(0, type))
        if dtype in ("int32", "int64", "bool"):
            return stored.to(i32) if dtype == "bool" else stored
        return decode(stored, dtype)

    def write(self, tensor: str, value: Value, **at: Index) -> None:
        store(self.address(tensor, at), self.stored(tensor, value))

    def stored(self, tensor: str, value: Value) -> Value:
        """An fp32, as that tensor holds it."""
        return encode(value, self.dtypes[tensor])

    def factor(self, tensor: str, **at: Index) -> Value:
        """An optional scale."""
        return self.read(tensor, None, **at) if tensor in self else const(1, f32)
