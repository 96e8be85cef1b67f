"""The language's arithmetic, against NumPy in float64 and Python's own integers."""

import math
import operator
import re

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke import lang
from rocke.ir import Vector, bf16, f16, f32, f64, global_ptr, i8, i32, i64, u8, u16, u32, u64
from rocke.lang import KernelBuilder, block_id, const, decode, encode, load, numpy_random, store
from rocke.plugin import numpy_dtype, scalar_type

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
SPECIAL = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 3e38, -3e38]
SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 600), np.linspace(0, 1, 2001), np.r_[1:87:0.11]])
REALS = np.float32([*SPECIAL, *SIZES, *-SIZES, *np.r_[-4:4:0.5]])


@pytest.fixture(
    params=[
        "gfx950",
        "sm90",
        *(pytest.param(x, marks=slow) for x in ("gfx942", "gfx1151", "gfx1201", "gfx1250")),
    ]
)
def arch(request):
    return request.param


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def apply(arch, function, *sources, length=0):
    """The results in the dict that `function` gives, for scalars or for vectors of `length`."""
    count, outputs = length or 1, {}
    threads = -(-len(sources[0]) // (64 * count)) * 64
    with KernelBuilder("apply", threads=64, target=rocke.get_target(arch)) as builder:
        at, values = block_id() * 64 + lang.thread_id(), []
        for index, source in enumerate(sources):
            element = scalar_type(source.dtype)
            address = builder.parameter(f"x{index}", global_ptr) + at * count * element.bytes
            values.append(load(address, Vector(element, length) if length else element))
        for index, (name, result) in enumerate(function(*values).items()):
            result = result.to(i8) if result.dtype.bits == 1 else result
            store(builder.parameter(f"y{index}", global_ptr) + at * (result.type.bits // 8), result)
            each = result.type.bits // result.dtype.bits
            outputs[name] = np.zeros(threads * each, numpy_dtype(result.dtype))
    padded = (np.resize(source, threads * count) for source in sources)
    rocke.compile_kernel(builder.kernel, arch).launch(threads // 64, *padded, *outputs.values())
    return {k: y[: len(y) * len(sources[0]) // (threads * count)] for k, y in outputs.items()}


def assert_within(got, exact, bound, name=""):
    """NaN, the infinities and the signs of zeros must agree. A subnormal result may be 0."""
    rounded = exact.astype(got.dtype).astype(np.float64)
    got, finite = got.astype(np.float64), np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
    is_wrong = finite & ~(abs(got - exact) <= bound + 2.0**-126)
    assert not is_wrong.any(), (name, got[is_wrong][:4], exact[is_wrong][:4])
    zeros = (exact == 0) & (got == 0)
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(exact[zeros]), name)


def short_form(name):
    options = {"precise": False} if name in ("sqrt", "log2", "log") else {}
    return lambda a: getattr(lang, name)(a, **options)


def relative(bits):
    return lambda x, y: 2.0**-bits * abs(y)


def growing(base):
    return lambda x, y: (base + np.minimum(abs(x), 200)) * 2.0**-23 * abs(y)


def absolute_near_one(bits):
    return lambda x, y: 2.0**-bits * np.maximum(abs(y), 1)


FUNCTIONS = {
    "exp2": (np.exp2, relative(22)),
    "exp": (np.exp, growing(2)),
    "expm1": (np.expm1, growing(8)),
    "log2": (np.log2, absolute_near_one(22)),
    "log": (np.log, absolute_near_one(21)),
    "log1p": (np.log1p, relative(20)),
    "sqrt": (np.sqrt, relative(22)),
    "rsqrt": (lambda x: 1 / np.sqrt(x), relative(22)),
    "reciprocal": (np.reciprocal, relative(22)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), growing(4)),
    "tanh": (np.tanh, relative(21)),
    "erf": (np.vectorize(math.erf), relative(19)),
    **{
        name: (getattr(np, name), lambda x, y: 0)
        for name in ("floor", "ceil", "rint", "trunc", "isnan", "isinf", "isfinite")
    },
}


@pytest.mark.parametrize(
    ("dtype", "length"),
    [(np.float32, 2), (ml_dtypes.bfloat16, 0), pytest.param(np.float16, 2, marks=slow)],
)
def test_functions_keep_their_stated_errors(arch, dtype, length):
    x = REALS.astype(dtype)
    got = apply(arch, lambda a: {f: short_form(f)(a) for f in FUNCTIONS}, x, length=length)
    x, limits = x.astype(np.float64), ml_dtypes.finfo(dtype)
    for name, (reference, bound) in FUNCTIONS.items():
        exact = reference(x).astype(np.float64)
        rounding = float(limits.eps) / 2 * np.maximum(abs(exact), float(limits.tiny))
        assert_within(got[name], exact, bound(x, exact) + rounding * (limits.bits == 16), name)


def test_sine_and_cosine_serve_large_angles(arch):
    sizes = np.concatenate([np.geomspace(1e-9, 2**24, 4000), np.geomspace(2**24, 3e38, 200)])
    x = np.float32([*SPECIAL, *sizes, *-sizes])
    got = apply(arch, lambda a: {"sin": lang.sin(a), "cos": lang.cos(a)}, x)
    for name, y in got.items():
        exact = getattr(np, name)(x.astype(np.float64))
        assert_within(y + 0, exact + 0, 2.0**-19 * np.maximum(1, abs(x) / 2**24), name)
        assert (abs(y[np.isfinite(x)]) <= 1).all()


def test_roots_and_logarithms_are_precise_by_default(arch):
    x = np.float32([*REALS, 1e-40, 1e-45])

    def functions(a):
        wide = {name: getattr(lang, name)(a.to(f64) / 3) for name in ("sqrt", "floor", "rint")}
        return {"root": lang.sqrt(a), "log": lang.log2(a), **wide}

    got, wide = apply(arch, functions, x), x.astype(np.float64)
    np.testing.assert_array_equal(got.pop("root"), np.sqrt(x))
    assert_within(got.pop("log"), np.log2(wide), absolute_near_one(22)(x, np.log2(wide)))
    for name, y in got.items():
        np.testing.assert_array_equal(y, getattr(np, name)(wide / 3), name)


def test_operators_of_two_floats_follow_numpy(arch):
    some = [0.0, -0.0, 1, -1, 2, -3, 0.1, -0.7, 7.5, 10, math.inf, -math.inf, math.nan]
    a, b = (x.ravel() for x in np.meshgrid(np.float32(some), np.float32(some)))

    def functions(x, y, library):
        clamp = lang.clamp if library is lang else np.clip
        return {
            "copysign": library.copysign(x, y), "clamp": clamp(x, -0.5, 2), "mod": x % y,
            "power": x**y, "cube": x**3, "inverse": x**-2, "one": x**0, "base": 2.5**y,
            "root": abs(x) ** 0.5, "fraction": abs(x) ** 1.7, "quotient": x // y,
        }  # fmt: skip

    got = apply(arch, lambda x, y: functions(x, y, lang), a, b)
    expected = functions(a.astype(np.float64), b.astype(np.float64), np)
    expected["quotient"] = np.where(np.isinf(a), a / b, expected["quotient"])  # as torch has it
    for name, exact in expected.items():
        assert_within(got[name], exact, 2.0**-17 * abs(exact) * (name != "quotient"), name)


def test_floats_become_integers_by_clamping(arch):
    x, types = np.float32([*REALS, 2**31, 2**32, 2**63, 255.9]), (i8, u8, u16, i32, u32, i64, u64)
    got = apply(arch, lambda a: {type: a.to(type) for type in types}, x, length=2)
    for y in got.values():
        limits = np.iinfo(y.dtype)
        clamped = (min(max(each, limits.min), limits.max) for each in np.nan_to_num(x).tolist())
        assert y.tolist() == list(map(int, clamped))


def test_a_bounds_check_survives_a_float_that_no_integer_holds(amd):
    def functions(a):
        index = (const(math.inf, f32) + 1).to(i32)
        return {"inside": lang.where((index >= 0) & (index < 8), a, -1)}

    assert (apply(amd, functions, np.ones(64, np.float32))["inside"] == -1).all()


@pytest.mark.parametrize(
    "dtype",
    ["uint32", "int64", *(pytest.param(x, marks=slow) for x in ("uint8", "int16", "uint64"))],
)
def test_integers_follow_their_signs(arch, dtype):
    limits = np.iinfo(dtype)
    a, b = RANDOM.integers(limits.min, limits.max, (2, 128), dtype)
    a[:3], b[64:], bits = (0, limits.max, 1), b[64:] >> limits.bits - 5, limits.bits
    b[b == 0] = 1
    operators = ("lt", "ge", "add", "mul", "floordiv", "mod")

    def functions(x, y):
        return {
            **{name: getattr(operator, name)(x, y) for name in operators},
            "shift": x >> 3, "min": lang.minimum(x, y), "max": lang.maximum(x, y), "abs": abs(x),
            "wide": x.to(i64), "float": x.to(f32), "not": ~x, "square": x**2,
            "carried": lang.loop(2, lambda _, state: state >> 1, x),
            "chosen": lang.vector([lang.where(x < y, x, y)[1], x[0]]).pick([1, 0]) >> 1,
            "popcount": lang.popcount(x), "zeros": lang.count_leading_zeros(x),
            "high": lang.mul_high(x, y),
        }  # fmt: skip

    patterns = [x % 2**bits for x in a.tolist()]
    expected = {
        **{name: getattr(operator, name)(a, b) for name in operators},
        "shift": a >> 3, "min": np.minimum(a, b), "max": np.maximum(a, b), "abs": abs(a),
        "wide": a.astype(np.int64), "float": a.astype(np.float32), "not": ~a, "square": a * a,
        "carried": a >> 2, "chosen": np.where(np.arange(128) % 2, np.minimum(a, b), a) >> 1,
        "popcount": np.array([x.bit_count() for x in patterns]),
        "zeros": np.array([bits - x.bit_length() for x in patterns]),
        "high": a.astype(object) * b.astype(object) >> bits,
    }  # fmt: skip
    for name, y in apply(arch, functions, a, b, length=2).items():
        assert y.tolist() == expected[name].tolist(), name


def test_an_unsigned_parameter_takes_its_own_range(arch):
    with KernelBuilder("halve", threads=1, target=rocke.get_target(arch)) as builder:
        store(builder.parameter("out", global_ptr), builder.parameter("n", u32) >> 1)
    kernel, out = rocke.compile_kernel(builder.kernel, arch), np.zeros(1, np.uint32)
    kernel.launch(1, out, 2**32 - 2)
    assert out[0] == 2**31 - 1
    with pytest.raises(rocke.ArgumentError, match="n is a u32, which cannot hold -1"):
        kernel.launch(1, out, -1)


FOUR_BITS = {"uint4": ml_dtypes.uint4, "int4": ml_dtypes.int4, "fp4": ml_dtypes.float4_e2m1fn}


@pytest.mark.parametrize("length", [4, *(pytest.param(n, marks=slow) for n in (0, 10))])
def test_every_nibble_decodes_exactly(arch, length):
    codes = np.concatenate([RANDOM.permutation(256) for _ in range(5)]).astype(np.uint8)
    pairs = [(name, to) for name in FOUR_BITS for to in (f16, bf16, f32, i8, i32)]
    got = apply(arch, lambda x: {pair: decode(x, *pair) for pair in pairs}, codes, length=length)
    nibbles = np.stack([codes & 15, codes >> 4], axis=1).ravel()
    for (name, to), y in got.items():
        exact = nibbles.view(FOUR_BITS[name]).astype(np.float32).astype(y.dtype)
        assert y.tobytes() == exact.tobytes(), (name, to)


def test_nibbles_are_clamped_and_rounded_to_nearest_even(arch):
    steps = np.arange(-18, 18, 0.125, np.float32)
    x = np.concatenate([steps, steps * 1.0000002, steps * 0.9999999, [np.inf, -np.inf] * 48])
    x = RANDOM.permutation(x.astype(np.float32))
    got = apply(arch, lambda a: {name: encode(a, name) for name in FOUR_BITS}, x, length=10)
    whole = {"uint4": np.rint(x).clip(0, 15), "int4": np.rint(x).clip(-8, 7), "fp4": x.clip(-6, 6)}
    for name, y in got.items():
        nibbles = whole[name].astype(FOUR_BITS[name]).view(np.uint8) & 15
        np.testing.assert_array_equal(y.view(np.uint8), nibbles[::2] | nibbles[1::2] << 4, name)


KNOWN_ANSWERS = np.uint32(
    [
        [0] * 6 + [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xFFFFFFFF] * 6 + [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xA4093822, 0x299F31D0, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344,
         0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]
).T  # fmt: skip
"""Random123's for Philox4x32-10: the key, the counter, and the result."""


def test_philox_gives_the_published_answers(arch):
    got = apply(arch, lambda *words: dict(enumerate(lang.philox(*words))), *KNOWN_ANSWERS[:6])
    np.testing.assert_array_equal(list(got.values()), KNOWN_ANSWERS[6:])
    np.testing.assert_array_equal(numpy_random.philox(*KNOWN_ANSWERS[:6]), KNOWN_ANSWERS[6:])


def test_random_numbers_have_their_distributions_and_a_numpy_twin(arch):
    seed, counters = 2**63 + 12345, np.arange(-(2**13), 2**13, dtype=np.int32)
    names = "random_bits", "random_uniform", "random_normal"
    got = apply(arch, lambda n: {f: getattr(lang, f)(seed, n) for f in names}, counters, length=2)
    for name in names[:2]:
        np.testing.assert_array_equal(got[name], getattr(numpy_random, name)(seed, counters))
    normal = numpy_random.random_normal(seed, counters)
    assert_within(got["random_normal"], normal, np.where(abs(normal) < 0.01, 1e-3, 2e-5))
    quantiles = (1 + np.vectorize(math.erf)(normal / math.sqrt(2))) / 2
    for sample in (got["random_uniform"], quantiles):  # Kolmogorov and Smirnov's test, at 0.1%
        assert abs(np.sort(sample) - np.linspace(0, 1, len(sample))).max() < 1.95 / 2**7


def test_every_count_of_a_shift_and_every_divisor_has_a_result(arch):
    numbers = np.int32([0, 1, -1, 7, -7, 31, 32, 33, 64, 2**31 - 1, -(2**31)])
    a, b = (grid.ravel() for grid in np.meshgrid(numbers, numbers))

    def results(a, b):
        shifts = {"left": a << b, "right": a >> b, "far": a << 40, "negative": a >> -1}
        return {**shifts, "quotient": a // b, "rest": a % b}

    got = apply(arch, lambda a, b: {**results(a, b), "unsigned": a.to(u32) % b.to(u32)}, a, b)
    divisors = np.where(b, b, 1)
    exact = {**results(a, b), "quotient": a // divisors}
    exact["unsigned"] = a.view(np.uint32) % divisors.view(np.uint32)
    np.testing.assert_equal(got, exact)


def test_short_forms_are_as_short_as_stated():
    def count(function):
        with KernelBuilder("count", threads=64, target=rocke.get_target("gfx950")) as builder:
            address = builder.parameter("x", global_ptr) + lang.thread_id() * 4
            store(address, function(load(address, f32)))
        listing = rocke.compile_kernel(builder.kernel, "gfx950").assembly()
        return len(re.findall(r"^\s+v_\w+_f32", listing, re.MULTILINE))

    stated = {"exp": 2, "log2": 1, "sqrt": 1, "rsqrt": 1, "reciprocal": 1, "sigmoid": 4, "sin": 5}
    assert {name: count(short_form(name)) for name in stated} == stated


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda x: lang.exp2(x.to(f64)), r"no exp2 for f64; convert it with \.to\(f32\)"),
        (lambda x: lang.log(x.to(i32)), r"log takes floats, not i32; convert"),
        (lambda x: math.exp(x), r"such as exp\(\), in place of math's"),
        (lambda x: float(x), r"convert it with \.to\(f32\)"),
        (lambda x: np.exp(x), r"np\.exp cannot take a traced value"),
        (lambda x: np.ones(3) * x, r"a NumPy array cannot be an operand"),
        (lambda x: max(x, 0), r"maximum\(\) and minimum\(\) in place of max"),
        (lambda x: x.to(u32) + x.to(i32), r"cannot mix u32 and i32"),
        (lambda x: x.to(u32) < -1, r"-1 does not fit in u32"),
        (lambda x: 2 ** x.to(i32), r"use 1 << n"),
        (lambda x: encode(x, "int4"), r"pass a vector of even length"),
    ],
)
def test_a_mistake_names_its_line_and_the_remedy(mistake, remedy):
    line = mistake.__code__.co_firstlineno
    with (
        pytest.raises(rocke.IRError, match=rf"test_math\.py:{line}: .*{remedy}"),
        KernelBuilder("wrong", threads=64) as builder,
    ):
        mistake(builder.parameter("x", f32))


def test_a_leaked_value_is_reported_with_both_its_lines():
    def leak(builder):
        leaked = []
        lang.loop(4, lambda i, _: leaked.append(i + 1), None)
        store(builder.parameter("out", global_ptr), leaked[0])

    made, used = (leak.__code__.co_firstlineno + n for n in (2, 3))
    message = rf"test_math\.py:{used}: .*test_math\.py:{made} made .* the loop's state"
    with pytest.raises(rocke.IRError, match=message), KernelBuilder("leak", threads=64) as builder:
        leak(builder)
