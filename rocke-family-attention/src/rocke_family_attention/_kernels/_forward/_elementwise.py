"""The kernels with one thread for each element that they write.

They are the scalar fallback, the merge of a split, and the appending of keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rocke.ir import KernelDef, f32, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    afresh,
    branch,
    const,
    lane_id,
    load,
    loop,
    maximum,
    minimum,
    read_lane,
    schedule_fence,
    store,
    when,
    where,
)
from rocke.parts import OnlineSoftmax
from rocke.target import Target
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._partials import partials
from rocke_family_attention._kernels._per_element import build_each, each_element, each_position
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._sparse._block_tables import BlockRow
from rocke_family_attention._kernels._varlen import clear_results
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import (
    OVER_NEW,
    OVER_PARTS,
    OVER_RESULTS,
    PARTS_PER_THREAD,
    THREADS,
)


def _write(
    sequence: Sequence, i: Value, head: Value, feature: Value, state: OnlineSoftmax[Value]
) -> None:
    parameters = sequence.parameters
    at = {"b": sequence.batch, "q": sequence.first_query + i, "h": head, "d": feature}
    parameters.write("out", state.normalise(gain=sequence.gain), **at)
    if "lse" in parameters:
        when(feature == 0, lambda: parameters.write("lse", state.log_sum_exp(), **at))


def build_scalar(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    def attend(sequence: Sequence, i: Value, head: Value, feature: Value) -> OnlineSoftmax[Value]:
        parameters, mod = sequence.parameters, sequence.score_mod
        per_head = mod.of_head(head)
        keys, values = sequence.cache("k"), sequence.cache("v")
        row = {"b": sequence.batch, "q": sequence.first_query + i, "h": head}

        def step(j: Value, state: OnlineSoftmax[Value]) -> OnlineSoftmax[Value]:
            def term(d: Value, acc: Value) -> Value:
                key = parameters.fetch("k", *keys.locate({"k": j, "d": d}))
                return acc + parameters.read("q", None, **row, d=d) * key

            product = loop(parameters.fact("hdim_q"), term, const(0, f32))
            value = parameters.fetch("v", *values.locate({"k": j, "d": feature}))
            if sequence.dropout:
                value *= sequence.dropout.keeps(head, i, j).to(f32)
            score = mod.score(product, i, j, *per_head, *mod.entries(i, j, head))
            return state.merge(OnlineSoftmax(score, const(1, f32), value))

        start, end = sequence.key_range(i, i)
        end = minimum(end, sequence.held(keys))

        def block(first: Value, state: OnlineSoftmax[Value]) -> OnlineSoftmax[Value]:
            last = minimum(first + parameters.fact("block_k"), end)
            return loop(last, step, state, start=maximum(first, start))

        state = OnlineSoftmax.of_sink(sequence.sink(head), const(0, f32))
        if spec.is_sparse:
            return BlockRow(sequence, head, i).each_block(end, block, state)
        return loop(end, step, state, start=start)

    def body(parameters: Parameters, batch: Value, first: Value, head: Value, d: Value) -> None:
        sequence = Sequence(parameters, batch, head // spec.group)

        def write(i: Value) -> None:
            _write(sequence, i, head, d, attend(sequence, i, head, d))

        each_position(sequence, "q", first, write)

    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        clear_results(parameters, THREADS)
        each_element(parameters, OVER_RESULTS, body)
    return builder.kernel


def build_merge(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Neighbouring lanes share an element's parts, so any count of them is loaded at once.

    Where they do, a row has whole waves. The order is fixed, so every run gives the same bits.
    """

    def body(parameters: Parameters, batch: Value, first: Value, head: Value, n: Value) -> None:
        splits, rounds, features = map(parameters.fact, ("splits", "merge_rounds", "hdim_v"))
        sequence, feature = Sequence(parameters, batch, head // spec.group), n >> rounds

        def parts(i: Value, start: Value, count: int) -> Iterator[OnlineSoftmax[Value]]:
            """Past the last, that one is read and dropped: a branch would delay the next load."""
            at = {"q": i, "h": head, "dv": minimum(feature, features - 1)}
            maxima, row_sums, outputs = (
                view.locate({**at, "split": 0})[0] for view in partials(sequence, spec.vector)
            )

            def part(split: Value) -> list[Value]:
                offset = minimum(split, splits - 1).to(i64) * f32.bytes
                places = maxima + offset, row_sums + offset, outputs + offset * features.to(i64)
                return [load(place, f32) for place in places]

            loaded = [part(start + n) for n in range(count)]
            schedule_fence()
            for n, values in enumerate(loaded):
                pairs = zip(values, (-math.inf, 0, 0), strict=True)
                yield OnlineSoftmax(*(where(start + n < splits, *pair) for pair in pairs))

        def exchange(turn: Value, own: OnlineSoftmax[Value]) -> OnlineSoftmax[Value]:
            lane, values = lane_id() ^ (1 << turn), (own.row_max, own.row_sum, own.output)
            return own.merge(OnlineSoftmax(*(read_lane(x, lane) for x in values)))

        def merge(i: Value) -> None:
            with afresh():  # Or every part's offset is kept from one position to the next.
                share = lane_id() & ((1 << rounds) - 1)

            def merged(count: int) -> OnlineSoftmax[Value]:
                """Few splits come with many rows, where loading all of a thread's parts is slow."""
                if count == PARTS_PER_THREAD:
                    return loop(
                        rounds, exchange, OnlineSoftmax.merge(*parts(i, share * count, count))
                    )
                return branch(
                    splits <= count,
                    lambda: OnlineSoftmax.merge(*parts(i, const(0, i32), count)),
                    lambda: merged(2 * count),
                )

            state = merged(2)
            is_own = (share == 0) & (feature < features)
            when(is_own, lambda: _write(sequence, i, head, feature, state))

        each_position(sequence, "q", first, merge)

    return build_each(name, spec, target, OVER_PARTS, body)


def build_append(name: str, spec: AttentionSpec, target: Target, tensor: str) -> KernelDef:
    """Writes the new keys or values into their cache, or the queries into `q`, with rotation."""
    source = "q_unrotated" if tensor == "q" else f"{tensor}_new"

    def body(parameters: Parameters, batch: Value, i: Value, head: Value, feature: Value) -> None:
        sequence = Sequence(parameters, batch, head // spec.group if tensor == "q" else head)
        length = sequence.length.to(i64)
        at = {"b": batch, **dict.fromkeys("qk", i), **dict.fromkeys("hg", head)}
        value = parameters.read(source, None, **at, d=feature)
        if tensor != "v" and "rotary_cos" in parameters:
            # Queries that see every key all take the first new position.
            advance = i * parameters.fact("is_banded") if tensor == "q" else i
            position = length + advance.to(i64)
            value = _rotated(parameters, source, at, feature, position, value)
        if tensor == "q":
            parameters.write("q", value, **at, d=feature)
        else:
            cache = sequence.whole_entry(tensor).when(sequence.is_active)
            address, exists = cache.locate({"k": length + i.to(i64), "d": feature})
            when(exists, lambda: store(address, parameters.stored(tensor, value)))

    return build_each(name, spec, target, OVER_NEW[tensor], body)


def _rotated(
    parameters: Parameters,
    source: str,
    at: dict[str, Value],
    feature: Value,
    position: Value,
    value: Value,
) -> Value:
    """(x, y) becomes (x cos - y sin, y cos + x sin). Features past the table's stay as they are."""
    positions, half = parameters.size("rotary_cos", "k"), parameters.size("rotary_cos", "d").to(i32)
    is_interleaved = parameters.fact("is_interleaved") != 0
    is_second = where(is_interleaved, feature & 1 == 1, feature >= half)
    apart = where(is_interleaved, 1, half)
    pair = where(is_interleaved, feature >> 1, where(is_second, feature - half, feature))
    turns = (feature < 2 * half) & (position >= 0) & (position < positions)
    other = parameters.read(source, turns, **at, d=feature + where(is_second, -apart, apart))
    cos, sin = (parameters.read(f"rotary_{x}", turns, k=position, d=pair) for x in ("cos", "sin"))
    return where(turns, value * cos + where(is_second, other, -other) * sin, value)
