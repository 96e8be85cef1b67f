"""The conformance suite of every family, with whichever compiler is in use."""

from rocke.testing.suites import FamilySuite


class TestConformance(FamilySuite):
    family = "gemm"
