"""Each report has a correct kernel that passes, and a twin with one line changed that does not.

In a listing, `good | bad` gives a line's two forms, and a `; 1` or `; 2` marks the instructions
that the report must name, in its order.
"""

import re
from pathlib import Path

import numpy as np
import pytest

import rocke_emulator
from rocke_emulator import KernelFault

from .toolchain import assemble, compile_for_gpu, lanes_of

pytestmark = pytest.mark.usefixtures("low_instruction_limit")

BUFFER = "s_mov_b64 s[8:9], s[6:7]\ns_mov_b32 s10, 4096\ns_mov_b32 s11, 0x20000"
# v1 is the LDS address of this lane in the other wave.
NEIGHBOUR = "v_xor_b32 v1, 256, v255"
# M0 is the LDS address of this wave's first lane.
COPY_SETUP = f"{BUFFER}\n{NEIGHBOUR}\nv_readfirstlane_b32 s12, v255\ns_mov_b32 m0, s12"
COPY = "buffer_load_dword v255, s[8:11], 0 offen lds"
OUTPUT = "global_store_dword v255, v2, s[6:7]"


def only_wave(wave):
    """Skips to the label 1 in the other wave."""
    return f"v_readfirstlane_b32 s13, v0\ns_cmp_eq_u32 s13, {64 * wave}\ns_cbranch_scc0 1f"


TWINS = {
    "a wait that is one too loose": ("missing_wait", r"v3 is read.*vmcnt\(1\)", """
        global_load_dword v2, v255, s[4:5]
        global_load_dword v3, v255, s[4:5] ; 1
        global_store_dword v255, v0, s[6:7]
        s_waitcnt vmcnt(1) | s_waitcnt vmcnt(2)
        v_add_u32 v2, v2, v3 ; 2
    """),
    "a wait on the wrong counter": ("missing_wait", r"lgkmcnt\(0\)", """
        ds_write_b32 v255, v0
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0) | s_waitcnt vmcnt(0)
        v_mfma_f32_16x16x4_f32 a[0:3], v0, v2, 0 ; 2
    """),
    "a full vmcnt counter has let the oldest load go": ("missing_wait", r"vmcnt\(62\)", """
        global_load_dword v2, v255, s[4:5] ; 1
        .rept 63 | .rept 62
        global_load_dword v3, v255, s[4:5]
        .endr
        s_waitcnt lgkmcnt(0)
        v_mov_b32 v4, v2 ; 2
    """),
    "a full lgkmcnt counter has let the oldest read go": ("missing_wait", r"lgkmcnt\(14\)", """
        ds_read_b32 v2, v255 ; 1
        .rept 15 | .rept 14
        ds_read_b32 v3, v255
        .endr
        s_waitcnt vmcnt(0)
        v_mov_b32 v4, v2 ; 2
    """),
    "scalar loads return in any order": ("missing_wait", "s10 is read", """
        s_load_dword s10, s[4:5], 0 ; 1
        s_load_dword s11, s[4:5], 4
        s_waitcnt lgkmcnt(0) | s_waitcnt lgkmcnt(1)
        v_mov_b32 v2, s10 ; 2
    """),
    "a scalar load does not push an LDS read out": ("missing_wait", "v2 is read", """
        ds_write_b32 v255, v0
        ds_read_b32 v2, v255 ; 1
        ds_read_b32 v3, v255 | s_load_dword s10, s[4:5], 0
        s_waitcnt lgkmcnt(1)
        v_mov_b32 v4, v2 ; 2
    """),
    "a load that lands on a newer value": ("missing_wait", "v2 is written", """
        global_load_dword v2, v255, s[4:5] ; 1
        global_load_dword v2, v255, s[4:5] offset:4 | v_mov_b32 v2, 0 ; 2
    """),
    "a wave reads its own copy in flight": ("missing_wait", "read after write.*vmcnt", f"""
        {COPY_SETUP}
        {COPY} ; 1
        s_waitcnt vmcnt(0) | s_waitcnt lgkmcnt(0)
        ds_read_b32 v2, v255 ; 2
    """),
    "a copy is waited for after the barrier": ("lds_race", "read after write.*vmcnt", f"""
        {COPY_SETUP}
        {COPY} ; 1
        s_waitcnt vmcnt(0) | s_nop 0
        s_barrier
        s_waitcnt vmcnt(0)
        ds_read_b32 v2, v1 ; 2
    """),
    "a copy refills a slot that is being read": ("lds_race", "write after read.*lgkmcnt", f"""
        {COPY_SETUP}
        ds_read_b32 v2, v1 ; 1
        s_waitcnt lgkmcnt(0) | s_nop 0
        s_barrier
        {COPY} ; 2
    """),
    "the writer runs first and no barrier follows": ("lds_race", "no barrier follows", f"""
        {NEIGHBOUR}
        {only_wave(0)}
        ds_write_b32 v255, v0 ; 1
        1: s_waitcnt lgkmcnt(0)
        s_barrier | s_nop 0
        ds_read_b32 v2, v1 ; 2
    """),
    "the reader runs first and no barrier precedes": ("lds_race", "no barrier follows", f"""
        {NEIGHBOUR}
        {only_wave(1)}
        ds_write_b32 v255, v0 ; 2
        1: s_waitcnt lgkmcnt(0)
        s_barrier | s_nop 0
        ds_read_b32 v2, v1 ; 1
        s_waitcnt lgkmcnt(0)
        {only_wave(0)}
        {OUTPUT}
        1:
    """),
    "two waves write different values to one place": ("lds_race", "write after write", """
        v_and_b32 v1, 255, v255
        v_mov_b32 v2, v1 | v_mov_b32 v2, v0
        ds_write_b32 v1, v2 ; 1 ; 2
        ds_read_b32 v3, v1
    """),
    "two waves share a byte and not only a dword": ("lds_race", "write after write", """
        v_lshrrev_b32 v2, 6, v0
        v_and_b32 v1, 255, v255
        v_add_u32 v1, v1, v2
        ds_write_b8 v1, v0 | ds_write_b16 v1, v0 ; 1 ; 2
    """),
    "an atomic's total is read too early": ("lds_race", "write after read", """
        v_mov_b32 v1, 0
        ds_add_u32 v1, v0 ; 2
        s_waitcnt lgkmcnt(0)
        s_barrier | s_nop 0
        ds_read_b32 v2, v1 ; 1
    """),
    "a counter is cleared while others add to it": ("lds_race", "write after write", f"""
        v_mov_b32 v1, 0
        {only_wave(0)}
        ds_write_b32 v1, v1 ; 1
        1: s_waitcnt lgkmcnt(0)
        s_barrier | s_nop 0
        ds_add_u32 v1, v0 ; 2
    """),
    "the second wave's atomic is in flight at the barrier": ("lds_race", "wave 1 needs", f"""
        v_mov_b32 v1, 0
        ds_add_u32 v1, v0 ; 1
        {only_wave(0)}
        s_waitcnt lgkmcnt(0)
        1: s_waitcnt lgkmcnt(0) | 1: s_nop 0
        s_barrier
        ds_read_b32 v2, v1 ; 2
    """),
    "a stale read is used and not compared": ("lds_race", "write after read", """
        v_mov_b32 v1, 0
        ds_add_u32 v1, v0 ; 2
        ds_read_b32 v2, v1 ; 1
        s_waitcnt lgkmcnt(0)
        ds_cmpst_rtn_b32 v3, v1, v2, v0 | ds_add_rtn_u32 v3, v1, v2
    """),
    "garbage is selected and not masked": ("uninitialised_lds", "a store", f"""
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        v_cmp_gt_u32 vcc, 128, v0 | v_cmp_gt_u32 vcc, 127, v0
        v_cndmask_b32 v2, v2, v0, vcc
        {OUTPUT} ; 2
    """),
    "garbage is masked by multiplying with zero": ("uninitialised_lds", "a store", f"""
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        v_and_b32 v2, 0, v2 | v_mul_f32 v2, 0, v2
        {OUTPUT} ; 2
    """),
    "the unwritten half of a dword is stored": ("uninitialised_lds", "a store", """
        ds_write_b16 v255, v0
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        global_store_short v255, v2, s[6:7] | global_store_short_d16_hi v255, v2, s[6:7] ; 2
    """),
    "a garbage row of an MFMA is stored": ("uninitialised_lds", "a store", """
        s_mov_b32 exec_lo, 0xfffdfffd
        s_mov_b32 exec_hi, exec_lo
        ds_write_b32 v255, v0
        s_mov_b64 exec, -1
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        v_mfma_f32_16x16x4_f32 v[4:7], v2, v0, 0
        s_nop 9
        global_store_dword v255, v4, s[6:7] | global_store_dword v255, v5, s[6:7] ; 2
    """),
    "garbage passes through a maximum and the LDS": ("uninitialised_lds", "a store", f"""
        ds_write_b32 v255, v0 | s_nop 0
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        v_max_f32 v2, 1.0, v2
        ds_write_b32 v255, v2 offset:1024
        ds_read_b32 v2, v255 offset:1024
        s_waitcnt lgkmcnt(0)
        {OUTPUT} ; 2
    """),
    "garbage is stored where the range check keeps it": ("uninitialised_lds", "a store", f"""
        {BUFFER}
        s_mov_b32 s10, 0 | s_mov_b32 s10, 4
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        buffer_store_dword v2, v255, s[8:11], 0 offen ; 2
    """),
    "garbage decides a branch": ("uninitialised_lds", "a branch", """
        ds_write_b32 v255, v0 | s_nop 0
        ds_read_b32 v2, v255 ; 1
        s_waitcnt lgkmcnt(0)
        v_cmp_u_f32 vcc, v2, v2
        s_cbranch_vccz 1f ; 2
        s_nop 0
        1:
    """),
    "the last lane passes the end of the LDS": ("lds_out_of_bounds", "lane 63.*4096", """
        ds_write_b32 v255, v0 offset:3584 | ds_write_b32 v255, v0 offset:3588 ; 1
    """),
    "a copy passes the end of the LDS": ("lds_out_of_bounds", "lane 63 writes", f"""
        {BUFFER}
        s_mov_b32 s10, 0
        s_mov_b32 m0, 3840 | s_mov_b32 m0, 3844
        {COPY} ; 1
    """),
    "the last lane passes the end of an array": ("global_out_of_bounds", "offset 4096 of", """
        v_add_u32 v1, 3584, v255 | v_add_u32 v1, 3588, v255
        global_store_dword v1, v0, s[6:7] ; 1
    """),
    "a buffer is larger than its array": ("global_out_of_bounds", "4-byte read", f"""
        {BUFFER}
        s_mov_b32 s10, 4096 | s_mov_b32 s10, 4100
        buffer_load_dword v2, v255, s[8:11], 0 offen offset:4000 ; 1
    """),
    "a read-only array is written": ("global_out_of_bounds", "read-only", """
        global_store_dword v255, v0, s[6:7] | global_store_dword v255, v0, s[4:5] ; 1
    """),
    "a lane passes the end of its scratch": ("scratch_out_of_bounds", "16 bytes of scratch", """
        scratch_store_dword off, v0, off offset:12 | scratch_store_dword off, v0, off offset:16 ; 1
    """),
    "a wave spins on a flag that is set after the barrier": ("deadlock", "nothing changing", f"""
        v_mov_b32 v1, 0
        {only_wave(0)}
        2: global_load_dword v2, v1, s[6:7] sc1 ; 2
        s_waitcnt vmcnt(0)
        v_cmp_eq_u32 vcc, 0, v2
        s_cbranch_vccnz 2b
        1: s_nop 0 | 1: s_barrier ; 1
        global_store_dword v1, v0, s[6:7] sc1
    """),
    "a loop steps over its end": ("instruction_limit", "limit of 200000", """
        s_mov_b32 s10, 1000 | s_mov_b32 s10, 1001
        1: s_sub_u32 s10, s10, 2
        s_cmp_eq_u32 s10, 0
        s_cbranch_scc0 1b ; 1
    """),
}  # fmt: skip


def form(listing, broken):
    lines = (line.split(";")[0].split("|") for line in listing.strip().splitlines())
    return "\n".join(forms[-1 if broken else 0] for forms in lines)


def launch(body, waves=2, arch="gfx950", **options):
    # The arrays are cut from one, with gaps, so that no overrun can land in the other.
    source, output = np.zeros((2, 2048), np.uint32)[:, :1024]
    source.flags.writeable = False
    binary = assemble(body, arch)
    return rocke_emulator.run(binary, (1,), (lanes_of(arch) * waves,), [source, output], **options)


@pytest.mark.sample(8)
@pytest.mark.parametrize("name", TWINS)
def test_the_correct_twin_passes(name):
    assert launch(form(TWINS[name][2], broken=False)).waves == 2


@pytest.mark.sample(8)
@pytest.mark.parametrize("name", TWINS)
def test_the_broken_twin_is_reported_with_its_instructions(name):
    kind, words, listing = TWINS[name]
    assert_reported(kind, words, listing)


def assert_reported(kind, words, listing, arch="gfx950"):
    with pytest.raises(
        KernelFault, match=rf"kernel test, workgroup \(0, 0, 0\): .*{words}"
    ) as fault:
        launch(form(listing, broken=True), arch=arch)
    assert fault.value.kind == kind

    lines, body = listing.strip().splitlines(), form(listing, broken=True).splitlines()
    marked = [i for mark in ("; 1", "; 2") for i, line in enumerate(lines) if mark in line]
    sites = re.findall(r"wave \d: (\w+) at 0x\w+ \(.*body\.s:(\d+)\)", str(fault.value))
    assert [int(line) - 1 for _, line in sites] == marked
    assert all(mnemonic in body[int(line) - 1] for mnemonic, line in sites)


@pytest.mark.sample(6)
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (kind, _, _) in TWINS.items()
        if kind in ("missing_wait", "lds_race", "uninitialised_lds", "lds_out_of_bounds")
    ],
)
def test_without_checking_a_hazard_runs_to_the_end(name):
    assert launch(form(TWINS[name][2], broken=True), check=False).waves == 2


@pytest.mark.sample(5)
@pytest.mark.parametrize("address", [0, 4])
@pytest.mark.parametrize(
    "use",
    [
        "v_max_f32 v2, 1.0, v2",
        "v_min_f32 v2, -1.0, v2",
        "v_max_i32 v2, 5, v2",
        "v_min_u32 v2, 5, v2",
        *(
            f"v_cmp_{test}, v2\nv_cndmask_b32 v2, 0, 1, vcc"
            for test in ("eq_u32 vcc, 0", "lt_f32 vcc, 4.0", "gt_f16 vcc, -4.0", "gt_u32 vcc, 9")
        ),
        "v_mfma_f32_16x16x4_f32 v[2:5], v2, v2, 0\ns_nop 9\nv_max_f32 v2, 0, v2",
        "v_mov_b32 v3, v2\nv_mov_b32 v2, 0\nv_swap_b32 v3, v2\ns_nop 1\n"
        "v_mfma_f32_16x16x4_f32 v[2:5], v2, v2, 0\ns_nop 9",
    ],
)
def test_one_word_of_garbage_is_followed_through_what_hides_most_values(use, address):
    body = f"v_mov_b32 v1, {address}\nds_read_b32 v2, v1\ns_waitcnt lgkmcnt(0)\n{use}\n{OUTPUT}"
    with pytest.raises(KernelFault, match="uninitialised LDS reaches a store"):
        launch(body)


def test_the_clock_is_not_garbage():
    body = "ds_read_b32 v1, v255\ns_memtime s[10:11]\ns_waitcnt lgkmcnt(0)\nv_mov_b32 v2, s10"
    assert launch(f"{body}\n{OUTPUT}").global_bytes_written == 512


def test_a_barrier_does_not_wait_for_waves_that_have_ended():
    assert launch(f"{only_wave(1)}\ns_barrier\ns_barrier\n1:").barrier == 2


@pytest.mark.parametrize("version", [4, 5])
def test_a_report_names_the_source_line_from_either_dwarf(version):
    binary = compile_for_gpu("programs.cpp", "gfx942", "-O2", f"-gdwarf-{version}")
    with pytest.raises(KernelFault) as fault:
        rocke_emulator.run(binary, (1,), (17,), [np.zeros(16, np.int32), None], "collatz")
    path, line = re.search(r"\((.*programs\.cpp):(\d+)\)", str(fault.value)).groups()
    assert "starts[global_item()]" in Path(path).read_text().splitlines()[int(line) - 1]


def test_counters_add_up_what_the_waves_did():
    body = """
        global_load_dwordx2 v[2:3], v255, s[4:5]
        s_waitcnt vmcnt(0)
        ds_write_b32 v255, v2
        s_barrier
        s_mov_b64 exec, 7
        v_mfma_f32_16x16x4_f32 a[0:3], v2, v3, 0
        global_store_short v255, v2, s[6:7]
    """
    counters = launch(body)
    # The wrapper adds a scalar load of 16 bytes, a shift, a wait and the end.
    assert counters == rocke_emulator.Counters(
        workgroups=1, waves=2, salu=2, valu=2, mfma=2, smem=2, vmem=4, lds=2, branch=2, wait=4,
        barrier=2, global_bytes_read=128 * 8 + 2 * 16, global_bytes_written=2 * 3 * 2,
        lds_bytes_read=0, lds_bytes_written=128 * 4, lds_bank_conflicts=0,
    )  # fmt: skip
    assert counters.instructions == 2 * 11


def test_traffic_is_counted_for_each_array_and_only_in_its_block():
    body = """
        global_load_dwordx2 v[2:3], v255, s[4:5]
        s_load_dwordx4 s[8:11], s[4:5], 0
        s_waitcnt vmcnt(0) lgkmcnt(0)
        s_mov_b64 exec, 7
        global_store_short v255, v2, s[6:7]
    """
    binary, (source, output) = assemble(body, "gfx950"), np.zeros((2, 1024), np.uint32)
    with rocke_emulator.traffic(source, source[8:], output) as counts:
        rocke_emulator.run(binary, (1,), (128,), [source, output])
    rocke_emulator.run(binary, (1,), (128,), [source, output])
    assert [(x.reads, x.bytes_read, x.writes, x.bytes_written) for x in counts] == [
        (128 + 2, 128 * 8 + 2 * 16, 0, 0),
        (120, 120 * 8, 0, 0),
        (0, 0, 6, 12),
    ]


@pytest.mark.parametrize(
    ("arch", "read", "stride", "conflicts"),
    [
        ("gfx942", "b32 v2", 4, 0),
        ("gfx942", "b32 v2", 0, 0),  # A broadcast.
        ("gfx942", "b32 v2", 8, 2 * 1),  # Two phases, each two deep.
        ("gfx950", "b32 v2", 8, 1),
        ("gfx950", "b32 v2", 64, 15),
        ("gfx942", "b64 v[2:3]", 8, 0),
        ("gfx942", "b128 v[4:7]", 16, 0),
        ("gfx942", "b128 v[4:7]", 64, 8 * 3),
        ("gfx950", "b128 v[4:7]", 16, 0),
        ("gfx950", "b128 v[4:7]", 64, 4 * 3),
    ],
)
def test_bank_conflicts_are_counted_by_phase(arch, read, stride, conflicts):
    body = f"v_mul_u32_u24 v1, {stride}, v0\nds_read_{read}, v1"
    assert launch(body, waves=1, arch=arch).lds_bank_conflicts == conflicts
