"""Reductions across workgroups, and the checker's reports of data that crosses without one."""

import contextlib
import functools
import types

import numpy as np
import pytest
from attrs import evolve

import rocke
import rocke_emulator
from rocke import lang
from rocke._runtime._devices import device_for
from rocke.expr import field
from rocke.family import In, Out, Signature, family_from, reduction_workspace
from rocke.ir import Region, f16, f32, global_ptr, i1, i32, i64
from rocke.lang import KernelBuilder, block_id, load, loop, thread_id, when
from rocke.lang._tracer import tracer
from rocke.layout import Layout, Point, steps
from rocke.plugin import Candidate, Conformance, Launch, Program, hookimpl
from rocke.testing import use_plugins
from rocke.tile import (
    TensorView,
    Tile,
    arrive,
    atomic_tile,
    coalesced,
    load_tile,
    partial_bytes,
    reduce_across_workgroups,
    store_tile,
)
from rocke_emulator import KernelFault

WIDTH, WORKGROUPS = 384, 5


def row(pointer, index, dtype=f32, width=WIDTH):
    return TensorView(pointer + index * (width * dtype.bytes), dtype, {"x": width}, {"x": 1})


def in_order(parts):
    """Not commutative, and in fp32 not associative: any other order gives other bits."""
    return functools.reduce(lambda a, b: a * np.float32(0.5) + b, parts)


class Fold(Signature):
    """Folds each row's parts."""

    x = In("rows parts col", dtype="fp32")
    out = Out("rows col", dtype="fp32")


def build_fold(target):
    """Persistent workgroups, each of which takes several parts."""
    with KernelBuilder("fold", threads=128, target=target) as builder:
        x, out, workspace = (builder.parameter(n, global_ptr) for n in ("x", "out", "workspace"))
        rows, parts = builder.parameter("rows", i32), builder.parameter("parts", i32)

        def work(index, _):
            tile = load_tile(row(x, index), coalesced({"x": WIDTH}, row(x, index)))
            (total,), is_last = reduce_across_workgroups(
                (tile,),
                lambda a, b: (a[0] * 0.5 + b[0],),
                workspace=workspace,
                group=index // parts,
                groups=rows,
                part=index % parts,
                parts=parts,
            )
            when(is_last, lambda: store_tile(row(out, index // parts), total))

        loop(rows * parts, work, None, start=block_id(), step=WORKGROUPS)
    return builder.kernel


def program(spec, target):
    rows, parts, size = field("rows"), field("parts"), partial_bytes([({"x": WIDTH}, f32)])
    clear, size = reduction_workspace(target, groups=rows, slots=rows * parts, slot_bytes=size)
    arguments = {"x": "x", "out": "out", "workspace": "workspace", "rows": rows, "parts": parts}
    build = functools.partial(build_fold, target)
    fold = Launch(name="fold", build=build, grid=(WORKGROUPS,), arguments=arguments)
    return Program(launches=(clear, fold), workspace_bytes=size)


@pytest.fixture
def fold():
    """Makes requests of the family, which is installed meanwhile."""
    example = Fold(rows=1, parts=1, col=WIDTH)
    family = family_from(
        "fold",
        Fold,
        spec_fields=dict,
        validate=lambda fields, target: (),
        program=program,
        conformance=Conformance(example=example, cases=lambda _: (), inputs=dict, expect=list),
    )
    only = Candidate(name="only", family="fold", description="the one kernel", spec={}, rank=1)
    plugin = types.SimpleNamespace(
        rocke_families=hookimpl(lambda: [family]), rocke_candidates=hookimpl(lambda: [only])
    )
    with use_plugins({"fold": plugin}):
        yield functools.partial(Fold, col=WIDTH)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_the_parts_are_folded_in_order_whatever_the_workspace_holds(arch, fold):
    plan = rocke.dispatch(fold(rows=300, parts=7, arch=arch)).compile()
    workspace = np.empty(plan.workspace_bytes // 4, np.int32)
    for rows, parts, garbage in (3, 7, 6), (4, 1, -1), (260, 2, 1), (2, 13, 0x7FC00000):
        workspace[:], x = garbage, normal(rows, parts, WIDTH)
        np.testing.assert_array_equal(plan(x, workspace=workspace), in_order(x.swapaxes(0, 1)))


def test_from_c_through_a_bundle(fold, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    rocke.build_bundle(tmp_path, [fold(rows=1, parts=2, arch="gfx950")])
    bundle = pytest.importorskip("rocke_engine._engine").native().Bundle(str(tmp_path), "gfx950", 0)
    selection = bundle.select("fold", {"rows": 3, "parts": 6, "col": WIDTH})
    size = selection.describe()["workspace_bytes"]
    arrays = {"x": normal(3, 6, WIDTH), "out": normal(3, WIDTH), "workspace": np.full(size // 8, 5)}
    with device_for(rocke.get_target("gfx950")) as (device, _), contextlib.ExitStack() as stack:
        at = {
            name: stack.enter_context(device.register(x.ctypes.data, x.nbytes, writable=True))
            for name, x in arrays.items()
        }
        selection.launch({"x": at["x"], "out": at["out"]}, at["workspace"], size)
    np.testing.assert_array_equal(arrays["out"], in_order(arrays["x"].swapaxes(0, 1)))


class TestOnAGpu:
    @pytest.fixture
    def emulation(self):
        """These tests are not emulated."""

    @pytest.fixture
    def torch(self):
        torch = pytest.importorskip("torch")
        return torch if torch.cuda.is_available() else pytest.skip("needs a GPU")

    def test_under_graph_replay(self, torch, fold):
        plan = rocke.dispatch(fold(rows=40, parts=7)).compile()
        x, out = torch.zeros(40, 7, WIDTH, device="cuda"), torch.zeros(40, WIDTH, device="cuda")
        workspace = torch.empty(plan.workspace_bytes // 4, dtype=torch.int32, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            plan(x, out=out, workspace=workspace)
        for garbage in (6, None, -1, None):
            x.normal_()
            garbage and workspace.fill_(garbage)
            graph.replay()
            assert np.array_equal(out.cpu(), in_order(x.cpu().numpy().swapaxes(0, 1)))

    def test_on_two_streams_at_once(self, torch, fold):
        plan, outs = rocke.dispatch(fold(rows=200, parts=7)).compile(), []
        inputs, streams = torch.randn(20, 200, 7, WIDTH, device="cuda"), []
        streams += torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        for index, x in enumerate(inputs):
            with torch.cuda.stream(streams[index % 2]):
                outs.append(plan(x))
        torch.cuda.synchronize()
        expected = in_order(np.moveaxis(inputs.cpu().numpy(), 2, 0))
        assert np.array_equal(torch.stack(outs).cpu(), expected)


def build(arch, body, pointers, waves=2):
    target = rocke.get_target(arch)
    with KernelBuilder("test", threads=waves * target.wave_size, target=target) as builder:
        body(*(builder.parameter(f"p{index}", global_ptr) for index in range(pointers)))
    return builder.kernel


def test_groups_of_different_sizes_with_tiles_of_several_layouts_and_types(arch):
    """On sm90 a team does it, and the other waves leave."""
    sizes = [3, 1, 4, 2]
    firsts = np.cumsum([0, *sizes])
    table = [(g, p, n, firsts[g]) for g, n in enumerate(sizes) for p in range(n)]
    table = np.array([*table, (4, 0, 2, 0), (-1, 1, 2, 0)], np.int32)[::-1].copy()  # Two are wild.
    x, counts = normal(len(table), WIDTH), np.zeros((4, 3, 8), np.int64)
    out, lanes = np.zeros((4, WIDTH), np.float32), rocke.get_target(arch).wave_size
    lane = [Point(), *steps("x", 2, 8)] + [Point()] * (lanes.bit_length() - 4)
    copies = Layout({"x": 8}, [Point(), Point(x=1)], lane, [Point()])
    shapes = [({"x": 8}, type) for type in (f16, i1, i64)]
    workspace = np.full(256 + 10 * partial_bytes([*shapes, ({"x": WIDTH}, f32)]), 0xFF, np.uint8)
    workspace[:16] = 0

    def work(table, x, out, counts, workspace):
        group, part, parts, first = (load(table + block_id() * 16 + 4 * n, i32) for n in range(4))
        small = Tile.coordinates(copies, "x") + part
        large = load_tile(row(x, block_id()), coalesced({"x": WIDTH}, row(x, 0)))
        (*smalls, total), is_last = reduce_across_workgroups(
            (small.to(f16), small == 4, small.to(i64), large),
            lambda a, b: (a[0] + b[0], a[1] | b[1], a[2] * 16 + b[2], a[3] * 0.5 + b[3]),
            workspace=workspace,
            group=group,
            groups=4,
            part=part,
            parts=parts,
            slot=lambda part: first + part,
            slots=10,
        )

        def finish():
            store_tile(row(out, group), total)
            lang.barrier()
            for index, tile in enumerate(smalls):
                store_tile(row(counts, group * 3 + index, i64, 8), tile.to(i64))

        when(is_last, finish)

    def in_a_team(*pointers):
        tracer().team = 2 * lanes
        when(thread_id() < 2 * lanes, lambda: work(*pointers))

    kernel = build(arch, in_a_team, 5, waves=3) if arch == "sm90" else build(arch, work, 5)
    rocke.compile_kernel(kernel, arch).launch(len(table), table, x, out, counts, workspace)
    for group, size in enumerate(sizes):
        np.testing.assert_array_equal(out[group], in_order(x[table[:, 0] == group][::-1]))
        small = np.arange(8) + np.arange(size)[:, None]
        digits = functools.reduce(lambda a, b: a * 16 + b, small)
        np.testing.assert_array_equal(counts[group], [small.sum(0), (small == 4).any(0), digits])


def hand_over(data, sums, counter):
    """All add to `sums` and write a row. The last reads them all."""
    layout = coalesced({"x": WIDTH}, row(data, 0))
    own = Tile.full(layout, block_id().to(f32) + 1, f32)
    atomic_tile("add", row(sums, 0), own)
    store_tile(row(data, block_id()), own)

    def finish():
        total = sum(load_tile(row(data, index), layout) for index in range(3))
        store_tile(row(sums, 0), total + load_tile(row(sums, 0), layout))

    when(arrive(counter, 3), finish)


def is_fence(op, order):
    return op.name == "device_fence" and op.attributes["order"] == order


def without(ops, is_dropped):
    kept = (op for op in ops if not is_dropped(op))
    return tuple(
        evolve(
            op, regions=tuple(Region(r.arguments, without(r.ops, is_dropped)) for r in op.regions)
        )
        for op in kept
    )


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201", "gfx1250"])
def test_the_checker_misses_neither_the_release_nor_the_acquire(arch):
    kernel = build(arch, hand_over, 3)

    def run(is_dropped):
        changed, sums = evolve(kernel, ops=without(kernel.ops, is_dropped)), np.zeros(WIDTH, "f4")
        arrays = np.zeros((3, WIDTH), "f4"), sums, np.zeros(1, np.int32)
        rocke.compile_kernel(changed, arch).launch(3, *arrays)
        return sums

    assert (run(lambda op: False) == 12).all()
    lines = r"(\n  workgroup \(\d, 0, 0\), wave .*test_workgroups.py:\d+\)){2}"
    with pytest.raises(KernelFault, match=f"between workgroups.*an acquire.*{lines}"):
        run(lambda op: is_fence(op, "acquire"))
    # With one L2, the barrier and its waits are all that a release needs.
    first = next(op for op in kernel.ops if op.name == "barrier")
    also = first if arch in ("gfx1151", "gfx1201") else None
    with pytest.raises(KernelFault, match=f"between workgroups.*a release.*{lines}"):
        run(lambda op: op is also or is_fence(op, "release"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parts": 0}, "at least one part"),
        ({"slots": 4}, "both `slot` and `slots`"),
        ({"combine": lambda a, b: a[0] + b[0]}, "two tuples of 1 tiles"),
        ({"combine": lambda a, b: (a[0].to(f16),)}, "must keep types and shapes"),
        ({"tiles": ()}, "tuple of one or more tiles"),
    ],
)
def test_a_mistake_is_named_at_its_line(changes, words):
    def body(workspace):
        tiles = (Tile.full(coalesced({"x": WIDTH}, row(workspace, 0)), 1, f32),)
        given = {"tiles": tiles, "combine": lambda a, b: a, "parts": 2} | changes
        reduce_across_workgroups(**given, workspace=workspace, group=0, groups=1, part=block_id())

    with pytest.raises(rocke.IRError, match=f"test_workgroups.py.*{words}"):
        build("gfx942", body, 1)
