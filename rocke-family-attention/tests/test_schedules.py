"""Attention's schedules: every pair of their values is right and race-free."""

import numpy as np
import pytest

import rocke
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_attention import AttentionRequest

from .schedules import banded, covering, producer_fields

SHARES = 8


@pytest.mark.sample(1)
@pytest.mark.parametrize("share", range(SHARES))
def test_every_pair_of_values_is_right(arch, share):
    for spec in covering(arch)[0][share::SHARES]:
        assert run_case(Case(name="pair", request=banded(arch), spec=spec)).failure is None, spec


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("arch", ["sm90"])
def test_every_pair_of_a_producers_values_is_right(arch, share):
    specs, refused = covering(arch, producer_fields)
    assert not refused
    for spec in specs[share::SHARES]:
        assert run_case(Case(name="pair", request=banded(arch), spec=spec)).failure is None, spec


def test_persistent_workgroups_take_every_job_once(arch):
    """There are a few more jobs than two for each compute unit, and some have no rows."""
    heads = rocke.get_target(arch).compute_units // 4 + 1
    sizes = {"batch": 3, "nhead_q": heads, "nhead_k": heads, "seqlen_q": 40, "seqlen_k": 40}
    request = AttentionRequest(**sizes, hdim_q=8, inputs="cu_seqlens_q,cu_seqlens_k", arch=arch)
    spec = {"persistent": True, "tile_q": 16, "tile_k": 32, "waves": 1}
    assert run_case(Case(name="many", request=request, spec=spec)).failure is None


@pytest.mark.sample(1)
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    ("slope", "level"), [(0.02, 0), (0.3, 0), (-0.3, 0), (0.02, 150), (0, -3e4), (2, 3e4)]
)
def test_a_lazy_softmax_follows_scores_that_climb_fall_or_are_huge(arch, slope, level, interleave):
    sizes = {"batch": 1, "nhead_q": 1, "nhead_k": 1, "seqlen_q": 40, "seqlen_k": 700}
    request = AttentionRequest(**sizes, hdim_q=64, scale=1.0, inputs="lse", arch=arch)

    def inputs(random):
        q, k = np.zeros((1, 1, 40, 64), np.float16), np.zeros((1, 1, 700, 64), np.float16)
        q[..., 0], k[..., 0] = np.arange(40) % 3 - 1, slope * np.arange(700)
        q[..., 1], k[..., 1] = 1, level
        v = random.standard_normal(k.shape).astype(np.float16)
        return {"q": q, "k": k, "v": v, "out": np.full_like(q, np.nan), "return_lse": True}

    spec = {"lazy": True, "interleave": interleave}
    assert run_case(Case(name="ramp", request=request, spec=spec, inputs=inputs)).failure is None


def test_only_wgmma_refuses_any_pair():
    assert covering("gfx942")[1] == covering("gfx950")[1] == set()
    others = [("k_buffers", 0), ("v_buffers", 0), ("banks", "padded")]
    others += [("queries", "direct"), ("queries", "registers")]
    assert covering("sm90")[1] == {(("atom", 64), other) for other in others}


def test_padded_keys_may_follow_the_queries_in_one_buffer(arch):
    spec = {"banks": "padded", "queries": "registers", "tile_q": 128, "waves": 4, "v_buffers": 0}
    assert run_case(Case(name="shared", request=banded(arch), spec=spec)).failure is None
