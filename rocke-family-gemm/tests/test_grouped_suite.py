"""The conformance suite of every family, for grouped GEMM."""

from rocke.testing.suites import FamilySuite


class TestConformance(FamilySuite):
    family = "grouped_gemm"
