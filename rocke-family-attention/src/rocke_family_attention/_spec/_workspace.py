"""The regions of the workspace, and their sizes. The kernels' modules say what lies in them."""

from __future__ import annotations

from collections.abc import Iterator

from rocke.expr import Expr, Term, ceil_div, field, maximum
from rocke.ir import f32, i32
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._forward import AttentionSpec

STATISTICS = "statistics"
PARTS = ("lse2", "delta", "row_max")
"""The numbers that the backward pass keeps for each query."""

RUN = 4
"""A sequence's statistics start at a multiple of this, and are padded to one. Packed sequences may
lie in any order, and have one row each, so each of their rows has room for a run."""


MAX_LINE = 2**26
"""A tiled kernel reaches a head's lines of statistics with 32-bit offsets."""

LIST_HEADER = 3
"""The words before the slots of a sparse list of tiles."""

REGION_ALIGNMENT = 128
"""The bytes that divide the offset of each part of the workspace."""

BLOCK = 64
"""The keys that share one int8 scale."""

MEAN_PARTS = 8
"""The workgroups that share the sum of one head's keys."""

HEAD_AXES = {"q": "h", "k": "g"}


def all_rows(spec: AttentionSpec, side: str) -> Expr:
    """The queries or the keys of the whole batch, as a workspace has room for them."""
    if f"cu_seqlens_{side}" in spec.dtypes:
        return field(f"{side}_size_{side}")
    return field("batch") * field(f"seqlen_{side}")


def partials_bytes(spec: AttentionSpec, splits: Term) -> Expr:
    rows = all_rows(spec, "q") * field("nhead_q") * splits
    return rows * (field("hdim_v") + 2) * f32.bytes


def backward_partials_bytes(spec: BackwardSpec) -> Expr:
    rows = all_rows(spec.forward, "k") * field("nhead_k") * spec.splits
    return rows * (spec.tile_d + spec.tile_dv) * f32.bytes


def line_length(spec: AttentionSpec) -> Expr:
    """The length of a line of statistics. It is never 0, since a tensor map needs extents."""
    rows = field("q_size_q")
    runs = rows if "cu_seqlens_q" in spec.dtypes else ceil_div(rows, RUN) * field("batch")
    return maximum(runs, 1) * RUN


def statistics_bytes(spec: AttentionSpec) -> Expr:
    return line_length(spec) * field("nhead_q") * len(PARTS) * f32.bytes


def list_facts(spec: AttentionSpec) -> dict[str, Expr]:
    """A sparse list has a slot for each tile that could be kept, and one for the ragged one."""
    blocks = field("block_mask_size_k" if "block_mask" in spec.dtypes else "block_indices_size_k")
    return {
        "row_tiles": maximum(ceil_div(field("sparse_queries"), spec.tile_q), 1),
        "list_slots": blocks * (field("block_k") // spec.tile_k) + 1,
    }


def list_bytes(spec: AttentionSpec) -> Expr:
    tiles, slots = list_facts(spec).values()
    return field("batch") * field("nhead_q") * tiles * (slots + LIST_HEADER) * i32.bytes


def _positions(tensor: str) -> Expr:
    return field(f"{tensor}_size_b") * field(f"{tensor}_size_{tensor}")


def has_key_biases(spec: AttentionSpec) -> bool:
    """Whether more than the band can hide a key from every query."""
    return spec.is_sparse or not spec.dtypes.keys().isdisjoint(("mask", "qq_bias"))


def prepared_facts(spec: AttentionSpec) -> dict[str, Term]:
    """The arguments by which kernels find the operands of 8-bit products."""
    facts: dict[str, Term] = {"value_tiles": maximum(ceil_div(field("seqlen_k"), spec.tile_k), 1)}
    for x, heads in HEAD_AXES.items():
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
    """The names and the bytes of the regions that 8-bit products need."""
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
