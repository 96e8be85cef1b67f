"""The target's data, against what LLVM makes of it."""

import itertools

import pytest

import rocke
from rocke.lang import KernelBuilder
from rocke.layout import combine
from rocke.testing.suites import ArchSuite
from rocke.tile import shared_memory

TARGET = rocke.get_target("gfx942:sramecc+:xnack-")


class TestConformance(ArchSuite):
    arch = "gfx942"


def test_a_kernel_may_use_all_of_the_lds_and_no_more():
    with KernelBuilder("k", threads=64, target=TARGET):
        shared_memory(64 * 1024)
        with pytest.raises(rocke.IRError, match="LDS budget .* cap on gfx942"):
            shared_memory(1)


def test_the_first_phase_of_a_wide_read_has_the_documented_lanes():
    bases = TARGET.banks.read[16]
    lanes = {combine(bases, index) for index in range(1 << len(bases))}
    assert lanes == set(itertools.chain(range(4), range(20, 24)))
