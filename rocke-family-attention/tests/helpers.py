"""Attention and its gradients in float64, for one sequence: `[positions, heads, features]`."""

import numpy as np


def normal(*shape, seed=0, dtype=np.float16):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def by_head(q, *others):
    """In float64 with the heads first, and each KV head repeated for its query heads."""
    arrays = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (q, *others))
    return [x.swapaxes(0, 1) for x in arrays]


def causal(q, k):
    return np.tri(len(q), len(k), len(k) - len(q), dtype=bool)


def weights_of(q, k, seen=True, bias=0.0):
    q, k = by_head(q, k)
    scores = np.where(seen, q @ k.swapaxes(1, 2) / np.sqrt(q.shape[2]) + bias, -np.inf)
    weights = np.exp(scores - scores.max(2, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(2, keepdims=True), 1e-300)


def attention(q, k, v, seen=True, bias=0.0):
    return (weights_of(q, k, seen, bias) @ by_head(q, v)[1]).swapaxes(0, 1)


def gradients(dout, q, k, v, seen=True):
    p, (queries, keys, values, dout) = weights_of(q, k, seen), by_head(q, k, v, dout)
    dp = dout @ values.swapaxes(1, 2)
    ds = p * (dp - (p * dp).sum(2, keepdims=True)) / np.sqrt(q.shape[2])

    def of_group(x):
        return x.reshape(k.shape[1], q.shape[1] // k.shape[1], *x.shape[1:]).sum(1).swapaxes(0, 1)

    dk, dv = of_group(ds.swapaxes(1, 2) @ queries), of_group(p.swapaxes(1, 2) @ dout)
    return (ds @ keys).swapaxes(0, 1), dk, dv


def assert_close(result, right, share=2.0**-8):
    """To that share of the largest element, or of 1. A NaN is never close."""
    assert result.shape == right.shape
    error = np.abs(result.astype(float) - right).max(initial=0)
    assert error <= share * np.abs(right).max(initial=1)
