"""Wait counts and barriers follow from tokens. On the toy target, an immediate is the count."""

import pytest

from rocke import IRError
from rocke.ir import derive_waits, f32, global_ptr, i32
from rocke.lang import KernelBuilder, barrier, branch, compute, emit, loop, when
from rocke.tile import (
    Schedule,
    Stream,
    TensorView,
    coalesced,
    dense,
    load_tile,
    pipeline,
    shared_memory,
    wait,
)


@pytest.fixture
def derived(target):
    """The waits and barriers of a kernel, in order. Brackets mark the loops."""

    def flatten(ops):
        for op in ops:
            if op.name == "for":
                yield list(flatten(op.regions[0].ops))
            elif op.name == "if":
                yield from (item for arm in op.regions for item in flatten(arm.ops))
            elif op.name in ("toy.wait", "barrier"):
                yield op.attributes.get("immediate", "barrier")

    def derive(body):
        with KernelBuilder("k", threads=32, target=target) as builder:
            body(builder.parameter("n", i32), builder.parameter("x", global_ptr))
        return list(flatten(derive_waits(builder.kernel, target.op_table, target.queues).ops))

    return derive


def issue(count=1, queue="q"):
    return [compute(f"toy.{queue}") for _ in range(count)][-1]


def test_a_count_is_the_number_of_later_entries_on_the_same_queue(derived):
    def body(n, x):
        first, other, last = issue(), issue(queue="r"), issue(2)
        for token in (first, other, last):
            emit("wait", token)

    assert derived(body) == [2, 100, 0]


def test_a_barrier_late_in_a_loop_also_serves_its_next_iteration(derived):
    def step(_, released):
        emit("wait", released)
        released = compute("mark")
        emit("wait", issue())
        emit("wait", compute("mark"))
        return released

    def body(n, x):
        released = compute("mark")
        barrier()
        loop(n, step, released)

    assert derived(body) == ["barrier", [0, "barrier"]]


def test_a_count_stops_at_the_largest_that_the_hardware_has(derived):
    def body(n, x):
        first, _ = issue(), issue(20)
        emit("wait", first)

    assert derived(body) == [7]


def test_only_entries_on_every_path_count(derived):
    def body(n, x):
        first = issue()
        branch(n > 0, lambda: issue(3), lambda: issue(2))
        when(n > 1, issue)
        loop(n, lambda i, _: emit("toy.q")[:0], ())
        emit("wait", first)

    assert derived(body) == [[], 2]


@pytest.mark.parametrize(("order", "counts"), [("kv", [3, 0]), ("vk", [0, 2])])
def test_counts_follow_the_order_of_issue(derived, order, counts):
    def fetch():
        return {name: issue({"k": 2, "v": 3}[name]) for name in order}

    def step(i, tokens):
        emit("wait", tokens["k"])
        emit("wait", tokens["v"])
        return fetch()

    assert derived(lambda n, x: loop(n, step, fetch())) == [counts]


@pytest.mark.parametrize(("before", "within", "count"), [(1, 3, 1), (3, 1, 1), (2, 2, 2)])
def test_a_loop_takes_the_stricter_of_its_first_and_later_iterations(
    derived, before, within, count
):
    def step(i, tokens):
        emit("wait", tokens[0])
        return tokens[1], issue(within)

    assert derived(lambda n, x: loop(n, step, (issue(), issue(before)))) == [[count]]


def test_a_mark_needs_a_barrier_only_if_none_has_certainly_run_since(derived):
    def body(n, x):
        first, second = compute("mark"), compute("mark")
        when(n > 0, barrier)
        emit("wait", first)
        emit("wait", second)

    assert derived(body) == ["barrier", "barrier"]


SHAPE = {"m": 8, "k": 32}


def view(n, x):
    return TensorView(x, f32, {"m": 8, "k": n}, {"m": n, "k": 1}, "k", 4, near=True)


@pytest.mark.parametrize(
    ("schedule", "in_loop"),
    [
        (Schedule(buffers=1, prefetch=False), ["barrier", "barrier"]),
        (Schedule(buffers=1), ["barrier", "barrier"]),
        (Schedule(buffers=2), ["barrier"]),
        (Schedule(buffers=1, direct=True), [0, "barrier", "barrier"]),
        (Schedule(buffers=2, direct=True), [0, "barrier"]),
        (Schedule(buffers=4, direct=True), [4, "barrier"]),  # two copies a tile, two tiles ahead
    ],
)
def test_each_schedule_gets_the_least_that_it_needs(derived, schedule, in_loop):
    def body(n, x):
        streams = [Stream(view(n, x), SHAPE, coalesced(SHAPE, view(n, x)))]
        pipeline(streams, lambda *_: None, None, shared_memory(4096), over="k", schedule=schedule)

    assert derived(body)[0] == in_loop


def fill(slot, source):
    return slot.fill(load_tile(source, coalesced(SHAPE, source)), dense(SHAPE, "k"))


def read_before_wait(slot, source, n):
    fill(slot, source).read(coalesced(SHAPE, source))


def refill_before_release(slot, source, n):
    wait(fill(slot, source))
    fill(slot, source)


def read_after_release(slot, source, n):
    (tile,) = wait(fill(slot, source))
    tile.release()
    tile.read(coalesced(SHAPE, source))


def read_after_release_in_one_arm(slot, source, n):
    (tile,) = wait(fill(slot, source))
    when(n > 0, tile.release)
    tile.read(coalesced(SHAPE, source))


def refill_in_every_iteration(slot, source, n):
    loop(n, lambda i, _: wait(fill(slot, source))[:0], ())


def reclaim_with_a_part_missing(slot, source, n):
    loan, parts = slot.split([512, 512])
    loan.reclaim(parts[:1])


def overfill(slot, source, n):
    fill(slot.split([512])[1][0], source)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (read_before_wait, "may not have arrived"),
        (refill_before_release, "slot is spent"),
        (read_after_release, "was released"),
        (read_after_release_in_one_arm, "was released"),
        (refill_in_every_iteration, "part of the loop's state"),
        (reclaim_with_a_part_missing, r"split into \(512, 512\) bytes"),
        (overfill, "1024 bytes do not fit in a slot of 512"),
        (lambda slot, *_: loop(1, lambda i, s: s, (slot, slot)), "is spent"),
        (lambda *_: shared_memory(8000), "LDS budget 9024 > 8192 cap on toy"),
    ],
)
def test_misusing_shared_memory_is_an_error_at_the_authors_line(derived, mistake, message):
    with pytest.raises(IRError, match=rf"test_waits\.py:\d+: .*{message}"):
        derived(lambda n, x: mistake(shared_memory(1024), view(n, x), n))
