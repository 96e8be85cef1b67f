"""The shared memory through which waves exchange elements, with no slot from the author.

A *trip* writes its place, meets at a barrier, and reads. That barrier also ends the reads of every
earlier trip but the last. So a trip needs no barrier before it if its place is apart from those of
the trips that can come just before it. A small trip that can follow itself, in a loop, alternates
between the halves of its place. Places are chosen once the whole kernel is known.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from attrs import evolve

from rocke._errors import CapacityError
from rocke.ir import KernelDef, Op, Region, SSAValue, i32, shared_ptr
from rocke.ir._nodes import walk
from rocke.lang._footprint import APART
from rocke.lang._tracer import Tracer, here, tracer
from rocke.lang._value import Value

_TRIP, _MEET = "scratch_trip", "scratch_meet"
_MOST_BYTES = 16 * 1024
_SMALL_BYTES = 1024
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
    if not (trips := [op for op in kernel.walk() if op.name in (_TRIP, _MEET)]):
        return kernel
    trips = [op for op in trips if op.name == _TRIP]
    before: defaultdict[Op, set[Op]] = defaultdict(set)
    _follow(kernel.ops, set(), before, 0)
    placing = _Placing(trips, before, _room(traced), kernel.threads)
    if not trips:
        return evolve(kernel, ops=tuple(placing.rewrite(kernel.ops, {}, 0)))
    size = max(place.stop for place in placing.places.values())
    first = next(
        at for at, op in enumerate(kernel.ops) if any(x.name in (_TRIP, _MEET) for x in walk([op]))
    )
    allocation = Op("shared_alloc", (), (placing.base,), {"bytes": size, "align": _ALIGN})
    zero = _constant(0)
    halves = dict.fromkeys(placing.alternating, zero.results[0])
    *_, apart = 0, *(op.integer("barriers") for op in kernel.ops[:first] if op.name == APART)
    rest = placing.rewrite(kernel.ops[first:], halves, apart)
    kernel = evolve(kernel, ops=(*kernel.ops[:first], allocation, zero, *rest))
    if kernel.shared_bytes > (cap := traced.target.shared_bytes):
        largest = max(trips, key=lambda trip: trip.integer("bytes"))
        raise CapacityError(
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
        elif op.name in ("barrier", "team_barrier", "cluster_barrier") and not apart:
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


def _constant(value: int) -> Op:
    return Op("const", (), (SSAValue(i32),), {"value": value})


class _Placing:
    """Gives each trip the first place that is apart from its neighbours', if there is room."""

    def __init__(
        self, trips: Sequence[Op], before: defaultdict[Op, set[Op]], room: int, threads: int
    ) -> None:
        self.base, self._before, self._threads = SSAValue(shared_ptr), before, threads
        small = min(_SMALL_BYTES, room // 2)
        self.alternating = [x for x in trips if x in before[x] and x.integer("bytes") <= small]
        self.places: dict[Op, range] = {}
        for trip in trips:
            size = trip.integer("bytes") * (2 if trip in self.alternating else 1)
            taken = [at for x, at in self.places.items() if x in before[trip] or trip in before[x]]
            options = (range(at, at + size) for at in sorted({0, *(place.stop for place in taken)}))
            free = (x for x in options if x.stop <= room and not any(_overlap(x, y) for y in taken))
            self.places[trip] = next(free, range(size))

    def rewrite(self, block: Sequence[Op], halves: dict[Op, SSAValue], apart: int) -> Iterator[Op]:
        """`halves` has the offset that each alternating trip takes next, and is kept up to date."""
        for op in block:
            apart = op.integer("barriers") if op.name == APART else apart
            if op.name == _TRIP:
                yield from self._begin(op, halves, apart)
            elif op.name == _MEET:
                yield from self._barriers(op, apart)
            else:
                yield self._control(op, halves, apart) if op.regions else op

    def _begin(self, trip: Op, halves: dict[Op, SSAValue], apart: int) -> Iterator[Op]:
        place, base = self.places[trip], self.base
        others = (x for x in self._before[trip] if x is not trip or trip not in halves)
        if any(_overlap(place, self.places[other]) for other in others):
            yield from self._barriers(trip, apart)
        if trip in halves:
            half, base, halves[trip] = halves[trip], SSAValue(shared_ptr), SSAValue(i32)
            yield Op("offset", (self.base, half), (base,), location=trip.location)
            yield (size := _constant(len(place) // 2))
            yield Op("xor", (half, *size.results), (halves[trip],), location=trip.location)
        yield (start := _constant(place.start))
        yield Op("offset", (base, *start.results), trip.results, location=trip.location)

    def _barriers(self, op: Op, apart: int) -> Iterator[Op]:
        for _ in range(1 + apart):
            if (team := op.integer("threads")) == self._threads:
                yield Op("barrier", location=op.location)
            else:
                yield Op("team_barrier", attributes={"threads": team}, location=op.location)

    def _control(self, op: Op, halves: dict[Op, SSAValue], apart: int) -> Op:
        """The offsets of the alternating trips inside it become part of its state."""
        inside, is_loop = [x for x in halves if x in walk([op])], op.name != "if"
        regions = []
        for region in op.regions:
            own = {trip: SSAValue(i32) if is_loop else halves[trip] for trip in inside}
            arguments = (*region.arguments, *(own.values() if is_loop else ()))
            *body, end = self.rewrite(region.ops, own, apart)
            end = evolve(end, operands=(*end.operands, *own.values()))
            regions.append(Region(arguments, (*body, end)))
        operands = (*op.operands, *(halves[trip] for trip in inside if is_loop))
        halves.update((trip, SSAValue(i32)) for trip in inside)
        results = (*op.results, *(halves[trip] for trip in inside))
        return evolve(op, operands=operands, results=results, regions=tuple(regions))
