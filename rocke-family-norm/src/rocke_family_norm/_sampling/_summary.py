"""A row's scores and their weights, and the launch that reads them all to summarise them."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

from rocke.dsl import (
    Range,
    Tile,
    arange,
    current_target,
    exp2,
    f32,
    full,
    grid,
    inline,
    log2,
    maximum,
    minimum,
    size,
    where,
    whole,
    zeros,
)
from rocke.layout import Layout, Point, steps
from rocke_family_norm._sampling._filters import GROUP

_MOST_BLOCKS = 256
_HUGE = 2.0**100
"""Temperatures and probabilities are held below it, so that no product or sum is infinite."""


class Row:
    """One row of the result, with its parameters. Its scores are logits or probabilities.

    Attributes:
        given: The signature's tensors and fields.
        source: Its row of the logits.
        threads: Those of the workgroup. A search takes more than a block does.
    """

    def __init__(self, index: Range, given: dict[str, Any], *, searches: bool = False) -> None:
        self._block_threads = max(given["block"] // 32, 64)
        self.threads = max(given["block"] // 8, 64) if searches else self._block_threads
        self.index, self.given = index, SimpleNamespace(**given)
        self._vector = 4 if self.given.dtype == f32 else 8
        self.is_probs = given.get("from_probs", False)
        self.source = given["indices"][index] if given.get("indices") else index
        own = self.parameter("temperature").to(f32) if "temperature" in given else full(1.0)
        self.is_greedy = ~(own > 0)
        self._sharpness = where(own > 0, math.log2(math.e) / minimum(own, _HUGE), math.inf)

    def parameter(self, name: str) -> Any:
        """This row's value, if there is a tensor of them, and otherwise that of all rows."""
        if not (tensor := getattr(self.given, name)):
            return getattr(self.given, f"{name}_value")
        if name in ("top_k", "top_p") and getattr(self.given, "indices", None):
            return tensor[where(size("thresholds") == size("sources"), self.source, self.index)]
        return tensor[self.index]

    def spread(self, tile: Tile, vector: int, threads: int = 0) -> Tile:
        """States which of so many threads hold a tile of one axis. Any others hold copies.

        So neither a stride nor the workgroup's size changes the order of a sum.
        """
        ((axis, extent),), threads = tile.shape.items(), threads or self.threads
        vector, bits = min(vector, extent // threads), current_target().wave_size.bit_length() - 1
        across = vector * threads
        own = *steps(axis, 1, vector), *steps(axis, across, extent)
        bases = *steps(axis, vector, across), *[Point()] * int(math.log2(self.threads // threads))
        return tile.in_layout(Layout(tile.shape, own, bases[:bits], bases[bits:]))

    def scores(self, col: Tile, *, may_be_outside: bool = True) -> Tile:
        """In fp32. What cannot be drawn, such as NaN or a column past the end, is -inf."""
        x = self.given.logits[self.source, col].to(f32)
        x = where(col < size("col"), x, -math.inf) if may_be_outside else x
        if self.is_probs:
            return where(x > 0, minimum(x, _HUGE), -math.inf)
        return maximum(x, -math.inf)

    def block_scores(self, number: Tile, *, may_be_outside: bool = True) -> Tile:
        """Those of a block, which is what one workgroup summarises."""
        col = number * self.given.block + arange(col=self.given.block)
        scores = self.scores(col, may_be_outside=may_be_outside)
        return self.spread(scores, self._vector, self._block_threads)

    def weights(self, scores: Tile, top: Tile) -> Tile:
        """In proportion to their probabilities. `top` is a score that none is above."""
        if self.is_probs:
            return maximum(scores, 0)
        # `minimum` drops the NaN of a top that is infinite, or of a temperature of 0.
        return exp2(minimum((scores - top) * self._sharpness, 0))

    def score_of(self, weight: Tile, top: Tile) -> Tile:
        """The inverse of `weights`, but never above `top`."""
        return minimum(weight if self.is_probs else top + log2(weight) / self._sharpness, top)

    @inline
    def mass_above(self, score: Tile, top: Tile) -> Tile:
        """The sum of the weights of all the higher scores."""
        sums, step = zeros(col=2 * self.given.block), 2 * self.given.block
        for start in range(0, where(score < top, size("col"), 0), 2 * step):
            for col in start + arange(col=step), start + step + arange(col=step):
                scores = self.spread(self.scores(col), self._vector)
                sums += where(scores > score, self.weights(scores, top), 0)
        return sums.sum()

    def summary(self) -> tuple[Tile, Tile]:
        """The row's top score, and the sum of the weights in each block."""
        blocks = whole(blocks=_MOST_BLOCKS)
        tensors = self.given.block_maxes, self.given.block_masses
        maxes, masses = (self.spread(x[self.index, blocks], 4, 64) for x in tensors)
        top = maxes.max()
        return top, masses if self.is_probs else masses * self.weights(maxes, top)


def summarise(block: int, groups: int, **others: Any) -> None:
    index, number = grid("rows", "blocks")
    row = Row(index, {"block": block, **others})
    if (number + 1) * block <= size("col"):
        scores = row.block_scores(number, may_be_outside=False)
    else:
        scores = row.block_scores(number)
    maxes = scores
    if groups:
        maxes, count = scores.split("col", i=GROUP).max("i"), block // GROUP
        row.given.group_maxes[index, number * count + arange(col=count)] = maxes
    row.given.block_maxes[index, number] = top = maxes.max()
    row.given.block_masses[index, number] = row.weights(scores, top).sum()
