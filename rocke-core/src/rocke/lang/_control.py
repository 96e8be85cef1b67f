"""Loops and branches that run on the GPU. Python's own `for` and `if` run while building."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocke.ir import Op, SSAValue, Type, i1, i32, i64
from rocke.lang._state import State, rebuild, values_of
from rocke.lang._tracer import fail, here, tracer
from rocke.lang._value import Value, const, unify


def loop(
    stop: Value | int,
    body: Callable[[Value, State], State],
    state: State,
    *,
    start: Value | int = 0,
    step: Value | int = 1,
    until: Callable[[State], Value] | None = None,
) -> State:
    """`for i in range(start, stop, step): state = body(i, state)`, and the last state.

    The state is a value, None, or any nest of tuples, lists, dicts and attrs records of them. The
    step must be positive, and `stop + step` must fit the counter's type. With `until`, the loop
    ends early, before the first iteration for whose state `until(state)` is true.
    """
    if isinstance(step, int) and step <= 0:
        fail(f"a loop's step must be positive, not {step}")
    if not any(isinstance(bound, Value) for bound in (start, stop, step)):
        stop = unify(stop, const(0, i32))[0]
    bounds = unify(start, stop, step)
    if bounds[0].type not in (i32, i64):
        fail(f"a loop counts in i32 or i64, not {bounds[0].type}")
    if until is None:
        return _repeat("for", [bound.ssa for bound in bounds], [bounds[0].type], body, state)

    def counter(done: Value) -> Value:
        """As a multiple of the step, it tells `order_accesses` how a tile's origin is aligned."""
        return bounds[0] + done * bounds[2]

    return _while(
        lambda done, state: (counter(done) < bounds[1]) & ~_condition(until(state)),
        lambda done, state: body(counter(done), state),
        state,
        bounds[0].type,
    )


def while_loop(
    condition: Callable[[State], Value], body: Callable[[State], State], state: State
) -> State:
    """`while condition(state): state = body(state)`, and the last state.

    The state is as for `loop`. `condition` gives an i1, and is traced twice: before the loop, and
    at the end of its body. Threads may leave at different times, unless the loop has a barrier or
    uses shared memory.
    """

    return _while(lambda _, state: condition(state), lambda _, state: body(state), state, i64)


def _while(
    condition: Callable[[Value, State], Value],
    body: Callable[[Value, State], State],
    state: State,
    counter: Type,
) -> State:
    """`while_loop` for functions that also take the number of iterations that are done."""

    def tested(done: Value, state: State) -> tuple[Value, Value, State]:
        return _condition(condition(done, state)), done, state

    def iteration(carried: tuple[Value, Value, State]) -> tuple[Value, Value, State]:
        _, done, before = carried
        values_of(after := body(done, before), state)  # before `condition` meets a changed one
        return tested(done + 1, after)

    return _repeat("while", [], [], iteration, tested(const(0, counter), state))[2]


def _repeat(
    name: str,
    bounds: Sequence[SSAValue],
    counters: Sequence[Type],
    body: Callable[..., State],
    state: State,
) -> State:
    """Adds a loop of either kind, whose region is `body(*counters, state)`."""
    active, initial = tracer(), values_of(state, state)
    types = [value.type for value in initial]
    active.hand_over(initial)
    active.loop_depth += 1
    counts, carried = active.define(counters), active.define(types)
    active.loops.append((len(active.debug_sites), counts[0] if name == "for" else carried[1]))
    with active.region() as ops:
        yielded = values_of(body(*map(Value, counts), rebuild(state, carried)), state)
    region = active.close((*counts, *carried), ops, yielded)
    active.loops.pop()
    active.loop_depth -= 1

    results = active.define(types)
    active.blocks[-1].append(Op(name, (*bounds, *initial), results, {}, (region,), here()))
    return rebuild(state, results)


def _condition(condition: Value | bool) -> Value:
    if not isinstance(condition, Value):
        condition = const(bool(condition), i1)
    if condition.type != i1:
        fail(f"a condition is an i1, not {condition.type}; compare it with something")
    return condition


def branch(
    condition: Value | bool, then: Callable[[], State], otherwise: Callable[[], State]
) -> State:
    """`then() if condition else otherwise()`. Both give a state of the same form."""
    active, condition = tracer(), _condition(condition)
    before = dict(active.unspent)
    with active.region() as ops:
        state = then()
        yielded = values_of(state, state)
    first = active.close((), ops, yielded)
    after_first, active.unspent = active.unspent, before
    with active.region() as ops:
        yielded = values_of(otherwise(), state)
    second = active.close((), ops, yielded)
    active.unspent = {token: at for token, at in active.unspent.items() if token in after_first}

    results = active.define([value.type for value in yielded])
    active.blocks[-1].append(Op("if", (condition.ssa,), results, {}, (first, second), here()))
    return rebuild(state, results)


def when(condition: Value | bool, then: Callable[[], object]) -> None:
    """`if condition: then()`."""

    def without_result() -> None:
        then()

    branch(condition, without_result, lambda: None)
