"""Operands that earlier kernels prepare for 8-bit products, and where they lie in the workspace.

For int8, Q and K are quantised. Each is `[head][position][feature]`, where the positions of all
the sequences follow each other. A sequence's blocks of `BLOCK` positions have a scale each, and a
query has an offset, which is its product with the mean that was taken off the keys.

For fp8 with a producer, V is transposed, and lies tile by tile: `[sequence][head][tile]`.
"""

from __future__ import annotations

from collections.abc import Iterator

from rocke.expr import Expr, Term, ceil_div, field, maximum
from rocke.ir import f32, i64
from rocke.lang import Value, const
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._problem import VECTOR_BYTES
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._spec import AttentionSpec

REGION_ALIGNMENT = 128
"""The bytes that divide the offset of each part of the workspace."""

BLOCK = 64
MEAN_PARTS = 8
"""The workgroups that share the sum of one head's keys."""

_HEADS = {"q": "h", "k": "g"}


def _positions(tensor: str) -> Expr:
    return field(f"{tensor}_size_b") * field(f"{tensor}_size_{tensor}")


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
            # Each sequence may start a block early.
            f"{x}_scales_length": _positions(x) // BLOCK + field("batch") + 1,
        }
    return facts


def prepared_regions(spec: AttentionSpec) -> Iterator[tuple[str, Expr]]:
    """Their names and their bytes."""
    facts, batch, kv_heads = prepared_facts(spec), field("batch"), field("nhead_k")
    if spec.transposes_values:  # never empty, since a map needs an array
        tiles = maximum(batch, 1) * kv_heads * facts["value_tiles"]
        yield "prepared_v", tiles * (spec.tile_k * spec.tile_dv)
    if spec.products == "int8":
        for x, heads in ("q", field("nhead_q")), ("k", kv_heads):
            yield f"prepared_{x}", heads * _positions(x) * spec.tile_d
            yield f"{x}_scales", heads * facts[f"{x}_scales_length"] * f32.bytes
        yield "q_offsets", field("nhead_q") * _positions("q") * f32.bytes
        yield "k_sums", batch * kv_heads * (MEAN_PARTS * spec.tile_d * f32.bytes)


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
        return super().stride(f"prepared_{tensor}" if tensor in _HEADS else tensor, axis)

    def width(self, tensor: str) -> int:
        return VECTOR_BYTES if tensor in _HEADS else super().width(tensor)


class Scales:
    """The addresses of one sequence's scales of q or of k. Its parameters are `Quantised`."""

    def __init__(self, sequence: Sequence, tensor: str) -> None:
        self._parameters, self._tensor = sequence.parameters, tensor
        self._batch, self._features = sequence.batch.to(i64), self._parameters.spec.tile_d
        first = sequence.first_query if tensor == "q" else sequence.first_key
        self._first = self._batch * self._between("b") + first.to(i64)

    def _between(self, axis: str) -> Value:
        return self._parameters.stride(self._tensor, axis) // self._features

    def of_block(self, head: Value, block: Value) -> Value:
        parameters, name = self._parameters, f"{self._tensor}_scales"
        first = head.to(i64) * parameters.fact(f"{name}_length", i64) + self._first // BLOCK
        return parameters.scratch(name) + (first + self._batch + block.to(i64)) * f32.bytes

    def offset(self, head: Value, i: Value) -> Value:
        position = head.to(i64) * self._between("h") + self._first + i.to(i64)
        return self._parameters.scratch("q_offsets") + position * f32.bytes


def value_tile(sequence: Sequence, tile: Value) -> Value:
    """The bytes from the workspace's start to one of the sequence's transposed tiles."""
    parameters, spec = sequence.parameters, sequence.parameters.spec
    heads, tiles = (parameters.fact(name).to(i64) for name in ("nhead_k", "value_tiles"))
    number = (sequence.batch.to(i64) * heads + sequence.kv_head.to(i64)) * tiles + tile.to(i64)
    return parameters.fact("prepared_v_offset", i64) + number * (spec.tile_k * spec.tile_dv)
