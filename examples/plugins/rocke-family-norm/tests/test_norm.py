import numpy as np

from rocke.testing.suites import FamilySuite
from rocke_family_norm import layer_norm, rms_norm


class TestConformance(FamilySuite):
    family = "norm"


def test_the_functions_take_strided_arrays(rocke_cache):
    x, ones = np.float32([[3, 1], [-4, 7]]).T, np.ones(2, np.float32)
    np.testing.assert_allclose(rms_norm(x, ones, 0), [[3, -4] / np.sqrt(12.5), [0.2, 1.4]], 1e-6)
    np.testing.assert_allclose(layer_norm(x, ones, ones, 0), [[2, 0], [0, 2]], atol=1e-6)


def test_layer_norm_counts_no_column_past_a_row_whose_mean_is_far_from_zero(rocke_cache):
    x, ones = np.float32([[[101, 99, 101, 99, 100]]]), np.ones(5, np.float32)
    np.testing.assert_allclose(layer_norm(x, ones, None, 0), (x - 100) / np.sqrt(0.8), 1e-5)
