"""What CDNA leaves to the compiler: wait states, and an encoding that gfx950 miscomputes.

The counts are those of table 37 of the CDNA3 manual and table 38 of CDNA4's.
"""

import pytest

from rocke_emulator import KernelFault

from .test_checker import assert_reported, form, launch
from .toolchain import nops


def mfma(name, sums, inputs, *, c=32, a=8, modifiers=""):
    """It writes the registers from v32 on."""

    def run(first, count):
        return f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}"

    operands = run(32, sums), run(a, inputs), run(16, inputs), run(c, sums)
    return f"v_mfma_{name} {', '.join(operands)} {modifiers}"


TWO_PASSES = mfma("f32_4x4x4_16b_f16", 4, 2)
FOUR_PASSES = mfma("f32_16x16x16_f16", 4, 2)
EIGHT_PASSES = mfma("f32_32x32x8_f16", 16, 2)
SIXTEEN_PASSES = mfma("f32_32x32x4_2b_f16", 32, 2)
F32, F64 = mfma("f32_16x16x4_f32", 4, 1), mfma("f64_16x16x4_f64", 8, 2)
READ, WRITE = "v_add_f32 v1, v1, v35", "v_mov_b32 v33, 0"
DOT = "v_dot2_f32_f16 v35, v1, v2, v35"

# The first instruction, the second, and the wait states between them on gfx942 and on gfx950.
PAIRS = [
    (TWO_PASSES, READ, 5, 5),
    (FOUR_PASSES, READ, 7, 8),
    (EIGHT_PASSES, READ, 11, 12),
    (SIXTEEN_PASSES, READ, 19, 20),
    (mfma("f32_16x16x32_fp8_fp8", 4, 2), READ, 7, 8),
    (mfma("f32_32x32x16_bf16", 16, 4), READ, None, 12),
    (mfma("f32_32x32x64_f8f6f4", 16, 8), READ, None, 20),
    (mfma("f32_32x32x64_f8f6f4", 16, 4, modifiers="cbsz:4 blgp:4"), READ, None, 12),
    (mfma("f32_16x16x128_f8f6f4", 4, 8), READ, None, 12),
    (F32, READ, 10, 10),
    (F64, READ, 11, 19),
    (F64, "ds_write_b32 v255, v32", 18, 18),
    (FOUR_PASSES, WRITE, 7, 8),
    (FOUR_PASSES, "global_store_dword v255, v32, s[6:7]", 7, 8),
    (FOUR_PASSES, "global_load_dword v32, v255, s[4:5]", 7, 8),
    (FOUR_PASSES, mfma("f32_16x16x16_f16", 4, 2, a=34, c=64), 7, 8),
    (TWO_PASSES, TWO_PASSES, 2, 2),
    (FOUR_PASSES, FOUR_PASSES, 0, 0),
    (FOUR_PASSES, EIGHT_PASSES, 5, 6),
    (FOUR_PASSES, F32, 5, 6),
    (F32, mfma("f32_32x32x2_f32", 16, 1), 8, 8),
    (mfma("f32_32x32x8_f16", 16, 2, c=64), "v_mov_b32 v70, 0", 7, 7),
    (EIGHT_PASSES, "v_mov_b32 v8, 0", 0, 0),
    ("v_mov_b32 v9, 0", FOUR_PASSES, 2, 2),
    ("v_cmpx_eq_u32 vcc, v0, v0", FOUR_PASSES, 4, 4),
    (DOT, READ, 3, 3),
    (DOT, DOT, 0, 0),
]


@pytest.mark.sample(6)
@pytest.mark.parametrize(
    ("arch", "first", "second", "needed"),
    [
        (arch, first, second, needed)
        for first, second, *counts in PAIRS
        for arch, needed in zip(("gfx942", "gfx950"), counts, strict=True)
        if needed is not None
    ],
)
def test_the_wait_states_that_are_needed_pass_and_one_fewer_does_not(arch, first, second, needed):
    assert launch(f"{first}\n{nops(needed)}\n{second}", arch=arch).waves == 2
    if needed:
        listing = f"{first} ; 1\n{nops(needed - 1)}\n{second} ; 2"
        words = f"after {needed - 1} of the {needed} wait states.*s_nop 0"
        assert_reported("missing_wait_states", words, listing, arch)


def test_only_the_instructions_on_the_path_that_is_taken_count():
    listing = f"""
        {FOUR_PASSES} ; 1
        s_nop 0 | s_branch 1f
        .rept 7
        v_mov_b32 v1, 0
        .endr
        1: {READ} ; 2
    """
    assert launch(form(listing, broken=False)).waves == 2
    assert_reported("missing_wait_states", "v35 is read after 1 of the 8", listing)


@pytest.mark.sample(3)
@pytest.mark.parametrize("selects", ["0,0", "0,1", "1,0", "1,1"])
@pytest.mark.parametrize(
    "instruction",
    [
        "v_pk_add_f32 v[2:3], v[4:5], v[6:7] op_sel:[{}]",
        "v_pk_mul_f32 v[2:3], v[4:5], s[6:7] op_sel:[{}] op_sel_hi:[1,0]",
        "v_pk_fma_f32 v[2:3], v[4:5], v[6:7], v[8:9] op_sel:[{},1]",
    ],
)
def test_packed_f32_is_reported_where_gfx950_miscomputes_it(instruction, selects):
    body = instruction.format(selects)
    assert launch(body, arch="gfx942").waves == 2
    if selects != "0,1":
        assert launch(body).waves == 2
        return
    with pytest.raises(KernelFault, match=r"(?s)op_sel:\[0,1\].*v_pk_") as fault:
        launch(body)
    assert fault.value.kind == "hardware_bug"


@pytest.mark.parametrize("body", ["v_pk_add_f16 v2, v4, v6", "v_pk_mov_b32 v[2:3], v[4:5], v[6:7]"])
def test_other_packed_instructions_may_cross_their_halves(body):
    assert launch(f"{body} op_sel:[0,1]").waves == 2
