"""Races in global memory between a workgroup's waves, as twins like those of `test_checker`."""

import pytest

from .test_checker import BUFFER, COPY, COPY_SETUP, NEIGHBOUR, assert_reported, form, launch
from .test_checker import only_wave as only
from .toolchain import CDNA, WAVE32

GFX11, GFX12 = WAVE32[:1], WAVE32[1:]
SPLIT_BARRIER = "s_barrier_signal -1\ns_barrier_wait -1"

TWINS = {
    "a wave reads what the other has stored": (CDNA, "read after write.*needs a barrier", f"""
        {NEIGHBOUR}
        {only(0)}
        global_store_dword v255, v0, s[6:7] ; 1
        1: s_barrier | 1: s_waitcnt vmcnt(0)
        global_load_dword v2, v1, s[6:7] ; 2
    """),
    "a wave stores over what the other has read": (CDNA, "write after read", f"""
        {NEIGHBOUR}
        global_load_dword v2, v1, s[6:7] ; 1
        s_barrier | s_waitcnt vmcnt(0)
        {only(1)}
        global_store_dword v255, v0, s[6:7] ; 2
        1:
    """),
    "the barrier comes after both": (CDNA, "write after read", f"""
        {BUFFER}
        {NEIGHBOUR}
        v_mov_b32 v1, v255 | s_nop 0
        buffer_load_dword v2, v1, s[8:11], 0 offen ; 1
        {only(1)}
        buffer_store_dword v0, v255, s[8:11], 0 offen ; 2
        1: s_barrier
    """),
    "a copy to the LDS reads too": (CDNA, "write after read", f"""
        {COPY_SETUP}
        {COPY} ; 1
        s_barrier | s_nop 0
        {only(1)}
        global_store_dword v1, v0, s[6:7] ; 2
        1:
    """),
    "a scalar load is in flight at the barrier": (CDNA, "write after read.*lgkmcnt", f"""
        s_load_dword s10, s[6:7], 256 ; 1
        s_waitcnt lgkmcnt(0) | s_nop 0
        s_barrier
        {only(1)}
        global_store_dword v255, v0, s[6:7] ; 2
        1: s_barrier
    """),
    "two waves store different values in one place": (CDNA, "write after write", """
        v_and_b32 v1, 255, v255
        v_mov_b32 v2, v1 | v_mov_b32 v2, v0
        global_store_dword v1, v2, s[6:7] ; 1 ; 2
        global_load_dword v3, v1, s[6:7]
    """),
    "two waves share a byte and not only a dword": (CDNA, "write after write", """
        v_lshrrev_b32 v2, 6, v0
        v_and_b32 v1, 255, v255
        v_add_u32 v1, v1, v2
        global_store_byte v1, v0, s[6:7] | global_store_short v1, v0, s[6:7] ; 1 ; 2
    """),
    "a store runs on into the next 64 bytes": (CDNA, "write after write", """
        v_and_b32 v1, 64, v0
        v_mov_b32 v2, v1
        v_mov_b32 v3, 7
        v_lshrrev_b32 v1, 3, v1 | v_lshrrev_b32 v1, 4, v1
        global_store_dwordx2 v1, v[2:3], s[6:7] offset:60 ; 1 ; 2
    """),
    "the range check keeps a part of a store": (CDNA, "write after write", f"""
        {BUFFER}
        s_mov_b32 s10, 0 | s_mov_b32 s10, 4
        buffer_store_dwordx2 v[0:1], off, s[8:11], 0 ; 1 ; 2
    """),
    "a counter is cleared while others add to it": (CDNA, "write after write", f"""
        v_mov_b32 v1, 0
        {only(0)}
        global_store_dword v1, v1, s[6:7] ; 1
        1: s_barrier | 1: s_nop 0
        global_atomic_add v1, v0, s[6:7] ; 2
    """),
    "a flag is read with no scope": (CDNA, "write after read", f"""
        v_mov_b32 v1, 0
        global_load_dword v2, v1, s[6:7] sc0 | global_load_dword v2, v1, s[6:7] ; 1
        {only(1)}
        global_store_dword v1, v1, s[6:7] ; 2
        1:
    """),
    "a store is in flight at the barrier": (GFX11, "read after write.*vscnt", """
        v_xor_b32 v1, 128, v255
        global_store_b32 v255, v0, s[6:7] ; 1
        s_waitcnt_vscnt null, 0 | s_waitcnt vmcnt(0)
        s_barrier
        global_load_b32 v2, v1, s[6:7] ; 2
    """),
    "a store is in flight at the signal": (GFX12, "read after write.*storecnt", f"""
        v_xor_b32 v1, 128, v255
        global_store_b32 v255, v0, s[6:7] ; 1
        s_wait_storecnt_dscnt 0 | s_wait_loadcnt_dscnt 0
        {SPLIT_BARRIER}
        global_load_b32 v2, v1, s[6:7] ; 2
    """),
    "a load is in flight at the signal": (GFX12, "write after read.*loadcnt", f"""
        v_xor_b32 v1, 128, v255
        global_load_b32 v2, v1, s[6:7] ; 1
        s_wait_loadcnt 0 | s_wait_storecnt 0
        {SPLIT_BARRIER}
        global_store_b32 v255, v0, s[6:7] ; 2
        {SPLIT_BARRIER}
    """),
}  # fmt: skip
CASES = [(name, arch) for name, (archs, *_) in TWINS.items() for arch in archs[-2:]]


@pytest.mark.sample(2)
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_a_race_is_reported_and_its_ordered_twin_is_not(name, arch):
    _, words, listing = TWINS[name]
    assert launch(form(listing, broken=False), arch=arch).waves == 2
    assert_reported("global_race", words, listing, arch)
