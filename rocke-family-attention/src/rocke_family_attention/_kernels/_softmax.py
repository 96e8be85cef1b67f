"""What the forward and the backward pass share of the softmax, beside `rocke.parts`."""

from __future__ import annotations

import math
from typing import TypeVar

from rocke.lang import Value, where
from rocke.tile import Tile

LOG2_E = math.log2(math.e)

Rows = TypeVar("Rows", Tile, Value)


def below(x: Rows, row_max: Rows) -> Rows:
    """`x - row_max`, and minus infinity where nothing is visible yet.

    This comes before any scaling: a mask may add the lowest float, which cannot be scaled.
    """
    return x - where(row_max == -math.inf, 0, row_max)
