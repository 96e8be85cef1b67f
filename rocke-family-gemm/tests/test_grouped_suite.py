"""The conformance suite of every family, for grouped GEMM."""

import pytest

from rocke.testing.suites import FamilySuite


class TestConformance(FamilySuite):
    family = "grouped_gemm"

    @pytest.mark.slow
    def test_the_ir_verifies_reads_back_and_lowers_alike(self, case):
        super().test_the_ir_verifies_reads_back_and_lowers_alike(case)
