"""Softmax along rows of any length: one pass for a row's maximum and sum, and one to write it."""

import rocke
from rocke.dsl import In, Out, grid, tiles
from rocke.parts import OnlineSoftmax


@rocke.kernel(tune={"BLOCK": [1024, 4096], "waves": [4, 8]})
def softmax(x: In["... col"], y: Out["... col"], *, BLOCK):
    row, state = grid("rows"), OnlineSoftmax()
    for col in tiles(col=BLOCK):
        _, _, state = state.update(x[row, col], over="col")
    for col in tiles(col=BLOCK):
        y[row, col] = state.softmax(x[row, col])
