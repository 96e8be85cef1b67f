"""Quantising, against vLLM's formulas in NumPy. Scales and codes must be equal to the bit."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
import rocke_family_norm as norm

E4M3, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
E5M2, E5M2_FNUZ = ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz
LIMITS = {E4M3: 448, FNUZ: 224, E5M2: 57344, E5M2_FNUZ: 57344, np.int8: 127}
F32, slow = np.float32, pytest.mark.slow
on_two = pytest.mark.parametrize("arch", ["gfx942", "sm90"])


def own(arch):
    return FNUZ if arch == "gfx942" else E4M3


def activations(*shape):
    """In bf16, whose few bits make many ties. Rows differ in size, and the second is zeros."""
    random = np.random.default_rng(shape)
    x = random.standard_normal(shape) * np.exp2(random.integers(-12, 8, (*shape[:-1], 1)))
    x[..., 1:2, :] = 0
    return x.astype(ml_dtypes.bfloat16)


def assert_codes(codes, scaled, dtype):
    limit = LIMITS[dtype]
    right = np.rint(scaled).clip(-128, 127) if dtype is np.int8 else scaled.clip(-limit, limit)
    assert codes.dtype == dtype
    assert_array_equal(codes.astype(F32), right.astype(dtype).astype(F32), strict=True)


def amax(x, group):
    return abs(x.astype(F32)).reshape(*x.shape[:-1], -1, group).max(-1)


def check_tokens(arch, width):
    x, bound = activations(5, width), np.array(3, F32)
    codes, scale = norm.scaled_fp8_quant(x, None, 7, bound, True, arch=arch)
    x = np.pad(x.astype(F32), [(0, 2), (0, 0)])
    assert_array_equal(scale, amax(x, width).clip(1 / 512, 3) / LIMITS[own(arch)], strict=True)
    assert_codes(codes, x / scale, own(arch))


def test_a_tokens_scale_is_bounded_and_floored_and_padding_is_zeros(arch):
    check_tokens(arch, 1000)


@slow
@on_two
@pytest.mark.parametrize("width", [1, 777, 140_000])
def test_a_token_may_have_any_width(arch, width):
    check_tokens(arch, width)


@on_two
def test_a_dynamic_scale_is_the_whole_tensors(arch):
    x, smooth = activations(2, 40, 256), np.linspace(0.5, 2, 256, dtype=F32)
    codes, scale = norm.scaled_fp8_quant(x, smooth=smooth, arch=arch)
    values = x.astype(F32) * smooth
    assert_array_equal(scale, [abs(values).max() / F32(LIMITS[own(arch)])], strict=True)
    assert_codes(codes, values * (1 / scale), own(arch))
    codes, scale = norm.scaled_fp8_quant(x * 0, smooth=smooth, arch=arch)
    assert scale > 0
    assert not codes.astype(F32).any()


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(FNUZ, ()), *(pytest.param(*x, marks=slow) for x in [(E5M2, (3, 1)), (E5M2_FNUZ, (3, 2))])],
)
def test_a_given_scale_clamps_and_keeps_nan(dtype, shape):
    x, scale = activations(3, 64), np.random.default_rng(0).uniform(0.01, 1, shape).astype(F32)
    x[0, :4] = 1e30, -np.inf, np.nan, 1000
    codes, same = norm.scaled_fp8_quant(x, scale, dtype=dtype, arch="gfx950")
    assert same is scale
    assert_codes(
        codes,
        x.astype(F32) * (1 / scale).repeat(64 // shape[1], 1)
        if shape
        else x.astype(F32) * (1 / scale),
        dtype,
    )


def check_groups(arch, width, group):
    x, out = activations(5, width), np.empty((5, width), E4M3)
    codes, scales = norm.per_token_group_quant_fp8(x, group, 1e-10, None, True, out, arch=arch)
    assert codes is out
    assert scales.T.flags.c_contiguous
    assert_array_equal(scales, amax(x, group).clip(1e-10) / F32(448), strict=True)
    assert_codes(codes, x.astype(F32) / scales.repeat(group, 1), E4M3)


def test_groups_have_scales_by_columns(arch):
    check_groups(arch, 640, 128)


@slow
@on_two
@pytest.mark.parametrize(
    ("width", "group"), [(7, 1), (21, 7), (288, 96), (1024, 512), (10_000, 5000)]
)
def test_any_group_that_divides_a_row_works(arch, width, group):
    check_groups(arch, width, group)


@slow
@pytest.mark.parametrize("group", [64, 48])
def test_groups_round_up_to_powers_of_two_and_go_to_int8(group):
    x = activations(2, 3, 192)[:, :, ::-1]
    x[0, 0] = 448
    codes, scales = norm.per_token_group_quant_fp8(x, group, use_ue8m0=True, arch="gfx1201")
    powers = np.ceil(np.log2(amax(x, group).clip(1e-10).astype(np.float64) / 448))
    assert_array_equal(scales, np.exp2(powers))
    assert_codes(codes, x.astype(F32) / scales.repeat(group, -1), E4M3)
    codes, scales = norm.per_token_group_quant_int8(x, group, eps=0.5, arch="gfx1201")
    assert_array_equal(scales, amax(x, group).clip(0.5) / F32(127), strict=True)
    assert_codes(codes, x.astype(F32) / scales.repeat(group, -1), np.int8)


@on_two
def test_asymmetric_int8_spans_each_token(arch):
    x = activations(2, 3, 200).astype(F32) + F32(0.25)
    codes, scale, azp = norm.scaled_int8_quant(x, symmetric=False, arch=arch)
    rows, varies = x.reshape(6, 200), np.ptp(x, -1).ravel() > 0
    assert_array_equal(scale[varies], np.ptp(rows, 1)[varies, None] / F32(255), strict=True)
    assert_array_equal(
        azp, np.rint(-128 - rows.min(1, keepdims=True) / scale).astype(np.int32), strict=True
    )
    assert_codes(codes, (np.rint(rows / scale) + azp).reshape(x.shape), np.int8)
    np.testing.assert_allclose((codes.reshape(6, 200) - azp)[~varies] * scale[~varies], 0.25, 1e-6)


@slow
def test_int8_takes_a_scale_and_a_zero_point_or_finds_a_scale():
    x, scale, azp = activations(4, 33), np.array([0.1], F32), np.array([-40], np.int32)
    codes, *given = norm.scaled_int8_quant(x, scale, azp, False, arch="gfx1250")
    assert given == [scale, azp]
    assert_codes(codes, np.rint(x.astype(F32) / scale) + azp, np.int8)
    codes, scale, azp = norm.scaled_int8_quant(x, arch="gfx1250")
    assert azp is None
    assert_array_equal(scale, amax(x, 33).clip(2.0**-100) / F32(127), strict=True)
    assert_codes(codes, x.astype(F32) / scale, np.int8)


@slow
@on_two
def test_the_last_blocks_of_weights_may_be_ragged(arch):
    x = activations(2, 130, 200)
    codes, scales = norm.per_block_cast_to_fp8(x, arch=arch)
    padded = np.pad(abs(x.astype(F32)), [(0, 0), (0, 126), (0, 56)]).reshape(2, 2, 128, 2, 128)
    assert_array_equal(scales, padded.max((2, 4)).clip(1e-4) / LIMITS[own(arch)], strict=True)
    assert_codes(
        codes, x.astype(F32) / scales.repeat(128, 1).repeat(128, 2)[:, :130, :200], own(arch)
    )


@on_two
def test_mxfp4_follows_ocp(arch):
    x = activations(4, 96)
    x[3, 40], x[3, 70] = np.nan, np.inf
    pairs, scales = norm.mx_quantize(x, "fp4", arch=arch)
    powers = np.exp2((np.floor(np.log2(amax(x, 32).clip(2.0**-140))) - 2).clip(-127))
    powers[3, 1:] = np.nan
    assert_array_equal(scales.astype(F32), powers)
    stored = pairs.view(np.uint8)
    codes = np.stack([stored & 15, stored >> 4], -1).reshape(4, 96).view(ml_dtypes.float4_e2m1fn)
    right = (x[:3].astype(F32) / powers[:3].repeat(32, 1)).astype(codes.dtype)
    assert_array_equal(codes[:3].astype(F32), right.astype(F32))


@slow
def test_vllms_mxfp8_clamps_nothing_and_has_bytes_for_scales():
    x = activations(4, 64)
    codes, scales = norm.mxfp8_e4m3_quantize(x, arch="gfx950")
    powers = np.ceil(np.log2(amax(x, 32).astype(np.float64).clip(1e-60) / 448)).clip(-127)
    assert_array_equal(scales, (powers + 127).astype(np.uint8), strict=True)
    assert_codes(codes, x.astype(F32) / np.exp2(powers).repeat(32, 1), E4M3)


@slow
@pytest.mark.parametrize("shape", [(0, 32), (2, 0)])
def test_tensors_may_be_empty(shape):
    x, options = np.ones(shape, np.float16), {"arch": "gfx950"}
    assert norm.scaled_fp8_quant(x, **options)[0].shape == shape
    _, scale = norm.scaled_fp8_quant(x, None, 3, None, True, **options)
    assert_array_equal(scale, np.full((3, 1), 1 / 512 / 448, F32))
    for quantise in (
        norm.mx_quantize,
        lambda x, arch: norm.per_token_group_quant_int8(x, 32, arch=arch),
    ):
        assert quantise(x, **options)[1].shape == (shape[0], shape[1] // 32)


ONE = np.ones(1, F32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: norm.per_token_group_quant_fp8(x, 64), "64, which does not divide a row of 96"),
        (lambda x: norm.per_token_group_quant_int8(x, 7), "7, which does not divide a row of 96"),
        (lambda x: norm.per_token_group_quant_fp8(x, 0), "group_size is 0"),
        (lambda x: norm.per_token_group_quant_fp8(x, 32, dtype="int8"), "^dtype 'int8' is not"),
        (lambda x: norm.per_token_group_quant_fp8(x, 32, out_q=x), "out_q's dtype 'fp16' is not"),
        (lambda x: norm.scaled_fp8_quant(x.astype(np.int32)), "input's dtype 'int32' is not"),
        (lambda x: norm.scaled_fp8_quant(x, scale_ub=ONE), "scale_ub needs use_per_token"),
        (lambda x: norm.scaled_fp8_quant(x, np.ones(2, F32)), r"scale has the shape \(2,\)"),
        (lambda x: norm.scaled_fp8_quant(x, np.ones((2, 5), F32)), "5 columns"),
        (lambda x: norm.scaled_fp8_quant(x, x[:1].astype(F32)), "a column for each 1 of a row"),
        (lambda x: norm.scaled_fp8_quant(x[0], None, 4), "num_token_padding needs"),
        (lambda x: norm.scaled_int8_quant(x, ONE, symmetric=False), "pass azp if"),
        (lambda x: norm.per_block_cast_to_fp8(x, (96, 96)), "block_size has 96 rows"),
        (lambda x: norm.mx_quantize(x, "int8"), "^dtype 'int8' is not"),
        (lambda x: norm.mxfp8_e4m3_quantize(x, True), "is_sf_swizzled_layout is not supported"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        call(np.ones((2, 96), np.float16))
