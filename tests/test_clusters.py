"""Clusters: a reduction through shared memory, and the ops of a multicast."""

import functools

import numpy as np
import pytest

import rocke
from rocke._runtime._interop import convert
from rocke._runtime._launch import MapArgument, Step, run
from rocke.ir import f32, global_ptr, i32, tensor_map_ptr
from rocke.lang import (
    KernelBuilder,
    block_id,
    cluster_barrier,
    cluster_rank,
    compute,
    const,
    emit,
    load,
    loop,
    store,
    thread_id,
)
from rocke.tile import TensorView, coalesced, load_tile, reduce_across_cluster, store_tile
from rocke_arch_sm90._toolchain import find_ptxas

WIDTH = 768


def build_fold(arch, cluster):
    """Two rows for each workgroup, in a loop, so that the memory is used again."""
    with KernelBuilder("fold", threads=128, target=rocke.get_target(arch), cluster=cluster) as b:
        x, out, ranks = (b.parameter(name, global_ptr) for name in ("x", "out", "ranks"))

        def step(turn, _):
            index = block_id() * 2 + turn
            source, to = (
                TensorView(p + index * (WIDTH * 4), f32, {"x": WIDTH}, {"x": 1}) for p in (x, out)
            )
            large, small = (load_tile(source, coalesced({"x": n}, source)) for n in (WIDTH, 2))
            large, small = reduce_across_cluster(
                (large, small > 0), lambda a, b: (a[0] * 0.5 + b[0], a[1] | b[1])
            )
            store_tile(to, large)
            store_tile(
                TensorView(ranks + (index * 3 + 1) * 4, i32, {"x": 2}, {"x": 1}), small.to(i32)
            )
            store(ranks + index * 12, cluster_rank())

        loop(2, step, None)
    return b.kernel


@pytest.mark.parametrize(("arch", "cluster"), [("gfx942", 1), ("sm90", 3), ("sm90", 8)])
def test_every_workgroup_gets_the_fold_in_the_order_of_the_ranks(arch, cluster):
    groups = 3 if cluster == 1 else 200
    x = np.random.default_rng(0).standard_normal((groups, cluster, 2, WIDTH), np.float32)
    out, ranks = np.zeros_like(x), np.zeros((groups, cluster, 2, 3), np.int32)
    kernel = rocke.compile_kernel(build_fold(arch, cluster), arch)
    kernel.launch(groups * cluster, x, out, ranks)
    expected = functools.reduce(lambda a, b: a * np.float32(0.5) + b, x.swapaxes(0, 1))
    assert (out == expected[:, None]).all()
    assert (ranks[..., 0] == np.arange(cluster)[:, None]).all()
    assert (ranks[..., 1:] == (x[..., :2] > 0).any(1, keepdims=True)).all()
    if cluster > 1:
        with pytest.raises(rocke.LaunchError, match=f"clusters of {cluster} .* has 4 along x"):
            kernel.launch(4, x, out, ranks)


STEPS, HALF = 16, 8 * 128


def build_multicast():
    """Each of two workgroups fetches half of a buffer for both, which is then used again."""
    with KernelBuilder("share", threads=32, target=rocke.get_target("sm90"), cluster=2) as builder:
        source, out = builder.parameter("map", tensor_map_ptr), builder.parameter("out", global_ptr)
        buffer = compute("shared_alloc", bytes=2 * HALF, align=1024)
        full, free = (compute("shared_alloc", bytes=8, align=8) for _ in range(2))
        emit("signal_init", full, count=1)
        emit("signal_init", free, count=2)
        emit("tensor_copy_fence")
        cluster_barrier()
        rank, zero = cluster_rank(), const(0, i32)

        def step(index, _):
            emit("signal_wait", free, index & 1 ^ 1)
            emit("signal_announce", full, bytes=2 * HALF)
            origin = zero, (index * 2 + rank) * 8, zero
            emit("tensor_multicast_3d", buffer + rank * HALF, source, *origin, full, const(3, i32))
            emit("signal_wait", full, index & 1)
            for half in range(2):  # The first row of each, which no swizzle moves.
                at = ((block_id() * STEPS + index) * 2 + half) * 32 + thread_id()
                store(out + at * 4, load(buffer + half * HALF + thread_id() * 4, i32))
            emit("tensor_copy_fence")
            for other in range(2):
                emit("signal_arrive_at", free, const(other, i32))

        loop(STEPS, step, None)
        cluster_barrier()
    return builder.kernel


@pytest.mark.parametrize("arch", ["sm90"])
def test_a_multicast_reaches_both_workgroups(arch):
    x = np.arange(STEPS * 16 * 32, dtype=np.int32).reshape(STEPS * 2, 8, 32)
    out = np.zeros((264, STEPS * 2, 32), np.int32)
    kernel, (tensors, place) = (
        rocke.compile_kernel(build_multicast(), arch),
        convert({"x": x, "out": out}, None),
    )
    described = MapArgument("x", 4, (32, STEPS * 16, 1), (128, x.nbytes), (32, 8, 1))
    run([Step.of(kernel, (264,), [described, "out"])], tensors, None, place)
    assert (out == x[:, 0]).all()


def test_the_size_survives_the_text_and_both_engines(monkeypatch):
    kernel = rocke.ir.parse(rocke.ir.serialize(build_fold("sm90", 4)))
    texts = set()
    for engine in ("python", "cpp"):
        monkeypatch.setenv("ROCKE_BACKEND", engine)
        texts.add(rocke.lower_kernel_to_llvm(kernel, "sm90"))
    assert kernel.cluster == 4 and len(texts) == 1 and '"nvvm.cluster_dim"="4,1,1"' in texts.pop()
    with pytest.raises(rocke.IRError, match="no lowering for cluster"):
        rocke.compile_kernel(kernel, "gfx1201")


@pytest.mark.parametrize(
    ("sizes", "words"), [([0], "have 1 to 8"), ([9], "have 1 to 8"), ([2, 4], "cluster once")]
)
def test_text_that_states_an_impossible_cluster_is_refused(sizes, words):
    ops = " ".join(f"cluster[workgroups = {size}]()" for size in sizes)
    kernel = rocke.ir.parse(f'rocke.ir 1 kernel "k" threads 32 () {{ {ops} }}')
    with pytest.raises(rocke.IRError, match=words):
        rocke.compile_kernel(kernel, "sm90")


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas, from nvidia-cuda-nvcc")
def test_ptxas_takes_the_ops():
    for kernel in build_fold("sm90", 3), build_multicast():
        compiled = rocke.compile_kernel(kernel, "sm90")
        assert f".reqnctapercluster {kernel.cluster}, 1, 1" in compiled.assembly()
        assert compiled.resources.vector_registers


@pytest.mark.parametrize(
    ("name", "cluster", "words"),
    [("gfx950", 2, "gfx950 has no clusters"), ("sm90", 9, "9 > 8 cap"), ("sm90", 0, "positive")],
)
def test_a_cluster_that_the_target_lacks_is_refused(name, cluster, words):
    with pytest.raises(rocke.IRError, match=f"test_clusters.py.*{words}"):
        build_fold(name, cluster)
