"""Requests with their options mixed at random, and the survey of the kernels that they get."""

import itertools
import types

import attrs
import pytest

import rocke
from amd_survey import conflicts, examine
from random_requests import FAMILIES, requests
from rocke._dispatch._choice import family_of
from rocke._dispatch._reports import plugin_problems
from rocke._dispatch._verdicts import judge
from rocke._registry import registry
from rocke.expr import field
from rocke.plugin import Heuristic, hookimpl
from rocke.testing import use_plugins
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
from rocke_family_gemm import GemmRequest, GroupedGemmRequest


def spoilt(request):
    """What is wrong with the rules: their faults, and the better candidates that they made decline.

    Dispatch would pass over such a candidate, and quietly take a slower one.
    """
    choice, family = rocke.dispatch(request), family_of(request)
    found = [line for line in choice.explanation.splitlines() if "warning:" in line]
    for verdict in (each for each in choice.verdicts if each.reason):
        candidate = registry().get("candidates", f"{family.name}.{verdict.candidate}", "candidate")
        bare = judge(family, candidate, [], request, choice.target, {})
        if verdict.is_faulty or (not bare.reason and bare.rank < choice.verdicts[0].rank):
            found.append(verdict.reason)
    return found


def test_every_name_in_the_built_in_rules_is_right():
    assert plugin_problems() == []


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_no_rule_spoils_a_candidate_for_random_requests(family):
    for arch in rocke.targets():
        for request in itertools.islice(requests(family, arch, seed=0), 40):
            assert spoilt(request) == [], request


@pytest.mark.parametrize("spec", [{"k_bufers": 2}, {"k_slices": 3}, {"waves": field("batch") // 0}])
def test_a_rule_that_spoils_a_candidate_is_found(spec):
    request = AttentionRequest(**_HEADS, seqlen_q=4096, hdim_q=128, arch="gfx950")
    wrong = Heuristic(name="wrong", family="attention", candidate="tiled", spec=spec)
    with use_plugins({"mine": types.SimpleNamespace(rocke_heuristics=hookimpl(lambda: [wrong]))}):
        assert spoilt(request)
    assert not spoilt(request)


def test_the_survey_finds_the_conflicts_of_a_loop_that_has_them():
    request = GemmRequest(64, 64, 64, "bf16", arch="gfx942")
    swizzled = rocke.dispatch(request, candidate="medium")
    plain = rocke.dispatch(request, spec=attrs.evolve(swizzled.spec, lds_swizzle=False))
    assert conflicts(plain) > 0 == conflicts(swizzled)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_random_requests_get_kernels_with_no_scratch_and_no_conflicts(amd, family):
    for request in itertools.islice(requests(family, amd, seed=0), 5):
        findings = examine(request)
        assert (findings.scratch_bytes, findings.conflicts) == (0, 0), request


_HEADS = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_k": 4096, "dtype": "bf16"}
_FORMULA = {"inputs": "bias:fp32,y0:bf16_element", "activation": "gelu", "epilogue": "x * y0 + 1"}
_CROWDED = {
    "gated, turned": GemmRequest(8192, 14336, 1024, layout="CRR", activation="gated_silu"),
    "odd formula": GroupedGemmRequest(total=8192, N=4097, K=4096, groups=8, **_FORMULA),
    "wide mask": AttentionRequest(**_HEADS, seqlen_q=4096, hdim_q=256, inputs="mask:bf16"),
    "wide mask, decode": AttentionRequest(**_HEADS, seqlen_q=1, hdim_q=256, inputs="mask:bf16"),
    "wide backward": AttentionBackwardRequest(**_HEADS, seqlen_q=4096, hdim_q=256),
    "backward at 192": AttentionBackwardRequest(**_HEADS, seqlen_q=4096, hdim_q=192),
    "backward mask": AttentionBackwardRequest(**_HEADS, seqlen_q=4096, hdim_q=64, inputs="mask"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", _CROWDED)
def test_requests_that_crowd_the_registers_need_no_scratch(amd, name):
    kernels = rocke.dispatch(attrs.evolve(_CROWDED[name], arch=amd)).compile().kernels
    assert [kernel.resources.scratch_bytes for kernel in kernels] == [0] * len(kernels)
