"""The builder's errors, and the LLVM IR that a kernel lowers to."""

import copy
import pickle

import attrs
import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke.ir import Location, OpDef, Vector, bf16, f16, f32, global_ptr, i32, i64
from rocke.lang import (
    KernelBuilder,
    branch,
    compute,
    const,
    divmod_unsigned,
    load,
    loop,
    store,
    thread_id,
    wave_id,
    when,
)


def build(body, target=None):
    with KernelBuilder("k", threads=32, target=target) as builder:
        body(*(builder.parameter(*p) for p in (("p", global_ptr), ("n", i32), ("x", f32))))
    return builder.kernel


def escape(p, n, x):
    inner = []
    when(n > 0, lambda: inner.append(n + 1))
    store(p, inner[0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, n, x: n + x, "cannot mix i32 and f32"),
        (lambda p, n, x: n + n.to(i64), "cannot mix i32 and i64"),
        (lambda p, n, x: n * 0.5, "0.5 is no i32"),
        (lambda p, n, x: n + 2**32, "does not fit in i32"),
        (lambda p, n, x: n / 2, "use //"),
        (lambda p, n, x: n // 0, "division by zero"),
        (lambda p, n, x: x & 1, "not defined for f32"),
        (lambda p, n, x: 1 if n > 0 else 2, "no truth in Python"),
        (lambda p, n, x: range(n), r"use loop\(\)"),
        (lambda p, n, x: when(n, lambda: None), "a condition is an i1"),
        (lambda p, n, x: loop(n, lambda i, s: s + i, 0), r"use const\(\)"),
        (lambda p, n, x: loop(n, lambda i, s: (x,), (n,)), "state.0 changes from i32 to f32"),
        (lambda p, n, x: loop(n, lambda i, s: None, None, step=0), "must be positive"),
        (lambda p, n, x: branch(n > 0, lambda: n, lambda: None), "changes from"),
        (lambda p, n, x: compute("exp3", x), "did you mean 'exp2'"),
        (lambda p, n, x: store(n, x), "an address is a pointer"),
        (lambda p, n, x: wave_id(), "pass `target=`"),
        (lambda p, n, x: n < 2**31, "does not fit in i32"),
        (lambda p, n, x: loop(2**31, lambda i, s: None, None), "does not fit in i32"),
        (lambda p, n, x: (n > 0) + (n > 1), "truth values have only"),
        (lambda p, n, x: (n > 0) < (n > 1), "have no order"),
        (lambda p, n, x: store(p, 0.0), "must be a traced value"),
        (lambda p, n, x: n.to("fp32"), "not a scalar type"),
        (lambda p, n, x: load(p, float), "not an IR type"),
        (lambda p, n, x: compute("window", p, n > 0) + 16, "of class address"),
        (lambda p, n, x: KernelBuilder("k", threads=256 / 4), "a positive int, not 64.0"),
        (lambda p, n, x: KernelBuilder("k", threads=1, target="toy"), "get_target"),
        (escape, "in the body of a loop or a branch that has ended"),
    ],
)
def test_a_mistake_is_reported_at_the_authors_line(body, message):
    with pytest.raises(rocke.IRError, match=rf"test_lang\.py:\d+: .*{message}"):
        build(body)


@pytest.mark.parametrize(
    "undefined",
    [
        lambda n: compute("shl", n, const(32, i32)),
        lambda n: compute("ashr", n, const(-1, i32)),
        lambda n: divmod_unsigned(n, n * 0)[0],
    ],
)
def test_arithmetic_that_is_certainly_undefined_is_refused(toy, undefined):
    kernel = build(lambda p, n, x: store(p + undefined(n), n & 0xFFFF0000))
    with pytest.raises(rocke.IRError, match=r"test_lang\.py:\d+: .* is undefined"):
        rocke.lower_kernel_to_llvm(kernel)


def test_values_need_a_builder():
    with pytest.raises(rocke.IRError, match="no kernel is being built"):
        thread_id()


def test_records_are_carried_through_loops():
    @attrs.frozen
    class Running:
        total: object
        label: str

    def body(p, n, x):
        last = loop(n, lambda i, s: {"a": Running(s["a"].total + x, "s")}, {"a": Running(x, "s")})
        assert last["a"].label == "s"
        store(p, last["a"].total)

    (carried,) = (op.results for op in build(body).walk() if op.name == "for")
    assert [value.type for value in carried] == [f32]


def test_a_loop_and_a_branch_lower_to_blocks_and_phis(toy):
    def body(p, n, x):
        store(p, loop(n, lambda i, s: branch(i == thread_id(), lambda: s * 2, lambda: s), x))

    text = rocke.lower_kernel_to_llvm(build(body), arch="toy")
    assert "define toy_kernel void @k(ptr addrspace(1) %arg.p, i32 %arg.n, float %arg.x)" in text
    assert "%v3 = phi float [ %arg.x, %entry ], [ %v8, %if6.end ]" in text
    assert "%v8 = phi float [ %v7, %if6.then ], [ %v3, %if6.else ]" in text
    assert "store float %v3, ptr addrspace(1) %arg.p, align 4" in text
    assert "attributes #0 = { t32 }" in text


@pytest.mark.parametrize(
    ("number", "type", "literal"),
    [
        (-2, i32, "i32 -2"),
        (1.5, f16, "half bitcast (i16 u0x3E00 to half)"),
        (-0.0, f32, "float bitcast (i32 u0x80000000 to float)"),
        (float("inf"), bf16, "bfloat bitcast (i16 u0x7F80 to bfloat)"),
        (0, Vector(f32, 4), "<4 x float> zeroinitializer"),
        (7, Vector(i32, 2), "<2 x i32> splat (i32 7)"),
    ],
)
def test_constants_keep_their_bits(toy, number, type, literal):
    kernel = build(lambda p, n, x: store(p, const(number, type)))
    assert f"store {literal}," in rocke.lower_kernel_to_llvm(kernel, arch="toy")


def test_the_flavor_comes_from_the_argument_the_environment_or_the_compiler(toy, monkeypatch):
    kernel = build(lambda p, n, x: store(p, thread_id()))
    assert "= thread" in rocke.lower_kernel_to_llvm(kernel)
    monkeypatch.setenv("ROCKE_LLVM_FLAVOR", "new")
    assert "= new" in rocke.lower_kernel_to_llvm(kernel)
    assert "= thread" in rocke.lower_kernel_to_llvm(kernel, flavor="old")
    with pytest.raises(rocke.ArgumentError, match="choose from new, old"):
        rocke.lower_kernel_to_llvm(kernel, flavor="llvm1")


def test_a_plugin_adds_an_op_and_a_pass(toy, hooks):
    twice = OpDef("twice", {"a": "T"}, {"out": "T"}, "$tmp = $$ ${a.suffix} $a\n$out = $tmp")

    def replace_negation(kernel, target):
        ops = (attrs.evolve(op, name="twice") if op.name == "fneg" else op for op in kernel.ops)
        return attrs.evolve(kernel, ops=tuple(ops))

    extra = hooks(ops=[twice], passes=[rocke.plugin.Pass(name="p", run=replace_negation)])
    with rocke.testing.use_plugins({**toy.plugins, "extra": extra}, installed=False):
        text = rocke.lower_kernel_to_llvm(build(lambda p, n, x: store(p, -x)))
        assert '"name":"twice"' in rocke.get_target().pack()
    assert "  %t2 = $ f32 %arg.x\n  %v1 = %t2\n" in text


def test_a_file_name_is_escaped_in_the_line_table(toy):
    kernel = build(lambda p, n, x: store(p, x))
    op = attrs.evolve(kernel.ops[0], location=Location('a"\n.py', 4))
    text = rocke.compile_kernel(attrs.evolve(kernel, ops=(op,))).llvm_ir
    assert 'filename: "a\\22\\0A.py"' in text
    assert "DILocation(line: 4" in text


def test_a_targets_digest_follows_its_contents_not_their_order(target):
    reordered = dict(reversed(target.queues.items()))
    assert attrs.evolve(target, queues=reordered, ops=target.ops[::-1]).digest == target.digest
    assert attrs.evolve(target, shared_bytes=1).digest != target.digest


def test_a_bf16_constant_has_the_bits_that_ml_dtypes_gives():
    ties = [1 + n / 256 + tiny for n in range(4) for tiny in (0, 2**-20, -(2**-20))]
    numbers = [*ties, 0.1, 1e-40, 3.39e38, 3.4e38, 1e300, 0.0, np.inf, np.nan]
    for number in (*numbers, *(-number for number in numbers)):
        with KernelBuilder("k", threads=1) as builder:
            const(number, bf16)
        with np.errstate(over="ignore"):
            expected = np.array(number, ml_dtypes.bfloat16).view(np.uint16)
        assert builder.kernel.ops[0].attributes["value"] == expected, number


def test_a_type_is_the_same_however_it_is_made():
    type = Vector(f32, 4)
    others = Vector(length=np.int64(4), element=f32), pickle.loads(pickle.dumps(type))
    assert {type, *others, copy.deepcopy(type)} == {type}
    assert type not in (Vector(f32, 2), Vector(bf16, 4))
