"""Cross-entropy and its gradient, against NumPy in float64."""

import numpy as np
import pytest

import rocke
from rocke_family_norm import cross_entropy, cross_entropy_backward

ONE = np.ones((), np.float32)


def problem(rows, classes):
    random = np.random.default_rng([rows, classes])
    logits = (3 * random.standard_normal((rows, classes)) + 1000).astype(np.float32)
    target = random.integers(0, classes, rows)
    target[1::5] = -100
    return logits, target, random.uniform(0.5, 2, classes).astype(np.float32)


def expected(logits, target, weight, smoothing):
    """The mean loss, and its gradient."""
    counts, (_, classes) = target != -100, logits.shape
    logs = logits.astype(np.float64) - np.logaddexp.reduce(logits.astype(np.float64), 1)[:, None]
    wanted = (1 - smoothing) * (target[:, None] == np.arange(classes)) + smoothing / classes
    wanted *= weight * counts[:, None] / weight[target[counts]].sum(dtype=np.float64)
    return -(wanted * logs).sum(), np.exp(logs) * wanted.sum(1, keepdims=True) - wanted


def check(rows, classes, arch):
    logits, target, weight = problem(rows, classes)
    options = {"label_smoothing": 0.1, "arch": arch}
    right_loss, right_grad = expected(logits, target, weight, 0.1)
    loss, *saved = cross_entropy(logits, target, weight, return_statistics=True, **options)
    assert (loss.shape, loss) == ((), pytest.approx(right_loss, 2e-6, 1e-7))
    grad = cross_entropy_backward(ONE, logits, target, *saved, weight, out=logits, **options)
    assert grad is logits
    np.testing.assert_allclose(grad, right_grad, 1e-5, 1e-6 / rows)


def test_the_loss_and_its_gradient_in_place_agree_with_numpy(arch):
    check(2100, 12, arch)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1, 1001, 50_000, 151_936])
@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_any_count_of_classes_works(arch, classes):
    check(3, classes, arch)


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_hidden_classes_and_wild_targets_affect_only_their_rows(arch):
    logits, target = np.zeros((8, 4), np.float32), np.array([0, 3, 0, -100, 4, -1, 2**32, 1])
    logits[:2, 2:], logits[2], logits[3] = -np.inf, -np.inf, np.nan
    options = {"reduction": "none", "arch": arch}
    losses, *saved = cross_entropy(logits, target, return_statistics=True, **options)
    np.testing.assert_allclose(
        losses, [np.log(2), np.inf, np.nan, 0, *[np.nan] * 3, np.log(4)], 1e-6
    )
    grad = cross_entropy_backward(np.ones(8, np.float32), logits, target, *saved, **options)
    right = [[-0.5, 0.5, 0, 0], [0.5, 0.5, 0, -1], [0] * 4, [0.25, -0.75, 0.25, 0.25]]
    np.testing.assert_allclose(grad[[0, 1, 3, 7]], right, 1e-6)
    assert np.isnan(grad[[2, 4, 5, 6]]).all()


@pytest.mark.slow
def test_a_loss_has_the_same_bits_in_any_batch_and_with_any_strides():
    logits, target, _ = problem(9, 300)
    options = {"reduction": "none", "arch": "gfx1151"}
    losses = cross_entropy(logits, target, **options)
    assert (cross_entropy(np.asfortranarray(logits), target, **options) == losses).all()
    assert cross_entropy(logits[7], np.array(target[7]), **options) == losses[7]


@pytest.mark.slow
def test_the_mean_of_no_targets_is_nan():
    logits, target, _ = problem(3, 4)
    assert np.isnan(cross_entropy(logits, np.full(3, -100), arch="gfx950"))
    assert np.isnan(cross_entropy(logits[:0], target[:0], arch="gfx950"))
    assert cross_entropy(logits[:0], target[:0], reduction="sum", arch="gfx950") == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": np.ones((3, 4), np.float32)}, "class probabilities are not supported"),
        ({"target": np.ones(4, np.int64)}, r"target has the shape \(4,\), but needs \(3\)"),
        ({"weight": np.ones(3, np.float32)}, r"weight has the shape \(3,\), but needs \(4\)"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"reduction": "batchmean"}, "reduction 'batchmean' is not supported"),
        ({"size_average": True}, "size_average and reduce are not supported"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    logits, target, _ = problem(3, 4)
    with pytest.raises(rocke.ArgumentError, match=message):
        cross_entropy(**{"input": logits, "target": target, **changes})
