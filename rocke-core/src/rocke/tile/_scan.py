"""Prefix scans.

The bits of the axis fall into groups that lie in registers, in lanes or in waves. The lowest group
is totalled, those totals are scanned in the same way, and what precedes a group is carried into it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, overload

from attrs import evolve, frozen

from rocke.lang import lane_id
from rocke.lang._lanes import CombineRows, Row, choose, scan_lanes
from rocke.layout import Layout, Point, span, steps
from rocke.tile._convert import convert, in_plain_layout
from rocke.tile._reduce import Combine, as_rows
from rocke.tile._registers import Registers, flags
from rocke.tile._rounds import per_thread
from rocke.tile._subspace import coarsened, from_waves
from rocke.tile._tile import Tile, require_axis

_FEW_WAVES = 4
"""So many waves' totals are cheaper for each thread to scan than for its lanes to share."""


@overload
def scan(tile: Tile, combine: Combine, *, over: str, reverse: bool = False) -> Tile: ...
@overload
def scan(
    tile: Sequence[Tile], combine: CombineRows, *, over: str, reverse: bool = False
) -> tuple[Tile, ...]: ...
def scan(tile: Any, combine: Any, *, over: str, reverse: bool = False) -> Any:
    """Each element combined with all those before it along an axis, in the tile's layout.

    `combine(earlier, later)` is associative, and need not commute. It takes vectors, or for a tuple
    of tiles two tuples of them. With `reverse` the scan starts at the axis's end, so `earlier` is
    what lies further along it. All the threads must take part.
    """
    tiles, combine = as_rows(tile, combine, "scan")
    require_axis(original := tiles[0].layout, over)
    layout, held = in_plain_layout(tiles)
    held = _Scan(combine, over, reverse).run(layout, held, exclusive=False)
    scanned = convert(held, layout, original).in_chunks(tiles[0].width).tiles(original)
    return scanned[0] if isinstance(tile, Tile) else scanned


def _gathered(layout: Layout, waves: Sequence[Point]) -> Layout:
    """The layout in which every wave has all these waves' elements. Many go to spare lanes."""
    gathered, left = from_waves(layout, waves), list(waves)
    if 1 << len(waves) <= _FEW_WAVES:
        return gathered
    lane = [left.pop(0) if left and not basis else basis for basis in layout.lane]
    return evolve(gathered, register=(*layout.register, *left), lane=lane)


@frozen
class _Scan:
    """An exclusive scan leaves any value in the first element, as there is no identity."""

    combine: CombineRows
    over: str
    reverse: bool

    def run(self, layout: Layout, held: Registers, *, exclusive: bool) -> Registers:
        units = steps(self.over, 1, span(layout.shape[self.over]))
        if lanes := list(itertools.takewhile(layout.lane.__contains__, units)):
            bits = [1 << layout.lane.index(unit) for unit in lanes]
            return self._in_lanes(layout, held, bits, exclusive)
        if waves := list(itertools.takewhile(layout.wave.__contains__, units)):
            gathered = _gathered(layout, waves)
            scanned = self.run(gathered, convert(held, layout, gathered), exclusive=exclusive)
            return convert(scanned, gathered, layout)
        count = len(list(itertools.takewhile(layout.register.__contains__, units)))
        size = layout.shape[self.over] if count == len(units) else 1 << count
        return self._in_registers(layout, held, size, exclusive)

    def _in_registers(
        self, layout: Layout, held: Registers, size: int, exclusive: bool
    ) -> Registers:
        outer, over = coarsened(layout, self.over, size), self.over
        register = {element: index for index, element in enumerate(layout.elements)}
        indices = [
            [
                register[Point(**{**group, over: group[over] * size + at})]
                for group in outer.elements
            ]
            for at in range(size)[:: -1 if self.reverse else 1]
        ]
        first, *rest = map(held.take, indices)
        carry = first
        if outer.shape[over] > 1:
            carry = self.run(outer, functools.reduce(self._both, rest, first), exclusive=True)
            first = self._carried(outer, carry, first)
        sums = list(itertools.accumulate(rest, self._both, initial=first))
        parts = [carry, *sums[:-1]] if exclusive else sums
        return Registers.joined(parts, list(itertools.chain(*indices)))

    def _in_lanes(
        self, layout: Layout, held: Registers, bits: Sequence[int], exclusive: bool
    ) -> Registers:
        def scanned(row: Row) -> Row:
            return sum(scan_lanes(row, self.combine, bits, self.reverse), ())

        outer, mask = coarsened(layout, self.over, 1 << len(bits)), sum(bits)
        inclusive, shifted, totals = held.by_words(scanned).split(3)
        sums = shifted if exclusive else inclusive
        if outer.shape[self.over] == 1:
            return sums
        carry = self.run(outer, totals, exclusive=True)
        sums = self._carried(outer, carry, sums)
        is_first = lane_id() & mask == (mask if self.reverse else 0)
        return carry.map(functools.partial(choose, is_first), sums) if exclusive else sums

    def _both(self, earlier: Registers, later: Registers) -> Registers:
        return earlier.map(self.combine, later)

    def _carried(self, outer: Layout, carry: Registers, held: Registers) -> Registers:
        """`held`, after what precedes each of its groups. Nothing precedes the first."""

        def after(own: Row, before: Row, is_first: Row) -> Row:
            return choose(is_first[0], own, self.combine(before, own))

        start = outer.shape[self.over] - 1 if self.reverse else 0
        threads = [basis[self.over] for basis in outer.lane + outer.wave]
        is_here = per_thread(threads) == start & sum(threads)
        pattern = [element[self.over] == start & ~sum(threads) for element in outer.elements]
        return held.map(after, carry, flags(pattern, False, is_here))
