"""How a reduction is cut into tiles, and how threads share one. No choice changes a result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, cast

from rocke.dsl import Tensor, Tile, current_target
from rocke.expr import maximum, minimum, where
from rocke.family import ALIGNMENT, Config, choice
from rocke.ir import Scalar
from rocke.layout import Layout, steps
from rocke_family_norm._reduce._signature import (
    LINE_BYTES,
    MOST_PARTS,
    POWERS,
    ReduceRequest,
)

_TILE_BYTES = 16 * 1024
_LATER_ELEMENTS = 4096
"""Those in a tile of partial results."""


class ReduceTiling(Config):
    """Each kernel reduces tiles of what the last left, until a row has one result.

    Attributes:
        levels: The kernels.
        batch_block, row_block: The extents of the first kernel's tile, beside the `chunk`.
        parts_block: How many partial results of a row the second kernel's tile has.
        elements: How many of the first kernel's tile a thread holds.
    """

    levels = choice(1, 2, 3)
    batch_block = POWERS
    row_block = POWERS
    parts_block = choice(*(n for n in POWERS.values if 1 < n <= MOST_PARTS))
    elements = choice(32, 16, 64)

    def blocks(self, level: int, chunk: int) -> tuple[int, int, int]:
        """A tile's extents along the batch, the rows and the reduced axis."""
        if not level:
            return self.batch_block, self.row_block, chunk
        parts = self.parts_block if level + 1 == self.levels == 2 else MOST_PARTS
        return 1, min(_LATER_ELEMENTS // parts, 1024), parts

    def share(self, level: int) -> int:
        """A thread's elements. Later kernels are small, so many threads shorten them."""
        return 8 if level else int(self.elements)

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """The tiles follow from the problem."""
        return ({"elements": elements} for elements in cls.elements.values)


def by_strides(problem: type[ReduceRequest], target: Any) -> ReduceTiling:
    """Tiles of at least 16 KiB, which take whole cache lines."""
    itemsize: Any = problem.x.itemsize
    room, parts = maximum(_TILE_BYTES // itemsize // problem.chunk, problem.line), problem.parts
    is_flat = (problem.batch == 1) & (parts <= 1)
    row_block = where(is_flat, room, minimum(POWERS.at_least(problem.x.size("rows")), room))
    # Each exchange that finds an index should serve many elements.
    is_wide = (itemsize == 2) & (problem.chunk > 2**9) & (problem.chunk < 2**14)
    is_long = (room * problem.chunk > 2**14) | (problem.indices.is_given & is_wide)
    return ReduceTiling(
        levels=where(parts <= 1, 1, where(parts <= MOST_PARTS, 2, 3)),
        batch_block=where(problem.batch == 1, 1, room // row_block),
        row_block=row_block,
        parts_block=ReduceTiling.parts_block.at_least(parts),
        elements=where(itemsize > 4, 16, where(is_long, 64, 32)),
    )


def spread(tile: Tile, source: Tensor, over: str, elements: int) -> Tile:
    """With neighbouring lanes along a cache line, and then each thread's own elements.

    A pairwise sum starts with neighbours, so most of its additions then need no exchange.
    """
    storage, shape, target = source.storage, tile.shape, current_target()
    fastest = storage.fastest if storage.fastest in shape else over
    order = dict.fromkeys([fastest, over, *reversed(shape)])
    size, itemsize = math.prod(shape.values()), cast(Scalar, source.dtype).bytes
    threads = min(max(size // elements, target.wave_size), target.max_threads)
    if size < 2 * threads:
        return tile
    vector = max(storage.vector, ALIGNMENT // 2 // itemsize)
    vector = min(vector, shape[fastest], size // threads)
    bases = [*(basis for axis in order for basis in steps(axis, 1, shape[axis]))]
    own, bases = bases[: vector.bit_length() - 1], bases[vector.bit_length() - 1 :]
    line = (
        LINE_BYTES // itemsize if fastest == over else min(LINE_BYTES // itemsize, shape[fastest])
    )
    start = min(line // vector, threads).bit_length() - 1
    stop = start + (size // threads // vector).bit_length() - 1
    shared, lanes = [*bases[:start], *bases[stop:]], target.wave_size.bit_length() - 1
    return tile.in_layout(Layout(shape, [*own, *bases[start:stop]], shared[:lanes], shared[lanes:]))
