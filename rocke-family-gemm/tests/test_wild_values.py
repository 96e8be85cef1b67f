"""Whatever the device's arrays hold, no access leaves a tensor and no result holds old memory."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocke.testing.guards import guarded
from rocke_family_gemm import grouped_matmul, matmul

from .helpers import BF16, assert_fused, eighths

FP8 = ml_dtypes.float8_e4m3fn
INT32 = [-1, -(2**31), 2**31 - 1, 2**30, 2**30 - 1]
INT64 = [*INT32, 2**31, 2**32, 2**32 + 1, 1 - 2**32, -(2**32), 2**63 - 1, -(2**63)]
FLOATS = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0])

TILE = {"name": "x", "tile_m": 32, "tile_n": 32, "tile_k": 32, "warp_m": 2, "warp_n": 1}


@pytest.fixture(
    params=["gfx950", "sm90"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("gfx942", "gfx1201")]
)
def arch(request):
    return request.param


@st.composite
def wild_sizes(draw):
    dtype, wild = draw(st.sampled_from([(np.int32, INT32), (np.int64, INT64)]))
    some = st.lists(st.integers(0, 70) | st.integers(-3, 3) | st.sampled_from(wild), max_size=5)
    # With more groups than lanes, each lane sums a run of them.
    padding = [0] * draw(st.sampled_from([0, 0, 40, 130]))
    return np.array(draw(some) + padding + draw(some), dtype)


def group_of_each_row(sizes, total):
    """For the rows that are in one."""
    counts = [min(max(size, 0), total) for size in sizes.tolist()]
    return np.repeat(np.arange(len(counts)), counts)[:total]


def products(a, b, group):
    return np.einsum("mk,mkn->mn", a[: len(group)].astype(float), b[group].astype(float))


def check_grouped(arch, sizes, total, n, k, dtype=BF16, activation=None, **options):
    random, groups = np.random.default_rng(total), len(sizes)
    a, b = eighths(random, (total, k), dtype), eighths(random, (groups, n, k), dtype)
    b, bias = b.swapaxes(1, 2), eighths(random, (groups, n), np.float32)
    with guarded(arch) as guards:
        out = guards.call(
            grouped_matmul, a, b, sizes, bias=bias, activation=activation, arch=arch, **options
        )
    group = group_of_each_row(sizes, total)
    assert_fused(out[: len(group)], products(a, b, group), bias[group], activation)
    assert out.shape[0] == total
    assert not out[len(group) :].view(np.uint8).any()


@pytest.mark.slow
@settings(max_examples=25)
@given(wild_sizes(), st.sampled_from([1, 100, 333]), st.sampled_from([8, 72, 520]))
def test_any_group_sizes_give_their_rows_and_then_zeros(arch, sizes, total, n):
    check_grouped(arch, sizes, total, n, 40, spec=TILE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "k", "options"),
    [
        (136, 64, {}),
        (136, 0, {}),
        (134, 24, {"activation": "gated_silu", "out_dtype": "fp32"}),
        (33, 24, {"spec": {**TILE, "persistent": True, "epilogue": "cshuffle"}}),
        (72, 136, {"spec": {**TILE, "tile_k": 64, "warp_k": 2, "chiplet_swizzle": True}}),
    ],
)
@settings(max_examples=6)
@given(wild_sizes())
def test_every_kind_of_grouped_kernel_writes_a_new_result_whole(arch, n, k, options, sizes):
    check_grouped(arch, sizes, 150, n, k, **options)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx950"])
@settings(max_examples=6)
@given(wild_sizes())
def test_copies_straight_to_lds_stay_inside_their_tensors(arch, sizes):
    spec = {**TILE, "tile_n": 64, "warp_n": 4, "pipeline": "pingpong", "direct_to_lds": True}
    check_grouped(arch, sizes, 150, 72, 200, spec=spec)


@settings(max_examples=8)
@given(wild_sizes(), st.sampled_from([3, -1, -2, 0]))
def test_sizes_are_read_by_their_own_stride(arch, sizes, step):
    """What lies between them is poison."""
    spread = np.repeat(sizes[:: step // abs(step)], abs(step))[::step] if step else sizes[:1]
    check_grouped(arch, np.broadcast_to(spread, sizes.shape), 100, 72, 40, spec=TILE)


@settings(max_examples=6)
@given(wild_sizes(), st.integers(0, 99))
def test_out_may_lie_over_its_sizes(arch, sizes, row):
    random, groups = np.random.default_rng(row), len(sizes)
    a, b = eighths(random, (100, 40)), eighths(random, (groups, 288, 40)).swapaxes(1, 2)
    before = np.full((100, 288), 7, np.float32)
    before[row].view(sizes.dtype)[:groups] = sizes

    def over_sizes(a, b, out, like):
        own = out[row].view(like.dtype)[:groups]
        return grouped_matmul(a, b, own, out=out, spec=TILE, arch=arch)

    with guarded(arch) as guards:
        out = guards.call(over_sizes, a, b, before.copy(), sizes)
    group = group_of_each_row(sizes, 100)
    assert_fused(out[: len(group)], products(a, b, group))
    assert out[len(group) :].tobytes() == before[len(group) :].tobytes()


@pytest.mark.parametrize("sizes", [[], [0], [-5, 0]])
@pytest.mark.parametrize("total", [0, 1, 150])
def test_with_no_row_in_a_group_a_new_result_is_zeros(arch, sizes, total):
    check_grouped(arch, np.int32(sizes), total, 136, 64)


@pytest.mark.parametrize("arch", ["sm90"])
@settings(max_examples=20)
@given(wild_sizes())
def test_the_copy_engine_leaves_no_row_unwritten(arch, sizes):
    spec = {"name": "x", "tile_m": 128, "tile_n": 128, "tile_k": 64, "warp_m": 8, "warp_n": 1}
    spec |= {"pipeline": "producer", "epilogue": "engine", "persistent": True}
    check_grouped(arch, sizes, 333, 264, 72, spec=spec)


@settings(max_examples=5)
@given(wild_sizes(), st.integers(0, 99))
def test_wild_scales_spoil_only_their_own_rows_and_out_keeps_the_rest(arch, sizes, seed):
    random, total, groups = np.random.default_rng(seed), 100, len(sizes)
    a, b = eighths(random, (total, 144), FP8), eighths(random, (groups, 136, 144), FP8)
    scale_a, scale_b = np.ones((total, 2), np.float32), np.ones((groups, 2, 2), np.float32)
    weights, out = np.ones((total, 1), np.float32), np.full((total, 136), 7, np.float32)
    is_wild = random.random(total) < 0.3
    scale_a[is_wild], weights[is_wild] = (random.choice(FLOATS, (is_wild.sum(), 1)) for _ in "ab")
    options = {"scale_a": scale_a, "scale_b": scale_b, "output_scale": weights, "out": out}
    with guarded(arch) as guards:
        guards.call(grouped_matmul, a, b.swapaxes(1, 2), sizes, **options, arch=arch)
    group = group_of_each_row(sizes, total)
    sums, is_tame = products(a, b.swapaxes(1, 2), group), ~is_wild[: len(group)]
    assert np.allclose(out[: len(group)][is_tame], sums[is_tame], rtol=0, atol=2**-3)
    assert (out[len(group) :] == 7).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("split_k", [1, 5])
@settings(max_examples=12)
@given(
    st.sampled_from([(), (2,)]),
    st.sampled_from([1, 33, 70]),
    st.sampled_from([8, 72]),
    st.sampled_from([0, 8, 72, 200]),  # Parts of a split K may be empty.
)
def test_a_product_reads_nothing_old_from_its_result_or_workspace(arch, split_k, batch, m, n, k):
    random = np.random.default_rng(m + n + k)
    a, b = eighths(random, (*batch, m, k)), eighths(random, (n, k)).T
    bias, scale = eighths(random, n), np.ones((m, 1), np.float32)
    scale[1::2, 0] = random.choice(FLOATS, m // 2)
    spec = {**TILE, "split_k": split_k, "batched": True, "layout": "RCR", "vector_inputs": 1}
    spec |= {"vector_a": 1, "vector_b": 1, "inputs": "bias:bf16,output_scale:fp32_row"}
    with guarded(arch) as guards:
        out = guards.call(matmul, a, b, bias=bias, output_scale=scale, spec=spec, arch=arch)
    assert_fused(out[..., ::2, :], a[..., ::2, :].astype(float) @ b.astype(float), bias)


@pytest.mark.parametrize(
    "fields",
    [
        {"tile_k": 64, "warp_k": 2},
        {"tile_k": 64, "warp_k": 2, "wide": True},
        {"tile_k": 64, "warp_k": 2, "epilogue": "cshuffle"},
        {"tile_m": 16, "tile_n": 16, "warp_m": 1, "split_k": 2, "epilogue": "cshuffle"},
    ],
)
def test_a_residual_that_is_out_is_read_before_any_wave_writes_it(arch, fields):
    random = np.random.default_rng(0)
    a, b, out = eighths(random, (40, 136)), eighths(random, (72, 136)).T, eighths(random, (40, 72))
    residual = out.copy()
    with guarded(arch) as guards:
        guards.call(matmul, a, b, residual=out, out=out, spec=TILE | fields, arch=arch)
    assert_fused(out, a.astype(float) @ b.astype(float), residual=residual)


@pytest.mark.parametrize("arch", ["gfx950"])
def test_any_bytes_as_powers_of_two_spoil_only_their_own_rows(arch):
    random = np.random.default_rng(0)
    a, b = eighths(random, (67, 208), FP8), eighths(random, (40, 208), FP8).T
    powers = random.choice(np.uint8([0, 1, 254, 255]), (67, 7))
    powers[::2] = 127
    with guarded(arch) as guards:
        out = guards.call(matmul, a, b, scale_a=powers.view(ml_dtypes.float8_e8m0fnu), arch=arch)
    assert_fused(out[::2], a[::2].astype(float) @ b.astype(float))
