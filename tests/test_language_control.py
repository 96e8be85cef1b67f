"""Control flow in a kernel, seeing inside one, and what an author's mistakes are told.

Each function with control flow also runs as plain Python, which gives the expected values.
"""

import collections
import contextlib
import dataclasses
import inspect
import math
import traceback

import numpy as np
import pytest

import rocke
from rocke import lang
from rocke.dsl import (
    In,
    Out,
    exp2,
    explicit,
    f32,
    f64,
    grid,
    i32,
    inline,
    pipelined,
    tiles,
    watch,
    zeros,
)

NUMBERS = np.int32([-3, 0, 1, 2, 5, 6, 7, 12, 27])


@dataclasses.dataclass(frozen=True)
class Pair:
    low: int
    high: int


class Tally:
    __slots__ = ("__count",)

    def __init__(self):
        self.__count = 0

    @inline
    def add_if_odd(self, x):
        if x % 2:
            self.__count += x
        return self.__count


def branches(n):
    if n < 0:
        kind = 1
    elif 0 <= n < 5 != n + 3:
        kind = 2 if n and not n > 1 else 3
    elif n == 6 or n == 27:
        kind = 4
    else:
        kind = max([n, 8, n - 1])
    low, high = (n, kind) if n < kind else (kind, n)
    return low * 100 + high


def collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def jumps(n):
    total = 0
    for i in range(n):
        if i % 3 == 1:
            continue
        for j in range(4):
            if j > i:
                break
            total += j
        else:
            total += 100
        if total > 400:
            break
    else:
        total = -total
    return total


def endless(n):
    while True:
        n += 4
        if n % 7 == 0:
            break
    while True:
        if (n := n + 1) % 3 == 0:
            return n


def early_returns(n):
    if n < 1:
        return -1
    for divisor in (2, 3):
        if n % divisor == 0:
            return divisor
    return n


@inline
def first_factors(n):
    for i in range(2, n):
        for j in range(i, n):
            if i * j == n:
                return i, j, "kept"
    return 1, n, "kept"


def returns_from_loops(n):
    low, high, word = first_factors(n)
    return low * 100 + high + len(word)


def containers(n):
    items, table, pair, queue = [0, 1], {"sum": (0, 0)}, Pair(0, 1), collections.deque([1, 2])
    alias, before, tally = items, pair, Tally()
    for i in range(n):
        items[0] += i
        table["sum"] = table["sum"][1], table["sum"][0] + alias[0]
        pair = Pair(pair.high, (pair.low + pair.high) % 100)
        queue.append(queue.popleft() + i)
        tally.add_if_odd(i)
    return alias[0] + sum(table["sum"]) + pair.high + before.low + queue[0] + tally.add_if_odd(0)


def closures(n):
    count = 0

    def bump():
        nonlocal count
        count += 1

    def bump_if(test):
        if test:
            bump()

    for i in range(n):
        bump_if(i % 4 == 0)
    if n > 5:

        def twice(x):
            return 2 * x

        count = twice(count)
    return count


def blocks(n):
    HEAD = BODY = TEST = 0
    for i in range(n):
        with contextlib.nullcontext(2) as two:
            try:
                if i == 3:
                    continue
                if i == 9:
                    break
            except KeyError:
                HEAD = -1
            else:
                BODY += two
            finally:
                TEST += 1
    return HEAD + 100 * BODY + TEST


def pythons_own(n):
    left, seen = iter([3, 1, 4, 1, 5, 0, 9]), []

    def evens():
        for x in range(10):
            if x > 4:
                return
            if not x % 2:
                yield x

    while item := next(left):
        if item == 5:
            break
        seen.append(item or 1 // 0)
    words = [word for word in ("a", "", "bc") if word and word != "a"]
    return n + sum(seen) + item + next(left) + sum(evens()) + len(min(words, key=len))


FLOWS = branches, collatz, jumps, endless, early_returns, returns_from_loops, containers, closures
FLOWS += blocks, pythons_own


@rocke.kernel
def flows(x: In["n", i32], y: Out["n flow", i32]):
    n = grid("n")
    for number, function in enumerate(FLOWS):
        y[n, number] = inline(function)(x[n])


def test_control_flow_on_the_gpu_means_what_it_does_in_python(arch):
    got = flows(NUMBERS, np.empty((len(NUMBERS), len(FLOWS)), np.int32), arch=arch)
    assert {f.__name__: got[:, at].tolist() for at, f in enumerate(FLOWS)} == {
        f.__name__: [f(int(n)) for n in NUMBERS] for f in FLOWS
    }


@inline
def first_large_tile(x, row, limit):
    for col in tiles(col=64):
        if (part := x[row, col]).max() > limit:
            return part.sum()
    return -1


def test_a_workgroup_may_leave_early_and_its_outputs_are_then_zero(arch):
    @rocke.kernel
    def search(x: In["row col", f32], y: Out["row", f32], limit=150.0):
        row = grid("row")
        if row == 2:
            return
        y[row] = first_large_tile(x, row, limit)

    x = np.float32([np.arange(200), -np.arange(200), np.arange(200), np.arange(200) - 45])
    y = search(x, np.ones(4, np.float32), arch=arch)
    assert y.tolist() == [x[0, 128:192].sum(), -1, 0, x[3, 192:].sum()]


def test_a_kernel_prints_asserts_and_shows_its_tiles(emulation, capsys, tmp_path, monkeypatch):
    @rocke.kernel
    def seen(x: In["n", f32], y: Out["n", f32]):
        n = grid(n=4)
        print("from", n.start, x[n])
        assert x[n] != 0, ("no reciprocal at", n)
        watch(twice=2 * x[n])
        explicit(lambda start: print("below", start), n.start)
        y[n] = 1 / x[n]

    monkeypatch.setenv("ROCKE_DUMP_IR", str(tmp_path))
    seen(np.float32([1, 2, 3, 4, 5]))
    assert "[workgroup 1] from 4 (n: 4) [5.0 -- -- --]" in (printed := capsys.readouterr().out)
    assert "[workgroup 1] below 4" in printed
    assert emulation.tiles["twice"][1][0].tolist() == [10, None, None, None]
    line = inspect.getsourcelines(seen)[1] + 4
    with pytest.raises(rocke.DeviceAssertionError, match=rf"py:{line}: .*no reciprocal at 4"):
        seen(np.float32([1, 2, 3, 4, 0]))
    (stage,) = tmp_path.glob("*/*tiles*")
    assert "f32[n=4] = truediv(%" in stage.read_text()
    assert f"test_language_control.py:{line + 3}" in stage.read_text()


MISTAKES = []


def mistake(remedy):
    """The function gets the tensors and a tile of the grid. Its last line is the wrong one."""
    return lambda function: MISTAKES.append(pytest.param(function, remedy, id=function.__name__))


def undecorated(x):
    return x if x.sum() > 0 else -x


class Add:
    pass


class Multiply:
    pass


@mistake(r"use rocke.dsl's functions, such as exp\(x\)")
def math_on_a_tile(x, y, m, n):
    math.exp(x[m, n])


@mistake("NumPy cannot compute on a tile; use rocke.dsl's")
def numpy_on_a_tile(x, y, m, n):
    np.exp(x[m, n])


@mistake(r"last has a value only inside the loop at \S+py:\d+; give it a first value")
def a_leak_from_a_loop(x, y, m, n):
    for k in tiles(n=8):
        last = x[m, k]
    y[m, n] = last


@mistake("value has a value on only one path through the `if` at .*; give it one first")
def a_leak_from_a_branch(x, y, m, n):
    if m.start > 0:
        value = x[m, n]
    y[m, n] = value + 1


@mistake("parts changes its length.* in the loop .* only the values of tiles and numbers")
def a_list_that_grows(x, y, m, n):
    parts = []
    for k in tiles(n=8):
        parts.append(x[m, k])


@mistake("operation is .* on one path through the `if`")
def an_object_that_depends_on_the_path(x, y, m, n):
    operation = Add()
    if m.start > 0:
        operation = Multiply()
    operation.apply()


@mistake("the result is .*None.* only the values of tiles and numbers can depend on the path")
def a_result_on_one_path(x, y, m, n):
    def positive(value):  # noqa: RET503
        if value > 0:
            return value

    y[m, n] = positive(m.start)


@mistake("f64.*f32")
def exp2_in_fp64(x, y, m, n):
    exp2(x[m, n].to(f64))


@mistake(r"x is a tensor in memory; index it for a tile")
def a_tensor_as_a_tile(x, y, m, n):
    y[m, n] = x * 2


@mistake(r"use size\(name\)")
def a_tensors_shape(x, y, m, n):
    range(x.shape[0])


@mistake("axes have names, and broadcast by those")
def a_new_axis(x, y, m, n):
    m[:, None]


@mistake(r"multiply by dot\(a, b\)")
def the_matrix_operator(x, y, m, n):
    x[m, n] @ x[m, n]


@mistake(r"has the axes \['m', 'n'\], but is indexed by \['n', 'm'\]; keep its order")
def swapped_indices(x, y, m, n):
    x[n, m]


@mistake("no axis 'nn'; .*choose from m, n")
def a_misspelt_axis(x, y, m, n):
    x[m, n].sum("nn")


@mistake("no size 'k'; choose from m, n")
def an_axis_that_no_tensor_has(x, y, m, n):
    tiles(k=8)


@mistake("has 8 along 'n' and another 16; give them one size")
def mismatched_extents(x, y, m, n):
    x[m, n] + zeros(m, n=16)


@mistake(r"for one thread's values, not for tiles; call it in a function for explicit\(\)")
def a_threads_id(x, y, m, n):
    lang.thread_id()


@mistake(r"a condition is one truth value.*use where\(\), any\(\) or all\(\)")
def a_tile_as_a_condition(x, y, m, n):
    while x[m, n] > 0: pass  # fmt: skip  # noqa: E701


@mistake("a pipelined loop cannot be left early")
def a_break_from_a_pipeline(x, y, m, n):
    for _ in pipelined(n=8): break  # fmt: skip  # noqa: E701


@mistake(r"gives a thread \d+ elements; use a smaller one, or loop over tiles\(\)")
def too_large_a_tile(x, y, m, n):
    y[m, n] = (x[m, n] + zeros(i=256, j=128)).sum("i", "j")


@mistake(r"print\(\) takes no `sep`")
def a_keyword_of_print(x, y, m, n):
    print(m, n, sep=",")


def run(body):
    @rocke.kernel
    def wrong(x: In["m n", f32], y: Out["m n", f32]):
        inline(body)(x, y, *grid(m=8, n=8))

    wrong(np.ones((8, 8), np.float32))


@pytest.mark.no_device
@pytest.mark.parametrize(("body", "remedy"), MISTAKES)
def test_a_mistake_is_told_at_its_line_with_a_remedy(body, remedy):
    lines, first = inspect.getsourcelines(body)
    place = f"test_language_control.py:{first + len(lines) - 1}"
    with pytest.raises(rocke.RockeError, match=f"{place}: .*{remedy}"):
        run(body)


def test_a_helper_with_traced_control_flow_is_told_to_be_inline():
    line = undecorated.__code__.co_firstlineno + 1
    with pytest.raises(rocke.IRError, match=f"py:{line}: .*a function that has .*@inline"):
        run(lambda x, y, m, n: undecorated(x[m, n]))


def test_a_function_with_no_source_runs_until_it_needs_that():
    names = {"tiles": tiles}
    exec("def plain(x, y, m, n):\n    y[m, n] = x[m, n]", names)
    exec("def looping(x, y, m, n):\n    for k in tiles(n=8):\n        pass", names)
    run(names["plain"])
    with pytest.raises(rocke.IRError, match="<string>:2: the source of looping cannot be found"):
        run(names["looping"])


def test_a_traceback_has_the_authors_lines():
    def body(x, y, m, n):
        for k in tiles(n=8):
            if k.start > 0:
                continue
            y[m, k] = {}["absent"]

    with pytest.raises(KeyError) as raised:
        run(body)
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.name, last.line) == ("body", 'y[m, k] = {}["absent"]')


def test_mistakes_in_the_whole_of_a_kernel_name_its_definition():
    def caught(x, y, m, n):
        with contextlib.suppress(KeyError):
            if m.start > 0:
                raise KeyError
        y[m, n] = 0

    @rocke.kernel
    def returning(x: In["n"], y: Out["n"]):
        return x[grid(n=64)]

    with pytest.raises(rocke.IRError, match=r"py:\d+: the kernel returning returns <Tile"):
        returning(np.ones(3, np.float32))
    with pytest.raises(rocke.IRError, match=r"py:\d+: the kernel never writes .* y"):
        run(lambda x, y, m, n: None)
    with pytest.raises(rocke.IRError, match=r"py:\d+: an exception left this loop or branch"):
        run(caught)
