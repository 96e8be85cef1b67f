"""Operands that earlier kernels prepare for 8-bit products, and where they lie in the workspace.

For int8, Q and K are quantised. Each is `[head][position][feature]`, where the positions of all
the sequences follow each other. A sequence's blocks of `BLOCK` keys have a scale each. A
query has a scale and an offset, which is its product with the mean that was taken off the keys.

For fp8 with a producer, V is transposed, and lies tile by tile: `[sequence][head][tile]`.
"""

from __future__ import annotations

from rocke.family import ALIGNMENT
from rocke.ir import f32, i64
from rocke.lang import Value, const
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._workspace import HEAD_AXES


class Quantised(Parameters):
    """The same kernel's parameters, with the quantised q and k in place of the user's."""

    def __init__(self, given: Parameters) -> None:
        vars(self).update(vars(given))
        self.dtypes = given.dtypes | dict.fromkeys(HEAD_AXES, "int8")

    def pointer(self, name: str) -> Value:
        return self.scratch(f"prepared_{name}") if name in HEAD_AXES else super().pointer(name)

    def offset(self, tensor: str) -> Value:
        is_own = tensor in HEAD_AXES
        return self.fact(f"prepared_{tensor}_offset", i64) if is_own else super().offset(tensor)

    def size(self, tensor: str, axis: str) -> Value:
        is_padded = tensor in HEAD_AXES and axis == "d"
        return const(self.spec.tile_d, i64) if is_padded else super().size(tensor, axis)

    def stride(self, tensor: str, axis: str) -> Value:
        if tensor in HEAD_AXES:
            return self.fact(f"prepared_{tensor}_stride_{axis}", i64)
        return super().stride(tensor, axis)

    def width(self, tensor: str) -> int:
        return ALIGNMENT if tensor in HEAD_AXES else super().width(tensor)


class Prepared:
    """The addresses of the fp32 that go with a sequence's q or k, from `Quantised` parameters."""

    def __init__(self, sequence: Sequence, tensor: str) -> None:
        self._parameters, self._tensor = sequence.parameters, tensor
        self._batch, self._features = sequence.batch.to(i64), self._parameters.spec.tile_d
        first = sequence.first_query if tensor == "q" else sequence.first_key
        self._first = self._batch * self._between("b") + first.to(i64)

    def _between(self, axis: str) -> Value:
        return self._parameters.stride(self._tensor, axis) // self._features

    def of_block(self, head: Value, block: Value) -> Value:
        """The scale of a block of keys. With room for each key, sequences may lie in any order."""
        return self.of_position("k_scales", head, block)

    def of_position(self, region: str, head: Value, position: Value) -> Value:
        """An address in a region that has an fp32 for each query or key of each head."""
        first = head.to(i64) * self._between(HEAD_AXES[self._tensor]) + self._first
        return self._parameters.scratch(region) + (first + position.to(i64)) * f32.bytes


def value_tile(sequence: Sequence, tile: Value) -> Value:
    """The bytes from the workspace's start to one of the sequence's transposed tiles."""
    parameters, spec = sequence.parameters, sequence.parameters.spec
    heads, tiles = (parameters.fact(name).to(i64) for name in ("nhead_k", "value_tiles"))
    number = (sequence.batch.to(i64) * heads + sequence.kv_head.to(i64)) * tiles + tile.to(i64)
    return parameters.fact("prepared_v_offset", i64) + number * (spec.tile_k * spec.tile_dv)
