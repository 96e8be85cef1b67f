"""Reductions, against NumPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rocke
import rocke_family_norm as norm


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def pairwise(x):
    """The documented order, in fp32, along the last axis."""
    x = x.astype(np.float32)
    while x.shape[-1] > 1:
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, x.shape[-1] % 2)])
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


def test_a_sum_is_pairwise_whatever_its_strides_batch_and_target(arch):
    x = normal(6, 4500)
    expected = pairwise(x)
    assert np.allclose(expected, x.astype(np.float64).sum(1), atol=1e-4)
    assert (norm.sum(x, 1, arch=arch) == expected).all()
    assert (norm.sum(x.T.copy(), 0, arch=arch) == expected).all()


def test_extremes_take_the_first_tie_and_any_nan(arch):
    x = normal(6, 9000, dtype=np.float16).clip(-2, 2)
    x[1, [8500, 8700]], x[1, 5], x[2], x[3], x[3, 0] = np.nan, np.inf, -np.inf, 0.0, -0.0
    x[4], x[5, -1] = np.nan, 3
    values, indices = norm.max(x.T.copy(), 0, arch=arch)
    np.testing.assert_array_equal(values, x.max(1), strict=True)
    np.testing.assert_array_equal(indices, x.argmax(1), strict=True)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 5, 7), 1),
        ((3, 5, 7), (2, 0)),
        ((), None),
        pytest.param((3, 5, 7), None, marks=pytest.mark.slow),
        pytest.param((3, 5, 2, 7), [-1, 1], marks=pytest.mark.slow),
        pytest.param((3, 1), -1, marks=pytest.mark.slow),
    ],
)
def test_any_axes_are_reduced(shape, dim):
    x, axis = normal(*shape), tuple(dim) if isinstance(dim, list) else dim
    for keepdim in (False, True):
        result = norm.mean(x, dim, keepdim, arch="gfx950")
        expected = x.astype(np.float64).mean(axis, keepdims=keepdim).astype(np.float32)
        np.testing.assert_allclose(result, expected, atol=1e-6, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("arch", ["gfx1201", "sm90"])
def test_random_views_agree_with_numpy(arch, seed):
    random = np.random.default_rng(seed)
    name = ("sum", "amin", "prod", "argmax", "argmin")[seed % 5]
    shape = random.permutation([int(2 ** random.uniform(0, top)) for top in (2, 3, 5, 9)])
    dtype = random.choice([np.float16, bfloat16, np.float32, np.int32, np.int64])
    stored = (1 + random.standard_normal(shape) / 50) * (50 if np.dtype(dtype).kind == "i" else 1)
    steps = tuple(slice(None, None, step) for step in random.choice([1, 1, -1, 2], 4))
    x, dim = stored.astype(dtype)[steps].transpose(random.permutation(4)), int(random.integers(4))
    result, is_exact = getattr(norm, name)(x, dim, arch=arch), x.dtype.kind == "i"
    expected = getattr(np, name)(x.astype(np.int64 if is_exact else np.float64), dim)
    bound = {2: 2**-8, 4: 1e-5}[x.itemsize] if result.dtype.kind != "i" else 0
    assert result.shape == expected.shape
    assert (abs(result.astype(expected.dtype) - expected) <= bound * abs(expected)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "length"), [("gfx942", 3000), ("sm90", 2**21 + 77)])
def test_three_kernels_serve_the_longest_columns(arch, length):
    """The emulator would be slow to reach that length, so there the spec asks for them."""
    longest = rocke.dispatch(norm.ReduceRequest(rows=1, col=2**33, inputs="values", arch=arch))
    assert len(longest.compile().kernels) == 3
    x, spec = normal(length, 17), {"levels": 3, "row_block": 32, "elements": 32}
    x[-1, 0] = -9
    found = rocke.run("reduce", x, op="min", dim=0, return_indices=True, spec=spec, arch=arch)
    assert (found == x.argmin(0)).all()


def test_integers_are_summed_in_64_bits_and_dtype_converts_first():
    big = np.full((2, 4), 2**30, np.int32)
    np.testing.assert_array_equal(
        norm.sum(big, 1, arch="gfx950"), big.sum(1, np.int64), strict=True
    )
    halves = np.full((2, 4), 1.5, np.float32)
    assert norm.sum(halves, 1, dtype=np.int32, arch="gfx950").tolist() == [4, 4]


@pytest.mark.slow
def test_an_extreme_needs_no_particular_shape_or_order_of_axes():
    x = normal(3, 2)
    assert (norm.argmin(x, 1, arch="gfx950") == x.argmin(1)).all()
    assert norm.min(x.T, arch="gfx950") == x.min()


def test_empty_axes_are_as_in_torch():
    x = np.ones((3, 0), np.float32)
    assert norm.prod(x, 1, arch="gfx950").tolist() == [1, 1, 1]
    assert np.isnan(norm.mean(x, 1, arch="gfx950")).all()
    assert norm.amax(x, 0, arch="gfx950").shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: norm.amax(x[:, :0], 1), "max of an axis with no elements"),
        (lambda x: norm.argmin(x[:0]), "min of an axis with no elements"),
        (lambda x: norm.sum(x, 2), "dim is 2; it must be -2 to 1"),
        (lambda x: norm.sum(x, (1, -1)), "an axis twice"),
        (lambda x: norm.max(x, (0, 1)), "dim is .* pass an integer"),
        (lambda x: norm.mean(x.astype(np.int32)), "floating-point dtype"),
        (lambda x: norm.sum(x.astype(np.float64)), "input's dtype 'fp64' is not supported"),
        (lambda x: norm.sum(x, dtype="int8"), "^dtype 'int8' is not supported"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        call(np.ones((2, 3), np.float32))
