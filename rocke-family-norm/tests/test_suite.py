"""The conformance suite of each family, with whichever compiler is in use."""

from rocke.testing.suites import FamilySuite


class TestNorm(FamilySuite):
    family = "norm"


class TestNormBackward(FamilySuite):
    family = "norm_backward"


class TestSoftmax(FamilySuite):
    family = "softmax"


class TestMaskLogits(FamilySuite):
    family = "mask_logits"


class TestSample(FamilySuite):
    family = "sample"


class TestReduce(FamilySuite):
    family = "reduce"


class TestCrossEntropy(FamilySuite):
    family = "cross_entropy"


class TestCrossEntropyBackward(FamilySuite):
    family = "cross_entropy_backward"


class TestQuantise(FamilySuite):
    family = "quantise"


class TestQuantiseTensor(FamilySuite):
    family = "quantise_tensor"


class TestQuantiseBlocks(FamilySuite):
    family = "quantise_blocks"


class TestQuantiseMx(FamilySuite):
    family = "quantise_mx"


class TestSoftmaxBackward(FamilySuite):
    family = "softmax_backward"
