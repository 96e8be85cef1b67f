"""The bundles that the first release made keep serving, in C and in Python, by their own rules."""

import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke_engine._engine import native
from rocke_family_attention import unified_attention
from rocke_family_gemm import GemmRequest, grouped_matmul, matmul
from test_c_runtime import launch, normal

STORED = Path(__file__).parents[1] / "cpp" / "tests"
GEMM, ATTENTION, GROUPED = (STORED / f"bundle-v1{x}" for x in ("", "-attention", "-grouped"))
ARCH, PAGE, SCALE = "gfx942", 16, 32**-0.5


@pytest.fixture
def in_c(monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))

    def run(folder, family, fields, arrays):
        selection = native().Bundle(str(folder), ARCH, 0).select(family, fields)
        launch(selection, arrays, rocke.get_target(ARCH))

    return run


def served_from(folder):
    return rocke.serve(rocke.open_bundle(folder), compile=False)


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float16)


def test_a_product_is_served(in_c):
    a, b, c = integers(70, 45), integers(99, 45), np.empty((70, 99), np.float16)
    in_c(GEMM, "gemm", {"M": 70, "N": 99, "K": 45}, {"a": a, "b": b, "c": c})
    with served_from(GEMM):
        results = c, matmul(a, b.T, arch=ARCH)
    for result in results:
        np.testing.assert_array_equal(result, np.float64(a) @ b.T)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_grouped_product_is_served(in_c, dtype):
    a, b, sizes = integers(50, 136), integers(4, 72, 136), np.array([7, 0, 40, 3], dtype)
    c = np.empty((50, 72), np.float16)
    fields = {"total": 50, "groups": 4, "N": 72, "K": 136, "sizes_dtype": dtype}
    in_c(GROUPED, "grouped_gemm", fields, {"a": a, "b": b, "c": c, "group_sizes": sizes})
    with served_from(GROUPED):
        results = c, grouped_matmul(a, b.swapaxes(1, 2), sizes, arch=ARCH)
    for result in results:
        np.testing.assert_array_equal(result, np.einsum("mk,mnk->mn", a, b.repeat(sizes, 0)))


def paged(queries, keys):
    """The arrays of a causal attention over shuffled pages, and its result."""
    pages = -(-max(keys) // PAGE)
    table = np.random.default_rng(0).permutation(len(keys) * pages).reshape(-1, pages)
    q, (k, v) = normal(sum(queries), 4, 32), normal(2, table.size, PAGE, 2, 32)
    starts, expected = np.cumsum([0, *queries]), []
    for rows, own, length in zip(np.split(q, starts[1:-1]), table, keys, strict=True):
        x, y = (np.float64(z[own]).reshape(-1, 2, 32)[:length].repeat(2, 1) for z in (k, v))
        weights = np.exp(np.einsum("qhd,khd->hqk", rows, x) * SCALE)
        weights *= np.tri(len(rows), length, length - len(rows))
        expected.append(np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), y))
    lists = {"cu_seqlens_q": starts, "seqused_k": keys, "block_table": table}
    arrays = {"q": q, "k": k, "v": v, **{name: np.int32(x) for name, x in lists.items()}}
    return arrays, np.concatenate(expected)


@pytest.mark.parametrize(("queries", "keys"), [([1, 1], [700, 33]), ([20, 1, 5], [20, 90, 64])])
def test_a_paged_attention_with_splits_is_served(in_c, queries, keys):
    arrays, expected = paged(queries, keys)
    from_c, from_python = np.full((2, *expected.shape), np.nan, np.float16)
    fields = {"batch": len(keys), "seqlen_q": max(queries), "seqlen_k": max(keys), "hdim_q": 32}
    fields |= {"nhead_q": 4, "nhead_k": 2, "page_size": PAGE, "causal": "bottom_right"}
    fields |= {"inputs": "block_table,cu_seqlens_q,seqused_k"}
    in_c(ATTENTION, "attention", fields, arrays | {"out": from_c})
    with served_from(ATTENTION):
        unified_attention(
            **arrays, out=from_python, max_seqlen_q=max(queries), max_seqlen_k=max(keys),
            softmax_scale=SCALE, causal=True, window_size=(-1, -1), softcap=0,
            q_descale=None, k_descale=None, v_descale=None, arch=ARCH,
        )  # fmt: skip
    for result in from_c, from_python:
        np.testing.assert_allclose(result, expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("folder", [GEMM, ATTENTION, GROUPED], ids=lambda folder: folder.name)
def test_opening_one_says_why_it_should_be_rebuilt(folder, caplog):
    assert rocke.open_bundle(folder).version == 1
    in_python, in_c = (
        re.search("rebuild the bundle.*: (.* trust lengths.* unwritten.* overlap)", warning)[1]
        for warning in (caplog.text, native().Bundle(str(folder), ARCH, 0).warning())
    )
    assert in_python == in_c


def test_one_is_rebuilt_in_its_own_folder(tmp_path):
    folder = shutil.copytree(GEMM, tmp_path / "kernels")
    rocke.build_bundle(folder, [GemmRequest(33, 33, 33, arch=ARCH)], binaries=False)
    assert native().Bundle(str(folder), ARCH, 0).warning() == ""


def test_a_new_bundle_is_of_version_2_and_opens_in_silence(tmp_path, caplog):
    bundle = rocke.build_bundle(tmp_path, [GemmRequest(33, 33, 33, arch=ARCH)], binaries=False)
    assert (bundle.version, caplog.text) == (2, "")
    assert native().Bundle(str(tmp_path), ARCH, 0).warning() == ""


@pytest.mark.parametrize("copy", [False, True])
def test_the_rows_that_an_old_kernel_leaves_out_hold_no_old_memory(copy, monkeypatch):
    used = {"empty": lambda shape, dtype: np.full(shape, 7, dtype)}
    monkeypatch.setattr("rocke._runtime._interop.np", types.SimpleNamespace(**vars(np) | used))
    a, b, sizes = integers(50, 136), integers(2, 72, 136).swapaxes(1, 2), np.int32([7, 13])
    given = np.ones((50, 72), np.float16)
    with served_from(GROUPED), rocke.emulate(copy=copy):
        fresh = grouped_matmul(a, b, sizes, arch=ARCH)
        grouped_matmul(a, b, sizes, out=given, arch=ARCH)
    np.testing.assert_array_equal(fresh[:20], np.einsum("mk,mkn->mn", a[:20], b.repeat(sizes, 0)))
    assert (fresh[20:] == 0).all()
    assert (given[20:] == 1).all()

    arrays, expected = paged([2, 3], [40, 9])
    q, k, v = np.concatenate([arrays.pop("q"), normal(4, 4, 32)]), arrays.pop("k"), arrays.pop("v")
    with served_from(ATTENTION), rocke.emulate(copy=copy):
        out = rocke.run("attention", q, k, v, **arrays, causal="bottom_right", arch=ARCH)
    np.testing.assert_allclose(out[:5], expected, rtol=0, atol=3e-3)
    assert (out[5:] == 0).all()


def test_c_refuses_a_workspace_that_an_array_starts_in():
    fields = {"batch": 1, "seqlen_q": 1, "seqlen_k": 99, "nhead_q": 4, "nhead_k": 2, "hdim_q": 32}
    fields |= {"page_size": PAGE, "inputs": "block_table,cu_seqlens_q,seqused_k"}
    selection = native().Bundle(str(ATTENTION), ARCH, 0).select("attention", fields)
    names = "q", "k", "v", "out", "block_table", "cu_seqlens_q", "seqused_k"
    addresses = {name: n << 20 for n, name in enumerate(names, 1)}
    with pytest.raises(RuntimeError, match="workspace is written, but overlaps v"):
        selection.launch(addresses, addresses["v"] - 64, 2**19)


def test_a_bundle_from_before_epilogues_does_not_stand_in_for_one():
    bundle = rocke.open_bundle(GEMM)
    assert bundle.plan(GemmRequest(4, 4, 4, arch="gfx942"))
    with pytest.raises(rocke.UnsupportedError, match="nor a kernel that can stand in"):
        bundle.plan(GemmRequest(4, 4, 4, activation="relu", arch="gfx942"))
