"""The drop-in functions take the calls that their originals get."""

import enum
import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke_family_attention as family
from rocke_family_attention import AttentionRequest

ARCH, FP8 = "gfx950", ml_dtypes.float8_e4m3fn
STARTS = np.int32([0, 7, 24])


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def expected(q, k, v, left=None, right=0):
    """Of one sequence, `[positions, heads, features]`, aligned bottom-right."""
    q, k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    behind = np.arange(len(q))[:, None] + len(k) - len(q) - np.arange(len(k))
    is_seen = (behind <= (len(k) if left is None else left)) & (behind >= -right)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5) * is_seen
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v)


def assert_near(result, wanted):
    bound = 2 * float(ml_dtypes.finfo(result.dtype).eps) * np.abs(wanted).max()
    np.testing.assert_allclose(result.astype(float), wanted, rtol=0, atol=bound)


def test_the_packed_functions_attend_to_their_parts():
    qkv, options = normal(24, 3, 2, 32), {"causal": True, "arch": ARCH}
    q, kv = qkv[:, 0], qkv[:, 1:]
    whole = expected(*qkv.swapaxes(0, 1))[None]
    assert_near(family.flash_attn_qkvpacked_func(qkv[None], **options), whole)
    assert_near(family.flash_attn_kvpacked_func(q[None], kv[None], **options), whole)

    parts = np.concatenate([expected(*part.swapaxes(0, 1)) for part in (qkv[:7], qkv[7:])])
    assert_near(family.flash_attn_varlen_qkvpacked_func(qkv, STARTS, 17, **options), parts)
    lengths = STARTS, STARTS, np.array(17), np.array([17])
    assert_near(family.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options), parts)


@pytest.mark.parametrize("shape", [(1, 24, 2, 3, 32), (24, 3, 2, 32)])
def test_a_packed_array_of_another_shape_is_refused(shape):
    with pytest.raises(rocke.ArgumentError, match=r"needs \(batch, positions, 3, heads, features"):
        family.flash_attn_qkvpacked_func(normal(*shape))


@pytest.mark.parametrize(
    ("window", "left", "right"),
    [
        ((None, None), None, 24),
        (None, None, 24),
        ((3, None), 3, 24),
        (np.array([3, 1]), 3, 1),
        ((np.array(3), np.int64(1)), 3, 1),
    ],
)
def test_a_window_may_be_an_array_or_have_open_sides(window, left, right):
    q, k, v = normal(3, 1, 24, 2, 32)
    result = family.flash_attn_func(q, k, v, window_size=window, softcap=None, arch=ARCH)
    assert_near(result[0], expected(q[0], k[0], v[0], left, right))


@pytest.mark.slow
def test_the_backward_pass_takes_them_too():
    dout, q, k, v = normal(4, 24, 2, 32)
    lengths = STARTS, STARTS, np.array(17), np.array(17)
    options = {"window_size": np.array([0, 0]), "softcap": None, "arch": ARCH}
    forward = family.flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True)
    *_, dv = family.flash_attn_varlen_backward(dout, q, k, v, *forward[:2], *lengths, **options)
    assert_near(dv, dout.astype(float))  # Each query sees only its own key.


def test_a_caches_length_may_be_an_array_with_no_axes():
    q, (k, v) = normal(1, 1, 2, 32), normal(2, 1, 24, 2, 32)
    sizes = {"cache_seqlens": np.array(9), "num_splits": np.array(1)}
    result = family.flash_attn_with_kvcache(q, k, v, **sizes, arch=ARCH)
    assert_near(result[0], expected(q[0], k[0, :9], v[0, :9]))


class KVQuantMode(enum.IntEnum):
    NONE = 0
    FP8_PER_TENSOR = 1
    INT8_PER_TOKEN_HEAD = 2


def step_of_vllm(
    queries=(1, 1), dtype=np.float16, cache=None, heads=(4, 1), size=64, seen=(None, 0), **changes
):
    """The call of its Triton backend, with 40 and 25 keys. Gives the result and what it should be.

    A query should see as many keys behind and ahead of it as `seen` says.
    """
    starts, keys = np.int32([0, *queries]).cumsum(dtype=np.int32), np.int32([40, 25])
    q, table = normal(sum(queries), heads[0], size, dtype=dtype), np.int32([[4, 0, 2], [1, 3, 0]])
    k, v = np.split(normal(5, heads[1], 16, 2 * size, dtype=cache or dtype).swapaxes(1, 2), 2, -1)
    scales = {"q": np.float32(3), "k": np.float32(0.5), "v": np.float32(2)}
    call = {
        "q": q, "k": k, "v": v, "out": np.empty_like(q), "cu_seqlens_q": starts,
        "max_seqlen_q": max(queries), "seqused_k": keys, "max_seqlen_k": 40,
        "softmax_scale": size**-0.5, "causal": True, "alibi_slopes": None, "use_alibi_sqrt": False,
        "window_size": (-1, -1), "block_table": table, "softcap": 0,
        **{f"{x}_descale": np.broadcast_to(n, (2, heads[1])) for x, n in scales.items()},
        "seq_threshold_3D": 128, "num_par_softmax_segments": 16,
        "softmax_segm_output": np.empty((128, heads[0], 16, size), np.float32),
        "softmax_segm_max": np.empty((128, heads[0], 16), np.float32),
        "softmax_segm_expsum": np.empty((128, heads[0], 16), np.float32),
        "sinks": None, "output_scale": None, "mm_prefix_range": None, "rswa_prefix_lens": None,
        "rswa_window": None, "kv_quant_mode": KVQuantMode(cache is FP8), "k_scale_cache": None,
        "v_scale_cache": None, "chunk_lookback": -1, "use_td": False,
        "mm_prefix_clamp_sliding_window": False, "arch": ARCH,
    }  # fmt: skip
    result = family.unified_attention(**call | changes)
    if cache is FP8:
        k, v = k.astype(float) * scales["k"], v.astype(float) * scales["v"]
    parts = (
        expected(own, *(x[pages].reshape(-1, heads[1], size)[:length] for x in (k, v)), *seen)
        for own, pages, length in zip(np.split(q, starts[1:2]), table, keys, strict=True)
    )
    return result, np.concatenate(list(parts))


@pytest.mark.parametrize("cache", [None, FP8])
def test_descales_apply_only_to_what_is_in_fp8(cache):
    assert_near(*step_of_vllm(cache=cache))


@pytest.mark.parametrize(
    ("causal", "window", "seen"),
    [(True, (3, 0), (3, 0)), (False, (3, 0), (3, 3)), (False, (3, 1), (3, 1))],
)
def test_vllms_window_reaches_both_ways_unless_it_is_causal(causal, window, seen):
    assert_near(*step_of_vllm((9, 1), seen=seen, causal=causal, window_size=window))


def test_aiters_keywords_are_taken():
    unused = {"q_scales": None, "shuffled_kv_cache": False, "skip_reduce": False}
    assert_near(*step_of_vllm(**unused, backend="triton", softcap=None, max_seqlen_k=np.array(40)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mm_prefix_range", np.zeros((2, 1, 2), np.int32)),
        ("rswa_prefix_lens", np.zeros(2, np.int32)),
        ("rswa_window", 8),
        ("use_alibi_sqrt", True),
        ("chunk_lookback", 0),
        ("kv_quant_mode", KVQuantMode.INT8_PER_TOKEN_HEAD),
        ("k_scale_cache", np.ones((5, 16, 1), np.float32)),
        ("v_scale_cache", np.ones((5, 16, 1), np.float32)),
        ("q_scales", np.ones(1, FP8)),
        ("shuffled_kv_cache", True),
        ("skip_reduce", True),
        ("causal", np.array([True, False])),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(name, value):
    with pytest.raises(rocke.RockeError, match=f"^{name} is "):
        step_of_vllm(**{name: value})


def test_a_bundle_with_no_descales_serves_vllms_call(tmp_path):
    sizes = {"batch": 2, "nhead_q": 4, "nhead_k": 1, "seqlen_q": 1, "seqlen_k": 40, "hdim_q": 64}
    inputs = "block_table,cu_seqlens_q,seqused_k"
    rocke.build_bundle(
        tmp_path, [AttentionRequest(**sizes, page_size=16, inputs=inputs, arch=ARCH)]
    )
    with rocke.serve(rocke.open_bundle(tmp_path), compile=False):
        assert_near(*step_of_vllm())


@pytest.mark.slow
def test_the_default_bundle_serves_vllms_calls(tmp_path):
    command = ["bundle", "-o", tmp_path, "--arch", ARCH, "--family", "attention"]
    subprocess.run([sys.executable, "-m", "rocke", *command], check=True)
    models = itertools.product((np.float16, ml_dtypes.bfloat16), (1, 4, 8), (64, 128))
    with rocke.serve(rocke.open_bundle(tmp_path), compile=False):
        for (dtype, group, size), queries in itertools.product(models, [(1, 1), (40, 1), (3, 3)]):
            assert_near(*step_of_vllm(queries, dtype, heads=(2 * group, 2), size=size))
