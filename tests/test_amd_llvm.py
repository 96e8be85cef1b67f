"""The conformance cases and gfx950's errata, with the `libLLVM` that ROCKE_TEST_LLVM names."""

import os

import pytest

import amd_llvm
import rocke
import test_atomics
import test_errata as errata
import test_negated_vectors
import test_workgroups
from rocke._compile._compiler import find_toolchain
from rocke.testing import cases, run_case, use_plugins
from rocke_backend_amdgpu import _toolchain
from rocke_backend_amdgpu._comgr import FIRST_LLVM
from rocke_backend_amdgpu._dialect import NO_PACKED_F32
from rocke_family_gemm import GemmRequest
from stub_rocm import run_in
from test_errata import MISCOMPUTED, crossed, disassembled, early_uses, stubs  # noqa: F401

PATH = os.environ.get("ROCKE_TEST_LLVM") or pytest.skip(
    "set ROCKE_TEST_LLVM to AMD's libLLVM", allow_module_level=True
)
WMMA = ("gfx1151", "gfx1201", "gfx1250")


def conformance_cases():
    """The WMMA targets take a family's cases in turn, and the rest of theirs are slow. So does
    gfx942, for the families that use no matrix instruction.
    """
    for arch in ("gfx950", "gfx942", *WMMA):
        for number, family in enumerate(rocke.families()):
            has_products = "gemm" in family or "attention" in family
            sharing, first = (WMMA, 0) if has_products else (("gfx942", *WMMA), number)
            for index, case in enumerate(cases(family, arch), first):
                is_slow = arch in sharing and arch != sharing[index % len(sharing)]
                marks = [pytest.mark.slow] * is_slow
                yield pytest.param(case, id=f"{arch}-{family}-{case.name}", marks=marks)


@pytest.fixture(scope="module", autouse=True)
def _compiled_by_amd():
    """It compiles in this process, which is faster. If LLVM aborts, the run fails all the same."""
    with use_plugins({"amd-llvm": amd_llvm.plugin(PATH)}), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_toolchain, "isolated", lambda function, *arguments: function(*arguments))
        yield


def test_it_emits_the_faulty_encoding_only_if_the_ban_is_lifted_and_nothing_repairs_it(crossed):  # noqa: F811
    llvm, llvm_ir = amd_llvm.AmdLlvm(PATH, "gfx950"), rocke.lower_kernel_to_llvm(crossed, "gfx950")
    banned, lifted = (
        disassembled(llvm.translate(text, assembly=False))
        for text in (llvm_ir, llvm_ir.replace(NO_PACKED_F32, ""))
    )
    assert MISCOMPUTED.search(lifted) and not MISCOMPUTED.search(banned)
    errata.test_a_users_kernel_keeps_its_packed_arithmetic_and_its_result(crossed)


@pytest.mark.parametrize("features", [64, 128, 256])
def test_fp8_prefill_waits_for_its_products(features):
    errata.test_fp8_attention_waits_for_its_products(features, {"causal": "top_left"})


def test_the_c_runtime_repairs_its_code_too(crossed, stubs, tmp_path):  # noqa: F811
    llvm_ir = rocke.lower_kernel_to_llvm(crossed, "gfx950").replace(NO_PACKED_F32, "")
    made = amd_llvm.AmdLlvm(PATH, "gfx950").translate(llvm_ir, assembly=False)
    (tmp_path / "made").write_bytes(made)
    rocke.build_bundle(tmp_path / "bundle", [GemmRequest(8, 8, 8, arch="gfx950")], binaries=False)
    run_in(tmp_path, errata.IN_C, tmp_path / "bundle", **stubs)
    loaded = disassembled((tmp_path / "loaded").read_bytes())
    assert MISCOMPUTED.search(disassembled(made))
    assert "v_pk_fma_f32" in loaded and not MISCOMPUTED.search(loaded)


@pytest.mark.parametrize("name", ["gfx950", *WMMA])
def test_atomics_and_fences_keep_their_meaning(name):
    if amd_llvm.AmdLlvm(PATH, name).llvm_major < FIRST_LLVM.get(name, 0):
        pytest.skip(f"a comgr with this LLVM is refused for {name}")
    test_atomics.test_every_operation_on_every_type(name)
    test_workgroups.test_groups_of_different_sizes_with_tiles_of_several_layouts_and_types(name)


@pytest.mark.parametrize("element", test_negated_vectors.ELEMENTS, ids=str)
def test_a_negated_vector_changes_every_sign(element):
    test_negated_vectors.test_every_element_changes_its_sign("gfx950", element)


@pytest.mark.parametrize("case", list(conformance_cases()))
def test_a_case_is_right_and_clear_of_the_errata(case):
    arch = case.request.arch
    if amd_llvm.AmdLlvm(PATH, arch).llvm_major < FIRST_LLVM.get(arch, 0):
        pytest.skip(f"a comgr with this LLVM is refused for {arch}")
    assert PATH in find_toolchain(rocke.get_target(arch)).identity
    outcome = run_case(case)
    assert outcome.failure is None
    if arch == "gfx950":
        for kernel in outcome.choice.compile().kernels:
            assert not MISCOMPUTED.search(code := disassembled(kernel.binary))
            assert early_uses(code) == []
