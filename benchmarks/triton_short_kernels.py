"""The kernels of examples/kernels in Triton, with the same algorithms and dense rows."""

import triton
import triton.language as tl

constant = tl.constexpr


@triton.jit
def softmax(x, y, length, BLOCK: constant):
    row = tl.program_id(0) * length
    highest, total = -float("inf"), 0.0
    for start in range(0, length, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + col, col < length, -float("inf")).to(tl.float32)
        following = tl.maximum(highest, tl.max(values, 0))
        total = total * tl.exp(highest - following) + tl.sum(tl.exp(values - following), 0)
        highest = following
    for start in range(0, length, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + col, col < length).to(tl.float32)
        result = tl.exp(values - highest) * (1 / total)
        tl.store(y + row + col, result.to(y.dtype.element_ty), col < length)


@triton.jit
def add_rms_norm(x, r, w, y, s, length, BLOCK: constant):
    col = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * length + col, col < length
    h = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(r + at, inside, 0.0)
    tl.store(r + at, h.to(r.dtype.element_ty), inside)
    h = h * tl.load(w + col, inside, 0.0) * tl.rsqrt(tl.sum(h * h, 0) / length + 1e-6)
    scale = tl.maximum(tl.max(tl.abs(h), 0) / 448, 2.0**-126)
    tl.store(s + tl.program_id(0), scale)
    tl.store(y + at, tl.clamp(h * (1 / scale), -448, 448).to(y.dtype.element_ty), inside)


@triton.jit
def top_k_softmax(logits, weights, ids, tokens, T: constant, E: constant, K: constant):
    """As vLLM's and Triton's own routers do, it sorts keys that hold a score and its index."""
    t, e = tl.program_id(0) * T + tl.arange(0, T)[:, None], tl.arange(0, E)[None, :]
    x = tl.load(logits + t * E + e, t < tokens, 0.0).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    keys = ((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32) | (E - 1 - e)
    keys = tl.topk(keys, K)
    bits = (keys >> 32).to(tl.int32)
    best = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    highest, at = tl.max(best, 1)[:, None], t * K + tl.arange(0, K)[None, :]
    tl.store(ids + at, E - 1 - keys.to(tl.int32), t < tokens)
    total = tl.sum(tl.exp(x - highest), 1)[:, None]
    tl.store(weights + at, tl.exp(best - highest) / total, t < tokens)


@triton.jit
def counting_sort(keys, order, ends, count, BINS: constant, BLOCK: constant):
    for start in range(0, count, BLOCK):
        n = start + tl.arange(0, BLOCK)
        key = tl.load(keys + n, n < count)
        tl.atomic_add(ends + key, 1, (n < count) & (key >= 0) & (key < BINS), sem="relaxed")
    tl.debug_barrier()
    counts = tl.load(ends + tl.arange(0, BINS))
    tl.store(ends + tl.arange(0, BINS), tl.cumsum(counts, 0) - counts)
    tl.debug_barrier()
    for start in range(0, count, BLOCK):
        n = start + tl.arange(0, BLOCK)
        key = tl.load(keys + n, n < count)
        place = tl.atomic_add(ends + key, 1, (n < count) & (key >= 0) & (key < BINS), sem="relaxed")
        tl.store(order + place, n, (n < count) & (place >= 0) & (place < count))


@triton.jit
def matmul(a, b, c, rows, columns, depth, BM: constant, BN: constant, BK: constant):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    at_a, at_b = a + m * depth + k[None, :], b + k[:, None] * columns + n
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, depth, BK):
        x = tl.load(at_a, (m < rows) & (k[None, :] < depth - start), 0.0)
        y = tl.load(at_b, (n < columns) & (k[:, None] < depth - start), 0.0)
        sums = tl.dot(x, y, sums)
        at_a, at_b = at_a + BK, at_b + BK * columns
    tl.store(c + m * columns + n, sums.to(c.dtype.element_ty), (m < rows) & (n < columns))


@triton.jit
def w4a16(a, w, s, c, rows, columns, depth, pairs, groups, BM: constant, BN: constant):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k, pair = tl.arange(0, 128)[None, :], tl.arange(0, 64)[None, :]
    at_a, at_w, at_s = a + m * depth + k, w + n[:, None] * pairs + pair, s + n * groups
    sums = tl.zeros((BM, BN), tl.float32)
    for group in range(groups):
        x = tl.load(at_a, (m < rows) & (k < depth - group * 128), 0.0)
        packed = tl.load(at_w, (n[:, None] < columns) & (pair < pairs - group * 64), 0)
        codes = tl.interleave(packed & 15, packed >> 4).to(tl.float16)
        weights = (codes - 8) * tl.load(at_s, n < columns, 0.0)[:, None]
        sums = tl.dot(x, weights.T, sums)
        at_a, at_w, at_s = at_a + 128, at_w + 64, at_s + 1
    inside = (m < rows) & (n[None, :] < columns)
    tl.store(c + m * columns + n[None, :], sums.to(tl.float16), inside)


@triton.jit
def flash_attention(q, k, v, out, length, BM: constant, BN: constant, D: constant):
    head, d = tl.program_id(1) * length * D, tl.arange(0, D)
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    queries = tl.load(q + head + m * D + d[None, :], m < length, 0.0)
    highest, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    sums, rate = tl.zeros((BM, D), tl.float32), D**-0.5 * 1.4426950408889634
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BM, length), BN):
        n = start + tl.arange(0, BN)
        keys = tl.load(k + head + n[None, :] * D + d[:, None], n[None, :] < length, 0.0)
        scores = tl.where(n[None, :] <= m, tl.dot(queries, keys), -float("inf"))
        following = tl.maximum(highest, tl.max(scores, 1) * rate)
        weights, decay = tl.exp2(scores * rate - following[:, None]), tl.exp2(highest - following)
        highest, total = following, total * decay + tl.sum(weights, 1)
        values = tl.load(v + head + n[:, None] * D + d[None, :], n[:, None] < length, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    result = sums * (1 / total)[:, None]
    tl.store(out + head + m * D + d[None, :], result.to(out.dtype.element_ty), m < length)
