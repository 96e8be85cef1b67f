"""For Sage: which keys any query sees. The others must not bear on the mean or on a scale.

A key's *bias* is the most that the masks add to any of its scores, or at least `FAINT` if it is
plainly seen. It is minus infinity if the band, the blocks or the masks hide it from every query.
"""

from __future__ import annotations

import functools
import math

from rocke.ir import KernelDef, f32, i1, i32
from rocke.lang import Value, branch, const, load, loop, maximum, minimum, store, where
from rocke.target import Target
from rocke_family_attention._kernels._eight_bit._operands import Prepared, Quantised
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._per_element import build_each
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._sparse._block_tables import BlockRow
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import OVER_KEYS
from rocke_family_attention._spec._workspace import has_key_biases

FAINT = -512.0
"""Masks of floats hide keys with finite biases too, such as -1e3, -1e4 or the lowest float."""


_AT_ONCE = 8
"""The queries whose entries a thread loads before it waits for any."""


def in_band(sequence: Sequence) -> tuple[Value, Value]:
    """The keys that are there and in some query's band, as a half-open range."""
    start, end = sequence.key_range(const(0, i32), sequence.queries - 1)
    return start, minimum(end, sequence.held(sequence.cache("k")))


def key_bias(sequence: Sequence, j: Value) -> Value:
    """The bias of any key. The sequence's parameters are `Quantised`."""
    start, end = in_band(sequence)
    is_inside = (j >= start) & (j < end)
    if not has_key_biases(sequence.parameters.spec):
        return where(is_inside, const(0, f32), -math.inf)
    address = Prepared(sequence, "k").of_position("k_biases", sequence.kv_head, j)
    return branch(is_inside, lambda: load(address, f32), lambda: const(-math.inf, f32))


def build_key_biases(name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    """A thread searches the queries of a key's heads, and skips the rest once one sees it."""

    def body(parameters: Parameters, batch: Value, kv_head: Value, first: Value) -> None:
        sequence = Sequence(Quantised(parameters), batch, kv_head)

        def leave(j: Value, _: None) -> None:
            def of_head(member: Value, bias: Value) -> Value:
                return _search(sequence, kv_head * spec.group + member, j, bias)

            bias = loop(spec.group, of_head, const(-math.inf, f32))
            store(Prepared(sequence, "k").of_position("k_biases", kv_head, j), bias)

        start, end = in_band(sequence)
        loop(end, leave, None, start=start + first, step=parameters.fact("key_stride"))

    return build_each(name, spec, target, OVER_KEYS, body)


def _search(sequence: Sequence, head: Value, j: Value, bias: Value) -> Value:
    """The last queries come first, since under a causal mask they see the most."""
    parameters, mod, zero = sequence.parameters, sequence.score_mod, const(0, f32)

    def of_query(i: Value) -> Value:
        return mod.score(zero, i, j, *[zero] * len(mod.per_head), *mod.entries(i, j, head))

    def among(start: Value, end: Value, bias: Value) -> Value:
        if not mod.tables:
            return where(end > start, 0, bias)

        def some(done: Value, bias: Value) -> Value:
            queries = (maximum(end - 1 - done - n, start) for n in range(_AT_ONCE))
            return branch(
                bias < FAINT,
                lambda: functools.reduce(maximum, map(of_query, queries), bias),
                lambda: bias,
            )

        # A mask of padding is the same for every query.
        varies = const(True, i1) if "qq_bias" in parameters else parameters.stride("mask", "q") != 0
        count = where(varies, end - start, minimum(end - start, 1))
        return loop(where(bias < FAINT, count, 0), some, bias, step=_AT_ONCE)

    start, end = sequence.query_range(j, j)
    if not parameters.spec.is_sparse:
        return among(start, end, bias)
    size = parameters.fact("block_q")

    def of_block(i: Value, bias: Value) -> Value:
        is_open = branch(
            bias < FAINT, lambda: BlockRow(sequence, head, i).keeps(j), lambda: const(False, i1)
        )
        return among(maximum(i, start), where(is_open, minimum(i + size, end), 0), bias)

    return loop(end, of_block, bias, start=start // size * size, step=size)
