"""Kernels as an author who knows Triton first writes them, and that author's mistakes."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke.dsl import (
    In,
    Out,
    ceil_div,
    clamp,
    dot,
    f16,
    f32,
    fp4,
    full,
    grid,
    i4,
    i32,
    i64,
    size,
    tiles,
    u8,
    where,
    whole,
    zeros,
)
from rocke.testing.guards import guarded

equal = np.testing.assert_array_equal


@pytest.fixture(params=["gfx950", "gfx1201", "sm90"])
def call(request):
    with guarded(request.param) as guards:
        yield lambda *arguments, **options: guards.call(*arguments, arch=request.param, **options)


def integers(shape, dtype, least=-4, most=4):
    return np.random.default_rng(shape).integers(least, most + 1, shape).astype(dtype)


@rocke.kernel
def convolution(x: In["h w", f32], f: In["3 3", f32], y: Out["h w", f32], pixels: int):
    p = grid(pixels=16)
    h, w = p // size("w"), p % size("w")
    y[h, w] = sum(x[h + r - 1, w + s - 1] * f[r, s] for r in range(3) for s in range(3))


def test_an_integer_parameter_is_the_size_of_a_grid_and_a_fixed_size_may_repeat(call):
    x, f = integers((5, 7), np.float32), integers((3, 3), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))
    wanted = (windows * f).sum((2, 3))
    for pixels in 35, 19, 0:
        equal(
            call(convolution, x, f, pixels=pixels), wanted * (np.arange(35) < pixels).reshape(5, 7)
        )


@pytest.mark.parametrize("pixels", [-1, 2**30])
def test_such_a_size_has_the_limits_of_an_axis(pixels):
    x = np.ones((3, 3), np.float32)
    convolution.plan(x, x, pixels=9, arch="gfx950")
    with pytest.raises(rocke.RockeError, match=f"pixels is {pixels}; it must be 0 to"):
        convolution.plan(x, x, pixels=pixels, arch="gfx950")


def test_a_shortened_range_is_a_range_and_a_parameter_can_be_taken_whole(call):
    @rocke.kernel
    def sums(x: In["n", i32], base: In["", i32], y: Out["3", i32], count: int):
        n, first = whole("n").before(count), whole("count")
        y[0], y[1] = x[n].sum(n) + n.start + base, x[first].sum(first) + size(first)
        total = 0
        for step in tiles(count=4):
            total += x[step].sum()
        y[2] = total

    x = np.arange(1, 21, dtype=np.int32)
    equal(call(sums, x, np.array(100, np.int32), count=5), [115, 20, 15])
    sums.plan(x, x.max(), count=5, arch="gfx950")


def test_take_by_a_tile_of_indices(call):
    @rocke.kernel
    def picks(x: In["m n", f16], at: In["m j", i64], y: Out["m j", f16], z: Out["2 m n", f16]):
        m, n, j = grid(m=3), whole("n"), whole(j=48)
        values = x[m, n]
        y[m, j] = values.take(n, at[m, j])
        z[0, m, n], z[1, m, n] = values.take(n, n ^ 1), (values + 1 > 0).take(n, n + 1)

    x, at = integers((5, 50), np.float16), integers((5, 41), np.int64, -3, 70)
    at[0, :2] = 2**32, -(2**63)
    y, z = call(picks, x, at)
    equal(y, np.where((at >= 0) & (at < 50), np.take_along_axis(x, at % 50, 1), 0))
    equal(z, [x[:, np.arange(50) ^ 1], np.pad(x[:, 1:] > -1, ((0, 0), (0, 1)))])


def test_take_by_a_whole_row_of_indices_does_not_spill():
    @rocke.kernel
    def swapped(x: In["m n", f32], y: Out["m n", f32]):
        m, n = grid(m=8), whole("n")
        y[m, n] = x[m, n].take(n, n ^ 1)

    used = swapped.plan(np.ones((8, 256), np.float32), arch="gfx950").kernels[-1].resources
    assert used.spills == 0
    assert used.vector_registers <= 64


def test_check_compares_four_bit_results_as_numbers():
    @rocke.kernel
    def narrow(x: In["n", f32], q: Out["n", fp4], whole_numbers: Out["n", i4]):
        n = grid(n=16)
        q[n], whole_numbers[n] = x[n], rocke.dsl.rint(x[n]).to(i32)

    x = np.float32([-0.1, 0.75, 1.75, 3.5, -1.5, 1, 9])
    rounded = x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    narrow.check(lambda x: (x, x), x, archs="gfx950")
    narrow.check(lambda x: (rounded, x), x, archs="gfx950")
    with pytest.raises(rocke.CheckError, match=r"q\[5\] is 1, but should be 1.5"):
        narrow.check(lambda x: (np.where(x == 1, 1.5, x), x), x, archs="gfx950")


def test_check_lets_an_integer_be_either_neighbour_of_a_tie_and_nothing_else():
    @rocke.kernel
    def rounded(x: In["n", f32], q: Out["n", i32]):
        q[:] = rocke.dsl.rint(x[:]).to(i32)

    x = np.float32([2.5, 63.5, -1.25, 7])
    rounded.check(lambda x: x + 1e-7, x, archs="gfx950")
    for wrong in [3, 64, -1, 7], [2.51, 64, -1, 7], [2, 64, -1, 8.0]:
        with pytest.raises(rocke.CheckError):
            rounded.check(lambda: np.array(wrong), x, archs="gfx950")  # noqa: B023


def test_a_hash_of_an_index_wraps_round_and_numbers_keep_their_values(call):
    @rocke.kernel
    def mixed(x: In["n", f16], b: In["n", u8], y: Out["row n", f32], most: int, row=9):
        n = grid(n=ceil_div(128, 2))
        hashed = n * 1103515245 + 12345
        y[0, n], y[1, n] = hashed % 1000, (hashed >> 16) // size("n")
        y[2, n] = x.at[hashed].load(fill=5)
        y[3, n], y[4, n] = x[n] / (size("n") << 12), x[n] * 2**17 * 2**-26
        y[5, n] = b.at[n + 1].load(fill=-1) + b[n].filled(0.5).sum()
        y[6, n] = (n + 2**30).mean() / 2**30
        y[7, n] = where(b[n], *divmod(-n, 7))
        steps = 0
        for _ in range(0, most, 2**29):
            steps += 1
        y[8, n] = steps

    n = np.arange(37, dtype=np.int32)
    x, b = integers((37,), np.float16, -1, 1) / 4, integers((37,), np.uint8, 0, 2)
    hashed, wide = n * 1103515245 + 12345, x.astype(np.float32)
    wanted = [
        *(hashed % 1000, (hashed >> 16) // 37, 5),
        *(np.float16(wide / (37 << 12)), wide * 2**-9),
        np.append(b[1:].astype(int), -1) + int(b.sum()) + 27 / 2,
        *(1, np.where(b, *divmod(-n, 7)), 4),
    ]
    np.testing.assert_allclose(
        call(mixed, x, b, most=2**31 - 1), np.broadcast_arrays(*wanted), 1e-6
    )


def test_two_tiles_of_one_axis_meet_once_one_is_renamed(call):
    @rocke.kernel
    def lower_gram(x: In["t d", f16], y: Out["t", f32]):
        m, d = grid(t=16), whole("d")
        for step in tiles(t=16):
            n = step.rename(t="s")
            y[m] += where(n <= m, dot(x[m, d], x[n, d], over=d), 0).sum(n)

    x = integers((21, 16), np.float16)
    equal(call(lower_gram, x), np.tril(np.float32(x) @ x.T).sum(1))


@pytest.mark.parametrize(
    "meet", [lambda x, m, n: n <= m, lambda x, m, n: dot(x[m, :] * 2, x[n, :], over="d")]
)
def test_two_tiles_of_one_axis_are_not_paired_off_by_its_name(meet):
    @rocke.kernel
    def attention(x: In["t d", f16], y: Out["t", f32]):
        m = grid(t=16)
        for n in tiles(t=16):
            y[m] += meet(x, m, n)

    with pytest.raises(rocke.IRError, match=r"two different tiles of 't'.*rename\(t='j'\)"):
        attention.plan(np.ones((21, 16), np.float16), arch="gfx950")


def test_a_groups_scale_is_stored_by_the_threads_that_have_it():
    @rocke.kernel
    def scales(x: In["m k", f16], s: Out["m k/128", f32]):
        m, k = grid(m=8, k=128)
        s[m, k] = abs(x[m, k]).max(k)

    x = integers((11, 256), np.float16, -99, 99)
    report = scales.check(lambda x: abs(x).reshape(11, 2, 128).max(2), x, archs="gfx950", waves=2)
    assert [row.lds_bytes for row in report.rows] == [0]


def test_an_error_in_a_variant_that_is_not_called_harms_no_other():
    @rocke.kernel
    def copy(x: In["n", f32], y: Out["n", f32], backward=False):
        if backward:
            raise NotImplementedError
        y[:] = x[:]

    copy.plan(np.ones(4, np.float32), arch="gfx950")
    with pytest.raises(NotImplementedError):
        copy.plan(np.ones(4, np.float32), backward=True, arch="gfx950")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x, s, m, n: x[m, n].T, AttributeError, "no attribute 'T'; its axes match by name"),
        (lambda x, s, m, n: x[m, n].exp(), rocke.IRError, r"a function, as in exp\(x\)"),
        (lambda x, s, m, n: x[m, n].atomic_add(1), rocke.IRError, r"y.at\[m, n\].atomic_add"),
        (lambda x, s, m, n: x.stride(0), rocke.IRError, "it has no pointer or strides"),
        (lambda x, s, m, n: x == 0, rocke.IRError, "x is a tensor in memory"),
        (lambda x, s, m, n: x[m, -8:-2], rocke.IRError, r"use size\('n'\) - 8"),
        (lambda x, s, m, n: x[m, n].take(n, -1), rocke.IRError, "it cannot be -1"),
        (lambda x, s, m, n: m.start in {0, 4}, rocke.IRError, "no set or dict can look it up"),
        (lambda x, s, m, n: full(m, n, 1.0), rocke.IRError, r"full\(1.0, m, n\); not 1.0"),
        (lambda x, s, m, n: clamp(x[m, n], 0, None), rocke.IRError, "of type f32$"),
        (lambda x, s, m, n: reversed(tiles(n=4)), rocke.IRError, "a plain `for`"),
        (lambda x, s, m, n: zeros((4, 16)), rocke.IRError, r"as in zeros\(m, d=64, dtype=f32\)"),
        (lambda x, s, m, n: zeros(m, n, f32), rocke.IRError, "a type by name"),
        (lambda x, s, m, n: dot(x[m, n], x[m, n], zeros(m)), rocke.IRError, "no accumulator"),
        (lambda x, s, m, n: whole(n=size(n)), rocke.IRError, "make it a constant"),
        (lambda x, s, m, n: whole("p"), rocke.IRError, "as a parameter, `p: int`"),
        (lambda x, s, m, n: x[m, n].sum(n) * s[m, n], rocke.IRError, "by the range's `.start`"),
    ],
)
def test_a_habit_of_triton_gets_its_remedy(mistake, error, message):
    @rocke.kernel
    def first(x: In["m n", f32], s: In["m n/16", f32], y: Out["m", f32]):
        m, n = grid(m=4), whole(n=16)
        y[m] = mistake(x, s, m, n)

    with pytest.raises(error, match=message):
        first.plan(np.ones((4, 16), np.float32), np.ones((4, 1), np.float32), arch="gfx950")


def test_a_call_says_what_it_lacks_and_explain_names_an_atomic():
    @rocke.kernel
    def histogram(x: In["n", i32], counts: Out["bins", i32]):
        counts.at[x[grid(n=64)]].atomic_add(1)

    x = np.zeros(5, np.int32)
    assert "counts is updated by atomic_add" in histogram.explain(x, x.copy(), arch="gfx950")
    with pytest.raises(rocke.ArgumentError, match="no input has counts's axis 'bins'; pass counts"):
        histogram.plan(x, arch="gfx950")
    with pytest.raises(rocke.ArgumentError, match="'uint32' is not supported; choose from int32"):
        histogram.plan(x.view(np.uint32), x, arch="gfx950")
