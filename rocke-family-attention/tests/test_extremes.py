"""Scores that are huge, tails that are long, and keys that no query sees."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke_family_attention import (
    block_sparse_attention,
    flash_attn_backward,
    flash_attn_func,
    sage_attention,
)

from .helpers import assert_close, attention, causal, gradients, normal

slow = pytest.mark.slow


@pytest.fixture(
    params=["gfx950", "sm90"] + [pytest.param(x, marks=slow) for x in ("gfx942", "gfx1201")]
)
def arch(request):
    return request.param


def differentiate(arch, dout, q, k, v, **options):
    arrays = [x[None] for x in (q, k, v)]
    out, lse, _ = flash_attn_func(*arrays, return_attn_probs=True, arch=arch, **options)
    return [x[0] for x in flash_attn_backward(dout[None], *arrays, out, lse, arch=arch, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=slow)])
@pytest.mark.parametrize("factor", [30, 1000, 5000])
def test_huge_scores_give_dv_the_forward_passes_weights(arch, dtype, factor):
    dout, q, k, v = normal(4, 64, 1, 64 if dtype == np.float16 else 8, dtype=dtype)
    dq, dk, dv = differentiate(arch, dout, q * factor, k * factor, v)
    assert_close(dv, gradients(dout, q * factor, k * factor, v)[2])
    assert np.isfinite(dq).all() and np.isfinite(dk).all()


@pytest.mark.slow
@pytest.mark.parametrize("vast", [slice(None), slice(299, None), slice(130, 131)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_huge_offset_of_some_queries_scores_changes_no_gradient(arch, vast, is_causal):
    """The weights stay spread. Every product is a whole number below 2**24, and so is exact."""
    random = np.random.default_rng(0)
    q, k = (random.integers(-2, 3, (n, h, 64)).astype(np.float16) for n, h in ((300, 2), (333, 1)))
    dout, v = normal(300, 2, 64), normal(333, 1, 64)
    q[..., 0], k[..., 0] = 0, 2048
    q[vast, 1, 0] = -4096 if is_causal else 4096
    right = gradients(dout, q, k, v, causal(q, k) if is_causal else True)
    results = differentiate(arch, dout, q, k, v, causal=is_causal)
    for result, exact in zip(results, right, strict=True):
        assert_close(result[..., 1:], exact[..., 1:])


@pytest.mark.sample(1)
@pytest.mark.parametrize("place", [0, 0.5])
@pytest.mark.parametrize(
    ("keys", "lead", "value"),
    [(32768, 12, 0), pytest.param(131072, 12, 1, marks=slow), (512, 9, 0)],
)
def test_fp8_keeps_a_long_tail_beside_a_sink(arch, keys, lead, value, place):
    fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
    q, k, v = np.zeros((1, 1, 64), fp8), np.zeros((1, keys, 64), fp8), np.ones((1, keys, 64), fp8)
    sink = int(keys * place)
    q[0, 0, 0], k[0, sink, 0], v[0, sink] = 1, lead, value
    # Were the keys split, only the sink's own part would have a tail to lose.
    out = rocke.run("attention", q, k, v, products="fp8", scale=1.0, num_splits=1, arch=arch)
    right = (keys - 1 + np.exp(lead) * value) / (keys - 1 + np.exp(lead))
    assert np.allclose(out.astype(float), right, rtol=2**-5, atol=0)


def hiding(how, is_seen):
    """Options that hide the other keys from all of 64 queries."""
    if how == "causal":
        return {"causal": "top_left"}
    if how == "blocks":
        return {"block_q": 64, "block_k": 64, "block_mask": is_seen[::64]}
    hidden = {"-inf": -np.inf, "lowest": np.finfo(np.float16).min, "-1e3": -1e3}.get(how)
    return {"mask": is_seen if hidden is None else np.where(is_seen, 0, hidden).astype(np.float16)}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("how", "junk"),
    [("bool", 1000), ("bool", np.nan), ("-inf", 1000), ("-1e3", 100), ("causal", 1000)]
    + [pytest.param(how, 1000, marks=slow) for how in ("lowest", "blocks")],
)
def test_a_key_that_no_query_sees_does_not_change_sages_result(arch, how, junk):
    q, (k, v) = normal(1, 2, 64, 64), normal(2, 1, 1, 192, 64)
    k += 3
    is_seen = np.arange(192) < 64 if how in ("causal", "blocks") else np.arange(192) % 5 < 3
    options = {"products": "int8", "arch": arch, **hiding(how, is_seen)}
    clean = rocke.run("attention", q, k, v, **options)
    spoilt = np.where(is_seen[:, None], k, np.float16(junk))
    assert np.array_equal(rocke.run("attention", q, spoilt, v, **options), clean)
    seen = np.tri(64, 192, dtype=bool) if how == "causal" else is_seen
    right = attention(*(x[0].swapaxes(0, 1) for x in (q, k, v)), seen)
    assert_close(clean[0].swapaxes(0, 1), right, 2.0**-5)


def test_a_huge_query_does_not_change_sages_other_rows(arch):
    q, k, v = normal(3, 1, 1, 64, 64)
    clean = sage_attention(q, k, v, arch=arch)
    q[0, 0, 9] = 1000
    assert np.array_equal(
        *(np.delete(x, 9, 2) for x in (sage_attention(q, k, v, arch=arch), clean))
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("blocks", "listed"), [(3, [0, 2, 0, 0]), (600, [513, 1, 599, 513, 87, 1, 599])]
)
def test_a_block_that_is_listed_twice_counts_once(arch, blocks, listed):
    q, (k, v) = normal(32, 1, 32), normal(2, blocks * 32, 1, 32)
    arrays = (x.swapaxes(0, 1) for x in (q, k, v))
    out = block_sparse_attention(
        *arrays, block_indices=np.int32([listed]), block_size=32, arch=arch
    )
    assert_close(out.swapaxes(0, 1), attention(q, k, v, np.isin(np.arange(len(k)) // 32, listed)))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_mask_of_blocks_may_hold_integers(arch, dtype):
    q, (k, v) = normal(32, 1, 32), normal(2, 96, 1, 32)
    mask = np.array([[np.iinfo(dtype).min, 0, 1]], dtype)
    out = block_sparse_attention(
        *(x.swapaxes(0, 1) for x in (q, k, v)), mask, block_size=32, arch=arch
    )
    assert_close(out.swapaxes(0, 1), attention(q, k, v, np.arange(96) // 32 != 1))


@pytest.mark.parametrize(("dtype", "splits"), [(np.float16, 1), (np.float16, 2), (np.float32, 1)])
def test_an_infinite_sink_takes_all_the_weight(arch, dtype, splits):
    q, (k, v) = normal(1, 2, 3, 32, dtype=dtype), normal(2, 1, 1, 40, 32, dtype=dtype)
    sinks = np.float32([np.inf, -np.inf])
    out, lse = rocke.run(
        "attention", q, k, v, sinks=sinks, num_splits=splits, return_lse=True, arch=arch
    )
    assert not out[0, 0].any() and (lse[0, 0] == np.inf).all()
    assert_close(out[0, 1], attention(*(x[0].swapaxes(0, 1) for x in (q, k, v)))[:, 1])
