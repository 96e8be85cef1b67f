"""What the final code objects look like. LLVM can undo a prefetch or a partial wait unnoticed."""

import re
import runpy
from pathlib import Path

import pytest

import rocke
from machine_code import instructions, main_loop, others_per_mflop
from rocke._compile import find_toolchain
from rocke.testing import cases, run_case
from rocke_family_gemm import GemmRequest


def dispatched(arch, shape=(4096, 4096, 4096), dtype="bf16", **options):
    request = GemmRequest(*shape, dtype, layout=options.pop("layout", "RCR"), arch=arch)
    return rocke.dispatch(request, **options).compile().kernels[0]


def is_fetch(instruction):
    return instruction.mnemonic.startswith("buffer_load")


def is_copy_to_lds(instruction):
    return is_fetch(instruction) and instruction.word >> 16 & 1


def is_llvm20(arch):
    return find_toolchain(rocke.get_target(arch)).flavor == "llvm20"


def test_the_large_kernels_main_loop_is_lean(amd):
    assert others_per_mflop(main_loop(dispatched(amd).binary)) <= 110


@pytest.mark.parametrize("candidate", ["large", "medium", "skinny", "general"])
def test_prefetch_stays_in_flight_across_the_matrix_instructions(amd, candidate):
    loop = main_loop(dispatched(amd, candidate=candidate).binary)
    if is_llvm20(amd) and any(map(is_copy_to_lds, loop)):
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    fetches, in_flight, overlapped = sum(map(is_fetch, loop)), 0, []
    for instruction in loop * 2:
        in_flight = min(in_flight + is_fetch(instruction), instruction.counts.get("vm", 99))
        if instruction.flops:
            overlapped.append(in_flight >= fetches)
    assert fetches
    assert all(overlapped[len(overlapped) // 2 :])


@pytest.mark.parametrize("layout", ["RCR", "RRR", "CCC", "CRR"])
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 4096), (1024, 1028, 1028), (64, 8192, 8196), (1023, 1023, 1023)]
)
def test_dispatched_kernels_do_not_spill(amd, shape, layout):
    resources = dispatched(amd, shape, layout=layout).resources
    assert (resources.spills, resources.scratch_bytes) == (0, 0)


def test_a_derived_partial_wait_survives_llvm_22_and_is_tightened_by_20(amd):
    spec = {"pipeline": "compv4", "direct_to_lds": True, "stages": 3}
    loop = main_loop(dispatched(amd, candidate="general", spec=spec).binary)
    expected = [sum(map(is_fetch, loop))] + [0] * is_llvm20(amd)
    assert [i.counts["vm"] for i in loop if "vm" in i.counts] == expected


@pytest.mark.parametrize(("swizzle", "conflicts"), [(True, False), (False, True)])
def test_the_swizzle_removes_bank_conflicts(amd, emulation, swizzle, conflicts):
    request, spec = GemmRequest(256, 256, 128, arch=amd), {"lds_swizzle": swizzle}
    case = rocke.plugin.Case(name="one tile", request=request, candidate="large", spec=spec)
    assert run_case(case).failure is None
    assert bool(emulation.counters["lds_bank_conflicts"]) == conflicts


def forms(binary):
    """Its matrix instructions, transposing reads, lane exchanges and copies to LDS."""
    for instruction in instructions(binary):
        if re.search(r"mfma|_tr_|permute|permlane|swizzle|_lds", instruction.mnemonic):
            yield instruction.mnemonic
        elif is_copy_to_lds(instruction):
            yield f"{instruction.mnemonic} lds"


def test_every_form_that_we_emit_is_also_in_a_kernel_of_tritons(amd):
    pytest.importorskip("triton", reason="the independent kernels are compiled by Triton")
    path = Path(__file__).parents[1] / "rocke-emulator" / "tests" / "triton_kernels.py"
    corpus = runpy.run_path(str(path))["corpus"](amd)
    theirs = {form for kernel in corpus.values() for form in forms(kernel.binary)}

    ours = set()
    for case in cases("gemm", amd) + cases("attention", amd):
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        ours.update(form for kernel in choice.compile().kernels for form in forms(kernel.binary))
    target = rocke.get_target(amd)
    assert len(ours) >= 1 + len(target.mma_atoms + target.copy_atoms + target.transpose_atoms)
    assert ours - theirs == set()
