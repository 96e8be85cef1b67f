"""Moves tiles between any two layouts through the builder's scratch memory, in rounds.

The elements are renumbered linearly as an `offset` in a `page`. A page fits the scratch memory, and
each round moves as many pages as do. As far as a page's size allows, a register is in the same page
for every thread. Where it is not, the threads take turns.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rocke.ir import Scalar, Vector, i1, i8, i32
from rocke.lang import Value, const, current_target, lane_id, load, store, wave_id, when, where
from rocke.lang._scratch import begin_trip, end_writes, scratch_room
from rocke.layout import Layout, Point
from rocke.target import Target
from rocke.tile._addressing import MAX_ACCESS_BYTES, PerThread, Run, linear, run_bits, runs
from rocke.tile._banks import swizzled
from rocke.tile._registers import Registers
from rocke.tile._subspace import Subspace, independent
from rocke.tile._tile import Tile, assemble, gather


def spanned(bases: Sequence[int]) -> list[int]:
    """Every XOR of these numbers, from 0 up."""
    found = {0}
    for basis in bases:
        found |= {number ^ basis for number in found}
    return sorted(found)


def per_thread(bases: Sequence[int]) -> Value:
    """The XOR of the bases at the set bits of the thread's number."""
    lanes = current_target().wave_size.bit_length() - 1
    total = const(0, i32)
    for index, part in ((lane_id, bases[:lanes]), (wave_id, bases[lanes:])):
        if any(part):
            total ^= linear(index(), part)
    return total


def through_scratch(held: Registers, source: Layout, target: Layout) -> Registers:
    room = max(MAX_ACCESS_BYTES, scratch_room())
    transfers = [_Transfer(chunks, source, target, room) for chunks in held.columns]
    rounds: list[list[tuple[_Transfer, int, int]]] = []
    used = room
    for transfer in sorted(transfers, key=lambda transfer: -transfer.page_bytes):
        for page in range(transfer.pages):
            if used + transfer.page_bytes > room:
                rounds.append([])
                used = 0
            rounds[-1].append((transfer, page, used))
            used += transfer.page_bytes
    for pages in rounds:
        base = begin_trip(sum(transfer.page_bytes for transfer, _, _ in pages))
        for transfer, page, start in pages:
            transfer.write(page, base + start)
        end_writes()
        for transfer, page, start in pages:
            transfer.read(page, base + start)
    return Registers.of([transfer.result() for transfer in transfers])


@functools.lru_cache(maxsize=256)
def _plan(
    source: Layout, target: Layout, dtype: Scalar, room: int, gpu: Target
) -> tuple[Layout, Layout, Layout]:
    """Both layouts in terms of pages and offsets, and that of a page in shared memory."""
    threads = (*target.lane, *source.lane, *target.wave, *source.wave)
    vectors = _vector_bases(source, target, dtype)
    bases = independent((*vectors, *threads, *target.register, *source.register))
    bits = min(len(bases), (room // dtype.bytes).bit_length() - 1)
    shape = {"page": len(source.blocks) << len(bases) - bits, "offset": 1 << bits}
    space = Subspace(bases)

    def renumbered(basis: Point) -> Point:
        page, offset = divmod(space.solve(basis) or 0, 1 << bits)
        return Point(page=page, offset=offset)

    writes, reads = (
        Layout(shape, map(renumbered, x.register), map(renumbered, x.lane), map(renumbered, x.wave))
        for x in (source, target)
    )
    written, read = writes.onto(["offset"]), reads.onto(["offset"])
    shared = swizzled(read.shape, "offset", dtype, gpu, reads=[read], writes=[written])
    return writes, reads, shared


def _vector_bases(source: Layout, target: Layout, dtype: Scalar) -> list[Point]:
    """The lowest bits of an offset, which one side or both access as vectors.

    A side with no such vectors reaches all the banks only if its lanes count through these bits.
    """
    options = [
        independent(basis for basis in own.register if basis in other)
        for own, other in ((target, source.register), (target, source.lane), (source, target.lane))
    ]
    word, widest = (max(1, size // dtype.bytes).bit_length() - 1 for size in (4, MAX_ACCESS_BYTES))
    chosen = (options[0] or max(options, key=len))[:widest]
    return independent((*chosen, *target.register))[: max(word, len(chosen))]


class _Side:
    """The accesses of the writers, or of the readers."""

    def __init__(self, held: Layout, shared: Layout, dtype: Scalar) -> None:
        def position(point: Point) -> int:
            return shared.offset_of(point) + point["page"] * shared.size

        limit = min(shared.size, MAX_ACCESS_BYTES // dtype.bytes)
        self.runs = runs(held, run_bits(held, position, limit))
        self._held, self._bytes = held, dtype.bytes
        self._offsets = PerThread(held, shared.offset_of)
        self._turns = [basis["page"] for basis in held.lane + held.wave]
        self._by_page: defaultdict[int, list[Run]] = defaultdict(list)
        for run in self.runs:
            self._by_page[held.elements[run[0]]["page"]].append(run)

    def accesses(self, page: int, base: Value) -> Iterator[tuple[Value | None, dict[Run, Value]]]:
        """The addresses of runs, and in which threads those lie in the page, if not in all."""
        start = functools.cache(lambda own: base + own * self._bytes)
        for turn in spanned(self._turns):
            addresses = {}
            for run in self._by_page[page ^ turn]:
                own, common = self._offsets.split(self._held.elements[run[0]])
                addresses[run] = start(own) + common * self._bytes
            if addresses:
                yield per_thread(self._turns) == turn if any(self._turns) else None, addresses


class _Transfer:
    """One tile on its way."""

    def __init__(self, chunks: Sequence[Value], source: Layout, target: Layout, room: int) -> None:
        self._dtype, self._target = chunks[0].dtype, target
        self._stored = stored = i8 if self._dtype == i1 else self._dtype
        self._chunks = [chunk.to(stored) for chunk in chunks]
        writes, reads, shared = _plan(source, target, stored, room, current_target())
        self._writers, self._readers = _Side(writes, shared, stored), _Side(reads, shared, stored)
        self._arrived: dict[Run, Value] = {}
        self.pages, self.page_bytes = writes.shape["page"], shared.size * stored.bytes

    def write(self, page: int, base: Value) -> None:
        def store_all(addresses: dict[Run, Value]) -> None:
            for run, address in addresses.items():
                store(address, gather(self._chunks, run), align=len(run) * self._stored.bytes)

        for is_in_page, addresses in self._writers.accesses(page, base):
            if is_in_page is None:
                store_all(addresses)
            else:
                when(is_in_page, functools.partial(store_all, addresses))

    def read(self, page: int, base: Value) -> None:
        for is_in_page, addresses in self._readers.accesses(page, base):
            for run, address in addresses.items():
                type = Vector(self._stored, len(run))
                value = load(address, type, align=type.bits // 8)
                if run in self._arrived:
                    value = where(is_in_page, value, self._arrived[run])
                self._arrived[run] = value

    def result(self) -> Tile:
        all_runs = self._readers.runs
        return assemble(self._target, all_runs, [self._arrived[x] for x in all_runs]).to(
            self._dtype
        )
