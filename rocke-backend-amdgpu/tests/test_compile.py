"""What LLVM would abort on is an exception, with whichever compiler is in use."""

import attrs
import pytest

import rocke
from rocke.ir import OpDef, Vector, f16, f32, f64, global_ptr, i1, i32, shared_ptr
from rocke.lang import KernelBuilder, compute, const, emit, load, store
from rocke_backend_amdgpu import load_to_lds, mfma


def compile_with(target, body):
    with KernelBuilder("k", threads=64, target=target) as builder:
        body(builder.parameter("p", global_ptr))
    return rocke.compile_kernel(builder.kernel, target)


def multiply(target):
    (atom,) = target.mma_atoms

    def body(p):
        terms = load(p, Vector(f16, len(atom.a.elements)))
        store(p, compute(atom.op, terms, terms, const(0, Vector(f32, 4))))

    return compile_with(target, body)


def test_resources_come_from_the_code_object(compiled):
    assert compiled.resources.spills == compiled.resources.lds_bytes == 0
    assert f".vgpr_count:     {compiled.resources.vector_registers}\n" in compiled.assembly()


def test_a_known_kernel_needs_no_child_process(make_target, monkeypatch):
    monkeypatch.delattr("subprocess.run")
    assert "v_mfma_f32_16x16x16_f16" in multiply(make_target()).assembly()


def test_an_atom_that_the_processor_lacks_is_an_error(make_target):
    with pytest.raises(rocke.CompileError, match=r"(?s)gfx942.*mfma\.f32\.16x16x32"):
        multiply(make_target("gfx942", [mfma(16, 32, f16, "f32.16x16x32.f16")]))


def test_a_copy_that_is_too_wide_for_the_processor_is_an_error(make_target):
    def body(p):
        destination = compute("shared_alloc", bytes=1024, align=16, type=shared_ptr)
        window = compute("window", p, const(True, i1))
        emit("amdgpu.load_to_lds_b128", window, const(0, i32), const(True, i1), destination)

    with pytest.raises(rocke.CompileError, match="does not compile for gfx942"):
        compile_with(make_target("gfx942", [load_to_lds(16)]), body)


def test_a_misspelt_intrinsic_is_named(make_target):
    with pytest.raises(rocke.CompileError, match=r"mfma\.f32\.16x16x61f16"):
        multiply(make_target("gfx942", [mfma(16, 16, f16, "f32.16x16x61f16")]))


def test_a_processor_that_llvm_does_not_know_is_an_error(kernel, make_target):
    with pytest.raises(rocke.CompileError, match="gfx9999"):
        rocke.compile_kernel(kernel, make_target("gfx9999"))


def test_a_function_with_no_instruction_is_an_error(make_target):
    with pytest.raises(rocke.CompileError):
        compile_with(make_target(), lambda p: store(p, compute("exp2", load(p, f64))))


def test_an_intrinsic_that_is_new_to_us_still_compiles(make_target):
    sleep = OpDef("sleep", llvm="call void @llvm.amdgcn.s.sleep(i32 3)", effect="write")
    target = attrs.evolve(make_target(), ops=(sleep,))
    assert "s_sleep 3" in compile_with(target, lambda p: emit("sleep")).assembly()


@pytest.mark.parametrize(
    ("flavor", "present", "absent"),
    [
        ("llvm20", ["p8:128:128-", "rsrc.p1(", "amdgpu-no-agpr"], "agpr-alloc"),
        ("llvm22", ["p8:128:128:128:48", "rsrc.p8.p1(", "agpr-alloc"], "p10:32:32"),
        ("llvm23", ["-m:e-", "p10:32:32", "p15:32:32", "rsrc.p8.p1("], "no-agpr"),
        ("llvm24", ["-m:e-", "p10:32:32", "p15:32:32", "rsrc.p8.p1("], "no-agpr"),
    ],
)
def test_each_flavor_has_its_own_spellings(make_target, flavor, present, absent):
    with KernelBuilder("k", threads=64) as builder:
        yes, zero = const(True, i1), const(0, i32)
        window = compute("window", builder.parameter("p", global_ptr), yes)
        emit("window_store", window, zero, yes, zero, immediate=0)
    text = rocke.lower_kernel_to_llvm(builder.kernel, make_target(), flavor=flavor)
    assert all(spelling in text for spelling in present)
    assert absent not in text
