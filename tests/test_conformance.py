"""Every family's conformance cases on every target, with whichever compiler is in use."""

import pytest

import rocke
from rocke.testing import cases, run_case

CASES = [
    pytest.param(arch, case, id=f"{arch}-{family}-{case.name}")
    for arch in ("gfx942", "gfx950", "sm90")
    for family in ("gemm", "attention")
    for case in cases(family, arch)
]


@pytest.mark.parametrize(("arch", "case"), CASES)
def test_a_case_passes(arch, case, emulation):
    assert run_case(case).failure is None
    if emulation:
        with rocke.emulate(check=True, copy=True):
            assert run_case(case, seed=1).failure is None
