"""Passes data between the workgroups of a launch. The last to arrive does the work, and none waits.

A reduction's workspace has a counter for each group, and after those the partial results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rocke.ir import i1, i32
from rocke.lang import (
    Value,
    atomic,
    branch,
    const,
    emit,
    lane_id,
    load,
    loop,
    minimum,
    race_free,
    read_lane,
    store,
    thread_id,
    uniform,
    when,
    where,
)
from rocke.lang._scratch import begin_trip, end_writes, scratch_room
from rocke.lang._tracer import fail
from rocke.tile._global import load_tile, store_tile
from rocke.tile._partials import Combine, Partial, Tiles, combined, partials_of
from rocke.tile._tile import Tile
from rocke.tile._view import Size, TensorView, constant, narrow, wide

_ALIGNMENT = 256

_MOST_IN_FLIGHT, _REGISTERS_IN_FLIGHT = 4, 32
"""The most partial results that are loaded at once, and the registers that they may take."""


def arrive(counter: Value, parts: Size, part: Size | None = None) -> Value:
    """Count this workgroup in, and return whether it is the last of `parts` to arrive.

    `counter` is the address of an i32 that an earlier launch has cleared. Every thread of the team
    calls this, and all get the same answer. In the last workgroup, the loads, stores and atomics
    that follow come after those that any of the others made before it arrived.

    The waves learn the answer through 16 bytes of shared memory. If the kernel has none left, they
    need `part`, a number from 0 that no other arrival at this counter has: the last to arrive
    leaves its complement in the counter, and each wave looks there.
    """
    counter = race_free(counter)
    mark = None if part is None or scratch_room() else ~narrow(part)
    answer = begin_trip(i32.bytes) if mark is None else None

    def as_the_last() -> None:
        if mark is not None:
            atomic("exchange", counter, mark)
            emit("store_wait")
        emit("device_fence", order="acquire")

    def for_the_workgroup() -> None:
        emit("device_fence", order="release")
        emit("store_wait")  # for the write-back, which LLVM may take to need none
        is_last = atomic("add", counter, const(1, i32)) == narrow(parts) - 1
        when(is_last, as_the_last)
        if answer is not None:
            store(answer, is_last.to(i32))

    emit("store_wait")
    _meet()
    when(thread_id() == 0, for_the_workgroup)
    _meet()
    if mark is None:
        assert answer is not None
        return uniform(load(answer, i32)) != 0
    zero = const(0, i32)  # The count never passes `parts`, so this minimum only reads it.
    seen = branch(lane_id() == 0, lambda: atomic("min", counter, narrow(parts)), lambda: zero)
    return uniform(read_lane(seen, zero)) == mark


def _meet() -> None:
    """A `barrier` that also holds where some waves run ahead of the others."""
    emit("global_fence", order="release")
    end_writes()
    emit("global_fence", order="acquire")


def reduce_across_workgroups(
    tiles: Sequence[Tile],
    combine: Combine,
    *,
    workspace: Value,
    group: Size,
    groups: Size,
    part: Size,
    parts: Size,
    slot: Callable[[Value], Size] | None = None,
    slots: Size | None = None,
) -> tuple[Tiles, Value]:
    """Fold the tiles of the `parts` workgroups of a group, and return `(total, is_last)`.

    Each leaves its tiles in the workspace, and arrives. The last to do so reads them all, and folds
    them with `combine(tuple, tuple)` in the order of `part`, so that the bits are the same on every
    run. Only that one has the total: use it under `when(is_last, ...)` or `branch`, where barriers
    are allowed. A group of one part touches no memory.

    Every thread of the team calls this, with the same numbers. A group is reduced once in a launch.

    Args:
        workspace: The memory that `rocke.family.reduction_workspace` sizes and prepares.
        group, groups: Which result this is, and the count that `reduction_workspace` was given.
        part, parts: Which of the group's partial results this is, and how many it has.
        slot, slots: Where groups differ in `parts`: a function from a part of this group to a place
            that no other part of the launch has, and the count of places. By default they are
            `group * parts + part` and `groups * parts`.
    """
    partials, own = partials_of(tiles), tuple(tiles)
    if (slot is None) != (slots is None):
        fail("give both `slot` and `slots`, or neither")
    if (known := constant(parts)) is not None and known < 1:
        fail(f"a group has at least one part, not {known}")
    if known == 1:
        return own, const(True, i1)
    count = wide(groups) * wide(parts) if slots is None else wide(slots)
    first = race_free(workspace) + counter_bytes(wide(groups))

    def views(part: Value) -> list[TensorView]:
        place = wide(slot(part)) if slot else wide(group) * wide(parts) + wide(part)
        base, is_inside = first + place * partials[-1].end, (place >= 0) & (place < count)
        return [_view(partial, base).when(is_inside) for partial in partials]

    def read(part: Value) -> Tiles:
        pairs = zip(partials, views(part), strict=True)
        return tuple(partial.restored(load_tile(view, partial.layout)) for partial, view in pairs)

    def fold() -> Tiles:
        stop, at_once = narrow(minimum(wide(parts), count)), _parts_in_flight(partials, known)

        def step(part: Value, total: Tiles) -> Tiles:
            # Past the end, it reads the last part again, so that `combine` sees only real values.
            # It drops the result by a select, as LLVM would sink the loads into a branch.
            later = [minimum(part + ahead, stop - 1) for ahead in range(1, at_once)]
            for ahead, tiles in enumerate([read(each) for each in (part, *later)]):
                more = combined(partials, combine, total, tiles)
                total = _chosen(partials, part + ahead < stop, more, total) if ahead else more
            return total

        return loop(stop, step, read(const(0, i32)), start=1, step=at_once)

    def with_the_others() -> tuple[Tiles, Value]:
        for partial, view in zip(partials, views(narrow(part)), strict=True):
            store_tile(view, partial.stored())
        is_last = arrive(workspace + wide(group) * i32.bytes, parts, part)
        return branch(is_last, fold, lambda: own), is_last

    has_counter = (wide(group) >= 0) & (wide(group) < wide(groups))
    is_shared = has_counter & (narrow(parts) > 1)
    return branch(is_shared, with_the_others, lambda: (own, narrow(parts) == 1))


def _parts_in_flight(partials: Sequence[Partial], parts: int | None) -> int:
    """How many partial results the last workgroup loads before it waits for the first of them."""
    registers = sum(len(x.layout.elements) * -(-x.dtype.bytes // 4) for x in partials)
    most = min(_MOST_IN_FLIGHT, parts - 1) if parts else _MOST_IN_FLIGHT
    return max(min(_REGISTERS_IN_FLIGHT // registers, most), 1)


def _chosen(partials: Sequence[Partial], condition: Value, first: Tiles, second: Tiles) -> Tiles:
    triples = zip(partials, first, second, strict=True)
    return tuple(partial.conformed(where(condition, a, b)) for partial, a, b in triples)


def _view(partial: Partial, base: Value) -> TensorView:
    unchecked = dict.fromkeys(partial.strides)
    return TensorView(
        base + partial.start, partial.dtype, unchecked, partial.strides, "item", partial.width, True
    )


def counter_bytes(groups: Any) -> Any:
    """For a number, a term on the host, or a value in a kernel."""
    return (groups * i32.bytes + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
