"""The kernels that prepare operands for 8-bit products. `_prepared` says where those go."""

from __future__ import annotations

import operator

from attrs import evolve

from rocke.ir import KernelDef, f32, i8, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    ceil_div,
    divmod_unsigned,
    encode,
    loop,
    maximum,
    store,
    thread_id,
    uniform,
    when,
    where,
)
from rocke.layout import Layout
from rocke.target import Target
from rocke.tile import (
    Slot,
    TensorView,
    Tile,
    coalesced,
    load_tile,
    panels,
    reduce_across_waves,
    shared_memory,
    store_tile,
    wait,
)
from rocke_family_attention._design import Design
from rocke_family_attention._each import THREADS
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._prepared import BLOCK, MEAN_PARTS, Quantised, Scales, value_tile
from rocke_family_attention._problem import VECTOR_BYTES
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._spec import AttentionSpec

_LARGEST = 127
_LEAST_PEAK = 2.0**-100
"""Of a block, so that its scale has a reciprocal."""


def _indices(*counts: Value | int) -> list[Value]:
    """The workgroup's sequence, and then an index below each of the counts."""
    rest, indices = block_id(), []
    for count in reversed(counts):
        rest, index = divmod_unsigned(rest, count)
        indices.append(uniform(index))
    return [uniform(rest), *reversed(indices)]


def _scratch(spec: AttentionSpec, target: Target) -> Slot:
    """For one row or one column of a block, from each wave."""
    return shared_memory(THREADS // target.wave_size * max(spec.tile_d, BLOCK) * f32.bytes)


def _sum_of_keys(sequence: Sequence, part: Value | int) -> TensorView:
    parameters, features = sequence.parameters, sequence.parameters.spec.tile_d
    head = sequence.batch * parameters.fact("nhead_k") + sequence.kv_head
    first = (head * MEAN_PARTS + part).to(i64) * (features * f32.bytes)
    return TensorView(parameters.scratch("k_sums") + first, f32, {"d": None}, {"d": 1}, width=4)


def build_sums(spec: AttentionSpec, target: Target) -> KernelDef:
    """Each workgroup adds up its part of one head's keys."""
    with KernelBuilder(f"{spec.name}_sums", threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        batch, head, part = _indices(parameters.fact("nhead_k"), MEAN_PARTS)
        sequence = Sequence(parameters, batch, head)
        keys = sequence.cache("k")
        layout = coalesced({"k": BLOCK, "d": spec.tile_d}, keys)

        def add(first: Value, total: Tile) -> Tile:
            return total + load_tile(keys.at(k=first), layout).to(f32)

        zeros, step = Tile.full(layout, 0, f32), MEAN_PARTS * BLOCK
        total = loop(sequence.held(keys), add, zeros, start=part * BLOCK, step=step)
        total, _ = reduce_across_waves(total, operator.add, _scratch(spec, target), over="k")
        store_tile(_sum_of_keys(sequence, part), total)
    return builder.kernel


def _mean_key(sequence: Sequence, block: Layout, rows: str) -> Tile:
    """As the threads that hold a block need it."""
    lane, wave = ([basis.without(rows) for basis in bases] for bases in (block.lane, block.wave))
    register = [basis for basis in block.register if rows not in basis]
    layout = Layout({"d": block.shape["d"]}, register, lane, wave)
    first, *others = (load_tile(_sum_of_keys(sequence, n), layout) for n in range(MEAN_PARTS))
    return sum(others, first) * (1 / maximum(sequence.held(sequence.cache("k")), 1).to(f32))


def build_quantise(spec: AttentionSpec, target: Target, tensor: str) -> KernelDef:
    """Of q or k. A workgroup takes a block, and more of them if the sequence is too long."""
    with KernelBuilder(f"{spec.name}_quantise_{tensor}", threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        blocks = parameters.fact(f"{tensor}_blocks")
        batch, head, first = _indices(parameters.fact(f"nhead_{tensor}"), blocks)
        kv_head = head // spec.group if tensor == "q" else head
        given, made = (Sequence(x, batch, kv_head) for x in (parameters, Quantised(parameters)))
        source, destination = (
            x.rows("q").select(h=head) if tensor == "q" else x.cache("k") for x in (given, made)
        )
        length = given.queries if tensor == "q" else given.held(source)
        layout, scales = coalesced({tensor: BLOCK, "d": spec.tile_d}, source), Scales(made, tensor)
        mean = _mean_key(given, layout, tensor)

        def quantise(block: Value, scratch: Slot) -> Slot:
            start = block * BLOCK
            data = load_tile(source.at(**{tensor: start}), layout).to(f32)
            if tensor == "k":
                is_there = Tile.coordinates(layout, "k", start) < length
                data = (data - mean).map(lambda x, has: where(has, x, 0), is_there)
            else:
                offsets, scratch = reduce_across_waves(data * mean, operator.add, scratch, over="d")
                rows = TensorView(scales.offset(head, start), f32, {"q": length - start}, {"q": 1})
                store_tile(rows, offsets)

            peaks = data.map(abs)
            for axis in tensor, "d":
                peaks, scratch = reduce_across_waves(peaks, maximum, scratch, over=axis)
            peak = maximum(peaks.chunks[0][0], _LEAST_PEAK)
            rounded = (data * (_LARGEST / peak)).map(lambda x: encode(x, "int8", in_range=True))
            store_tile(destination.at(**{tensor: start}), rounded)
            when(thread_id() == 0, lambda: store(scales.of_block(head, block), peak / _LARGEST))
            return scratch

        loop(ceil_div(length, BLOCK), quantise, _scratch(spec, target), start=first, step=blocks)
    return builder.kernel


def build_transpose(spec: AttentionSpec, target: Target) -> KernelDef:
    """Stages a tile of V as the matrix instruction wants it, and stores it as it then lies."""
    design, engine = Design(spec, target), target.tensor_copy
    assert engine
    with KernelBuilder(f"{spec.name}_transpose", threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        batch, head, tile = _indices(parameters.fact("nhead_k"), parameters.fact("value_tiles"))
        sequence, route = Sequence(parameters, batch, head), design.v
        values = sequence.cache("v", "dv").at(k=tile * spec.tile_k)
        (staged,) = wait(route.fetch(shared_memory(route.tile_bytes), values))
        base = parameters.pointer("workspace") + value_tile(sequence, tile)
        strides = {"k": 1, "dv": spec.tile_k}
        view = TensorView(base, i8, dict.fromkeys(strides), strides, "k", VECTOR_BYTES)
        as_copied = evolve(staged, layout=panels(route.shape, "k", i8, engine))
        store_tile(view, as_copied.read(coalesced(route.shape, view)))
    return builder.kernel
