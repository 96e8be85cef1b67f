"""The parameters of attention's kernels: those of the signature, and what a spec adds to them."""

from __future__ import annotations

from attrs import evolve

from rocke import family
from rocke.family import ALIGNMENT
from rocke.ir import f32, i32, i64, tensor_map_ptr
from rocke.lang import KernelBuilder, Value, const, encode, load_uniform, minimum, race_free, where
from rocke.plugin import scalar_type
from rocke.tile import TensorView
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._tensors import GRADIENTS
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._tensor_maps import DIGIT, DIGIT_BITS

Index = Value | int


class Parameters(family.Parameters):
    """A kernel's parameters in either pass. The backward signature has every forward tensor."""

    def __init__(self, builder: KernelBuilder, spec: AttentionSpec) -> None:
        dtypes = spec.dtypes | {gradient: spec.dtypes[x] for gradient, x in GRADIENTS.items()}
        super().__init__(builder, AttentionBackwardRequest.declared, dtypes, spec.vector)
        self.spec = spec

    @property
    def splits(self) -> Value | int:
        """The parts into which the keys are divided."""
        return self.fact("splits") if self.spec.splits > 1 else 1

    def pointer(self, name: str) -> Value:
        """No kernel of ours has two threads of a workgroup at an element that one writes."""
        return race_free(super().pointer(name))

    def scratch(self, region: str) -> Value:
        """Where a part of the workspace begins."""
        return self.pointer("workspace") + self.fact(f"{region}_offset", i64)

    def map(self, tensor: str) -> Value:
        return self.fact(f"map_{tensor}", tensor_map_ptr)

    def offset(self, tensor: str) -> Value:
        """The elements from the start of a tensor's map to its own."""
        return const(0, i64)

    def in_map(
        self, tensor: str, axis: str, entry: Value, start: Value, end: Value
    ) -> dict[str, Value]:
        """A tensor map's last three coordinates, for these positions of one sequence or page."""
        extent = self.size(tensor, axis).to(i32)
        short = extent - minimum(end, extent)
        elements = self.offset(tensor) + entry.to(i64) * self.stride(tensor, "b")
        unit = ALIGNMENT // scalar_type(self.dtypes[tensor]).bytes
        units = (elements - short.to(i64) * self.stride(tensor, axis)) // unit
        low, high = (x.to(i32) & DIGIT - 1 for x in (units, units >> DIGIT_BITS))
        return {axis: start + where(extent == 0, 1, short), "low": low, "high": high}

    def view(self, tensor: str, last: str = "") -> TensorView:
        view = super().view(tensor, last)
        if tensor not in ("k", "v"):
            return view
        page = {"k": self.spec.page_size} if self.spec.page_size else {}
        return evolve(view, near=self.spec.near, extents={**view.extents, **page})

    def read_uniform(self, tensor: str, *, b: Value) -> Value:
        """A sequence's int32, where the lanes of a wave agree on the sequence."""
        return load_uniform(self.address(tensor, {"b": b}))

    def stored(self, tensor: str, value: Value) -> Value:
        """An fp32, as that tensor holds it."""
        return encode(value, self.dtypes[tensor])

    def factor(self, tensor: str, **at: Index) -> Value:
        """An optional scale, which is 1 if it is absent."""
        return self.read(tensor, None, **at) if tensor in self else const(1, f32)
