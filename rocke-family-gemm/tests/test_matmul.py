"""`matmul` and plans, as users call them."""

import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke_family_gemm import GemmRequest, matmul

BF16 = ml_dtypes.bfloat16
SMALL = {"tile_m": 32, "tile_n": 32, "tile_k": 32, "warp_m": 1, "warp_n": 1}


def integers(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed + len(shape)).integers(-4, 5, shape).astype(dtype)


def assert_product(result, a, b):
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(result, exact.astype(result.dtype), strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((8,), (8,)),
        ((5, 8), (8,)),
        ((8,), (3, 8, 6)),
        ((2, 1, 5, 8), (3, 8, 6)),
        ((0, 5, 8), (8, 6)),
    ],
)
def test_shapes_follow_the_rules_of_the_operator(left, right):
    a, b = integers(*left), integers(*right, seed=1)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize(("dtype", "digits"), [(np.float16, 11), (BF16, 8)])
def test_ties_round_to_even(arch, dtype, digits):
    a = np.array([[2**digits, extra] for extra in (1, 3, 5, 1.5)], dtype)
    result = matmul(a, np.array([[1, -1], [1, -1]], dtype), arch=arch).astype(np.float64)
    assert (result[:, 0] - 2**digits).tolist() == [0, 4, 4, 2]
    assert (result[:, 1] == -result[:, 0]).all()


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_nan_and_infinity_reach_only_their_own_results(arch, dtype):
    a, b = np.ones((24, 40), dtype), np.ones((40, 24), dtype)
    a[3, 39], b[0, 5] = np.nan, np.inf
    expected = np.full((24, 24), 40.0)
    expected[:, 5], expected[3] = np.inf, np.nan
    np.testing.assert_array_equal(matmul(a, b, arch=arch).astype(np.float64), expected)


def sparse(shape, strides, dtype=np.float16):
    """An array in memory of which only the touched pages exist."""
    size = sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) + 16
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 * (sys.platform == "linux"))
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, flags), 0, strides)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "strides", "is_wide"),
    [
        ((1, 40, 40), (0, 2**27, 2), True),  # one tile spans 4 GiB
        ((1, 4200, 40), (0, 2**20, 2), False),  # later tiles start past 4 GiB
        ((3, 40, 40), (2**32, 80, 2), False),
    ],
)
def test_tensors_over_4_gib(arch, shape, strides, is_wide):
    a, out, b = sparse(shape, strides), sparse(shape, strides), integers(40, 40)
    a[...] = integers(*shape)
    assert_product(matmul(a, b, out=out, arch=arch), a, b)
    # The same strides along K, in B.
    left = integers(8, shape[1])
    assert_product(matmul(left, a, out_dtype="fp32", arch=arch), left, a)
    request = GemmRequest(shape[1], 40, 40, lda=strides[1] // 2, arch=arch)
    assert rocke.dispatch(request).spec.wide == is_wide


def test_split_k_gives_the_same_bits_whatever_the_workspace_held(arch):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(BF16) for shape in ((16, 8192), (8192, 64)))
    plan = rocke.dispatch(GemmRequest(16, 64, 8192, "bf16", out_dtype="fp32", arch=arch)).compile()
    assert len(plan.kernels) == 2
    assert plan.workspace_bytes == plan.spec.split_k * 16 * 64 * 4
    runs = [plan(a, b, workspace=np.full(plan.workspace_bytes, n, np.uint8)) for n in (0, 255, 7)]
    assert runs[0].tobytes() == runs[1].tobytes() == runs[2].tobytes()
    np.testing.assert_allclose(runs[0], a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)


def test_a_plan_takes_other_sizes_layouts_and_alignments(arch):
    plan = rocke.dispatch(GemmRequest(4096, 4096, 4096, arch=arch)).compile()
    a, b = integers(301, 73)[:, 1:], integers(72, 264)
    out = np.zeros((264, 301), np.float16).T
    assert_product(plan(a, b), a, b)
    assert_product(plan(a, b, out=out), a, b)


def test_the_output_may_be_an_input():
    a, b = integers(200, 200), integers(200, 200, seed=1)
    before = a.copy()
    assert_product(matmul(a, b, out=a), before, b)


def test_read_only_and_misplaced_inputs_are_read():
    raw = bytes(1) + integers(9, 9).tobytes()
    a = np.frombuffer(raw, np.float16, offset=1).reshape(9, 9)
    assert_product(matmul(a, a), a, a)


A, B = integers(8, 16), integers(16, 24)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": B[:15]}, "K is 16 in a, but 15 in b"),
        ({"a": A[0, 0, ...]}, "at least one axis"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, "batch axes"),
        ({"a": A.tolist()}, "a is a list; pass a NumPy array or a device tensor"),
        ({"a": A.astype(np.float32)}, "a's dtype 'fp32' is not supported.*fp16, bf16"),
        ({"a": A.astype(">f2")}, "a's dtype '>f2' is not supported"),
        ({"b": B.astype(BF16)}, "a is fp16 and b is bf16"),
        ({"b": B[:, :8]}, r"out has the shape \(8, 24\), but needs \(8, 8\)"),
        ({"out_dtype": "fp32"}, "out_dtype is fp32 and out is fp16"),
        ({"out": np.broadcast_to(A[0, 0], (8, 24))}, "read-only"),
        ({"arch": "gfx90a"}, "unknown arch 'gfx90a';.* gfx942, gfx950"),
        ({"arch": ""}, "unknown arch ''"),
        ({"spec": {**SMALL, "tile_k": 20}}, "use a multiple of 16"),
        ({"spec": {**SMALL, "dtype_a": "bf16", "dtype_b": "bf16"}}, "dtype is fp16"),
        ({"spec": {**SMALL, "split_k": 2}, "workspace": np.zeros(8)}, "64 bytes.*needs 1536"),
        ({"stream": "main"}, "a stream is"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(arguments, message, emulation):
    out = np.full((8, 24), 7, np.float16)
    with pytest.raises(rocke.RockeError, match=message):
        matmul(**{"a": A, "b": B, "out": out, **arguments})
    assert (out == 7).all()
    assert not emulation.counters["workgroups"]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (A[:, :7], B[:7], "vector_a=8 must divide K=7"),
        (A.astype(BF16), B.astype(BF16), "dtype is bf16, but the spec has fp16"),
        (np.stack([A, A]), B, "batch is 2"),
    ],
)
def test_a_plan_refuses_what_its_kernel_cannot_do(a, b, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        rocke.dispatch(GemmRequest(8, 24, 16)).compile()(a, b)


def test_threads_dispatch_compile_and_launch_at_once():
    def work(seed):
        a, b = integers(40 + seed, 48, seed=seed), integers(48, 32 + seed % 2)
        with rocke.emulate(check=True, copy=seed % 3 == 0):
            assert_product(matmul(a, b, arch=("gfx942", "gfx950")[seed // 4 % 2]), a, b)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(32)))) == 32


def test_the_first_emulated_launch_says_so_once(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    code = (
        "import numpy, rocke_family_gemm as gemm\n"
        "for _ in range(2): gemm.matmul(*numpy.ones((2, 8, 8), 'f2'), arch='gfx950')"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stderr.count("emulated") == 1
