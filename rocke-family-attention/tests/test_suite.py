"""The conformance suite of every family, with whichever compiler is in use."""

import pytest

from rocke.testing.suites import FamilySuite


class TestConformance(FamilySuite):
    family = "attention"

    @pytest.mark.slow
    def test_the_ir_verifies_reads_back_and_lowers_alike(self, case):
        super().test_the_ir_verifies_reads_back_and_lowers_alike(case)


class TestBackwardConformance(TestConformance):
    family = "attention_backward"
