"""Random accesses to one place in the LDS are reported exactly when some pair of them races.

The checker sees one order of the waves and keeps a summary. The definition here compares every
pair, and knows no order.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from rocke_emulator import KernelFault, run

from .toolchain import assemble

# The second dword of a wide access is 0 for every wave; it changes the size of the checker's cells.
STEPS = {
    "write 1": "ds_write_b64 v1, v[4:5]",
    "write 2": "ds_write_b32 v1, v6",
    "read": "ds_read_b32 v2, v1",
    "add": "ds_add_u32 v1, v4",
    "wait": "s_waitcnt lgkmcnt(0)",
    "barrier": "s_barrier",
    "give way": "s_mov_b32 s13, 0\n3: s_add_u32 s13, s13, 1\ns_cmp_lt_u32 s13, 1400\n"
    "s_cbranch_scc1 3b",
}
CODES = {name: code for code, name in enumerate(STEPS, 1)}
# Each wave takes its steps from 64 bits of the first argument, 4 bits at a time.
INTERPRETER = "\n".join([
    "v_readfirstlane_b32 s12, v0\ns_lshr_b32 s12, s12, 3\ns_load_dwordx2 s[10:11], s[4:5], s12",
    "v_mov_b32 v1, 0\nv_mov_b64 v[4:5], 1\nv_mov_b32 v6, 2\ns_waitcnt lgkmcnt(0)",
    "1: s_and_b32 s12, s10, 15",
    *(f"s_cmp_eq_u32 s12, {CODES[name]}\ns_cbranch_scc0 2f\n{STEPS[name]}\n2:" for name in STEPS),
    "s_lshr_b64 s[10:11], s[10:11], 4\ns_cbranch_scc1 1b",
])  # fmt: skip


class Access(NamedTuple):
    wave: int
    step: str
    phase: int  # The barriers before it.
    last_phase: float  # The barriers before the wait that covers it.
    previous_write: "Access | None"


def accesses(wave, steps):
    previous = None
    for index, step in enumerate(steps):
        if step in ("wait", "barrier", "give way"):
            continue
        wait = [*steps, "wait"].index("wait", index)
        phases = steps[:index].count("barrier"), steps[:wait].count("barrier")
        yield (access := Access(wave, step, *phases, previous))
        if step != "read":
            previous = access


def race(a, b):
    latest = max(a.phase, b.phase)
    if a.wave == b.wave or min(a.last_phase, b.last_phase) < latest or a.step == b.step:
        return False
    # A wave may read back its own write while another writes the same value.
    return not any(
        read.step == "read" and write.step != "add" and (own := read.previous_write)
        and own.step == write.step and own.last_phase >= latest
        for read, write in [(a, b), (b, a)]
    )  # fmt: skip


def random_waves(rng):
    waves = [[], [], []]
    for _ in range(3):
        usual = rng.choice(["write 1", "read", "add"])
        for steps in waves:
            choices = [usual] * 8 + ["give way", "read", *rng.choice(list(STEPS)[:5], 1)]
            steps += map(str, rng.choice(choices, rng.integers(4)))
            steps += ["wait", "barrier"] if rng.random() < 0.85 else ["barrier"]
    return waves


def is_reported(waves):
    words = [sum(CODES[step] << 4 * i for i, step in enumerate(steps)) for steps in waves]
    try:
        run(assemble(INTERPRETER), (1,), (64 * len(waves),), [np.uint64(words), None])
    except KernelFault as fault:
        if fault.kind != "lds_race":
            raise
        return True
    return False


@pytest.mark.sample(0)
def test_a_race_is_reported_in_every_order_of_the_waves_and_nothing_else_is(rng):
    verdicts = Counter()
    for _ in range(600):
        waves = random_waves(rng)
        made = [access for wave, steps in enumerate(waves) for access in accesses(wave, steps)]
        races = any(race(a, b) for a, b in itertools.combinations(made, 2))
        verdicts[races] += 1
        for order in (waves, waves[::-1]):
            assert is_reported(order) == races, order
    assert min(verdicts[True], verdicts[False]) > 50
