"""GEMM of 8- and 4-bit operands, against float64. Nothing here is the family's own reference."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocke
from rocke.plugin import numpy_dtype
from rocke_family_gemm import GemmRequest, UniversalGemmSpec, grouped_matmul, matmul

from .helpers import assert_fused, run_in_c

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E4M3_FNUZ, E5M2_FNUZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
E8M0, E2M1, PAIRS = ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn, numpy_dtype("fp4")
FLOAT8 = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
BLOCKS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, 128), "128x128": (128, 128), "mx": (1, 32)}


@pytest.fixture(params=["gfx942", "gfx950", "sm90"])
def arch(request):
    return request.param


def own_formats(arch):
    return (E4M3_FNUZ, E5M2_FNUZ) if arch == "gfx942" else (E4M3, E5M2)


def operand(random, shape, dtype, *, small=False, order="C", pad=0):
    """Rows of terms amid bytes that would spoil a sum, and the numbers that they stand for."""
    numbers = random.integers(-2, 3, shape) if small else random.normal(0, 2, shape)
    if dtype == np.int8 and not small:
        numbers = random.integers(-128, 128, shape)
    stored = numbers.astype(E2M1 if dtype == PAIRS else dtype)
    codes = stored.view(np.uint8)
    codes = codes[..., ::2] | codes[..., 1::2] << 4 if dtype == PAIRS else codes
    turned = codes if order == "C" else codes.swapaxes(-1, -2)
    poison = 0x80 if dtype in (E4M3_FNUZ, E5M2_FNUZ) else 0x7F
    buffer = np.full((*turned.shape[:-1], turned.shape[-1] + pad), poison, np.uint8)
    view = buffer[..., : turned.shape[-1]]
    view[...] = turned
    view = view.view(dtype)
    return view if order == "C" else view.swapaxes(-1, -2), stored.astype(np.float64)


def scaled(random, numbers, kind, *, exact=False):
    """Scales of that kind for these rows, and the rows times them."""
    if kind is None:
        return None, numbers
    *batch, rows, terms = numbers.shape
    height, width = (n or max(m, 1) for n, m in zip(BLOCKS[kind], (rows, terms), strict=True))
    shape = (
        -(-rows // height) if BLOCKS[kind][0] else 1,
        -(-terms // width) if BLOCKS[kind][1] else 1,
    )
    powers = random.uniform(-2, 2, (*batch, *shape))
    scales = np.exp2(powers.round() if exact else powers).astype(E8M0 if kind == "mx" else "f4")
    spread = scales.astype(np.float64).repeat(height, -2).repeat(width, -1)
    return scales, numbers * spread[..., :rows, :terms]


def turned(array):
    return None if array is None else array.swapaxes(-1, -2)


def check(arch, shape, dtypes, kinds, *, small=False, orders="CC", pad=0, batch=(), **options):
    """With `small` terms and powers of two as scales, every sum is exact, on any chip."""
    (m, n, k), random = shape, np.random.default_rng(shape)
    (a, x), (b, y) = (
        operand(random, (*batch, rows, k), dtype, small=small, order=order, pad=pad)
        for rows, dtype, order in zip((m, n), dtypes, orders, strict=True)
    )
    (scale_a, x), (scale_b, y) = (
        scaled(random, rows, kind, exact=small) for rows, kind in zip((x, y), kinds, strict=True)
    )
    scales = {"scale_a": scale_a, "scale_b": turned(scale_b)}
    out = matmul(a, turned(b), **scales, out_dtype="fp32", arch=arch, **options)
    share = (8 + k**0.5) * 2.0**-23
    if arch == "sm90" and dtypes[0] in (E4M3, E5M2):
        share += 2.0**-10 * (1 + options.get("fast_accum", 0) * k / 2048)
    assert out.shape == (*batch, m, n)
    assert (abs(out - x @ turned(y)) <= (0 if small else share) * (abs(x) @ abs(turned(y)))).all()


@pytest.mark.parametrize(("dtype", "expected"), [(E4M3, 128), (E4M3_FNUZ, 32)])
def test_the_format_belongs_to_the_tensor_and_not_to_the_gpu(arch, dtype, expected):
    a = np.full((16, 32), 0x40, np.uint8).view(dtype)
    result = matmul(a, a.T, arch=arch)
    assert result.dtype == ml_dtypes.bfloat16
    assert (result == expected).all()
    explanation = rocke.dispatch(GemmRequest(16, 16, 32, dtype, arch=arch)).explanation
    assert ("widen exactly to fp16" in explanation) == (dtype not in own_formats(arch))


@pytest.mark.parametrize("dtype", [E5M2, pytest.param(E5M2_FNUZ, marks=pytest.mark.slow)])
def test_every_byte_is_multiplied_as_it_is(arch, dtype):
    a, b = np.zeros((256, 16), dtype), np.ones((16, 16), dtype)
    a[:, 3] = np.arange(256, dtype=np.uint8).view(dtype)
    result = matmul(a, b.T, out_dtype="fp32", arch=arch)
    np.testing.assert_array_equal(result[:, 5], a[:, 3].astype(np.float32))


SIZES = st.tuples(st.integers(0, 150), st.integers(0, 280), st.integers(0, 400))
KINDS = st.sampled_from([None, "tensor", "row", "1x128", "128x128"])
ORDERS = st.sampled_from(["CC", "CC", "CF", "FC", "FF"])


@settings(max_examples=10)
@given(st.tuples(st.integers(65, 128), st.integers(129, 280), st.integers(9, 25)), st.booleans())
def test_block_scales_with_ragged_edges(arch, sizes, small):
    m, n, k = sizes
    dtypes = own_formats(arch)[:1] * 2
    check(arch, (m, n // 8 * 8 + 8, 16 * k), dtypes, ("1x128", "128x128"), small=small, pad=16)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.data(), SIZES, st.tuples(KINDS, KINDS), ORDERS, st.sampled_from([0, 3, 16]), st.booleans()
)
def test_any_shape_formats_scales_and_strides(arch, data, shape, kinds, orders, pad, small):
    pairs = st.tuples(*[st.sampled_from(FLOAT8)] * 2) | st.just((np.int8, np.int8))
    dtypes = data.draw(st.permutations(own_formats(arch)) | pairs)
    batch = data.draw(st.sampled_from([(), (2,)]))
    check(arch, shape, dtypes, kinds, small=small, orders=orders, pad=pad, batch=batch)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [E4M3, np.int8])
def test_the_wmma_targets_take_bytes_and_block_scales_too(wmma, dtype):
    check(wmma, (20, 136, 272), (dtype, dtype), ("1x128", "128x128"), small=True, pad=16)


@pytest.mark.parametrize("dtypes", [(E5M2, E4M3), (PAIRS, PAIRS)], ids=["mxfp8", "mxfp4"])
@settings(max_examples=6)
@given(st.tuples(st.integers(2, 70), st.integers(1, 40), st.integers(1, 150)), st.booleans())
def test_microscaled_operands_with_ragged_edges(dtypes, sizes, small):
    m, n, k = sizes
    check("gfx950", (m, 2 * n + 1, 4 * k + 2), dtypes, ("mx", "mx"), small=small, pad=2)


@pytest.mark.parametrize(
    ("arch", "dtype", "reason"),
    [
        ("gfx942", "fp8_fnuz", "gfx942 has none"),
        ("gfx1250", "fp4", "gfx1250 has none"),
        ("gfx950", "fp8_fnuz", "takes float8_e4m3fn, .* not float8_e4m3fnuz"),
    ],
)
def test_microscaling_declines_where_there_is_no_instruction(arch, dtype, reason):
    request = GemmRequest(64, 64, 64, dtype, inputs="scale_a:e8m0_1x32", arch=arch)
    with pytest.raises(rocke.UnsupportedError, match=reason):
        rocke.dispatch(request)


def test_int8_is_exact_beyond_what_fp32_holds(arch):
    a, b = np.full((3, 2064), 127, np.int8), np.full((8, 2064), -127, np.int8)
    a[:, 0] = 2
    result = matmul(a, b.T, arch=arch)
    assert result.dtype == np.int32
    assert (result == -127 * (127 * 2063 + 2)).all()


def test_scales_come_before_the_epilogue_and_a_gate_may_end_within_a_block(arch):
    random, dtype = np.random.default_rng(0), own_formats(arch)[0]
    (a, x), (b, y) = (operand(random, (rows, 272), dtype, small=True) for rows in (70, 400))
    scale_a, x = scaled(random, x, "row", exact=True)
    scale_b, y = scaled(random, y, "128x128", exact=True)
    fused = {"bias": random.integers(-9, 9, 400).astype("f4"), "activation": "gated_silu"}
    options = {**fused, "scale_b_blocks": "whole", "arch": arch}
    out = matmul(a, b.T, scale_a=scale_a[:, 0], scale_b=scale_b.T, **options)
    assert_fused(out, x @ y.T, **fused)


def by_halves(random, numbers):
    """Scales of 128x128 for a gate and an up that were quantised apart, and the rows times them."""
    halves = [scaled(random, half, "128x128", exact=True) for half in np.split(numbers, 2, -2)]
    return (np.concatenate(parts, -2) for parts in zip(*halves, strict=True))


@pytest.mark.parametrize("half", [65, 224, 255])
def test_block_scales_that_fit_two_readings_of_a_gate_are_refused(half):
    a, b = np.ones((4, 256), E4M3), np.ones((2 * half, 256), E4M3).T
    options = {"scale_b": np.ones((2, -(-half // 64)), "f4"), "activation": "gated_silu"}
    both = f"through all {2 * half} columns of b, or that begin anew in each half of {half}"
    with pytest.raises(rocke.ArgumentError, match=both):
        matmul(a, b, **options)
    with pytest.raises(rocke.ArgumentError, match=both):
        grouped_matmul(a, b[None], np.int32([4]), **options | {"scale_b": options["scale_b"][None]})


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
@pytest.mark.parametrize(("half", "said"), [(224, "halves"), (160, None), (128, "halves")])
def test_each_half_of_a_gate_may_have_its_own_blocks(arch, half, said):
    random = np.random.default_rng(0)
    (a, x), (b, y) = (operand(random, s, E4M3, small=True) for s in ((20, 272), (2, 2 * half, 272)))
    scale_b, y = by_halves(random, y)
    b, scale_b, y = (each.swapaxes(1, 2) for each in (b, scale_b, y))
    options = {"scale_b_blocks": said, "activation": "gated_silu", "arch": arch}
    out = matmul(a, b[1], scale_b=scale_b[1], **options)
    assert_fused(out, x @ y[1], activation="gated_silu")
    out = grouped_matmul(a, b, np.int32([7, 13]), scale_b=scale_b, **options)
    assert_fused(out, np.concatenate([x[:7] @ y[0], x[7:] @ y[1]]), activation="gated_silu")


def test_a_plan_reads_block_scales_by_its_own_kind_and_refuses_the_other():
    random = np.random.default_rng(0)
    (a, x), (b, y) = (operand(random, (rows, 272), E4M3, small=True) for rows in (20, 448))
    scale_b, y = by_halves(random, y)
    fields = {"inputs": "scale_b:fp32_128x128_halves", "arch": "gfx950"}
    request = GemmRequest(20, 448, 272, "fp8", activation="gated_silu", **fields)
    plan = rocke.dispatch(request).compile()
    assert_fused(plan(a, b.T, scale_b=scale_b.T), x @ y.T, activation="gated_silu")
    with pytest.raises(rocke.ArgumentError, match="the spec has scale_b:fp32_128x128_halves"):
        plan(a, b.T, scale_b=scale_b.T, scale_b_blocks="whole")
    with pytest.raises(rocke.ArgumentError, match="that needs gated_silu"):
        GemmRequest(20, 448, 272, "fp8", **fields)
    for said, message in ("halves", "halves only with gated_silu"), ("both", "is unknown"):
        with pytest.raises(rocke.ArgumentError, match=message):
            matmul(a, b.T, scale_b=scale_b.T, scale_b_blocks=said)


def test_microscaled_bytes_take_a_gate_however_they_are_aligned():
    random = np.random.default_rng(0)
    (a, x), (b, y) = (operand(random, (rows, 45), E4M3, small=True) for rows in (5, 22))
    scale_b, y = scaled(random, y, "mx", exact=True)
    out = matmul(a, b.T, scale_b=scale_b.T, activation="gated_silu", arch="gfx950")
    assert_fused(out, x @ y.T, activation="gated_silu")


def test_a_spec_that_leaves_fast_accum_open_takes_the_requests():
    spec = UniversalGemmSpec(name="x", tile_m=64, tile_n=64, tile_k=64, warp_m=2, warp_n=2)
    for is_fast in False, True:
        request = GemmRequest(64, 64, 64, "fp8", fast_accum=is_fast, arch="gfx950")
        assert rocke.dispatch(request, spec=spec).spec.fast_accum is is_fast


def test_a_result_in_fp8_is_scaled_clamped_and_rounded(arch):
    random, dtype = np.random.default_rng(0), own_formats(arch)[0]
    (a, x), (b, y) = (operand(random, (rows, 64), dtype, small=True) for rows in (33, 48))
    out = matmul(a, b.T, scale_a=4, output_scale=5, out_dtype=dtype, arch=arch)
    exact, largest = 20 * x @ y.T, float(ml_dtypes.finfo(dtype).max)
    assert (abs(exact) > largest).any()
    assert (out == exact.clip(-largest, largest).astype(dtype)).all()


def test_a_plan_for_blocks_takes_other_sizes_and_a_single_scale():
    inputs = "scale_a:fp32_1x128,scale_b:fp32_128x128"
    plan = rocke.dispatch(GemmRequest(128, 256, 256, "fp8", inputs=inputs, arch="gfx950")).compile()
    a, b = np.ones((1, 16), E4M3), np.ones((8, 16), E4M3)
    assert (plan(a, b.T, scale_a=np.float32([2]), scale_b=np.float32([[3]])) == 96).all()
    with pytest.raises(rocke.ArgumentError, match="inputs is 'scale_a:fp32_1x128'"):
        plan(a, b.T, scale_a=np.float32([2]))


def test_a_bundle_for_rows_of_scales_serves_one_row_too(tmp_path):
    inputs = "scale_a:fp32_row,output_scale:fp32_element"
    request = GemmRequest(8, 16, 32, "fp8", inputs=inputs, arch="gfx950")
    a, b, gains = np.ones((2, 32), E4M3), np.ones((16, 32), E4M3), np.arange(16, dtype="f4")[None]
    options = {"scale_a": np.float32([[2]]), "output_scale": gains, "arch": "gfx950"}
    with rocke.serve(rocke.build_bundle(tmp_path, [request]), compile=False):
        assert (matmul(a[:1], b.T, **options) == 64 * gains).all()
        with pytest.raises(rocke.CompileError, match="no bundle with binaries has"):
            matmul(a, b.T, **options)


A, B = np.ones((6, 300), E4M3), np.ones((300, 200), E4M3)
LONG = np.full(2**17, -128, np.int8)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (
            A,
            B,
            {"scale_a": np.ones((6, 2), "f4")},
            r"\(6, 1\) for fp32_row, \(6, 3\) for fp32_1x128",
        ),
        (A, B, {"scale_b": np.ones((2, 3), "f4")}, r"\(3, 2\) for fp32_128x128"),
        (A, B, {"scale_a": np.ones(200, "f4")}, r"scale_a has the shape \(200,\)"),
        (A, B, {"scale_a": np.ones((2, 6, 1), "f4")}, "does not broadcast"),
        (A, B, {"scale_b": np.ones((10, 200), "u1")}, "'uint8' is not supported"),
        (A, B, {"scale_a": np.ones((6, 10), E8M0), "scale_b": np.ones((3, 2), "f4")}, "e8m0 for"),
        (A, B.astype(np.int8), {}, "a is float8_e4m3fn and b is int8"),
        (A, B, {"out_dtype": "int32"}, "only a product of int8"),
        (A.astype("i1"), B.astype("i1"), {"out_dtype": "int32", "bias": 1}, "no epilogue"),
        (A, B, {"fast_accum": "yes"}, "pass True or False"),
        (A[:, :8], B[:8], {"scale_b": np.ones(2, "f4")}, r"scale_b has the shape \(2,\)"),
        (A.astype(E2M1), B.astype(E2M1), {}, "pack each two neighbours along K"),
        (LONG, LONG, {"scale_a": 0.5}, "K is 131072 > 131071, so int8's accumulator could wrap"),
    ],
)
def test_bad_input_is_refused_with_the_remedy(a, b, options, message):
    with pytest.raises(rocke.RockeError, match=message):
        matmul(a, b, **options, arch="gfx950")


@pytest.mark.parametrize(
    ("target", "dtypes", "is_inexact"),
    [
        ("gfx950", (E4M3, E4M3), True),
        ("gfx950", (E5M2, E4M3), True),
        ("gfx950", (E4M3_FNUZ, E4M3_FNUZ), False),  # They are widened.
        ("gfx950", (np.float16, np.float16), False),
        ("gfx950", (PAIRS, PAIRS), False),
        ("gfx942", (E4M3_FNUZ, E4M3_FNUZ), False),
        ("gfx1201", (E4M3, E4M3), False),
    ],
)
def test_the_tolerance_allows_for_inexact_sums_only_where_a_chip_has_them(
    target, dtypes, is_inexact
):
    k = 256
    ones = np.full((8, k // 2), 0x22, np.uint8).view(PAIRS)
    a, b = (ones if dtype == PAIRS else np.ones((8, k), dtype) for dtype in dtypes)
    request = GemmRequest(8, 8, k, dtypes[0], dtype_b=dtypes[1], out_dtype="fp32", arch=target)
    conformance = rocke.families()["gemm"].conformance
    (expected,) = conformance.expect(request, {"a": a, "b": b.T})
    assert (expected.values == k).all()
    allowed = expected.tolerance / (k * 2.0**-23) - is_inexact * 32.5 * k**0.5
    assert ((allowed > 0) & (allowed <= 8 + k**0.5)).all()


def test_a_bundle_serves_scaled_products_to_c(tmp_path, monkeypatch):
    random, (m, n, k) = np.random.default_rng(0), (40, 136, 416)
    kinds = {
        "scale_a:fp32_1x128,scale_b:fp32_128x128": (E4M3, "1x128", "128x128"),
        "scale_a:e8m0_1x32,scale_b:e8m0_32x1": (PAIRS, "mx", "mx"),
    }
    requests = [
        GemmRequest(m, n, k, dtype, out_dtype="fp32", inputs=inputs, arch="gfx950")
        for inputs, (dtype, *_) in kinds.items()
    ]
    rocke.build_bundle(tmp_path, requests)
    for request, (dtype, of_a, of_b) in zip(requests, kinds.values(), strict=True):
        (a, x), (b, y) = (operand(random, (rows, k), dtype, small=True) for rows in (m, n))
        scale_a, x = scaled(random, x, of_a, exact=True)
        scale_b, y = scaled(random, y, of_b, exact=True)
        c, fields = np.zeros((m, n), np.float32), {"M": m, "N": n, "K": k, "out_dtype": "fp32"}
        fields |= {"dtype": request.dtype, "inputs": request.inputs}
        arrays = {"a": a, "b": b, "c": c, "scale_a": scale_a, "scale_b": scale_b}
        served = run_in_c(tmp_path, "gemm", fields, arrays, monkeypatch, "gfx950")
        assert served["is_exact"] and served["kernel_id"] == rocke.dispatch(request).kernel_id
        np.testing.assert_array_equal(c, x @ y.T)
    mixed = fields | {"dtype": requests[0].dtype, "dtype_b": "int8", "inputs": requests[0].inputs}
    with pytest.raises(RuntimeError, match="only 8-bit floats can be mixed"):
        run_in_c(tmp_path, "gemm", mixed, arrays, monkeypatch, "gfx950")
