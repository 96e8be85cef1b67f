"""Folding, CSE and DCE keep a kernel's meaning, as a small interpreter sees it."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from rocke.ir import global_ptr, i8, i32, i64, optimize, parse, serialize, verify
from rocke.lang import (
    KernelBuilder,
    branch,
    const,
    divmod_unsigned,
    load,
    loop,
    maximum,
    minimum,
    store,
    thread_id,
    when,
    where,
)


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def interpret(kernel, *arguments):
    """The integers that one thread stores. Values are kept signed."""
    values = {v: a for (_, v), a in zip(kernel.parameters, (0, *arguments), strict=True)}
    stored = []

    def apply(op, a=None, b=None, c=None):
        top = 2 ** getattr(op.operands[-1].type, "bits", 0) if op.operands else 0
        name = op.attributes.get("predicate", op.name)
        plain = {"and": "and_", "or": "or_", "slt": "lt", "sle": "le", "sgt": "gt", "sge": "ge"}
        special = {
            "const": lambda: op.attributes["value"],
            "select": lambda: b if a else c,
            "min": lambda: min(a, b),
            "max": lambda: max(a, b),
            "shl": lambda: a << b,
            "ashr": lambda: a >> b,
            "udiv": lambda: a % top // (b % top),
            "truncdiv": lambda: int(a / b),
            "zext": lambda: a % top,
            "sext": lambda: a,
            "trunc": lambda: a,
        }
        return (
            special[name]() if name in special else getattr(operator, plain.get(name, name))(a, b)
        )

    def run(ops, arguments=(), given=()):
        values.update(zip(arguments, given, strict=True))
        for op in ops:
            operands = [values[operand] for operand in op.operands]
            if op.name == "yield":
                return operands
            if op.name == "global_store":
                stored.append(operands[1])
                results = []
            elif op.name == "if":
                results = run(op.regions[0 if operands[0] else 1].ops)
            elif op.name == "for":
                results = operands[3:]
                for index in range(*operands[:3]):
                    results = run(op.regions[0].ops, op.regions[0].arguments, [index, *results])
            else:
                results = [signed(int(apply(op, *operands)), op.results[0].type.bits)]
            values.update(zip(op.results, results, strict=True))
        return None

    run(kernel.ops)
    return stored


def build(body):
    with KernelBuilder("k", threads=1) as builder:
        body(*(builder.parameter(*p) for p in (("out", global_ptr), ("x", i32), ("y", i32))))
    return builder.kernel


def names(kernel):
    return [op.name for op in optimize(kernel).walk() if op.name not in ("const", "yield")]


STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
    minimum,
    maximum,
    lambda a, b: a << (b & 31),
    lambda a, b: a >> (b & 31),
    lambda a, b: a // (b | 1),
    lambda a, b: divmod_unsigned(a, b | 1)[0],
    lambda a, b: where((a < b) ^ (a != 0), a, b),
    lambda a, b: ((a >= b) & (b <= 1) | (a == b)).to(i32),
    lambda a, b: (a.to(i8).to(i64) * b.to(i64) >> 3).to(i32),
    lambda a, b: branch(a > b, lambda: a - b, lambda: a + b),
    lambda a, b: loop(b & 3, lambda i, s: (s[1] + i, s[0] - b, s[2] * 2), (a, b, a))[0],
]
INTEGERS = st.sampled_from([0, 1, -1, 2, 31, 2**31 - 1, -(2**31)]) | st.integers(-999, 999)
INDEX = st.integers(0, 99)


@settings(max_examples=300)
@given(
    st.lists(INTEGERS, min_size=4, max_size=4),
    st.lists(st.tuples(st.sampled_from(STEPS), INDEX, INDEX, st.booleans()), max_size=14),
)
def test_optimizing_changes_no_result(numbers, steps):
    def body(out, x, y):
        pool = [x, y, const(numbers[0], i32), const(numbers[1], i32)]
        for step, first, second, is_stored in steps:
            pool.append(step(pool[first % len(pool)], pool[second % len(pool)]))
            if is_stored:
                store(out, pool[-1])
        store(out, pool[-1])

    kernel = build(body)
    optimized = optimize(kernel)
    assert verify(optimized) == []
    assert interpret(parse(serialize(optimized)), *numbers[2:]) == interpret(kernel, *numbers[2:])


@given(st.integers(-500, 500), st.integers(-17, 17).filter(bool))
def test_division_rounds_down_as_in_python(a, b):
    kernel = build(lambda out, x, y: [store(out, v) for v in (x // y, x % y, x // b, x % b)])
    assert interpret(kernel, a, b) == [a // b, a % b] * 2


def test_constants_and_identities_fold_away():
    kernel = build(lambda out, x, y: store(out, (x * (const(3, i32) - 2) + y * 0) & -1))
    assert names(kernel) == ["global_store"]


def test_a_constant_branch_is_replaced_by_its_arm():
    kernel = build(lambda out, x, y: store(out, branch(False, lambda: x + y, lambda: x * y)))
    assert names(kernel) == ["mul", "global_store"]


def test_equal_ops_merge_but_loads_do_not():
    def body(out, x, y):
        for _ in range(2):
            store(out, load(out, i32) + (x ^ y))

    assert names(build(body)).count("xor") == 1
    assert names(build(body)).count("global_load") == 2


def test_a_value_is_not_shared_with_a_region_that_has_ended():
    def body(out, x, y):
        when(x > 0, lambda: store(out, x * y))
        store(out, x * y)

    assert names(build(body)).count("mul") == 2


def test_unused_values_never_change_the_output():
    def body(out, x, y, unused):
        if unused:
            _ = x * y, thread_id(), load(out, i32), loop(x, lambda i, s: s + i, y)

        def step(i, state):
            return [state[0] + x * y, *(extra * state[0] for extra in state[1:])]

        store(out, loop(x, step, [y, x] if unused else [y])[0])

    kernels = (build(lambda *a, unused=unused: body(*a, unused)) for unused in (False, True))
    plain, cluttered = (serialize(optimize(kernel), locations=False) for kernel in kernels)
    assert plain == cluttered
