"""C = A @ W.T, where W has unsigned 4-bit weights round 8, and a scale for each 128 of them."""

import rocke
from rocke.dsl import In, Out, dot, f16, grid, pipelined, u4, zeros


@rocke.kernel(tune={"BM": [16, 64, 128], "BN": [64, 128]})
def w4a16(
    a: In["m k", f16], w: In["n k", u4], s: In["n k/128", f16], c: Out["m n", f16], *, BM, BN
):
    m, n = grid(m=BM, n=BN)
    sums = zeros(m, n)
    for k in pipelined(k=128):
        sums += dot(a[m, k], (w[n, k].to(f16) - 8) * s[n, k], over="k")
    c[m, n] = sums
