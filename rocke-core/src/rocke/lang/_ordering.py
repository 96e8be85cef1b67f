"""Derives the barriers between a workgroup's accesses to global memory.

Two accesses *conflict* if one of them writes, and two threads may meet at an element. They cannot
if each element has the same one thread in both: the tiles have one layout with no copies, and lie
on one grid of the same view.

Two parameters are taken to be apart, or else to be one tensor that is worked on in place. So their
tiles conflict only if one is read and one is written, and they have the same shape.

Two accesses of single threads never conflict: their author orders them, with `barrier`.
Nor do two atomics.

A barrier goes before the later access, or before the outermost loop or branch that parts the two.
None can go in a branch that only some threads take. There, a conflict between two tiles of one
parameter that are spread over the waves is an error.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from attrs import evolve, frozen

from rocke._errors import IRError
from rocke.ir import KernelDef, Location, Op, Region, SSAValue, Token
from rocke.ir._dataflow import Dataflow, modulo
from rocke.ir._nodes import LOOPS, walk
from rocke.ir._ops import BARRIER_QUEUE
from rocke.lang._footprint import ACCESS, APART, INDEPENDENT, NOTES, TOGETHER, Footprint
from rocke.lang._tracer import Tracer

_WAITS = {"wait", "team_wait"}
_MEETINGS = {TOGETHER, *_WAITS, "barrier", "team_barrier", "cluster_barrier"}
"""Ops that show which threads run a block together."""

_NO_ROOM = (
    "this access may meet an earlier one of another wave, and no barrier can go under a branch or "
    "a loop that depends on the thread; move one of them out of it, or pass the pointer through "
    "race_free if they cannot meet"
)


@frozen(cache_hash=True)
class _Access:
    """A footprint, in terms that can be compared. None is equal to nothing.

    Attributes:
        tensors: The parameters that it may reach.
        kind: Equal for tiles that would be one, if their parameters were.
        owners: Equal for such tiles if each element has the same one thread in both.
        strides: Those that are constants, which must then agree too.
        place: As `owners`, for tiles of one parameter.
        depth: How many of the enclosing loops change `place`.
    """

    tensors: frozenset[SSAValue]
    writes: bool
    queue: str | None = None
    is_atomic: bool = False
    is_tile: bool = False
    is_spread: bool = False
    kind: Hashable = None
    owners: Hashable = None
    strides: frozenset[tuple[str, int]] = frozenset()
    place: Hashable = None
    depth: int = 0

    def conflicts_with(self, other: _Access) -> bool:
        if not (self.writes or other.writes) or not (self.is_tile or other.is_tile):
            return False
        if self.is_atomic and other.is_atomic:
            return False
        if self.tensors & other.tensors:
            return self.place is None or self.place != other.place
        if self.kind is None or self.kind != other.kind or self.writes == other.writes:
            return False
        strides = self.strides | other.strides
        return (
            self.owners is None or self.owners != other.owners or len(dict(strides)) < len(strides)
        )

    def races_across_waves(self, other: _Access) -> bool:
        """Whether they conflict, and neither can be meant for one wave alone."""
        are_spread = self.is_spread and other.is_spread
        return are_spread and bool(self.tensors & other.tensors) and self.conflicts_with(other)

    def seen_from_next_iteration(self, depth: int) -> _Access:
        """In place, no input is read after its output has been written."""
        place = self.place if self.depth < depth else None
        return evolve(self, place=place, kind=None if self.writes else self.kind)


_Accesses = frozenset[_Access]


@frozen
class _Context:
    """Where an op stands.

    Attributes:
        team: How many threads can meet at a barrier there. It is 0 under a divergent branch.
        apart: By how many barriers some waves may run ahead.
        depth: How many loops enclose it.
    """

    team: int
    apart: int = 0
    depth: int = 0


class _Step(NamedTuple):
    """An op, the accesses in it, and those of them that no barrier in it follows."""

    op: Op
    context: _Context
    accesses: _Accesses = frozenset()
    last: _Accesses = frozenset()


def order_accesses(kernel: KernelDef, traced: Tracer) -> KernelDef:
    """The kernel with barriers in place of the tracer's notes."""
    ordering = _Ordering(kernel, traced)
    ops, accesses, _ = ordering.block(kernel.ops, _Context(kernel.threads))
    ordering.require_constant_sources(accesses)
    _require_free_turns(ops)
    return evolve(kernel, ops=ops)


def _require_free_turns(ops: Sequence[Op]) -> None:
    """A warpgroup that waited for the others in its turn would wait for ever."""
    has_turn = False
    for op in walk(ops):
        has_turn = {"turn_wait": True, "turn_give": False}.get(op.name, has_turn)
        if has_turn and op.name.startswith("team_"):
            raise IRError(
                f"{op.location}: in ping-pong, waves cannot exchange data during their "
                "`matrix_work`; move this out of it, or mark it as `other_work`"
            )


def _fence(order: str, at: Location | None) -> Op:
    return Op("global_fence", attributes={"order": order}, location=at)


def _waits_for_waves(op: Op) -> bool:
    return op.name in _WAITS and op.operands[0].type == Token(BARRIER_QUEUE)


def _place(steps: Sequence[_Step], earlier: _Accesses) -> int:
    """Where among `steps` a barrier goes that must follow the `earlier` accesses.

    If the waves wait for each other after those anyway, it goes just before that wait, for which
    `derive_waits` then needs no second barrier. Otherwise it goes at the end.
    """
    place = len(steps)
    for index, step in reversed(list(enumerate(steps))):
        if _waits_for_waves(step.op):
            place = index
        elif place < len(steps) or step.accesses & earlier:
            break
    return place


class _Ordering:
    def __init__(self, kernel: KernelDef, traced: Tracer) -> None:
        self._traced, self._values = traced, Dataflow(kernel, traced.ops, traced.race_free)

    def require_constant_sources(self, accesses: _Accesses) -> None:
        """A producer runs ahead of the other waves, and meets them at no barrier."""
        by_tma, parameters_of = self._traced.by_tma, self._values.parameters_of
        written = {tensor for access in accesses if access.writes for tensor in access.tensors}
        written.update(*(parameters_of(x.origin.anchor) for x, _ in by_tma if x.writes))
        for footprint, location in by_tma:
            if not footprint.writes and written & parameters_of(footprint.origin.anchor):
                raise IRError(
                    f"{location or 'a kernel'}: this loads by TMA from a tensor that the kernel "
                    "writes; give the load another route, or pass the pointer through race_free "
                    "if they cannot meet"
                )

    def block(
        self, ops: Sequence[Op], context: _Context, *, repeats: bool = False
    ) -> tuple[tuple[Op, ...], _Accesses, _Accesses]:
        """The ops with their barriers, their accesses, and those that no barrier follows."""
        if meeting := next((op for op in ops if op.name in _MEETINGS), None):
            team = meeting.integer("threads") if meeting.attributes else self._traced.threads
            context = evolve(context, team=team)
        steps = []
        for op in ops:
            if op.name == APART:
                context = evolve(context, apart=op.integer("barriers"))
            steps.append(self._step(op, context))
        steps, last = self._separate(steps, frozenset())
        carries = repeats and last and all(op.name != INDEPENDENT for op in ops)
        if carries:
            carried = frozenset(access.seen_from_next_iteration(context.depth) for access in last)
            steps, _ = self._separate(steps, carried)
        kept = [step.op for step in steps if step.op.name not in NOTES]
        if carries and any(op.name == "global_fence" for op in walk(kept)):
            # LLVM 22 drops a fence's wait if only the loop's back edge brings it accesses.
            kept.insert(-1, _fence("release", kept[-1].location))
        return tuple(kept), frozenset().union(*(step.accesses for step in steps)), last

    def _step(self, op: Op, context: _Context) -> _Step:
        if op.name == ACCESS:
            footprint = self._traced.footprints[op]
            if not (tensors := self._values.parameters_of(footprint.origin.anchor)):
                return _Step(op, context)  # It is promised to be free of races.
            access = frozenset([self._compared(footprint, tensors, context.depth)])
            return _Step(op, context, access, access)
        if not op.regions:
            return _Step(op, context)
        is_loop, is_uniform = op.name in LOOPS, all(map(self._values.is_uniform, op.controls))
        inner = evolve(
            context, team=context.team if is_uniform else 0, depth=context.depth + is_loop
        )
        blocks = (self.block(region.ops, inner, repeats=is_loop) for region in op.regions)
        bodies, accesses, last = zip(*blocks, strict=True)
        regions = tuple(map(Region, (region.arguments for region in op.regions), bodies))
        op = evolve(op, regions=regions)
        return _Step(op, context, frozenset().union(*accesses), frozenset().union(*last))

    def _separate(
        self, steps: Iterable[_Step], pending: _Accesses
    ) -> tuple[list[_Step], _Accesses]:
        """With barriers where they are needed; and the accesses that none follows."""
        separated = list[_Step]()
        for step in steps:
            if step.op.name == "global_fence":  # It waits for no copy.
                pending = frozenset(access for access in pending if access.queue)
            separated.append(step)
            if not step.accesses:
                continue
            earlier = frozenset(a for b in step.accesses for a in pending if a.conflicts_with(b))
            if earlier and step.context.team:
                at = _place(separated[:-1], earlier)
                queues = sorted({access.queue for access in earlier if access.queue})
                in_flight = frozenset(a for a in pending if a.queue and a.queue not in queues)
                pending = in_flight.union(*(later.last for later in separated[at:-1]))
                context = separated[at].context
                barrier = self._barrier(context, queues, step.op.location)
                separated[at:at] = (_Step(op, context) for op in barrier)
            elif any(a.races_across_waves(b) for a in earlier for b in step.accesses):
                raise IRError(f"{step.op.location or 'a kernel'}: {_NO_ROOM}")
            pending |= step.last
        return separated, pending

    def _barrier(
        self, context: _Context, queues: Iterable[str], at: Location | None
    ) -> Iterator[Op]:
        for queue in (self._traced.target.queues[name] for name in queues):
            yield Op(queue.wait_op, attributes={"immediate": queue.immediates[0]}, location=at)
        yield _fence("release", at)
        for _ in range(1 + context.apart):
            if context.team == self._traced.threads:
                yield Op("barrier", location=at)
            else:
                yield Op("team_barrier", attributes={"threads": context.team}, location=at)
        yield _fence("acquire", at)

    def _compared(self, footprint: Footprint, tensors: frozenset[SSAValue], depth: int) -> _Access:
        values, origin, tiling = self._values, footprint.origin, footprint.tiling
        access = _Access(tensors, footprint.writes, footprint.queue, footprint.is_atomic)
        if not tiling:
            return access
        kind = frozenset(tiling.shape.items()), tiling.element_bytes
        access = evolve(access, is_tile=True, is_spread=tiling.is_spread, kind=kind)
        if tiling.owners is None or footprint.queue:
            return access

        axes = sorted(tiling.shape)
        phases = [modulo(values.sum_of(*origin.starts.get(x, ())), tiling.shape[x]) for x in axes]
        strides = {axis: values.sum_of(stride) for axis, stride in origin.strides.items()}
        anchor = values.sum_of(origin.anchor, tiling.skipped)
        owners = kind, tiling.owners, *phases, tiling.transforms
        constants = ((x, n) for x in axes if isinstance(n := origin.strides.get(x), int))
        return evolve(
            access,
            owners=owners,
            strides=frozenset(constants),
            place=(owners, anchor, frozenset(strides.items())),
            depth=depth
            if tiling.transforms
            else values.depth([anchor, *phases, *strides.values()]),
        )
