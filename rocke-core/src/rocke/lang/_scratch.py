"""The shared memory through which waves exchange elements, with no slot from the author.

A *trip* writes its place, meets at a barrier, and reads. That barrier also ends the reads of every
earlier trip but the last. So a trip needs no barrier before it if its place is apart from those of
the trips that can come just before it. Places are chosen once the whole kernel is known.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from attrs import evolve

from rocke._errors import IRError
from rocke.ir import KernelDef, Op, Region, SSAValue, i32, shared_ptr
from rocke.ir._nodes import walk
from rocke.lang._footprint import APART
from rocke.lang._tracer import Tracer, here, tracer
from rocke.lang._value import Value

_TRIP, _MEET = "scratch_trip", "scratch_meet"
_MOST_BYTES = 16 * 1024
_ALIGN = 16


def scratch_room() -> int:
    """The bytes that one trip may take, beside what the kernel has allocated so far."""
    return _room(tracer())


def begin_trip(size: int) -> Value:
    """The address of `size` bytes, which the team may write until `end_writes` and then read."""
    active, address = tracer(), SSAValue(shared_ptr)
    attributes = {"bytes": size + -size % _ALIGN, "threads": active.team}
    active.blocks[-1].append(Op(_TRIP, (), (address,), attributes, (), here()))
    return Value(address)


def end_writes() -> None:
    tracer().note(_MEET, threads=tracer().team)


def _room(traced: Tracer) -> int:
    return min(_MOST_BYTES, (traced.target.shared_bytes - traced.shared_bytes) // _ALIGN * _ALIGN)


def place_scratch(kernel: KernelDef, traced: Tracer) -> KernelDef:
    """The kernel with one more allocation, and with addresses and barriers for its trips."""
    if not (trips := [op for op in kernel.walk() if op.name == _TRIP]):
        return kernel
    before: defaultdict[Op, set[Op]] = defaultdict(set)
    _follow(kernel.ops, set(), before, 0)
    places = _places(trips, before, _room(traced))
    size, base = max(place.stop for place in places.values()), SSAValue(shared_ptr)

    def barriers(op: Op, apart: int) -> Iterator[Op]:
        for _ in range(1 + apart):
            if (team := op.integer("threads")) == kernel.threads:
                yield Op("barrier", location=op.location)
            else:
                yield Op("team_barrier", attributes={"threads": team}, location=op.location)

    def rewrite(block: Sequence[Op], apart: int) -> Iterator[Op]:
        for op in block:
            apart = op.integer("barriers") if op.name == APART else apart
            if op.name == _TRIP:
                if any(_overlap(places[op], places[other]) for other in before[op]):
                    yield from barriers(op, apart)
                start = SSAValue(i32)
                yield Op("const", (), (start,), {"value": places[op].start}, (), op.location)
                yield Op("offset", (base, start), op.results, location=op.location)
            elif op.name == _MEET:
                yield from barriers(op, apart)
            elif op.regions:
                regions = (Region(r.arguments, tuple(rewrite(r.ops, apart))) for r in op.regions)
                yield evolve(op, regions=tuple(regions))
            else:
                yield op

    first = next(at for at, op in enumerate(kernel.ops) if trips[0] in walk([op]))
    allocation = Op("shared_alloc", (), (base,), {"bytes": size, "align": _ALIGN})
    ops = (*kernel.ops[:first], allocation, *kernel.ops[first:])
    kernel = evolve(kernel, ops=tuple(rewrite(ops, 0)))
    if kernel.shared_bytes > (cap := traced.target.shared_bytes):
        largest = max(trips, key=lambda trip: trip.integer("bytes"))
        raise IRError(
            f"{largest.location}: LDS budget {kernel.shared_bytes} > {cap} cap on "
            f"{traced.target.name}, with {size} bytes for this exchange between waves; allocate "
            "less, or allocate before the exchange, which then takes only what is left"
        )
    return kernel


def _follow(
    block: Sequence[Op], reading: set[Op], before: defaultdict[Op, set[Op]], apart: int
) -> set[Op]:
    """Notes which trips may still be read as each one begins, and gives those after the block."""
    for op in block:
        if op.name == APART:
            apart = op.integer("barriers")
        elif op.name == _TRIP:
            before[op] |= reading
            reading = {op}
        elif op.name in ("barrier", "team_barrier") and not apart:
            reading = set()
        elif op.name == "if":
            reading = set().union(*(_follow(arm.ops, reading, before, apart) for arm in op.regions))
        elif op.regions:
            last = reading
            for region in op.regions * 2:  # The second time stands for all later iterations.
                last = _follow(region.ops, last, before, apart)
                reading = reading | last
    return reading


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _places(trips: Sequence[Op], before: defaultdict[Op, set[Op]], room: int) -> dict[Op, range]:
    """For each trip, the first place that is apart from its neighbours', if there is room."""
    places: dict[Op, range] = {}
    for trip in trips:
        size = trip.integer("bytes")
        taken = [
            at for other, at in places.items() if other in before[trip] or trip in before[other]
        ]
        options = (range(at, at + size) for at in sorted({0, *(place.stop for place in taken)}))
        free = (x for x in options if x.stop <= room and not any(_overlap(x, y) for y in taken))
        places[trip] = next(free, range(size))
    return places
