"""Requests, and what dispatch chooses for them on gfx950."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocke
from rocke.expr import evaluate, from_data, to_data
from rocke_family_gemm import GemmRequest
from rocke_family_gemm._program._dense import INFERRED, program
from rocke_family_gemm._tuning import CANDIDATES

pytestmark = pytest.mark.no_device


def choose(*shape, **fields):
    return rocke.dispatch(GemmRequest(*shape, **fields, arch="gfx950"))


@pytest.mark.parametrize(
    ("shape", "candidate", "split"),
    [
        ((4096, 4096, 4096), "large", 1),
        ((6043, 5120, 2880), "large", 1),
        ((2048, 2048, 2048), "medium", 1),
        ((256, 384, 7168), "medium", 4),
        ((1, 28672, 4096), "skinny", 1),
        ((16, 384, 7168), "skinny", 8),
        ((4096, 4096, 4095), "general", 1),
    ],
)
def test_each_kind_of_shape_gets_its_candidate(shape, candidate, split):
    choice = choose(*shape)
    assert (choice.candidate, choice.spec.split_k) == (candidate, split)
    assert all(name in choice.explanation for name in ("large", "medium", "skinny", "general"))


def test_one_kernel_serves_many_sizes():
    assert choose(4096, 4096, 4096).kernel_id == choose(8191, 8192, 72).kernel_id
    assert choose(4096, 4096, 4096).kernel_id != choose(4096, 4096, 4096, dtype="bf16").kernel_id


SIZES = st.integers(0, 300) | st.integers(0, 2**17)


@settings(derandomize=True, deadline=None, database=None)
@given(SIZES, SIZES, SIZES, st.integers(0, 40), st.text("RC", min_size=3, max_size=3))
def test_every_request_is_served_by_rules_that_are_data(m, n, k, batch, layout):
    choice = choose(m, n, k, batch=batch, layout=layout)
    plan = program(choice.spec, choice.target)
    terms = [plan.workspace_bytes, *INFERRED.values(), *(c.holds for c in plan.conditions)]
    for launch in plan.launches:
        terms += [*launch.grid, *launch.arguments.values()]
    for candidate in CANDIDATES:
        terms += [
            candidate.rank,
            *candidate.spec.values(),
            *(c.holds for c in candidate.conditions),
        ]
    facts = {**choice.request.facts(), **choice.target.facts}
    facts |= {f"spec.{name}": value for name, value in choice.spec.to_dict().items()}
    for term in terms:
        restored = from_data(json.loads(json.dumps(to_data(term))))
        assert evaluate(restored, facts) == evaluate(term, facts)


def test_a_request_reads_the_usual_spellings():
    request = GemmRequest(np.int64(8), 8, 8, np.float16, out_dtype="Float32", layout="rcr")
    assert request == GemmRequest(M=8, N=8, K=8, dtype="fp16", out_dtype="fp32")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"M": -1}, "M is -1; it must be at least 0"),
        ({"K": 2.5}, "K is 2.5; pass an integer"),
        ({"N": None}, "N is None"),
        ({"N": 2**70}, "under 2\\*\\*62"),
        ({"dtype": "fp32"}, "dtype 'fp32' is not supported; choose from fp16, bf16"),
        ({"out_dtype": "int8"}, "out_dtype 'int8'"),
        ({"layout": "NT"}, "layout 'NT'"),
        ({"ldc": 7}, "overlaps itself"),
        ({"batch": 2, "batch_stride_c": 0}, "overlaps itself"),
        ({"align_c": 2, "out_dtype": "fp32"}, "align_c is 2; use a multiple of 4"),
        ({"arch": ["gfx950"]}, "an arch is a name"),
    ],
)
def test_a_bad_request_names_the_value_and_the_remedy(fields, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        rocke.dispatch(GemmRequest(**{"M": 8, "N": 8, "K": 8, **fields}))


def test_an_output_too_large_for_any_grid_is_declined_by_each_candidate():
    with pytest.raises(rocke.UnsupportedError) as caught:
        choose(2**30, 2**19, 8)
    reasons = dict(caught.value.reasons)
    assert "no TMA" in reasons.pop("producer")
    assert len(reasons) == 4
    assert all("tiles" in reason for reason in reasons.values())
