"""One kernel body under uniform waves, ping-pong and warp specialisation; schedulers; mistakes."""

import itertools

import numpy as np
import pytest

import rocke
from rocke._runtime._interop import convert
from rocke._runtime._launch import MapArgument, Step, run
from rocke.ir import f16, global_ptr, i32, tensor_map_ptr
from rocke.lang import KernelBuilder, block_id, const, load, loop, maximum, store, when, while_loop
from rocke.layout import Layout, steps
from rocke.tile import (
    GatheredView,
    Load,
    MappedView,
    Pipeline,
    SplitK,
    Store,
    TensorView,
    Tile,
    TileScheduler,
    coalesced,
    convert_layout,
    each_index,
    load_tile,
    reduce,
)

ROWS, COLUMNS, WORK_TILES, WORKGROUPS = 64, 32, 3, 2
SHAPE, STRIDES = {"row": ROWS, "col": COLUMNS}, {"row": COLUMNS, "col": 1}


def by_rows(target):
    """Each of eight waves holds eight whole rows, as a TMA store needs."""
    inner, lanes = steps("col", 4, COLUMNS) + steps("row", 1, 8), target.wave_size.bit_length() - 1
    return Layout(SHAPE, steps("col", 1, 4) + inner[lanes:], inner[:lanes], steps("row", 8, ROWS))


def plan_for(target, *, mapped, pingpong):
    layout, promises = by_rows(target), {"width": 4, "near": True}
    of_gathered = {"route": "registers", "stages": 1} if mapped and pingpong else {}
    loads = {
        "held": Load(target, SHAPE, i32, layout, **promises, mapped=mapped, stages=1),
        "x": Load(target, SHAPE, i32, layout, **promises, mapped=mapped, stages=3),
        "gathered": Load(target, SHAPE, i32, layout, **promises, **of_gathered),
        "scale": Load(target, {"row": 1, "col": COLUMNS}, i32, of_scale(layout), stages=2),
    }
    stores = {"out": Store(layout, i32, mapped=mapped)}
    return Pipeline(target, 8 * target.wave_size, loads, stores, pingpong=pingpong)


def of_scale(layout):
    own = layout.onto(["col"])
    return Layout({"row": 1, "col": COLUMNS}, own.register, own.lane, own.wave)


def build(target, plan):
    """Work tile t repeats a recurrence t times, and then takes only the first step of another."""
    layout, columns = by_rows(target), by_rows(target).onto(["col"])
    with KernelBuilder("recurrence", threads=plan.threads, target=target) as builder:
        names = ("x", "scale", "order", "lengths", "out")
        at = {name: builder.parameter(name, global_ptr) for name in names}
        rows, first_phase = builder.parameter("rows", i32), builder.parameter("first_phase", i32)

        def view(name, count):
            mapped = None
            if name in plan.boxes:
                origin = dict.fromkeys(("col", "row", "plane"), 0)
                mapped = MappedView(builder.parameter(f"map_{name}", tensor_map_ptr), origin)
            extents = {"row": count, "col": COLUMNS}
            return TensorView(at[name], i32, extents, STRIDES, width=4, near=True, mapped=mapped)

        x, scale, out = view("x", rows), view("scale", 99), view("out", WORK_TILES * ROWS)
        order = TensorView(at["order"], i32, {"row": rows}, {"row": 1}, near=True)
        rowless = TensorView(x.base, i32, x.extents, {"row": 0, "col": 1}, width=4, near=True)

        def gathered(step):
            def places(held):
                index = load_tile(order.at(row=step * ROWS), held.onto(["row"]))
                return index * COLUMNS, index >= 0

            return GatheredView.of(rowless.at(row=step * ROWS), places)

        def work_tile(pipe, number):
            def step(factor):
                def body(index, tiles, total):
                    with pipe.matrix_work():
                        scales = Tile(columns, tiles["scale"].chunks)
                        term = tiles["x"].read(layout) + tiles["gathered"].read(layout) * scales
                        return total * factor + term + index

                return body

            def recur(total):
                sources = {"x": x, "gathered": gathered, "scale": scale}
                with pipe.open(sources, over="row") as k_loop:
                    return k_loop.each(step(3), k_loop.each(step(2), total, stop=first_phase))

            with pipe.hold({"held": x.at(row=number)}) as held:
                total, times = held["held"].read(layout), load(at["lengths"] + number * 4, i32)
                _, total = while_loop(
                    lambda both: both[0] < times,
                    lambda both: (both[0] + 1, recur(both[1])),
                    (const(0, i32), total),
                )

            def add(_, tiles, total):
                with pipe.matrix_work():
                    return total + tiles["x"].read(layout)

            def finish():
                with pipe.open({"x": x}, over="row") as k_loop:
                    result = k_loop.each(add, total, stop=1)
                pipe.store(out.at(row=number * ROWS), result, "out")

            when(number != 1, finish)

        count = const(WORK_TILES, i32)
        plan.run(
            lambda pipe: each_index(lambda n: work_tile(pipe, n), count, workgroups=WORKGROUPS)
        )
    return builder.kernel


def expected(x, scale, order, lengths, first_phase):
    count = -(-len(x) // ROWS)
    plain, gathered = (np.pad(y, ((0, 2 * ROWS), (0, 0))) for y in (x, x[order]))
    out = np.zeros((WORK_TILES, ROWS, COLUMNS), np.int32)
    for number in (0, 2):
        total = plain[number : number + ROWS]
        for _, step in itertools.product(range(lengths[number]), range(count)):
            own = slice(step * ROWS, (step + 1) * ROWS)
            term = plain[own] + gathered[own] * scale[step] + step
            total = total * (2 if step < first_phase else 3) + term
        out[number] = total + plain[:ROWS]
    return out.reshape(-1, COLUMNS)


@pytest.mark.sample(8)
@pytest.mark.every_arch
@pytest.mark.parametrize("pingpong", [False, True], ids=["level", "ping-pong"])
@pytest.mark.parametrize("mapped", [False, True], ids=["uniform", "producer"])
def test_one_body_gives_the_same_recurrence_in_every_role(arch, mapped, pingpong):
    target = rocke.get_target(arch)
    if mapped and not target.tensor_copy:
        pytest.skip("the target has no TMA")
    try:
        plan = plan_for(target, mapped=mapped, pingpong=pingpong)
    except rocke.SpecError as error:
        assert "cannot play ping-pong" in str(error)
        pytest.skip(str(error))
    assert plan.loads["scale"].route == "registers"
    assert list(plan.boxes) == ["held", "x", "out"] * mapped
    kernel = build(target, plan)
    assert kernel.shared_bytes == plan.shared_bytes
    compiled, random = rocke.compile_kernel(kernel, target), np.random.default_rng(0)
    for rows, first_phase in ((5, 0), (64, 3), (130, -1), (9 * 64 - 3, 4), (7 * 64, 1)):
        x, scale = (random.integers(-9, 10, (n, COLUMNS), np.int32) for n in (rows, 99))
        order, lengths = random.permutation(rows).astype(np.int32), np.int32([2, 1, rows % 2])
        out = np.zeros((WORK_TILES * ROWS, COLUMNS), np.int32)
        arrays = {"x": x, "scale": scale, "order": order, "lengths": lengths, "out": out}
        maps = [
            MapArgument(name, 4, (COLUMNS, len(y), 1), (4 * COLUMNS, y.nbytes), (*box.values(), 1))
            for name, y in arrays.items()
            if (box := plan.boxes.get(name))
        ]
        tensors, place = convert(arrays, None)
        launch = Step.of(compiled, (WORKGROUPS,), [*arrays, rows, first_phase, *maps])
        run([launch], tensors, {"out"}, place)
        np.testing.assert_array_equal(out, expected(x, scale, order, lengths, first_phase))


@pytest.mark.parametrize("arch", ["gfx950"])
def test_waves_that_run_one_barrier_apart_can_exchange_in_a_step(arch):
    target = rocke.get_target(arch)
    layout = by_rows(target)
    plan = Pipeline(target, 512, {"x": Load(target, SHAPE, i32, layout, width=4)}, pingpong=True)
    with KernelBuilder("exchange", threads=plan.threads, target=target) as builder:
        x, out = (
            TensorView(builder.parameter(name, global_ptr), i32, extents, STRIDES, width=4)
            for name, extents in (("x", {**SHAPE, "row": 7 * ROWS}), ("out", SHAPE))
        )
        turned = coalesced(SHAPE, TensorView(x.base, i32, SHAPE, {"row": 1, "col": ROWS}))

        def body(pipe):
            def step(_, tiles, total):
                tile = tiles["x"].read(layout)
                with pipe.matrix_work():
                    tile -= reduce(tile, maximum, over="row")
                return total * 2 + convert_layout(tile, turned)

            with pipe.open({"x": x}, over="row") as k_loop:
                total = k_loop.each(step, Tile.full(turned, 0, i32))
            pipe.store(out, convert_layout(total, layout))

        plan.run(body)
    data = np.random.default_rng(0).integers(-99, 99, (7, ROWS, COLUMNS), np.int32)
    rocke.compile_kernel(builder.kernel, target).launch(1, data, result := np.zeros_like(data[0]))
    terms = data - data.max(1, keepdims=True)
    np.testing.assert_array_equal(result, np.tensordot(2 ** np.arange(7)[::-1], terms, 1))


@pytest.mark.parametrize(
    ("arch", "shape", "options", "route"),
    [
        ("gfx950", SHAPE, {"width": 8, "near": True}, "direct"),
        ("gfx950", SHAPE, {"width": 8}, "staged"),
        ("gfx950", SHAPE, {"width": 1, "near": True}, "staged"),
        ("gfx950", SHAPE, {"width": 8, "near": True, "mapped": True}, "direct"),
        ("gfx942", SHAPE, {"width": 8, "near": True}, "staged"),
        ("gfx1201", SHAPE, {"width": 8, "near": True}, "staged"),
        ("sm90", {"row": 64, "col": 64}, {"width": 8, "mapped": True}, "tma"),
        ("sm90", SHAPE, {"width": 8, "near": True, "mapped": True}, "direct"),
        ("sm90", {"row": 64, "col": 2}, {"width": 2, "near": True, "mapped": True}, "registers"),
    ],
)
def test_the_default_route_follows_the_target_the_view_and_the_tile(arch, shape, options, route):
    target = rocke.get_target(arch)
    with KernelBuilder("layout", threads=256, target=target) as builder:
        base, strides = builder.parameter("x", global_ptr), {"row": shape["col"], "col": 1}
        reader = coalesced(shape, TensorView(base, f16, shape, strides, width=2))
    assert Load(target, shape, f16, reader, **options).route == route


@pytest.mark.parametrize("workgroups", [None, 5])
def test_a_scheduler_deals_each_range_of_each_tile_once(workgroups):
    sizes, tile = {"head": 3, "m": 1000, "n": 70}, {"head": 2, "m": 48, "n": 32}
    cells = (2, 2, 21, 3, 3)  # the batch, the tiles along each axis, and the splits
    with KernelBuilder("deal", threads=64, target=rocke.get_target("gfx950")) as builder:
        seen, count = builder.parameter("seen", global_ptr), int(np.prod(cells))

        def note(work):
            cell = work.batch
            for (axis, size), along in zip({**tile, "k": 128}.items(), cells[1:], strict=True):
                cell = cell * along + work.origin[axis].to(i32) // size
            store(seen + cell * 4, block_id())

        split = SplitK("k", 3, 128)
        TileScheduler(
            sizes, tile, count=count, workgroups=workgroups, swizzle=True, split=split
        ).each(note)
    kernel = rocke.compile_kernel(builder.kernel, rocke.get_target("gfx950"))
    kernel.launch(workgroups or count, owners := np.full(count, -1, np.int32))
    assert sorted(owners) == sorted(np.arange(count) % (workgroups or count))


def _left_open(pipe, x, _):
    pipe.open({"a": x}, over="row")


def _opened_twice(pipe, x, _):
    pipe.open({"a": x}, over="row")
    pipe.hold({"a": x})


def _advanced_in_a_loop(pipe, x, _):
    streams = pipe.open({"a": x}, over="row")
    loop(2, lambda *_: streams.each(lambda *_: None, None), None)


def _never_released(pipe, x, _):
    streams = pipe.open({"a": x}, over="row")
    streams.loop(lambda *_: streams.wait("a") and None, None)


def _held_too_late(pipe, x, _):
    pipe.open({"a": x}, over="row")
    pipe.hold({"b": x})


def _steps_from_a_tile(pipe, x, layout):
    with pipe.hold({"b": x}) as held:
        count = held["b"].read(layout).chunks[0][0]
    pipe.open({"a": x}, steps=count, over="row").close()


def _reduced_in_its_turn(pipe, x, layout):
    with pipe.matrix_work():
        reduce(Tile.coordinates(layout, "row"), maximum, over="row")


def _read_back_in_its_turn(pipe, x, layout):
    pipe.store(x, Tile.coordinates(layout, "row"))
    with pipe.matrix_work():
        load_tile(x.at(row=1), layout)


def _unmapped(pipe, x, _):
    pipe.open({"a": lambda step: x.when(step > 0)}, steps=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_left_open, "'a' is still open"),
        (_opened_twice, "'a' is already open"),
        (_advanced_in_a_loop, "cannot advance in another loop"),
        (_never_released, "release 'a' equally often"),
        (_held_too_late, "the producer is busy with the steps of 'a'"),
        (_steps_from_a_tile, "only the waves that do the math can compute"),
        (_reduced_in_its_turn, "cannot exchange data during their `matrix_work`"),
        (_read_back_in_its_turn, "cannot exchange data during their `matrix_work`"),
        (_unmapped, "its views need a tensor map"),
        (lambda pipe, x, _: pipe.open({"c": x}, over="row"), "no load 'c'"),
        (lambda pipe, x, _: pipe.open({"a": x}), "how many `steps`"),
    ],
)
def test_a_mistake_that_would_hang_is_an_error_at_its_line(body, message):
    target = rocke.get_target("sm90")
    loaded = Load(target, SHAPE, i32, by_rows(target), width=4, mapped=True)
    plan = Pipeline(target, 256, dict.fromkeys("ab", loaded), pingpong=True)
    with (
        pytest.raises(rocke.IRError, match=f"test_pipeline_roles.py:.*{message}"),
        KernelBuilder("wrong", threads=plan.threads, target=target) as builder,
    ):
        origin = dict.fromkeys(("col", "row", "plane"), 0)
        mapped = MappedView(builder.parameter("map", tensor_map_ptr), origin)
        x = TensorView(builder.parameter("x", global_ptr), i32, SHAPE, STRIDES, mapped=mapped)
        plan.run(lambda pipe: body(pipe, x, by_rows(target)))
