"""`@rocke.kernel` as its author meets it: calls, constants, tuning, `check` and `family`."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import rocke_emulator
from paper_gpu import Tensor as PaperTensor
from paper_gpu import paper_gpu
from rocke import _registry
from rocke._cli.main import main
from rocke._runtime._devices import device_for
from rocke._runtime._replay import Replayer
from rocke.dsl import (
    In,
    InOut,
    Out,
    current_target,
    dot,
    explicit,
    f16,
    f32,
    grid,
    i32,
    i64,
    maximum,
    pipelined,
    tiles,
    u4,
    where,
    zeros,
)
from rocke.lang import const, store
from rocke.testing import cases, run_case, use_plugins

ARCH = "gfx950"
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


@rocke.kernel(tune=dict(BM=[16, 64], BN=[64, 128], stages=[2, 3]))  # noqa: C408
def w4a16(a: In["m k", f16], w: In["n k", u4], s: In["n k/128", f16], c: Out["m n", f16], *, BM, BN, stages):  # fmt: skip  # noqa: E501
    m, n = grid(m=BM, n=BN)
    sums = zeros(m, n)
    for k in pipelined(k=128, stages=stages):
        sums += dot(a[m, k], (w[n, k].to(f16) - 8) * s[n, k], over="k")
    c[m, n] = sums


def w4a16_reference(a, w, s):
    return a @ ((w - 8) * s.repeat(128, 1)[:, : w.shape[1]]).T


@rocke.kernel
def axpy(a: float, x: In["n", f32], y: Out["n", f32], bias: In["n", f32] = None, *, BLOCK=256):
    n = grid(n=BLOCK)
    y[n] = a * x[n] + (bias[n] if bias else 0)


def test_the_int4_product_is_right_on_arrays_that_it_is_given(arch):
    a, s = normal(20, 256, dtype=np.float16), normal(70, 2, dtype=np.float16)
    codes = RANDOM.integers(0, 16, (70, 256), np.uint8)
    c = w4a16(a, codes[:, ::2] | codes[:, 1::2] << 4, s, arch=arch)
    wanted = w4a16_reference(np.float64(a), np.float64(codes), np.float64(s))
    np.testing.assert_allclose(c, wanted, atol=np.abs(wanted).max() / 500)


@pytest.mark.slow
def test_the_int4_product_passes_its_check_and_its_familys_cases(own_families):
    report = w4a16.check(w4a16_reference, archs="gfx1201")
    assert [row.where for row in report.rows] == ["emulated"] * 5
    w4a16.family(w4a16_reference)
    assert run_case(cases("w4a16", ARCH)[-1]).failure is None


A, W, S = np.ones((4, 256), np.float16), np.ones((8, 128), np.uint8), np.ones((8, 2), np.float16)
FROZEN = np.broadcast_to(np.float16(0), (4, 8))


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.float32(A)}, "a's dtype 'fp32' is not supported.*fp16"),
        ({"a": A[0]}, r"a has the shape \(256,\), but needs \(any, any\), as its axes are 'm k'"),
        ({"a": A.tolist()}, "a is a list; pass a NumPy array"),
        ({"s": S[:, :1]}, "s has 1 along k/128, but k is 256, so it needs 2: one for each 128"),
        ({"w": W.repeat(2, 1)}, "w has 256 along k/2, but k is 256, so it needs 128: a byte for"),
        ({"s": S[:7]}, r"s has the shape \(7, 2\), but needs \(8, any\)"),
        ({"c": A}, r"c has the shape \(4, 256\), but needs \(4, 8\)"),
        ({"c": FROZEN}, "c is read-only"),
        ({"BNN": 64}, "takes no 'BNN'; did you mean 'BN'"),
        ({"BN": [64]}, "the constant BN is a list, which could change"),
        ({"waves": 3}, "waves is 3; on gfx950 it is a power of two"),
    ],
)
def test_a_wrong_call_is_refused_in_the_authors_terms(changes, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        w4a16(**{"a": A, "w": W, "s": S, **changes}, arch=ARCH)


def test_arguments_are_matched_as_python_matches_them():
    x = normal(5)
    for arguments, named, message in (
        ((2, x, x, x, 64), {}, "takes a, x, y, bias, but is given 5 arguments; constants go by"),
        ((2, x), {"x": x}, "is given x twice"),
        ((2,), {}, "missing a required argument: 'x'"),
        ((), {"x": x}, "a is missing"),
        (("2", x), {}, "a is '2'; pass a finite number"),
    ):
        with pytest.raises(rocke.ArgumentError, match=message):
            axpy(*arguments, **named)


def test_arrays_may_overlap_be_strided_be_absent_or_be_empty():
    x, bias = normal(600), normal(600)
    wanted = 2 * x
    assert (axpy(2, x) == wanted).all()
    assert (axpy(2, x[::-2]) == wanted[::-2]).all()
    np.testing.assert_allclose(axpy(2, x, bias=bias), wanted + bias, 1e-6)
    assert axpy(2, x[:0]).shape == (0,)
    assert axpy(2, x, x) is x and (x == wanted).all()
    axpy(0.5, x[:-4], x[4:])
    assert (x[4:] == wanted[:-4] / 2).all()


def test_scalars_of_each_kind_arrive_and_names_may_be_rockes_own_or_an_axiss():
    @rocke.kernel
    def mixed(
        inputs: In["b", i32],
        size: In["b", i64],
        options: In["", i32],
        b: Out["b", i64],
        count: int,
        big: i64,
        scale=0.5,
        negate=False,
    ):
        at = grid(b=64)
        total = inputs[at] + size[at] + options + count + big + (scale * 8).to(i32)
        b[at] = -total if negate else total

    arrays = np.int32([1, 2]), np.int64([10, 20]), np.array(100, np.int32)
    got = mixed(*arrays, count=np.int8(-3), big=2**60, negate=True)
    assert got.tolist() == [-(2**60 + 112), -(2**60 + 123)]
    with pytest.raises(rocke.ArgumentError, match="count is 2147483648; it must be"):
        mixed(*arrays, count=2**31, big=0)

    def reference(inputs, size, options, count, big):
        return -(inputs + size + options + count + big + 5)

    with pytest.raises(rocke.CheckError, match=rf"b\[0\] is -{2**60 + 112}, but should be"):
        mixed.check(reference, *arrays, count=-3, big=2**60, negate=True, archs=ARCH)


def unannotated(x, y: Out["n"]): ...
def streaming(stream: In["n"], y: Out["n"]): ...
def starred(y: Out["n"], *others): ...
def readonly(x: In["n"]): ...
def method(self, y: Out["n"]): ...
def unreadable(y: Out["n", f17]): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unannotated, "annotate x as a tensor"),
        (lambda x: None, "annotate x as a tensor"),
        (streaming, "calls have their own use for the name 'stream'"),
        (starred, r"\*others is no plain parameter"),
        (readonly, "it writes nothing"),
        (method, "a kernel is no method"),
        (unreadable, "an annotation cannot be read: name 'f17'"),
    ],
)
def test_a_wrong_declaration_is_refused_at_its_line(function, message):
    place = f"test_kernel.py:{function.__code__.co_firstlineno}"
    with pytest.raises(rocke.PluginError, match=f"{place}: .*{message}"):
        rocke.kernel(function)


def test_a_factory_makes_kernels_whose_constants_may_be_types_and_functions():
    def factory(dtype, offset):
        @rocke.kernel
        def made(x: In["r c", dtype], y: Out["r c", f32], *, act, via=f32, whole_rows=0):
            r = grid("r")
            if whole_rows and current_target().wave_size:
                y[r, :] = act(x[r, :].to(via)) + later
            else:
                for c in tiles(c=64):
                    y[r, c] = act(x[r, c].to(via)) + later

        later = offset
        return made

    made, x = factory(f16, 1), np.float16([[-1.5, 2.5]])
    assert made(x, act=lambda x: maximum(x, 0), waves=2).tolist() == [[1, 3.5]]
    assert made(x, act=lambda x: -x, via=i32, whole_rows=1).tolist() == [[2, -1]]
    assert [made.plan(x, act=abs, **named).kernels[0].threads for named in ({"waves": 2}, {})] == [
        128,
        64,
    ]
    with pytest.raises(rocke.ArgumentError, match="needs the constant act"):
        made(x)


def test_a_kernel_is_its_source_as_that_was_when_it_was_defined(tmp_path):
    text = "import rocke\nfrom rocke.dsl import *\n@rocke.kernel\ndef fill(y: Out['', i32]):\n"
    (path := tmp_path / "edited.py").write_text(f"{text}    y[()] = 1\n")
    first = runpy.run_path(str(path))["fill"]
    path.write_text(f"{text}    y[()] = 22\n")
    second = runpy.run_path(str(path))["fill"]
    assert [each(np.zeros((), np.int32)) for each in (first, second)] == [1, 22]


def test_threads_share_a_kernel_and_a_repeated_call_traces_nothing():
    traces = mock.Mock()

    @rocke.kernel(tune={"BLOCK": [3, 64]})
    def double(x: In["n", f32], y: Out["n", f32], *, BLOCK):
        traces()
        assert BLOCK > 3
        n = grid(n=BLOCK)
        y[n] = 2 * x[n]

    def is_right(count):
        with rocke.emulate():
            return (double(x := np.arange(4 * count, dtype=np.float32)) == 2 * x).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(1, 7)))
    traces.reset_mock()
    assert is_right(100) and not traces.called


def test_explain_and_plan_need_no_device_and_follow_the_chosen_arch(monkeypatch):
    monkeypatch.setenv("ROCKE_ARCH", "sm90")
    text = axpy.explain(2, normal(64), waves=2)
    assert text.startswith("axpy(BLOCK=256, waves=2) on sm90:\n  2 waves\n")
    assert "x is loaded in accesses of 16 bytes" in text
    assert "0 spills" in text
    assert "ld.global" in axpy.plan(2, normal(64), waves=2).kernels[0].assembly()


def counter(step=1):
    @rocke.kernel(tune={"BLOCK": [64, 96, 128]})
    def count(x: InOut["n", i32], *, BLOCK):
        assert BLOCK != 96, "illegal"
        n = grid(n=BLOCK)
        x[n] += step

    return count


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Lists the blocks that are timed. Each really runs, but the larger is said to be faster."""
    blocks, execute = [], rocke.Plan._execute

    def timing(plan, call, bound, planned, repeats=0):
        outcome = execute(plan, call, bound, planned)
        if repeats:
            blocks.append(plan.spec.BLOCK)
            return mock.Mock(seconds=[1 / plan.spec.BLOCK])
        return outcome

    monkeypatch.setattr(rocke.Plan, "_execute", timing)
    monkeypatch.setattr("rocke._kernel._calls.is_on_gpu", lambda target: True)
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))
    return blocks


def test_tuning_keeps_each_winner_and_leaves_the_arrays_as_one_call_would(timed):
    count, x = counter(), np.zeros(1000, np.int32)
    assert (count(x) == 1).all() and timed == [64, 128]
    assert count.plan(x[:900]).spec.BLOCK == counter().plan(x).spec.BLOCK == 128
    assert count.plan(x, BLOCK=64).spec.BLOCK == 64
    assert timed == [64, 128], "a like size, and a later process, take the winner"
    count(x[:100])
    assert len(timed) == 4, "another size is timed anew"
    counter(step=2)(x)
    assert len(timed) == 6, "and so is another function"
    assert x.tolist() == [4] * 100 + [3] * 900


def test_tuning_hides_no_mistake_and_tells_why_nothing_is_legal(timed):
    @rocke.kernel(tune={"BLOCK": [64, 128]})
    def faulty(y: Out["n", f32], *, BLOCK):
        n = grid(n=BLOCK)
        y[n] = n.sum("typo") if BLOCK == 128 else 0

    with pytest.raises(rocke.IRError, match="no axis 'typo'"):
        faulty(normal(8))
    with pytest.raises(rocke.SpecError, match=r"py:\d+: illegal"):
        counter()(np.zeros(4, np.int32), BLOCK=96)
    with pytest.raises(rocke.PluginError, match="`tune` has 'BLOK'.*did you mean 'BLOCK'"):
        rocke.kernel(faulty.__wrapped__, tune={"BLOK": [1]})


@pytest.mark.no_device
@pytest.mark.parametrize("tune", [{"BLOCK": [256]}, {"BLOCK": [64, 256]}], ids=["plain", "tuned"])
def test_new_shapes_of_torch_tensors_come_to_launch_as_the_long_way_does(tune, caplog, monkeypatch):
    def seconds(plan, call, bound):
        return plan.spec.BLOCK * (1 if call.request.n <= 1024 else -1)

    monkeypatch.setattr("rocke._kernel._calls.is_on_gpu", lambda target: True)
    monkeypatch.setattr("rocke._kernel._tuning._seconds", seconds)
    monkeypatch.setattr("paper_gpu.Gpu.is_capturing", lambda *_: False, raising=False)
    caplog.set_level(logging.DEBUG, "rocke")
    kernel, is_long = rocke.kernel(axpy.__wrapped__, tune=tune), []
    with paper_gpu(ARCH) as gpu:
        for count in (*range(1000, 1060, 4), 1000, 1003):
            call = functools.partial(kernel, 2.0, PaperTensor(1 << 44, (count,), "float32"))
            with mock.patch.object(Replayer, "__call__", lambda *given: given[-1]().result):
                wanted = gpu.outcome(call)
            counting = {"autospec": True, "side_effect": rocke.Plan._execute}
            with mock.patch.object(rocke.Plan, "_execute", **counting) as execute:
                assert gpu.outcome(call) == wanted
            assert wanted[0].startswith("Tensor")
            is_long.append(execute.called)
    assert is_long[-4:] == [False, False, False, True]
    assert "cannot be compiled" not in caplog.text


@rocke.kernel(tune={"flaw": ["", "wrong", "illegal"]})
def scale(x: In["m n", f32], y: Out["m n", f32], *, flaw):
    assert flaw != "illegal", "not this one"
    m, n = grid(m=4, n=32)
    value = 3 * x[m, n] + (m if flaw == "race" else 0)
    if flaw == "wrong":
        value = where((m == 2) & (n == 5), 1000, value)
    if flaw == "stray":
        explicit(lambda view: store(view.base, const(7, f32)), x)
    y[m if flaw != "race" else m % 4, n if flaw != "missing" else n.before(32)] = value


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("wrong", r"y\[2, 5\] is 1000, but should be 3, an error of \S+ times its tolerance"),
        ("missing", r"16 of 144 elements are wrong, within \[0:4, 32:36\]; .* never written"),
        ("race", r"race between workgroups(.|\n)*test_kernel.py:\d+"),
        ("stray", r"write .* is to read-only memory.*\n.*test_kernel.py:\d+"),
    ],
)
def test_check_fails_and_says_where(flaw, message):
    x = np.ones((4, 36) if flaw == "missing" else (8, 32), np.float32)
    with pytest.raises(rocke.CheckError, match=message) as raised:
        scale.check(lambda x: 3 * x, x, flaw=flaw, archs=ARCH)
    assert "FAILED" in str(raised.value.report) and (x == 1).all()


def test_check_tries_ragged_sliced_and_transposed_arrays_and_each_choice():
    report = scale.check(lambda x: 3 * x, archs=ARCH)
    assert [row.case for row in report.rows] == [
        sizes + lie
        for sizes, lie in (
            ("m=7 n=51", ""),
            *(("m=10 n=80", lie) for lie in ("", " sliced", " transposed")),
            ("m=8 n=64", ""),
        )
    ]
    with pytest.raises(rocke.CheckError, match="flaw=illegal: .*not this one") as raised:
        scale.check(lambda x: 3 * x, normal(4, 32), archs=[ARCH], tuned=True)
    results = [row.cells[2] for row in raised.value.report.rows]
    assert results == ["right, emulated", "FAILED", "declined"]
    with pytest.raises(rocke.CheckError, match="FAILED"):
        scale.check(lambda x: 3 * x, archs=ARCH, flaw="illegal")
    with pytest.raises(rocke.CheckError, match=r"but the reference gives \(32, 4\)"):
        scale.check(lambda x: x.T, normal(4, 32), archs=ARCH)
    with pytest.raises(rocke.PluginError, match="the reference names 'z'"):
        scale.check(lambda z: z, archs=ARCH)


def test_each_type_is_checked_to_its_own_precision():
    @rocke.kernel
    def cubic(x: In["n"], y: Out["n"]):
        n = grid(n=64)
        y[n] = ((x[n] + 0.3) * x[n] - 0.7) * x[n]

    def reference(x, off=0):
        return ((x + 0.3) * x - 0.7) * x * (1 + off)

    def failures(off):
        try:
            report = cubic.check(lambda x: reference(x, off), archs=ARCH)
        except rocke.CheckError as error:
            report = error.report
        return [row.case.split()[0] for row in report.rows if row.failure]

    assert failures(0) == []
    assert failures(2e-5) == ["dtype=fp32"]
    assert failures(6e-3) == ["dtype=fp32", "dtype=fp16"]
    assert len(failures(5e-2)) == 3


def test_check_makes_indices_that_fit_and_inputs_that_the_author_shapes():
    @rocke.kernel
    def move(x: In["i", f32], source: In["n", i32], to: In["n", i32], y: InOut["j", f32]):
        n = grid(n=64)
        y[to[n]] = x[source[n]]

    def reference(x, source, to, y):
        seen.append((x.min(), source.max() > 8, len(set(to)) == len(to)))
        y[to] = x[source]
        return y

    seen, above_i = [], lambda random, shape, i: i + random.random(shape)
    move.check(reference, archs=ARCH, sizes={"i": (50, 60, 70)}, random={"x": above_i})
    assert [(int(least), *rest) for least, *rest in seen] == [(x, True, True) for x in (50, 60, 70)]
    with pytest.raises(rocke.ArgumentError, match="no size or scalar 'k'"):
        move.check(reference, sizes={"k": 1})
    with pytest.raises(rocke.ArgumentError, match="a has no default, so give it values"):
        axpy.check(lambda a, x: a * x)


TOTALS = '''
import numpy as np
import rocke
from rocke.dsl import In, Out, f32, grid, reduce_grid
from rocke.family import hooks

TRACES = []


@rocke.kernel(tune={"BLOCK": [128, 64]})
def totals(x: In["n", f32], total: Out["", f32], squares: Out["", f32], factor=1.0, *, BLOCK):
    """The sum takes a workspace, and the sum of squares an output that is cleared."""
    TRACES.append(BLOCK)
    part = x[n := grid(n=BLOCK)] * factor
    squares.at[()].atomic_add((part * part).sum())
    everything, is_last = reduce_grid(part.sum(), n)
    if is_last:
        total[()] = everything


operator = totals.family(lambda x, factor: (x.sum() * factor, (x * x).sum() * factor**2))
rocke_families, rocke_candidates = hooks(operator)
'''
RAMP = np.arange(300, dtype=np.float32)
SUMS = 299 * 150, 299 * 50 * 599


@pytest.fixture
def totals(own_families, tmp_path):
    (tmp_path / "sums.py").write_text(TOTALS)
    return runpy.run_path(str(tmp_path / "sums.py"))


def test_a_family_is_dispatched_explained_run_and_warmed(totals, arch):
    assert not totals["TRACES"], "making a family traces nothing"
    request = totals["operator"].signature(n=300, arch=arch)
    choice = rocke.dispatch(request)
    assert "its first constants" in choice.explanation and choice.spec.BLOCK == 128
    old = {name: np.array(9, np.float32) for name in ("total", "squares")}
    assert rocke.run("totals", RAMP, arch=arch, workspace=np.full(512, -1, np.int8), **old) == SUMS
    assert totals["operator"](RAMP, factor=-1, arch=arch) == (-SUMS[0], SUMS[1])
    assert run_case(cases("totals", arch)[-1]).failure is None
    assert rocke.warm_up([request], jobs=1)


def test_a_family_may_be_defined_again_but_may_not_take_an_installed_name(own_families):
    for step in 1, 2:
        counter(step).family(lambda x: x)
        assert rocke.run("count", np.zeros(4, np.int32)).tolist() == [step] * 4
    assert not _registry.registry().problems
    with pytest.raises(rocke.PluginError, match="an installed family is called 'gemm'"):
        counter().family(lambda x: x, name="gemm")


def test_a_familys_bundle_is_served_from_c(totals, tmp_path, monkeypatch):
    native = pytest.importorskip("rocke_engine._engine").native
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    rocke.build_bundle(tmp_path / "bundle", [totals["operator"].signature(n=300, arch=ARCH)])
    selection = native().Bundle(str(tmp_path / "bundle"), ARCH, 0).select("totals", {"n": 300})
    arrays = {"x": RAMP.copy(), "total": np.ones(4, np.float32), "squares": np.ones(4, np.float32)}
    arrays["workspace"] = np.full(512, -1, np.int8)
    with device_for(rocke.get_target(ARCH)) as (device, _), contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(device.register(x.ctypes.data, x.nbytes, writable=True))
            for name, x in arrays.items()
        }
        workspace = addresses.pop("workspace")
        selection.launch(addresses, workspace, 512)
    assert (arrays["total"][0], arrays["squares"][0]) == SUMS


@pytest.mark.slow
def test_a_family_is_tuned_and_its_table_is_followed(totals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes.csv").write_text("n,family\n5000,totals\n")
    result = CliRunner().invoke(
        main, f"tune shapes.csv -j 1 --arch {ARCH} --counted --json".split()
    )
    assert result.exit_code == 0, result.output
    table = json.loads(Path("rocke-tuning.json").read_text())
    (entry,) = table["entries"]
    entry["spec"]["BLOCK"] = 64  # whichever won, this is not the default
    Path("rocke-tuning.json").write_text(json.dumps(table))
    monkeypatch.setenv("ROCKE_TUNING", "rocke-tuning.json")
    with use_plugins({}):
        assert rocke.dispatch(totals["operator"].signature(n=5000, arch=ARCH)).spec.BLOCK == 64


@pytest.mark.slow
def test_a_family_is_a_torch_op(totals):
    torch, rocke_torch = pytest.importorskip("torch"), pytest.importorskip("rocke_torch")
    assert rocke_torch.run("totals", torch.from_numpy(RAMP), emulate=ARCH) == SUMS


@pytest.mark.slow
@pytest.mark.parametrize("way", ["variable", "plugin"])
def test_the_commands_know_a_family_from_a_file_or_a_plugin(way, tmp_path):
    (tmp_path / "sums.py").write_text(TOTALS)
    variables = {"ROCKE_KERNELS": str(tmp_path / "sums.py")}
    if way == "plugin":
        (info := tmp_path / "sums-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: sums\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[rocke]\nsums = sums\n")
        variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    script = "from rocke._cli.main import main; main()"
    command = [sys.executable, "-c", script, "check", "totals", "--arch", ARCH]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
