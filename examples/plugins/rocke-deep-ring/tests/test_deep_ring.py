import rocke
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_gemm import GemmRequest


def test_only_long_sums_get_the_deep_ring_and_are_still_right(rocke_cache):
    short, long = (GemmRequest(128, 128, depth, arch="gfx950") for depth in (4096, 8192))
    assert rocke.dispatch(short).spec.stages < rocke.dispatch(long).spec.stages == 4
    assert "deep-ring" in rocke.dispatch(long).explanation
    with rocke.emulate(check=True):
        assert run_case(Case(name="long", request=long)).failure is None
