"""Softmax that reads a long row once: a cluster holds it in registers, or else a workgroup."""

import math

import rocke
from rocke.dsl import In, Out, exp, f32, grid, reduce_cluster, where
from rocke.parts import OnlineSoftmax


def merged(a, b):
    both = OnlineSoftmax(*a).merge(OnlineSoftmax(*b))
    return both.row_max, both.row_sum


@rocke.kernel(tune={"BLOCK": [8192, 16384, 32768], "CLUSTER": [8, 4, 2], "waves": [8, 4]})
def cluster_softmax(x: In["... col"], y: Out["... col"], *, BLOCK, CLUSTER):
    row, col = grid("rows", col=BLOCK, cluster=CLUSTER)
    scores = x[row, col].to(f32)
    own_max = scores.max("col")
    weights = exp(scores - where(own_max == -math.inf, 0, own_max))
    row_max, row_sum = reduce_cluster((own_max, weights.sum("col")), merged)
    y[row, col] = weights * (exp(own_max - row_max) / row_sum)
