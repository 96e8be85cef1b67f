"""The kernels that need no matrix unit.

They are the scalar fallback, the merge of a split, and the clearing of unused rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rocke.ir import KernelDef, f32, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    const,
    divmod_unsigned,
    load,
    loop,
    maximum,
    store,
    thread_id,
    when,
    where,
)
from rocke.target import Target
from rocke_family_attention._backward import _statistics
from rocke_family_attention._backward._design import FEATURES
from rocke_family_attention._backward._partials import partials
from rocke_family_attention._backward._problem import RESULTS
from rocke_family_attention._backward._spec import BackwardSpec
from rocke_family_attention._backward._terms import Terms
from rocke_family_attention._each import THREADS, build_each
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._spec import AttentionSpec
from rocke_family_attention._tensors import MAIN, primal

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

    def summands(self, known: Mapping[str, Value]) -> _Summands:
        """From the query's statistics."""
        product, entries = self.dot("q", "k"), self._sequence.entries(self._i, self._j, self._head)
        weight = self.terms.weight(product, known["level"], self._i, self._j, *entries)
        weight *= known.get("share", 1)
        is_kept = self._dropout.keeps(self._head, self._i, self._j) if self._dropout else None
        steepness, pull = self.terms.steepness(weight, product), self.dot("dout", "v")
        change = self.terms.change(steepness, pull, known["delta"], is_kept)
        return _Summands(weight, weight if is_kept is None else where(is_kept, weight, 0), change)


def _of_a_query(parameters: Parameters, batch: Value, i: Value, head: Value, d: Value) -> None:
    sequence, zero = Sequence(parameters, batch, head // parameters.spec.group), const(0, f32)

    def differentiate() -> None:
        row = _Pair(sequence, head, i, const(0, i32))
        known = {"level": row.terms.level(row.read("lse", d)), "delta": row.dot("dout", "out")}

        def step(j: Value, sums: tuple[Value, Value]) -> tuple[Value, Value]:
            weight, _, change = (pair := _Pair(sequence, head, i, j)).summands(known)
            return sums[0] + weight, sums[1] + change * pair.read("k", d)

        start, end = sequence.span(i, i)
        total, gradient = loop(end, step, (zero, zero), start=start)
        if "share" in _statistics.parts(parameters.spec):
            known["share"] = row.terms.share(total)
        row.write("dq", d, gradient * known.get("share", 1))
        for name, value in known.items():
            when(d == 0, functools.partial(store, row.address(name), value))

    when(i < sequence.queries, differentiate)


def _of_a_key(result: str) -> Callable[[Parameters, Value, Value, Value, Value], None]:
    def body(parameters: Parameters, batch: Value, j: Value, kv_head: Value, d: Value) -> None:
        sequence, group = Sequence(parameters, batch, kv_head), parameters.spec.group
        start, end = sequence.audience(j, j)

        def of_head(member: Value, total: Value) -> Value:
            def step(i: Value, total: Value) -> Value:
                pair = _Pair(sequence, kv_head * group + member, i, j)
                known = {x: load(pair.address(x), f32) for x in _statistics.parts(parameters.spec)}
                _, weight, change = pair.summands(known)
                if result == "dv":
                    return total + weight * pair.read("dout", d)
                return total + change * pair.read("q", d)

            return total + loop(end, step, const(0, f32), start=start)

        def differentiate() -> None:
            column = _Pair(sequence, kv_head * group, const(0, i32), j)
            column.write(result, d, loop(group, of_head, const(0, f32)))

        when(j < sequence.keys, differentiate)

    return body


def build_scalar(name: str, spec: AttentionSpec, target: Target, result: str) -> KernelDef:
    body = _of_a_query if result == "dq" else _of_a_key(result)
    return build_each(name, spec, target, OVER[result], body)


def build_merge(name: str, spec: BackwardSpec, target: Target, result: str) -> KernelDef:
    """The parts are added in their own order, so every run gives the same bits."""

    def body(parameters: Parameters, batch: Value, j: Value, kv_head: Value, d: Value) -> None:
        sequence, features = Sequence(parameters, batch, kv_head), FEATURES[result]
        view = partials(sequence, spec, features)

        def merge() -> None:
            places = (view.locate({"split": n, "k": j, features: d}) for n in range(spec.splits))
            total = functools.reduce(operator.add, (load(address, f32) for address, _ in places))
            parameters.write(result, total, b=batch, k=sequence.first_key + j, g=kv_head, d=d)

        when(j < sequence.keys, merge)

    return build_each(name, spec.forward, target, OVER[result], body)


def build_clear(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Packed tensors may have rows before their first sequence and after their last."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        for result in RESULTS:
            _clear(parameters, result)
    return builder.kernel


def _clear(parameters: Parameters, result: str) -> None:
    axes = MAIN[primal(result)].axes
    rows = parameters.fact(f"total_{axes[1]}", i64)
    heads, features = (parameters.size(result, axis) for axis in axes[2:])
    first, end = (
        parameters.read(f"cu_seqlens_{axes[1]}", b=b).to(i64) for b in (0, parameters.fact("batch"))
    )

    def clear(element: Value, _: None) -> None:
        rest, feature = divmod_unsigned(element, features)
        row, head = divmod_unsigned(rest, heads)
        at = const(0, i64), where(row < first, row, row - first + end), head, feature
        parameters.write(result, const(0, f32), **dict(zip(axes, at, strict=True)))

    start, stride = block_id() * THREADS + thread_id(), parameters.fact("workgroups") * THREADS
    count = (first + maximum(rows - end, 0)) * heads * features
    loop(count, clear, None, start=start.to(i64), step=stride.to(i64))
