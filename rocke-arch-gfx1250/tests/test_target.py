"""The target's data, against what LLVM makes of it."""

import pytest

import rocke
from rocke.lang import KernelBuilder
from rocke.testing.suites import ArchSuite
from rocke.tile import shared_memory


class TestConformance(ArchSuite):
    arch = "gfx1250"


def test_a_kernel_may_use_all_of_the_lds_and_no_more():
    with KernelBuilder("k", threads=32, target=rocke.get_target("gfx1250")):
        shared_memory(320 * 1024)
        with pytest.raises(rocke.IRError, match="LDS budget .* cap on gfx1250"):
            shared_memory(1)


def test_a_flavor_that_does_not_know_the_chip_is_refused():
    with KernelBuilder("k", threads=32, target=rocke.get_target("gfx1250")) as builder:
        pass
    with pytest.raises(rocke.ArgumentError, match="before llvm22 does not know the target"):
        rocke.lower_kernel_to_llvm(builder.kernel, "gfx1250", flavor="llvm20")
