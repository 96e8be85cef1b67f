"""What the WMMA targets' dispatched kernels look like."""

import attrs
import pytest

import rocke
from machine_code import conflicts_per_mflop, main_loop, others_per_mflop
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

# Of its GEMM and of its D128 prefill, as benchmarks/amd_counts.py prints them.
TRITONS_COUNTS = {"gfx1151": (270, 1962), "gfx1201": (213, 1390), "gfx1250": (166, 855)}
PAGED = {"page_size": 16, "inputs": "block_table,seqused_k"}
DECODE = {"batch": 32, "seqlen_q": 1, "seqlen_k": 8192, "causal": None}
FP8 = {"kv_dtype": "float8_e4m3fn"}
KINDS = {"long": {}, "paged decode": DECODE | PAGED}
MORE_KINDS = {
    "paged": PAGED,
    "pages of one": PAGED | {"page_size": 1},
    "packed": {"inputs": "cu_seqlens_q,cu_seqlens_k,lse", "dtype": "fp16"},
    "capped": {"softcap": 30.0, "inputs": "sinks,alibi_slopes"},
    "masked": {"inputs": "mask"},
    "additive mask": {"inputs": "mask:bf16"},
    "additive mask and fp8": {"inputs": "mask:bf16"} | FP8,
    "biased decode": DECODE | {"inputs": "qq_bias"},
    "masked decode": DECODE | {"inputs": "mask:bf16"},
    "fp8": PAGED | FP8,
    "decode": DECODE,
    "fp8 decode": DECODE | PAGED | FP8,
}
SLOW = pytest.mark.slow


def attention(arch, features=128, **fields):
    sizes = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096}
    fields = {**sizes, "dtype": "bf16", "causal": "top_left", **fields}
    return rocke.dispatch(AttentionRequest(**fields, hdim_q=features, arch=arch))


def gemm(arch, shape=(4096, 4096, 4096), layout="RCR"):
    return rocke.dispatch(GemmRequest(*shape, "bf16", layout=layout, arch=arch))


def loop_of(choice):
    return main_loop(choice.compile().kernels[0].binary, "v_wmma")


def require_wmma_and_no_spills(choice):
    assert any(instruction.flops for instruction in loop_of(choice))
    for kernel in choice.compile().kernels:
        assert (kernel.resources.spills, kernel.resources.scratch_bytes) == (0, 0), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(x, marks=SLOW) for x in MORE_KINDS)])
def test_attention_uses_wmma_and_spills_nothing(wmma, kind, features):
    require_wmma_and_no_spills(attention(wmma, features, **(KINDS | MORE_KINDS)[kind]))


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["RCR", pytest.param("CRC", marks=SLOW)])
@pytest.mark.parametrize("shape", [(4096,) * 3, (512, 1028, 1028), (64, 8192, 8192), (1023,) * 3])
def test_gemm_uses_wmma_and_spills_nothing(wmma, shape, layout):
    require_wmma_and_no_spills(gemm(wmma, shape, layout))


@pytest.mark.sample(1)
def test_the_main_loops_are_leaner_than_tritons(wmma):
    for choice, theirs in zip((gemm(wmma), attention(wmma)), TRITONS_COUNTS[wmma], strict=True):
        assert others_per_mflop(loop_of(choice)) < theirs


@pytest.mark.sample(1)
def test_the_counted_lap_is_what_the_emulator_executes_and_has_no_conflict(wmma):
    choice, counters = attention(wmma), []
    for steps in (4, 7):
        sizes = {"batch": 1, "nhead_q": 4, "nhead_k": 1, "seqlen_q": 4, "causal": None}
        request = attrs.evolve(choice.request, **sizes, seqlen_k=steps * choice.spec.tile_k)
        with rocke.emulate(check=True) as emulation:
            assert run_case(Case(name="same", request=request, spec=choice.spec)).failure is None
        counters.append(emulation.counters)
    kinds = ("salu", "valu", "mfma", "smem", "vmem", "lds", "branch", "wait", "barrier")
    executed = sum(counters[1][kind] - counters[0][kind] for kind in kinds)
    assert executed == 3 * choice.spec.waves * len(loop_of(choice))
    assert conflicts_per_mflop(loop_of(choice), *counters) == 0
