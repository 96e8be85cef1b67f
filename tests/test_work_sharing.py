"""Workgroups that share work in a pipeline: stream-K, split-K and multicast, in both layers."""

import runpy

import numpy as np
import pytest

import rocke
from manual import ROOT
from rocke._runtime._interop import convert
from rocke._runtime._launch import MapArgument, Step, run
from rocke.dsl import In, InOut, Out, dot, grid, pipelined, reduce_cluster, zeros
from rocke.expr import evaluate
from rocke.family import stream_k
from rocke.ir import f16, f32, global_ptr, i32, tensor_map_ptr
from rocke.lang import KernelBuilder, atomic, block_id, cluster_rank, const, thread_id, when
from rocke.layout import Layout, steps
from rocke.tile import (
    Load,
    MappedView,
    Pipeline,
    StreamKScheduler,
    TensorView,
    Tile,
    atomic_tile,
    coalesced,
    partial_bytes,
    store_tile,
)

SHARED = runpy.run_path(str(ROOT / "examples/kernels/stream_k_matmul.py"))["stream_k_matmul"]
WIDTH = 256


def operands(m, n, k):
    """Small integers, whose products and sums are exact."""
    rng = np.random.default_rng(k)
    a, b = (rng.integers(-1, 2, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return a, b, a.astype(np.float32) @ b.astype(np.float32)


def build_row_sums(target):
    """Sums each plane's rows. The pipeline takes all the shared memory."""
    with KernelBuilder("row_sums", threads=64, target=target) as builder:
        x, out, loads, workspace = (
            builder.parameter(name, global_ptr) for name in ("x", "out", "loads", "workspace")
        )
        tiles, k, workgroups = (builder.parameter(name, i32) for name in ("tiles", "k", "count"))
        extents, strides = {"t": tiles, "k": k, "x": WIDTH}, {"t": k * WIDTH, "k": WIDTH, "x": 1}
        x = TensorView(x, i32, extents, strides, width=4, near=True)
        out = TensorView(out, i32, {"t": tiles, "x": WIDTH}, {"t": WIDTH, "x": 1}, width=4)
        shape = {"k": 1, "x": WIDTH}
        layout = coalesced(shape, x.select(t=0))
        plan = Pipeline(
            target,
            64,
            {"x": Load.of(x, shape, layout, route="staged")},
            scratch_bytes=target.shared_bytes,
        )

        def add_up(pipe, work):
            def step(_, own, total):
                when(thread_id() == 0, lambda: atomic("add", loads + block_id() * 4, const(1, i32)))
                return total + own["x"].read(layout)

            with pipe.open({"x": work.part(x).select(t=0)}, over="k") as rows:
                sums = rows.each(step, Tile.full(layout, 0, i32))
            (total,), is_last = work.share.reduce(
                (sums,), lambda a, b: (a[0] + b[0],), workspace=workspace
            )
            to = out.at(t=work.origin["t"]).select(t=0)
            to = TensorView(to.base, i32, shape, {"k": 0, "x": 1}, width=4)
            when(is_last, lambda: store_tile(to, total))

        scheduler = StreamKScheduler(extents, {"t": 1}, over="k", step=1, workgroups=workgroups)
        plan.run(lambda pipe: scheduler.each(lambda work: add_up(pipe, work)))
    assert builder.kernel.shared_bytes == target.shared_bytes
    return builder.kernel


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
def test_stream_k_deals_steps_evenly_and_needs_no_shared_memory(arch):
    target = rocke.get_target(arch)
    kernel = rocke.compile_kernel(build_row_sums(target), arch)
    for tiles, k, count in (1, 9, 4), (3, 5, 4), (11, 3, 4), (8, 2, 4), (2, 1, 5), (3, 0, 2):
        size = partial_bytes([({"x": WIDTH}, i32)])
        host = stream_k(target, tiles=tiles, steps=k, workgroups=count, slot_bytes=size)
        x = np.random.default_rng(0).integers(-99, 99, (tiles, k, WIDTH), np.int32)
        out, loads = np.full((tiles, WIDTH), -1, np.int32), np.zeros(count, np.int32)
        workspace = np.full(evaluate(host.bytes, {}), 0xFF, np.uint8)
        workspace[: 4 * host.launch.arguments["groups"]] = 0
        kernel.launch(evaluate(host.grid, {}), x, out, loads, workspace, tiles, k, count)
        assert (out == x.sum(1)).all()
        assert (loads.sum(), loads.max()) == (tiles * k, -(-tiles * k // count))


@pytest.mark.parametrize("even", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_a_shared_product_is_exact_and_an_empty_one_is_zero(arch, even):
    for sizes in (
        (136, 8, 328),
        (8, 8, 0),
        *[(1400, 1656, 1000), (2400, 2408, 520)] * (arch == "sm90"),
    ):
        a, b, right = operands(*sizes)
        c = np.full(right.shape, np.nan, np.float16)
        SHARED(a, b, c, CHUNK=256, even=even, arch=arch)
        np.testing.assert_array_equal(c, right)


@rocke.kernel
def clustered(
    a: In["m k", f16], b: In["k n", f16], c: Out["m n", f16], tiles: InOut["one", i32],
    *, ranks=2, persistent=False,
):  # fmt: skip
    m, n = grid(m=128, n=64, cluster=ranks, persistent=persistent)
    sums = zeros(m, n)
    for k in pipelined(k=64):
        sums += dot(a[m, k], b[k, n])
    c[m, n] = sums
    tiles.at[0].atomic_add(1)


@pytest.mark.parametrize(
    ("arch", "ranks", "persistent"),
    [("gfx950", 2, False), ("sm90", 2, False), ("sm90", 4, True), ("sm90", 3, True)],
)
def test_clusters_change_no_result(arch, ranks, persistent):
    for m, n, k in (136, 136, 72), *[(8, 8, 8), (8, 8, 0), (2400, 2376, 520)] * (arch == "sm90"):
        (a, b, right), tiles = operands(m, n, k), np.zeros(1, np.int32)
        c = np.full((m, n), np.nan, np.float16)
        clustered(a, b, c, tiles, ranks=ranks, persistent=persistent, arch=arch)
        np.testing.assert_array_equal(c, right)
        assert tiles == -(-m // 128) * -(-n // 64)


def test_only_what_the_cluster_shares_is_multicast():
    a, b, _ = operands(256, 256, 256)
    text = clustered.explain(a, b, tiles=np.zeros(1, np.int32), arch="sm90")
    assert ["a is loaded" in x for x in text.splitlines() if "multicast to 2" in x] == [True]
    text = SHARED.explain(a, b, CHUNK=256, even=True, arch="sm90")
    assert text.count("loaded by TMA") == 2


def test_a_cluster_cannot_reduce_where_only_some_of_it_gets():
    @rocke.kernel
    def some(x: In["n", f32], y: Out["n", f32]):
        n = grid(n=64, cluster=2)
        if n.start == 0:
            y[n] = reduce_cluster(x[n].sum("n"))

    with pytest.raises(rocke.IRError, match="all of a cluster must get here"):
        some.plan(np.zeros(64, np.float32), arch="sm90")


STEPS, SHAPE = 7, {"m": 64, "n": 32}
BY_ROWS, BY_COLUMNS = [(0, 1), (2, 3)], [(0, 2), (1, 3)]


def build_square(*, cluster=4, x=BY_ROWS, y=BY_COLUMNS, is_in_place=False):
    """In a cluster of 2 by 2, each workgroup sums its row's tiles less twice its column's."""
    target, groups = rocke.get_target("sm90"), {"x": x, "y": y}
    lanes = steps("n", 4, 32) + steps("m", 1, 4)
    layout = Layout(SHAPE, steps("n", 1, 4) + steps("m", 16, 64), lanes, steps("m", 4, 16))
    with KernelBuilder("square", threads=160, target=target, cluster=cluster) as builder:
        data, out = (builder.parameter(name, global_ptr) for name in ("data", "out"))
        mapped = MappedView(builder.parameter("map", tensor_map_ptr), {"n": 0, "m": 0, "z": 0})
        data, out = (
            TensorView(p, i32, {"m": None, "n": 32}, {"m": 32, "n": 1}, width=4, mapped=mapped)
            for p in (data, data if is_in_place else out)
        )

        def add_up(pipe):
            def step(_, own, total):
                return total + own["x"].read(layout) - own["y"].read(layout) * 2

            places = {"x": cluster_rank() // 2, "y": cluster_rank() % 2}
            sources = {name: data.at(m=at * (STEPS * 64)) for name, at in places.items()}
            with pipe.open(sources, steps=STEPS, over="m") as opened:
                total = opened.each(step, Tile.full(layout, 0, i32))
            pipe.store(out.at(m=block_id() * 64), total)

        loads = {name: Load.of(data, SHAPE, layout, multicast=groups[name]) for name in "xy"}
        Pipeline(target, 128, loads, together=["xy"]).run(add_up)
    return builder.kernel


@pytest.mark.parametrize("arch", ["sm90"])
def test_loads_that_go_together_are_multicast_among_different_ranks(arch):
    data = np.random.default_rng(0).integers(-99, 99, (2, STEPS, 64, 32), np.int32)
    out, sums = np.zeros((200, 2, 2, 64, 32), np.int32), data.sum(1)
    tensors, place = convert({"data": data, "out": out}, None)
    described = MapArgument("data", 4, (32, 2 * STEPS * 64, 1), (128, data.nbytes), (32, 32, 1))
    kernel = rocke.compile_kernel(build_square(), arch)
    run([Step.of(kernel, (800,), ["data", "out", described])], tensors, None, place)
    assert (out == sums[:, None] - 2 * sums).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"is_in_place": True}, "from a tensor that the kernel writes"),
        ({"cluster": 2}, "build with cluster=4"),
        ({"x": [(0, 1, 2), (3,)]}, "in equal groups"),
        ({"x": [(0, 1, 2)], "cluster": 3}, "in whole boxes"),
    ],
)
def test_a_load_that_cannot_be_right_is_refused(options, words):
    with pytest.raises(rocke.RockeError, match=words):
        build_square(**options)


def test_no_atomic_on_halves_leaves_its_tensor():
    @rocke.kernel
    def count(keys: In["n", i32], sums: InOut["bins", f16]):
        sums.at[keys[grid(n=64)]].atomic_add(1)

    keys, sums = np.arange(60, dtype=np.int32) % 6, np.zeros(8, np.float16)
    count(keys, sums[:6], arch="gfx942")
    assert sums.tolist() == [10] * 6 + [0] * 2
    for cut in sums[:5], sums[1:7]:
        with pytest.raises(rocke.RockeError, match="multiples of 4 bytes"):
            count(keys, cut, arch="gfx942")
        count.plan(keys, cut, arch="sm90")
    with KernelBuilder("one", threads=64, target=rocke.get_target("gfx942")) as builder:
        view = TensorView(builder.parameter("x", global_ptr), f16, {"x": 5}, {"x": 1})
        with pytest.raises(rocke.IRError, match="could leave the tensor"):
            atomic_tile("add", view, Tile.full(coalesced({"x": 8}, view), 1, f16))
