"""Loops and branches that run on the GPU. Python's own `for` and `if` run while building."""

from __future__ import annotations

from collections.abc import Callable

from rocke.ir import Op, i1, i32, i64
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
) -> State:
    """`for i in range(start, stop, step): state = body(i, state)`, and the last state.

    The state is a value, None, or any nest of tuples, lists, dicts and attrs records of them. The
    step must be positive, and `stop + step` must fit the counter's type.
    """
    if isinstance(step, int) and step <= 0:
        fail(f"a loop's step must be positive, not {step}")
    if not any(isinstance(bound, Value) for bound in (start, stop, step)):
        stop = unify(stop, const(0, i32))[0]
    bounds = unify(start, stop, step)
    if bounds[0].type not in (i32, i64):
        fail(f"a loop counts in i32 or i64, not {bounds[0].type}")

    active, initial = tracer(), values_of(state, state)
    types = [value.type for value in initial]
    active.hand_over(initial)
    active.loop_depth += 1
    counter, *carried = arguments = active.define([bounds[0].type, *types])
    with active.region() as ops:
        yielded = values_of(body(Value(counter), rebuild(state, carried)), state)
    region = active.close(arguments, ops, yielded)
    active.loop_depth -= 1

    results = active.define(types)
    operands = (*(bound.ssa for bound in bounds), *initial)
    active.blocks[-1].append(Op("for", operands, results, {}, (region,), here()))
    return rebuild(state, results)


def branch(
    condition: Value | bool, then: Callable[[], State], otherwise: Callable[[], State]
) -> State:
    """`then() if condition else otherwise()`. Both give a state of the same form."""
    if not isinstance(condition, Value):
        condition = const(bool(condition), i1)
    if condition.type != i1:
        fail(f"a condition is an i1, not {condition.type}; compare it with something")

    active = tracer()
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
