"""Derives wait counts and barriers from tokens.

A queue completes in order, and the hardware can wait until at most n entries are left in it.
A token's *age* is the fewest entries certain to have joined its queue after its own, over all
paths. That is the largest safe n.

Barriers form a queue as well. A wait on a `mark` needs nothing if a barrier has certainly run
since, and otherwise becomes one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve, frozen

from rocke._errors import IRError, choices
from rocke.ir._nodes import LOOPS, KernelDef, Op, Region, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import BARRIER_QUEUE
from rocke.ir._types import Token

_SETTLED = 1 << 30

_BARRIER_FOR = {"wait": "barrier", "team_wait": "team_barrier"}

_Ages = dict[SSAValue, int]


@frozen
class Queue:
    """A hardware queue. `wait_op[immediate = immediates[n]]` waits until n entries are left."""

    wait_op: str
    immediates: tuple[int, ...]


def derive_waits(
    kernel: KernelDef, ops: Mapping[str, OpDef], queues: Mapping[str, Queue]
) -> KernelDef:
    """Replace every `wait` by a counted wait, a barrier, or nothing."""
    analysis = _Analysis(ops)
    waits = [op for op in kernel.walk() if op.name in _BARRIER_FOR]
    if not waits:
        return kernel
    on_marks = [wait for wait in waits if _queue(wait.operands[0]) == BARRIER_QUEUE]
    analysis.place_barriers(analysis.skeleton(kernel.ops), on_marks)

    def counted(wait: Op) -> Iterable[Op]:
        name, age = _queue(wait.operands[0]), analysis.age[wait]
        if wait in analysis.barriers:
            yield Op(_BARRIER_FOR[wait.name], (), (), wait.attributes, (), wait.location)
        elif name != BARRIER_QUEUE and age < _SETTLED:
            if name not in queues:
                raise IRError(f"{wait.location}: no queue {name!r} here; {choices(name, queues)}")
            immediate = queues[name].immediates[min(age, len(queues[name].immediates) - 1)]
            yield Op(queues[name].wait_op, (), (), {"immediate": immediate}, (), wait.location)

    def rewrite(block: Iterable[Op]) -> Iterable[Op]:
        for op in block:
            if op.name in _BARRIER_FOR:
                yield from counted(op)
            elif op.regions:
                regions = (Region(r.arguments, tuple(rewrite(r.ops))) for r in op.regions)
                yield evolve(op, regions=tuple(regions))
            else:
                yield op

    return evolve(kernel, ops=tuple(rewrite(kernel.ops)))


def _queue(value: SSAValue) -> str:
    return value.type.queue if isinstance(value.type, Token) else ""


def _handed(ages: _Ages, sources: Sequence[SSAValue], targets: Sequence[SSAValue]) -> _Ages:
    return {new: ages[old] for old, new in zip(sources, targets, strict=True) if _queue(old)}


def _youngest(first: _Ages, second: _Ages) -> _Ages:
    return {token: min(age, second[token]) for token, age in first.items() if token in second}


class _Analysis:
    def __init__(self, ops: Mapping[str, OpDef]) -> None:
        self.age: dict[Op, int] = {}
        self.barriers: set[Op] = set()
        self._issues = {name: op.queue for name, op in ops.items() if op.queue}

    def place_barriers(self, block: Sequence[Op], waits: Sequence[Op]) -> None:
        """Make barriers of enough of these waits, none to spare, and leave the ages to match."""
        self.run(block)
        # A new barrier only ever raises ages, so an earlier wait that needed none still needs none.
        for wait in waits:
            if self.age[wait] == 0:
                self.barriers.add(wait)
                self.run(block)
        # But one that is late in a loop may also serve the start of its next iteration.
        for spare in [wait for wait in waits if wait in self.barriers and self.age[wait]]:
            self.barriers.remove(spare)
            self.run(block)
            if not all(self.age[wait] or wait in self.barriers for wait in waits):
                self.barriers.add(spare)
                self.run(block)

    def skeleton(self, block: Iterable[Op]) -> list[Op]:
        """`block` without the ops that touch no token and no queue."""
        kept = []
        for op in block:
            if op.name == "yield" or self._matters(op):
                regions = (Region(r.arguments, tuple(self.skeleton(r.ops))) for r in op.regions)
                kept.append(evolve(op, regions=tuple(regions)) if op.regions else op)
        return kept

    def _matters(self, op: Op) -> bool:
        for value in (*op.operands, *op.results):
            if type(value.type) is Token:
                return True
        inner = (inner for region in op.regions for inner in region.ops)
        return op.name in self._issues or bool(op.regions and any(map(self._matters, inner)))

    def run(self, block: Iterable[Op], ages: _Ages | None = None) -> _Ages:
        ages = dict(ages or {})
        for op in block:
            if op.name in LOOPS:
                ages = self._loop(op, ages)
            elif op.name == "if":
                ages = _youngest(*(self._leave(arm, ages, op.results) for arm in op.regions))
            else:
                self._step(op, ages)
        return ages

    def _step(self, op: Op, ages: _Ages) -> None:
        if op.name in _BARRIER_FOR:
            self.age[op] = ages[op.operands[0]]
        if queue := BARRIER_QUEUE if op in self.barriers else self._issues.get(op.name):
            kind = Token(queue)
            for token, age in ages.items():
                if token.type is kind and age < _SETTLED:
                    ages[token] = age + 1
        for token in filter(_queue, op.results):
            ages[token] = _SETTLED if op.name == "settled" else 0

    def _leave(self, region: Region, ages: _Ages, receivers: Sequence[SSAValue]) -> _Ages:
        after = self.run(region.ops, ages)
        return after | _handed(after, region.yielded, receivers)

    def _loop(self, op: Op, before: _Ages) -> _Ages:
        body, carried = op.regions[0], op.carried
        head = before | _handed(before, op.initial, carried)
        while (joined := _youngest(head, self._leave(body, head, carried))) != head:
            head = joined
        return {token: head[token] for token in before} | _handed(head, carried, op.results)
