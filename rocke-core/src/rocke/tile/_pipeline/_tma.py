"""The buffers that a producer fills by TMA, and both sides of the protocol on them.

Each stage has two mbarriers: *full* ends a phase when its tiles have landed, and *free* when every
consumer has released them. Each side keeps its own position, from one work tile into the next.

Under a multicast, a producer also writes its peers' stages. So each *free* counts the consumers of
all those peers, and each *full* still counts the bytes of its own whole stage, whoever sends them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from rocke.ir import Op, i32, shared_ptr
from rocke.ir._nodes import walk
from rocke.lang import Value, cluster_rank, const, emit, loop, minimum, read_lane, where
from rocke.lang._footprint import Footprint
from rocke.lang._tracer import fail, here, tracer
from rocke.layout import Point
from rocke.tile._banks import panels
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._partition import in_producer, read_variable, write_variable
from rocke.tile._pipeline._sources import Place, Steps
from rocke.tile._shared import SharedTile, settled
from rocke.tile._view import MappedView, TensorView, constant, origin_of

MBARRIER_BYTES = 8


class Position(NamedTuple):
    """The next stage, and the parity of its phase."""

    stage: Value
    parity: Value


class TmaBuffers:
    """The stages of some loads that arrive together.

    Attributes:
        asked: How many tiles the consumers have waited for, counted from the present step's first.
        peers: For each rank, those with which it shares any of these loads, itself among them.
    """

    def __init__(self, loads: Mapping[str, Load], base: Value, mbarriers: Value) -> None:
        self.loads, self._base, self._mbarriers = loads, base, mbarriers
        self.name, self.load = next(iter(loads.items()))
        self.asked, self.peers = 0, _peers(loads)
        self._variables = [f"{self.name} {part}" for part in Position._fields]
        self._stage_bytes = sum(load.tile_bytes for load in loads.values())
        self._held: list[tuple[Value, list[SharedTile]]] = []

    def initialize(self, consumer_waves: int) -> None:
        for stage in range(self.load.stages):
            emit("signal_init", self._full(stage), count=1)
            emit("signal_init", self._free(stage), count=consumer_waves * len(self.peers[0]))

    def resume(self) -> Position:
        """Where this side stopped last."""
        return Position(*map(read_variable, self._variables))

    def suspend(self, position: Position) -> None:
        for name, value in zip(self._variables, position, strict=True):
            write_variable(name, value)

    # The producer's side.

    def send(self, position: Position, steps: Steps, step: Value) -> Position:
        """Fills the next stages with a step's tiles, once they are free."""
        for part in range(self.load.slices):
            sources = [_in_map(name, steps, step, part) for name in self.loads]
            full = self._full(position.stage)
            emit("signal_wait", self._free(position.stage), position.parity ^ 1)
            emit("signal_announce", full, bytes=self._stage_bytes)
            for (load, address), source in zip(self._places(position), sources, strict=True):
                _copy(load, source, address, full)
            position = self._after(position)
        return position

    # The consumers' side.

    def open(self) -> None:
        self._position, self.asked = self.resume(), 0

    @property
    def counts(self) -> tuple[int, int]:
        """How many tiles are held, and how many have been waited for."""
        return len(self._held), self.asked

    def save(self) -> Any:
        """What a loop has to carry."""
        return self._position, tuple(self._held)

    def restore(self, saved: Any) -> None:
        self._position, self._held = saved[0], list(saved[1])

    def wait(self) -> dict[str, SharedTile]:
        if len(self._held) == self.load.stages:
            fail(f"all the stages of {self.name!r} are held, so no tile can come; release one")
        emit("signal_wait", self._full(self._position.stage), self._position.parity)
        tiles = [
            SharedTile(address, load.tile_bytes, load.in_shared_memory, load.dtype, True, settled())
            for load, address in self._places(self._position)
        ]
        self._held.append((self._position.stage, tiles))
        self._position, self.asked = self._after(self._position), self.asked + 1
        return dict(zip(self.loads, tiles, strict=True))

    def release(self) -> None:
        if not self._held:
            fail(f"no tile of {self.name!r} is held; wait for one first")
        stage, tiles = self._held.pop(0)
        for tile in tiles:
            tile.release()
        # Without this, the next copy can overtake a read that the thread has only issued.
        latest = reversed(tracer().blocks[-1])
        unfenced = itertools.takewhile(lambda op: op.name != "tensor_copy_fence", latest)
        if any(map(_reads_shared_memory, walk(list(unfenced)))):
            emit("tensor_copy_fence")
        if len(self.peers[0]) == 1:
            emit("signal_arrive", self._free(stage))
            return
        for peer in zip(*self.peers, strict=True):
            emit("signal_arrive_at", self._free(stage), _by_rank(peer))

    def close(self) -> None:
        while self._held:
            self.release()
        self.suspend(self._position)

    def _full(self, stage: Value | int) -> Value:
        return self._mbarriers + stage * MBARRIER_BYTES

    def _free(self, stage: Value | int) -> Value:
        return self._full(stage) + self.load.stages * MBARRIER_BYTES

    def _after(self, position: Position) -> Position:
        stage = where(position.stage == self.load.stages - 1, 0, position.stage + 1)
        return Position(stage, position.parity ^ (stage == 0).to(i32))

    def _places(self, position: Position) -> list[tuple[Load, Value]]:
        starts = itertools.accumulate((x.tile_bytes for x in self.loads.values()), initial=0)
        base = self._base + position.stage * self._stage_bytes
        return [(x, base + start) for x, start in zip(self.loads.values(), starts, strict=False)]


def produce(every: Sequence[TmaBuffers], steps: Steps) -> None:
    """Has the producer send all the tiles of these steps."""
    prompt, late = ([x for x in every if x.load.late == is_late] for is_late in (False, True))

    def send(start: Value | int, stop: Value, *lags: tuple[Sequence[TmaBuffers], int]) -> None:
        def one(step: Value, before: dict[TmaBuffers, Position]) -> dict[TmaBuffers, Position]:
            return {x: x.send(before[x], steps, step - lag) for some, lag in lags for x in some}

        own = {x: positions[x] for some, _ in lags for x in some}
        is_once = (constant(start), constant(stop)) == (0, 1)
        positions.update(one(const(0, i32), own) if is_once else loop(stop, one, own, start=start))

    def send_all(count: Value) -> None:
        if not (prompt and late):
            send(0, count, (every, 0))
            return
        lead = minimum(count, 1)
        send(0, lead, (prompt, 0))
        send(lead, count, (prompt, 0), (late, 1))
        send(count - lead, count, (late, 0))

    # Both passes take the same tiles, so the producer need not know of a second until it is due.
    first_pass, steps.first_pass = steps.first_pass, None
    for count in (steps.count, first_pass):
        if count is not None:
            with in_producer():
                positions = {buffers: buffers.resume() for buffers in every}
                send_all(count)
                for buffers, position in positions.items():
                    buffers.suspend(position)
    steps.first_pass = first_pass


def _peers(loads: Mapping[str, Load]) -> list[list[int]]:
    ranks, shared = range(tracer().cluster), {x: y for x, y in loads.items() if y.sharers > 1}
    for name, load in shared.items():
        if (count := load.sharers * len(load.multicast)) != len(ranks):
            fail(f"the load {name!r} is multicast among {count} ranks; build with cluster={count}")
    peers = [sorted({x}.union(*(_group(y, x) for y in shared.values()))) for x in ranks]
    if len({*map(len, peers)}) > 1:
        fail(f"the loads {list(shared)} give some ranks more peers; do not put them together")
    return peers


def _group(load: Load, rank: int) -> Sequence[int]:
    return next(group for group in load.multicast if rank in group)


def _by_rank(numbers: Sequence[int]) -> Value:
    """This workgroup's, of one number for each rank."""
    own = const(numbers[0], i32)
    for rank, number in enumerate(numbers):
        own = own if number == numbers[0] else where(cluster_rank() == rank, number, own)
    return own


def _in_map(name: str, steps: Steps, step: Value, part: int) -> MappedView:
    found = steps.find(name, Place(step, exists=True), part)
    mapped = found.mapped if isinstance(found, TensorView) else found
    if not isinstance(mapped, MappedView):
        fail(f"the load {name!r} goes by TMA, so its views need a tensor map")
    if isinstance(found, TensorView):
        tracer().by_tma.append((Footprint(origin_of(found), writes=False), here()))
    return mapped


def _copy(load: Load, source: MappedView, address: Value, full: Value) -> None:
    assert load.target.tensor_copy
    layout = panels(load.shape, load.fastest, load.dtype, load.target.tensor_copy)
    (along, width), (across, height) = load.box.items()
    if (fastest := next(iter(source.origin))) != along:
        fail(f"the load's fastest axis is {along!r}, but its tensor map's is {fastest!r}")
    each = load.shape[across] // load.parts // load.sharers
    rows, columns = range(0, each, height), range(0, load.shape[along], width)

    def offset(row: int, column: int) -> int:
        return layout.offset_of(Point(**{across: row, along: column})) * load.dtype.bytes

    if load.sharers > 1:
        groups = [_group(load, rank) for rank in range(tracer().cluster)]
        firsts = [group.index(rank) * each for rank, group in enumerate(groups)]
        receivers = _by_rank([sum(1 << rank for rank in group) for group in groups])
        share = source.moved({across: _by_rank(firsts)})
        for row, column in itertools.product(rows, columns):
            to = address + _by_rank([offset(first + row, column) for first in firsts])
            share.moved({across: row, along: column}).emit("multicast", to, full, receivers)
        return
    for part in range(load.parts):
        own = source if load.parts == 1 else _in_lane(source, part)
        for row, column in itertools.product(rows, columns):
            to = address + offset(part * each + row, column)
            own.moved({across: row, along: column}).emit("copy", to, full)


def _in_lane(source: MappedView, lane: int) -> MappedView:
    origin = {
        axis: read_lane(at, const(lane, i32)) if isinstance(at, Value) else at
        for axis, at in source.origin.items()
    }
    return evolve(source, origin=origin)


def _reads_shared_memory(op: Op) -> bool:
    declared = tracer().ops.get(op.name)
    is_read = declared is not None and declared.effect == "read"
    return is_read and any(operand.type == shared_ptr for operand in op.operands)
