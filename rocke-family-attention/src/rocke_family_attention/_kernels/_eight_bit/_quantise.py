"""The kernels that prepare operands for 8-bit products. `_operands` says where those go."""

from __future__ import annotations

import functools
import math
import operator

from attrs import evolve

from rocke.family import ALIGNMENT
from rocke.ir import KernelDef, f32, i8, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    ceil_div,
    divmod_unsigned,
    encode,
    load_uniform,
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
from rocke_family_attention._kernels._eight_bit._key_biases import FAINT, in_band, key_bias
from rocke_family_attention._kernels._eight_bit._operands import Prepared, Quantised, value_tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._common import along
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Traits
from rocke_family_attention._spec._grids import THREADS
from rocke_family_attention._spec._workspace import BLOCK, MEAN_PARTS

_LARGEST = 127
_LEAST_AMAX = 2.0**-100
"""The least that a block's largest magnitude counts as, so that its scale has a reciprocal."""


def _indices(*counts: Value | int) -> list[Value]:
    """The workgroup's sequence, and then an index below each of the counts."""
    rest, indices = block_id(), []
    for count in reversed(counts):
        rest, index = divmod_unsigned(rest, count)
        indices.append(uniform(index))
    return [uniform(rest), *reversed(indices)]


def _scratch(spec: AttentionSpec, target: Target) -> Slot:
    """LDS for one row or one column of a block, from each wave."""
    return shared_memory(THREADS // target.wave_size * max(spec.tile_d, BLOCK) * f32.bytes)


def _part_number(sequence: Sequence, part: Value | int) -> Value:
    head = sequence.batch * sequence.parameters.fact("nhead_k") + sequence.kv_head
    return (head * MEAN_PARTS + part).to(i64)


def _sum_of_keys(sequence: Sequence, part: Value | int) -> TensorView:
    parameters = sequence.parameters
    first = _part_number(sequence, part) * (parameters.spec.tile_d * f32.bytes)
    return TensorView(parameters.scratch("k_sums") + first, f32, {"d": None}, {"d": 1}, width=4)


def _count_of_keys(sequence: Sequence, part: Value | int) -> Value:
    return sequence.parameters.scratch("k_counts") + _part_number(sequence, part) * f32.bytes


def _biases(made: Sequence, block: Layout, first: Value) -> Tile:
    return Tile.coordinates(along(block, "k"), "k", first).each(functools.partial(key_bias, made))


def _only(data: Tile, is_wanted: Tile) -> Tile:
    return data.map(lambda x, wanted: where(wanted, x, 0), is_wanted)


def build_sums(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Each workgroup adds up and counts its part of one head's keys, of those plainly seen."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        batch, head, part = _indices(parameters.fact("nhead_k"), MEAN_PARTS)
        given, made = (Sequence(x, batch, head) for x in (parameters, Quantised(parameters)))
        keys, (start, end) = given.cache("k"), in_band(given)
        layout = coalesced({"k": BLOCK, "d": spec.tile_d}, keys)

        def add(first: Value, sums: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
            data = load_tile(keys.at(k=first), layout).to(f32)
            is_seen = _biases(made, layout, first) >= FAINT
            return sums[0] + _only(data, is_seen), sums[1] + is_seen.to(f32)

        zeros = Tile.full(layout, 0, f32), Tile.full(along(layout, "k"), 0, f32, 1)
        total, count = loop(end, add, zeros, start=start + part * BLOCK, step=MEAN_PARTS * BLOCK)
        total, scratch = reduce_across_waves(total, operator.add, _scratch(spec, target), over="k")
        count, _ = reduce_across_waves(count, operator.add, scratch, over="k")
        store_tile(_sum_of_keys(given, part), total)
        when(thread_id() == 0, lambda: store(_count_of_keys(given, part), count.chunks[0][0]))
    return builder.kernel


def _mean_key(sequence: Sequence, block: Layout) -> Tile:
    parts, layout = range(MEAN_PARTS), along(block, "d")
    first, *others = (load_tile(_sum_of_keys(sequence, n), layout) for n in parts)
    counts = (load_uniform(_count_of_keys(sequence, n)).bitcast(f32) for n in parts)
    return sum(others, first) * (1 / maximum(functools.reduce(operator.add, counts), 1))


def build_quantise(name: str, spec: AttentionSpec, target: Target, tensor: str) -> KernelDef:
    """Quantises q or k. A workgroup takes a block, and more of them if the sequence is too long."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        blocks = parameters.fact(f"{tensor}_blocks")
        batch, head, first = _indices(parameters.fact(f"nhead_{tensor}"), blocks)
        kv_head = head // spec.group if tensor == "q" else head
        given, made = (Sequence(x, batch, kv_head) for x in (parameters, Quantised(parameters)))
        source, destination = (
            x.rows("q").select(h=head) if tensor == "q" else x.cache("k") for x in (given, made)
        )
        length = given.queries if tensor == "q" else given.held(source)
        layout = coalesced({tensor: BLOCK, "d": spec.tile_d}, source)
        mean, rounded = _mean_key(given, layout), _queries if tensor == "q" else _keys

        def quantise(block: Value, scratch: Slot) -> Slot:
            start = block * BLOCK
            data = load_tile(source.at(**{tensor: start}), layout).to(f32)
            result, scratch = rounded(made, head, start, data, mean, scratch)
            store_tile(destination.at(**{tensor: start}), result)
            return scratch

        loop(ceil_div(length, BLOCK), quantise, _scratch(spec, target), start=first, step=blocks)
    return builder.kernel


def _queries(
    made: Sequence, head: Value, start: Value, data: Tile, mean: Tile, scratch: Slot
) -> tuple[Tile, Slot]:
    """A block of queries in int8. Each has its own scale, so none costs another its digits."""
    offsets, scratch = reduce_across_waves(data * mean, operator.add, scratch, over="d")
    amax, scratch = reduce_across_waves(data.map(abs), maximum, scratch, over="d")
    amax = amax.map(maximum, _LEAST_AMAX)
    for region, tile in ("q_offsets", offsets), ("q_scales", amax * (1 / _LARGEST)):
        first = Prepared(made, "q").of_position(region, head, start)
        store_tile(TensorView(first, f32, {"q": made.queries - start}, {"q": 1}), tile)
    return (data * (_LARGEST / amax)).map(lambda x: encode(x, "int8", in_range=True)), scratch


def _keys(
    made: Sequence, head: Value, start: Value, data: Tile, mean: Tile, scratch: Slot
) -> tuple[Tile, Slot]:
    """A block of keys in int8. Faint ones are clipped to the others' range, if there are others."""

    def largest(tile: Tile, scratch: Slot) -> tuple[Value, Slot]:
        tile = tile.map(abs)
        for axis in "kd":
            tile, scratch = reduce_across_waves(tile, maximum, scratch, over=axis)
        return tile.chunks[0][0], scratch

    biases = _biases(made, data.layout, start)
    data = _only(data - mean, biases != -math.inf)
    amax, scratch = largest(data, scratch)
    may_be_faint = any(made.parameters.dtypes[table] != "bool" for table in made.score_mod.tables)
    if may_be_faint:
        of_seen, scratch = largest(_only(data, biases >= FAINT), scratch)
        count, scratch = reduce_across_waves((biases >= FAINT).to(f32), maximum, scratch, over="k")
        amax = where(count.chunks[0][0] > 0, of_seen, amax)
    amax = maximum(amax, _LEAST_AMAX)
    scale = Prepared(made, "k").of_block(head, start // BLOCK)
    when(thread_id() == 0, lambda: store(scale, amax / _LARGEST))
    scaled = data * (_LARGEST / amax)
    return scaled.map(lambda x: encode(x, "int8", in_range=not may_be_faint)), scratch


def build_transpose(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Stages a tile of V as the matrix instruction wants it, and stores it as it then lies."""
    load = evolve(Traits(spec, target).pipeline.loads["v"], route="staged", fastest="dv")
    tma = target.tensor_copy
    assert tma
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        batch, head, tile = _indices(parameters.fact("nhead_k"), parameters.fact("value_tiles"))
        sequence = Sequence(parameters, batch, head)
        values = sequence.cache("v", "dv").at(k=tile * spec.tile_k)
        (staged,) = wait(load.fetch(shared_memory(load.tile_bytes), values))
        base = parameters.pointer("workspace") + value_tile(sequence, tile)
        strides = {"k": 1, "dv": spec.tile_k}
        view = TensorView(base, i8, dict.fromkeys(strides), strides, "k", ALIGNMENT)
        as_copied = evolve(staged, layout=panels(load.shape, "k", i8, tma))
        store_tile(view, as_copied.read(coalesced(load.shape, view)))
    return builder.kernel
