"""A router: each token's k likeliest experts, and their probabilities."""

import rocke
from rocke.dsl import In, Out, exp, f32, grid, i32, whole


@rocke.kernel
def top_k_softmax(logits: In["t e"], weights: Out["t k", f32], ids: Out["t k", i32], k=8):
    t, e, k = grid(t=4), whole("e"), whole("k")
    x = logits[t, e].to(f32)
    best, ids[t, k] = x.top_k(e, k)
    highest = best.max(k)
    weights[t, k] = exp(best - highest) / exp(x - highest).sum(e)
