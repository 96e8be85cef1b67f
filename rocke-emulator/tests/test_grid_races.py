"""Races between workgroups. The ordered forms are the sequences of LLVM's memory model."""

import contextlib
import re

import numpy as np
import pytest

from rocke_emulator import KernelFault, run

from .toolchain import assemble

WAIT = "s_waitcnt vmcnt(0)"


def launch(body, workgroups=2, waves=1):
    data, flags = np.zeros((2, 2048), np.uint32)[:, :1024]
    run(
        assemble(f"v_mov_b32 v1, 0\nv_mov_b32 v2, 1\n{body}"),
        (workgroups,),
        (64 * waves,),
        [data, flags],
    )
    return data


def in_group(number, *lines):
    return "\n".join([f"s_cmp_eq_u32 s2, {number}", "s_cbranch_scc0 9f", *lines, "9:"])


def release(flag=0):
    return ["buffer_wbl2 sc1", WAIT, f"global_store_dword v1, v2, s[6:7] offset:{flag} sc1"]


def acquire(flag=0):
    load = f"1: global_load_dword v3, v1, s[6:7] offset:{flag} sc1"
    return [load, WAIT, "v_cmp_eq_u32 vcc, 0, v3", "s_cbranch_vccnz 1b", "buffer_inv sc1"]


STORE, LOAD = "global_store_dword v255, v0, s[4:5]", "global_load_dword v4, v255, s[4:5]"
SEND, RECEIVE = [STORE, *release()], [*acquire(), LOAD]

BROKEN = {
    "no write-back": ([STORE, *release()[1:]], RECEIVE, "a release"),
    "a write-back within the workgroup": (
        [STORE, "buffer_wbl2 sc0", *release()[1:]],
        RECEIVE,
        "a release",
    ),
    "no wait for the write-back": ([STORE, WAIT, *release()[::2]], RECEIVE, "a release"),
    "the store follows the write-back": (
        ["buffer_wbl2 sc1", STORE, *release()[1:]],
        RECEIVE,
        "a release",
    ),
    "no invalidation": (SEND, [*acquire()[:-1], LOAD], "an acquire"),
    "the invalidation comes first": (SEND, ["buffer_inv sc1", *acquire()[:-1], LOAD], "an acquire"),
    "a scalar load": (SEND, [*acquire(), "s_load_dword s10, s[4:5], 0"], "an acquire"),
    "another flag": (
        ["global_store_dword v1, v2, s[6:7] offset:4 sc1", *SEND],
        [*acquire(4), LOAD],
        "an acquire",
    ),
}


@pytest.mark.parametrize("writer", [0, 1])
def test_a_flag_orders_a_hand_over_either_way(writer):
    launch(f"{in_group(writer, *SEND)}\n{in_group(1 - writer, *RECEIVE)}")


@pytest.mark.sample(4)
@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("name", BROKEN)
def test_a_hand_over_with_a_step_missing_is_reported_whichever_runs_first(name, writer):
    send, receive, words = BROKEN[name]
    names = rf"\({writer}, 0, 0\) writes and workgroup \({1 - writer}, 0, 0\) reads.*{words}"
    with pytest.raises(
        KernelFault, match=rf"{names}.*\n.*store.*body.s:.*\n.*load.*body.s:"
    ) as caught:
        launch(f"{in_group(writer, *send)}\n{in_group(1 - writer, *receive)}")
    assert caught.value.kind == "global_race"


@pytest.mark.parametrize("barriers", ["both", "writer", "reader"])
def test_one_wave_speaks_for_the_others_only_across_barriers(barriers):
    def by_wave_0(lines):
        return [
            "v_readfirstlane_b32 s13, v0",
            "s_cmp_eq_u32 s13, 0",
            "s_cbranch_scc0 2f",
            *lines,
            "2:",
        ]

    send = [STORE, "s_barrier" * (barriers != "reader"), *by_wave_0(release())]
    receive = [*by_wave_0(acquire()), "s_barrier" * (barriers != "writer"), LOAD]
    body = f"{in_group(0, *send)}\n{in_group(1, *receive)}"
    if barriers == "both":
        launch(body, waves=2)
    else:
        with pytest.raises(KernelFault, match="(?s)between workgroups.*wave 1"):
            launch(body, waves=2)


def test_order_passes_through_a_third_workgroup_that_acquires_and_releases():
    def relay(*lines):
        last = in_group(1, *acquire(4), LOAD)
        launch("\n".join([in_group(2, *SEND), in_group(0, *lines), last]), 3)

    relay(*acquire(), *release(4))
    with pytest.raises(KernelFault, match="between workgroups"):
        relay(*acquire()[:-1], *release(4))


def test_atomics_and_stores_of_one_value_are_no_race():
    body = f"{STORE}\n{LOAD}\nglobal_atomic_add v1, v2, s[4:5] offset:256"
    assert launch(body, 9)[64] == 9 * 64


@pytest.mark.parametrize(
    "second", ["global_load_dword v3, v1, s[4:5]", "global_store_dword v1, v1, s[4:5]"]
)
def test_a_plain_access_races_with_an_atomic(second):
    with pytest.raises(KernelFault, match="between workgroups.*updates"):
        launch(f"{in_group(0, 'global_atomic_add v1, v2, s[4:5]')}\n{in_group(1, second)}")


@pytest.mark.parametrize("other_read", ["", "before", "after"])
def test_only_the_read_that_starts_a_swap_counts_as_an_atomic(other_read):
    read = f"global_load_dword v5, v1, s[4:5]\n{WAIT}"
    swap = "v_mov_b32 v4, 1\nglobal_atomic_cmpswap v1, v[4:5], s[4:5]"
    lines = [read * (other_read == "before"), read, swap, read * (other_read == "after")]
    with pytest.raises(KernelFault, match="between") if other_read else contextlib.nullcontext():
        assert launch("\n".join(lines), waves=2)[0] == 1


def test_stores_of_different_values_give_one_report_on_every_run():
    reports = set()
    for _ in range(5):
        with pytest.raises(KernelFault) as caught:
            launch("v_mov_b32 v1, s2\nglobal_store_dword v255, v1, s[4:5]", 64)
        reports.add(re.sub(r"address \w+", "", str(caught.value)))
    assert len(reports) == 1 and "(0, 0, 0) writes and workgroup (1, 0, 0) writes" in reports.pop()


@pytest.mark.parametrize("verb", ["load", "store"])
def test_random_strided_accesses_agree_with_a_comparison_of_their_bytes(verb):
    """Workgroup 0 stores, and 1 loads or stores. A table has each lane's offset and value."""
    first = "global_store_dword v4, v5, s[6:7]"
    second = first if verb == "store" else "global_load_dword v5, v4, s[6:7]"
    table = "v_lshl_add_u32 v3, s2, 9, v255\nglobal_load_dword v4, v3, s[4:5]"
    table += f"\nglobal_load_dword v5, v3, s[4:5] offset:256\n{WAIT}"
    binary = assemble("\n".join([table, in_group(0, first), in_group(1, second)]))
    rng, lanes, verdicts = np.random.default_rng(0), np.arange(64), set()
    for _ in range(300):
        rows, step = 1 << rng.integers(0, 7, (2, 1)), rng.choice([-80, 70, 80, 160], (2, 1))
        places = 6000 + rng.integers(0, 90, (2, 1)) + lanes // rows * step + lanes % rows
        values = places + (rng.random((2, 64)) < 0.05)
        zero, one = (dict(zip(*pair, strict=True)) for pair in zip(places, values, strict=True))
        races = any(verb == "load" or zero[at] != one[at] for at in zero.keys() & one.keys())
        arrays = [np.stack([places * 4, values], 1).astype(np.uint32), np.zeros(2**15, np.uint32)]
        with pytest.raises(KernelFault, match="between") if races else contextlib.nullcontext():
            run(binary, (2,), (64,), arrays)
        verdicts.add(races)
    assert verdicts == {False, True}


@pytest.mark.parametrize(
    ("arch", "group", "wait", "scope", "invalidate"),
    [
        ("gfx1151", "s2", "s_waitcnt_vscnt null, 0", "glc", "buffer_gl1_inv\nbuffer_gl0_inv"),
        ("gfx1201", "ttmp9", "s_wait_storecnt 0", "scope:SCOPE_DEV", "global_inv scope:SCOPE_DEV"),
    ],
)
def test_with_one_l2_a_release_is_a_wait(arch, group, wait, scope, invalidate):
    def hand_over(wait):
        send = in_group(1, STORE, wait, f"global_store_dword v1, v2, s[6:7] {scope}")
        poll = (
            f"1: global_load_dword v3, v1, s[6:7] {scope}\ns_wait_idle\nv_cmp_eq_u32 vcc_lo, 0, v3"
        )
        receive = in_group(0, poll, "s_cbranch_vccnz 1b", invalidate, LOAD)
        body = f"v_mov_b32 v1, 0\nv_mov_b32 v2, 1\n{send}\n{receive}".replace(
            "u32 s2,", f"u32 {group},"
        )
        run(assemble(body, arch), (2,), (32,), [np.zeros(32, np.uint32), np.zeros(1, np.uint32)])

    hand_over(wait)
    with pytest.raises(KernelFault, match="between workgroups.*a release"):
        hand_over("s_nop 0")


def test_workgroups_may_be_allowed_to_race_with_the_other_checks_on(monkeypatch):
    monkeypatch.setenv("ROCKE_EMULATOR_WORKGROUPS_MAY_RACE", "1")
    assert (launch("v_mov_b32 v1, s2\nglobal_store_dword v255, v1, s[4:5]", 4) < 4).all()
    with pytest.raises(KernelFault, match="its load may be in flight"):
        launch(f"{LOAD}\nv_mov_b32 v5, v4")
