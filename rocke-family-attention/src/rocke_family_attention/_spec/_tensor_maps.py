"""The TMA tensor maps of both passes.

TMA stops only at a map's edges, but a sequence may end anywhere in its tensor. So a copy shifts
the whole map until its edge meets the sequence's end. Two more axes, `low` and `high`, have the
strides of the digits of that shift. It may be negative, and then the address wraps at 2**64.

The map itself cannot start before its tensor: what lies past an edge still touches its start.
"""

from __future__ import annotations

from collections.abc import Mapping

from attrs import evolve

from rocke.expr import Term, field, maximum
from rocke.family import ALIGNMENT
from rocke.ir import f32
from rocke.plugin import TensorMap
from rocke_family_attention._signature._forward import TENSORS
from rocke_family_attention._signature._tensors import primal
from rocke_family_attention._spec._backward_traits import FEATURES, BackwardTraits
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Traits
from rocke_family_attention._spec._workspace import (
    PARTS,
    REGION_ALIGNMENT,
    line_length,
    prepared_facts,
)

DIGIT_BITS = 30
"""A shift counts in units of 16 bytes, so two digits span all addresses."""
DIGIT = 1 << DIGIT_BITS


def _tensor_map(
    tensor: str, width: int, heads: int, positions: int, itemsize: int = 2
) -> TensorMap:
    """A map for boxes of these sizes. Its axes are features, heads, positions, low and high."""
    size, stride = (
        [field(f"{tensor}_{what}_{axis}") for axis in TENSORS[primal(tensor)].axes]
        for what in ("size", "stride")
    )
    unit = ALIGNMENT // itemsize
    return TensorMap(
        array=tensor,
        extents=(size[3], size[2], size[1], DIGIT, DIGIT),
        strides=(stride[2], stride[1], unit, DIGIT * unit),
        box=(width, heads, positions, 1, 1),
    )


def forward_maps(traits: Traits) -> dict[str, TensorMap]:
    """The maps that the forward kernel takes as arguments."""
    spec, maps = traits.spec, {}
    for name, box in traits.pipeline.boxes.items():
        tensor, (width, rows) = "q" if name in traits.query_slices else name, box.values()
        if tensor == "v" and spec.transposes_values:
            maps["map_v"] = _transposed_values(spec, box)
            continue
        heads = 1 if tensor in ("k", "v") else spec.packed
        itemsize = 2 if name == "out" else traits.pipeline.loads[name].dtype.bytes
        described = _tensor_map(tensor, width, heads, rows // heads, itemsize)
        is_quantised = spec.products == "int8" and tensor in ("q", "k")
        maps[f"map_{tensor}"] = _quantised(spec, described) if is_quantised else described
    return maps


def _quantised(spec: AttentionSpec, given: TensorMap) -> TensorMap:
    """The map of the copy in the workspace."""
    facts, axes = prepared_facts(spec), TENSORS[given.array].axes
    strides = (facts[f"prepared_{given.array}_stride_{axis}"] for axis in (axes[2], axes[1]))
    others = (maximum(extent, 1) for extent in given.extents[1:])
    extents: tuple[Term, ...] = (spec.tile_d, *others)
    return evolve(given, array="workspace", extents=extents, strides=(*strides, *given.strides[2:]))


def _transposed_values(spec: AttentionSpec, box: Mapping[str, int]) -> TensorMap:
    """The map of the transposed V. Its axes are keys, features, and the workspace's rows."""
    return TensorMap(
        array="workspace",
        extents=(spec.tile_k, spec.tile_dv, 2**31 - 1),
        strides=(spec.tile_k, REGION_ALIGNMENT),
        box=(*box.values(), 1),
    )


def backward_maps(traits: BackwardTraits) -> dict[str, TensorMap]:
    """The maps that one of the backward kernels takes as arguments."""
    if not (traits.spec.producer and (tma := traits.target.tensor_copy)):
        return {}
    sizes = {x: tuple(box.values()) for x, box in traits.pipeline.boxes.items() if x in FEATURES}
    maps = {f"map_{x}": _tensor_map(x, width, 1, rows) for x, (width, rows) in sizes.items()}
    # The workspace is bytes. A box has more rows than there are parts, and those are zeros.
    line, count = line_length(traits.spec.forward) * f32.bytes, len(PARTS)
    maps["map_statistics"] = TensorMap(
        array="workspace",
        extents=(line, count, field("nhead_q")),
        strides=(line, line * count),
        box=(tma.row_bytes, tma.period // tma.row_bytes, 1),
    )
    return maps
