"""Gated activations, against NumPy in float64."""

import math

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke_family_elementwise as ew

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn

# For what is alike on every target: one with waves of 64, one with waves of 32, and the GPU.
on_three = pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])


def normal(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) * 4).astype(dtype)


def silu(x, alpha=1):
    return x / (1 + np.exp(-alpha * x))


def swiglu(x):
    gate, up = np.split(x.astype(np.float64), 2, -1)
    return silu(gate) * up


def tanh_share(x):
    return (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


VLLM = {
    "mul_and_silu": ((), lambda a, b: a * silu(b)),
    "gelu_and_mul": ((), lambda a, b: a * (1 + np.vectorize(math.erf)(a / 2**0.5)) / 2 * b),
    "gelu_tanh_and_mul": ((), lambda a, b: a * tanh_share(a) * b),
    "fatrelu_and_mul": ((0.5,), lambda a, b: np.where(a <= 0.5, 0, a) * b),
    "silu_and_mul_with_clamp": (
        (3, 2, 0.5),
        lambda a, b: silu(a.clip(None, 3), 2) * (b.clip(-3, 3) + 0.5),
    ),
    "swigluoai_and_mul": ((), lambda a, b: silu(a.clip(None, 7), 1.702) * (b.clip(-7, 7) + 1)),
}


@pytest.mark.parametrize("name", VLLM)
@on_three
def test_vllms_functions_follow_their_formulas(arch, name):
    (arguments, formula), x, out = VLLM[name], normal(2, 3, 48), np.empty((2, 3, 24), np.float32)
    x[0, :, :2], x[1, :, 24] = (
        [[math.nan], [math.inf], [-math.inf]],
        [math.nan, math.inf, -math.inf],
    )
    assert getattr(ew, name)(out, x, *arguments, arch=arch) is None
    exact = x.astype(np.float64)
    halves = (exact[..., ::2], exact[..., 1::2]) if "oai" in name else np.split(exact, 2, -1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, formula(*halves), 2**-18, 2**-15)


@on_three
def test_a_limit_is_not_dropped(arch):
    out = np.empty((1, 24), np.float32)
    ew.silu_and_mul_with_clamp(out, np.full((1, 48), 20, np.float32), 10, arch=arch)
    np.testing.assert_allclose(out, 99.99546, 1e-6)


@on_three
def test_the_activation_is_rounded_before_it_is_multiplied(arch):
    x = normal(9, 2 * 4104, dtype=BF16)
    gate, up = np.split(x, 2, -1)
    result = ew.gated_activation(x, arch=arch)
    differs = result != silu(gate.astype(np.float64)).astype(BF16) * up
    assert differs.mean() < 1e-3  # fp32 may fall on the other side of a tie.
    assert ew.gated_activation(gate[4], up[4], arch=arch).tobytes() == result[4].tobytes()


@pytest.mark.parametrize("width", [1, 4099])
@on_three
def test_any_width_and_strides(arch, width):
    x, out = normal(2 * width, 6, dtype=np.float16).T[::-2], np.ones((3, 2 * width), np.float16)
    ew.silu_and_mul(out[:, ::2], x, arch=arch)
    np.testing.assert_allclose(out[:, ::2], swiglu(x), 2**-9, 2**-19)
    assert (out[:, 1::2] == 1).all()


@on_three
def test_empty_arrays(arch):
    assert ew.gated_activation(normal(0, 48), arch=arch).shape == (0, 24)
    assert ew.gated_activation(normal(3, 0), arch=arch).shape == (3, 0)


@pytest.mark.parametrize(("width", "group"), [(384, 128), (70_000, 0)])
def test_scales_are_found_for_each_row_or_group(arch, width, group):
    x = normal(2, 2 * width, dtype=BF16)
    x[1] = 0
    codes, scales = ew.gated_activation(x, out_dtype="fp8", group_size=group, arch=arch)
    exact = swiglu(x).reshape(2, -1, group or width)
    least = 1e-10 if group else 1 / 512  # vLLM's
    np.testing.assert_allclose(scales, abs(exact).max(2).clip(least) / 448, 2**-18)
    codes = codes.astype(np.float64).reshape(exact.shape)
    np.testing.assert_allclose(codes, exact / scales[..., None], 2**-4 + 2**-16, 2**-10)


def test_a_static_scale_clamps(arch):
    out, x = np.empty((1, 32), FP8), np.full((1, 64), 100, np.float16)
    ew.silu_and_mul_quant(out, x, np.float32([1]), arch=arch)
    assert (out.astype(np.float32) == 448).all()


X = normal(2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ew.silu_and_mul(X[:, :3], X[:, :7]), "input has 7 along its last axis"),
        (lambda: ew.silu_and_mul(X, X), r"out has the shape \(2, 8\), but needs \(2, 4\)"),
        (lambda: ew.silu_and_mul(X[:, :4].astype(FP8), X), "which needs a scale"),
        (lambda: ew.silu_and_mul_quant(X[:, :4].astype(np.int8), X, None), "which needs a scale"),
        (lambda: ew.gated_activation(X, X[:1]), "up has the shape"),
        (lambda: ew.gated_activation(X, X.astype(BF16)), "x is fp32 and up is bf16"),
        (lambda: ew.gated_activation(X, X, order="interleaved"), "not with up"),
        (lambda: ew.gated_activation(X, activation="gelu", alpha=2), "alpha is for silu"),
        (lambda: ew.gated_activation(X, limit=0), "None for no limit"),
        (lambda: ew.gated_activation(X, group_size=128), "takes no scales"),
        (lambda: ew.gated_activation_backward(X, X), "grad has the shape"),
    ],
)
def test_a_bad_call_says_why(call, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        call()
