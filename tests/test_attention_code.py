"""What attention's dispatched kernels and its schedules look like in the final code objects."""

import itertools
import re

import pytest

import rocke
from attention_schedules import banded
from machine_code import main_loop, others_per_mflop
from rocke._compile import find_toolchain
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_attention import AttentionRequest

TRITONS_COUNT = {"gfx950": 266, "gfx942": 415}


def prefill(arch, features=128, spec=None, **fields):
    sizes = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096}
    fields = {**sizes, "dtype": "bf16", "causal": "top_left", **fields}
    return rocke.dispatch(AttentionRequest(**fields, hdim_q=features, arch=arch), spec=spec)


def is_llvm20(arch):
    return find_toolchain(rocke.get_target(arch)).flavor == "llvm20"


def loop_of(choice):
    return main_loop(choice.compile().kernels[0].binary)


@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize(
    "fields",
    [{}, {"seqlen_q": 200, "dtype": "fp16"}, {"page_size": 16, "inputs": "block_table,seqused_k"}],
    ids=["long", "short", "paged"],
)
def test_the_main_loop_has_no_spills(amd, features, fields):
    loop = loop_of(prefill(amd, features, **fields))
    assert [i.mnemonic for i in loop if re.search("scratch|(read|write)lane", i.mnemonic)] == []


def test_the_main_loop_is_about_as_lean_as_tritons(amd):
    if is_llvm20(amd):
        pytest.skip("Triton's count is from LLVM 22")
    assert others_per_mflop(loop_of(prefill(amd))) <= 1.15 * TRITONS_COUNT[amd]


def test_the_mask_free_loop_selects_nothing_for_each_score():
    def selections(mask_free):
        loop = loop_of(prefill("gfx950", spec={"mask_free": mask_free}))
        return sum("cndmask" in i.mnemonic for i in loop)

    scores = 16
    assert selections(True) < scores <= selections(False)


def test_interleaving_puts_the_softmax_between_the_matrix_instructions(amd):
    def alternations(interleave):
        loop = loop_of(prefill(amd, spec={"atom": 32, "tile_q": 128, "interleave": interleave}))
        kinds = [bool(i.flops) for i in loop if i.flops or re.search("exp|sub_f32", i.mnemonic)]
        return sum(a != b for a, b in itertools.pairwise(kinds))

    assert alternations(False) <= 2 < 8 <= alternations(True)


@pytest.mark.parametrize(
    ("order", "waits"),
    [
        ({"staggered": False}, [8]),
        ({"early_v": False}, [12, 16]),
        ({"early_v": True}, [8, 20]),
    ],
)
def test_the_waits_follow_from_the_order_of_issue(order, waits):
    """A tile is four copies. Those that were issued after the one awaited stay in flight."""
    if is_llvm20("gfx950"):
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    spec = {"k_buffers": 3, "v_buffers": 3, "direct": True, **order}
    loop = loop_of(prefill("gfx950", spec=spec))
    assert sorted(i.counts["vm"] for i in loop if "vm" in i.counts)[: len(waits)] == waits


@pytest.mark.parametrize("banks", ["swizzled", "padded"])
def test_either_remedy_for_bank_conflicts_works(amd, emulation, banks):
    spec = {"banks": banks, "v_buffers": 0, "splits": 2}
    assert run_case(Case(name="banks", request=banded(amd), spec=spec)).failure is None
    assert emulation.counters["lds_bank_conflicts"] == 0


@pytest.mark.parametrize("name", ["gfx942", "gfx950", "sm90"])
def test_no_advice_makes_a_request_fall_back_to_the_scalar_kernel(name):
    sizes = [1, 8, 20, 32, 64, 96, 128, 160, 192, 224, 256]
    storages = [{}, {"page_size": 16, "inputs": "block_table"}]
    types = [{}, {"kv_dtype": "float8_e5m2"}, {"dtype": "float8_e5m2", "out_dtype": "fp16"}]
    for features, of_v, storage, type in itertools.product(sizes, sizes[1::3], storages, types):
        choice = prefill(name, features, hdim_v=of_v, **storage, **type)
        assert choice.candidate == ("wide" if max(features, of_v) > 128 else "tiled"), (
            choice.explanation
        )
