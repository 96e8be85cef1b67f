"""Groups items by their keys, with a histogram, a prefix sum and a scatter, in one workgroup.

`order` lists the items, with each key's in no fixed order. `ends` tells where each key's end.
"""

import rocke
from rocke.dsl import In, Out, i32, tiles


@rocke.kernel
def counting_sort(keys: In["n", i32], order: Out["n", i32], ends: Out["bins", i32], bins=256):
    for n in tiles(n=1024):
        ends.at[keys[n]].atomic_add(1)
    counts = ends[:]
    ends[:] = counts.cumsum("bins") - counts
    for n in tiles(n=1024):
        order[ends.at[keys[n]].atomic_add(1)] = n
