"""Random groups, of any sizes that an array can hold, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocke_family_gemm import grouped_matmul

from .helpers import BF16, amid_nan, assert_fused, eighths

FEW = st.lists(st.sampled_from([0, 0, 1, 63, 64, 65, 128, 256]) | st.integers(0, 200), max_size=6)
MANY = st.integers(33, 300).flatmap(
    lambda count: st.lists(st.sampled_from([0] * 6 + [1, 2, 19]), min_size=count, max_size=count)
)
BAD = st.sampled_from(
    [-1, -(2**31), 2**31 - 1, 2**30, 2**31, 2**32, 2**32 + 1, 1 - 2**32, -(2**63)]
)
ALIGNED = {"transposed": False, "pad": 8}


def check(draw, n, k, places, out_dtype=BF16, activation=None, is_fused=False, **options):
    sizes = draw(FEW | MANY)
    total = max(0, sum(sizes) + draw(st.sampled_from([0, 0, 70, -9])))
    if sizes and draw(st.booleans()):
        sizes[draw(st.integers(0, len(sizes) - 1))] = draw(BAD)
    fits = all(-(2**31) <= size < 2**31 for size in sizes)
    dtype = draw(st.sampled_from([np.int32, np.int64])) if fits else np.int64
    group_sizes = np.repeat(np.array(sizes, dtype), 2)[:: draw(st.sampled_from([2, -2]))]

    random, columns = np.random.default_rng(total), n // 2 if activation == "gated_silu" else n
    shapes = (total, k), (len(sizes), k, n), (total, columns)
    (_, a), (_, b), (buffer, out) = map(
        lambda shape, type, place: amid_nan(shape, type, **place),
        *(shapes, (BF16, BF16, out_dtype), places),
    )
    a[...], b[...], out[...] = (eighths(random, x.shape) for x in (a, b, out))
    before, fused = out.copy(), {}
    if is_fused:
        bias, scale = eighths(random, (len(sizes), n)), eighths(random, (total, 1), np.float32)
        fused = {"bias": bias, "residual": out, "output_scale": scale}
    result = grouped_matmul(a, b, group_sizes, out=out, activation=activation, **fused, **options)
    assert result is out

    start = 0
    for group, size in enumerate(group_sizes.tolist()):
        rows = slice(start, start := min(total, start + max(size, 0)))
        own = (bias[group], activation, before[rows], scale[rows]) if is_fused else (0, activation)
        assert_fused(out[rows], a[rows].astype(float) @ b[group].astype(float), *own)
    assert (out[start:] == before[start:]).all()
    assert np.count_nonzero(~np.isnan(buffer.astype(np.float32))) == out.size


@settings(max_examples=25)
@given(st.data(), st.sampled_from([8, 72, 136]), st.sampled_from([0, 8, 136]))
def test_any_sizes(arch, data, n, k):
    check(data.draw, n, k, (ALIGNED, {"transposed": True, "pad": 8}, ALIGNED), arch=arch)


PLACES = st.fixed_dictionaries(
    {
        "transposed": st.booleans(),
        "pad": st.sampled_from([0, 8, 3]),
        "steps": st.sampled_from([(1, 1), (1, 1), (-1, 2)]),
    }
)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.data(),
    st.tuples(*[st.sampled_from([2, 16, 46, 80])] * 2),
    st.tuples(*[PLACES] * 3),
    st.sampled_from([np.float32, BF16]),
    st.sampled_from(["gated_silu", "gelu", "relu"]),
)
def test_any_strides_with_an_epilogue(arch, data, sizes, places, out_dtype, activation):
    check(data.draw, *sizes, places, out_dtype, activation, is_fused=True, arch=arch)


@pytest.mark.slow
@settings(max_examples=5)
@given(st.data())
def test_few_workgroups_take_many_tiles_through_shared_memory(arch, data):
    spec = {"name": "small", "tile_m": 48, "tile_n": 16, "tile_k": 64, "warp_m": 1, "warp_n": 1}
    spec |= {"warp_k": 2, "persistent": True, "chiplet_swizzle": True, "epilogue": "cshuffle"}
    check(data.draw, 264, 72, [ALIGNED] * 3, arch=arch, spec=spec)


@pytest.mark.parametrize("arch", ["sm90"])
@pytest.mark.parametrize("activation", [None, "gated_silu"])
@pytest.mark.parametrize(("rows", "columns"), [(128, 256), (128, 128), (64, 256), (64, 128)])
@settings(max_examples=10)
@given(st.data(), st.sampled_from([16, 272, 1040]))
def test_the_copy_engine_stays_within_each_group(arch, activation, rows, columns, data, n):
    spec = {"name": "x", "tile_m": rows, "tile_n": columns, "tile_k": 64, "stages": 3}
    spec |= {"warp_m": rows // 16, "warp_n": 1, "pipeline": "producer", "epilogue": "engine"}
    spec |= {"persistent": True, "chiplet_swizzle": True}
    places = ALIGNED, {"transposed": rows == 128, "pad": 8}, ALIGNED
    check(data.draw, n, 136, places, BF16, activation, bool(activation), arch=arch, spec=spec)
