"""The float64 gradients, and the error that rounding the matrix units' operands brings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rocke.plugin import Array, Expected
from rocke_family_attention._reference._forward import (
    adjusted,
    array_dtype,
    dropout_factors,
    widened,
)
from rocke_family_attention._signature._backward import AttentionBackwardRequest, forward_of

_ROUNDING = {"fp16": 2.0**-11, "bf16": 2.0**-8, "fp32": 2.0**-24}
_OF_SUMS = 2.0**-20
"""fp32's share of a sum's terms. It is what is left where they cancel, as for a row of one key."""


def expect(request: AttentionBackwardRequest, inputs: Mapping[str, Any]) -> list[Expected]:
    """The gradients, from dout, q, k and v alone.

    The tolerance is twice the largest error of rounding out, P, dS and the result;
    one more rounding; and fp32's share.
    """
    dtype = array_dtype(request.dtype)

    def rounded(x: Array) -> Array:
        return x.astype(dtype).astype(np.float64)

    (exact, sizes), (plain, _) = (_gradients(request, inputs, f) for f in (np.asarray, rounded))
    return [
        Expected(
            right,
            2 * np.abs(rounded(near) - right).max(initial=0)
            + np.abs(right).max(initial=0) * _ROUNDING[request.dtype]
            + size.max(initial=0) * _OF_SUMS,
        )
        for right, near, size in zip(exact, plain, sizes, strict=True)
    ]


def _gradients(
    request: AttentionBackwardRequest, inputs: Mapping[str, Any], rounded: Callable[[Array], Array]
) -> tuple[list[Array], list[Array]]:
    """dq, dk and dv; and for each, the sum of its terms' magnitudes."""
    x = widened(inputs)
    exact, sizes = ([np.zeros(x[name].shape) for name in "qkv"] for _ in range(2))
    group = request.nhead_q // request.nhead_k

    def own(array: Array, side: str, b: int) -> Array:
        """One sequence of an array, by heads, positions and features."""
        if "cu_seqlens_q" in x:
            return array[slice(*x[f"cu_seqlens_{side}"][b : b + 2])].swapaxes(0, 1)
        sequence: Array = array[b]
        return sequence if request.layout == "BHSD" else sequence.swapaxes(0, 1)

    for b in range(request.batch):
        q, dout = (own(x[name], "q", b) for name in ("q", "dout"))
        k, v = (np.repeat(own(x[name], "k", b), group, axis=0) for name in "kv")
        terms, extents = _coefficients(request, inputs, x, b, (q, k, v, dout), rounded)
        for results, (kept, of_scores), f in (exact, terms, np.asarray), (sizes, extents, np.abs):
            own(results[0], "q", b)[...] = of_scores @ f(k)
            for result, left, right in (results[1], of_scores, q), (results[2], kept, dout):
                by_head = left.mT @ f(right)
                by_group = by_head.reshape(request.nhead_k, group, *by_head.shape[1:])
                own(result, "k", b)[...] = by_group.sum(axis=1)
    return exact, sizes


def _coefficients(
    request: AttentionBackwardRequest,
    inputs: Mapping[str, Any],
    x: Mapping[str, Array],
    b: int,
    sequence: tuple[Array, ...],
    rounded: Callable[[Array], Array],
) -> tuple[tuple[Array, Array], ...]:
    """P after dropout, and dS times the scale. Then what fp32's errors grow with."""
    (q, k, v, dout), scale = sequence, float(request.facts()["scale"])
    products = q @ k.mT * scale
    scores = adjusted(forward_of(request), x, b, products)
    row_max = scores.max(axis=2, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
    weights /= weights.sum(axis=2, keepdims=True).clip(min=1)
    factors = np.ones(weights.shape)
    if request.dropout_p:
        seed = int(np.ravel(inputs["seed"])[0])
        factors = dropout_factors(request.dropout_p, seed, b, weights.shape)
    kept = rounded(weights) * factors
    out = rounded(weights * factors @ v)

    slope = 1 - np.tanh(products / request.softcap) ** 2 if request.softcap else 1
    dp, delta = dout @ v.mT * factors, (dout * out).sum(axis=2, keepdims=True)
    extents = abs(dout) @ abs(v).mT * factors + abs(dout * out).sum(axis=2, keepdims=True)
    ds = rounded(weights * slope * (dp - delta)) * scale
    doubts = weights * (1 + abs(products))
    return (kept, ds), (doubts * factors, doubts * extents * abs(scale))
