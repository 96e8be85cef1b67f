"""Operands that earlier kernels prepare for 8-bit products, and where they lie in the workspace.

For int8, Q and K are quantised. Each is `[head][position][feature]`, where the positions of all
the sequences follow each other. A sequence's blocks of `BLOCK` keys have a scale each. A
query has a scale and an offset, which is its product with the mean that was taken off the keys.

For fp8 with a producer, V is transposed, and lies tile by tile: `[sequence][head][tile]`.
"""

from __future__ import annotations

from collections.abc import Iterator

from rocke.expr import Expr, Term, ceil_div, field, maximum
from rocke.family import ALIGNMENT
from rocke.ir import f32, i64
from rocke.lang import Value, const
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._forward import AttentionSpec

REGION_ALIGNMENT = 128
"""The bytes that divide the offset of each part of the workspace."""

BLOCK = 64
MEAN_PARTS = 8
"""The workgroups that share the sum of one head's keys."""

_HEADS = {"q": "h", "k": "g"}


def _positions(tensor: str) -> Expr:
    return field(f"{tensor}_size_b") * field(f"{tensor}_size_{tensor}")


def has_key_biases(spec: AttentionSpec) -> bool:
    """Whether more than the band can hide a key from every query."""
    return spec.is_sparse or not spec.dtypes.keys().isdisjoint(("mask", "qq_bias"))


def prepared_facts(spec: AttentionSpec) -> dict[str, Term]:
    """The kernels' arguments."""
    facts: dict[str, Term] = {"value_tiles": maximum(ceil_div(field("seqlen_k"), spec.tile_k), 1)}
    for x, heads in _HEADS.items():
        each = 0 if f"cu_seqlens_{x}" in spec.dtypes else field(f"{x}_size_{x}")
        facts |= {
            f"prepared_{x}_stride_b": each * spec.tile_d,
            f"prepared_{x}_stride_{x}": spec.tile_d,
            f"prepared_{x}_stride_{heads}": _positions(x) * spec.tile_d,
            f"{x}_blocks": maximum(ceil_div(field(f"seqlen_{x}"), BLOCK), 1),
        }
    facts["key_stride"] = maximum(field("seqlen_k"), 1)
    return facts


def prepared_regions(spec: AttentionSpec) -> Iterator[tuple[str, Expr]]:
    """Their names and their bytes."""
    facts, kv_heads = prepared_facts(spec), field("nhead_k")
    batch = maximum(field("batch"), 1)  # The workspace is never empty, since a map needs an array.
    if spec.transposes_values:
        tiles = batch * kv_heads * facts["value_tiles"]
        yield "prepared_v", tiles * (spec.tile_k * spec.tile_dv)
    if spec.products == "int8":
        for x, heads in ("q", field("nhead_q")), ("k", kv_heads):
            yield f"prepared_{x}", heads * _positions(x) * spec.tile_d
        for region in ("q_scales", "q_offsets"):
            yield region, field("nhead_q") * _positions("q") * f32.bytes
        yield "k_scales", kv_heads * _positions("k") * f32.bytes
        yield "k_sums", batch * kv_heads * (MEAN_PARTS * spec.tile_d * f32.bytes)
        yield "k_counts", batch * kv_heads * (MEAN_PARTS * f32.bytes)
        if has_key_biases(spec):
            yield "k_biases", kv_heads * _positions("k") * f32.bytes


class Quantised(Parameters):
    """The same kernel's parameters, with the quantised q and k in place of the user's."""

    def __init__(self, given: Parameters) -> None:
        vars(self).update(vars(given))
        self.dtypes = given.dtypes | dict.fromkeys(_HEADS, "int8")

    def pointer(self, name: str) -> Value:
        return self.scratch(f"prepared_{name}") if name in _HEADS else super().pointer(name)

    def offset(self, tensor: str) -> Value:
        is_own = tensor in _HEADS
        return self.fact(f"prepared_{tensor}_offset", i64) if is_own else super().offset(tensor)

    def size(self, tensor: str, axis: str) -> Value:
        is_padded = tensor in _HEADS and axis == "d"
        return const(self.spec.tile_d, i64) if is_padded else super().size(tensor, axis)

    def stride(self, tensor: str, axis: str) -> Value:
        if tensor in _HEADS:
            return self.fact(f"prepared_{tensor}_stride_{axis}", i64)
        return super().stride(tensor, axis)

    def width(self, tensor: str) -> int:
        return ALIGNMENT if tensor in _HEADS else super().width(tensor)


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
        """In a region that has one for each query or key of each head."""
        first = head.to(i64) * self._between(_HEADS[self._tensor]) + self._first
        return self._parameters.scratch(region) + (first + position.to(i64)) * f32.bytes


def value_tile(sequence: Sequence, tile: Value) -> Value:
    """The bytes from the workspace's start to one of the sequence's transposed tiles."""
    parameters, spec = sequence.parameters, sequence.parameters.spec
    heads, tiles = (parameters.fact(name).to(i64) for name in ("nhead_k", "value_tiles"))
    number = (sequence.batch.to(i64) * heads + sequence.kv_head.to(i64)) * tiles + tile.to(i64)
    return parameters.fact("prepared_v_offset", i64) + number * (spec.tile_k * spec.tile_dv)
