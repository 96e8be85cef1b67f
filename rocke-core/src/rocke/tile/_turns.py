"""Ping-pong: two halves of a workgroup run the same loop, one barrier apart.

    first half    move 0 | math 0 | move 1 | math 1 |
    second half          | move 0 | math 0 | move 1 | math 1

Each SIMD has a wave of either half, so its matrix unit always has work.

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
from rocke.lang import emit, schedule_fence, wave_id, when
from rocke.lang._footprint import APART
from rocke.lang._tracer import tracer
from rocke.target import Target

_SIMDS = 4
"""A workgroup's waves are dealt to so many in turn."""


def require_turns(target: Target, threads: int) -> None:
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


@contextlib.contextmanager
def one_barrier_apart() -> Iterator[None]:
    when(wave_id() >= _SIMDS, lambda: emit("turn_barrier"))
    tracer().note(APART, barriers=1)
    yield
    tracer().note(APART, barriers=0)
    when(wave_id() < _SIMDS, lambda: emit("turn_barrier"))


@contextlib.contextmanager
def turn_at_math() -> Iterator[None]:
    emit("wave_priority", level=1)
    schedule_fence()
    yield
    schedule_fence()
    emit("wave_priority", level=0)
    emit("turn_barrier")
    schedule_fence()
