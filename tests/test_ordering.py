"""A workgroup's accesses to global memory take effect in the order in which they are written."""

import re

import numpy as np
import pytest
from attrs import evolve

import rocke
from rocke import lang
from rocke.ir import f16, f32, global_ptr, i32
from rocke.lang import KernelBuilder, block_id, load, loop, store, thread_id, wave_id, when
from rocke.layout import Layout, Point, steps
from rocke.tile import (
    Mma,
    Schedule,
    Stream,
    TensorView,
    Tile,
    coalesced,
    dense,
    load_tile,
    pipeline,
    reduce,
    shared_memory,
    store_coalesced,
    store_tile,
    tile_loader,
    wait,
)
from rocke_emulator import KernelFault
from rocke_family_gemm import matmul

SHAPE = {"row": 16, "col": 16}


def build(arch, body, pointers=1, waves=4):
    target = rocke.get_target(arch)
    with KernelBuilder("test", threads=waves * target.wave_size, target=target) as builder:
        body(*(builder.parameter(f"p{index}", global_ptr) for index in range(pointers)))
    return builder.kernel


def run(arch, body, *arrays, waves=4):
    rocke.compile_kernel(build(arch, body, len(arrays), waves), arch).launch(1, *arrays)


def matrix(pointer, rows=16, **options):
    return TensorView(pointer, f32, {"row": rows, "col": 16}, {"row": 16, "col": 1}, **options)


def numbers(rows=16):
    return np.arange(rows * 16, dtype=np.float32).reshape(rows, 16)


def spread(fastest="col", *, copies=False):
    """Over all the threads, with `fastest` along the lanes; or with copies, whole in every wave."""
    lanes = lang.current_target().wave_size.bit_length() - 1
    bases = steps(fastest, 1, 16) + steps("row" if fastest == "col" else "col", 1, 16)
    waves = (Point(), Point()) if copies else bases[lanes : lanes + 2]
    return Layout(
        SHAPE, [basis for basis in bases[lanes:] if basis not in waves], bases[:lanes], waves
    )


def barriers(kernel):
    """For each, the number of loops round it."""

    def within(ops, depth):
        for op in ops:
            if op.name == "barrier":
                yield depth
            for region in op.regions:
                yield from within(region.ops, depth + (op.name == "for"))

    return list(within(kernel.ops, 0))


@pytest.mark.parametrize("near", [False, True])
def test_every_wave_keeps_the_old_values_of_an_operand_that_is_stored_over(arch, near):
    atom = next(atom for atom in rocke.get_target(arch).mma_atoms if atom.dtype == f16)
    s, a = np.random.default_rng(0).integers(-4, 5, (2, 128, 32)).astype(np.float16)
    s, out = s[:32], np.zeros((128, 32), np.float32)
    old = s.copy()

    def body(*pointers):
        mma = Mma(atom, {"m": 128, "n": 32, "k": 32}, {"m": 4}, over="k", along="n")
        s, a, c = (
            TensorView(pointer, dtype, {outer: None, inner: 32}, {outer: 32, inner: 1}, near=near)
            for pointer, dtype, (outer, inner) in zip(
                pointers, (f16, f16, f32), ("nk", "mk", "mn"), strict=True
            )
        )
        x = load_tile(s, mma.operand("n"))
        store_tile(s, x + 1)
        store_tile(c, mma.contract(load_tile(a, mma.operand("m")), x, plus=mma.zeros()))

    run(arch, body, s, a, out)
    np.testing.assert_array_equal(s, old + 1)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ old.T)


def transposes_in_place(x, y):
    turned = TensorView(y, f32, SHAPE, {"row": 1, "col": 16})
    store_tile(turned, load_tile(matrix(x), spread()))


def reads_back_in_another_layout(x, y):
    store_tile(matrix(y), load_tile(matrix(y), spread()) + 1)
    store_tile(matrix(x), load_tile(matrix(x), spread("row")) * 2)


def overwrites_in_another_layout(x, _):
    store_tile(matrix(x), Tile.full(spread(), 1, f32))
    store_tile(matrix(x).limit(row=5), Tile.full(spread("row"), 2, f32))


def shifts_rows(x, y):
    store_tile(matrix(y), load_tile(matrix(x).at(row=5), spread()))


def shifts_the_pointer(x, _):
    store_tile(matrix(x, 11), load_tile(matrix(x + 5 * 64, 11), spread()))


def counts_in_a_loop(x, y):
    def step(_, state):
        store_tile(matrix(y), load_tile(matrix(y), spread(copies=True)) + 1)

    loop(block_id() + 3, step, None)


def slides_a_store(x, _):
    def step(index, state):
        store_tile(matrix(x).at(row=index * 5), Tile.full(spread(), index.to(f32), f32))

    loop(block_id() + 3, step, None)


def carries_the_pointer(x, _):
    def step(index, pointer):
        store_tile(matrix(pointer, 8), Tile.full(spread(), index.to(f32), f32))
        return pointer + 4 * 64

    loop(block_id() + 3, step, x)


def stores_under_a_branch(x, y):
    tile = load_tile(matrix(x), spread(copies=True))
    when(wave_id() == 0, lambda: store_tile(matrix(y), tile + 1))


def loads_late(x, _):
    registers = tile_loader(matrix(x), spread("row"))
    store_tile(matrix(x), Tile.full(spread(), 3, f32))
    count = len(spread().elements)
    store_tile(matrix(x), Tile(spread("row"), (registers(range(count)),)) + 1)


def reads_one_element(x, _):
    store_tile(matrix(x), load_tile(matrix(x), spread()) + 1)
    store_tile(matrix(x), load_tile(matrix(x), spread()) - load(x + 255 * 4, f32))


def meets_by_hand(x, _):
    own, other = (x + (thread_id() ^ flip) * 4 for flip in (0, 96))
    store(own, -load(own, f32))
    lang.barrier()
    value = load(other, f32)
    lang.barrier()
    store(own, value)


ROWS = np.indices((16, 16))[0]
PROGRAMS = {
    transposes_in_place: lambda x: x.T,
    reads_back_in_another_layout: lambda x: (x + 1) * 2,
    overwrites_in_another_layout: lambda x: 1 + (ROWS < 5),
    shifts_rows: lambda x: np.pad(x[5:], [(0, 5), (0, 0)]),
    shifts_the_pointer: lambda x: np.concatenate([x[5:], x[11:]]),
    counts_in_a_loop: lambda x: x + 3,
    slides_a_store: lambda x: np.minimum(ROWS // 5, 2),
    carries_the_pointer: lambda x: np.minimum(ROWS // 4, 2),
    stores_under_a_branch: lambda x: x + 1,
    loads_late: lambda x: np.full_like(x, 4),
    reads_one_element: lambda x: x - 255,
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])
@pytest.mark.parametrize("parameters", [1, 2])
def test_a_kernel_works_in_place(arch, program, parameters):
    x = numbers()
    run(arch, lambda *pointers: program(pointers[0], pointers[-1]), *[x] * parameters)
    np.testing.assert_array_equal(x, PROGRAMS[program](numbers()))


def test_a_barrier_orders_single_threads_accesses(arch):
    x = numbers().ravel()[: 4 * rocke.get_target(arch).wave_size]
    expected = -x[np.arange(len(x)) ^ 96]
    run(arch, lambda x: meets_by_hand(x, x), x)
    np.testing.assert_array_equal(x, expected)


def test_a_barrier_at_the_top_of_a_loop_waits_for_the_last_iterations_stores(arch):
    count = 4 * rocke.get_target(arch).wave_size
    x = np.arange(count, dtype=np.int32)

    def body(pointer):
        def step(*_):
            lang.barrier()
            value = load(pointer + (thread_id() ^ 96) * 4, i32)
            lang.barrier()
            store(pointer + thread_id() * 4, value + 1)

        loop(block_id() + 3, step, None)

    run(arch, body, x)
    np.testing.assert_array_equal(x, (np.arange(count) ^ 96) + 3)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250", "sm90"])
def test_a_copy_in_flight_is_not_stored_over(arch):
    x, out = numbers(64), numbers(64)

    def body(*pointers):
        source, result = (matrix(pointer, 64, width=4, near=True) for pointer in pointers)
        shape = {"row": 64, "col": 16}
        pending = shared_memory(4096).copy(source, dense(shape, "col"))
        store_tile(source, Tile.full(coalesced(shape, evolve(source, width=1)), 0, f32))
        store_tile(result, -wait(pending)[0].read(coalesced(shape, result)))

    run(arch, body, x, out)
    assert not x.any()
    np.testing.assert_array_equal(out, -numbers(64))


def test_halves_that_play_ping_pong_are_ordered_too(amd):
    x, total, shape = numbers(128), numbers(32), {"row": 32, "col": 16}

    def body(*pointers):
        source, sums = matrix(pointers[0], 128), matrix(pointers[1], 32)
        across, down = coalesced(shape, sums), coalesced(shape, evolve(sums, fastest="row"))

        def consume(state, tiles, start):
            store_tile(sums, load_tile(sums, across) + tiles[0].read(across))
            store_tile(sums, load_tile(sums, down) + 1)

        streams, memory = [Stream(source, shape, across)], shared_memory(4096)
        pipeline(streams, consume, None, memory, over="row", schedule=Schedule(pingpong=True))

    run(amd, body, x, total, waves=8)
    np.testing.assert_array_equal(total, numbers(32) + x.reshape(4, 32, 16).sum(0) + 4)


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_numpy(seed):
    """Each statement is `x[to:] = x[start:] + 1` for one tile, and may move as a loop counts."""
    random = np.random.default_rng(seed)
    arch = ("gfx942", "gfx1151", "gfx1250")[seed % 3]

    def statement():
        start, to, pace = map(int, random.choice([0, 0, 16, 16, 5], 3))
        return start, to, pace, str(random.choice(["row", "col", "col"])), random.random() < 0.2

    loops = [[statement() for _ in range(random.integers(1, 3))] for _ in range(3)]
    x, expected = numbers(64), numbers(64)

    def body(pointer):
        view = matrix(pointer, 64, near=bool(seed % 2))
        for statements in loops:

            def step(index, _, statements=statements):
                for start, to, pace, fastest, copies in statements:
                    tile = load_tile(
                        view.at(row=index * pace + start), spread(fastest, copies=copies)
                    )
                    store_tile(view.at(row=index * pace).at(row=to), tile + 1)

            loop(block_id() + 2, step, None)

    run(arch, body, x)
    for statements in loops:
        for index in range(2):
            for start, to, pace, *_ in statements:
                expected[index * pace + to :][:16] = expected[index * pace + start :][:16] + 1
    np.testing.assert_array_equal(x, expected)


def test_threads_that_keep_to_their_own_elements_need_no_barrier():
    def body(x, y, bias):
        def step(index, _):
            source, result = (matrix(p, None).at(row=block_id() * 64 + index * 16) for p in (x, y))
            row = TensorView(bias, f32, {"col": 16}, {"col": 1})
            tile = load_tile(source, spread()) + load_tile(result, spread())
            store_tile(result, tile + load_tile(row, coalesced({"col": 16}, row)).chunks[0][0])

        loop(load(bias, i32), step, None)

    assert barriers(build("gfx950", body, 3, waves=4)) == []


def test_a_barrier_stays_outside_a_loop_that_only_follows_the_access():
    def body(x):
        tile = load_tile(matrix(x), spread("row")).map(lambda chunk: chunk[0] + chunk)
        constant = Tile(spread(), tile.chunks)
        loop(block_id(), lambda i, _: store_tile(matrix(x, None).at(row=i * 16), constant), None)

    assert barriers(build("gfx950", body)) == [0]


@pytest.mark.parametrize("promised", [False, True])
def test_a_promise_that_nothing_races_spares_the_barrier(promised):
    promise = lang.race_free if promised else lambda pointer: pointer

    def in_a_loop(x):
        def step(index, _):
            view = matrix(promise(x), None).at(row=index * 5).limit(row=5)
            store_tile(view, Tile.full(spread(), 0, f32))

        loop(block_id(), step, None)

    def in_a_workspace(x):
        for part, fastest in enumerate(SHAPE):
            store_tile(matrix(promise(x) + part * 1024), Tile.full(spread(fastest), 0, f32))

    assert barriers(build("gfx950", in_a_loop)) == ([] if promised else [1])
    assert barriers(build("gfx950", in_a_workspace)) == ([] if promised else [0])


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_the_barrier_of_a_trip_through_shared_memory_serves_for_both(arch, emulation):
    def body(x):
        tile = load_tile(matrix(x), spread("row", copies=True))
        store_coalesced(matrix(x), tile + 1, shared_memory(1024))

    x = numbers()
    run(arch, body, x)
    np.testing.assert_array_equal(x, numbers() + 1)
    assert emulation.counters["barrier"] == 4  # one in each wave


@pytest.mark.parametrize("arch", ["gfx950", "gfx1151", "gfx1250"])
def test_the_checker_misses_no_barrier_that_is_taken_out(arch):
    kernel = build(arch, lambda x: transposes_in_place(x, x))
    bare = evolve(kernel, ops=tuple(op for op in kernel.ops if op.name != "barrier"))
    with pytest.raises(KernelFault, match=r"test_ordering\.py") as fault:
        rocke.compile_kernel(bare, arch).launch(1, numbers())
    assert fault.value.kind == "global_race"


def test_on_sm90_the_barrier_stands_between_the_load_and_the_store():
    kernel = build("sm90", lambda x: transposes_in_place(x, x))
    ptx = rocke.compile_kernel(kernel, "sm90").assembly()
    found = re.findall(r"ld\.global|st\.global|bar\.sync|membar|fence", ptx)
    assert list(dict.fromkeys(found)) == ["ld.global", "bar.sync", "st.global"]
    assert found.index("bar.sync") == found.count("ld.global")


def test_a_branch_on_a_uniform_load_takes_a_barrier(arch):
    def body(x, count):
        when(lang.load_uniform(count) > 0, lambda: transposes_in_place(x, x))

    run(arch, body, x := numbers(), np.int32([1]))
    np.testing.assert_array_equal(x, numbers().T)


def test_tiles_that_need_a_barrier_under_a_divergent_branch_are_refused():
    def body(x):
        when(thread_id() != 999, lambda: transposes_in_place(x, x))

    with pytest.raises(rocke.IRError, match=r"test_ordering\.py.*no barrier can go under a branch"):
        build("gfx950", body)
    assert barriers(build("gfx950", lambda x: body(lang.race_free(x)))) == []


@pytest.mark.parametrize("threads", [8, 64])
@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_a_barrier_under_a_divergent_branch_is_reported(arch, threads):
    def body(x):
        when(thread_id() < threads, lang.barrier)
        store(x + thread_id() * 4, thread_id())

    with pytest.raises(KernelFault, match="barrier") as fault:
        run(arch, body, numbers())
    assert fault.value.kind == "divergence"


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_a_reduction_under_a_divergent_branch_is_reported(arch):
    def body(x):
        tile = load_tile(matrix(x), spread())

        def center():
            store_tile(matrix(x), tile - reduce(tile, lang.maximum, over="col"))

        when(thread_id() < 8, center)

    with pytest.raises(KernelFault, match=r"(?s)reduction.*test_ordering\.py") as fault:
        run(arch, body, numbers())
    assert fault.value.kind == "divergence"


@pytest.mark.parametrize("epilogue", ["default", "cshuffle"])
@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_a_residual_that_is_the_result_is_added_once_when_waves_share_k(arch, epilogue):
    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 128, 128)).astype(np.float16)
    a, c = a[:16], c[:16]
    expected = a.astype(np.float32) @ b + c
    spec = {"tile_m": 16, "tile_n": 32, "tile_k": 128, "warp_m": 1, "warp_n": 1, "warp_k": 4}
    matmul(a, b, residual=c, out=c, arch=arch, spec={**spec, "epilogue": epilogue})
    np.testing.assert_array_equal(c, expected)
