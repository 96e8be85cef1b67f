"""q, k, v and out as a copy engine knows them: their maps, and where a job lies in those.

The engine stops only at a map's edges, but a sequence may end anywhere in its tensor. So a copy
shifts the whole map until its edge meets the sequence's end. Two more axes, `low` and `high`, have
the strides of the digits of that shift. It may be negative, and then the address wraps at 2**64.

The map itself cannot start before its tensor: what lies past an edge still touches its start.
"""

from __future__ import annotations

import math

from attrs import evolve

from rocke import expr
from rocke.expr import field
from rocke.family import ALIGNMENT, stored_type
from rocke.ir import i32, i64
from rocke.lang import Value, const, divmod_unsigned, lane_id, maximum, minimum, where
from rocke.plugin import TensorMap
from rocke.target import TensorCopyAtom
from rocke.tile import Mapped, panel_box
from rocke_family_attention._kernels._eight_bit._operands import (
    REGION_ALIGNMENT,
    prepared_facts,
    value_tile,
)
from rocke_family_attention._kernels._forward._work_tile import Block
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._signature._forward import TENSORS
from rocke_family_attention._signature._tensors import primal
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Design

_DIGIT_BITS = 30
"""A shift counts in units of 16 bytes, so two digits span all addresses."""
_DIGIT = 1 << _DIGIT_BITS


def tensor_map(tensor: str, width: int, heads: int, positions: int, itemsize: int = 2) -> TensorMap:
    """For boxes of these sizes. Its axes are features, heads, positions, low and high."""
    size, stride = (
        [field(f"{tensor}_{what}_{axis}") for axis in TENSORS[primal(tensor)].axes]
        for what in ("size", "stride")
    )
    unit = ALIGNMENT // itemsize
    return TensorMap(
        array=tensor,
        extents=(size[3], size[2], size[1], _DIGIT, _DIGIT),
        strides=(stride[2], stride[1], unit, _DIGIT * unit),
        box=(width, heads, positions, 1, 1),
    )


def describe(design: Design) -> dict[str, TensorMap]:
    """The kernel's arguments."""
    spec, engine = design.spec, design.target.tensor_copy
    assert engine
    maps = {"map_v": _transposed_values(design, engine)} if spec.transposes_values else {}
    for tensor in "qk" if maps else "qkv":
        route, heads = getattr(design, tensor), spec.packed if tensor == "q" else 1
        width, rows = panel_box(route.shape, list(route.shape)[-1], route.dtype, engine).values()
        rows = rows // heads if tensor == "q" else math.gcd(rows, spec.page_rows)
        described = tensor_map(tensor, width, heads, rows, route.dtype.bytes)
        is_quantised = spec.products == "int8" and tensor != "v"
        maps[f"map_{tensor}"] = _quantised(spec, described) if is_quantised else described
    if design.outbox:
        width, rows = design.outbox.box.values()
        maps["map_out"] = tensor_map("out", width, spec.packed, rows // spec.packed)
    return maps


def _quantised(spec: AttentionSpec, given: TensorMap) -> TensorMap:
    """The map of the copy in the workspace."""
    facts, axes = prepared_facts(spec), TENSORS[given.array].axes
    strides = (facts[f"prepared_{given.array}_stride_{axis}"] for axis in (axes[2], axes[1]))
    others = (expr.maximum(extent, 1) for extent in given.extents[1:])
    extents: tuple[expr.Term, ...] = (spec.tile_d, *others)
    return evolve(given, array="workspace", extents=extents, strides=(*strides, *given.strides[2:]))


def _transposed_values(design: Design, engine: TensorCopyAtom) -> TensorMap:
    """Its axes are keys, features, and the workspace's rows."""
    spec, box = design.spec, panel_box(design.v.shape, "k", design.v.dtype, engine)
    return TensorMap(
        array="workspace",
        extents=(spec.tile_k, spec.tile_dv, 2**31 - 1),
        strides=(spec.tile_k, REGION_ALIGNMENT),
        box=(*box.values(), 1),
    )


def locate(
    parameters: Parameters, tensor: str, axis: str, entry: Value, start: Value, end: Value
) -> dict[str, Value]:
    """The last three coordinates, for these positions of one of the batch or one page."""
    extent = parameters.size(tensor, axis).to(i32)
    short = extent - minimum(end, extent)
    elements = parameters.offset(tensor) + entry.to(i64) * parameters.stride(tensor, "b")
    unit = ALIGNMENT // stored_type(parameters.dtypes[tensor]).bytes
    units = (elements - short.to(i64) * parameters.stride(tensor, axis)) // unit
    low, high = (x.to(i32) & _DIGIT - 1 for x in (units, units >> _DIGIT_BITS))
    return {axis: start + where(extent == 0, 1, short), "low": low, "high": high}


def rows(block: Block, tensor: str, features: str) -> Mapped:
    """A job's tile of q or of out."""
    sequence, packed = block.sequence, block.parameters.spec.packed
    start, end = (sequence.first_query + n for n in (block.first_row // packed, sequence.queries))
    entry = const(0, i32) if "cu_seqlens_q" in block.parameters else sequence.batch
    place, described = (
        locate(block.parameters, tensor, "q", entry, start, end),
        block.parameters.map(tensor),
    )
    return Mapped(described, {features: 0, "h": block.first_head, **place}, {"q": packed})


def keys(block: Block, tensor: str, features: str, step: Value) -> Mapped:
    """A step's tile of k or of v. In a paged cache, each lane has a part that lies in one page."""
    sequence, parameters, spec = block.sequence, block.parameters, block.parameters.spec
    start, end = (sequence.first_key + n for n in (block.walk.first_key(step), block.walk.end))
    entry = const(0, i32) if "cu_seqlens_k" in parameters else sequence.entry
    if spec.page_size:
        # Past the end, any page would do: nothing of it is in range.
        key = start + minimum(lane_id(), spec.page_parts - 1) * spec.page_rows
        page, start = divmod_unsigned(key, spec.page_size)
        entry = parameters.read("block_table", key < end, b=sequence.entry, k=page)
        is_real = (entry >= 0) & (entry < parameters.size(tensor, "b").to(i32))
        entry, end = where(is_real, entry, 0), where(is_real, maximum(end - (key - start), 0), 0)
    place = locate(parameters, tensor, "k", entry, start, end)
    return Mapped(parameters.map(tensor), {features: 0, "g": sequence.kv_head, **place})


def transposed_values(block: Block, step: Value) -> Mapped:
    """A step's tile. An empty walk's one step gets zeros, from past the map's edge."""
    parameters, spec, walk = block.parameters, block.parameters.spec, block.walk
    is_real = step < walk.steps
    start = value_tile(block.sequence, where(is_real, walk.first_key(step) // spec.tile_k, 0))
    first = where(is_real, const(0, i32), spec.tile_k)
    return Mapped(parameters.map("v"), {"k": first, "dv": 0, "row": start // REGION_ALIGNMENT})
