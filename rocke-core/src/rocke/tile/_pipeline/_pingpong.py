"""Ping-pong: parts of a workgroup take turns at the matrix unit, which hides their other work.

A kernel only marks its matrix work. How a turn is taken depends on the target's barriers.

*By named barriers.* Under a producer, each warpgroup waits for its turn, and gives it to the next.

*One barrier apart.* Two halves run the same loop, and each SIMD has a wave of either half:

    first half    move 0 | math 0 | move 1 | math 1 |
    second half          | move 0 | math 0 | move 1 | math 1

A move ends in the barrier that its `wait` derives, as it would with no halves. The other half is
then still one barrier short of that point. So the math ends in a second barrier, which the
derivation does not count, and every handle is used only after both.

A target that can do this declares two ops. `turn_barrier` pairs with whichever barrier the other
waves are at, and waits for no memory. `wave_priority[level]` favours a wave over its SIMD's others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rocke._errors import SpecError
from rocke.ir import Token
from rocke.ir._nodes import walk
from rocke.ir._ops import BARRIER_QUEUE
from rocke.lang import current_target, emit, schedule_fence, wave_id, when
from rocke.lang._footprint import APART
from rocke.lang._tracer import fail, tracer
from rocke.target import Target

_SIMDS = 4
"""A workgroup's waves are dealt to so many in turn."""


class PingPong:
    """The turns of waves that take none. Its two subclasses are the two ways to take them."""

    _is_marked = False

    def take(self) -> None:
        """Waits for the turn."""

    def give(self) -> None:
        """Passes the turn on."""

    @contextlib.contextmanager
    def marked(self, is_matrix_work: bool) -> Iterator[None]:
        """Holds the turn in a block of matrix work, and lets it go for other work within that."""
        before, self._is_marked = self._is_marked, is_matrix_work
        if before != is_matrix_work:
            (self.take if is_matrix_work else self.give)()
        yield
        if before != is_matrix_work:
            (self.give if is_matrix_work else self.take)()
        self._is_marked = before


class ByNamedBarriers(PingPong):
    def __init__(self) -> None:
        waves = _warpgroup_waves(current_target())
        self._threads = waves * current_target().wave_size
        self._groups, self._own = tracer().team // self._threads, wave_id() // waves
        when(self._own == self._groups - 1, self.give)

    def take(self) -> None:
        emit("turn_wait", self._own, threads=2 * self._threads)

    def give(self) -> None:
        emit("turn_give", (self._own + 1) % self._groups, threads=2 * self._threads)


class OneBarrierApart(PingPong):
    """Outside the loops that `apart` is round, the halves are level and take no turns."""

    _is_apart = False

    def take(self) -> None:
        if self._is_apart:
            emit("wave_priority", level=1)
            schedule_fence()

    def give(self) -> None:
        if self._is_apart:
            schedule_fence()
            emit("wave_priority", level=0)
            emit("turn_barrier")
            schedule_fence()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        if self._is_apart:
            fail("in ping-pong, a step cannot hold another pipelined loop; turn ping-pong off")
        when(wave_id() >= _SIMDS, lambda: emit("turn_barrier"))
        tracer().note(APART, barriers=1)
        self._is_apart = True
        yield
        self._is_apart = False
        tracer().note(APART, barriers=0)
        when(wave_id() < _SIMDS, lambda: emit("turn_barrier"))

    @contextlib.contextmanager
    def math(self) -> Iterator[None]:
        """Checks a step's math. It has the second barrier, and none that would need both halves."""
        block, first = tracer().blocks[-1], len(tracer().blocks[-1])
        was_marked, self._is_marked = self._is_marked, False
        yield
        self._is_marked = was_marked
        for op in walk(block[first:]):
            waits = op.name == "wait" and op.operands[0].type == Token(BARRIER_QUEUE)
            if waits or op.name == "barrier":
                fail("in ping-pong, a step cannot use a slot or a barrier; turn ping-pong off")
        if all(op.name != "turn_barrier" for op in block[first:]):
            fail("in ping-pong, each step must mark its `matrix_work`, outside any branch or loop")


def _warpgroup_waves(target: Target) -> int:
    """How many waves execute one matrix instruction together."""
    return max((1 << len(atom.acc.wave) for atom in target.shared_mma_atoms), default=1)


def way_to_take_turns(target: Target, threads: int, *, has_producer: bool) -> type[PingPong]:
    """How so many threads that do the math play ping-pong. Raises `SpecError` if they cannot."""
    if has_producer:
        is_alone = threads <= _warpgroup_waves(target) * target.wave_size
        return PingPong if is_alone else ByNamedBarriers
    if not {"turn_barrier", "wave_priority"} <= target.op_table.keys():
        raise SpecError(
            f"the waves of {target.name} must all meet at the same barrier, so they cannot play "
            "ping-pong; use another schedule"
        )
    if threads != 2 * _SIMDS * target.wave_size:
        raise SpecError(
            f"ping-pong needs {2 * _SIMDS} waves, two on each SIMD, "
            f"not {threads / target.wave_size:g}"
        )
    return OneBarrierApart
