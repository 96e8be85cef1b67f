"""`@rocke.kernel` as its author meets it: calls, constants and tuning."""

from __future__ import annotations

import functools
import logging
import runpy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import rocke
from paper_gpu import Tensor as PaperTensor
from paper_gpu import paper_gpu
from rocke._runtime._replay import Replayer
from rocke.dsl import (
    In,
    InOut,
    Out,
    current_target,
    dot,
    f16,
    f32,
    grid,
    i32,
    i64,
    maximum,
    pipelined,
    tiles,
    u4,
    zeros,
)
from rocke.testing import cases, run_case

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
