"""Softmax that reads a long row once: a cluster holds it in registers, or else a workgroup."""

import rocke
from rocke.dsl import In, Out, exp, f32, grid, maximum, reduce_cluster


@rocke.kernel(tune={"BLOCK": [4096, 16384, 32768], "CLUSTER": [8, 4, 2]})
def cluster_softmax(x: In["... col"], y: Out["... col"], *, BLOCK, CLUSTER):
    row, col = grid("rows", col=BLOCK, cluster=CLUSTER)
    scores = x[row, col].to(f32)
    weights = exp(scores - reduce_cluster(scores.max("col"), maximum))
    y[row, col] = weights * (1 / reduce_cluster(weights.sum("col")))
