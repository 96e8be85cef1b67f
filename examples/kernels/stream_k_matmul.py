"""C = A @ B where C has few tiles: workgroups share the steps along K, by stream-K or split-K."""

import rocke
from rocke.dsl import In, Out, bf16, dot, f16, grid, pipelined, reduce_grid, zeros

HALF = f16, bf16


@rocke.kernel(tune={"CHUNK": [256, 1024, 4096], "even": [True, False]})
def stream_k_matmul(a: In["m k", HALF], b: In["k n", HALF], c: Out["m n", HALF], *, CHUNK, even):
    m, n, part = grid(m=128, n=128, k=CHUNK, stream_k=even)
    sums = zeros(m, n)
    for k in pipelined(k=64, start=part.start, stop=part.stop):
        sums += dot(a[m, k], b[k, n])
    total, is_last = reduce_grid(sums, "k")
    if is_last:
        c[m, n] = total
