"""Every family's conformance cases on both AMD targets, with whichever compiler is in use."""

import pytest

import rocke
from rocke.testing import cases, run_case

CASES = [
    pytest.param(case, id=f"{arch}-{case.name}")
    for arch in ("gfx942", "gfx950")
    for case in cases("gemm", arch)
]


@pytest.mark.parametrize("case", CASES)
def test_a_case_passes_in_place_and_through_copies(case):
    assert run_case(case).failure is None
    with rocke.emulate(check=True, copy=True):
        assert run_case(case, seed=1).failure is None
