import numpy as np

from rocke.testing.suites import FamilySuite
from rocke_family_adamw import adamw


class TestConformance(FamilySuite):
    family = "adamw"


def test_a_steady_gradient_moves_each_parameter_by_the_rate_in_every_step(rocke_cache):
    param, exp_avg, exp_avg_sq = np.zeros((3, 2, 2), np.float32)
    grad = np.float32([[3, -0.01], [-700, 1]]).T
    for step in 1, 2, 3:
        adamw(param, grad, exp_avg, exp_avg_sq, np.array(step, np.float32), lr=0.5, weight_decay=0)
        np.testing.assert_allclose(param, -0.5 * step * np.sign(grad), 1e-4)


def test_with_no_gradient_a_parameter_only_decays(rocke_cache):
    param, (grad, *moments) = np.full(4, 8, np.float32), np.zeros((3, 4), np.float32)
    adamw(param, grad, *moments, np.ones((), np.float32), lr=0.5, weight_decay=0.5)
    assert param.tolist() == [6] * 4
