"""Small operations on tiles that several of the kernels need."""

from __future__ import annotations

import math
import operator

from rocke.ir import Scalar
from rocke.lang import Value, narrow_finite
from rocke.layout import Point
from rocke.tile import Mma, SharedTile, Tile, reduce_in_threads

Operand = Tile | SharedTile
"""What an MMA can read: a tile in registers, or one in LDS."""


def element_at(tile: Tile, point: Point) -> Value:
    """The element that this thread holds at a point of the tile's layout."""
    return tile.registers([tile.layout.elements.index(point)])[0]


def sum_over_keys(tile: Tile) -> Tile:
    """Each thread's own part of the rows' sums."""
    return reduce_in_threads(tile, operator.add, over="k").in_chunks(1)


def as_operand(tile: Tile, mma: Mma, dtype: Scalar) -> Tile:
    """Rounds an accumulator to the first operand of `mma`, a fragment at a time."""
    fragment = math.gcd(len(mma.atom.a.elements), len(tile.layout.elements))
    return tile.in_chunks(fragment).map(lambda x: narrow_finite(x, dtype))
