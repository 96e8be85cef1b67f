"""The sm90 kernels, assembled by ptxas. This needs no GPU."""

import pytest

import rocke
from rocke.ir import f16, f32, global_ptr
from rocke.lang import KernelBuilder, loop
from rocke.plugin import Case
from rocke.testing import cases
from rocke.tile import Load, Mma, TensorView, load_tile, shared_memory, store_tile, wait
from rocke_arch_sm90._toolchain import assemble, find_ptxas
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
from rocke_family_gemm import GemmRequest

pytestmark = pytest.mark.skipif(not find_ptxas(), reason="needs ptxas, from nvidia-cuda-nvcc")

SHAPES = [
    (4096, 4096, 4096),
    (4096, 4096, 0),
    (1024, 1024, 4096),
    (1028, 1028, 1028),
    (64, 8192, 8192),
]
REQUESTS = [
    Case(name=f"{shape}-{layout}", request=GemmRequest(*shape, "bf16", layout=layout, arch="sm90"))
    for shape in SHAPES
    for layout in ("RCR", "CRC")
]
SIZES = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 4096, "seqlen_k": 4096}
REQUESTS += [
    Case(name=f"prefill-d{size}", request=AttentionRequest(**SIZES, hdim_q=size, arch="sm90"))
    for size in (64, 128, 256)
]
REQUESTS += [
    Case(name=name, request=AttentionRequest(**SIZES, **fields, hdim_q=128, arch="sm90"))
    for name, fields in {
        "sparse": {"block_q": 128, "block_k": 128, "inputs": "block_mask"},
        "fp8-products": {"products": "fp8", "dtype": "fp8"},
    }.items()
]
PAGED = {"page_size": 16, "inputs": "block_table,seqused_k", "hdim_q": 128, "arch": "sm90"}
REQUESTS += [
    Case(name=f"paged-{n}", request=AttentionRequest(**SIZES | {"seqlen_q": n}, **PAGED))
    for n in (1, 4096)
]
REQUESTS += [
    Case(name=f"fp8-{name}", request=GemmRequest(4096, 4096, 4096, "fp8", **fields, arch="sm90"))
    for name, fields in {"transposed": {"layout": "RRR"}, "fast": {"fast_accum": True}}.items()
]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "case",
    REQUESTS
    + [
        pytest.param(case, marks=pytest.mark.slow)
        for case in cases("gemm", "sm90") + cases("grouped_gemm", "sm90")
    ],
    ids=lambda case: case.name,
)
def test_a_kernel_has_no_spills_and_no_serialised_wgmma(case):
    choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
    for kernel in choice.compile().kernels:
        report = assemble(kernel.binary, find_ptxas())
        assert " 0 bytes stack frame, 0 bytes spill stores" in report
        assert " smem" not in report  # static, of which most drivers allow only 48 KiB
        assert "wgmma" not in report.replace(kernel.name, ""), report


@pytest.mark.slow
def test_interleaved_prefill_waits_for_the_scores_while_the_values_are_multiplied():
    plan = rocke.dispatch(AttentionRequest(**SIZES, hdim_q=128, arch="sm90")).compile()
    assert b"wgmma.wait_group.sync.aligned 1;" in plan.kernels[0].binary


@pytest.mark.parametrize(("rows", "fences"), [(1, 2), (4096, 1)])
def test_threads_that_read_a_buffer_themselves_fence_before_they_free_it(rows, fences):
    request, spec = GemmRequest(rows, 8192, 8192, arch="sm90"), {"epilogue": "default"}
    candidate = rocke.dispatch(request).candidate
    plan = rocke.dispatch(request, candidate=candidate, spec=spec).compile()
    assert plan.kernels[0].binary.count(b"fence.proxy.async") == fences  # one is for the start


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fields", "present", "absent"),
    [
        ({}, [b"wgmma.mma_async", b"cp.async.bulk.tensor", b"mbarrier.try_wait"], b"mma.sync"),
        ({"lda": 4100}, [b"mma.sync", b"cp.async.ca"], b"bulk"),
        ({"lda": 4097}, [b"mma.sync"], b"cp.async"),
        ({"ldb": -4096}, [b"mma.sync"], b"cp.async"),
        ({"batch": 2, "batch_stride_a": -(2**24)}, [b"mma.sync", b"cp.async.cg"], b"bulk"),
    ],
)
def test_what_the_copy_engine_cannot_take_gets_a_slower_kernel(fields, present, absent):
    request = GemmRequest(4096, 4096, 4096, **fields, arch="sm_90a")
    ptx = rocke.dispatch(request).compile().kernels[0].binary
    assert all(instruction in ptx for instruction in present)
    assert absent not in ptx


def square(base, dtype, axes):
    return TensorView(base, dtype, dict.fromkeys(axes, 64), {axes[0]: 64, axes[1]: 1})


def repeated_product(operand):
    """Each of four steps multiplies `operand(a tile from before the loop, the step)`."""
    target = rocke.get_target("sm90")
    atom = next(x for x in target.shared_mma_atoms if x.dtype == f16 and x.shape[1] == 64)
    mma = Mma(atom, dict.fromkeys("mnk", 64), {"m": 4}, over="k", along="n")
    of_b = {"n": 64, "k": 64}
    load = Load(target, of_b, f16, route="staged")
    with KernelBuilder("repeated", threads=mma.threads, target=target) as builder:
        a, b, c = (builder.parameter(name, global_ptr) for name in "abc")
        kept = load_tile(square(a, f16, "mk"), mma.operand("m"))
        (shared,) = wait(load.fetch(shared_memory(load.tile_bytes), square(b, f16, "nk")))
        sums = loop(4, lambda n, sums: mma.contract(operand(kept, n), shared, sums), mma.zeros())
        store_tile(square(c, f32, "mn"), sums)
    return builder.kernel


@pytest.mark.parametrize("operand", [lambda kept, _: kept, lambda kept, _: kept * 2])
def test_a_wgmma_operand_that_a_loop_keeps_in_registers_is_refused(operand):
    with pytest.raises(rocke.IRError, match=r"test_ptx.py:\d+: a loop keeps"):
        repeated_product(operand)


def test_one_that_each_step_makes_is_not():
    kernel = repeated_product(lambda kept, step: kept * step.to(f16))
    assert b"wgmma.mma_async" in rocke.compile_kernel(kernel, "sm90").binary


@pytest.mark.slow
@pytest.mark.parametrize("features", [pytest.param(64, marks=pytest.mark.slow), 128])
def test_the_backward_pass_neither_spills_nor_serialises_wgmma(features):
    request = AttentionBackwardRequest(**SIZES, hdim_q=features, dtype="bf16", arch="sm90")
    plan = rocke.dispatch(request, candidate="tiled", spec={"persistent": False}).compile()
    for kernel in plan.kernels:
        report = assemble(kernel.binary, find_ptxas())
        assert b"wgmma.wait_group.sync.aligned 1;" in kernel.binary
        assert " 0 bytes spill stores" in report and "wgmma" not in report, report
