"""The kernels of examples/kernels are right on every target, from one source, and are short."""

import ast
import functools
import runpy

import numpy as np
import pytest

from manual import ROOT

FOLDER = ROOT / "examples" / "kernels"
MOST_LINES = {
    "softmax": 10,
    "add_rms_norm": 10,
    "top_k_softmax": 8,
    "counting_sort": 15,
    "matmul": 12,
    "stream_k_matmul": 16,
    "cluster_softmax": 12,
    "int4_matmul": 14,
    "flash_attention": 30,
}


@functools.cache
def example(file, name=None):
    return runpy.run_path(str(FOLDER / f"{file}.py"))[name or file]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def is_right(kernel, reference, arch, **options):
    rows = kernel.check(reference, archs=arch, **options).rows
    return rows and all(row.error <= 1 for row in rows)


@pytest.mark.parametrize("file", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_it_is_short(file):
    text = (FOLDER / f"{file}.py").read_text()
    *_, last = (x for x in ast.parse(text).body if isinstance(x, ast.Import | ast.ImportFrom))
    assert len(list(filter(None, text.splitlines()[last.end_lineno :]))) <= MOST_LINES[file]


def test_softmax(arch):
    assert is_right(example("softmax"), softmax, arch, sizes={"col": (1, 5001, 20480)})


def test_softmax_takes_rows_that_begin_with_minus_infinity(arch):
    x = np.random.default_rng(0).standard_normal((2, 5000)).astype(np.float32)
    x[0, :4500], x[1] = -np.inf, x[1] - 1e4
    assert is_right(example("softmax"), softmax, arch, x=x)


def test_cluster_softmax(arch):
    x = np.random.default_rng(0).standard_normal((3, 20001)).astype(np.float32)
    x[0, :17000], x[1] = -np.inf, x[1] - 1e4
    assert is_right(example("cluster_softmax"), softmax, arch, x=x)


def test_add_rms_norm(arch):
    def reference(x, r, w):
        y = (x + r) * w / np.sqrt(((x + r) ** 2).mean(1, keepdims=True) + 1e-6)
        scale = abs(y).max(1) / 448
        return x + r, y / scale[:, None], scale

    assert is_right(example("add_rms_norm"), reference, arch, sizes={"c": (333, 7168, 4096)})


def test_top_k_softmax(arch):
    def reference(logits, k):
        ids = np.argsort(-logits, 1, kind="stable")[:, :k]
        return np.take_along_axis(softmax(logits), ids, 1), ids

    assert is_right(example("top_k_softmax"), reference, arch, sizes={"e": (9, 160, 256)})
    assert is_right(example("top_k_softmax"), reference, arch, sizes={"e": 60}, k=3, dtype="fp32")


def test_counting_sort(arch):
    keys = np.random.default_rng(0).integers(0, 100, 3001, np.int32)
    order, ends = example("counting_sort")(keys, bins=100, arch=arch)
    np.testing.assert_array_equal(np.sort(order), np.arange(3001))
    np.testing.assert_array_equal(keys[order], np.sort(keys))
    np.testing.assert_array_equal(ends, np.bincount(keys).cumsum())


def test_matmul(arch):
    assert is_right(example("matmul"), lambda a, b: a @ b, arch, sizes={"k": (97, 400, 512)})


@pytest.mark.parametrize(
    ("k", "n"),
    [(333, 135), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(334, 134), (333, 136)])],
)
def test_matmul_does_not_spill_where_rows_are_not_aligned(arch, k, n):
    normal = np.random.default_rng(0).standard_normal
    a, b = (normal(shape).astype(np.float16) for shape in [(131, k), (k, n)])
    (row,) = example("matmul").check(lambda a, b: a @ b, a, b, archs=arch).rows
    assert row.error <= 1 and row.spills == 0


def test_stream_k_matmul(arch):
    sizes = {"m": (130, 100), "n": (136, 120), "k": (808, 1600)}
    assert is_right(example("stream_k_matmul"), lambda a, b: a @ b, arch, sizes=sizes, dtype="bf16")


def test_int4_matmul(arch):
    def reference(a, w, s):
        return a @ ((w - 8) * s.repeat(128, 1)[:, : w.shape[1]]).T

    assert is_right(example("int4_matmul", "w4a16"), reference, arch, sizes={"k": (193, 800, 768)})


def test_flash_attention(arch):
    def reference(q, k, v):
        k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
        return softmax(np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)) @ v

    sizes = {
        "h": (6, 2),
        "g": (2, 2),
        "m": (300, 384),
        "n": (333, 384),
        "d": (80, 128),
        "b": (2, 1),
    }
    assert is_right(example("flash_attention"), reference, arch, sizes=sizes)
