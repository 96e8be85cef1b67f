"""Conversions, reductions, scans and sorts in seeded random layouts, against NumPy."""

import itertools
import operator
import random

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke import IRError, lang
from rocke.ir import f32, global_ptr, i1, i8, i32
from rocke.lang import KernelBuilder, branch, load, loop, maximum, store, thread_id, vector, where
from rocke.lang._tracer import tracer
from rocke.layout import Layout, Point, span, steps
from rocke.plugin import scalar_type
from rocke.tile import (
    Tile,
    argmax,
    argmin,
    convert_layout,
    dense,
    reduce,
    scan,
    shared_memory,
    sort,
    top_k,
    wait,
)
from rocke_emulator import KernelFault

DTYPES = [np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32, np.uint64]
DTYPES += [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
ARENA_BYTES = 1 << 22
SEEDS = [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 5))]


class Bench:
    """One kernel. Each register of each thread is loaded from and stored to a place of its own."""

    def __init__(self, arch, seed=0, waves=None, idle_waves=0):
        self.random = random.Random(f"{arch} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.arch, self.target = arch, rocke.get_target(arch)
        self.lanes, self.waves = self.target.wave_size, waves or self.random.choice([1, 2, 4, 4, 8])
        self.threads = self.lanes * self.waves
        threads = self.threads + idle_waves * self.lanes
        self.builder = KernelBuilder("test", threads=threads, target=self.target)
        self.arena, self.used, self.expected = np.zeros(ARENA_BYTES, np.uint8), 0, []

    def __enter__(self):
        self.base = self.builder.__enter__().parameter("arena", global_ptr)
        return self

    def __exit__(self, *error):
        self.builder.__exit__(*error)
        if error[0] is None and self.expected:
            rocke.compile_kernel(self.builder.kernel, self.arch).launch(1, self.arena)
            for got, expected, layout in self.expected:
                message = str(layout)
                if expected.dtype.kind not in "biu":
                    got, expected = got.astype(float), expected.astype(float)
                    np.testing.assert_array_equal(np.signbit(got), np.signbit(expected), message)
                np.testing.assert_array_equal(got, expected, message)

    def shape(self, most, repeats=True):
        axes = self.random.sample("abcd", self.random.randint(1, 4))
        shape = dict.fromkeys(axes, 1)
        for _ in range(self.random.randint(2, (most * self.threads).bit_length() - 1)):
            shape[self.random.choice(axes + axes[:1] * 2)] *= 2
        if repeats and self.random.random() < 0.3:
            shape[self.random.choice(axes)] *= 3
        return shape

    def layout(self, shape, mixed=None):
        """With copies, and often with bases that mix axes."""
        bases = [unit for axis in shape for unit in steps(axis, 1, span(shape[axis]))]
        lanes, threads = self.lanes.bit_length() - 1, self.threads.bit_length() - 1
        bases += [Point()] * (max(0, threads - len(bases)) + self.random.choice([0, 0, 1]))
        self.random.shuffle(bases)
        for _ in range(4 * (self.random.random() < 0.4 if mixed is None else mixed)):
            a, b = self.random.sample(range(len(bases)), 2)
            bases[a] ^= bases[b]
        shape = dict(self.random.sample(list(shape.items()), len(shape)))
        return Layout(shape, bases[threads:], bases[:lanes], bases[lanes:threads])

    def rows(self, rows, columns, width=4):
        """As a coalesced load leaves it."""
        own, rest = steps("c", 1, width), steps("c", width, columns) + steps("r", 1, rows)
        lanes, threads = self.lanes.bit_length() - 1, self.threads.bit_length() - 1
        rest += (Point(),) * (threads - len(rest))
        shape = {"r": rows, "c": columns}
        return Layout(shape, own + rest[threads:], rest[:lanes], rest[lanes:threads])

    def data(self, shape, dtype, specials=False):
        data = self.numbers.integers(-9, 10, list(shape.values()))
        if dtype is np.bool_:
            return data > 0
        if np.dtype(dtype).kind in "iu":
            values = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        else:
            values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5]
        data = data.astype(dtype)
        for value in values * specials:
            data[self.numbers.random(data.shape) < 0.03] = value
        return data

    def _held(self, array, axes, layout):
        """The array's element in each register of each thread."""
        thread, index = np.arange(self.threads), []
        for axis in axes:
            own = np.zeros_like(thread)
            for bit, basis in enumerate(layout.lane + layout.wave):
                own ^= (thread >> bit & 1) * basis[axis]
            index.append(np.array([x[axis] for x in layout.elements])[:, None] ^ own)
        return np.broadcast_to(array[tuple(index)], (len(layout.elements), self.threads))

    def _place(self, like):
        start, self.used = self.used, self.used + like.size * 8
        place = self.arena[start : start + like.size * like.itemsize].view(like.dtype)
        first, step = self.base + start + thread_id() * like.itemsize, like.itemsize * self.threads
        return place.reshape(like.shape), [first + row * step for row in range(len(like))]

    def tile(self, array, axes, layout):
        held = self._held(array, axes, layout)
        place, addresses = self._place(held)
        place[:], is_truth = held, array.dtype == bool
        items = [load(x, i8 if is_truth else scalar_type(array.dtype)) for x in addresses]
        width = min(self.random.choice([1, 2, 4]), 1 << len(layout.register))
        chunks = (vector(items[at : at + width]) for at in range(0, len(items), width))
        tile = Tile(layout, tuple(chunks))
        return tile.to(i1) if is_truth else tile

    def expect(self, tile, array, axes, layout=None):
        assert layout in (None, tile.layout)
        expected = self._held(np.asarray(array), axes, tile.layout)
        place, addresses = self._place(expected)
        tile = tile.to(i8) if tile.dtype == i1 else tile
        assert tile.dtype.bytes == expected.itemsize
        for address, item in zip(addresses, itertools.chain(*tile.chunks), strict=True):
            store(address, item)
        self.expected.append((place, expected, tile.layout))


def compose(earlier, later):
    """Of the maps x -> a * x + b, which do not commute."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def composed(a, b, axis):
    a, b = np.moveaxis(a.copy(), axis, 0), np.moveaxis(b.copy(), axis, 0)
    for at in range(1, len(a)):
        one, before = slice(at, at + 1), slice(at - 1, at)
        a[one], b[one] = compose((a[before], b[before]), (a[one], b[one]))
    return np.moveaxis(a, 0, axis), np.moveaxis(b, 0, axis)


def stable_order(data, axis, descending):
    ranks = np.unique(data if data.dtype.kind in "biu" else data.astype(float), return_inverse=True)
    ranks = ranks[1].reshape(data.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable").astype(np.int32)


@pytest.mark.parametrize("seed", SEEDS)
def test_conversions_and_reductions_take_any_layout(arch, seed):
    with Bench(arch, seed) as bench:
        for dtype in bench.random.sample(DTYPES, 3):
            shape = bench.shape(2)
            data, layout = bench.data(shape, dtype), bench.layout(shape)
            tile, other = bench.tile(data, shape, layout), bench.layout({**shape, "e": 2})
            bench.expect(convert_layout(tile, other), data, shape, other)

            over = bench.random.sample(list(shape), bench.random.randint(1, len(shape)))
            axes, kept = tuple(map(list(shape).index, over)), [x for x in shape if x not in over]
            onto = layout.onto(axis for axis in layout.shape if axis in kept)
            bench.expect(tile.max(over), data.max(axes), kept, onto)
            both = (tile.to(i32), tile)
            least = operator.and_ if dtype is np.bool_ else lang.minimum
            sums, low = reduce(both, lambda a, b, f=least: (a[0] + b[0], f(a[1], b[1])), over=over)
            bench.expect(sums, data.astype(np.int32).sum(axes, np.int32), kept, onto)
            bench.expect(low, data.min(axes), kept, onto)


@pytest.mark.parametrize("seed", SEEDS)
def test_scans_keep_their_order_in_any_layout(arch, seed):
    with Bench(arch, seed) as bench:
        for reverse in (False, True):
            shape, dtype = bench.shape(4), bench.random.choice([np.int16, np.int32, np.int64])
            a, b, layout = (
                bench.data(shape, dtype) | 1,
                bench.data(shape, dtype),
                bench.layout(shape),
            )
            tiles, turn = [bench.tile(x, shape, layout) for x in (a, b)], -1 if reverse else 1
            _, got = scan(tiles, compose, over=next(iter(shape)), reverse=reverse)
            bench.expect(got, composed(a[::turn], b[::turn], 0)[1][::turn], shape, layout)


@pytest.mark.parametrize("seed", SEEDS)
def test_orderings_are_stable_and_put_nan_last_in_any_layout(arch, seed):
    with Bench(arch, seed) as bench:
        shape, dtype = bench.shape(2), bench.random.choice(DTYPES)
        (over, *kept), data = shape, bench.data(shape, dtype, specials=True)
        tile = bench.tile(data, shape, bench.layout(shape))
        exact = data if data.dtype.kind in "biu" else data.astype(float)
        for ours, numpys in ((argmax, np.argmax), (argmin, np.argmin)):
            values, indices = ours(tile, over=over)
            index = numpys(exact, 0, keepdims=True).astype(np.int32)
            bench.expect(indices, index[0], kept)
            bench.expect(values, np.take_along_axis(data, index, 0)[0], kept)

        k = 1 << bench.random.randrange(min(shape[over], 16).bit_length())
        values, indices = top_k(tile, k, over=over)
        order = stable_order(data, 0, True)[:k]
        bench.expect(indices, order, shape)
        bench.expect(values, np.take_along_axis(data, order, 0), shape)

        shape, descending = bench.shape(1, repeats=False), bench.random.random() < 0.5
        keys, other = (bench.data(shape, x, True) for x in bench.random.sample(DTYPES, 2))
        tiles = [bench.tile(x, shape, bench.layout(shape)) for x in (keys, other)]
        order = stable_order(keys, 0, descending)
        got = sort(*tiles, over=next(iter(shape)), descending=descending)
        for tile, array in zip(got, (keys, other), strict=True):
            bench.expect(tile, np.take_along_axis(array, order, 0), shape, tiles[0].layout)


def test_rows_of_any_length_are_reduced_and_scanned(arch):
    with Bench(arch, waves=4) as bench:
        for rows, columns in ((16, 16), (8, 32), (4, 64), (2, 128), (1, 1024)):
            layout = bench.rows(rows, columns, width=1)
            data = bench.data(layout.shape, np.float32) + 10
            tile = bench.tile(data, "rc", layout)
            bench.expect(tile.sum("c") - tile, data.sum(1, keepdims=True) - data, "rc")
            bench.expect(scan(tile, operator.add, over="c"), data.cumsum(1), "rc")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
def test_exchanges_follow_each_other_in_loops_and_branches_within_the_room_left(arch):
    with Bench(arch, waves=4) as bench:
        shared_memory(bench.target.shared_bytes - 1024)
        rows = bench.rows(32, 32)
        columns = rows.renamed({"r": "c", "c": "r"})
        data = bench.data(rows.shape, np.int32)

        def step(count, tile):
            tile = branch(count % 2 == 0, lambda: tile - tile.max("r"), lambda: tile + 1)
            return convert_layout(convert_layout(tile, columns) + count, rows).in_chunks(4)

        tile = bench.tile(data, "rc", rows).in_chunks(4)
        tile = loop(lang.block_id() + 3, step, tile)
        for count in range(3):
            data = (data + 1 if count % 2 else data - data.max(0)) + count
        bench.expect(tile.sum("r"), data.sum(0, np.int32), "c")
    assert bench.builder.kernel.shared_bytes <= bench.target.shared_bytes


def barriers(bench):
    return [op.name for op in bench.builder.kernel.walk() if op.name.endswith("barrier")]


def test_small_exchanges_cost_one_barrier_each_and_large_ones_go_in_rounds():
    with Bench("gfx950", waves=4) as bench:
        tile = Tile.coordinates(bench.rows(1, 1024), "c")
        loop(5, lambda _, x: x - (x - x.max("c")).sum("c"), tile).min("c")
    assert barriers(bench) == ["barrier"] * 3
    with Bench("gfx950", waves=4) as bench:
        rows = bench.rows(128, 128)
        convert_layout(Tile.full(rows, 1, f32), rows.renamed({"r": "c", "c": "r"}))
    assert bench.builder.kernel.shared_bytes == 16384


def test_an_exchange_that_follows_itself_costs_one_barrier(arch):
    with Bench(arch, waves=4) as bench:
        layout = bench.rows(1, 256, width=1)
        data = bench.data(layout.shape, np.int32)

        def step(count, tile):
            return branch(count != 1, lambda: count - tile + tile.max("c"), lambda: tile)

        def steps_while(state):
            return state[0] + 1, loop(state[0], step, state[1])

        start = (lang.block_id(), bench.tile(data, "rc", layout))
        _, tile = lang.while_loop(lambda state: state[0] < 5, steps_while, start)
        for count in (0, 0, 0, 2, 0, 2, 3):
            data = count - data + data.max()
        bench.expect(tile, data, "rc")
    assert barriers(bench) == ["barrier"]


def sum_in_a_team(arch, *, checked):
    with Bench(arch, waves=4, idle_waves=1) as bench:

        def consume():
            total = Tile.coordinates(bench.rows(1, 1024), "c").sum("c")
            if checked:
                bench.expect(total, np.int32([1023 * 512]), "r")

        tracer().team = bench.threads
        lang.when(thread_id() < bench.threads, consume)
    return bench


def test_only_the_team_meets_at_an_exchange():
    assert barriers(sum_in_a_team("sm90", checked=False)) == ["team_barrier"]


@pytest.mark.parametrize("arch", ["sm90"])
def test_a_team_reduces_without_the_other_waves(arch):
    sum_in_a_team(arch, checked=True)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_a_reduction_within_a_wave_takes_no_trip_through_the_lds(arch):
    with Bench(arch, waves=1) as bench:
        for columns in (8, 32, 256):
            layout = bench.rows(8, columns, width=1)
            total = bench.tile(bench.data(layout.shape, np.float32), "rc", layout).sum("c")
            store(bench.base + thread_id() * 4 + columns * 1024, total.chunks[0][0])
    listing = rocke.compile_kernel(bench.builder.kernel, arch).assembly()
    assert "v_add_f32_dpp" in listing
    assert "ds_" not in listing.replace("lds_", "")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_within_a_wave_takes_no_trip_through_the_lds(arch, reverse):
    """Each size of group, between two registers; then lanes in reverse order."""
    with Bench(arch, waves=1) as bench:
        lanes, turn = bench.lanes, -1 if reverse else 1
        layouts = [
            Layout({"r": lanes // n, "c": 4 * n}, (Point(c=1), Point(c=2 * n)), own, ())
            for n in (2, 4, 8, 16, 32, 64)[: lanes.bit_length() - 1]
            for own in [steps("c", 2, 2 * n) + steps("r", 1, lanes // n)]
        ]
        across = 16 if arch == "gfx942" else lanes
        backwards = steps("c", 2, 2 * across)[::-1] + steps("r", 1, lanes // across)
        shape = {"r": lanes // across, "c": 4 * across}
        for layout in *layouts, Layout(shape, (Point(c=1), Point(c=2 * across)), backwards, ()):
            data = bench.data(layout.shape, np.int32)
            got = scan(bench.tile(data, "rc", layout), operator.add, over="c", reverse=reverse)
            bench.expect(got, data[:, ::turn].cumsum(1, np.int32)[:, ::turn], "rc")
    assert "bpermute" not in rocke.compile_kernel(bench.builder.kernel, arch).assembly()


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_a_top_k_within_a_wave_takes_no_trip_through_the_lds(arch):
    with Bench(arch, waves=1) as bench:
        layout = bench.rows(1, 4 * bench.lanes)
        data = bench.data(layout.shape, np.float16, specials=True)
        _, places = top_k(bench.tile(data, "rc", layout), 8, over="c")
        bench.expect(places, stable_order(data, 1, True)[:, :8], "rc")
    assert "bpermute" not in rocke.compile_kernel(bench.builder.kernel, arch).assembly()


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_a_reduction_that_half_a_wave_skips_is_reported(arch):
    with pytest.raises(KernelFault, match="reduction"), Bench(arch, waves=1) as bench:
        layout = bench.rows(1, bench.lanes, width=1)
        tile = bench.tile(bench.data(layout.shape, np.float32), "rc", layout)
        lang.when(
            thread_id() < bench.lanes // 2,
            lambda: bench.expect(tile.sum("c"), np.zeros(1, "f"), "r"),
        )


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_a_reduction_that_only_a_branch_uses_stays_outside_it(arch):
    target = rocke.get_target(arch)
    with KernelBuilder("sunk", threads=target.wave_size, target=target) as builder:
        x = builder.parameter("x", global_ptr)
        layout = Layout({"c": target.wave_size}, (), steps("c", 1, target.wave_size), ())
        total = Tile(layout, (vector([load(x + thread_id() * 4, i32)]),)).sum("c")
        lang.when(thread_id() == 0, lambda: store(x, total.chunks[0][0]))
    data = np.arange(target.wave_size, dtype=np.int32)
    wanted = data.sum()
    rocke.compile_kernel(builder.kernel, arch).launch(1, data)
    assert data[0] == wanted


def test_operators_and_functions_broadcast_from_either_side():
    with Bench("gfx1201", waves=2) as bench:
        layout = bench.layout({"r": 8, "c": 48}, mixed=False)
        a, b = bench.data({"r": 8}, np.int32), bench.data({"c": 48}, np.int32) % 5 + 1
        x, y = bench.tile(a, "r", layout.onto("r")), bench.tile(b, "c", layout.onto("c"))
        seven, a = lang.const(7, i32), a[:, None]
        got = (x // y ^ x << y) + seven % y - (seven // y >> 1) * abs(x) + (np.int32(2) - y)
        bench.expect(got, (a // b ^ a << b) + 7 % b - (7 // b >> 1) * abs(a) + (2 - b), "rc")
        bench.expect(where(x < y, seven, maximum(0, y)), np.where(a < b, 7, b), "rc")
        low, high = lang.elementwise(lambda p, q: (p - q, p + q))(x, y)
        bench.expect(low * high + x**2, 2 * a * a - b * b, "rc")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum("z"), "no axis 'z'"),
        (lambda x: x.sum(("c", "c")), "names an axis twice"),
        (lambda x: sort(x, over="c"), "power of two along 'c', not 96"),
        (lambda x: top_k(x, 3, over="c"), "power of two of at most 96"),
        (lambda x: top_k(x, 128, over="c"), "power of two of at most 96"),
        (lambda x: reduce((x, x), lambda a, b: a[0], over="c"), "must give what it takes"),
        (lambda x: convert_layout(x, x.layout.onto("r")), "does not fit"),
        (lambda x: x + Tile.full(Bench("gfx950", 1, 2).layout(x.layout.shape), 1, f32), "convert_"),
        (
            lambda x: lang.exp2(*wait(shared_memory(4096).fill(x, dense(x.layout.shape, "c")))),
            r"shared memory.*read\(layout\)",
        ),
        (
            lambda x: (x.sum("r"), shared_memory(lang.current_target().shared_bytes)),
            "LDS budget .* for this exchange",
        ),
    ],
)
def test_mistakes_name_their_line_and_cause(mistake, message):
    layout = Layout({"r": 4, "c": 96}, (), (*steps("c", 1, 32), Point(r=1)), [Point(r=2)])
    with pytest.raises(IRError, match=f"test_exchange.py.*{message}"), Bench("gfx950", waves=2):
        mistake(Tile.full(layout, 1, f32))
