"""Softmax that reads a long row once: a cluster holds it in registers, or else a workgroup."""

import rocke
from rocke.dsl import In, Out, exp, grid, reduce_cluster
from rocke.parts import OnlineSoftmax


def merged(a, b):
    both = OnlineSoftmax(*a).merge(OnlineSoftmax(*b))
    return both.row_max, both.row_sum


@rocke.kernel(tune={"BLOCK": [8192, 16384, 32768], "CLUSTER": [8, 4, 2], "waves": [8, 4, 16]})
def cluster_softmax(x: In["... col"], y: Out["... col"], *, BLOCK, CLUSTER):
    row, col = grid("rows", col=BLOCK, cluster=CLUSTER)
    weights, _, own = OnlineSoftmax().update(x[row, col], over="col")
    row_max, row_sum = reduce_cluster((own.row_max, own.row_sum), merged)
    y[row, col] = weights * (exp(own.row_max - row_max) / row_sum)
