"""C = A @ B, for matrices of any sizes and strides."""

import rocke
from rocke.dsl import In, Out, bf16, dot, f16, grid, pipelined, zeros

HALF = f16, bf16


@rocke.kernel(tune={"BM": [128, 64], "BN": [128, 256], "persistent": [False, True]})
def matmul(a: In["m k", HALF], b: In["k n", HALF], c: Out["m n", HALF], *, BM, BN, persistent):
    m, n = grid(m=BM, n=BN, persistent=persistent)
    sums = zeros(m, n)
    for k in pipelined(k=64):
        sums += dot(a[m, k], b[k, n])
    c[m, n] = sums
