"""The shared parts, on tiles and on values, against their formulas in float64."""

import math

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke import parts
from rocke.ir import f32, global_ptr, i8
from rocke.lang import KernelBuilder, decode, load, loop, store, thread_id
from rocke.parts import OnlineSoftmax
from rocke.plugin import numpy_dtype, scalar_type
from rocke.tile import TensorView, Tile, coalesced, load_tile, store_tile

pytestmark = pytest.mark.parametrize(
    "arch", ["gfx950", "sm90", pytest.param("gfx1201", marks=pytest.mark.slow)]
)
SHAPE = {"row": 16, "col": 32}
X, Y = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32) * 4


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def on_views(arch, function, *arrays):
    """The tiles in the dict that `function` gives for views of the matrices, as arrays."""

    def view(name, dtype, shape):
        strides = {"row": shape.get("col", 1), "col": 1}
        base = builder.parameter(name, global_ptr)
        return TensorView(base, dtype, shape, {axis: strides[axis] for axis in shape})

    outputs = {}
    with KernelBuilder("parts", threads=128, target=rocke.get_target(arch)) as builder:
        views = [view(f"x{n}", scalar_type(x.dtype), SHAPE) for n, x in enumerate(arrays)]
        for index, (name, tile) in enumerate(function(*views).items()):
            shape = dict(tile.layout.shape)
            store_tile(view(f"y{index}", tile.dtype, shape), tile)
            outputs[name] = np.zeros((16, shape.get("col", 1)), numpy_dtype(tile.dtype))
    rocke.compile_kernel(builder.kernel, arch).launch(1, *arrays, *outputs.values())
    return outputs


def on_tiles(arch, function, *arrays):
    def loaded(*views):
        return function(*(load_tile(view, coalesced(SHAPE, views[0])) for view in views))

    return on_views(arch, loaded, *arrays)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def test_activations_follow_their_formulas(arch):
    gate = X.copy()
    gate[0, :8] = 0, np.inf, -np.inf, np.nan, 1e30, -1e30, 100, -100

    def every(x, up):
        return {k: f(x, up) if "gated" in k else f(x) for k, f in parts.ACTIVATIONS.items()}

    x, up = gate.astype(np.float64), Y.astype(np.float64)
    expected = {name: formula(x) for name, formula in FORMULAS.items()}
    expected |= {f"gated_{name}": y * up for name, y in expected.items()}
    low = np.minimum(x, 7)
    expected["clamped_gated_silu"] = low * sigmoid(1.702 * low) * (up.clip(-7, 7) + 1)
    for name, y in on_tiles(arch, every, gate, Y).items():
        exact, finite = expected[name], np.isfinite(expected[name])
        np.testing.assert_array_equal(y[~finite], exact[~finite], name)
        size = np.maximum(abs(x), 2 * (name == "softplus")) * (1 + abs(up) * ("gated" in name))
        assert (abs(y - exact) <= size * 2.0**-21)[finite].all(), name


def test_the_epilogue_applies_its_steps_in_order(arch):
    def chain(sums, other):
        options = {"bias": other.min("col"), "residual": other, "output_scale": 0.25}
        scales = other.max("col"), 0.5
        return {
            "relu": parts.epilogue(sums, scales=scales, activation="relu", dtype="fp8", **options),
            "gated": parts.epilogue(sums, activation="gated_silu", up=other, dtype="fp16"),
        }

    sums, other = np.rint(X).astype(np.int32), np.rint(Y).astype(np.float16)
    got, y = on_tiles(arch, chain, sums, other), other.astype(np.float64)
    linear = sums * y.max(1, keepdims=True) / 2 + y.min(1, keepdims=True)
    expected = ((np.maximum(linear, 0) + y) / 4).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(got["relu"].view(expected.dtype), expected)
    np.testing.assert_allclose(got["gated"], sums * sigmoid(sums) * y, 2**-10, 2**-24)


FORMATS = {
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8_fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp4": ml_dtypes.float4_e2m1fn,
    "int8": np.int8,
    "uint8": np.uint8,
    "int4": ml_dtypes.int4,
    "uint4": ml_dtypes.uint4,
}


def test_quantising_rounds_to_the_nearest_code_and_comes_back(arch):
    x = X.copy()
    x[0] = 0

    def round_trips(tile):
        results = {}
        for name in FORMATS:
            scale, zero = parts.scale_for(abs(tile).max("col"), name), 3 if name[0] == "u" else None
            codes = parts.quantise(tile, scale, name, zero_point=zero)
            results[name] = parts.dequantise(codes, scale, name, zero_point=zero)
        return results

    for name, y in on_tiles(arch, round_trips, x).items():
        is_integer, zero = "int" in name, 3 * (name[0] == "u")
        limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(FORMATS[name])
        least, most = float(limits.min), float(limits.max)
        assert parts.largest(name) == most
        scale = np.maximum(abs(x).max(1, keepdims=True) / np.float32(most), np.float32(2**-126))
        scaled = (x * (1 / scale) + zero).clip(least, most)
        codes = np.rint(scaled) if is_integer else scaled.astype(FORMATS[name]).astype(np.float32)
        np.testing.assert_array_equal(y, (codes - zero) * scale, name)


def test_bytes_of_either_sign_are_dequantised_as_their_format(arch):
    codes = (X * 30).astype(np.int64).astype(np.int8)
    got = on_tiles(arch, lambda x: {0: parts.dequantise(x, 0.5, "uint8")}, codes)
    np.testing.assert_array_equal(got[0], codes.view(np.uint8) / 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: parts.quantise(x, 0, "fp8"), "must not be 0"),
        (lambda x: parts.dequantise(x.to(i8), 1, "fp4"), "unpack them"),
        (lambda x: parts.epilogue(x, scales=x), r"scales=\[scale\]"),
        (lambda x: parts.epilogue(x, activation=parts.gated_silu), "pass it as up="),
        (lambda x: OnlineSoftmax().update(x, "col", scale=np.float32(-1)), "must be positive"),
    ],
)
def test_mistakes_name_their_line_and_cause(arch, mistake, message):
    with pytest.raises(rocke.IRError, match=f"test_parts.py.*{message}"):
        on_tiles(arch, mistake, X)


def test_mx_scales_follow_ocps_rule_or_leave_nothing_clamped(arch):
    amax = np.exp2(X * 6).astype(np.float32)
    amax[0, :10] = 0, 1e-40, 448, 448.0001, 6, 6.000001, 1, 3.4e38, np.inf, np.nan
    cases = [(name, up) for name in ("fp8", "fp4") for up in (False, True)]

    def scales(x):
        return {(k, up): decode(parts.mx_scale(x, k, round_up=up), "e8m0") for k, up in cases}

    wide = amax.astype(np.float64)
    for (name, up), y in on_tiles(arch, scales, amax).items():
        most = float(ml_dtypes.finfo(FORMATS[name]).max)
        ocp = np.floor(np.log2(wide)) - np.floor(np.log2(most))
        power = np.maximum(np.ceil(np.log2(wide / most)) if up else ocp, -127)
        np.testing.assert_array_equal(y, np.where(np.isfinite(wide), np.exp2(power), np.nan))


def masked_scores():
    scores, lowest = X.copy(), np.finfo(np.float32).min
    scores[0], scores[1, :24], scores[2, 8:] = -np.inf, -np.inf, -np.inf
    scores[3, :16], scores[4, :16], scores[5], scores[6] = -1e9, lowest, -1e9, lowest
    scores[7] *= 1e12
    scores[8, 20] = np.nan
    scores[9] += 1e4
    return scores


def softmax_of(scores, values):
    highest = np.where(np.isneginf(scores).all(1), 0, scores.max(1))[:, None]
    weights = np.exp(scores - highest)
    sums = weights.sum(1, keepdims=True)
    means = np.where(sums == 0, 0, (weights * values).sum(1, keepdims=True) / sums)
    return means, highest + np.log(sums)


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize("scale", [0.3, pytest.param(1.0, marks=pytest.mark.slow)])
def test_the_online_softmax_serves_masked_rows_and_huge_scores(arch, scale, precise):
    def attend(scores, values):
        layout = coalesced({"row": 16, "col": 8}, scores)

        def step(start, carried):
            state, output = carried
            part, more = (load_tile(x.at(col=start), layout) for x in (scores, values))
            weights, decay, state = state.update(part, over="col", scale=scale, precise=precise)
            return state, output * decay + (weights * more).sum("col")

        state, output = loop(32, step, step(0, (OnlineSoftmax(), 0)), start=8, step=8)
        sink = OnlineSoftmax.of_sink(Tile.full(output.layout, 2.5, f32))
        merged = OnlineSoftmax(state.row_max, state.row_sum, output).merge(sink)
        return {0: state.normalise(output), 1: state.log_sum_exp(), 2: merged.normalise()}

    got, scaled = on_views(arch, attend, masked_scores(), Y), masked_scores() * np.float64(scale)
    means, lse = softmax_of(scaled, Y)
    with_sink, _ = softmax_of(np.c_[scaled, [2.5] * 16], np.c_[Y, [0] * 16])
    for result, expected in zip(got.values(), (means, lse, with_sink), strict=True):
        np.testing.assert_allclose(result, expected, 1e-6, 1e-5)


def test_the_halves_of_a_row_merge_to_its_softmax_however_large_its_scores(arch):
    def merged(scores, values):
        def half(start, scale):
            part, more = (load_tile(x.at(col=start), layout) for x in (scores, values))
            weights, _, state = OnlineSoftmax().update(part, over="col", scale=scale)
            return OnlineSoftmax(state.row_max, state.row_sum, (weights * more).sum("col"))

        layout = coalesced({"row": 16, "col": 16}, scores)
        states = {scale: half(0, scale).merge(half(16, scale)) for scale in (1, 0.375)}
        shares = states[1].softmax(load_tile(scores, layout))
        return {"shares": shares, **{scale: x.normalise() for scale, x in states.items()}}

    scores = masked_scores()
    scores[10:] += np.float32([-1e4, 1e5, 4e6, -7e6, 3e38, -3e38])[:, None]
    scores[14:, :16] -= 1e37
    got, wide = on_views(arch, merged, scores, Y), scores.astype(np.float64)
    for scale in 1, 0.375:
        np.testing.assert_allclose(got[scale], softmax_of(wide * scale, Y)[0], 1e-6, 1e-5)
    shares = [softmax_of(wide, np.eye(32)[column])[0] for column in range(16)]
    np.testing.assert_allclose(got["shares"], np.hstack(shares), 1e-5, 1e-9)


def test_the_online_softmax_takes_one_threads_scores_at_any_scale(arch):
    with KernelBuilder("serial", threads=16, target=rocke.get_target(arch)) as builder:
        scores, values, means = (builder.parameter(name, global_ptr) for name in "svm")
        scale = builder.parameter("scale", f32)

        def step(column, carried):
            at = (thread_id() * 32 + column) * 4
            weight, decay, state = carried[0].update(load(scores + at, f32), scale=scale)
            return state, carried[1] * decay + weight * load(values + at, f32)

        state, output = loop(32, step, step(0, (OnlineSoftmax(), 0)), start=1)
        store(means + thread_id() * 4, state.normalise(output))
    kernel, result = rocke.compile_kernel(builder.kernel, arch), np.zeros((16, 1), np.float32)
    given = X.copy()
    given[0], given[1, :5] = -np.inf, np.finfo(np.float32).min
    for scale in (1e-3, 3.0, 1e9):
        kernel.launch(1, given, Y, result, scale)
        np.testing.assert_allclose(result, softmax_of(given * np.float64(scale), Y)[0], atol=1e-4)
