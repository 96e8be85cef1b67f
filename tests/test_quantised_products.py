"""What rocke-family-norm quantises is what rocke-family-gemm multiplies."""

import numpy as np
import pytest

norm = pytest.importorskip("rocke_family_norm")
gemm = pytest.importorskip("rocke_family_gemm")


def by_tokens_and_tensor(x, w, arch):
    a, scale_a = norm.scaled_fp8_quant(x, use_per_token_if_dynamic=True, arch=arch)
    return a, scale_a, *norm.scaled_fp8_quant(w, arch=arch)


def by_groups_and_blocks(x, w, arch):
    a, scale_a = norm.per_token_group_quant_fp8(x, 128, column_major_scales=True, arch=arch)
    return a, scale_a, *norm.per_block_cast_to_fp8(w, arch=arch)


def smoothed_int8(x, w, arch):
    factors = np.linspace(0.5, 2, x.shape[1], dtype=np.float32)
    a, scale_a, _ = norm.scaled_int8_quant(x, smooth=1 / factors, arch=arch)
    return a, scale_a, *norm.scaled_int8_quant(w, smooth=factors, arch=arch)[:2]


def mxfp8(x, w, arch):
    return *norm.mx_quantize(x, round_up=True, arch=arch), *norm.mx_quantize(w, arch=arch)


def mxfp4(x, w, arch):
    return *norm.mx_quantize(x, "fp4", arch=arch), *norm.mx_quantize(w, "fp4", arch=arch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("quantise", "arch", "error"),
    [
        (by_groups_and_blocks, "gfx942", 0.05),
        (by_groups_and_blocks, "sm90", 0.05),
        slow(by_tokens_and_tensor, "gfx1201", 0.05),
        slow(smoothed_int8, "gfx1151", 0.02),
        slow(mxfp8, "gfx950", 0.05),
        slow(mxfp4, "gfx950", 0.2),
    ],
)
def test_a_product_of_codes_is_near_that_of_the_numbers(emulation, quantise, arch, error):
    """Two operands that are each off by e, in the mean, give a product that is off by 1.4 e.

    That e is under 3% for e4m3, 1% for int8 and 12% for fp4. Sizes vary, so each scale matters.
    """
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((rows, 256)).astype(np.float16) for rows in (20, 200))
    x[::2] *= 8
    x[:, 128:] *= 1.5
    w[128:] *= 4
    a, scale_a, b, scale_b = quantise(x, w, arch)
    y = gemm.matmul(a, b.T, scale_a=scale_a, scale_b=scale_b.T, out_dtype="fp32", arch=arch)
    exact = x.astype(np.float64) @ w.T
    assert np.linalg.norm(y - exact) < error * np.linalg.norm(exact)
