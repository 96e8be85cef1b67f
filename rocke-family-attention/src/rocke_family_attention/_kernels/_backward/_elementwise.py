"""The kernels that need no matrix unit.

They are the scalar fallback, the merge of a split, and the clearing of unused rows.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rocke.ir import KernelDef, f32, i1, i32
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    const,
    load,
    loop,
    maximum,
    store,
    when,
    where,
)
from rocke.target import Target
from rocke_family_attention._kernels._backward import _statistics
from rocke_family_attention._kernels._backward._equations import NO_PEAK, Terms, is_vast
from rocke_family_attention._kernels._backward._partials import partials
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._per_element import THREADS, build_each, each_position
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._softmax import below
from rocke_family_attention._kernels._varlen import clear_leftovers
from rocke_family_attention._signature._tensors import primal
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._backward_traits import FEATURES
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._workspace import PARTS

OVER = {
    "dq": ("batch", "seqlen_q", "nhead_q", "hdim_q"),
    "dk": ("batch", "seqlen_k", "nhead_k", "hdim_q"),
    "dv": ("batch", "seqlen_k", "nhead_k", "hdim_v"),
}
"""The facts that give a result's sequences, positions, heads and features."""


class _Summands(NamedTuple):
    weight: Value
    kept_weight: Value
    change: Value


class _Pair:
    """Query i of one head, and key j."""

    def __init__(self, sequence: Sequence, head: Value, i: Value, j: Value) -> None:
        self._sequence, self._parameters, self._i, self._j = sequence, sequence.parameters, i, j
        self.terms, self._head, self._dropout = Terms(sequence, head), head, sequence.dropout
        self._at = {"b": sequence.batch, "h": head, "q": sequence.first_query + i}
        self._at |= {"g": sequence.kv_head, "k": sequence.first_key + j}

    def read(self, tensor: str, feature: Value) -> Value:
        return self._parameters.read(tensor, None, **self._at, d=feature)

    def write(self, tensor: str, feature: Value, value: Value) -> None:
        self._parameters.write(tensor, value * self.terms.factor(tensor), **self._at, d=feature)

    def dot(self, first: str, second: str) -> Value:
        def term(d: Value, total: Value) -> Value:
            return total + self.read(first, d) * self.read(second, d)

        count = self._parameters.size(primal(first), "d").to(i32)
        return loop(count, term, const(0, f32))

    def address(self, statistic: str) -> Value:
        return _statistics.part(self._sequence, self._head, statistic).locate({"q": self._i})[0]

    def score(self, product: Value) -> Value:
        entries = self._sequence.entries(self._i, self._j, self._head)
        return self.terms.score(product, self._i, self._j, *entries)

    def summands(self, known: Mapping[str, Value]) -> _Summands:
        """From the query's statistics."""
        product = self.dot("q", "k")
        weight = self.terms.weight(self.score(product) - known["peak"], known["level"])
        is_kept = self._dropout.keeps(self._head, self._i, self._j) if self._dropout else None
        steepness, pull = self.terms.steepness(weight, product), self.dot("dout", "v")
        change = self.terms.change(steepness, pull, known["delta"], is_kept)
        return _Summands(weight, weight if is_kept is None else where(is_kept, weight, 0), change)


def _measure(sequence: Sequence, head: Value, i: Value) -> dict[str, Value]:
    """A query's statistics."""
    row, (start, end) = _Pair(sequence, head, i, const(0, i32)), sequence.span(i, i)
    lse, weight = row.read("lse", const(0, i32)), row.terms.weight

    def step(j: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        (old, total), pair = state, _Pair(sequence, head, i, j)
        peak = maximum(old, score := pair.score(pair.dot("q", "k")))
        return peak, total * weight(below(old, peak)) + weight(below(score, peak))

    vast, nothing = is_vast(lse), (const(-math.inf, f32), const(0, f32))
    peak, total = loop(where(vast, end, start), step, nothing, start=start)
    level = where(vast, Terms.level_of_total(total), Terms.level(lse))
    peak = where(vast, Terms.peak(peak), NO_PEAK)
    return {"level": level, "delta": row.dot("dout", "out"), "peak": peak}


def _of_a_query(parameters: Parameters, batch: Value, first: Value, head: Value, d: Value) -> None:
    sequence = Sequence(parameters, batch, head // parameters.spec.group)

    def differentiate(i: Value) -> None:
        row, known = _Pair(sequence, head, i, const(0, i32)), _measure(sequence, head, i)

        def step(j: Value, gradient: Value) -> Value:
            pair = _Pair(sequence, head, i, j)
            return gradient + pair.summands(known).change * pair.read("k", d)

        start, end = sequence.span(i, i)
        row.write("dq", d, loop(end, step, const(0, f32), start=start))
        for name, value in known.items():
            when(d == 0, functools.partial(store, row.address(name), value))

    each_position(sequence, "q", first, differentiate)


def _of_a_key(result: str) -> Callable[[Parameters, Value, Value, Value, Value], None]:
    def differentiate(sequence: Sequence, d: Value, j: Value) -> None:
        group, (start, end) = sequence.parameters.spec.group, sequence.audience(j, j)

        def of_head(member: Value, total: Value) -> Value:
            def step(i: Value, total: Value) -> Value:
                pair = _Pair(sequence, sequence.kv_head * group + member, i, j)
                known = {x: load(pair.address(x), f32) for x in PARTS}
                _, weight, change = pair.summands(known)
                if result == "dv":
                    return total + weight * pair.read("dout", d)
                return total + change * pair.read("q", d)

            return total + loop(end, step, const(0, f32), start=start)

        column = _Pair(sequence, sequence.kv_head * group, const(0, i32), j)
        column.write(result, d, loop(group, of_head, const(0, f32)))

    def body(parameters: Parameters, batch: Value, first: Value, kv_head: Value, d: Value) -> None:
        sequence = Sequence(parameters, batch, kv_head)
        each_position(sequence, "k", first, functools.partial(differentiate, sequence, d))

    return body


def build_scalar(name: str, spec: AttentionSpec, target: Target, result: str) -> KernelDef:
    body = _of_a_query if result == "dq" else _of_a_key(result)
    return build_each(name, spec, target, OVER[result], body)


def build_merge(name: str, spec: BackwardSpec, target: Target, result: str) -> KernelDef:
    """The parts are added in their own order, so every run gives the same bits."""

    def body(parameters: Parameters, batch: Value, first: Value, kv_head: Value, d: Value) -> None:
        sequence, features = Sequence(parameters, batch, kv_head), FEATURES[result]
        view = partials(sequence, spec, features)

        def merge(j: Value) -> None:
            places = (view.locate({"split": n, "k": j, features: d}) for n in range(spec.splits))
            total = functools.reduce(operator.add, (load(address, f32) for address, _ in places))
            parameters.write(result, total, b=batch, k=sequence.first_key + j, g=kv_head, d=d)

        each_position(sequence, "k", first, merge)

    return build_each(name, spec.forward, target, OVER[result], body)


def build_clear(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Packed tensors may have rows that are in no sequence."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        for side, results in ("q", ["dq"]), ("k", ["dk", "dv"]):
            wanted = dict.fromkeys(results, const(True, i1))
            clear_leftovers(parameters, side, wanted, block_id(), THREADS)
    return builder.kernel
