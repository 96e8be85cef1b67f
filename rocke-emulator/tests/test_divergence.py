"""Barriers and exchanges that some threads skip, as twins like those of `test_checker`."""

import pytest

from rocke_emulator import run

from .test_checker import OUTPUT, assert_reported, form, launch, only_wave
from .toolchain import assemble

HALF = "s_mov_b64 exec, -1 | s_mov_b64 exec, 0xffff"
# The pairs of neighbours are whole in the first, and not in the second.
PAIRS = "s_mov_b32 exec_lo, 0x33 | s_mov_b32 exec_lo, 0x13"
NEXT_LANE = "v_xor_b32 v1, 4, v255"

TWINS = {
    "some lanes skip a barrier": ("gfx950", "only some lanes", f"{HALF}\ns_barrier ; 1"),
    "some lanes skip a signal": ("gfx1201", "only some lanes", f"""
        {HALF}
        s_barrier_signal -1 ; 1
        s_barrier_wait -1
    """),
    "a wave goes round a barrier": ("gfx942", "wave 0 went on.*wave 1 waits", f"""
        {only_wave(1)}
        1: s_barrier | s_barrier ; 2
        s_nop 0 | 1: s_nop 0
        {OUTPUT} ; 1
    """),
    "all the lanes of a wave skip a barrier": ("gfx942", "wave 1 went on.*wave 0 waits", """
        v_cmp_gt_u32 vcc, 128, v0 | v_cmp_gt_u32 vcc, 64, v0
        s_and_saveexec_b64 s[8:9], vcc
        s_cbranch_execz 1f ; 1
        s_barrier ; 2
        1:
    """),
    **{
        f"{exchange.split()[0]} on {arch}": (arch, "reads lane 5, which is inactive", f"""
            {NEXT_LANE}
            {PAIRS}
            {exchange} ; 1
        """)
        for arch, exchange in [
            ("gfx942", "ds_bpermute_b32 v2, v1, v0"),
            ("gfx1151", "ds_bpermute_b32 v2, v1, v0"),
            ("gfx950", "ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,1)"),
            ("gfx950", "v_add_f32_dpp v2, v0, v0 quad_perm:[1,0,3,2]"),
        ]
    },
    "v_permlanex16_b32": ("gfx1151", "reads lane 16", f"""
        {HALF}
        v_permlanex16_b32 v2, v0, 0, 0 ; 1
    """),
    "v_permlane32_swap_b32": ("gfx950", "reads lane 32", f"""
        {HALF}
        v_permlane32_swap_b32 v2, v0 ; 1
    """),
}  # fmt: skip


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", TWINS)
def test_divergence_is_reported_and_its_twin_is_not(name):
    arch, words, listing = TWINS[name]
    assert launch(form(listing, broken=False), arch=arch).waves == 2
    assert_reported("divergence", words, listing, arch)


def test_lanes_with_no_work_item_do_not_diverge():
    body = f"{NEXT_LANE}\nds_bpermute_b32 v2, v1, v0\ns_barrier"
    assert run(assemble(body), (1,), (65,), [None, None]).barrier == 2
