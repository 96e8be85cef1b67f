"""The checker on the wave32 targets, with twins written as those of `test_checker` are."""

import pytest

from .test_checker import assert_reported, form, launch
from .toolchain import WAVE32

pytestmark = pytest.mark.usefixtures("low_instruction_limit")

GFX11, GFX12, GFX1250 = WAVE32[:1], WAVE32[1:], WAVE32[2:]
# v1 is the LDS address of this lane in the other wave.
NEIGHBOUR = "v_xor_b32 v1, 128, v255"
COPY = "global_load_async_to_lds_b32 v255, v255, s[4:5]"
OUTPUT = "global_store_b32 v255, v2, s[6:7]"

TWINS = {
    "a store does not count in vmcnt": (GFX11, "missing_wait", r"v2 is read.*vmcnt\(0\)", """
        global_load_b32 v2, v255, s[4:5] ; 1
        global_load_b32 v3, v255, s[4:5] | global_store_b32 v255, v0, s[6:7]
        s_waitcnt vmcnt(1)
        v_mov_b32 v4, v2 ; 2
    """),
    "vscnt covers no load": (GFX11, "missing_wait", r"vmcnt\(0\)", """
        global_load_b32 v2, v255, s[4:5] ; 1
        s_waitcnt_vmcnt null, 0 | s_waitcnt_vscnt null, 0
        v_mov_b32 v4, v2 ; 2
    """),
    "lgkmcnt has six bits": (GFX11, "missing_wait", r"lgkmcnt\(40\)", """
        ds_load_b32 v2, v255 ; 1
        .rept 40
        ds_load_b32 v3, v255
        .endr
        s_waitcnt lgkmcnt(40) | s_waitcnt lgkmcnt(41)
        v_mov_b32 v4, v2 ; 2
    """),
    "an unsplit barrier needs its wait": (GFX11, "lds_race", "needs a lgkmcnt wait", f"""
        {NEIGHBOUR}
        ds_store_b32 v255, v0 ; 1
        s_waitcnt lgkmcnt(0) | s_waitcnt vmcnt(0)
        s_barrier
        ds_load_b32 v2, v1 ; 2
    """),
    "a store does not count in loadcnt": (GFX12, "missing_wait", "s_wait_loadcnt 0", """
        global_load_b32 v2, v255, s[4:5] ; 1
        global_load_b32 v3, v255, s[4:5] | global_store_b32 v255, v0, s[6:7]
        s_wait_loadcnt 1
        v_mov_b32 v4, v2 ; 2
    """),
    "scalar loads have a counter of their own": (GFX12, "missing_wait", "s_wait_kmcnt 0", """
        s_load_b32 s8, s[4:5], 0 ; 1
        s_wait_kmcnt 0 | s_wait_dscnt 0
        v_mov_b32 v4, s8 ; 2
    """),
    "a double wait has two counts": (GFX12, "missing_wait", "s_wait_dscnt 0", """
        global_load_b32 v2, v255, s[4:5]
        ds_load_b32 v3, v255 ; 1
        s_wait_loadcnt_dscnt 0x100 | s_wait_loadcnt_dscnt 0x001
        v_mov_b32 v4, v3 ; 2
    """),
    "two loads may land in either order": (GFX12, "missing_wait", "v2 is written", """
        global_load_b32 v2, v255, s[4:5] ; 1
        s_wait_loadcnt 0 | s_nop 0
        global_load_b32 v2, v255, s[4:5] offset:4 ; 2
    """),
    "the other half of a register is free": (WAVE32[:2], "missing_wait", "v2 is read", """
        global_load_d16_hi_b16 v2, v255, s[4:5] ; 1
        v_mov_b16 v3.l, v2.l | v_mov_b16 v3.l, v2.h ; 2
    """),
    "the second operation of a dual issue": (WAVE32, "missing_wait", "v2 is read", """
        global_load_b32 v2, v255, s[4:5] ; 1
        s_wait_idle | s_nop 0
        v_dual_mov_b32 v4, v1 :: v_dual_mov_b32 v5, v2 ; 2
    """),
    "a register beyond 255": (GFX1250, "missing_wait", "v770 is read", """
        s_set_vgpr_msb 0xc0
        global_load_b32 v2, v255, s[4:5] ; 1
        s_set_vgpr_msb 2 | s_set_vgpr_msb 3
        v_mov_b32 v4, v2 ; 2
    """),
    "a wait after the signal is too late": (GFX12, "lds_race", "no barrier follows", f"""
        {NEIGHBOUR}
        ds_store_b32 v255, v0 ; 1
        s_wait_dscnt 0 | s_barrier_signal -1
        s_barrier_signal -1 | s_wait_dscnt 0
        s_barrier_wait -1
        ds_load_b32 v2, v1 ; 2
    """),
    "a read before the barrier's wait is too early": (GFX12, "lds_race", "after read", f"""
        {NEIGHBOUR}
        ds_store_b32 v255, v0 ; 2
        s_wait_dscnt 0
        s_barrier_signal -1
        s_barrier_wait -1 | ds_load_b32 v2, v1 ; 1
        ds_load_b32 v2, v1 | s_barrier_wait -1
    """),
    "a barrier that nobody signals": (GFX12, "deadlock", "has not signalled", """
        s_barrier_signal -1 | s_nop 0
        s_barrier_wait -1 ; 1
    """),
    "a barrier that is signalled twice": (GFX12, "illegal_instruction", "twice", """
        s_barrier_signal -1
        s_barrier_wait -1 | s_nop 0
        s_barrier_signal -1 ; 1
        s_barrier_wait -1
    """),
    "a copy has a counter of its own": (GFX1250, "missing_wait", "no asynccnt wait", f"""
        {COPY} ; 1
        s_wait_asynccnt 0 | s_wait_loadcnt_dscnt 0
        ds_load_b32 v2, v255 ; 2
    """),
    "a copy that is one too late": (GFX1250, "lds_race", "asynccnt wait", f"""
        {NEIGHBOUR}
        {COPY} ; 1
        {COPY} offset:256
        s_wait_asynccnt 1 | s_wait_asynccnt 2
        s_barrier_signal -1
        s_barrier_wait -1
        ds_load_b32 v2, v1 ; 2
    """),
    "two copies may land in either order": (GFX1250, "missing_wait", "write after write", f"""
        v_mov_b32 v3, 0
        global_load_async_to_lds_b32 v255, v3, s[0:1] ; 1
        s_wait_asynccnt 0 | s_nop 0
        {COPY} ; 2
    """),
    "a copy overtakes a read": (GFX1250, "missing_wait", "write after read", f"""
        ds_load_b32 v2, v255 ; 1
        s_wait_dscnt 0 | s_nop 0
        {COPY} ; 2
    """),
    "only one far address turns a lane off": (GFX1250, "lds_out_of_bounds", "byte 4096", """
        v_mov_b32 v1, 0x7fffffff | v_mov_b32 v1, 4096
        global_load_async_to_lds_b32 v1, v255, s[4:5] ; 1
    """),
    "garbage passes through a dual issue": (WAVE32, "uninitialised_lds", "a store", f"""
        ds_store_b32 v255, v0 | s_nop 0
        ds_load_b32 v3, v255 ; 1
        ds_load_b32 v6, v255 offset:512
        s_wait_idle
        v_dual_mov_b32 v5, v6 :: v_dual_mov_b32 v2, v3
        {OUTPUT} ; 2
    """),
    "garbage passes through a WMMA": (GFX1250, "uninitialised_lds", "a store", f"""
        ds_store_b32 v255, v0 | s_nop 0
        ds_load_b32 v10, v255 ; 1
        s_wait_idle
        v_mov_b32 v11, 1.0
        v_wmma_f32_16x16x4_f32 v[2:9], v[10:11], v[10:11], 0
        {OUTPUT} ; 2
    """),
    "the halves of a wave disagree": (GFX11, "illegal_instruction", "same B.*lane 16", """
        v_and_b32 v2, 15, v0 | v_and_b32 v2, 31, v0
        v_wmma_i32_16x16x16_iu4 v[8:15], v[4:5], v[2:3], 0 ; 1
    """),
    "a WMMA with lanes off": (GFX1250, "illegal_instruction", "every lane", """
        s_mov_b32 exec_lo, -1 | s_mov_b32 exec_lo, 0xffff
        v_wmma_f32_16x16x4_f32 v[2:9], v[10:11], v[10:11], 0 ; 1
    """),
    "a jump between banks": (GFX1250, "unsupported_instruction", "s_set_vgpr_msb", """
        s_set_vgpr_msb 1 | s_set_vgpr_msb 2
        s_cbranch_execnz 2f ; 1
        s_set_vgpr_msb 1
        2: s_nop 0
    """),
}  # fmt: skip
CASES = [(name, arch) for name, (archs, *_) in TWINS.items() for arch in archs]


@pytest.mark.sample(9)
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_the_correct_twin_passes(name, arch):
    assert launch(form(TWINS[name][3], broken=False), arch=arch).waves == 2


@pytest.mark.sample(9)
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_the_broken_twin_is_reported_with_its_instructions(name, arch):
    assert_reported(*TWINS[name][1:], arch)


@pytest.mark.parametrize("arch", GFX12)
def test_a_lone_wave_needs_no_signal(arch):
    assert launch("s_barrier_wait -1", waves=1, arch=arch).waves == 1


@pytest.mark.parametrize(
    ("arch", "read", "stride", "conflicts"),
    [
        ("gfx1151", "b32 v2", 4, 0),
        ("gfx1151", "b32 v2", 8, 1),
        ("gfx1201", "b64 v[2:3]", 128, 2 * 15),
        ("gfx1201", "b128 v[2:5]", 16, 0),
        ("gfx1201", "b128 v[2:5]", 32, 4),
        ("gfx1250", "b32 v2", 8, 0),
        ("gfx1250", "b64 v[2:3]", 16, 1),
        ("gfx1250", "tr16_b128 v[2:5]", 128, 2 * 7),
    ],
)
def test_bank_conflicts_are_counted_by_phase(arch, read, stride, conflicts):
    body = f"v_mul_u32_u24 v1, {stride}, v0\nds_load_{read}, v1"
    assert launch(body, waves=1, arch=arch).lds_bank_conflicts == conflicts
