"""The kernels with one thread for each element that they write.

They are the scalar fallback, the merge of a split, and the appending of keys and values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rocke.ir import KernelDef, f32, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    const,
    load,
    loop,
    maximum,
    minimum,
    store,
    when,
    where,
)
from rocke.target import Target
from rocke_family_attention._block_tables import BlockRow
from rocke_family_attention._each import THREADS, build_each, each_element, each_position
from rocke_family_attention._packing import clear_results
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._partials import partials
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._softmax import Softmax
from rocke_family_attention._spec import AttentionSpec

_AT_ONCE = 32
"""The parts of a split that a thread loads before it waits for any."""

OVER_RESULTS = ("batch", "seqlen_q", "nhead_q", "hdim_v")
OVER_NEW = {
    "q": ("batch", "seqlen_q", "nhead_q", "hdim_q"),
    "k": ("batch", "appended", "nhead_k", "hdim_q"),
    "v": ("batch", "appended", "nhead_k", "hdim_v"),
}
"""The facts that give a kernel's sequences, positions, heads and features."""


def _results(
    compute: Callable[[Sequence, Value, Value, Value], Softmax[Value]],
    parameters: Parameters,
    batch: Value,
    first: Value,
    head: Value,
    feature: Value,
) -> None:
    sequence = Sequence(parameters, batch, head // parameters.spec.group)

    def write(i: Value) -> None:
        at = {"b": batch, "q": sequence.first_query + i, "h": head, "d": feature}
        state = compute(sequence, i, head, feature)
        parameters.write("out", state.result(sequence.gain), **at)
        if "lse" in parameters:
            when(feature == 0, lambda: parameters.write("lse", state.log_sum_exp(), **at))

    each_position(sequence, "q", first, write)


def build_scalar(spec: AttentionSpec, target: Target) -> KernelDef:
    def attend(sequence: Sequence, i: Value, head: Value, feature: Value) -> Softmax[Value]:
        parameters, slope = sequence.parameters, sequence.slope(head)
        keys, values = sequence.cache("k"), sequence.cache("v")
        row = {"b": sequence.batch, "q": sequence.first_query + i, "h": head}

        def step(j: Value, state: Softmax[Value]) -> Softmax[Value]:
            def term(d: Value, total: Value) -> Value:
                key = parameters.fetch("k", *keys.locate({"k": j, "d": d}))
                return total + parameters.read("q", None, **row, d=d) * key

            product = loop(parameters.fact("hdim_q"), term, const(0, f32))
            value = parameters.fetch("v", *values.locate({"k": j, "d": feature}))
            if sequence.dropout:
                value *= sequence.dropout.keeps(head, i, j).to(f32)
            score = sequence.score(product, i, j, slope, *sequence.entries(i, j, head))
            return state.merge(Softmax(score, const(1, f32), value))

        start, end = sequence.span(i, i)
        end = minimum(end, sequence.held(keys))

        def block(first: Value, state: Softmax[Value]) -> Softmax[Value]:
            last = minimum(first + parameters.fact("block_k"), end)
            return loop(last, step, state, start=maximum(first, start))

        state = Softmax.of_sink(sequence.sink(head), const(0, f32))
        if spec.is_sparse:
            return BlockRow(sequence, head, i).each_block(end, block, state)
        return loop(end, step, state, start=start)

    with KernelBuilder(spec.name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        clear_results(parameters, THREADS)
        each_element(parameters, OVER_RESULTS, functools.partial(_results, attend))
    return builder.kernel


def build_merge(spec: AttentionSpec, target: Target) -> KernelDef:
    """The parts are merged in their own order, so every run gives the same bits."""

    def merge(sequence: Sequence, i: Value, head: Value, feature: Value) -> Softmax[Value]:
        views = partials(sequence)

        def part(split: Value | int) -> Softmax[Value]:
            at = {"q": i, "h": head, "split": split, "dv": feature}
            return Softmax(*(load(view.locate(at)[0], f32) for view in views))

        def step(first: Value, state: Softmax[Value]) -> Softmax[Value]:
            return state.merge(*(part(first + n) for n in range(_AT_ONCE)))

        rest = spec.splits % _AT_ONCE or _AT_ONCE
        start = Softmax.merge(*map(part, range(rest)))
        return loop(spec.splits, step, start, start=rest, step=_AT_ONCE)

    body = functools.partial(_results, merge)
    return build_each(f"{spec.name}_merge", spec, target, OVER_RESULTS, body)


def build_append(spec: AttentionSpec, target: Target, tensor: str) -> KernelDef:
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

    return build_each(f"{spec.name}_append_{tensor}", spec, target, OVER_NEW[tensor], body)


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
