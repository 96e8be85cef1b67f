"""Pointwise functions, against NumPy in float64."""

import math
import mmap

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke_family_elementwise as ew
from rocke_family_elementwise._pointwise._signature import PointwiseRequest

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, 2.5, 1e-3, 30, -30, 1e30]
erf = np.vectorize(math.erf)

# For what is alike on every target: one with waves of 64, one with waves of 32, and the GPU.
on_three = pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


UNARY = {
    **{x: getattr(np, x) for x in ("abs", "ceil", "exp", "exp2", "expm1", "floor", "log")},
    **{x: getattr(np, x) for x in ("log1p", "log2", "reciprocal", "round", "sqrt", "square")},
    "tanh": np.tanh,
    "trunc": np.trunc,
    "neg": np.negative,
    "erf": erf,
    "sin": lambda x: np.sin(x.clip(-100, 100)),
    "cos": lambda x: np.cos(x.clip(-100, 100)),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "softplus": lambda x: np.logaddexp(x, 0),
}


def test_each_unary_function_follows_its_formula(arch):
    """One kernel has them all, and a number picks one."""

    @ew.pointwise
    def picked(x, choice):
        result = x
        for number, name in enumerate(UNARY):
            own = ew.clamp(x, -100, 100) if name in ("sin", "cos") else x
            result = ew.where(choice == number, getattr(ew, name)(own), result)
        return result

    x = np.float32([*SPECIAL, *normal(243) * 3])
    for number, (name, function) in enumerate(UNARY.items()):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        result = picked(x, number, arch=arch)
        np.testing.assert_allclose(result, expected, 2**-18, 2**-19, err_msg=name)


def test_binary_functions_treat_zeros_infinities_and_nan_as_numpy_does(arch):
    names = ("add", "sub", "mul", "div", "maximum", "minimum", "pow")

    @ew.pointwise
    def picked(a, b, choice):
        result = a
        for number, name in enumerate(names):
            result = ew.where(choice == number, getattr(ew, name)(a, b), result)
        return result

    a, b = (x.ravel() for x in np.meshgrid(*[np.float32([*SPECIAL, -2, 3, 0.1])] * 2))
    theirs = (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.power)
    for number, function in enumerate(theirs):
        with np.errstate(all="ignore"):
            expected = function(a, b)
        bound = 2**-15 if function is np.power else 0
        np.testing.assert_allclose(picked(a, b, number, arch=arch), expected, bound, bound * 1e-30)


def scattered(random, shape):
    """An array that broadcasts to that shape, with its axes in any order, steps and directions."""
    shape = [1 if random.random() < 0.25 else size for size in shape[random.integers(2) :]]
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 2, -1], len(shape))
    whole = random.standard_normal([shape[n] * abs(steps[n]) for n in order]).astype(np.float16)
    return whole.transpose(np.argsort(order))[(*(np.s_[::step] for step in steps), ...)]


@pytest.mark.parametrize("rank", [3, 8])
@on_three
def test_operands_broadcast_with_any_strides(arch, rank):
    random = np.random.default_rng(rank)
    for _ in range(2):
        shape = random.integers(2, 4 if rank == 8 else 40, rank)
        a, b = scattered(random, shape), scattered(random, shape)
        assert_same(ew.sub(a, b, arch=arch), a - b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (normal(3, 37, 264, dtype=BF16), normal(264, dtype=BF16)),
        (normal(70, 1, dtype=BF16), normal(1, 24, dtype=BF16)),
        (normal(72, 136, dtype=BF16), normal(136, 72, dtype=BF16).T),
    ],
    ids=["row", "outer", "transposed"],
)
@on_three
def test_usual_layouts_move_in_whole_vectors(arch, a, b):
    assert_same(ew.mul(a, b, arch=arch), a * b)


def test_an_odd_count_is_one_run_of_whole_vectors(arch):
    whole, x = np.full(3 * 2741 + 9, 7, BF16), normal(3, 1, 2741, dtype=BF16)
    ew.neg(x, out=whole[:-9].reshape(x.shape), arch=arch)
    assert_same(whole, np.concatenate([-x.ravel(), np.full(9, 7, BF16)]))
    choice = rocke.dispatch(PointwiseRequest(col=x.size, dtype="bf16", formula="-x0", arch=arch))
    assert choice.explanation.count("in accesses of 16 bytes") == 2


@on_three
def test_numbers_are_given_at_run_time(arch):
    x, numbers = normal(64), (0.1, -0.0, math.inf, math.nan, 1e-42, 1e300, np.float16(3))
    for number in numbers:
        with np.errstate(over="ignore"):
            assert_same(ew.mul(number, x, arch=arch), np.float32(number) * x)
    requests = (PointwiseRequest(col=8, formula="n0 * x0", numbers="int", n0=n) for n in (2, 3))
    assert len({rocke.dispatch(request.replace(arch=arch)).kernel_id for request in requests}) == 1


def test_64_bit_types_keep_every_digit(arch):
    x, whole = normal(8, dtype=np.float64), np.int64([2**62 + 1, -3, 0, 1, -1, 2, 7, -7])
    assert_same(
        ew.pointwise(lambda x, n: (x / 3 - n) * math.pi)(x, 0.1, arch=arch), (x / 3 - 0.1) * math.pi
    )
    function = ew.pointwise(lambda x, n, power: ew.maximum(n - x, x**power))
    assert_same(function(whole, 2**60 + 1, 67, arch=arch), np.maximum(2**60 + 1 - whole, whole**67))


def test_a_cast_rounds_clamps_or_wraps(arch):
    x = np.float32([1000, -1000, 2.7, -2.7, math.nan, 0, 17, 1e-3])
    assert_same(ew.cast(x, "fp8", arch=arch), x.clip(-448, 448).astype(FP8))
    assert ew.cast(x, np.int8, arch=arch).tolist() == [127, -128, 2, -2, 0, 0, 17, 0]
    assert ew.cast(np.int32([300, -1, 0, 5]), "uint8", arch=arch).tolist() == [44, 255, 0, 5]
    assert_same(ew.pointwise(lambda x: (x > 0) & (x < 20))(x, arch=arch), (x > 0) & (x < 20))


@on_three
def test_out_may_overlap_the_operands_in_any_way(arch):
    x, y = normal(5008), normal(5008, seed=1)
    expected = x + y
    assert ew.add(x, y, out=x, arch=arch) is x
    assert_same(x, expected)
    ew.add(x[8:], y[8:], out=x[:-8], arch=arch)
    assert_same(x[:-8], expected[8:] + y[8:])
    rows = normal(40, 264)
    expected = rows + rows[3]
    assert_same(ew.add(rows, rows[3], out=rows, arch=arch), expected)


@on_three
def test_empty_arrays_and_those_with_no_axes(arch):
    assert ew.add(normal(3, 0, 2), normal(2), arch=arch).shape == (3, 0, 2)
    assert_same(
        ew.add(np.array(2, np.float32), np.array(3, np.float32), arch=arch), np.array(5, np.float32)
    )


@on_three
def test_tensors_over_4_gib(arch):
    if arch == "sm90":
        pytest.skip("the host's array would be copied whole")
    memory = mmap.mmap(-1, 2**33 + 2**12, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    x = np.ndarray((3, 2, 40), np.float16, memory, strides=(2**32, 160, 2))
    x[...] = values = normal(3, 2, 40, dtype=np.float16)
    assert_same(ew.neg(x, out=x, arch=arch), -values)
    assert rocke.dispatch(PointwiseRequest(col=2**33 + 1, arch=arch)).spec.vector == 8


@on_three
def test_a_bundle_serves_any_function_with_its_formula(arch, tmp_path):
    request = PointwiseRequest(
        rows=64, col=256, dtype="fp32", inputs="x1:fp32", x1_repeats="rows", numbers="float",
        formula=lambda x, bias, top: ew.minimum(x + bias, top), arch=arch,
    )  # fmt: skip
    assert request.formula == "minimum(x0 + x1, n0)"
    rocke.build_bundle(tmp_path / "bundle", [request])
    x, bias = normal(50, 256), normal(256)
    with rocke.serve(rocke.open_bundle(tmp_path / "bundle"), compile=False):
        result = ew.pointwise(lambda top, a, b: np.minimum(a + b, top))(0.5, x, bias, arch=arch)
    assert_same(result, np.minimum(x + bias, np.float32(0.5)))


X, INTEGERS = normal(2, 3), np.ones((2, 3), np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ew.add(X, X.T), r"input \(2, 3\) and other \(3, 2\) do not broadcast"),
        (lambda: ew.add(1, [2]), "other is a list"),
        (lambda: ew.add(X, None), "other is None"),
        (lambda: ew.add(X, 2**70), "other is 1180591620717411303424"),
        (lambda: ew.add(1, 2), "0 arrays and 2 numbers"),
        (lambda: ew.neg(X.astype(np.uint32)), "input's dtype 'uint32' is not supported"),
        (lambda: ew.neg(np.ones((1,) * 9, np.float32)), "9 axes > 8"),
        (lambda: ew.neg(X, out=X.T), r"out has the shape \(3, 2\)"),
        (lambda: ew.div(INTEGERS, 2, out=INTEGERS), "fp32, which out, of int32, cannot hold"),
        (lambda: ew.exp(X.astype(np.float64)), "exp is computed in fp32, and cannot give fp64"),
        (lambda: ew.gelu(X, "fast"), "approximate is 'fast'"),
        (lambda: ew.clamp(X), "both None"),
        (lambda: ew.cast(X, None), "dtype is None"),
        (lambda: ew.pointwise(lambda x: x & 3)(INTEGERS), "not an integer's bits"),
        (lambda: ew.pointwise(lambda x: max(x, 0))(X), r"test_pointwise.py:\d+: .*use where"),
        (lambda: ew.pointwise(lambda x: x * X)(X), "pass an array as an operand"),
        (lambda: ew.pointwise(lambda x: x)(X, X), "cannot take 2 operands"),
        (lambda: ew.pointwise(lambda *x: sum(x))(*[X] * 5), "5 arrays"),
        (lambda: ew.pointwise("x0 + x1")(X), "reads x1"),
    ],
)
def test_a_bad_call_says_why(call, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        call()
