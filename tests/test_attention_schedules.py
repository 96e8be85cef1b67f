"""Attention's schedules: every pair of their values is right and race-free."""

import pytest

from attention_schedules import banded, covering
from rocke.plugin import Case
from rocke.testing import run_case

SHARES = 4


@pytest.mark.parametrize("share", range(SHARES))
def test_every_pair_of_values_is_right(arch, share):
    for spec in covering(arch)[0][share::SHARES]:
        assert run_case(Case(name="pair", request=banded(arch), spec=spec)).failure is None, spec


def test_only_wgmma_refuses_any_pair():
    assert covering("gfx942")[1] == covering("gfx950")[1] == set()
    others = ("k_buffers", 0), ("v_buffers", 0), ("banks", "padded")
    assert covering("sm90")[1] == {(("atom", 64), other) for other in others}


def test_padded_keys_may_follow_the_queries_in_one_buffer(arch):
    spec = {"banks": "padded", "queries": "registers", "tile_q": 128, "waves": 4, "v_buffers": 0}
    assert run_case(Case(name="shared", request=banded(arch), spec=spec)).failure is None
