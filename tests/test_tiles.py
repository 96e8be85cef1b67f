"""The language and the tile helpers, in small kernels against NumPy."""

import operator
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from attrs import evolve

import rocke
from rocke import lang
from rocke.ir import Vector, bf16, f16, f32, f64, global_ptr, i8, i32, i64
from rocke.lang import KernelBuilder, load, maximum, store, thread_id, where
from rocke.plugin import scalar_type
from rocke.tile import (
    Mma,
    TensorView,
    Tile,
    coalesced,
    dense,
    load_tile,
    reduce,
    reduce_across_waves,
    relayout,
    shared_memory,
    store_tile,
    wait,
)

RANDOM = np.random.default_rng(0)


def run(arch, body, *arrays, threads=None):
    target = rocke.get_target(arch)
    with KernelBuilder("test", threads=threads or 2 * target.wave_size, target=target) as builder:
        body(*(builder.parameter(f"p{index}", global_ptr) for index in range(len(arrays))))
    rocke.compile_kernel(builder.kernel, arch).launch(1, *arrays)


def view(base, array, axes, **options):
    strides = (stride // array.itemsize for stride in array.strides)
    extents, strides = (dict(zip(axes, x, strict=True)) for x in (array.shape, strides))
    return TensorView(base, scalar_type(array.dtype), extents, strides, **options)


def integers(*shape, dtype=np.float32):
    return RANDOM.integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "ours", "numpys"),
    [
        (np.int32, lambda a, b: a // b * 100 + a % b, None),
        (np.int64, lambda a, b: (a << 33) // b - 7 % b + abs(a), None),
        (
            np.int32,
            lambda a, b: where(a < b, ~a, a.to(i8).to(i32)),
            lambda a, b: np.where(a < b, ~a, a),
        ),
        (np.float32, lambda a, b: -a / b + abs(a) * 0.5, None),
        (np.float64, lambda a, b: a / b - 1, None),
        (np.float32, lambda a, b: lang.sqrt(b * b) + lang.exp2(a), lambda a, b: abs(b) + 2**a),
        (np.float16, lambda a, b: lang.fma(a, b, maximum(a, 0)), lambda a, b: a * b + a * (a > 0)),
        (np.float32, lambda a, b: (a / b).to(i64).to(f64).to(f32), lambda a, b: np.trunc(a / b)),
        (np.float16, lambda a, b: a.to(bf16).to(f16) + (a > b).to(f16), lambda a, b: a + (a > b)),
        (
            np.float16,
            lambda a, b: lang.read_lane(a, lang.lane_id() ^ 31),
            lambda a, b: a[np.arange(64) ^ 31],
        ),
        (
            np.int64,
            lambda a, b: lang.read_lane(a, lang.lane_id() | 5),
            lambda a, b: a[np.arange(64) | 5],
        ),
    ],
)
def test_operators_agree_with_numpy(arch, dtype, ours, numpys):
    a, b = integers(64, dtype=dtype), (integers(64, dtype=int) | 1).astype(dtype)
    out, type = np.zeros_like(a), scalar_type(dtype)

    def body(*pointers):
        first, second, result = (pointer + thread_id() * type.bytes for pointer in pointers)
        store(result, ours(load(first, type), load(second, type)))

    run(arch, body, a, b, out, threads=64)
    np.testing.assert_array_equal(out, (numpys or ours)(a, b))


@pytest.mark.parametrize("name", ["exp2", "log2"])
def test_approximate_functions_are_good_to_22_bits(arch, name):
    x = np.linspace(2, 60, 64, dtype=np.float32)
    expected = getattr(np, name)(x.astype(np.float64))

    def body(pointer):
        address = pointer + thread_id() * 4
        store(address, getattr(lang, name)(load(address, f32)))

    run(arch, body, x, threads=64)
    np.testing.assert_allclose(x, expected, rtol=2**-22)


SOURCE = integers(6, 5, 8)
PAGES = np.array([4, 0, 99, 4, -1, 2], np.int32)
PAGED = np.concatenate([SOURCE[p] if 0 <= p < 6 else 0 * SOURCE[0] for p in PAGES])


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda v, _: v.select(a=2).at(r=1), SOURCE[2, 1:]),
        (lambda v, _: v.select(a=1).limit(c=4), SOURCE[1, :, :4]),
        (
            lambda v, _: v.select(a=1).pad("r", 2, 1).pad("c", 3),
            np.pad(SOURCE[1], [(2, 1), (3, 0)]),
        ),
        (lambda v, _: v.merge("a", "r", into="r").at(r=3), SOURCE.reshape(30, 8)[3:]),
        (lambda v, _: v.merge("r", "a", into="r"), SOURCE.swapaxes(0, 1).reshape(30, 8)),
        (lambda v, _: v.select(a=0, r=3).unmerge("c", r=2, c=4), SOURCE[0, 3].reshape(2, 4)),
        (lambda v, _: v.unmerge("a", a=2, b=3).select(a=1, b=2), SOURCE[5]),
        (lambda v, table: v.indirect("a", table, 6).merge("a", "r", into="r"), PAGED),
        (lambda v, table: v.indirect("a", table, 6, near=True).merge("a", "r", into="r"), PAGED),
        (lambda v, _: v.at(a=8, r=8).merge("a", "r", into="r"), 0 * SOURCE[0]),
        (lambda v, _: v.select(a=0).when(lang.block_id() > 0), 0 * SOURCE[0]),
    ],
)
def test_a_view_shows_what_numpy_would_and_zeros_beyond(arch, transform, expected):
    out = np.full((32, 16), np.nan, np.float32)

    def body(source, table, result):
        seen = transform(view(source, SOURCE, "arc", width=4, near=True), table)
        store_tile(view(result, out, "rc"), load_tile(seen, coalesced({"r": 32, "c": 16}, seen)))

    run(arch, body, SOURCE, PAGES, out)
    padding = [(0, whole - part) for whole, part in zip(out.shape, expected.shape, strict=True)]
    np.testing.assert_array_equal(out, np.pad(expected, padding))


def test_a_store_through_a_table_scatters(arch):
    rows, out, order = integers(4, 8), np.zeros((6, 8), np.float32), np.int32([5, 0, 7, 2])

    def body(source, table, result):
        source = view(source, rows, "rc")
        tile = load_tile(source, coalesced({"r": 8, "c": 8}, source))
        store_tile(view(result, out, "rc").indirect("r", table, 4), tile)

    run(arch, body, rows, order, out)
    np.testing.assert_array_equal(out, [rows[1], [0] * 8, rows[3], [0] * 8, [0] * 8, rows[0]])


@pytest.mark.parametrize("padding", [0, 1, 2, 8])
def test_a_padded_shared_tile_is_read_as_it_was_written(arch, padding):
    source, out = integers(24, 32, dtype=np.float16), np.zeros((32, 24), np.float16).T
    shape = {"r": 24, "c": 32}

    def body(first, second):
        rows = view(first, source, "rc", fastest="c", width=8, near=True)
        columns = view(second, out, "rc", fastest="r", width=8, near=True)
        layout, tile = dense(shape, "c", padding=padding), load_tile(rows, coalesced(shape, rows))
        (stored,) = wait(shared_memory(layout.size * 2).fill(tile, layout))
        store_tile(columns, stored.read(coalesced(shape, columns)))

    run(arch, body, source, out)
    np.testing.assert_array_equal(out, source)


@pytest.mark.parametrize("axis", "rc")
@pytest.mark.parametrize(("combine", "numpys"), [(operator.add, np.sum), (maximum, np.max)])
def test_a_reduction_is_spread_back_over_its_axis(arch, axis, combine, numpys):
    source, shape = integers(48, 32), {"r": 48, "c": 32}
    out = np.zeros_like(source)

    def body(first, second):
        rows = view(first, source, "rc", fastest="c", width=4)
        tile = load_tile(rows, coalesced(shape, rows))
        if axis == "c":
            reduced = reduce(tile, combine, over=axis)
        else:
            reduced, _ = reduce_across_waves(tile, combine, shared_memory(1024), over=axis)
        position = Tile.coordinates(tile.layout, axis).to(f32)
        store_tile(
            view(second, out, "rc"), 100 * (tile - reduced) + position * (-tile != 3).to(f32)
        )

    run(arch, body, source, out)
    index = "rc".index(axis)
    expected = 100 * (source - numpys(source, index, keepdims=True)) + np.indices(out.shape)[
        index
    ] * (source != -3)
    np.testing.assert_array_equal(out, expected)


def test_products_chain_over_named_axes(arch):
    q, k, v = (integers(64, 32, dtype=ml_dtypes.bfloat16) // 4 for _ in range(3))
    q, k, v = (x.astype(ml_dtypes.bfloat16) for x in (q, k, v))
    out = np.zeros((64, 32), np.float32)
    atom = [atom for atom in rocke.get_target(arch).mma_atoms if atom.dtype == bf16][-1]
    extents = {"q": 64, "k": 64, "d": 32}

    def body(*pointers):
        scores = Mma(atom, extents, {"q": 2}, over="d", along="k")
        mixed = Mma(atom, extents, {"q": 2}, over="k", along="d")
        queries = load_tile(view(pointers[0], q, "qd"), scores.operand("q"))
        keys = load_tile(view(pointers[1], k, "kd"), scores.operand("k"))
        values = load_tile(view(pointers[2], v, "kd"), mixed.operand("d"))
        weights = scores.contract(keys, queries, plus=scores.zeros()).to(bf16)
        weights, _ = relayout(weights, mixed.operand("q"), shared_memory(8192))
        store_tile(view(pointers[3], out, "qd"), mixed.contract(weights, values, mixed.zeros()))

    run(arch, body, q, k, v, out)
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    np.testing.assert_array_equal(out, q @ k.T @ v)


@pytest.mark.parametrize("copy", [False, True])
def test_a_launch_changes_only_what_its_kernel_writes(copy):
    with KernelBuilder("row", threads=64) as builder:
        rows, row = builder.parameter("rows", global_ptr), builder.parameter("row", i32)
        store(rows + (row * 64 + thread_id()) * 4, row)
    kernel, rows = rocke.compile_kernel(builder.kernel), np.zeros((400, 64), np.int32)

    def write(row):
        with rocke.emulate(check=True, copy=copy):
            kernel.launch(1, rows, row)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(400)))
    assert (np.arange(400) == rows.T).all()
    rows[:], rows.flags.writeable = 0, False
    with pytest.raises(rocke.LaunchError, match="read-only"):
        write(1)


def test_an_inner_emulation_keeps_the_checker_on_and_reports_outwards(emulation):
    def body(pointer):
        store(pointer, thread_id() * 0)

    with rocke.emulate(check=False, copy=True) as inner:
        run("gfx950", body, np.ones(1, np.int32))
    assert inner.check
    assert emulation.counters["workgroups"] == inner.counters["workgroups"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, SOURCE), r"takes \(p, n\), not 1 values"),
        ((1, 5, 5), "p is a pointer"),
        ((1, SOURCE, 2**31), "n is an i32, which cannot hold 2147483648"),
        ((1, SOURCE, 1.5), "cannot hold 1.5"),
        ((-1, SOURCE, 1), "a grid is"),
        ((2**27, SOURCE, 1), "> 67108863 workgroups"),
    ],
)
def test_a_launch_that_does_not_fit_the_kernel_is_refused(arguments, message):
    with KernelBuilder("k", threads=64) as builder:
        store(builder.parameter("p", global_ptr), builder.parameter("n", i32))
    with pytest.raises(rocke.ArgumentError, match=message):
        rocke.compile_kernel(builder.kernel).launch(*arguments)


def test_a_read_stays_before_the_barrier_that_frees_its_tile(arch):
    """Its only use is in a later block, which LLVM likes to move a read to."""
    first, second = RANDOM.standard_normal((2, 16, 64)).astype(np.float32)
    result, shape = np.zeros_like(first), {"row": 16, "col": 64}

    def body(*pointers):
        x, y, out = (view(pointer, first, shape) for pointer in pointers)
        stored, held = dense(shape, "col"), coalesced(shape, x)
        (tile,) = wait(shared_memory(first.nbytes).fill(load_tile(x, held), stored))
        kept = tile.read(
            evolve(held, wave=held.register[:1], register=(*held.wave, *held.register[1:]))
        )
        slot, staged = tile.release(), load_tile(y, held)
        lang.emit("barrier")
        lang.when(lang.block_id() == 0, lambda: store_tile(out, kept))
        store_tile(y, wait(slot.fill(staged, stored))[0].read(held))

    run(arch, body, first, second, result)
    np.testing.assert_array_equal(result, first)


@pytest.mark.parametrize("constant", [2.0, 0.5, -1.0])
def test_vectors_of_bf16_take_small_constants(arch, constant):
    x = np.arange(128 * 4).reshape(2, -1).astype(ml_dtypes.bfloat16)
    expected = (x + x.dtype.type(constant)) * x.dtype.type(constant)

    def body(pointer):
        at = pointer + thread_id() * 16
        store(at, (load(at, Vector(bf16, 8)) + constant) * constant)

    run(arch, body, x, threads=64)
    np.testing.assert_array_equal(x, expected)


def test_a_tile_that_reaches_too_far_to_be_near_is_refused():
    def body(pointer, rows):
        x = TensorView(pointer, f32, {"r": rows, "c": 64}, {"r": 2**28, "c": 1}, near=True)
        store_tile(x, Tile.full(coalesced({"r": 4, "c": 64}, x), 1, f32))

    row = np.zeros(64, np.float32)
    run("gfx950", lambda pointer: body(pointer, 1), row)
    assert row.all()
    with pytest.raises(rocke.IRError, match="reaches 3221225728 bytes > the 2147483632"):
        run("gfx950", lambda pointer: body(pointer, None), row)
