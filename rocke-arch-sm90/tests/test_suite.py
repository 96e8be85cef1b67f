"""The conformance suite of every arch."""

from rocke.testing.suites import ArchSuite


class TestConformance(ArchSuite):
    arch = "sm90"
