"""Changes of layout: within each thread, within each wave, or through shared memory."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from attrs import frozen

from rocke.lang import Value, current_target
from rocke.lang._lanes import choose, from_lane, from_lane_xor
from rocke.lang._tracer import fail
from rocke.layout import Layout, Point, combine
from rocke.tile._addressing import require_workgroup
from rocke.tile._banks import swizzled
from rocke.tile._global import coalesced, store_tile
from rocke.tile._registers import Registers
from rocke.tile._rounds import per_thread, spanned, through_scratch
from rocke.tile._shared import Slot, wait
from rocke.tile._subspace import Subspace, plain
from rocke.tile._tile import Tile, require_tile
from rocke.tile._view import TensorView

_BARRIER_SHUFFLES = 8
"""About as many shuffles as cost the same as the barrier of a trip through shared memory."""


def convert_layout(tile: Tile, layout: Layout) -> Tile:
    """The same tile in another layout, which may have more axes to broadcast it along.

    It costs nothing where each thread has its elements already. Otherwise they go by shuffles, or
    through shared memory that the builder sets aside. All the threads must take part.
    """
    source = require_tile(tile, "convert_layout").layout
    if layout == source:
        return tile
    if not isinstance(layout, Layout) or layout.offset:
        fail(f"convert_layout takes a layout for registers, not {layout!r}")
    if not source.shape.items() <= layout.shape.items():
        fail(f"a tile of {dict(source.shape)} does not fit a layout of {dict(layout.shape)}")
    target = layout.onto(source.shape)
    (moved,) = convert(Registers.of([tile]), source, target).tiles(target)
    return Tile(layout, tuple(moved.spread(layout, min(tile.width, 1 << len(layout.register)))))


def relayout(tile: Tile, layout: Layout, scratch: Slot) -> tuple[Tile, Slot]:
    """The same tile in another layout, by way of a slot of shared memory that can hold it."""
    bases = (*layout.register, *layout.lane, *layout.wave)
    units = (axis for basis in bases for axis in basis if basis == Point(**{axis: 1}))
    fastest = next(units, next(iter(layout.shape)))
    shared = swizzled(
        layout.shape, fastest, tile.dtype, current_target(), reads=[layout], writes=[tile.layout]
    )
    (stored,) = wait(scratch.fill(tile, shared))
    return stored.read(layout), stored.release()


def store_coalesced(view: TensorView, tile: Tile, scratch: Slot) -> Slot:
    """`store_tile`, by way of shared memory so that each wave writes whole rows."""
    tile, scratch = relayout(tile, coalesced(tile.layout.shape, view), scratch)
    store_tile(view, tile)
    return scratch


def in_plain_layout(tiles: Sequence[Tile]) -> tuple[Layout, Registers]:
    """The tiles in the `plain` form of the first one's layout."""
    layout = plain(tiles[0].layout)
    require_workgroup(layout)
    return layout, Registers.of([convert_layout(tile, layout) for tile in tiles])


def convert(held: Registers, source: Layout, target: Layout) -> Registers:
    """`convert_layout`, between layouts whose shapes have the same axes in the same order."""
    if source == target:
        return held
    require_workgroup(source)
    require_workgroup(target)
    if shuffle := _plan_shuffle(source, target):
        words = sum(max(8, value.dtype.bits) for value in held.rows[0]) / 32
        through_memory = words * (held.count + len(target.elements)) / 2 + _BARRIER_SHUFFLES
        if words * shuffle.moves <= through_memory:
            return shuffle.apply(held)
    return through_scratch(held, source, target)


@frozen
class _Shuffle:
    """Where in its own wave each register of each thread finds its element.

    Attributes:
        sources: For each register of thread 0, the lane and the register.
        lanes: For each bit of a thread's number, the bits of those lanes that it flips.
        registers: Likewise, of those registers.
    """

    sources: tuple[tuple[int, int], ...]
    lanes: tuple[int, ...]
    registers: tuple[int, ...]

    @property
    def is_butterfly(self) -> bool:
        """Whether each register comes from a lane at a fixed XOR from the thread's own."""
        count = current_target().wave_size
        return all(flips == (1 << bit) % count for bit, flips in enumerate(self.lanes))

    @property
    def moves(self) -> int:
        """How many registers cross lanes."""
        stays = self.is_butterfly
        crossing = sum(bool(lane) or not stays for lane, _ in set(self.sources))
        return crossing * len(spanned(self.registers))

    def apply(self, held: Registers) -> Registers:
        """Each thread fetches every register that it may need, and keeps the right ones."""
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for index, (lane, _) in enumerate(self.sources):
            groups[lane].append(index)
        first: Value | int | None = None
        if not self.is_butterfly:
            first = per_thread(self.lanes) if any(self.lanes) else 0

        def fetched(lane: int, flips: int) -> Registers:
            part = held.take([self.sources[index][1] ^ flips for index in groups[lane]])
            if first is None:
                return part.map(lambda row: from_lane_xor(row, lane))
            return part.map(lambda row: from_lane(row, first ^ lane))

        parts = [fetched(lane, 0) for lane in groups]
        for flips in spanned(self.registers)[1:]:
            keep = functools.partial(choose, per_thread(self.registers) == flips)
            parts = [fetched(x, flips).map(keep, y) for x, y in zip(groups, parts, strict=True)]
        return Registers.joined(parts, [index for group in groups.values() for index in group])


@functools.lru_cache(maxsize=256)
def _plan_shuffle(source: Layout, target: Layout) -> _Shuffle | None:
    """None if some wave lacks an element that it is to have."""
    count = len(source.register)
    own, wave = Subspace(source.register), Subspace(source.register + source.lane)
    found = []
    for bit, (had, wanted) in enumerate(zip(source.lane, target.lane, strict=True)):
        if (register := own.solve(had ^ wanted)) is not None:
            found.append(1 << bit + count | register)
        elif (moved := wave.solve(wanted)) is not None:
            found.append(moved)
        else:
            return None
    others = (*(a ^ b for a, b in zip(source.wave, target.wave, strict=True)), *target.register)
    for basis in others:
        if (moved := wave.solve(basis)) is None:
            return None
        found.append(moved)

    threads, size = len(source.lane + source.wave), 1 << count
    within = [divmod(combine(found[threads:], x), size) for x in range(1 << len(target.register))]
    return _Shuffle(
        tuple((lane, at * size + x) for at in range(len(source.blocks)) for lane, x in within),
        tuple(index // size for index in found[:threads]),
        tuple(index % size for index in found[:threads]),
    )
