"""Prints, assertions and watches in a kernel, and its text at each stage of compiling."""

import functools
import inspect
import re
import types

import ml_dtypes
import numpy as np
import pytest
from attrs import evolve
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke._compile._kernels import _kernels
from rocke._compile._spec_cache import Lowered
from rocke.dsl import grid
from rocke.family import Config, In, Out, Signature, choice, family, hooks
from rocke.ir import Location, bf16, f32, global_ptr, i32, parse, serialize, u8
from rocke.lang import (
    KernelBuilder,
    block_id,
    compute,
    const,
    loop,
    thread_id,
    vector,
    when,
    while_loop,
)
from rocke.lang._tracer import at_location
from rocke.layout import Layout, Point
from rocke.plugin import Pass, hookimpl
from rocke.testing import use_plugins
from rocke.tile import (
    Shown,
    TensorView,
    Tile,
    coalesced,
    debug_assert,
    debug_print,
    load_tile,
    watch,
)
from test_replay import upload  # noqa: F401

TEXT = 'a "{0}" %d $x \\ é\n'


def build(arch, body, *types):
    with KernelBuilder("test", threads=128, target=rocke.get_target(arch)) as builder:
        body(*(builder.parameter(f"p{index}", type) for index, type in enumerate(types)))
    return builder.kernel


def rows(pointer, dtype, height, width):
    """This workgroup's rows of a matrix."""
    view = TensorView(pointer, dtype, {"row": None, "col": width}, {"row": width, "col": 1})
    view = view.at(row=block_id() * height)
    return load_tile(view, coalesced({"row": height, "col": width}, view))


def test_lines_come_by_workgroup_and_then_in_the_order_of_execution(arch, capsys, monkeypatch):
    monkeypatch.setenv("ROCKE_BACKEND", "both")

    def body(x):
        me, tile = thread_id(), rows(x, i32, 2, 4)
        debug_print(TEXT, None, block_id("y"), const(np.nan, f32), vector([me * 0, me * 0 + 1]))

        def step(index, _):
            # The second wave has the first iteration.
            when(me == 100 - 99 * index, lambda: debug_print("step", index))
            when(me % 100 == 1, lambda: debug_print("two", me * index, me > 1))

        loop(2, step, None)
        while_loop(lambda n: n < 2, lambda n: (debug_print("while", n), n + 1)[1], me * 0)
        debug_print(tile, inside=Tile.coordinates(tile.layout.onto(["col"]), "col") < 3)
        watch("unseen", tile)

    # Its description is in its text.
    kernel = rocke.compile_kernel(parse(serialize(build(arch, body, global_ptr))), arch)
    data = np.arange(16, dtype=np.int32).reshape(2, 2, 4)
    kernel.launch((2, 2), data)
    expected = [
        f"[workgroup {2 * y + x} ({x}, {y}, 0)] {line}\n"
        for y, x in np.ndindex(2, 2)
        for line in (
            f"{TEXT} None {y} nan [0 1]",
            "step 0",
            "two 0 by thread {1: False, 101: True}",
            "step 1",
            "two by thread {1: 1, 101: 101} by thread {1: False, 101: True}",
            "while 0",
            "while 1",
            f"(row: 2, col: 4)\n{np.ma.array(data[x], mask=[[0, 0, 0, 1]] * 2)}",
        )
    ]
    assert capsys.readouterr().out == "".join(expected)


@functools.cache
def asserting(arch):
    def body(x, height, bad):
        tile = rows(x, f32, 16, 96)
        debug_print(tile)
        inside = Tile.coordinates(tile.layout, "row", block_id() * 16) < height

        def step(index, _):
            debug_assert(tile < (9 - index).to(f32), "step", index, "has", tile, inside=inside)

        loop(8, step, None)
        with at_location(Location("author.py", 7)):
            debug_assert(thread_id() < bad)

    return rocke.compile_kernel(build(arch, body, global_ptr, i32, i32), arch)


def test_the_first_failure_is_named_even_if_the_buffer_is_full(arch, monkeypatch, caplog):
    monkeypatch.setenv("ROCKE_DEBUG_BYTES", "1")
    source, start = inspect.getsourcelines(asserting)
    line = start + next(n for n, text in enumerate(source) if "debug_assert(tile" in text)
    data = np.zeros((80 * 16, 96), np.float32)
    data[32:], data[16, 0], data[29, 70], data[30, 2] = 9, 3, 5, 5
    with pytest.raises(rocke.DeviceAssertionError) as caught:
        asserting(arch).launch(80, data, len(data), 128)
    assert str(caught.value).endswith(
        f"test_debugging.py:{line}: assertion failed in test, workgroup 1, at row=13, col=70: "
        "step 4 has 5.0"
    )
    assert f"{80 * 128 - 1} records" in caplog.text

    asserting(arch).launch(3, data, 16, 128)
    with pytest.raises(rocke.DeviceAssertionError, match=r"^author.py:7: .* 0, thread 70$"):
        asserting(arch).launch(3, data, 16, 70)


def test_an_assertion_is_reported_before_the_fault_that_follows_it():
    with rocke.emulate(), pytest.raises(rocke.DeviceAssertionError, match="index 5000"):
        rocke.compile_kernel(build("gfx950", stray, global_ptr, i32), "gfx950").launch(
            1, np.zeros(4, np.float32), 5000
        )


def stray(x, index):
    debug_assert(index < 4, "index", index)
    rocke.lang.barrier()
    rocke.lang.store(x + index * 4, const(1, f32))


@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_a_watch_gives_arrays_of_the_elements_own_type(name, capsys):
    def body(x, y):
        tile, narrow = rows(x, bf16, 6, 32), rows(y, u8, 2, 4)
        loop(2, lambda i, _: watch("tile", tile * i.to(bf16)), None)
        turned = evolve(tile, layout=evolve(tile.layout, shape={"col": 32, "row": 6}))
        watch("turned", turned > 0, inside=Tile.coordinates(tile.layout, "row") < 5)
        watch("narrow", narrow, dtype="fp8")
        watch("bytes", narrow)
        when(thread_id() >= 126, lambda: watch("thread", thread_id() * 2))
        copies = ([Point()] * len(bases) for bases in (tile.layout.lane, tile.layout.wave))
        watch("scalar", single := Tile.full(Layout({}, (), *copies), 3, i32))
        debug_print(Shown(narrow, "fp8", Tile.coordinates(narrow.layout, "row") < 1), single)

    x = np.arange(-100, 284).astype(ml_dtypes.bfloat16).reshape(2, 6, 32)
    y = np.arange(16).astype(ml_dtypes.float8_e4m3fn).reshape(2, 2, 4)
    with rocke.emulate() as outer, rocke.emulate(copy=True) as run:
        rocke.compile_kernel(build(name, body, global_ptr, global_ptr), name).launch(2, x, y)
    assert outer.tiles.keys() == run.tiles.keys()
    for group in range(2):
        first, second = run.tiles["tile"][group]
        assert second.dtype == x.dtype and (second == x[group]).all() and not first.any()
        (turned,), (narrow,) = run.tiles["turned"][group], run.tiles["narrow"][group]
        assert turned.tolist() == [[*column[:5], None] for column in (x[group].T > 0).tolist()]
        assert narrow.dtype == y.dtype and (narrow == y[group]).all()
        np.testing.assert_array_equal(run.tiles["bytes"][group][0], narrow.view("u1"), strict=True)
        assert run.tiles["thread"][group][0].tolist() == [None] * 126 + [252, 254]
        assert run.tiles["scalar"][group][0].tolist() == 3
    assert "[[0.0 1.0 2.0 3.0]\n [-- -- -- --]] 3\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, tile: debug_assert(tile), "a condition is an i1, not f32"),
        (lambda x, tile: debug_print(x), "a ptr<global> is not a number"),
        (lambda x, tile: debug_print(tile, dtype="fp8"), "float8_e4m3fn is stored as i8, but no"),
        (lambda x, tile: debug_print(tile, dtype="fp7"), "unknown dtype 'fp7'"),
        (lambda x, tile: debug_print(tile, inside=tile), "`inside` is a tile of i1"),
        (lambda x, tile: watch("x", tile, inside=rows(x, f32, 4, 4) > 0), "`inside` is .* not fit"),
        (lambda x, tile: watch("x", 3), "only a tile or a traced value"),
    ],
)
def test_a_mistake_is_reported_at_the_authors_line(mistake, message):
    with pytest.raises(rocke.IRError, match=rf"test_debugging.py:\d+: {message}"):
        build("gfx950", lambda x: mistake(x, rows(x, f32, 2, 4)), global_ptr)


class Copy(Signature):
    x = In("col", dtype="fp32")
    y = Out("col", dtype="fp32")


class Tiling(Config):
    width = choice(64)


copying = family("copying", Copy, Tiling)


@copying.kernel
def kernel(x, y, col, *, width):
    i = grid(col=width)
    print("size", col)
    y[i] = x[i]


@copying.candidate
def only(problem, target):
    return Tiling()


@copying.reference(sizes={"col": (5,)})
def reference(x):
    return x


@pytest.fixture
def installed():
    families, candidates = hooks(copying)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"copying": plugin}):
        yield


def test_replays_print_too_and_a_capture_is_refused(installed, upload, capsys, monkeypatch):  # noqa: F811
    x, sizes = upload(np.arange(64, dtype=np.float32)), [5, 5, 5, *range(6, 16)]
    for size in sizes:
        assert rocke.run("copying", x[:size]).array.tolist() == list(range(size))
    assert capsys.readouterr().out == "".join(f"[workgroup 0] size {n}\n" for n in sizes)

    monkeypatch.setattr("rocke_backend_amdgpu._hip.HipDevice.is_capturing", lambda *_: True)
    with pytest.raises(rocke.LaunchError, match=r"test_debugging.py:\d+: .* outside the capture"):
        rocke.run("copying", x[:5])


def test_a_gpu_prints_from_a_side_stream_and_refuses_a_capture(installed, capsys):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    x = torch.ones(5, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        rocke.run("copying", x)
    assert capsys.readouterr().out == "[workgroup 0] size 5\n"
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(rocke.LaunchError, match="outside the capture"):
            rocke.run("copying", x)


def test_the_cache_of_specs_keeps_the_sites(installed, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("rocke._compile._spec_cache._key", lambda *_: "a pure family's key")
    for _ in range(2):
        _kernels.cache_clear()
        rocke.run("copying", np.ones(3, np.float32), arch="gfx950")
        monkeypatch.setattr(Lowered, "of", None)
    assert capsys.readouterr().out == "[workgroup 0] size 3\n" * 2


def test_a_bundle_refuses_a_kernel_that_prints(installed, tmp_path):
    with pytest.raises(rocke.BundleError, match=r"test_debugging.py:\d+: copying\w* prints"):
        rocke.build_bundle(tmp_path, [Copy(col=5, arch="gfx950")], binaries=False)


def test_each_stage_is_given_and_dumped_even_if_a_later_one_fails(tmp_path, monkeypatch):
    class Renaming:
        @hookimpl
        def rocke_passes(self):
            return [Pass(name="re/name", run=lambda kernel, _: evolve(kernel, name="renamed"))]

    def traced(shift):
        with KernelBuilder("first", threads=64, target=rocke.get_target("gfx950")) as builder:
            builder.note_stage("graph", "its own text")
            shifted = compute("shl", thread_id() * 1, const(shift, i32))
            rocke.lang.store(builder.parameter("x", global_ptr), shifted)
        return builder.kernel

    monkeypatch.setenv("ROCKE_DUMP_IR", str(tmp_path / "good"))
    with use_plugins({"renaming": Renaming()}):
        stages = rocke.compile_stages(kernel := traced(1), "gfx950")
        compiled = rocke.compile_kernel(kernel, "gfx950")
    files = sorted(tmp_path.glob("good/first-gfx950-*/*"))
    assert " ".join(file.name for file in files) == (
        "00-graph.txt 01-traced.ir 02-ordered.ir 03-pass_re_name.ir 04-waits.ir 05-simplified.ir "
        "06-llvm.ll 07-assembly.s"
    )
    assert [file.read_text() for file in files] == list(stages.values())
    assert stages["graph"] == "its own text" and stages["llvm"] == compiled.llvm_ir
    assert "renamed" in stages["pass re/name"] and "renamed" not in stages["ordered"]
    assert "mul(" in stages["waits"] and "mul(" not in stages["simplified"]
    assert "s_endpgm" in stages["assembly"]

    monkeypatch.setenv("ROCKE_DUMP_IR", str(tmp_path / "bad"))
    with pytest.raises(rocke.IRError, match="undefined"):
        rocke.compile_kernel(traced(40), "gfx950")
    assert max(tmp_path.glob("bad/*/*")).name == "03-waits.ir"


def test_a_familys_kernel_is_dumped_though_it_is_cached(installed, tmp_path, monkeypatch):
    rocke.dispatch(Copy(col=5, arch="gfx950")).compile()
    monkeypatch.setenv("ROCKE_DUMP_IR", str(tmp_path))
    rocke.dispatch(Copy(col=5, arch="gfx950")).compile()
    assert len(list(tmp_path.glob("copying*/*"))) == 7

    command = ["compile", "copying", "--col", "5", "--arch", "gfx950", "--emit", "stages"]
    names = re.findall("===== (.*) =====", CliRunner().invoke(main, command).output)
    assert names == ["tiles", "traced", "ordered", "waits", "simplified", "llvm", "assembly"]
