"""`while_loop` and early exits, against the same loops in Python."""

import importlib.util

import numpy as np
import pytest

import rocke
from rocke.ir import f32, global_ptr, i32, optimize, parse, serialize, verify
from rocke.lang import KernelBuilder, const, load, loop, store, thread_id, where, while_loop
from rocke.tile import TensorView, coalesced, dense, load_tile, shared_memory, store_tile, wait


def build(arch, body, pointers):
    with KernelBuilder("test", threads=128, target=rocke.get_target(arch)) as builder:
        body(*(builder.parameter(f"p{index}", global_ptr) for index in range(pointers)))
    return builder.kernel


def collatz(n):
    steps = 0
    while n > 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def sum_up_to(limit):
    total = 0
    for index in range(2, 20, 3):
        if total >= limit:
            break
        total += index
    return total


def test_threads_leave_apart_and_workgroups_carry_shared_memory(arch, monkeypatch):
    if importlib.util.find_spec("rocke_engine"):
        monkeypatch.setenv("ROCKE_BACKEND", "both")
    shape = {"row": 16, "col": 16}

    def body(out, matrix, limit):
        def step(state):
            n, steps = state
            return where(n % 2 == 1, 3 * n + 1, n // 2), steps + 1

        me = thread_id()
        store(out + me * 8, while_loop(lambda s: s[0] > 1, step, (me, const(0, i32)))[1])
        total = loop(20, lambda i, x: x + i, me * 0, start=2, step=3, until=lambda x: x >= me)
        store(out + me * 8 + 4, total)

        x = TensorView(matrix, f32, shape, {"row": 16, "col": 1})
        turned = TensorView(matrix, f32, shape, {"row": 1, "col": 16})

        def turn(state):
            count, slot = state
            (filled,) = wait(slot.fill(load_tile(x, coalesced(shape, x)), dense(shape, "col")))
            store_tile(turned, filled.read(coalesced(shape, turned)) + 1)
            return count * 2, filled.release()

        while_loop(lambda s: s[0] < load(limit, i32), turn, (const(1, i32), shared_memory(1024)))

    kernel = rocke.compile_kernel(build(arch, body, 3), arch)
    first = np.arange(256, dtype=np.float32).reshape(16, 16)
    for limit, expected in ((1, first), (5, first.T + 3)):
        out, matrix = np.zeros((128, 2), np.int32), first.copy()
        kernel.launch(1, out, matrix, np.array([limit], np.int32))
        assert out.tolist() == [[collatz(n), sum_up_to(n)] for n in range(128)]
        np.testing.assert_array_equal(matrix, expected)


def test_a_loop_keeps_what_its_condition_needs_and_no_more():
    def body(out):
        state = (thread_id(), const(0, i32), const(1, f32))
        store(out, while_loop(lambda s: s[0] > 0, lambda s: tuple(x - 1 for x in s), state)[1])
        while_loop(lambda n: n > 0, lambda n: n - 1, thread_id())

    kernel = parse(serialize(optimize(build("gfx950", body, 1))))
    (kept,) = (op for op in kernel.walk() if op.name == "while")
    assert [str(result.type) for result in kept.results] == ["i1", "i32", "i32"]


@pytest.mark.parametrize(
    ("condition", "body", "message"),
    [
        (lambda n: n, lambda n: n, "a condition is an i1, not i32"),
        (lambda n: n > 0, lambda n: n.to(f32), "state changes from i32 to f32"),
        (lambda n: n > 0, lambda n: None, "state changes from"),
    ],
)
def test_a_mistake_is_reported_at_the_authors_line(condition, body, message):
    with pytest.raises(rocke.IRError, match=rf"test_while.py:\d+: {message}"):
        build("gfx950", lambda: while_loop(condition, body, thread_id()), 0)


def test_the_state_must_start_with_the_condition():
    kernel = parse('rocke.ir 1 kernel "k" threads 1 () { while() () { yield() } }')
    assert "the first must be an i1" in str(verify(kernel)[0])
