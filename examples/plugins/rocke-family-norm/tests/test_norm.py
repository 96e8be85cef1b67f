import numpy as np
import pytest

import rocke
from rocke.testing.suites import FamilySuite
from rocke_family_norm import layer_norm, rms_norm


class TestConformance(FamilySuite):
    family = "norm"


def test_the_functions_take_strided_arrays(rocke_cache):
    x, ones = np.float32([[3, 1], [-4, 7]]).T, np.ones(2, np.float32)
    np.testing.assert_allclose(rms_norm(x, ones, 0), [[3, -4] / np.sqrt(12.5), [0.2, 1.4]], 1e-6)
    np.testing.assert_allclose(layer_norm(x, ones, ones, 0), [[2, 0], [0, 2]], atol=1e-6)


def test_layer_norm_without_a_bias_is_refused():
    with pytest.raises(rocke.ArgumentError, match="needs a bias"):
        layer_norm(np.ones((2, 2), np.float32), np.ones(2, np.float32), None)
