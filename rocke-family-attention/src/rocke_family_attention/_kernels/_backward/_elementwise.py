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
from rocke_family_attention._kernels._backward._equations import NO_ROW_MAX, Equations, is_huge
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._partials import gradient_partials
from rocke_family_attention._kernels._per_element import build_each, each_position
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._softmax import below
from rocke_family_attention._kernels._varlen import clear_leftovers
from rocke_family_attention._signature._tensors import primal
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._backward_traits import FEATURES
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import OVER_GRADIENTS, THREADS
from rocke_family_attention._spec._workspace import PARTS


class _Summands(NamedTuple):
    weight: Value
    kept_weight: Value
    ds: Value


class _Pair:
    """Query i of one head, and key j."""

    def __init__(self, sequence: Sequence, head: Value, i: Value, j: Value) -> None:
        self._sequence, self._parameters, self._i, self._j = sequence, sequence.parameters, i, j
        self.equations, self._head, self._dropout = (
            Equations(sequence, head),
            head,
            sequence.dropout,
        )
        self._at = {"b": sequence.batch, "h": head, "q": sequence.first_query + i}
        self._at |= {"g": sequence.kv_head, "k": sequence.first_key + j}

    def read(self, tensor: str, feature: Value) -> Value:
        return self._parameters.read(tensor, None, **self._at, d=feature)

    def write(self, tensor: str, feature: Value, value: Value) -> None:
        self._parameters.write(tensor, value * self.equations.factor(tensor), **self._at, d=feature)

    def dot(self, first: str, second: str) -> Value:
        def term(d: Value, acc: Value) -> Value:
            return acc + self.read(first, d) * self.read(second, d)

        count = self._parameters.size(primal(first), "d").to(i32)
        return loop(count, term, const(0, f32))

    def address(self, statistic: str) -> Value:
        return _statistics.part(self._sequence, self._head, statistic).locate({"q": self._i})[0]

    def score(self, product: Value) -> Value:
        entries = self._sequence.score_mod.entries(self._i, self._j, self._head)
        return self.equations.score(product, self._i, self._j, *entries)

    def summands(self, known: Mapping[str, Value]) -> _Summands:
        """P before and after dropout, and dS, from the query's statistics."""
        product = self.dot("q", "k")
        weight = self.equations.weight(self.score(product) - known["row_max"], known["lse2"])
        is_kept = self._dropout.keeps(self._head, self._i, self._j) if self._dropout else None
        ds_factor, dp = self.equations.ds_factor(weight, product), self.dot("dout", "v")
        ds = self.equations.ds(ds_factor, dp, known["delta"], is_kept)
        return _Summands(weight, weight if is_kept is None else where(is_kept, weight, 0), ds)


def _measure(sequence: Sequence, head: Value, i: Value) -> dict[str, Value]:
    """A query's statistics."""
    row, (start, end) = _Pair(sequence, head, i, const(0, i32)), sequence.key_range(i, i)
    lse, weight = row.read("lse", const(0, i32)), row.equations.weight

    def step(j: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        (old, row_sum), pair = state, _Pair(sequence, head, i, j)
        row_max = maximum(old, score := pair.score(pair.dot("q", "k")))
        return row_max, row_sum * weight(below(old, row_max)) + weight(below(score, row_max))

    huge, nothing = is_huge(lse), (const(-math.inf, f32), const(0, f32))
    row_max, row_sum = loop(where(huge, end, start), step, nothing, start=start)
    lse2 = where(huge, Equations.lse2_of_sum(row_sum), Equations.lse2(lse))
    row_max = where(huge, Equations.row_max(row_max), NO_ROW_MAX)
    return {"lse2": lse2, "delta": row.dot("dout", "out"), "row_max": row_max}


def _of_a_query(parameters: Parameters, batch: Value, first: Value, head: Value, d: Value) -> None:
    sequence = Sequence(parameters, batch, head // parameters.spec.group)

    def differentiate(i: Value) -> None:
        row, known = _Pair(sequence, head, i, const(0, i32)), _measure(sequence, head, i)

        def step(j: Value, gradient: Value) -> Value:
            pair = _Pair(sequence, head, i, j)
            return gradient + pair.summands(known).ds * pair.read("k", d)

        start, end = sequence.key_range(i, i)
        row.write("dq", d, loop(end, step, const(0, f32), start=start))
        for name, value in known.items():
            when(d == 0, functools.partial(store, row.address(name), value))

    each_position(sequence, "q", first, differentiate)


def _of_a_key(result: str) -> Callable[[Parameters, Value, Value, Value, Value], None]:
    def differentiate(sequence: Sequence, d: Value, j: Value) -> None:
        group, (start, end) = sequence.parameters.spec.group, sequence.query_range(j, j)

        def of_head(member: Value, acc: Value) -> Value:
            def step(i: Value, acc: Value) -> Value:
                pair = _Pair(sequence, sequence.kv_head * group + member, i, j)
                known = {x: load(pair.address(x), f32) for x in PARTS}
                _, weight, ds = pair.summands(known)
                if result == "dv":
                    return acc + weight * pair.read("dout", d)
                return acc + ds * pair.read("q", d)

            return acc + loop(end, step, const(0, f32), start=start)

        column = _Pair(sequence, sequence.kv_head * group, const(0, i32), j)
        column.write(result, d, loop(group, of_head, const(0, f32)))

    def body(parameters: Parameters, batch: Value, first: Value, kv_head: Value, d: Value) -> None:
        sequence = Sequence(parameters, batch, kv_head)
        each_position(sequence, "k", first, functools.partial(differentiate, sequence, d))

    return body


def build_scalar(name: str, spec: AttentionSpec, target: Target, result: str) -> KernelDef:
    body = _of_a_query if result == "dq" else _of_a_key(result)
    return build_each(name, spec, target, OVER_GRADIENTS[result], body)


def build_merge(name: str, spec: BackwardSpec, target: Target, result: str) -> KernelDef:
    """Adds a split's parts in their own order, so every run gives the same bits."""

    def body(parameters: Parameters, batch: Value, first: Value, kv_head: Value, d: Value) -> None:
        sequence, features = Sequence(parameters, batch, kv_head), FEATURES[result]
        view = gradient_partials(sequence, spec, features)

        def merge(j: Value) -> None:
            places = (view.locate({"split": n, "k": j, features: d}) for n in range(spec.splits))
            acc = functools.reduce(operator.add, (load(address, f32) for address, _ in places))
            parameters.write(result, acc, b=batch, k=sequence.first_key + j, g=kv_head, d=d)

        each_position(sequence, "k", first, merge)

    return build_each(name, spec.forward, target, OVER_GRADIENTS[result], body)


def build_clear(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """Clears the gradients of packed rows that are in no sequence."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters = Parameters(builder, spec)
        for side, results in ("q", ["dq"]), ("k", ["dk", "dv"]):
            wanted = dict.fromkeys(results, const(True, i1))
            clear_leftovers(parameters, side, wanted, block_id(), THREADS)
    return builder.kernel
