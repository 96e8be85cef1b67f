"""Causal attention, with any number of query heads for each head of keys and values."""

import math

import rocke
from rocke.dsl import In, Out, bf16, dot, f16, grid, pipelined, rsqrt, size, where, whole, zeros
from rocke.parts import OnlineSoftmax

HALF = f16, bf16


@rocke.kernel(tune={"BM": [128, 64], "BN": [64, 128]})
def flash_attention(
    q: In["b h m d", HALF],
    k: In["b g n d", HALF],
    v: In["b g n d", HALF],
    out: Out["b h m d", HALF],
    *,
    BM,
    BN,
):
    (b, h, m), d = grid("b", "h", m=BM), whole("d")
    g = h // (size("h") // size("g"))
    queries, scale = q[b, h, m, d], rsqrt(size("d"))
    softmax, sums = OnlineSoftmax(), zeros(m, d)
    for n in pipelined(n=BN, stop=m.stop):
        scores = where(n <= m, dot(queries, k[b, g, n, d], over=d), -math.inf)
        weights, decay, softmax = softmax.update(scores, over="n", scale=scale, precise=False)
        sums = sums * decay + dot(weights.to(v.dtype), v[b, g, n, d], over=n)
    out[b, h, m, d] = softmax.normalise(sums)
