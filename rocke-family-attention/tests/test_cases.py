"""Inputs that have broken other attention libraries, with results worked out by hand.

In a *ramp*, Q is 0 and V's row j is j + 1, so the result is its mean over the visible keys.
"""

import mmap

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke_family_attention import (
    AttentionRequest,
    flash_attn_func,
    flash_attn_with_kvcache,
    unified_attention,
)
from rocke_family_attention import scaled_dot_product_attention as sdpa

HALF = np.float16
RANDOM = np.random.default_rng(0)


def ramp(queries, keys, features=32, value_features=None):
    """As [1, positions, 1, features]."""
    v = np.repeat(np.arange(1, keys + 1, dtype=HALF), value_features or features)
    k = RANDOM.standard_normal((1, keys, 1, features)).astype(HALF)
    return np.zeros((1, queries, 1, features), HALF), k, v.reshape(1, keys, 1, -1)


def by_heads(*arrays):
    return [array.swapaxes(1, 2) for array in arrays]


def assert_rows(result, expected):
    rows = result.reshape(len(expected), -1).astype(np.float64)
    np.testing.assert_array_equal(rows, np.broadcast_to(np.c_[expected], rows.shape))


def test_pages_more_than_32_bits_apart(arch):
    q, k, v = ramp(1, 32)
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, 2**32 + 4096, flags)
    caches = [np.ndarray((3, 16, 1, 32), HALF, memory, at, (2**31, 64, 64, 2)) for at in (0, 1024)]
    for cache, data in zip(caches, (k, v), strict=True):
        cache[1:] = data.reshape(2, 16, 1, 32)
    table, lengths = np.int32([[1, 2]]), np.int32([32])
    result = flash_attn_with_kvcache(
        q, *caches, cache_seqlens=lengths, block_table=table, arch=arch
    )
    assert_rows(result, [16.5])


@pytest.mark.parametrize("page", [-1, 2, 2**30])
def test_a_page_outside_the_cache_reads_as_zeros(arch, page):
    q, k, v = ramp(1, 32)
    caches = (array.reshape(2, 16, 1, 32) for array in (k, v))
    options = {"cache_seqlens": np.int32([32]), "block_table": np.int32([[0, page]]), "arch": arch}
    assert_rows(flash_attn_with_kvcache(q, *caches, **options), [8.5 / 2])


@pytest.mark.parametrize("spoilt", [1, 2])
def test_garbage_in_unused_and_freed_memory(arch, spoilt):
    arrays = list(ramp(1, 32))
    arrays[spoilt][:, 26:] = np.nan
    q, k, v = arrays[0], *(array.reshape(2, 16, 1, 32) for array in arrays[1:])
    options = {"cache_seqlens": np.int32([26]), "block_table": np.int32([[0, 1]]), "arch": arch}
    assert_rows(flash_attn_with_kvcache(q, k, v, **options), [13.5])
    arrays[spoilt][:, :22], options["block_table"][0, 0] = np.nan, -7
    assert_rows(flash_attn_with_kvcache(q, k, v, window_size=(3, 0), **options), [24.5])


@pytest.mark.parametrize(("dtype", "hidden"), [(bool, 0), (np.float32, 4.5), (HALF, 4.5)])
def test_fully_masked_rows(arch, dtype, hidden):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    if dtype is not bool:
        mask = np.where(mask, 0, np.finfo(dtype).min).astype(dtype)
    assert_rows(sdpa(*by_heads(*ramp(8, 8)), mask, arch=arch), [2.5] * 4 + [hidden] * 4)


def test_a_fully_masked_row_weighs_uneven_splits_by_their_keys(arch):
    mask = np.full((1, 520), np.finfo(np.float32).min)
    assert_rows(sdpa(*by_heads(*ramp(1, 520)), mask, arch=arch), [260.5])


def test_new_keys_are_rounded_into_an_fp8_cache(arch):
    q, k, v = ramp(1, 4)
    k, v = (array.astype(ml_dtypes.float8_e4m3fn) for array in (k, v))
    result = flash_attn_with_kvcache(q, k, v, q, q + HALF(17.5), cache_seqlens=3, arch=arch)
    assert_rows(result, [(1 + 2 + 3 + 18) / 4])


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "sizes", [(d, d) for d in (8, 32, 40, 72, 80, 96, 120, 256)] + [(192, 128), (320, 8)]
)
def test_head_sizes_with_nan_just_past_them(arch, sizes):
    def before_nan(array):
        return np.concatenate([array, np.full_like(array, np.nan)], axis=-1)[..., : array.shape[-1]]

    q, k, v = map(before_nan, ramp(1, 17, *sizes))
    assert_rows(flash_attn_func(q, k, v, arch=arch), [9])
    q[...], k[...] = 1, 1
    _, lse = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, arch=arch)
    np.testing.assert_allclose(lse, np.sqrt(sizes[0]) + np.log(17), rtol=1e-6)


def test_head_ratio(arch):
    q, k = np.zeros((1, 10, 1, 32), HALF), np.zeros((1, 2, 5, 32), HALF)
    v = k + HALF([1, 2])[:, None, None]
    assert_rows(sdpa(q, k, v, enable_gqa=True, arch=arch), [1] * 5 + [2] * 5)
    with pytest.raises(rocke.ArgumentError, match="3 query heads cannot share 2 KV heads"):
        sdpa(q[:, :3], k, v, enable_gqa=True, arch=arch)
    with pytest.raises(rocke.ArgumentError, match="enable_gqa=True"):
        sdpa(q, k, v, arch=arch)


@pytest.mark.parametrize(
    ("shape", "top_left", "bottom_right"),
    [((2, 5), [1, 1.5], [2.5, 3]), ((5, 2), [1, 1.5, 1.5, 1.5, 1.5], [0, 0, 0, 1, 1.5])],
)
def test_causal_alignment(arch, shape, top_left, bottom_right):
    assert_rows(sdpa(*by_heads(*ramp(*shape)), is_causal=True, arch=arch), top_left)
    out, lse, _ = flash_attn_func(*ramp(*shape), causal=True, return_attn_probs=True, arch=arch)
    assert_rows(out, bottom_right)
    assert (lse[0, 0] == -np.inf).tolist() == [mean == 0 for mean in bottom_right]


@pytest.mark.parametrize(
    ("window", "mean"), [((3, 0), 6.5), ((0, 0), 8), ((-1, -1), 4.5), ((2**31, 0), 4.5)]
)
def test_window(arch, window, mean):
    assert_rows(flash_attn_func(*ramp(1, 8), window_size=window, arch=arch), [mean])


def test_softcap(arch):
    q, k, v = ramp(1, 2)
    q[..., 0], k[0, :, 0, 0] = 100, (50, 100)
    assert_rows(flash_attn_func(q, k, v, softmax_scale=1, softcap=50, arch=arch), [1.5])


def decode(q, k, v, out, arch, descale=None, **options):
    """One query for each of q's rows, on one page."""
    starts, table = np.arange(len(q) + 1, dtype=np.int32), np.zeros((len(q), 1), np.int32)
    lengths, keys = np.full(len(q), k.shape[1], np.int32), k.shape[1]
    return unified_attention(
        q, k, v, out, starts, 1, lengths, keys, 1.0, True, (-1, -1), table, 0, None, None, descale,
        **options, arch=arch,
    )  # fmt: skip


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_every_fp8_value_is_read_and_results_round_into_that_format(arch, name):
    fp8 = getattr(ml_dtypes, f"float8_{name}")
    v = np.arange(256, dtype=np.uint8).view(fp8).reshape(1, 1, 2, 128)
    q, k, real = (
        np.zeros((1, 2, 128), ml_dtypes.bfloat16),
        np.zeros_like(v),
        v[0].astype(np.float32),
    )
    out = decode(q, k, v, np.empty(q.shape, np.float32), arch, np.float32([2]))
    np.testing.assert_array_equal(out, real * 2)

    out = decode(q, k, v, np.empty(q.shape, fp8), arch, output_scale=1 / 1.3125)
    largest = float(ml_dtypes.finfo(fp8).max)
    expected = np.clip(real * 1.3125, -largest, largest).astype(fp8)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


@pytest.mark.sample(1)
@pytest.mark.parametrize("keys", [3, 1023])
def test_a_sink_joins_the_denominator_once(arch, keys):
    q, k, v = ramp(1, keys)
    out = decode(q[0], k, v, np.empty((1, 1, 32), np.float32), arch, sinks=np.float32([0]))
    np.testing.assert_allclose(out, keys / 2, rtol=1e-6)


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [HALF, np.float32])
@pytest.mark.parametrize("mask", [None, np.ones((2, 8), bool)], ids=["plain", "masked"])
def test_keys_past_the_end_of_the_cache_are_not_seen(arch, dtype, mask):
    arrays = (array.astype(dtype) for array in ramp(2, 8))
    options = {"layout": "BSHD", "mask": mask, "seqused_k": np.int32([100]), "arch": arch}
    assert_rows(rocke.run("attention", *arrays, **options), [4.5] * 2)


def test_empty_sequences_and_batches(arch):
    q, k, v = ramp(3, 4)
    assert_rows(flash_attn_func(q, k[:, :0], v[:, :0], arch=arch), [0] * 3)
    assert flash_attn_func(q[:, :0], k, v, arch=arch).shape == (1, 0, 1, 32)
    assert flash_attn_func(q[:0], k[:0], v[:0], arch=arch).shape == (0, 3, 1, 32)


Q, K, V = ramp(2, 8)
TABLE = np.int32([[0]])


def plan(arch, **fields):
    request = AttentionRequest(
        batch=1,
        nhead_q=1,
        nhead_k=1,
        seqlen_q=2,
        seqlen_k=8,
        hdim_q=32,
        layout="BSHD",
        arch=arch,
        **fields,
    )
    return rocke.dispatch(request).compile()


def test_a_plan_takes_empty_tensors(arch):
    attend = plan(arch)
    assert_rows(attend(Q, K[:, :0], V[:, :0]), [0] * 2)
    assert attend(Q[:, :0], K, V).shape == (1, 0, 1, 32)
    assert attend(Q[:0], K[:0], V[:0]).shape == (0, 2, 1, 32)


def test_a_plan_for_fp8_queries_gives_bf16(arch):
    arrays = (array.astype(ml_dtypes.float8_e4m3fn) for array in (Q, K, V))
    result = plan(arch, dtype="float8_e4m3fn")(*arrays)
    assert result.dtype == ml_dtypes.bfloat16
    assert_rows(result, [4.5] * 2)


def test_a_plan_takes_the_rotary_tables_that_its_request_names(arch):
    append = plan(arch, inputs="seqused_k,k_new:fp16,v_new:fp16,rotary_cos,rotary_sin")
    cos, sin = np.ones((8, 16), np.float32), np.zeros((8, 16), np.float32)
    new = {"k_new": K[:, 6:], "v_new": V[:, 6:], "rotary_cos": cos, "rotary_sin": sin}
    assert_rows(append(Q, K.copy(), V.copy(), seqused_k=np.int32([6]), **new), [4.5] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn_func(Q, K, V, dropout_p=1.1), "dropout_p is 1.1; it must be 0 to 1"),
        (lambda: flash_attn_func(Q, K, V, dropout_p=0.5, seed=0.5), "seed is 0.5; pass an integer"),
        (lambda: flash_attn_func(Q, K[..., :16], V), "q and k must agree in features"),
        (lambda: flash_attn_func(Q, K, V[:, :4]), "k and v in the rest"),
        (lambda: flash_attn_func(Q, K, V.astype(np.float32)), "use one type"),
        (lambda: flash_attn_func(Q.astype(np.float32), K, V), "use one type, or an fp8"),
        (lambda: plan("gfx950", out_dtype="float8_e5m2")(Q, K, V), "pass it as out"),
        (lambda: flash_attn_func(Q, K, V, softmax_scale=1e39), "in fp32's range"),
        (lambda: flash_attn_func(Q, K, V, causal=np.ones(2)), "pass True or False"),
        (lambda: rocke.run("attention", Q, K, V, layout="BSHD", max_seqlen_k=4), "there are none"),
        (lambda: rocke.run("attention", Q, K, V, layout="BSHD", max_seqlen_q=1), "not packed"),
        (lambda: flash_attn_func(Q[0], K, V), "needs 4 axes"),
        (lambda: flash_attn_func(Q.astype(np.float64), K, V), "q's dtype 'fp64'"),
        (lambda: flash_attn_func(Q, K, V, window_size=3), "pass \\(left, right\\)"),
        (lambda: flash_attn_func(Q, K, V, window_size=(-2, 0)), "window_left is -2"),
        (lambda: flash_attn_func(Q, K, V, softcap=-1), "softcap is -1"),
        (lambda: flash_attn_func(Q, K, V, alibi_slopes=np.ones(3, "f4")), "does not broadcast"),
        (lambda: sdpa(*by_heads(Q, K, V), np.ones((2, 7), bool)), "mask has the shape"),
        (lambda: flash_attn_with_kvcache(Q, K, V, block_table=TABLE.astype(int)), "'int64'"),
        (lambda: flash_attn_with_kvcache(Q, K, V, Q), "k_new and v_new go together"),
        (lambda: flash_attn_with_kvcache(Q, K, V, Q, Q), "need the cache's lengths"),
        (lambda: flash_attn_with_kvcache(Q, K, V, Q, Q, cache_seqlens=7), "9 keys do not fit"),
    ],
)
def test_bad_input_is_named_before_anything_launches(call, message, emulation):
    with pytest.raises(rocke.ArgumentError, match=message):
        call()
    assert not emulation.counters["workgroups"]
