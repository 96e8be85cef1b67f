"""Stream-K: persistent workgroups take equal runs of steps, and sum the tiles that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from attrs import asdict, field, frozen

from rocke.ir import i32
from rocke.lang import (
    Value,
    block_id,
    ceil_div,
    divmod_unsigned,
    loop,
    maximum,
    minimum,
    uniform,
    where,
)
from rocke.lang._footprint import INDEPENDENT
from rocke.lang._tracer import fail, tracer
from rocke.tile._across import reduce_across_workgroups
from rocke.tile._partials import Combine, Tiles
from rocke.tile._pipeline._scheduler import TileScheduler, WorkTile
from rocke.tile._tile import Tile
from rocke.tile._view import Size, narrow, wide

SHARED_TILES = 2
"""A workgroup shares at most its first tile and its last, and so needs that many slots."""


class Share(NamedTuple):
    """A workgroup's place among those that share a tile.

    Attributes:
        group: The tile's number among those that may be shared.
        part, parts: Which of the tile's runs of steps this is, and how many it has.
        workgroups: Those of the scheduler.
    """

    group: Value
    part: Value
    parts: Value
    workgroups: Value

    def reduce(
        self, tiles: Sequence[Tile], combine: Combine, *, workspace: Value
    ) -> tuple[Tiles, Value]:
        """`reduce_across_workgroups` for this tile, in the memory of `rocke.family.stream_k`."""
        first = block_id() - self.part
        return reduce_across_workgroups(
            tiles,
            combine,
            workspace=workspace,
            group=self.group,
            groups=self.workgroups,
            part=self.part,
            parts=self.parts,
            slot=lambda part: SHARED_TILES * (first + part) + (part == 0).to(i32),
            slots=SHARED_TILES * self.workgroups,
        )


@frozen(eq=False)
class StreamKTile(WorkTile):
    """A work tile of stream-K. Its partial results go through `share.reduce`."""

    share: Share = field(kw_only=True)


class StreamKScheduler:
    """Deals whole tiles in full waves, and the steps of the tiles that are left in equal runs.

    In a full wave all are at the same step, and so find each other's operands in the cache. An
    empty axis counts as one step.
    `rocke.family.stream_k` gives the grid, the workspace, and the limit on the count of steps.

    Args:
        sizes, tile, count, swizzle: As for `TileScheduler`. The sizes have the summed axis too.
        over, step: The summed axis, and the length of which each run is a multiple.
        workgroups: How many the work is dealt to.
    """

    def __init__(
        self,
        sizes: Mapping[str, Size],
        tile: Mapping[str, int],
        *,
        over: str,
        step: int,
        workgroups: Size,
        count: Size | None = None,
        swizzle: bool = False,
    ) -> None:
        if over not in sizes or over in tile:
            fail(f"the summed axis {over!r} must be one of the sizes, and not of the tile's axes")
        if step < 1:
            fail(f"a step has a positive length, not {step}")
        self._tiles = TileScheduler(sizes, tile, count=count, swizzle=swizzle)
        self._over, self._step, self._workgroups = over, step, narrow(workgroups)
        self._steps = maximum(ceil_div(wide(sizes[over]), step).to(i32), 1)

    def each(self, body: Callable[[StreamKTile], object]) -> None:
        """Runs `body` on this workgroup's work tiles. None may read what another writes."""
        count, steps, workgroups = self._tiles.count, self._steps, self._workgroups
        waves, spare = divmod_unsigned(count, workgroups)
        total = spare * steps
        run = maximum(ceil_div(total, workgroups), 1)
        begin = minimum(block_id() * run, total)
        end, first = minimum(begin + run, total), divmod_unsigned(begin, steps)[0]
        touched = where(begin < end, divmod_unsigned(end + steps - 1, steps)[0] - first, 0)

        def take(turn: Value, _: None) -> None:
            tracer().note(INDEPENDENT)
            is_whole, group = turn < waves, first + maximum(turn - waves, 0)
            index = where(is_whole, turn * workgroups + block_id(), waves * workgroups + group)
            at = group * steps
            start = where(is_whole, 0, maximum(begin - at, 0))
            stop = where(is_whole, steps, minimum(end - at, steps))
            owner, last = (divmod_unsigned(x, run)[0] for x in (at, at + steps - 1))
            part, parts = (
                where(is_whole, 0, block_id() - owner),
                where(is_whole, 1, last - owner + 1),
            )
            share = Share(uniform(group), uniform(part), uniform(parts), workgroups)
            body(self._work_tile(index, uniform(start), uniform(stop), share))

        loop(uniform(waves + touched), take, None)

    def _work_tile(self, index: Value, start: Value, stop: Value, share: Share) -> StreamKTile:
        fields = asdict(self._tiles.work_tile(index), recurse=False)
        fields["origin"] |= {self._over: wide(start) * self._step}
        fields["lengths"] = {self._over: wide(stop - start) * self._step}
        return StreamKTile(**fields, share=share)
