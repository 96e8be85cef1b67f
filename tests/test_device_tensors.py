"""Device tensors, streams and graphs, on whichever GPU torch has. They skip without one."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke.dsl import In, InOut, grid
from rocke.ir import f32, global_ptr
from rocke.lang import KernelBuilder, load, store, thread_id
from rocke_family_attention import AttentionRequest, scaled_dot_product_attention
from rocke_family_gemm import GemmRequest, matmul

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SPLIT = (64, 384, 7168)


@pytest.fixture
def emulation():
    """These tests are not emulated."""


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def operands(m, n, k):
    return integers(m, k), integers(n, k).T


def assert_product(result, a, b):
    assert torch.equal(result, (a.double() @ b.double()).to(result.dtype))


def plan_for(*shape):
    return rocke.dispatch(GemmRequest(*shape, "bf16")).compile()


def keep_busy():
    torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: operands(2200, 2304, 328),
        lambda: (integers(328, 2200).T, integers(328, 2304)),
        lambda: (integers(3, 200, 136), integers(136, 72)),
        lambda: (integers(2, 70, 3, 64).transpose(1, 2), integers(2, 1, 64, 48)),
        lambda: (integers(70, 132)[:, 1:], integers(131, 50)[:, ::2]),
        lambda: (integers(1, 64).expand(200, 64), integers(64, 200)),
        lambda: (integers(64), integers(64, 8)),
        lambda: operands(200, 200, 0),
        lambda: operands(0, 8, 8),
        lambda: operands(*SPLIT),
    ],
)
def test_matmul_takes_torch_tensors_and_so_does_its_replay(make):
    kept = [make() for _ in range(3)]
    for (a, b), result in zip(kept, [matmul(a, b) for a, b in kept], strict=True):
        assert_product(result, a, b)


def test_a_product_is_right_for_each_new_count_of_rows():
    a, b = operands(200, 384, 7168)
    for rows in range(65, 200, 5):
        assert_product(matmul(a[:rows], b), a[:rows], b)


def test_decoding_is_right_for_each_new_length():
    q, cache = integers(2, 8, 1, 128) / 8, integers(2, 2, 8, 1400, 128)
    for length in range(1100, 1400, 17):
        k, v = cache[..., :length, :].contiguous()
        expected = torch.softmax(q.double() @ k.double().mT / 128**0.5, -1) @ v.double()
        result = scaled_dot_product_attention(q, k, v)
        torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=2**-9)


def test_a_replay_notices_an_output_that_is_an_input_or_is_less_aligned():
    plan, (a, b) = plan_for(256, 256, 256), operands(256, 256, 256)
    spare = torch.zeros(256 * 256 + 1, dtype=a.dtype, device="cuda")
    for out in (spare[:-1].view(256, 256), spare[1:].view(256, 256), a):
        before = a.clone()
        assert plan(a, b, out=out) is out
        assert_product(out, before, b)


@pytest.mark.parametrize(
    "shape", [(1, 8192, 8192), (64, 28672, 4096), (1024, 1024, 8192), (4096, 4096, 4096)]
)
def test_a_long_walk_on_a_full_gpu_is_right_every_time(shape):
    """A race between a buffer's readers and its next copy shows only under such load."""
    a, b = operands(*shape)
    expected = (a.double() @ b.double()).bfloat16()
    assert sum(not torch.equal(matmul(a, b), expected) for _ in range(300)) == 0


def test_an_output_over_2_gib():
    a, b = operands(33000, 33000, 8)
    result = matmul(a, b)
    for rows in (slice(0, 300), slice(-300, None)):
        assert_product(result[rows], a[rows], b)


@pytest.mark.parametrize("how", ["current", "given", "handle"])
def test_a_launch_follows_a_side_stream_that_fills_a_late(how):
    (late, b), side = operands(256, 256, 256), torch.cuda.Stream()
    for _ in range(2):
        a = torch.zeros_like(late)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            keep_busy()
            a.copy_(late)
            result = matmul(a, b) if how == "current" else None
        if how != "current":
            result = matmul(a, b, stream=side if how == "given" else side.cuda_stream)
        side.synchronize()
        assert_product(result, late, b)


@pytest.mark.parametrize("default", [0, 1, "object"])
def test_the_default_stream_can_be_given_while_another_is_current(default):
    plan, (late, b) = plan_for(256, 256, 256), operands(256, 256, 256)
    stream = torch.cuda.default_stream() if default == "object" else default
    for _ in range(3):
        a, out = torch.zeros_like(late), torch.zeros_like(late)
        keep_busy()
        a.copy_(late)
        with torch.cuda.stream(torch.cuda.Stream()):
            plan(a, b, out=out, stream=stream)
        torch.cuda.synchronize()
        assert_product(out, late, b)


def test_a_call_keeps_no_tensor_alive():
    plan, a, b = plan_for(256, 256, 256), integers(256, 256), integers(256, 256)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        plan(a, b)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_a_tensor_with_no_memory_is_refused_even_by_a_replay():
    a, b = operands(64, 64, 64)
    matmul(a, b)
    b.untyped_storage().resize_(0)
    with pytest.raises(rocke.ArgumentError, match="b has no memory"):
        matmul(a, b)
    with pytest.raises(rocke.ArgumentError, match="no plain memory"):
        torch.vmap(lambda row: matmul(row, a))(a)


def test_autograd_notices_an_overwritten_tensor():
    (a, b), weight = operands(64, 64, 64), integers(64, 64).requires_grad_()
    for out in (integers(64, 64), integers(64, 64)):
        loss = (weight * out).sum()
        matmul(a, b, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_inference_tensor_can_receive_a_copy():
    with torch.inference_mode():
        out = integers(64, 64).T
    a, b = operands(64, 64, 64)
    assert_product(plan_for(64, 64, 64)(a, b, out=out), a, b)


def test_split_k_runs_on_two_streams_at_once():
    plan, streams = plan_for(*SPLIT), [torch.cuda.Stream() for _ in range(2)]
    problems = [operands(*SPLIT) for _ in range(20)]
    assert plan.workspace_bytes
    plan(*problems[0])
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            keep_busy()
    results = [plan(a, b, stream=streams[n % 2]) for n, (a, b) in enumerate(problems)]
    torch.cuda.synchronize()
    for result, (a, b) in zip(results, problems, strict=True):
        assert_product(result, a, b)


@pytest.mark.parametrize("shape", [SPLIT, (2048, 2048, 512), (65, 33, 17)])
def test_a_graph_replays_with_new_inputs_and_a_dirty_workspace(shape):
    plan, (a, b) = plan_for(*shape), operands(*shape)
    out = torch.empty(shape[:2], dtype=a.dtype, device="cuda")
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        plan(a, b, out=out, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        allocated = plan(a, b)
    for _ in range(2):
        a.copy_(integers(*a.shape))
        workspace.fill_(0xFF)
        graph.replay()
        assert_product(out, a, b)
        assert_product(allocated, a, b)


def test_a_captured_decode_reads_its_length_on_the_device():
    q, k = (torch.zeros(shape, device="cuda").half() for shape in ((1, 1, 1, 32), (64, 16, 1, 32)))
    v = k + torch.arange(1, 1025, device="cuda").half().view(64, 16, 1, 1)
    table, lengths = torch.arange(64, device="cuda").int()[None], torch.ones(1, device="cuda").int()
    sizes = {"batch": 1, "nhead_q": 1, "nhead_k": 1, "seqlen_q": 1, "seqlen_k": 1024, "hdim_q": 32}
    request = AttentionRequest(**sizes, page_size=16, inputs="block_table,seqused_k")
    plan, out = rocke.dispatch(request).compile(), torch.empty_like(q)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan(q, k, v, out, block_table=table, seqused_k=lengths, workspace=workspace)
    assert workspace.fill_(0xFF).numel()
    lengths.fill_(100)
    graph.replay()
    assert (out == 50.5).all()


def test_a_thread_that_has_never_used_the_gpu_can_launch():
    plan, (a, b) = plan_for(64, 64, 64), operands(64, 64, 64)
    outs = [torch.zeros_like(a) for _ in range(8)]
    for out in outs:
        plan(a, b, out=out).zero_()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out: plan(a, b, out=out), outs))
    for out in outs:
        assert_product(out, a, b)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OnlyInterface:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_either_protocol_is_enough(wrap, dtype):
    a, b = integers(200, 80, dtype=dtype)[8:, :72], integers(96, 72, dtype=dtype).T
    out = torch.zeros(192, 96, device="cuda")
    matmul(wrap(a), wrap(b), out=wrap(out))
    assert_product(out, a, b)
    with pytest.raises(rocke.ArgumentError, match="pass out="):
        matmul(wrap(a), wrap(b))


def test_cupy_arrays_give_a_cupy_array_on_their_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a, b = (cupy.ones(shape, cupy.float16) for shape in (SPLIT[::2], SPLIT[:0:-1]))
        assert (matmul(a, b, out_dtype="fp32").get() == SPLIT[2]).all()


def test_cupy_scratch_outlives_kernels_on_another_stream():
    cupy, side = pytest.importorskip("cupy"), torch.cuda.Stream()
    a, b = (cupy.ones(shape, cupy.float16) for shape in (SPLIT[::2], SPLIT[:0:-1]))
    out = matmul(a[::-1], b, out_dtype="fp32")
    with torch.cuda.stream(side):
        keep_busy()
    matmul(a, b, out=out, stream=side)
    fresh = [cupy.full(2**power, 7, "u1") for power in range(12, 20) for _ in range(2)]
    side.synchronize()
    assert all((array == 7).all() for array in fresh)
    assert (out == SPLIT[2]).all()


def test_with_two_libraries_the_kernel_follows_both():
    cupy, (a, late) = pytest.importorskip("cupy"), [x.half() for x in operands(64, 64, 64)]
    theirs, b = cupy.asarray(a), torch.zeros_like(late)
    matmul(theirs, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        b.copy_(late)
        result = matmul(theirs, b)
    assert_product(torch.as_tensor(result, device="cuda"), a, late)


def test_a_tensor_in_the_wrong_place_is_named():
    a, b = operands(8, 8, 8)
    with pytest.raises(rocke.ArgumentError, match="b is on cpu; move it to the GPU"):
        matmul(a, b.cpu())
    with pytest.raises(rocke.ArgumentError, match="b is on GPU 0.*but out is on the host"):
        matmul(a, b, out=np.zeros((8, 8), np.float32))
    other = "gfx942" if rocke.get_device_arch() == "gfx950" else "gfx950"
    with pytest.raises(rocke.ArgumentError, match=f"the kernel is for {other}"):
        matmul(a, b, arch=other)


def test_a_kernel_of_ones_own_takes_them_too():
    with KernelBuilder("double", threads=64) as builder:
        address = builder.parameter("x", global_ptr) + thread_id() * 4
        store(address, load(address, f32) * 2)
    x = torch.arange(64.0, device="cuda")
    rocke.compile_kernel(builder.kernel).launch(1, x)
    assert x.tolist() == list(range(0, 128, 2))


def test_bench_reports_a_ratio_to_torch_and_draws_it(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = ["bench", "gemm", "--rounds", "3", "--json", "--plot", str(tmp_path / "plot.svg")]
    (case,) = json.loads(CliRunner().invoke(main, arguments).stdout)["cases"]
    assert case["ratios"]["torch"] == case["seconds"]["torch"] / case["seconds"]["rocKE"]
    assert "M=512 N=512 K=512" in (tmp_path / "plot.svg").read_text()


def test_a_captured_dropout_draws_a_new_mask_at_each_replay():
    q, v = integers(1, 1, 64, 64) * 0, torch.eye(64, device="cuda").bfloat16()[None, None]
    scaled_dot_product_attention(q, q, v, dropout_p=0.5, seed=integers(1, dtype=torch.int64))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights = scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    masks = [graph.replay() or weights > 0 for _ in range(2)]
    assert 0.4 < (masks[0] != masks[1]).float().mean() < 0.6


def test_a_kernel_is_tuned_on_its_own_tensors_and_then_replayed(tmp_path, monkeypatch, caplog):
    @rocke.kernel(tune={"BLOCK": [256, 1024]})
    def step(rate: float, gradient: In["n"], weight: InOut["n"], *, BLOCK):
        n = grid(n=BLOCK)
        weight[n] -= rate * gradient[n]

    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))
    caplog.set_level("INFO", "rocke")
    for count in *range(5000, 5064, 8), 5000, 80:
        gradient, weight = integers(count), integers(count)
        wanted = weight - 2 * gradient
        assert step(2.0, gradient, weight) is weight
        assert torch.equal(weight, wanted)
    assert caplog.text.count("step takes") == 4

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(2.0, gradient, weight)
    graph.replay()
    assert torch.equal(weight, wanted - 2 * gradient)
