"""The target's data, against what LLVM makes of it."""

import pytest

import rocke
from rocke.lang import KernelBuilder
from rocke.testing.suites import ArchSuite
from rocke.tile import shared_memory


class TestConformance(ArchSuite):
    arch = "gfx1151"


def test_a_kernel_may_use_all_of_the_lds_and_no_more():
    with KernelBuilder("k", threads=32, target=rocke.get_target("gfx1151")):
        shared_memory(64 * 1024)
        with pytest.raises(rocke.IRError, match="LDS budget .* cap on gfx1151"):
            shared_memory(1)
