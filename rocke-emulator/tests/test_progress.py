"""Kernels that are long or that wait run to their end; those that never end are stopped."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from rocke_emulator import KernelFault, run

from .toolchain import assemble

# Counts its tries in s12, so that its state never comes round again.
WAIT_FOR_THE_NEXT = """
    s_mov_b32 s12, 0
    v_lshlrev_b32 v1, 2, s2
    1: s_add_u32 s12, s12, 1
    global_load_dword v2, v1, s[6:7] offset:4 sc1
    s_waitcnt vmcnt(0)
    v_cmp_eq_u32 vcc, 0, v2
    s_cbranch_vccnz 1b
    v_add_u32 v2, 1, v2
    global_store_dword v1, v2, s[6:7] sc1
"""
# Adds up as many dwords as the second argument says, wrapping round at 2**16 of them.
SUM = """
    s_mov_b32 s10, 0
    v_mov_b32 v1, 0
    1: s_and_b32 s11, s10, 0xffff
    s_lshl_b32 s11, s11, 2
    s_load_dword s12, s[4:5], s11
    s_waitcnt lgkmcnt(0)
    v_add_u32 v1, s12, v1
    s_add_u32 s10, s10, 1
    s_cmp_eq_u32 s10, s6
    s_cbranch_scc0 1b
    global_store_dword v0, v1, s[4:5]
"""


def kind_of_fault(body, workgroups, *args):
    with pytest.raises(KernelFault) as fault:
        run(assemble(body), (workgroups,), (1,), args)
    return fault.value.kind


def test_a_workgroup_that_counts_its_tries_can_wait_for_a_later_one():
    flags = np.uint32([0] * 20 + [1])
    run(assemble(WAIT_FOR_THE_NEXT), (20,), (1,), [None, flags])
    assert flags.tolist() == list(range(21, 0, -1))


@pytest.mark.usefixtures("low_instruction_limit")
def test_workgroups_that_count_their_tries_in_vain_reach_the_limit():
    assert kind_of_fault(WAIT_FOR_THE_NEXT, 20, None, np.zeros(21, "u4")) == "instruction_limit"


def test_a_loop_that_stores_what_is_there_already_is_a_deadlock():
    body = "1: global_store_dword v0, v0, s[6:7]\ns_branch 1b"
    assert kind_of_fault(body, 1, None, np.ones(1, "u4")) == "deadlock"


@pytest.mark.usefixtures("low_instruction_limit")
def test_the_limit_spares_a_loop_for_as_long_as_it_reaches_new_memory():
    ones = np.ones(2**16, np.uint32)
    assert run(assemble(SUM), (1,), (1,), [ones, np.uint64(2**16)]).instructions > 500_000
    assert ones[0] == 2**16
    assert kind_of_fault(SUM, 1, ones, np.uint64(0)) == "instruction_limit"


def test_ctrl_c_stops_a_launch_and_the_next_one_runs(tmp_path):
    path = tmp_path / "sum.hsaco"
    path.write_bytes(assemble(SUM))
    script = f"""if True:
        import os, signal, threading, numpy as np
        from rocke_emulator import run
        from rocke_emulator._driver import Driver

        signal.signal(signal.SIGINT, signal.default_int_handler)
        Driver().set_instruction_limit(2**63)
        binary, ones = open({str(path)!r}, "rb").read(), np.ones(2**16, np.uint32)
        threading.Timer(0.2, os.kill, [os.getpid(), {signal.SIGINT.value}]).start()
        try:
            run(binary, (4,), (1,), [ones, np.uint64(0)])
        except KeyboardInterrupt:
            run(binary, (1,), (1,), [ones, np.uint64(7)])
            print(ones[0])
    """
    assert subprocess.check_output([sys.executable, "-c", script], timeout=30) == b"7\n"
