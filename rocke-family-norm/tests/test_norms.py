"""Norms, softmax and their gradients, against float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocke
from rocke_family_norm import (
    fused_add_rms_norm,
    fused_norm,
    fused_norm_backward,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
    softmax_backward,
)

FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32)
seeds = given(st.integers(0, 2**32))


def wide(*arrays):
    return [None if x is None else x.astype(np.float64) for x in arrays]


def assert_near(result, exact):
    """Within a step of its type, and fp32's rounding of the largest."""
    limits = ml_dtypes.finfo(result.dtype)
    bound = float(limits.eps) * np.maximum(abs(exact), float(limits.tiny))
    bound += 2**-18 * abs(exact).max(initial=0)
    assert result.shape == exact.shape
    assert (abs(result.astype(np.float64) - exact) <= bound).all()


def random_shape(random):
    length = int(2 ** random.uniform(0, 17.5))
    length += -length % random.choice([1, 8, 8])
    return (*random.integers(1, 4, random.integers(0, 3)) ** (1 + 2 * (length < 500)), length)


def strided(random, shape, dtype):
    """Normal numbers that are dense, sliced from wider rows, reversed, or transposed."""
    values = random.standard_normal(shape).astype(dtype)
    match random.integers(5):
        case 0:
            return np.pad(values, [(0, 0)] * (len(shape) - 1) + [(1, 2)])[..., 1:-2]
        case 1:
            return values[..., ::-1]
        case 2:
            return np.asfortranarray(values)
    return values


def exact_norm(x, weight, bias, gate, *, kind, eps, add_unit_offset, norm_before_gate):
    gating = 1 if gate is None else gate / (1 + np.exp(-gate))
    h = x if norm_before_gate else x * gating
    h = h - h.mean(-1, keepdims=True) if kind == "layer" else h
    y = h / np.sqrt((h * h).mean(-1, keepdims=True) + eps)
    y = y * (1 if weight is None else weight + add_unit_offset) + (0 if bias is None else bias)
    return y * gating if norm_before_gate else y


def random_norm(random):
    shape, (dtype, weights) = random_shape(random), random.choice(np.array(FLOATS), 2)

    def maybe(shape, dtype):
        return strided(random, shape, dtype) if random.random() < 0.6 else None

    arrays = strided(random, shape, dtype), *(maybe(shape[-1:], weights) for _ in "wb")
    options = {"kind": random.choice(["rms", "layer"]), "eps": 1e-3}
    options |= {x: bool(random.integers(2)) for x in ("add_unit_offset", "norm_before_gate")}
    return *arrays, maybe(shape, dtype), options


@settings(max_examples=5)
@seeds
def test_a_norm_agrees_with_float64(arch, seed):
    x, weight, bias, gate, options = random_norm(random := np.random.default_rng(seed))
    residual = strided(random, x.shape, random.choice(np.array([x.dtype, np.float32])))
    y, total, *_, rstd = fused_norm(
        x, weight, bias, residual=residual, gate=gate, return_statistics=True, arch=arch, **options
    )
    exact = sum(wide(x, residual))
    assert_near(total, exact)
    assert_near(y, exact_norm(exact, *wide(weight, bias, gate), **options))
    assert (y.dtype, total.dtype, rstd.shape) == (x.dtype, residual.dtype, x.shape[:-1])


@settings(max_examples=3)
@seeds
def test_a_norms_gradients_agree_with_complex_steps(arch, seed):
    """The derivative along each gradient's own signs is the sum of its sizes."""
    x, weight, bias, gate, options = random_norm(random := np.random.default_rng(seed))
    grad, inputs = strided(random, x.shape, x.dtype), (x, weight, bias, gate)
    _, *mean, rstd = fused_norm(
        *inputs[:3], gate=gate, return_statistics=True, arch=arch, **options
    )
    flags = {name: options[name] for name in ("add_unit_offset", "norm_before_gate")}
    found = fused_norm_backward(
        grad, x, rstd, *mean or [None], weight, bias, gate=gate, arch=arch, **flags
    )
    given = [at for at, each in enumerate(inputs) if each is not None]
    for at, result in zip(given, found if len(given) > 1 else [found], strict=True):
        (values,), moved = wide(result), wide(*inputs)
        moved[at] = moved[at] + 1e-20j * np.sign(values)
        slope = (exact_norm(*moved, **options).imag * wide(grad)[0]).sum() * 1e20
        share = float(ml_dtypes.finfo(result.dtype).eps) + 2**-16
        assert slope == pytest.approx(abs(values).sum(), rel=share, abs=1e-4)
        assert slope > 0 or x.shape[-1] == 1


@settings(max_examples=3)
@seeds
def test_softmax_and_its_gradient_agree_with_float64(arch, seed):
    random = np.random.default_rng(seed)
    shape, logarithm = random_shape(random), bool(random.integers(2))
    x, grad = (strided(random, shape, FLOATS[seed % 3]) for _ in "xg")
    dim = int(random.integers(len(shape)))
    x, grad = (np.moveaxis(each, -1, dim) for each in (x, grad))
    x[(random.random(x.shape) < 0.2) & (x < x.max(dim, keepdims=True))] = (
        -1e4 if logarithm else -np.inf
    )
    y = (log_softmax if logarithm else softmax)(x, dim, arch=arch)
    exact = wide(x)[0] - np.logaddexp.reduce(wide(x)[0], dim, keepdims=True)
    assert_near(y, exact if logarithm else np.exp(exact))
    g, w = wide(grad, y)
    total = (g if logarithm else g * w).sum(dim, keepdims=True)
    found = softmax_backward(grad, y, dim, logarithm=logarithm, arch=arch)
    assert_near(found, g - np.exp(w) * total if logarithm else w * (g - total))


@pytest.mark.parametrize("length", [72, pytest.param(40_000, marks=pytest.mark.slow)])
def test_a_rows_bits_depend_on_neither_its_batch_nor_its_strides(arch, length):
    x = np.random.default_rng(0).standard_normal((37 if length < 100 else 3, length), np.float32)
    unaligned = np.pad(x, [(0, 0), (1, 2)])[:, 1:-2]
    for function in lambda x: layer_norm(x, None, None, arch=arch), lambda x: softmax(x, arch=arch):
        whole = function(x)
        assert (function(x[-1]) == whole[-1]).all()
        assert (function(unaligned) == whole).all()
        assert (function(np.asfortranarray(x)) == whole).all()


def test_the_longest_row_is_updated_in_place_and_a_mean_far_from_zero_costs_nothing(arch):
    random = np.random.default_rng(0)
    x, residual = random.standard_normal((2, 1, 2**20), np.float32)
    total = sum(wide(x, residual))
    assert fused_add_rms_norm(x, residual, None, 0, arch=arch) is None
    assert_near(residual, total)
    assert_near(x, total / np.sqrt((total * total).mean()))
    far = np.float32(1e4 + random.choice([-1, 1], 300_000))
    assert abs(layer_norm(far, None, None, 0, arch=arch) - (far - 1e4)).max() < 0.01


def test_a_layer_norm_of_equal_elements_is_zero(arch):
    for length in 777, 300_000:
        assert not layer_norm(np.full(length, 1000.1, np.float32), None, None, arch=arch).any()


def test_rows_over_4_gib_apart(arch):
    if arch == "sm90":
        pytest.skip("a GPU would get a dense copy; rocke-torch tests it there")
    x = np.zeros((3, 2**30 + 8), np.float32)[:, :40]
    x[:] = np.arange(1, 121).reshape(3, 40)
    residual, (exact,) = np.zeros((3, 40), np.float32), wide(x)
    fused_add_rms_norm(x, residual, None, 0, arch=arch)
    assert_near(x, exact / np.sqrt((exact * exact).mean(1, keepdims=True)))


def test_an_fp8_result_is_clamped_and_a_row_of_zeros_stays_zeros(arch):
    ones, weight = np.ones((2, 64), np.float16), np.full(64, 1000, np.float16)
    codes = fused_norm(ones, weight, out_dtype="fp8", scale=np.float32([1]), arch=arch)
    assert (codes.astype(np.float32) == 448).all()
    codes, scales = fused_norm(0 * ones, weight, out_dtype="fp8", arch=arch)
    assert not codes.astype(np.float32).any()
    assert (scales > 0).all()


def test_softmax_has_nan_where_torch_has(arch):
    x = np.float32([[-np.inf, -np.inf], [np.nan, 0], [np.inf, 0], [-np.inf, 3e38]])
    y = softmax(x, arch=arch)
    assert np.isnan(y[:3]).all()
    assert y[3].tolist() == [0, 1]


def test_empty_arrays_give_empty_results_and_gradients_of_zero(arch):
    weight, empty = np.ones(8, np.float32), np.ones((0, 8), np.float32)
    assert rms_norm(empty, weight, arch=arch).shape == (0, 8)
    assert softmax(empty, 0, arch=arch).shape == (0, 8)
    _, grad_weight = fused_norm_backward(empty, empty, empty[:, 0], weight=weight, arch=arch)
    assert grad_weight.tolist() == [0] * 8


X, W = np.ones((4, 8), np.float16), np.ones(8, np.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm(X, W[:7]), r"weight has the shape \(7,\), but needs \(8\)"),
        (lambda: rms_norm(X.astype(np.int32), W), "x's dtype 'int32' is not supported"),
        (lambda: rms_norm(X, W, -1), "eps is -1.0; it must be at least 0"),
        (lambda: layer_norm(X, W, np.float32(W)), "weight is fp16 and bias is fp32"),
        (lambda: fused_norm(X, residual=X[:2]), r"residual has the shape \(2, 8\)"),
        (lambda: fused_norm(X, group_size=128), "takes no scales, groups or smoothing"),
        (lambda: fused_norm(X, out_dtype="fp8", group_size=100), "group_size is 100; choose"),
        (lambda: fused_add_rms_norm(X, X, W), "overlaps"),
        (lambda: softmax(X, 2), "dim is 2; it must be -2 to 1"),
    ],
)
def test_a_mistake_is_named_before_any_launch(call, message, emulation):
    with pytest.raises(rocke.ArgumentError, match=message):
        call()
    assert not emulation.counters["workgroups"]
