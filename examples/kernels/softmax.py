"""Softmax along rows of any length: one pass for a row's maximum and sum, and one to write it."""

import rocke
from rocke.dsl import In, Out, grid, tiles
from rocke.parts import OnlineSoftmax

WAVES = {1024: 4, 4096: 4, 8192: 16, 32768: 16}


@rocke.kernel(tune=[{"BLOCK": block, "waves": waves} for block, waves in WAVES.items()])
def softmax(x: In["... col"], y: Out["... col"], *, BLOCK):
    row, state = grid("rows"), OnlineSoftmax()
    for col in tiles(col=BLOCK):
        _, _, state = state.update(x[row, col], over="col")
    for col in tiles(col=BLOCK):
        y[row, col] = state.softmax(x[row, col])
