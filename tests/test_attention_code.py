"""What attention's dispatched kernels and its schedules look like in the final code objects."""

import itertools
import re
import shutil

import attrs
import ml_dtypes
import numpy as np
import pytest

import rocke
from machine_code import conflicts_per_mflop, main_loop, matrix_busy, others_per_mflop, vm_waits
from rocke._compile._compiler import find_toolchain
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_backend_amdgpu._toolchain import _unknown_call
from rocke_family_attention import (
    AttentionRequest,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)

TRITONS_COUNT = {"gfx950": 266, "gfx942": 415}
PAGED = {"page_size": 16, "inputs": "block_table,seqused_k"}
DECODE = {"batch": 32, "seqlen_q": 1, "seqlen_k": 8192, "causal": None}
KINDS = {
    "long": {},
    "short": {"seqlen_q": 200, "dtype": "fp16"},
    "paged": PAGED,
    "decode": DECODE,
    "paged decode": DECODE | PAGED,
}
every_kind = pytest.mark.parametrize(
    ("features", "kind"), list(itertools.product([64, 128, 256], KINDS))
)


def prefill(arch, features=128, spec=None, **fields):
    sizes = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096}
    fields = {**sizes, "dtype": "bf16", "causal": "top_left", **fields}
    return rocke.dispatch(AttentionRequest(**fields, hdim_q=features, arch=arch), spec=spec)


def is_llvm20(arch):
    return find_toolchain(rocke.get_target(arch)).flavor == "llvm20"


def loop_of(choice):
    return main_loop(choice.compile().kernels[0].binary)


def counters_for(spec, request, steps):
    """Of one workgroup for each split, that takes so many whole steps."""
    sizes = {"batch": 1, "nhead_q": 4, "nhead_k": 1, "seqlen_q": min(request.seqlen_q, 4)}
    keys = steps * spec.tile_k * spec.splits
    smaller = attrs.evolve(request, **sizes, seqlen_k=keys, causal=None)
    with rocke.emulate(check=True) as emulation:
        assert run_case(Case(name="same kernel", request=smaller, spec=spec)).failure is None
    return emulation.counters


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dropout", "sparse", "fp8", "int8"])
def test_the_other_kinds_of_prefill_have_no_spills(amd, kind):
    fields = {
        "dropout": {"dropout_p": 0.1},
        "sparse": {"block_q": 128, "block_k": 128, "inputs": "block_mask"},
        "fp8": {"products": "fp8", "dtype": "fp8_fnuz" if amd == "gfx942" else "fp8"},
        "int8": {"products": "int8"},
    }
    assert {k.resources.spills for k in prefill(amd, **fields[kind]).compile().kernels} == {0}


@pytest.mark.sample(1)
@every_kind
def test_a_dispatched_kernel_has_no_spills_and_its_loop_no_bank_conflicts(amd, features, kind):
    choice = prefill(amd, features, **KINDS[kind])
    loop = loop_of(choice)
    assert [i.mnemonic for i in loop if re.search("scratch|(read|write)lane", i.mnemonic)] == []
    if not is_llvm20(amd):
        assert {kernel.resources.spills for kernel in choice.compile().kernels} == {0}
    short, long = (counters_for(choice.spec, choice.request, steps) for steps in (3, 5))
    assert conflicts_per_mflop(loop, short, long) == 0


@pytest.mark.sample(1)
@pytest.mark.parametrize("features", [128, 256])
def test_decoding_fp8_spills_nothing(amd, features):
    loop = loop_of(prefill(amd, features, kv_dtype="float8_e5m2"))
    assert [i.mnemonic for i in loop if "scratch" in i.mnemonic] == []


@pytest.mark.sample(2)
@every_kind
def test_on_gfx950_no_wait_drains_the_loads(features, kind):
    choice = prefill("gfx950", features, **KINDS[kind])
    if is_llvm20("gfx950") and choice.spec.direct:
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    assert min(vm_waits(loop_of(choice))) > 0


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["long", "paged", "paged decode"])
def test_the_counted_lap_is_what_the_emulator_executes(amd, kind):
    """On normal scores a lazy softmax rescales only in its first step."""
    choice = prefill(amd, **KINDS[kind])
    short, long = (counters_for(choice.spec, choice.request, steps) for steps in (4, 7))
    kinds = ("salu", "valu", "mfma", "smem", "vmem", "lds", "branch", "wait", "barrier")
    laps = 3 * choice.spec.waves * choice.spec.splits
    assert sum(long[key] - short[key] for key in kinds) == laps * len(loop_of(choice))


def test_the_main_loop_is_leaner_than_tritons(amd):
    assert others_per_mflop(loop_of(prefill(amd))) < TRITONS_COUNT[amd]


@pytest.mark.skipif(not shutil.which("llvm-mca-22"), reason="needs LLVM 22's tools")
def test_the_main_loop_keeps_the_matrix_unit_busy(amd):
    (kernel,) = (choice := prefill(amd)).compile().kernels
    if is_llvm20(amd) and choice.spec.direct:
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    assert matrix_busy(kernel.binary, main_loop(kernel.binary), amd) >= 0.62


def test_a_lazy_softmax_is_spread_between_the_matrix_instructions(amd):
    loop = loop_of(prefill(amd))
    order = "".join("x" if i.flops else "e" for i in loop if i.flops or "v_exp" in i.mnemonic)
    first, *others = map(len, re.findall("e+", order))
    assert first <= 8
    assert max(others) <= 2


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_lazy_softmax_follows_scores_that_rise_and_keeps_a_nan(amd, dtype):
    """The peak moves in some steps and stays in others."""
    q, k = np.zeros((1, 1, 70, 64), dtype), np.zeros((1, 1, 640, 64), dtype)
    q[..., 0], k[..., 0] = np.linspace(-1, 1, 70), np.arange(640) // 16
    v = np.random.default_rng(0).uniform(1, 2, k.shape).astype(dtype)
    weights = np.exp(np.float64(q) @ np.float64(k).swapaxes(2, 3))
    expected = weights @ np.float64(v) / weights.sum(-1, keepdims=True)
    result = scaled_dot_product_attention(q, k, v, scale=1, arch=amd)
    np.testing.assert_allclose(np.float64(result), expected, rtol=float(ml_dtypes.finfo(dtype).eps))

    k.view(np.uint16)[0, 0, 300, 0] = 0x7FFF
    assert np.isnan(scaled_dot_product_attention(q, k, v, scale=1, arch=amd)).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("queries", [1, 80])
@pytest.mark.parametrize("page", [2, 16, 48])
def test_reading_by_pages_keeps_to_the_window_the_length_and_the_cache(amd, queries, page):
    """Q is 0, so a result is the mean of the values in its window."""
    length, window, pages = 331, 140, 384 // page
    values = np.arange(384.0)
    first, lost = length - queries - window, [240 // page, 288 // page]
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)
    cache = np.empty((pages, page, 1, 64), np.float16)
    stored = np.where((values >= first) & (values < length), values, np.nan)
    cache[table] = stored.reshape(pages, page, 1, 1)
    table[lost], table[: first // page], table[-(-length // page) :] = (-1, pages), 2**30, -(2**31)
    values.reshape(pages, page)[lost] = 0

    q = np.zeros((1, queries, 1, 64), np.float16)
    options = {"cache_seqlens": np.int32([length]), "block_table": table[None], "arch": amd}
    result = flash_attn_with_kvcache(q, cache, cache, window_size=(window, 0), **options)
    expected = [values[start : start + window + 1].mean() for start in first + np.arange(queries)]
    np.testing.assert_allclose(result[0, :, 0], np.c_[expected].repeat(64, 1), rtol=2**-10)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["long", "paged"])
def test_a_dispatched_kernel_needs_no_child_process_to_compile(amd, kind):
    (kernel,) = prefill(amd, **KINDS[kind]).compile().kernels
    assert not _unknown_call(amd).search(kernel.llvm_ir)


def test_the_mask_free_loop_selects_nothing_for_each_score():
    def selections(mask_free):
        loop = loop_of(prefill("gfx950", spec={"mask_free": mask_free}))
        return sum("cndmask" in i.mnemonic for i in loop)

    scores = 16
    assert selections(True) < scores <= selections(False)


@pytest.mark.sample(0)
def test_interleaving_puts_the_softmax_between_the_matrix_instructions(amd):
    def alternations(interleave):
        loop = loop_of(prefill(amd, spec={"atom": 32, "tile_q": 128, "interleave": interleave}))
        kinds = [bool(i.flops) for i in loop if i.flops or re.search("exp|sub_f32", i.mnemonic)]
        return sum(a != b for a, b in itertools.pairwise(kinds))

    assert alternations(False) <= 2 < 8 <= alternations(True)


@pytest.mark.sample(1)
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


@pytest.mark.sample(1)
@pytest.mark.parametrize("banks", ["swizzled", "padded"])
def test_either_remedy_for_bank_conflicts_works(amd, emulation, banks):
    spec = {"banks": banks, "v_buffers": 0, "splits": 2}
    sizes = {"batch": 1, "nhead_q": 3, "nhead_k": 1, "seqlen_q": 50, "seqlen_k": 431, "hdim_q": 128}
    band = {"window_left": 330, "window_right": 7}
    request = AttentionRequest(**sizes, **band, hdim_v=64, dtype="bf16", inputs="lse", arch=amd)
    assert run_case(Case(name="banks", request=request, spec=spec)).failure is None
    assert emulation.counters["lds_bank_conflicts"] == 0


@pytest.mark.sample(0)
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
