"""The float64 reference, and the error of a plain implementation in low precision."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocke.plugin import Array, Expected, numpy_dtype
from rocke_family_attention._signature._forward import AttentionRequest
from rocke_family_attention._signature._tensors import FP8


def _ml_dtypes() -> Any:
    """The package is slow to load, and dispatch does not need it."""
    return importlib.import_module("ml_dtypes")


def array_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(_ml_dtypes(), name)) if name in FP8 else numpy_dtype(name)


def expect(request: AttentionRequest, inputs: Mapping[str, Any]) -> list[Expected]:
    """The tolerance is twice the plain implementation's largest error, or one rounding if more.

    For int8 products, that quantises too. For fp8 products, `_spread` is added.
    """
    working = array_dtype("bf16" if request.dtype in FP8 else request.dtype)
    exact, lse, spread = _attention(request, inputs, None)
    plain, plain_lse, _ = _attention(request, inputs, working)
    result = inputs["out"].dtype
    limits = _ml_dtypes().finfo(result)
    exact, plain = (np.clip(x, float(limits.min), float(limits.max)) for x in (exact, plain))
    error = np.abs(plain.astype(result).astype(np.float64) - exact).max(initial=0)
    rounding = np.abs(exact).max(initial=0) * max(float(limits.eps) / 2, 2.0**-20)
    of_lse = 2.0 ** (-9 if request.products == "fp8" else -16) * (1 + np.abs(lse)).clip(max=2**120)
    if request.products == "int8":
        is_finite = np.isfinite(lse)
        of_lse += 2 * np.abs(plain_lse[is_finite] - lse[is_finite]).max(initial=0)
    expected = [Expected(exact, max(2 * error, rounding) + spread), Expected(lse, of_lse)]
    return expected[: 1 + bool(inputs.get("return_lse"))]


def widened(inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays among the inputs, with their floats in float64."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    return {name: x.astype(np.float64) if x.dtype.kind in "fV" else x for name, x in arrays.items()}


def _attention(
    request: AttentionRequest, inputs: Mapping[str, Any], working: np.dtype[Any] | None
) -> tuple[Array, Array, Array | float]:
    """The result, the log-sum-exp and the spread: exact, or by way of the `working` type."""

    def rounded(data: Array) -> Array:
        return data if working is None else data.astype(working).astype(np.float64)

    x = widened(inputs)
    is_packed, facts = "cu_seqlens_q" in x, request.facts()
    both = np.zeros((2, *x["out"].shape))
    if request.layout == "BHSD" and not request.page_size and not is_packed:
        x |= {name: x[name].swapaxes(1, 2) for name in "qkv" if x[name].ndim == 4}
        rows, spreads = both.swapaxes(2, 3)
    else:
        rows, spreads = both
    lse = np.zeros(rows.shape[:-1])
    kv_head = np.arange(request.nhead_q) // (request.nhead_q // request.nhead_k)

    for b in range(request.batch):
        mine = slice(*x["cu_seqlens_q"][b : b + 2]) if is_packed else b
        q, k, v = x["q"][mine], _cache(x, "k", b)[:, kv_head], _cache(x, "v", b)[:, kv_head]
        if request.products == "int8" and working is not None:
            unscored = np.zeros((request.nhead_q, len(q), len(k)))
            biases = adjusted(request, {n: x[n] for n in x.keys() - {"alibi_slopes"}}, b, unscored)
            q, k = _smoothed_and_quantised(q, k, biases, request.nhead_k)
        q, k, v = (
            data * x[f"{name}_descale"][b, kv_head, None] if f"{name}_descale" in x else data
            for name, data in zip("qkv", (q, k, v), strict=True)
        )
        scores = rounded(q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * float(facts["scale"]))
        scores = adjusted(request, x, b, scores)
        sink = x.get("sinks", np.full(request.nhead_q, -np.inf))[:, None]
        total = np.logaddexp(np.logaddexp.reduce(scores, axis=2, initial=-np.inf), sink)
        weights = rounded(np.exp(scores - np.where(total == -np.inf, 0, total)[..., None]))
        if request.dropout_p:
            seed = int(np.ravel(inputs["seed"])[0])
            weights *= dropout_factors(request.dropout_p, seed, b, weights.shape)
        if request.products == "fp8" and working is None:
            spreads[mine] = _spread(request.dtype, weights, v.swapaxes(0, 1)).swapaxes(0, 1)
        rows[mine], lse[mine] = (weights @ v.swapaxes(0, 1)).swapaxes(0, 1), total.T
    out, spread = both / x.get("output_scale", 1)
    return out, lse.swapaxes(-1, -2), np.abs(spread) if request.products == "fp8" else 0.0


def _spread(dtype: str, weights: Array, values: Array) -> Array:
    """How far rounding the weights to fp8 moves each result.

    It is the worst case, or three times the root of the squares, which is 7 standard deviations.
    """
    limits = _ml_dtypes().finfo(array_dtype(dtype))
    # A step scales its weights by their largest, and its keys lie in two neighbouring runs of 256.
    *lead, keys = weights.shape
    runs = np.pad(weights, [(0, 0)] * len(lead) + [(256, 256 + -keys % 256)])
    tops = runs.reshape(*lead, runs.shape[-1] // 256, 256).max(axis=-1)
    near = np.maximum.reduce([tops[..., :-2], tops[..., 1:-1], tops[..., 2:]])
    near = np.maximum(near, 2.0**-40 * weights.sum(axis=-1, keepdims=True) * 2.0**7)
    least = near.repeat(256, axis=-1)[..., :keys] * 2.0**-7 * float(limits.tiny)
    errors = np.maximum(weights, least * (weights > 0)) * float(limits.eps) / 2
    return np.asarray(np.minimum(errors @ np.abs(values), 3 * np.sqrt(errors**2 @ values**2)))


def _smoothed_and_quantised(
    q: Array, k: Array, biases: Array, kv_heads: int
) -> tuple[Array, Array]:
    """q and k with one more feature, which brings the keys' mean back. Positions come first.

    Keys that no query of their head sees, by the `biases` of the scores, count for nothing.
    """

    def quantised(data: Array, rows: int) -> Array:
        blocks = np.split(data, range(rows, len(data), rows))
        steps = (np.abs(x).max((0, 2), keepdims=True, initial=2.0**-100) / 127 for x in blocks)
        return np.concatenate(
            [np.rint(x / step) * step for x, step in zip(blocks, steps, strict=True)]
        )

    group = len(biases) // kv_heads
    by_key = (biases > -np.inf).any(axis=1).reshape(kv_heads, group, len(k)).any(axis=1)
    is_seen = by_key.repeat(group, axis=0).T[..., None]
    mean = np.where(is_seen, k, 0).sum(axis=0) / np.maximum(is_seen.sum(axis=0), 1)
    offsets, ones = (q * mean).sum(axis=2, keepdims=True), np.ones((*k.shape[:2], 1))
    keys = quantised(np.where(is_seen, k - mean, 0), 64)
    return np.dstack([quantised(q, 1), offsets]), np.dstack([keys, ones])


def dropout_factors(p: float, seed: int, sequence: int, shape: tuple[int, ...]) -> Array:
    """What multiplies a sequence's weights, by head, query and key."""
    head, i, j = (x.astype(np.uint64) for x in np.ogrid[tuple(map(slice, shape))])
    high, key = divmod(seed % 2**64, 2**32)
    x, y = philox(np.array([sequence + high * 0x9E3779B9], np.uint64), head, key)
    words = philox(x + i // 2, y + j // 2, key)
    draws = np.where(i % 2, words[1], words[0]) >> j % 2 * 16 & 0xFFFF
    return np.where(draws >= int(np.float32(p) * 2**16), 1 / (1 - p) if p < 1 else 0, 0)


def philox(first: Array, second: Array, key: int) -> tuple[Array, Array]:
    """Philox-2x32-10, of the low words of uint64."""
    for turn in range(10):
        product = (first & 0xFFFFFFFF) * 0xD256D193
        first, second = product >> 32 ^ second ^ key + turn * 0x9E3779B9, product
    return first & 0xFFFFFFFF, second & 0xFFFFFFFF


def _cache(x: Mapping[str, Array], name: str, b: int) -> Array:
    start, end = x["cu_seqlens_k"][b : b + 2] if "cu_seqlens_k" in x else (0, None)
    data: Array
    if "block_table" in x:
        data = x[name][x["block_table"][b]].reshape(-1, *x[name].shape[2:])
        data = data[: end and end - start]
    else:
        data = x[name][start:end] if "cu_seqlens_k" in x else x[name][b]
    return data[: x["seqused_k"][b]] if "seqused_k" in x else data


def _blocks(x: Mapping[str, Array], b: int, count: int) -> Array:
    """Whether each block is kept, by head, block of queries and block of keys."""
    if "block_mask" in x:
        return np.asarray(x["block_mask"][b], bool)
    indices = x["block_indices"][b]
    if "block_counts" in x:
        is_used = np.arange(indices.shape[-1]) < x["block_counts"][b, ..., None]
        indices = np.where(is_used, indices, -1)
    return np.asarray((indices[..., None] == np.arange(count)).any(axis=-2))


def adjusted(request: AttentionRequest, x: Mapping[str, Array], b: int, scores: Array) -> Array:
    """One sequence's scaled products, by head, query and key, after the cap, biases and masks."""
    _, queries, keys = scores.shape
    i, j = np.ogrid[:queries, :keys]
    p = i + keys - queries
    if request.softcap:
        scores = request.softcap * np.tanh(scores / request.softcap)
    if "alibi_slopes" in x:
        scores = scores - x["alibi_slopes"][b, :, None, None] * np.abs(p - j)
    if "qq_bias" in x:
        own = j - (keys - queries)
        scores = scores + np.where(own >= 0, x["qq_bias"][i, own.clip(0)], 0) if queries else scores
    if "mask" in x:
        mask = x["mask"][b, ..., :keys]
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if request.block_q:
        blocks = _blocks(x, b, -(-keys // request.block_k))
        scores = np.where(blocks[:, i // request.block_q, j // request.block_k], scores, -np.inf)
    distance = j - (i if request.causal == "top_left" else p)
    right = 0 if request.causal else request.window_right
    hidden = (distance > right) & (right >= 0) | (distance < -request.window_left) & (
        request.window_left >= 0
    )
    return np.where(hidden, -np.inf, scores)
