"""What `rocke.dsl` does with tiles, where random programs are a poor fit."""

import math
import operator

import numpy as np
import pytest

import rocke
from rocke import dsl, tile
from rocke.dsl import (
    In,
    InOut,
    Out,
    arange,
    dot,
    e8m0,
    f16,
    f32,
    fp4,
    grid,
    i4,
    i8,
    i32,
    i64,
    pipelined,
    tiles,
    u4,
    u32,
    whole,
    zeros,
)
from rocke.lang import decode
from rocke.layout import Layout, steps
from rocke.parts import mx_scale, quantise
from rocke.testing.guards import guarded

LEAST, MOST = -(2**31), 2**31 - 1
equal = np.testing.assert_array_equal


@pytest.fixture(params=["gfx950", pytest.param("gfx1201", marks=pytest.mark.slow), "sm90"])
def arch(request):
    return request.param


@pytest.fixture
def call(arch):
    with guarded(arch) as guards:
        yield lambda *arguments, **options: guards.call(*arguments, arch=arch, **options)


def integers(shape, dtype, least=-4, most=4):
    return np.random.default_rng(shape).integers(least, most + 1, shape).astype(dtype)


def at(array, indices):
    return np.where((indices >= 0) & (indices < len(array)), array.take(indices, mode="clip"), 0)


def test_wild_integers_have_numpys_results_and_index_nothing_outside(call):
    @rocke.kernel
    def wild(a: In["n", i32], b: In["n", i32], x: In["m", i32], y: Out["row n", i64], row=9):
        n = grid(n=64)
        p, q = a[n], b[n]
        y[0, n], y[1, n], y[2, n], y[3, n] = p << q, p >> q, p // q, p % q
        y[4, n], y[5, n] = x[1 << q], p.to(u32) + -1
        y[6, n], y[7, n] = p.to(u32) >> q.to(u32), p << 32
        y[8, n] = x[a[1].to(i64) * 4 + n * 0 + 1] + x[a[1].to(i64) * 4 + 1]

    values = np.int32([2, 2**30, LEAST, -1, 31, 32, MOST, -7])
    a, b, x = np.tile(values, 8), np.repeat(values, 8), np.arange(1, 9, dtype=np.int32)
    with np.errstate(over="ignore"):
        wanted = [a << b, a >> b, a // b, a % b, at(x, 1 << b), a.view("u4").astype("i8") - 1]
    equal(call(wild, a, b, x), [*wanted, a.view("u4") >> b.view("u4"), a * 0, a * 0])


def test_wild_starts_and_stops_take_no_access_outside(call):
    @rocke.kernel
    def wild(bounds: In["b", i32], x: In["k n", f16], y: InOut["b k n", f32], z: Out["b n", f32]):
        b, n = grid("b"), whole(n=32)
        bound, total = bounds[b], zeros(n)
        for k in pipelined(k=16):
            ahead = k + dsl.maximum(bound, 0) * 2
            y[b, k.before(bound), n] = x[k + bound, n] + x[k, n.before(bound)] + x[ahead, n]
            y[b, ahead, n.before(bound // 8 * 8)] = x.at[k, n].load(mask=k < bound)
        for k in pipelined(k=16, start=bound, stop=-bound - 1, reverse=True):
            total += x[k, n].sum(k)
        z[b, n] = total

    bounds, x = np.int32([LEAST, LEAST + 9, -1, 2**30, MOST - 9, MOST]), integers((70, 24), "f2")
    y, z = call(wild, bounds, x, np.zeros((6, 70, 24), np.float32))
    assert np.isfinite(y).all()
    equal(z, np.outer(bounds < -1, x.sum(0)))


def test_a_tuple_is_reduced_over_two_axes_of_the_grid(call):
    def combine(a, b):
        return a[0] + b[0], dsl.maximum(a[1], b[1])

    @rocke.kernel
    def totals(x: In["b m n", i8], sums: Out["m", i32], most: Out["m", i32]):
        b, m, n = grid("b", m=48, n=16, persistent=True)
        own = x[b, m, n]
        both, is_last = dsl.reduce_grid((own.sum(n), own.max(n).to(i32)), (b, n), combine)
        if is_last:
            sums[m], most[m] = both

    x = integers((2, 50, 35), np.int8, -128, -1)
    equal(call(totals, x), [x.sum((0, 2)), x.max((0, 2))])


def test_a_causal_mask_holds_in_every_step_of_chained_products(call):
    @rocke.kernel
    def causal(q: In["m d", f16], k: In["n d", f16], v: In["n d", f16], y: Out["m d", f32]):
        m, d = grid(m=64), whole("d")
        queries, sums = q[m, d], zeros(m, d)
        for n in pipelined(n=32, stop=m.stop + 5):
            keys = k[n, d]
            gate = dot(queries, keys, over=d) * dot(queries + 1, keys, over=d)
            weights = dsl.where((n <= m + 5) & ~(n > m + 3) & (n > m - 70), gate, 1) + 1
            sums = dot(weights.to(f16), v[n, d], over=n) + sums
        y[m, d] = sums

    q, k, v = (integers((rows, 24), np.float16, -1, 1) for rows in (140, 150, 151))
    m, n = np.ogrid[:140, :150]
    gate = (q.astype(float) @ k.T) * ((q + 1).astype(float) @ k.T)
    weights = (np.where((n <= m + 3) & (n > m - 70), gate, 1) + 1) * (n < m // 64 * 64 + 69)
    equal(call(causal, q, k, v[:150]), weights @ v[:150])


def test_a_number_that_no_type_holds_is_refused():
    @rocke.kernel
    def negative(x: In["n", dsl.u64], y: Out["n", f32]):
        y[0] = x[0] * -1

    with pytest.raises(rocke.RockeError, match="-1 does not fit in u64"):
        negative.plan(np.zeros(1, np.uint64), arch="gfx950")


def test_a_row_of_nan_has_one_maximum_whether_or_not_it_fills_its_tile(call):
    @rocke.kernel
    def extremes(x: In["e", f32], most: Out["part", f32], least: Out["part", f32], part: int):
        e = grid(e=64)
        most[e.start // 64], least[e.start // 64] = x[e].max(), x[e].min()

    most, least = call(extremes, np.full(100, np.nan, np.float32), part=2)
    equal([most, -least], np.full((2, 2), -np.inf))


def test_nan_is_largest_and_a_ragged_rows_end_is_never_picked(call):
    @rocke.kernel
    def picks(
        x: In["t e", f32],
        best: Out["t 6", f32],
        places: Out["t 6", i32],
        ordered: Out["t e", f32],
        others: Out["t 4", f32],
    ):
        t, e, k = grid(t=4), whole("e"), arange(k=6)
        row = x[t, :]
        best[t, k], places[t, k] = row.top_k(e, k)
        ordered[t, ...] = dsl.sort(row, e)
        others[t, 0], others[t, 1] = row.top_k(e, arange(one=1))
        others[t, 2] = dsl.reduce(row > 9, operator.or_, e, neutral=0).to(f32) + row.argmin(e)
        others[t, 3] = row.max(e)

    x = integers((5, 11), np.float32, -9, -1)
    x[1, 3], x[2], x[3, 5] = np.nan, -np.inf, np.inf
    best, places, ordered, others = call(picks, x)
    order = np.argsort(np.where(np.isnan(x), -np.inf, -np.clip(x, -99, 99)), kind="stable")[:, :6]
    equal(places, order)
    equal(best, np.take_along_axis(x, order, 1))
    equal(ordered, np.sort(x))
    equal(others.T, [x.max(1), x.argmax(1), (x > 9).any(1) + x.argmin(1), np.nanmax(x, 1)])


def test_a_top_k_ends_with_its_row_and_clears_nothing_if_that_is_long_enough(call, arch):
    @rocke.kernel
    def places(x: In["t e", i32], ids: Out["t k", i32], means: Out["t", f32], k=6):
        t, e, k = grid(t=4), whole("e"), whole("k")
        ids[t, k], means[t] = x[t, e].top_k(e, k)[1] + 1, x[t, e].mean(e)

    for length in 3, 60:
        x = MOST - integers((5, length), np.int32, 0, 9)
        ids, means = call(places, x)
        order = np.argsort(-x, kind="stable")[:, :6] + 1
        equal(ids, np.pad(order, ((0, 0), (0, 6 - order.shape[1]))))
        np.testing.assert_allclose(means, x.mean(1), 1e-6)
    assert len(places.plan(x, arch=arch).kernels) == 1


def test_a_ragged_row_is_quantised_in_groups_and_read_back(call):
    @rocke.kernel
    def to_codes(x: In["t k", f32], q: Out["t k", fp4], s: Out["t k/32", e8m0], n: Out["t k", i4]):
        t, k = grid(t=2, k=128)
        groups = x[t, k].split(k, i=32)
        scale = mx_scale(abs(groups).max("i"), "fp4")
        q[t, k] = (groups / scale).merge(k, "i")
        s[t, k] = scale
        n[t, k] = quantise((groups / scale).to(i32), 1, i4).merge(k, "i")

    @rocke.kernel
    def restore(
        q: In["t k", fp4], s: In["t k/32", e8m0], n: In["t k", i4], y: Out["two t k", f32], two=2
    ):
        t, k = grid(t=2, k=64)
        y[0, t, k], y[1, t, k] = (
            q[t, k] * decode(s[t, k], "e8m0"),
            n[t, k] * s.at[t, k].load(mask=k < 170),
        )

    x = integers((3, 170), np.float32)
    x[:, ::32] = 4
    x *= 2.0 ** integers((3, 6), int).repeat(32, 1)[:, :170]
    equal(call(restore, *call(to_codes, x)), [x, x])


def test_what_lies_beyond_a_stop_counts_in_no_product(call):
    @rocke.kernel
    def paged(
        a: In["m k", f16],
        pages: In["page slot n", f16],
        table: In["entry", i32],
        c: Out["three m n", f32],
        length: int,
        three=3,
    ):
        m, n = grid(m=32, n=32)
        gathered, computed, by_page = zeros(m, n), zeros(m, n), zeros(m, n)
        for k in pipelined(k=32, stop=length):
            b = pages[table[k // 16], k % 16, n]
            gathered += dot(a[m, k], b)
            computed += dot(a[m, k] + 1, b + 1)
        for entry in pipelined("entry", stages=3):
            k = (slot := arange(k=16)).before(length - entry * 16)
            by_page += dot(a[m, slot + entry * 16], pages[table[entry], k, n])
        c[0, m, n], c[1, m, n], c[2, m, n] = gathered, computed, by_page

    a, pages, length = integers((40, 80), np.float16), integers((6, 16, 24), np.float16), 53
    table = np.int32([4, 0, 5, 2, MOST])
    a[:, length:] = pages[2, length % 16 :] = np.nan
    p, q = a[:, :length].astype(float), pages[table[:4]].reshape(64, 24)[:length].astype(float)
    equal(call(paged, a, pages, table, length=length), [p @ q, (p + 1) @ (q + 1), p @ q])


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250", "sm90"])
def test_products_of_any_type_and_shape_are_exact(call):
    @rocke.kernel
    def products(a: In["b m k", f32], w: In["b k n", f32], c: Out["kind b m n", f32], kind=5):
        m, n, k = whole(m=16, n=16, k=16)
        p, q = a[0, m, k], w[0, k, n]
        c[0, 0, m, n] = dot(p, q)
        c[1, 0, m, n] = dot(a[1, m, k].to(i8), w[1, k, n].to(i8))
        c[2, 0, m, n] = dot(a[1, m, k].to(dsl.fp8), w[1, k, n].to(dsl.bf8))
        c[3, 0, 0, n] = dot(a[1, 0, k], w[1, k, n])
        b, few = whole(b=2), arange(m=2)
        c[4, b, few, n] = dot(a[b, few, k], w[b, k, n], over=k)

    a, w = integers((2, 13, 11), np.float32), integers((2, 11, 9), np.float32)
    a[0] += integers((13, 11), np.float32, 0, 255) * 2.0**-14
    a[0, 5, 2] = np.inf
    wanted = np.zeros((5, 2, 13, 9))
    with np.errstate(invalid="ignore"):
        exact = (a.astype(float)[..., None] * w[:, None]).sum(2)
    wanted[:3, 0], wanted[3, 0, 0], wanted[4, :, :2] = exact[[0, 1, 1]], exact[1, 0], exact[:, :2]
    equal(call(products, a, w), wanted)


def test_stated_layouts_and_explicit_code_keep_the_values(call):
    @rocke.kernel
    def stated(x: In["m n", f32], y: Out["m n", f32], z: Out["m", f32]):
        m, n = whole(m=64, n=8)
        lanes = dsl.current_target().wave_size
        layout = Layout(
            {"m": 64, "n": 8},
            steps("n", 1, 4) + steps("m", lanes, 64),
            steps("m", 1, lanes),
            steps("n", 4, 8),
        )
        own = (x[m, n] + 1).in_layout(layout)
        z[m] = own.cumsum(m).sum(n) + own.map(lambda a, b: a * b, x[m, 0]).max(n)
        dsl.explicit(lambda held, view: tile.store_tile(view, held + held), own.bitcast(f32), y)

    x = integers((50, 7), np.float32)
    y, z = call(stated, x)
    equal(y, 2 * x + 2)
    equal(z, (x + 1).cumsum(0).sum(1) + ((x + 1) * x[:, :1]).max(1))


def test_variables_keep_what_a_ragged_step_does_not_reach(call):
    @rocke.kernel
    def carried(x: In["r n", i32], lengths: In["r", i32], y: Out["five 16", i32], five=5):
        total, a, b, last, either = 0, 1, 2, -1, zeros(n=16, dtype=i32)
        for r in tiles("r"):
            for n in tiles(n=16, stop=lengths[r], reverse=True):
                total += x[r, n] + 1
                a, b = b + x[r, n] * 0, a + x[r, n]
                last = n
                if r % 2 == 0:
                    either += x[r, n] + 1
        for row, value in enumerate((total, a, b, last, either)):
            y[row, arange(n=16)] = value

    x, lengths = integers((4, 37), np.int32), np.int32([37, -5, 21, 3])
    wanted = np.int32([0, 1, 2, -1, 0]).repeat(16).reshape(5, 16)
    for r, length in enumerate(lengths):
        for n in reversed(range(length)):
            total, a, b, _, either = wanted[:, n % 16]
            own = x[r, n]
            wanted[:, n % 16] = total + own + 1, b, a + own, n, either + (own + 1) * (r % 2 == 0)
    equal(call(carried, x, lengths), wanted)


def test_an_edge_of_one_arm_cuts_only_where_that_arm_ran(call):
    @rocke.kernel
    def arms(x: In["r n", i32], lengths: In["r", i32], y: Out["r", i32], z: Out["r n", i32]):
        r, n = grid("r"), whole(n=16)
        row, total = x[r, n] + 1, 1
        if r % 2 == 0:
            row = x[r, n.before(lengths[r])] + 1
        for step in range(r + 1):
            if step == 1:
                continue
            total += x[step, n.before(lengths[step])] + 1
        y[r], z[r, n] = row.sum(), total

    x, lengths = integers((4, 13), np.int32), np.int32([5, 2, 0, 99])
    y, z = call(arms, x, lengths)
    cut = np.where(np.arange(13) < lengths[:, None], x + 1, 0)
    equal(y, np.where([True, False] * 2, cut.sum(1), (x + 1).sum(1)))
    cut[1] = 0
    equal(z, 1 + cut.cumsum(0))


def test_a_variable_of_one_element_in_each_thread_compiles():
    """LLVM 22 aborted on this, while a vector of one integer was made by a bitcast."""

    @rocke.kernel
    def alternating(x: In["d", i32], y: Out["2", i32]):
        total = zeros(d=2, dtype=i32)
        for d in tiles(d=2, start=2):
            total = d - total
        y[arange(d=2)] = total

    assert alternating.plan(np.zeros(6, np.int32), arch="sm90").kernels[-1].binary


def test_atomics_give_what_was_there_once_for_each_element(call):
    @rocke.kernel
    def tickets(
        keys: In["n", i32], counts: InOut["bin", i32], places: Out["n", i32], last: InOut["n", f32]
    ):
        n = grid(n=48)
        places[n] = counts.at[keys[n]].atomic_add(1, mask=n % 5 != 0)
        last.at[n].atomic_add(last.at[n].atomic_exchange(n) * 2)
        counts.at[3 + 0 * arange(n=48)].atomic_add(n * 0 + 1)

    keys, counts, last = integers((100,), np.int32, 0, 2), np.zeros(4, np.int32), np.ones(100, "f4")
    keys[[7, 8]] = LEAST, 4
    _, places, _ = call(tickets, keys, counts, last=last)
    for key in range(3):
        chosen = (keys == key) & (np.arange(100) % 5 != 0)
        equal(np.sort(places[chosen]), np.arange(chosen.sum()))
        assert counts[key] == chosen.sum()
    assert counts[3] == 100
    equal(last, np.arange(100) + 2)


def test_slices_fills_and_groups_follow_their_indices(call):
    @rocke.kernel
    def windows(x: In["n", f32], s: In["n/3", f32], w: In["n", u4], y: Out["row n", f32], row=6):
        n = grid(n=32)
        y[0, n] = x[n.start + 3 : n.stop + 3] + x[n.start - 1 : n.stop - 1]
        y[1, n] = x.at[n + 2].load(fill=-math.inf)
        y[2, n] = x.at[n - 2].load(fill=n, mask=(n % 4 != 0) & (n < 50))
        y[3, n] = s[n] + s[n - 4]
        y[4, n] = s[n + 1]
        y[5, n] = w[n + 1] + w[7] + w.at[n].load(mask=n > 9, fill=3)

    x, s = integers((70,), np.float32), integers((24,), np.float32, 1, 9)
    w, n = integers((70,), np.uint8, 0, 15), np.arange(70)
    spread = s.repeat(3)
    wanted = [
        at(x, n + 3) + at(x, n - 1),
        np.where(n < 68, at(x, n + 2), -np.inf),
        np.where((n % 4 != 0) & (n < 50) & (n > 1), at(x, n - 2), n),
        spread[:70] + at(spread, n - 4),
        at(spread, n + 1),
        at(w, n + 1) + w[7] + np.where(n > 9, w, 3),
    ]
    equal(call(windows, x, s, w[::2] | w[1::2] << 4), wanted)


def test_an_element_that_does_not_exist_is_not_stored(arch):
    @rocke.kernel
    def prefix(x: In["r n"], kept: InOut["r c"], cleared: Out["r c"], padded: Out["r c"]):
        r, n, c = grid(r=2), whole(n=16), whole(c=16)
        values = (x[r, n] + 1).rename(n="c")
        kept[r, c] = cleared[r, c] = values
        padded[r, c] = values.filled(-1)

    x, kept = np.ones((3, 5), np.float32), np.full((3, 12), 7, np.float32)
    with guarded(arch) as guards:
        results = guards.call(prefix, x, kept, arch=arch)
    for found, rest in zip(results, (7, 0, -1), strict=True):
        equal(found, np.tile([2] * 5 + [rest] * 7, (3, 1)))


def test_a_packed_pair_that_does_not_exist_is_not_stored(arch):
    @rocke.kernel
    def prefix(x: In["r n"], kept: InOut["r c", u4]):
        r, n, c = grid(r=2), whole(n=16), whole(c=16)
        kept[r, c] = (x[r, n] + 1).rename(n="c")

    with guarded(arch) as guards:
        found = guards.call(
            prefix, np.ones((3, 5), np.float32), np.full((3, 6), 0x77, np.uint8), arch=arch
        )
    equal(found, np.tile([0x22, 0x22, 0x02, 0x77, 0x77, 0x77], (3, 1)))


def test_a_gather_of_aligned_runs_moves_vectors_and_stays_inside_its_tensor(arch):
    @rocke.kernel
    def runs(x: In["r n", f32], index: In["m", i32], y: Out["m 4", f32]):
        m, i = grid(m=64), arange(i=4)
        y[m, i] = x.at[1, 4 * index[m] + i].load(fill=-1)

    index = np.int32([2, 0, -1, 3, 4, 2**28, -(2**28), 1])
    for length, width in (16, 16), (14, 4):
        x = np.arange(3 * length, dtype=np.float32).reshape(3, length)
        places = 4 * index[:, None] + np.arange(4)
        expected = np.where((places >= 0) & (places < length), length + places, -1)
        equal(runs(x, index, arch=arch), expected)
        assert f"x is loaded in accesses of {width} bytes" in runs.explain(x, index, arch=arch)


def test_a_scatter_of_aligned_runs_is_seen_by_the_loads_that_follow(arch):
    @rocke.kernel
    def runs(index: In["m", i32], x: InOut["n", i32], y: Out["n", i32]):
        places = 4 * index[:] + arange(i=4)
        x[places] = places
        y[:] = x[:]

    index, x = (
        np.random.default_rng(0).permutation(1024).astype(np.int32) - 8,
        np.full(4000, -1, "i4"),
    )
    equal(runs(index, x, arch=arch)[1], np.arange(4000))
    assert "x is stored in accesses of 16 bytes" in runs.explain(index, x, arch=arch)


def test_a_scan_across_many_waves_keeps_its_order(arch):
    @rocke.kernel
    def last_set(x: In["n", i32], ahead: Out["n", i32], behind: Out["n", i32]):
        def latest(a, b):
            return dsl.where(b != 0, b, a)

        ahead[:] = dsl.scan(x[:], latest, "n")
        behind[:] = dsl.scan(x[:], latest, "n", reverse=True, neutral=0)

    x = np.arange(8192, dtype=np.int32) * (np.random.default_rng(0).random(8192) < 0.002)
    ahead, behind = last_set(x, waves=16, arch=arch)
    equal(ahead, np.maximum.accumulate(x))
    equal(behind, np.minimum.accumulate(np.where(x, x, 8192)[::-1])[::-1] % 8192)
