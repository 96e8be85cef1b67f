"""Requests, and what dispatch chooses for them on gfx950."""

import subprocess
import sys

import pytest

import rocke
from rocke_family_attention import AttentionRequest

pytestmark = pytest.mark.no_device
SIZES = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096, "hdim_q": 128}


def request(**fields):
    return AttentionRequest(**{**SIZES, "dtype": "bf16", "arch": "gfx950", **fields})


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fields", "candidate", "kernels"),
    [
        ({"causal": "bottom_right"}, "tiled", 1),
        ({"seqlen_q": 1, "page_size": 16, "inputs": "block_table,seqused_k"}, "split", 2),
        ({"seqlen_q": 1, "window_left": 128, "causal": "bottom_right"}, "split", 1),
        ({"hdim_q": 256}, "wide", 1),
        ({"hdim_q": 512}, "scalar", 1),
        ({"dtype": "fp32"}, "scalar", 1),
    ],
)
def test_each_kind_of_problem_gets_a_kernel_with_no_spills(fields, candidate, kernels):
    choice = rocke.dispatch(request(**fields))
    plan = choice.compile()
    assert (choice.candidate, len(plan.kernels)) == (candidate, kernels)
    assert bool(plan.workspace_bytes) == (kernels == 2)
    assert all(kernel.resources.scratch_bytes == 0 for kernel in plan.kernels)


@pytest.mark.parametrize("queries", [1, 4096])
def test_the_workspace_stops_growing_with_the_keys(queries):
    choices = (rocke.dispatch(request(seqlen_q=queries, seqlen_k=2**n)) for n in (16, 28))
    assert len({choice.compile().workspace_bytes for choice in choices}) == 1


def test_sizes_and_the_band_are_run_time_arguments():
    other = request(batch=1, seqlen_k=999, causal="top_left", window_left=5, scale=2)
    assert rocke.dispatch(other).kernel_id == rocke.dispatch(request()).kernel_id


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nhead_k": 5}, "32 query heads cannot share 5"),
        ({"causal": True}, "choose from top_left, bottom_right"),
        ({"hdim_q": 0}, "hdim_q is 0"),
        ({"scale": float("nan")}, "pass a finite number"),
        ({"inputs": "sink"}, "did you mean 'sinks'"),
        ({"inputs": "mask:int8"}, "mask's dtype 'int8'"),
        ({"kv_dtype": "fp16"}, "q is bf16, but k and v are fp16"),
        ({"inputs": "k_new,v_new,rotary_cos"}, "rotary_cos and rotary_sin go together"),
        ({"page_size": 16}, "needs both a page_size and the input block_table"),
    ],
)
def test_a_bad_request_names_the_value_and_the_remedy(fields, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        request(**fields)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"tile_k": 256, "k_buffers": 2, "v_buffers": 2}, "LDS budget 262144 > 163840"),
        ({"tile_q": 48}, "use a multiple of 256"),
        ({"atom": 8}, "no bf16 atom of 8 rows"),
        ({"group": 2}, "the request's group"),
        ({"tile_d": 64}, "the heads exceed"),
        ({"tile_dv": 0}, "tile_dv is 0; it must be 1 to"),
        ({"k_buffers": 4}, "k_buffers is 4; it must be 0 to 3"),
        ({"k_slices": 3}, "3 slices do not divide a head of 128"),
        ({"queries": "register"}, "did you mean 'registers'"),
        ({"waves": "8"}, "type int"),
    ],
)
def test_an_illegal_spec_is_refused_with_the_reason(spec, message):
    with pytest.raises(rocke.SpecError, match=message):
        rocke.dispatch(request(), candidate="tiled", spec=spec)


def test_dispatch_imports_no_kernel():
    script = """
import sys, rocke
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
sizes = dict(batch=1, nhead_q=2, nhead_k=2, seqlen_q=99, seqlen_k=99, hdim_q=64)
rocke.dispatch(AttentionBackwardRequest(**sizes, arch="gfx950"))
choice = rocke.dispatch(AttentionRequest(**sizes, arch="gfx950"))
assert "rocke_family_attention._kernels" not in sys.modules
choice.build()
assert "rocke_family_attention._kernels" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
