"""q, k, v and out as a copy engine knows them: their maps, and where a job lies in those.

The engine stops only at a map's edges, but a sequence may end anywhere in its tensor. So the axis
of positions is mapped twice, from a start that lies one whole extent before the tensor:

    position = inner + end - extent

With `end` at the sequence's end, `inner` leaves its range just where the sequence does.
"""

from __future__ import annotations

import math

from rocke.expr import field
from rocke.ir import i32
from rocke.lang import Value, const, divmod_unsigned, maximum, minimum
from rocke.plugin import TensorMap
from rocke.tile import Mapped, panel_box
from rocke_family_attention._block import Block
from rocke_family_attention._design import Design
from rocke_family_attention._tensors import MAIN


def describe(design: Design) -> dict[str, TensorMap]:
    """The kernel's arguments. A map's axes are features, heads, positions, ends and the batch."""
    engine, maps = design.target.tensor_copy, {}
    assert engine
    for tensor, form in MAIN.items():
        size, stride = (
            [field(f"{tensor}_{what}_{axis}") for axis in form.axes] for what in ("size", "stride")
        )
        if tensor == "out":
            if not design.outbox:
                continue
            width, rows = design.outbox.box.values()
        else:
            route = getattr(design, tensor)
            width, rows = panel_box(
                route.shape, list(route.shape)[-1], route.dtype, engine
            ).values()
        heads = 1 if tensor in "kv" else design.spec.packed
        if tensor in "kv":
            rows = math.gcd(rows, design.spec.page_rows)
        maps[f"map_{tensor}"] = TensorMap(
            array=tensor,
            extents=(size[3], size[2], size[1], size[1] + 1, size[0]),
            strides=(stride[2], stride[1], stride[1], stride[0]),
            box=(width, heads, rows // heads, 1, 1),
            offset=0 - size[1] * stride[1],
        )
    return maps


def _place(block: Block, tensor: str, axis: str, start: Value, end: Value) -> dict[str, Value]:
    extent = block.parameters.size(tensor, axis).to(i32)
    end = minimum(end, extent)
    return {axis: maximum(extent, 1) - end + start, "end": end}


def rows(block: Block, tensor: str, features: str) -> Mapped:
    """A job's tile of q or of out."""
    sequence, packed = block.sequence, block.parameters.spec.packed
    start, end = (sequence.first_query + n for n in (block.first_row // packed, sequence.queries))
    origin = {features: 0, "h": block.first_head, **_place(block, tensor, "q", start, end)}
    entry = 0 if "cu_seqlens_q" in block.parameters else sequence.batch
    return Mapped(block.parameters.map(tensor), {**origin, "b": entry}, {"q": packed})


def keys(block: Block, tensor: str, features: str, step: Value) -> list[Mapped]:
    """A step's tile of k or of v. In a paged cache, each part of it lies within one page."""
    sequence, spec = block.sequence, block.parameters.spec
    first, end = (sequence.first_key + n for n in (block.first_key(step), block.end))

    def at(entry: Value, start: Value, end: Value) -> Mapped:
        origin = {features: 0, "g": sequence.kv_head, **_place(block, tensor, "k", start, end)}
        return Mapped(block.parameters.map(tensor), {**origin, "b": entry})

    def in_page(key: Value) -> Mapped:
        # Past the end, any page would do: nothing of it is in range.
        page, within = divmod_unsigned(key, spec.page_size)
        entry = block.parameters.read("block_table", key < end, b=sequence.entry, k=page)
        return at(entry, within, maximum(end - (key - within), 0))

    if not spec.page_size:
        return [
            at(const(0, i32) if "cu_seqlens_k" in block.parameters else sequence.entry, first, end)
        ]
    return [in_page(first + row) for row in range(0, spec.tile_k, spec.page_rows)]
