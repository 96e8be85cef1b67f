"""The conformance suite of each family, with whichever compiler is in use."""

from rocke.testing.suites import FamilySuite


class TestApplyRotary(FamilySuite):
    family = "apply_rotary"


class TestCacheWrite(FamilySuite):
    family = "cache_write"


class TestMergeStates(FamilySuite):
    family = "merge_states"


class TestQkNormRope(FamilySuite):
    family = "qk_norm_rope"


class TestRotary(FamilySuite):
    family = "rotary"


class TestPointwise(FamilySuite):
    family = "pointwise"


class TestGatedActivation(FamilySuite):
    family = "gated_activation"


class TestGatedActivationBackward(FamilySuite):
    family = "gated_activation_backward"


class TestEmbedding(FamilySuite):
    family = "embedding"


class TestPermute(FamilySuite):
    family = "permute"
