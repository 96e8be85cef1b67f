"""`--emit hip`: clang compiles the source as its heading says, and the emulator runs it."""

import itertools
import re
import shutil
import subprocess
import types

import attrs
import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import test_atomics
import test_workgroups
from random_ir import random_kernel
from rocke._cli.main import main
from rocke._compile._lowering import prepare
from rocke._registry import registry
from rocke.ir import Location, OpDef, Vector, bf16, f16, f32, f64, global_ptr, i1, i8, i16, i32, i64
from rocke.ir._types import element_of, with_element
from rocke.lang import KernelBuilder, branch, compute, const, emit, load, loop, store, thread_id
from rocke.plugin import hookimpl
from rocke.testing import cases, run_case, use_plugins

AMD = ("gfx942", "gfx950", "gfx1151", "gfx1201", "gfx1250")
LANES = 64
RESIZING = {"int": (["sext", "zext"], ["trunc"]), "float": (["fpext"], ["fptrunc"])}
DTYPES = {i8: np.int8, i16: np.int16, i32: np.int32, i64: np.int64}
DTYPES |= {f16: np.float16, bf16: ml_dtypes.bfloat16, f32: np.float32, f64: np.float64}


def source_of(kernel, arch):
    target = rocke.get_target(arch)
    return registry().get("lowerings", "hip", "lowering").lower(prepare(kernel, target), target)


def clang(source, *more):
    if not shutil.which("clang-22"):
        pytest.skip("needs clang-22")
    flags = re.search(r"//   clang (.*) \\\n// (.*) FILE", source).expand(r"\1 \2").split()
    command = ["clang-22", *flags, *more, "-", "-o", "-"]
    done = subprocess.run(
        command, input=source.encode(), capture_output=True, check=False, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def through_hip(kernel, arch="gfx950", compiler=None):
    """As `rocke.compile_kernel`, with a binary that only clang had a hand in."""
    return rocke.CompiledKernel(
        name=kernel.name,
        target=rocke.get_target(arch),
        threads=kernel.threads,
        parameters=tuple((name, value.type) for name, value in kernel.parameters),
        binary=clang(source_of(kernel, arch)),
        origin=None,
    )


@pytest.fixture
def plans_through_hip(monkeypatch):
    def kernels(family, spec, target, *_):
        launches = family.program(spec, target).launches
        return tuple(through_hip(launch.build(), target) for launch in launches)

    monkeypatch.setattr("rocke._compile._kernels._kernels", kernels)


@pytest.mark.slow
@pytest.mark.usefixtures("plans_through_hip")
@pytest.mark.parametrize("family", ["gemm", "grouped_gemm", "attention"])
@pytest.mark.parametrize(
    "name", [n if n == "gfx950" else pytest.param(n, marks=pytest.mark.slow) for n in AMD]
)
def test_a_case_of_each_candidate_agrees_with_float64(family, name):
    def candidate(case):
        return rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec).candidate

    chosen = {candidate(case): case for case in reversed(cases(family, name))}
    assert len(chosen) >= 3
    for case in chosen.values():
        assert run_case(case).failure is None, case.name


@pytest.mark.usefixtures("plans_through_hip")
@pytest.mark.slow
def test_the_backward_cases_agree_with_float64():
    for case in cases("attention_backward", "gfx950"):
        assert run_case(case).failure is None, case.name


def inputs_of(type, random):
    """Each is paired with a few edge values too."""
    shape = (2, LANES, getattr(type, "length", 1))
    if (element := element_of(type)).kind == "float":
        values, edges = random.normal(size=shape) * 40, [0, -0.0, np.inf, np.nan, 1]
    else:
        limit = 2 ** (max(element.bits, 8) - 1)
        values, edges = random.integers(-limit, limit, shape), [0, -1, 1, limit - 1, -limit]
    for lane, pair in enumerate(itertools.product(edges, repeat=2)):
        values[:, lane, 0] = pair
    return values.astype(DTYPES.get(element, np.int8))


def every_op_on(a, b):
    """Each result, by a name. Operands are kept from where the result would be undefined."""
    type, element, table = a.type, element_of(a.type), rocke.get_target("gfx950").op_table
    kind = element.kind
    for name in ("add", "sub", "mul", "and", "or", "xor", "min", "max") * (kind == "int"):
        yield name, compute(name, a, b)
    for name in ("fadd", "fsub", "fmul", "fdiv") * (kind == "float"):
        yield name, compute(name, a, b)
    comparison = "icmp" if kind == "int" else "fcmp"
    for predicate in table[comparison].attributes["predicate"]:
        yield predicate, (holds := compute(comparison, a, b, predicate=predicate))
    yield "select", compute("select", holds, a, b)
    if kind == "float":
        yield "fneg", compute("fneg", a)
        yield "two roundings", compute("fadd", compute("fmul", a, a), b)
        for number in (0.1, -0.0, -np.inf, 6e-8, 65504):
            yield f"constant {number}", const(number, type)
        a = compute("fmin", compute("fmax", a, const(-100, type)), const(100, type))
    elif element != i1:
        small = compute("and", b, const(element.bits - 1, type))
        for name in ("shl", "lshr", "ashr"):
            yield name, compute(name, a, small)
        for name in ("udiv", "urem", "truncdiv"):
            yield name, compute(name, a, compute("add", small, const(2, type)))
        for number in (-3, -(2 ** (element.bits - 1)), 2 ** (element.bits - 1) - 1):
            yield f"constant {number}", compute("ashr", const(number, type), small)
    for other in (i1, i8, i32, i64, f16, bf16, f32):
        if other.kind != kind:
            names = ["sitofp"] if kind == "int" else ["fptosi"] * (other != i1)
        else:
            wider, narrower = RESIZING[kind]
            names = wider * (other.bits > element.bits) + narrower * (other.bits < element.bits)
        for name in names:
            yield f"{name} to {other}", compute(name, a, type=with_element(type, other))
    if element == f32:
        whole = compute("fptosi", a, type=with_element(type, i16))
        yield "casts in one expression", compute("trunc", whole, type=with_element(type, i1))
    if isinstance(type, Vector):
        item = compute("extract", b, index=1)
        yield "insert", compute("insert", a, item, index=0)
        yield "shuffle", compute("shuffle", a, b, indices=(3, 0, 2, 2), type=Vector(element, 4))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "type",
    [i1, i8, i16, i32, i64, f16, bf16, f32, *(Vector(e, 2) for e in (i1, i16, i32, f16, f32))],
    ids=str,
)
def test_each_op_gives_what_it_does_through_llvm(type):
    stored = with_element(type, i8) if element_of(type) == i1 else type
    with KernelBuilder("ops", threads=LANES) as builder:
        given, out = (builder.parameter(name, global_ptr) for name in ("given", "out"))
        lane, size, results = thread_id(), stored.bits // 8, {}
        a, b = (load(given + (lane + side * LANES) * size, stored) for side in range(2))
        if stored != type:
            a, b = (compute("trunc", x, type=type) for x in (a, b))
        for name, result in every_op_on(a, b):
            is_truth = element_of(result.type) == i1
            wide = (
                compute("zext", result, type=with_element(result.type, i8)) if is_truth else result
            )
            store(out + (len(results) * LANES + lane) * 32, wide)
            results[name] = DTYPES[element_of(wide.type)]

    def outputs(compile_kernel):
        out = np.zeros((len(results), LANES * 32), np.uint8)
        inputs = inputs_of(type, np.random.default_rng(0))
        compile_kernel(builder.kernel, "gfx950").launch(1, inputs, out)
        rows = (row.view(dtype) for row, dtype in zip(out, results.values(), strict=True))
        return {name: list(map(str, row)) for name, row in zip(results, rows, strict=True)}

    ours, theirs = outputs(through_hip), outputs(rocke.compile_kernel)
    assert [name for name in results if ours[name] != theirs[name]] == []
    assert len({tuple(row) for row in ours.values()}) > 10


def test_loops_pass_on_their_state_all_at_once():
    def step(i, state):
        a, b, c = state
        return branch(i % 3 == 0, lambda: (b, a, c + a), lambda: (c, a + b, b))

    def rotate(_, state):
        return state[1], state[2], state[0] + state[1]

    with KernelBuilder("rotate", threads=LANES) as builder:
        out, lane = builder.parameter("out", global_ptr), thread_id()
        state = loop(lane, step, (lane, lane + 1, lane * 2), start=-4, step=2)
        for index, value in enumerate(loop(lane % 5, rotate, state)):
            store(out + (lane * 3 + index) * 4, value)

    expected = []
    for lane in range(LANES):
        a, b, c = lane, lane + 1, lane * 2
        for i in range(-4, lane, 2):
            a, b, c = (b, a, c + a) if i % 3 == 0 else (c, a + b, b)
        for _ in range(lane % 5):
            a, b, c = b, c, a + b
        expected.append([a, b, c])
    through_hip(builder.kernel).launch(1, got := np.zeros((LANES, 3), np.int32))
    assert got.tolist() == expected


@pytest.mark.sample(4)
@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("element", DTYPES, ids=str)
def test_a_vector_is_moved_without_its_padding(element, length):
    with KernelBuilder("twice", threads=1) as builder:
        given, out = (builder.parameter(name, global_ptr) for name in ("given", "out"))
        value = load(given, Vector(element, length), align=element.bytes)
        store(out, value + value, align=element.bytes)
    given, out = np.arange(length).astype(DTYPES[element]), np.full(8, 99, DTYPES[element])
    through_hip(builder.kernel).launch(1, given, out)
    assert out.tolist() == [*range(0, 2 * length, 2), *[99] * (8 - length)]


@pytest.mark.slow
@pytest.mark.parametrize("name", AMD)
def test_random_kernels_are_valid_hip(name):
    compiled = 0
    for seed in range(12):
        try:
            source = source_of(random_kernel(seed, rocke.get_target(name)), name)
        except rocke.IRError:
            continue
        assert b"amdgpu_kernel void @random(" in clang(source, "-S", "-emit-llvm", "-O0", "-w")
        compiled += 1
    assert compiled >= 6


def applying(llvm):
    """A plugin with an op of that template, and a kernel that applies it to an array."""
    op = OpDef("mine", {"address": "ptr<global>", "a": "f32"}, llvm=llvm, effect="write")
    plugin = types.SimpleNamespace(rocke_ops=hookimpl(lambda: [op]))
    with use_plugins({"mine": plugin}):
        with KernelBuilder("apply", threads=4, target=rocke.get_target("gfx950")) as builder:
            address = builder.parameter("x", global_ptr) + thread_id() * 4
            emit("mine", address, load(address, f32))
        through_hip(builder.kernel).launch(1, values := np.arange(4, dtype=np.float32))
    return values.tolist()


def test_a_plugins_op_needs_only_its_llvm_template():
    lines = (
        "$tmp = fmul fast float $a, 2.5e+00",
        "$tmp.one = insertelement <2 x float> poison, float 0x3FF0000000000000, i64 0",
        "$tmp.all = shufflevector <2 x float> $tmp.one, <2 x float> poison, "
        "<2 x i32> zeroinitializer",
        "$tmp.last = extractelement <2 x float> $tmp.all, i32 1",
        '$tmp.sum = call float asm "v_add_f32 $$0, $$1, $${2} ; $${3:c}%, \\22u128x2\\22", '
        '"=v,v,v,i"(float $tmp, float $tmp.last, i32 10)',
        "store float $tmp.sum, ptr addrspace(1) $address, align 4, !nontemporal !{i32 1}",
    )
    assert applying("\n".join(lines)) == [1, 3.5, 6, 8.5]


@pytest.mark.parametrize(
    "llvm",
    [
        "$tmp = atomicrmw fadd ptr addrspace(1) $address, float $a monotonic",
        "store volatile float $a, ptr addrspace(1) $address, align 4",
        "$tmp = fcmp ult float $a, $a",
        "call void @elsewhere(float $a)",
        "$tmp = call <2 x i1> @llvm.get.active.lane.mask.v2i1.i32(i32 0, i32 1)",
        "$tmp.i = fptosi float $a to i32\n$tmp = extractelement <2 x i8> <i8 1, i8 2>, i32 $tmp.i",
    ],
)
def test_an_instruction_with_no_translation_is_refused_by_its_op(llvm):
    with pytest.raises(rocke.UnsupportedError, match=r"test_hip_source.py:\d+: mine has an instr"):
        applying(llvm)


def test_an_address_space_that_amd_lacks_is_refused():
    with KernelBuilder("mapped", threads=1) as builder:
        builder.parameter("map", rocke.ir.Pointer("tensor_map"))
    with pytest.raises(rocke.IRError, match="no address space 'tensor_map'"):
        source_of(builder.kernel, "gfx950")


def test_names_that_mean_something_in_cpp_stay_names():
    with KernelBuilder("float", threads=1) as builder:
        out, value = builder.parameter("class", global_ptr), builder.parameter("u32", i32)
        store(out, value)
    odd = Location("a\n#error f32x0 \\", 1)
    ops = tuple(attrs.evolve(op, location=odd) for op in builder.kernel.ops)
    through_hip(attrs.evolve(builder.kernel, ops=ops)).launch(1, got := np.zeros(1, np.int32), 5)
    assert got == 5


def test_the_command_prints_it_for_amd_alone():
    def printed(arch):
        return CliRunner().invoke(main, ["compile", "gemm", "--emit", "hip", "--arch", arch])

    assert b"gemm_" in clang(printed("gfx942").output)
    refused = printed("sm90")
    assert refused.exit_code and "HIP is for AMD targets, and sm90 is not one" in refused.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_atomics_and_reductions_across_workgroups_keep_their_meaning(name, monkeypatch):
    monkeypatch.setattr(rocke, "compile_kernel", through_hip)
    test_atomics.test_every_operation_on_every_type(name)
    test_atomics.test_a_tile_updates_each_element_once_and_within_the_view(name)
    test_workgroups.test_groups_of_different_sizes_with_tiles_of_several_layouts_and_types(name)
