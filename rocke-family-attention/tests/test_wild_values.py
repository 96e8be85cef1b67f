"""Whatever the device's arrays hold, no access leaves a tensor and no result holds old memory."""

import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rocke
from rocke.testing.guards import guarded
from rocke_family_attention import (
    block_sparse_attention,
    flash_attn_varlen_backward,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    unified_attention,
)

from .helpers import assert_close, attention, causal, gradients, normal

NEGATIVE = [-1, -2, -17, -(2**30), -(2**31)]
HUGE = [10**5, 2**29, 2**30 + 1, 2**31 - 2, 2**31 - 1]
wild = st.sampled_from(NEGATIVE + HUGE)
slow = pytest.mark.slow


@pytest.fixture(
    params=["gfx950", "sm90"] + [pytest.param(x, marks=slow) for x in ("gfx942", "gfx1201")]
)
def arch(request):
    return request.param


def some(element, count):
    return st.lists(element, min_size=count, max_size=count).map(np.int32)


def mostly(tame):
    return st.one_of(tame, tame, tame, wild)


@pytest.mark.parametrize("length", [-1, -(2**31)])
def test_an_idle_slot_writes_nothing_and_gives_zeros(arch, length):
    q, (k, v), caches = normal(2, 1, 2, 32), normal(2, 2, 1, 1, 32), normal(2, 2, 8, 1, 32)
    after, lengths = caches.copy(), np.int32([3, length])
    after[:, 0, 3] = k[0, 0], v[0, 0]
    with guarded(arch) as guards:
        out = guards.call(
            flash_attn_with_kvcache, q, *caches, k, v, cache_seqlens=lengths, arch=arch
        )
    assert np.array_equal(caches, after)
    assert_close(out[0], attention(q[0], *after[:, 0, :4]))
    assert not out[1].any()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("page", "queries", "splits", "dtype"),
    [
        (0, 2, 0, np.float16),
        (16, 2, 3, np.float16),
        pytest.param(0, 40, 0, np.float16, marks=slow),
        pytest.param(3, 40, 0, np.float16, marks=slow),
        pytest.param(16, 2, 0, np.float32, marks=slow),
    ],
)
@settings(max_examples=12)
@given(
    some(mostly(st.integers(0, 100)), 4),
    some(mostly(st.just(0)), 4),
    some(mostly(st.integers(0, 5)), 4),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), wild), max_size=2),
)
def test_a_sequence_reaches_only_the_cache_that_its_own_indices_name(
    arch, page, queries, splits, dtype, lengths, bad_entries, padding, bad_pages
):
    """Sequence b owns entry 3 - b of five, and 96 keys. Tables of rotation change nothing here."""
    q, new = normal(4, queries, 2, 32, dtype=dtype), normal(2, 4, queries, 1, 32, dtype=dtype)
    size = page or 96
    caches = normal(2, 5 * 96 // size, size, 1, 32, dtype=dtype)
    table = np.random.default_rng(0).permutation(caches.shape[1]).astype(np.int32).reshape(5, -1)
    table = table if page else np.sort(table, axis=0)
    given_table, entries = table.copy(), np.where(bad_entries, bad_entries, 3 - np.int32(range(4)))
    for entry, slot, number in bad_pages * bool(page):
        given_table[entry, slot] = number
    before = caches[:, table].reshape(2, 5, 96, 1, 32)
    rotary = np.ones((96, 8), dtype), np.zeros((96, 8), dtype)
    with guarded(arch) as guards:
        out = guards.call(
            flash_attn_with_kvcache, q, *caches, *new, *rotary, lengths, entries, padding,
            given_table if page else None, causal=True, num_splits=splits, arch=arch,
        )  # fmt: skip

    right, is_named = before.copy(), (given_table == table).repeat(size, 1)
    assert np.isfinite(out).all()
    for b, (length, first) in enumerate(zip(lengths.tolist(), padding.tolist(), strict=True)):
        if length < 0 or bad_entries[b]:
            assert not out[b].any()
            continue
        for n in range(queries):
            if length + n < 96 and is_named[3 - b, length + n]:
                right[:, 3 - b, length + n] = new[:, b, n]
        if length + queries <= 96 and is_named[3 - b].all():
            k, v = right[:, 3 - b, min(max(first, 0), length) : length + queries]
            assert_close(out[b], attention(q[b], k, v, causal(q[b], k)))
    assert np.array_equal(caches[:, table].reshape(right.shape), right)


def rows_of(offsets, total):
    """Falling or negative offsets give none, and a sequence ends where its tensor does."""
    pairs = zip(offsets.tolist(), offsets[1:].tolist(), strict=False)
    return [range(a, min(b, total)) if a >= 0 else range(0) for a, b in pairs]


def owners(sequences, total):
    return np.bincount([row for rows in sequences for row in rows], minlength=total)


def racing_where_shared(*packings):
    """Sequences that share a row race to write it. Those that share none must not race."""
    counts = (owners(rows_of(offsets, total), total) for offsets, total in packings)
    is_shared = any((count > 1).any() for count in counts)
    return mock.patch.dict(os.environ, ROCKE_EMULATOR_WORKGROUPS_MAY_RACE=str(int(is_shared)))


@st.composite
def offsets(draw, total, batch=3):
    values = np.sort(draw(some(st.integers(0, total), batch + 1)))
    values[0] *= draw(st.booleans())
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        values[draw(st.integers(0, batch))] = draw(wild | st.integers(0, total))
    return values


def alone(of_q, of_k, q, k):
    """The sequences that share no query or key with another."""
    count_q, count_k = owners(of_q, len(q)), owners(of_k, len(k))
    for rows, keys in zip(of_q, of_k, strict=True):
        if (count_q[rows] == 1).all() and (count_k[keys] == 1).all():
            yield list(rows), list(keys)


bounds = st.sampled_from([0, 1, 40, 190])
OUT_OF_ORDER = np.int32([75, 150, 0, 75])
FP8 = ml_dtypes.float8_e4m3fn
PACKED = {
    "plain": {},
    "split": {"num_splits": 3},
    "sage": {"products": "int8"},
    "sparse": {"block_q": 64, "block_k": 64, "block_mask": np.ones((5, 3), bool)},
    "fp8": {"products": "fp8"},
    "scalar": {},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=() if x in ("plain", "split") else slow) for x in PACKED]
)
@settings(max_examples=10)
@given(offsets(300), offsets(150), bounds, bounds)
@example(OUT_OF_ORDER * 2, OUT_OF_ORDER, 190, 190)
@example(np.int32([0]), np.int32([0]), 40, 40)
def test_any_offsets_and_bounds_give_each_sequence_its_rows_and_the_rest_zeros(
    arch, kind, of_q, of_k, max_q, max_k
):
    fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else FP8
    dtype, features = {"scalar": np.float32, "fp8": fp8}.get(kind, np.float16), 64
    features = 2 if kind == "scalar" else features
    q, (k, v) = normal(300, 2, features, dtype=dtype), normal(2, 150, 1, features, dtype=dtype)
    with guarded(arch) as guards, racing_where_shared((of_q, 300), (of_k, 150)):
        out, lse = guards.call(
            rocke.run, "attention", q, k, v, cu_seqlens_q=of_q, cu_seqlens_k=of_k,
            max_seqlen_q=max_q, max_seqlen_k=max_k, causal="bottom_right", return_lse=True,
            arch=arch, **PACKED[kind],
        )  # fmt: skip
    of_q, of_k = rows_of(of_q, 300), rows_of(of_k, 150)
    is_left = owners(of_q, 300) == 0
    assert not out[is_left].view(np.uint8).any() and not lse[:, is_left].any()
    assert np.isfinite(out.astype(float)).all() and not np.isnan(lse).any()
    for rows, keys in alone(of_q, of_k, q, k):
        right = attention(q[rows], k[keys], v[keys], causal(rows, keys))
        assert_close(out[rows], right, 2.0**-4 if kind in ("sage", "fp8") else 2.0**-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "features"), [(np.float16, 32), pytest.param(np.float32, 1, marks=slow)]
)
@settings(max_examples=8)
@given(offsets(300), offsets(150), bounds, bounds)
@example(OUT_OF_ORDER * 2, OUT_OF_ORDER, 190, 190)
@example(np.int32([0]), np.int32([0]), 40, 40)
def test_any_offsets_and_bounds_give_each_sequence_its_gradients_and_the_rest_zeros(
    arch, dtype, features, of_q, of_k, max_q, max_k
):
    (q, dout), (k, v) = (normal(2, *x, features, dtype=dtype) for x in ((300, 2), (150, 1)))
    packing, options = (of_q, of_k, max_q, max_k), {"causal": True, "arch": arch}
    with guarded(arch) as guards, racing_where_shared((of_q, 300), (of_k, 150)):
        out, lse, _ = guards.call(
            flash_attn_varlen_func, q, k, v, *packing, return_attn_probs=True, **options
        )
        dq, dk, dv = guards.call(
            flash_attn_varlen_backward, dout, q, k, v, out, lse, *packing, **options
        )
    of_q, of_k = rows_of(of_q, 300), rows_of(of_k, 150)
    assert not dq[owners(of_q, 300) == 0].any()
    assert not dk[owners(of_k, 150) == 0].any() and not dv[owners(of_k, 150) == 0].any()
    for rows, keys in alone(of_q, of_k, q, k):
        right = gradients(dout[rows], q[rows], k[keys], v[keys], causal(rows, keys))
        for result, exact in zip((dq[rows], dk[keys], dv[keys]), right, strict=True):
            assert_close(result, exact, 2.0**-7)


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(FP8, marks=slow)])
@pytest.mark.parametrize("max_q", [1, pytest.param(200, marks=slow)])
@settings(max_examples=10)
@given(offsets(100), some(mostly(st.integers(0, 64)), 3), some(mostly(st.integers(0, 9)), 12))
def test_a_servers_out_keeps_the_rows_that_are_in_no_sequence(
    arch, dtype, max_q, of_q, lengths, table
):
    q, (k, v) = normal(100, 2, 64), normal(2, 10, 16, 1, 64, dtype=dtype)
    out, table = np.full_like(q, 7), table.reshape(3, 4)
    with guarded(arch) as guards, racing_where_shared((of_q, 100)):
        guards.call(
            unified_attention, q, k, v, out, of_q, max_q, lengths, 16, 0.125, True, (-1, -1), table,
            0.0, None, None, None, arch=arch,
        )  # fmt: skip
    count = owners(sequences := rows_of(of_q, 100), 100)
    assert (out[count == 0] == 7).all() and np.isfinite(out).all()
    for rows, length, pages in zip(sequences, lengths.tolist(), table, strict=True):
        used = pages[: -(-max(length, 0) // 16)]
        if (count[rows] == 1).all() and length <= 64 and ((used >= 0) & (used < 10)).all():
            keys, values = (x[used].reshape(-1, 1, 64)[: max(length, 0)] for x in (k, v))
            assert_close(out[rows], attention(q[rows], keys, values, causal(rows, keys)))


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (64, np.int32),
        pytest.param(64, np.int64, marks=slow),
        pytest.param(20, np.int32, marks=slow),
    ],
)
@settings(max_examples=8)
@given(some(mostly(st.integers(0, 4)), 12), some(mostly(st.integers(0, 7)), 2), st.booleans())
def test_any_list_keeps_each_block_that_it_names_once(arch, size, dtype, lists, counts, is_far):
    q, (k, v) = normal(size + 3, 1, 32), normal(2, 4 * size - 9, 1, 32)
    lists, counts = lists.reshape(2, 6).astype(dtype), counts.astype(dtype)
    if is_far and dtype == np.int64:
        lists[:, 0] += 2**32
    with guarded(arch) as guards:
        out = guards.call(
            block_sparse_attention, *(x.swapaxes(0, 1) for x in (q, k, v)),
            block_indices=lists, block_counts=counts, block_size=size, arch=arch,
        )  # fmt: skip
    blocks = np.arange(len(k)) // size
    kept = np.array([np.isin(blocks, x[: max(n, 0)]) for x, n in zip(lists, counts, strict=True)])
    assert_close(out.swapaxes(0, 1), attention(q, k, v, kept[np.arange(len(q)) // size]))


@slow
@pytest.mark.parametrize("bound", [0, 64, 100])
def test_one_list_serves_all_the_queries_whatever_the_bound(arch, bound):
    (q, k, v), ends = normal(3, 200, 1, 64), np.int32([0, 200])
    with guarded(arch) as guards:
        out = guards.call(
            rocke.run, "attention", q, k, v, cu_seqlens_q=ends, cu_seqlens_k=ends,
            max_seqlen_q=bound, max_seqlen_k=bound, block_indices=np.int32([[0, 2]]),
            block_q=64, block_k=64, arch=arch,
        )  # fmt: skip
    assert_close(out, attention(q, k, v, np.arange(200) // 64 % 2 == 0))


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("bound", [64, 0, 100])
def test_one_column_of_a_mask_serves_all_the_keys_whatever_the_bound(arch, bound, rows):
    (q, k, v), ends = normal(3, 200, 1, 64), np.int32([0, 200])
    with guarded(arch) as guards:
        out = guards.call(
            rocke.run, "attention", q, k, v, cu_seqlens_q=ends, cu_seqlens_k=ends,
            max_seqlen_q=bound, max_seqlen_k=bound, block_mask=np.ones((rows, 1), bool),
            block_q=64, block_k=64, arch=arch,
        )  # fmt: skip
    assert_close(out, attention(q, k, v))


@slow
@pytest.mark.parametrize("blocks", [0, 2])
def test_no_block_is_kept_past_the_end_of_its_table(arch, blocks):
    q, k, v = normal(3, 200, 1, 64)
    ends, bound = np.int32([0, 200]), 64 * blocks
    with guarded(arch) as guards:
        out = guards.call(
            rocke.run, "attention", q, k, v, cu_seqlens_q=ends, cu_seqlens_k=ends,
            max_seqlen_q=bound, max_seqlen_k=bound, block_mask=np.ones((blocks, blocks), bool),
            block_q=64, block_k=64, arch=arch,
        )  # fmt: skip
    assert_close(out[:bound], attention(q[:bound], k[:bound], v[:bound]))
    assert not out[bound:].any()


@pytest.mark.parametrize("arch", ["gfx950"])
def test_new_keys_that_lie_in_the_cache_are_read_before_it_is_written(arch):
    """Each sequence's new rows are where the other's go."""
    q, caches = normal(2, 3, 1, 32), normal(2, 2, 8, 1, 32)
    after = caches.copy()
    after[:, :, 4:7] = caches[:, ::-1, 4:7]
    new = caches[:, ::-1, 4:7]
    out = flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=4, arch=arch)
    assert np.array_equal(caches, after)
    assert_close(out[1], attention(q[1], *after[:, 1, :7]))


def test_caches_that_share_memory_take_no_new_keys():
    q, cache = normal(2, 1, 1, 32), normal(2, 8, 1, 32)
    with pytest.raises(rocke.ArgumentError, match="k overlaps v"):
        flash_attn_with_kvcache(q, cache, cache, q, -q, cache_seqlens=4)
    shared = np.lib.stride_tricks.as_strided(cache, strides=(0, *cache.strides[1:]))
    with pytest.raises(rocke.ArgumentError, match="strides repeat"):
        flash_attn_with_kvcache(q, shared, cache.copy(), q, -q, cache_seqlens=4)
