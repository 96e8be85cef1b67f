"""The conformance suite of each family, with whichever compiler is in use."""

from rocke.testing.suites import FamilySuite


class TestNorm(FamilySuite):
    family = "norm"


class TestSoftmax(FamilySuite):
    family = "softmax"


class TestMaskLogits(FamilySuite):
    family = "mask_logits"


class TestSample(FamilySuite):
    family = "sample"
