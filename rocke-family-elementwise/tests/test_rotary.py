"""Rotary embedding, the cache write, the two fused, and merging states, against float64."""

import inspect

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke_family_elementwise import (
    apply_rotary_pos_emb,
    apply_rotary_pos_emb_backward,
    fused_qk_norm_rope,
    merge_attn_states,
    reshape_and_cache_flash,
    rotary_embedding,
)

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
E4M3, E4M3_FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
E5M2, E5M2_FNUZ = ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz

# For what is alike on every target: one with waves of 64, one with waves of 32, and the GPU.
on_three = pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])


@pytest.fixture
def random():
    return np.random.default_rng(19)


def normal(random, *shape, dtype=BF16):
    return random.standard_normal(shape).astype(dtype)


def assert_near(result, exact):
    """Within one rounding, and fp32's error on numbers of about 4."""
    share = float(ml_dtypes.finfo(result.dtype).eps) / 2
    np.testing.assert_allclose(result.astype(float), exact, rtol=share, atol=4e-6)


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def rotated(x, rows, is_neox, offset=0, sign=1):
    """Heads [..., heads, D], by their tokens' rows of the table, a pair at a time."""
    x, half = x.astype(float), rows.shape[-1] // 2
    for i in range(half):
        cos, sin = (rows[..., None, at].astype(float) for at in (i, half + i))
        a, b = (offset + i, offset + half + i) if is_neox else (offset + 2 * i, offset + 2 * i + 1)
        x[..., a], x[..., b] = (
            x[..., a] * cos - x[..., b] * sin * sign,
            x[..., b] * cos + x[..., a] * sin * sign,
        )
    return x


def some(*cases):
    """Every other one is slow."""
    return [pytest.param(*x, marks=[pytest.mark.slow] * (n % 2)) for n, x in enumerate(cases)]


@pytest.mark.parametrize(
    ("size", "rotary_dim", "offset", "is_neox", "inverse", "dtype", "table_dtype"),
    some(
        (128, 128, 0, True, False, BF16, BF16),
        (80, 80, 0, True, False, F16, F32),
        (192, 64, 128, False, True, BF16, F32),
        (9, 6, 1, True, True, F32, F16),
    ),
)
@on_three
def test_queries_and_keys_are_rotated_in_their_qkv_tensor(
    arch, random, size, rotary_dim, offset, is_neox, inverse, dtype, table_dtype
):
    table = normal(random, 50, rotary_dim, dtype=table_dtype)
    for lead, q_heads, k_heads in ((37,), 7, 2), ((2, 3), 71, 3), ((40,), 2, 2):
        qkv = normal(random, *lead, q_heads + 2 * k_heads, size, dtype=dtype)
        positions, before = random.integers(0, 50, lead), qkv.copy()
        q, k = qkv.reshape(*lead, -1)[..., : q_heads * size], qkv[..., q_heads:-k_heads, :]
        rotary_embedding(positions, q, k, size, table, is_neox, offset, inverse, arch=arch)
        exact = rotated(before, table[positions], is_neox, offset, -1 if inverse else 1)
        assert_near(qkv[..., :-k_heads, :], exact[..., :-k_heads, :])
        assert_same_bits(qkv[..., -k_heads:, :], before[..., -k_heads:, :])


@on_three
def test_a_position_outside_the_table_gives_zeros_and_there_may_be_no_key(arch, random):
    q, table = normal(random, 4, 2, 8)[::-1, :, ::-1], normal(random, 3, 2)
    before, positions = q.copy(), np.int64([-1, 3, 2**32 + 1, 2])
    rotary_embedding(positions, q, None, 8, table, False, arch=arch)
    assert not q[:3, :, :2].any()
    assert_same_bits(q[..., 2:], before[..., 2:])
    assert_near(q[3], rotated(before[3], table[2], False))


def rotate_half(x, is_neox):
    a, b = np.split(x, 2, -1) if is_neox else (x[..., ::2], x[..., 1::2])
    return np.stack([-b, a], -2 if is_neox else -1).reshape(x.shape)


@pytest.mark.parametrize(
    ("size", "rotary_dim", "is_neox", "table_dtype"),
    some((96, 96, True, BF16), (80, 20, False, F32)),
)
@on_three
def test_the_form_of_transformers_and_its_gradient(
    arch, random, size, rotary_dim, is_neox, table_dtype
):
    for batch, table_batch, seq in (3, 1, 11), (2, 2, 2):
        q, k = (normal(random, batch, seq, heads, size).swapaxes(1, 2) for heads in (5, 2))
        cos, sin = normal(random, 2, table_batch, seq, rotary_dim, dtype=table_dtype)
        c, s = cos.astype(float)[:, None], sin.astype(float)[:, None]
        for function, formula in (
            (apply_rotary_pos_emb, lambda x, c=c, s=s: x * c + rotate_half(x, is_neox) * s),
            (
                apply_rotary_pos_emb_backward,
                lambda x, c=c, s=s: x * c - rotate_half(x * s, is_neox),
            ),
        ):
            results = function(q, k, cos, sin, is_neox=is_neox, arch=arch)
            for x, result in zip((q, k), results, strict=True):
                assert_near(result[..., :rotary_dim], formula(x[..., :rotary_dim].astype(float)))
                assert_same_bits(result[..., rotary_dim:], x[..., rotary_dim:])
    packed = function(
        q[1].swapaxes(0, 1), k[1].swapaxes(0, 1), cos[1], sin[1], -2, is_neox=is_neox, arch=arch
    )
    assert_same_bits(packed[0], results[0][1].swapaxes(0, 1))
    shared = function(q, k, cos[1], sin[1], 0, is_neox=is_neox, arch=arch)
    assert_same_bits(shared[1][1], results[1][1])


def written(cache, x, slots):
    cache = cache.copy()
    for slot, heads in zip(slots.tolist(), x, strict=False):
        if 0 <= slot < cache.shape[0] * cache.shape[1]:
            cache[divmod(slot, cache.shape[1])] = heads
    return cache


@on_three
def test_keys_and_values_go_to_their_slots_and_nowhere_else(arch, random):
    for heads, block_size, is_hnd in (3, 16, False), (2, 5, True), (40, 7, False):
        key, value = normal(random, 45, 3, heads, 80).swapaxes(0, 1)[1:]
        key[0, 0, :3] = np.nan, -np.inf, -0.0
        both = normal(random, 9, 2, *((heads, block_size) if is_hnd else (block_size, heads)), 80)
        caches = [both[:, n].swapaxes(1, 2) if is_hnd else both[:, n] for n in (0, 1)]
        slots = random.permutation(9 * block_size)[:41]
        slots[3:8] = -1, -(2**40), 9 * block_size, 2**32 + slots[3], 2**63 - 1
        expected = [written(cache, x, slots) for cache, x in zip(caches, (key, value), strict=True)]
        ignored = F32(2)[None]
        reshape_and_cache_flash(key, value, *caches, slots, "auto", ignored, ignored, arch=arch)
        for cache, right in zip(caches, expected, strict=True):
            assert_same_bits(cache, right)


@pytest.mark.parametrize(
    ("kind", "formats"), some(("fp8", (E4M3, E4M3_FNUZ)), ("fp8_e5m2", (E5M2, E5M2_FNUZ)))
)
def test_an_8_bit_cache_gets_every_number_over_its_scale_clamped(arch, kind, formats):
    x = np.arange(2**16, dtype=np.uint16).view(F16).reshape(128, 1, 512).repeat(2, 1)
    scales, own = (F32([3, 0.007]), F32([0.3])), formats[arch == "gfx942"]
    other = formats[arch != "gfx942"]
    for stored, dtype in (np.uint8, own), (other, other):
        caches, limit = np.zeros((2, 8, 16, 2, 512), stored), float(ml_dtypes.finfo(dtype).max)
        reshape_and_cache_flash(x, x, *caches, np.arange(128), kind, *scales, arch=arch)
        for cache, scale in zip(caches, scales, strict=True):
            with np.errstate(invalid="ignore"):
                right = (x / scale[:, None]).clip(-limit, limit).astype(dtype).astype(F32)
            np.testing.assert_array_equal(cache.view(dtype).astype(F32).reshape(x.shape), right)


@on_three
def test_tensors_may_reach_past_4_gib(arch, random):
    if arch == "sm90":
        pytest.skip("a host array would be copied whole; rocke-torch tests this on a GPU")
    memory = np.zeros((3, 2**30 + 64), F16)  # Its pages are never touched, but for a few.
    caches = memory[:, :64].reshape(3, 2, 2, 2, 8).swapaxes(0, 1)
    qkv, before = memory[:, 64:112], normal(random, 3, 6, 8, dtype=F16)
    qkv[:], slots, table = before.reshape(3, -1), np.int32([5, 0, 4]), normal(random, 6, 8)
    fused_qk_norm_rope(
        qkv, 2, 2, 2, 8, 0, None, None, table, True, slots, *caches, slots, arch=arch
    )
    qkv = qkv.reshape(3, 6, 8)
    assert_near(qkv[:, :4], rotated(before[:, :4], table[slots], True))
    for cache, x in zip(caches, (qkv[:, 2:4], before[:, 4:]), strict=True):
        assert_same_bits(cache, written(np.zeros_like(cache), x, slots))


@pytest.mark.parametrize(
    ("size", "rotary_dim", "is_neox", "add_unit_offset", "cache_dtype"),
    some((256, 64, True, True, E4M3), (80, 80, False, False, BF16)),
)
def test_the_fused_kernel_norms_rotates_and_caches(
    arch, random, size, rotary_dim, is_neox, add_unit_offset, cache_dtype
):
    table, weights = normal(random, 50, rotary_dim, dtype=F32), normal(random, 2, size)
    kind = ("fp8", F32([0.01, 1]), F32([3])) if cache_dtype == E4M3 else ()
    for tokens, q_heads in (35, 7), (3, 32):
        qkv, caches = (
            normal(random, tokens, q_heads + 4, size),
            np.zeros((2, 2, 3, 16, 2, size), cache_dtype),
        )
        before, positions = qkv.copy(), random.integers(0, 50, tokens)
        slots = random.permutation(49)[: tokens - 1] - 1
        fused_qk_norm_rope(
            qkv.reshape(tokens, -1), q_heads, 2, 2, size, 0.01, *weights, table, is_neox, positions,
            *caches[0], slots, *kind, add_unit_offset=add_unit_offset, arch=arch,
        )  # fmt: skip
        x, gains = before[:, :-2].astype(float), weights.astype(float).repeat([q_heads, 2], 0)
        x *= (gains + add_unit_offset) / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01)
        assert_near(qkv[:, :-2], rotated(x, table[positions], is_neox))
        assert_same_bits(qkv[:, -2:], before[:, -2:])
        for cache, x, scale in zip(
            caches[0], np.split(qkv[:, -4:], 2, 1), kind[1:] or [F32([1])] * 2, strict=True
        ):
            codes = (x.astype(F32) / scale[:, None]).clip(-448, 448).astype(cache_dtype)
            assert_same_bits(cache, written(caches[1, 0], codes, slots))


@on_three
def test_a_tokens_bits_depend_on_neither_its_batch_nor_its_strides(arch, random):
    qkv, table, weight = (normal(random, *x, dtype=F32) for x in ((40, 5, 64), (40, 64), (64,)))
    alone = np.zeros((64, 5, 2), F32).T[1:]
    alone[:], positions = qkv[33:34], np.arange(40)
    for x, own in (qkv, positions), (alone, positions[33:34]):
        fused_qk_norm_rope(x, 3, 2, 0, 64, 1e-6, weight, weight, table, True, own, arch=arch)
    assert_same_bits(alone, qkv[33:34])


@pytest.mark.parametrize(("size", "dtype"), some((128, BF16), (9, F32)))
@on_three
def test_merged_states_are_those_of_attention_over_all_keys(arch, random, size, dtype):
    for tokens, heads in (37, 3), (5, 40):
        sides = normal(random, 2, tokens, heads, size, dtype=dtype)
        lses = normal(random, 2, heads, tokens, dtype=F32) * 3 + 200
        weights = np.exp(lses.astype(float) - 200)
        for token, ends in enumerate([(np.inf, 0), (0, -np.inf), (-np.inf, np.inf)]):
            for side in np.flatnonzero(ends):
                lses[side, 1, token], sides[side, token, 1], weights[side, 1, token] = (
                    ends[side],
                    np.nan,
                    0,
                )
        weights[0, :, -1] = 0
        total = weights.sum(0)
        shares = (weights / np.where(total, total, 1)).mT[..., None]
        exact = (np.nan_to_num(sides.astype(float)) * shares).sum(0)
        output, lse = (
            (sides[1], lses[0]) if heads == 3 else (np.ones_like(sides[0]), np.ones_like(lses[0]))
        )
        merge_attn_states(output, sides[0], lses[0], sides[1], lses[1], lse, tokens - 1, arch=arch)
        assert_near(output, exact)
        with np.errstate(divide="ignore"):
            assert_near(lse, np.log(total) + 200)
        assert not output[2, 1].any()


def test_empty_tensors_are_no_error():
    def zeros(*shape):
        return np.zeros(shape, F16)

    none, caches, lse = np.int64([]), zeros(2, 1, 4, 2, 8), np.zeros((2, 0), F32)
    rotary_embedding(none, zeros(0, 16), zeros(0, 8), 8, zeros(4, 8), True, arch="gfx950")
    reshape_and_cache_flash(zeros(3, 2, 8) + 1, zeros(3, 2, 8), *caches, none, arch="gfx950")
    merge_attn_states(zeros(0, 2, 8), zeros(0, 2, 8), lse, zeros(0, 2, 8), lse, arch="gfx950")
    q, k = apply_rotary_pos_emb(
        zeros(2, 3, 0, 8), zeros(2, 1, 0, 8), *zeros(2, 1, 0, 8), arch="gfx950"
    )
    assert (q.shape, k.shape, caches.any()) == ((2, 3, 0, 8), (2, 1, 0, 8), False)


def _arguments(function):
    def new(*shape, dtype=F16):
        return np.zeros(shape, dtype)

    at, table, x, lse = np.arange(3), new(5, 8), new(3, 2, 8), new(2, 3, dtype=F32)
    cache = *new(2, 2, 4, 2, 8), at
    given = {
        rotary_embedding: (at, new(3, 16), None, 8, table, True),
        apply_rotary_pos_emb: (new(1, 2, 3, 8), new(1, 1, 3, 8), *new(2, 1, 3, 8)),
        reshape_and_cache_flash: (x, x, *cache),
        fused_qk_norm_rope: (new(3, 40), 1, 2, 2, 8, 0, None, None, table, True, at, *cache),
        merge_attn_states: (x.copy(), x, lse, x, lse),
    }
    return inspect.signature(function).bind(*given[function]).arguments


@pytest.mark.parametrize(
    ("function", "name", "wrong", "message"),
    [
        (
            rotary_embedding,
            "query",
            (3, 20),
            r"query has the shape \(3, 20\), but needs \(3, heads",
        ),
        (rotary_embedding, "key", (4, 8), "a token for each position"),
        (rotary_embedding, "cos_sin_cache", (5, 7), "7 columns; it needs an even count"),
        (rotary_embedding, "rope_dim_offset", 2, "rope_dim_offset 2 pass a head's 8"),
        (rotary_embedding, "positions", (3,), "positions's dtype"),
        (apply_rotary_pos_emb, "sin", (1, 3, 4), "sin has the shape"),
        (apply_rotary_pos_emb, "k", (1, 1, 4, 8), "k has the shape"),
        (apply_rotary_pos_emb, "unsqueeze_dim", 3, "the axis of q's heads"),
        (reshape_and_cache_flash, "slot_mapping", np.arange(4), "4 slots, but there are only 3"),
        (reshape_and_cache_flash, "kv_cache_dtype", "fp8", "key_cache is fp16, but kv_cache_dtype"),
        (reshape_and_cache_flash, "kv_cache_dtype", "fp8_ds_mla", "'fp8_ds_mla' is not supported"),
        (reshape_and_cache_flash, "key_cache", np.zeros((2, 4, 2, 8), np.uint8), "must name fp8"),
        (reshape_and_cache_flash, "value_cache", (2, 2, 4, 8), "value_cache has the shape"),
        (fused_qk_norm_rope, "num_heads_q", 2, "qkv has 5 heads, but .* 6"),
        (fused_qk_norm_rope, "head_dim", 0, "head_dim is 0"),
        (fused_qk_norm_rope, "slot_mapping", None, "pass slot_mapping too"),
        (fused_qk_norm_rope, "q_weight", (16,), "q_weight has the shape"),
        (merge_attn_states, "suffix_lse", np.zeros((3, 2), F32), "suffix_lse has the shape"),
        (merge_attn_states, "output", np.zeros((3, 2, 8), E4M3), "pass output_scale"),
    ],
)
def test_a_wrong_argument_is_named(function, name, wrong, message):
    wrong = np.zeros(wrong, F16) if isinstance(wrong, tuple) else wrong
    with pytest.raises(rocke.ArgumentError, match=message):
        function(**_arguments(function) | {name: wrong}, arch="gfx950")
