"""Dropout, and block-sparse, fp8 and Sage attention."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocke
from rocke.plugin import Case
from rocke.testing import cases, run_case
from rocke_family_attention import (
    AttentionRequest,
    block_sparse_attention,
    flash_attn_varlen_func,
    fp8_attention,
    sage_attention,
)
from rocke_family_attention import scaled_dot_product_attention as sdpa
from rocke_family_attention._reference._forward import philox

on_three = pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm90"])
on_two = pytest.mark.parametrize("arch", ["gfx950", "sm90"])

SIZES = {"batch": 1, "nhead_q": 1, "nhead_k": 1, "seqlen_q": 9, "seqlen_k": 9, "hdim_q": 64}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16)


def exact(q, k, v, seen=True):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak) * seen
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights @ v / np.where(total, total, 1), (peak + np.log(total))[..., 0]


def share_off(result, right):
    return np.linalg.norm(result.astype(np.float64) - right) / np.linalg.norm(right)


@st.composite
def problems(draw, arch, kind):
    def one_of(*options):
        return draw(st.sampled_from(options))

    inputs = [one_of("", "seqused_k", "cu_seqlens_q,cu_seqlens_k"), one_of("lse", "sinks")]
    fields = {"dtype": one_of("fp16", "bf16")}
    if kind == "fp8":
        fields = {"dtype": one_of("fp8", "bf8") + "_fnuz" * (arch == "gfx942")}
        inputs.append(one_of("", "q_descale,k_descale,v_descale"))
    if kind in ("fp8", "int8"):
        fields["products"] = kind
    if kind == "dropout" or one_of(False, False, False, True):
        fields["dropout_p"] = one_of(0.1, 0.7)
    if kind == "sparse" or one_of(False, False, False, True):
        sizes = (16, 20) * (kind == "sparse") + (64, 96, 128)
        fields |= {"block_q": one_of(*sizes), "block_k": one_of(*sizes)}
        inputs.append(one_of("block_mask", "block_indices", "block_indices:int64,block_counts"))
    is_scalar = 20 in (fields.get("block_q"), fields.get("block_k"))
    return AttentionRequest(
        **fields,
        batch=one_of(1, 3),
        nhead_k=2,
        nhead_q=one_of(2, 6),
        seqlen_q=one_of(1, 30) if is_scalar else one_of(1, 30, 70, 150),
        seqlen_k=draw(st.integers(1, 400)),
        hdim_q=8 if is_scalar else one_of(20, 64, 128),
        causal=one_of(None, "top_left", "bottom_right"),
        window_left=one_of(-1, -1, 77),
        softcap=one_of(0, 0, 3),
        inputs=",".join(inputs),
        arch=arch,
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", [pytest.param("gfx942", marks=pytest.mark.slow), "gfx950", "sm90"])
@pytest.mark.parametrize(
    "kind",
    ["dropout", "sparse", *(pytest.param(x, marks=pytest.mark.slow) for x in ("fp8", "int8"))],
)
@settings(max_examples=4)
@given(data=st.data())
def test_any_mix_agrees_with_float64(arch, kind, data):
    assert run_case(Case(name="random", request=data.draw(problems(arch, kind)))).failure is None


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_the_references_generator_gives_random123s_known_answers(counter, key, words):
    first, second = philox(*np.array(counter, np.uint64)[:, None], key)
    assert (first[0], second[0]) == words


def dropped(arch, p, seed):
    """With equal scores and an identity for V, the result is the weights."""
    q = np.zeros((2, 2, 64, 64), np.float16)
    return sdpa(q, q, q + np.eye(64, dtype=q.dtype), dropout_p=p, seed=seed, arch=arch) * 64


@on_two
def test_dropout_keeps_its_share_and_each_weight_by_itself(arch):
    weights = np.stack([dropped(arch, 0.75, seed) for seed in (5, 6, 5 + 2**32)])
    assert set(np.unique(weights)) == {0, 4}
    kept = (weights > 0) - 0.25
    assert abs(kept.mean()) < 5 * np.sqrt(0.1875 / kept.size)
    for axis in range(kept.ndim):
        assert abs((kept * np.roll(kept, 1, axis)).mean()) < 8 * 0.1875 / np.sqrt(kept.size)
    assert (dropped(arch, 1, 5) == 0).all()


@on_two
def test_no_two_sequences_drop_alike_under_seeds_that_differ_in_their_high_word(arch):
    weights = np.concatenate([dropped(arch, 0.5, 5 + (n << 32)) for n in range(3)])
    assert len({sequence.tobytes() for sequence in weights}) == 6


@on_two
def test_a_seed_means_the_same_as_a_number_and_in_an_array_and_none_is_a_new_one(arch):
    assert (dropped(arch, 0.5, 2**64 - 3) == dropped(arch, 0.5, np.int64([-3]))).all()
    assert (dropped(arch, 0.5, None) != dropped(arch, 0.5, None)).any()


Q, (K, V) = normal(1, 2, 150, 64), normal(2, 1, 2, 300, 64, seed=1)
MASK = np.array([[[1, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 1, 0, 1, 0]], [[0, 0, 0, 0, 1]] * 3], bool)


def seen_by(mask):
    return mask.repeat(64, -2).repeat(64, -1)[..., :150, :300]


@on_three
def test_blocks_that_are_not_kept_are_not_read_and_a_row_with_none_is_zero(arch):
    right, right_lse = exact(Q, K, V, seen_by(MASK))
    k, v = (np.where(seen_by(MASK).any(-2)[..., None], x, np.nan) for x in (K, V))
    out, lse = block_sparse_attention(Q, k, v, MASK, block_size=64, return_lse=True, arch=arch)
    np.testing.assert_allclose(out, right, atol=1e-3)
    np.testing.assert_allclose(lse, right_lse, atol=1e-4)


@on_two
def test_lists_skip_what_is_out_of_range_or_past_their_count(arch):
    far = 2**32 + 1
    indices = np.array([[[4, -1, 0, 3], [1, 2, 3, 4], [far, 3, 5, 1]], [[4, 0, 1, 2]] * 3])
    counts = np.array([[far, -2, 4], [1, 1, 1]])
    lists = {"block_indices": indices, "block_counts": counts, "block_size": 64}
    out = block_sparse_attention(Q, K, V, **lists, arch=arch)
    np.testing.assert_allclose(out, exact(Q, K, V, seen_by(MASK))[0], atol=1e-3)


def test_a_packed_batch_may_be_far_shorter_than_its_block_mask():
    q, k, v = (x[0, :, :40].swapaxes(0, 1) for x in (Q, K, V))
    starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 40]))
    blocks = {"block_q": 64, "block_k": 64, "max_seqlen_q": 150, "max_seqlen_k": 300}
    out = rocke.run("attention", q, k, v, **starts, **blocks, block_mask=MASK, arch="gfx950")
    right, _ = exact(*(x[:, :, :40] for x in (Q, K, V)), seen_by(MASK)[:, :40, :40])
    np.testing.assert_allclose(out, right[0].swapaxes(0, 1), atol=2e-3)


@pytest.mark.sample(1)
@pytest.mark.parametrize("table", ["block_mask", "block_indices"])
def test_a_requests_own_inputs_fit_its_plan_and_its_workspace(table):
    """As `rocke run` and `rocke tune` make them."""
    request = AttentionRequest(
        **SIZES | {"batch": 4, "seqlen_k": 64},
        block_q=16,
        block_k=16,
        inputs=f"{table},cu_seqlens_q,cu_seqlens_k",
        arch="gfx950",
    )
    conformance, plan = rocke.families()["attention"].conformance, rocke.dispatch(request).compile()
    made = conformance.inputs(request, np.random.default_rng(0))
    out = plan(**made, workspace=np.full(plan.workspace_bytes, -1, np.int8))
    (right,) = conformance.expect(request, made)
    np.testing.assert_allclose(out, right.values, rtol=0, atol=right.tolerance)


def test_the_work_is_in_proportion_to_the_blocks_kept():
    q, kv, work = normal(1, 2, 128, 64), normal(1, 2, 1024, 64), []
    for kept in 4, 16:
        with rocke.emulate() as emulation:
            block_sparse_attention(q, kv, kv, np.arange(16) < kept, block_size=64, arch="gfx950")
        work.append(emulation.counters)
    assert work[1]["mfma"] == 4 * work[0]["mfma"] > 0
    assert work[1]["global_bytes_read"] > 3 * work[0]["global_bytes_read"]


@on_two
def test_sage_is_as_accurate_when_the_keys_share_large_offsets(arch):
    offsets = np.float16(40) * (np.arange(64) % 16 == 0)
    for k in K, K + offsets:
        out, lse = sage_attention(Q, k, V, return_lse=True, arch=arch)
        right, right_lse = exact(Q, k, V)
        assert share_off(out, right) < 0.02
        np.testing.assert_allclose(lse, right_lse, atol=0.02)


@on_two
def test_fp8_loses_no_small_terms_over_a_long_sequence(arch):
    """Sums of 14 bits would stop growing."""
    k = normal(1, 1, 2**15, 64).astype(ml_dtypes.float8_e4m3fn)
    q, v = k[:, :, :70], np.full_like(k, 1.125)
    out = fp8_attention(q, k, v, 0.125, v_descale=np.float32([2]), arch=arch)
    np.testing.assert_allclose(out.astype(np.float64), 2.25, rtol=2**-7)


@pytest.mark.parametrize("arch", ["sm90"])
def test_a_row_with_no_block_reads_no_transposed_value(arch):
    q = np.ones((1, 1, 256, 128), ml_dtypes.float8_e4m3fn)
    blocks = {"block_q": 128, "block_k": 128, "inputs": "block_mask"}
    sizes = SIZES | {"seqlen_q": 256, "seqlen_k": 256, "hdim_q": 128}
    request = AttentionRequest(**sizes, **blocks, dtype="fp8", products="fp8", arch=arch)
    plan, v = rocke.dispatch(request, candidate="tiled").compile(), q.copy()
    assert plan.spec.transposes_values
    v[:, :, 128:] = np.nan
    out = plan(q, q, v, block_mask=np.array([[True, False], [False, False]]))
    assert (out[0, 0] == (np.arange(256) < 128)[:, None]).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("fields", [{"products": "int8"}, {"products": "fp8", "dtype": "fp8"}])
def test_an_empty_batch_has_a_workspace_for_the_maps_that_lie_in_it(fields):
    sizes = SIZES | {"batch": 0, "seqlen_q": 99}
    plan = rocke.dispatch(AttentionRequest(**sizes, **fields, arch="sm90")).compile()
    assert plan.spec.producer and plan.workspace_bytes


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_the_products_are_8_bit_instructions(amd, kind):
    name = f"{kind}-products"
    (case,) = (case for case in cases("attention", amd) if case.name == name)
    listing = rocke.dispatch(case.request).compile().kernels[-1].assembly()
    found = set(re.findall(r"v_mfma_\w32_\d+x\d+x\d+_?([a-z]+\d+)", listing))
    assert found in ([{"fp8"}, {"f8"}] if kind == "fp8" else [{"i8", "bf16"}])


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx942", "fp8"), ("gfx950", "fp8_fnuz"), ("gfx1151", "fp8")]
)
def test_a_format_that_the_chip_cannot_multiply_is_declined(target, dtype):
    with pytest.raises(rocke.UnsupportedError, match=f"{target} cannot multiply float8_e4m3fn"):
        rocke.dispatch(AttentionRequest(**SIZES, dtype=dtype, products="fp8", arch=target))


def test_blocks_too_small_for_fp8_are_declined_with_the_least_that_would_do():
    blocks = {"block_q": 16, "block_k": 16, "inputs": "block_mask", "arch": "gfx950"}
    with pytest.raises(rocke.UnsupportedError, match=r"sparse: .* use a multiple of 32"):
        rocke.dispatch(AttentionRequest(**SIZES, **blocks, dtype="fp8", products="fp8"))


STARTS, TABLE = np.int32([0, 2]), np.int32([[0]])
FP8 = Q.astype(ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: block_sparse_attention(Q, K, V), "and block_mask or block_indices"),
        (lambda: block_sparse_attention(Q, K, V, MASK), r"not broadcast to \(1, 2, 2, 3\)"),
        (lambda: block_sparse_attention(Q, K, V, MASK * 1.0), "block_mask's dtype"),
        (lambda: block_sparse_attention(Q, K, V, MASK, block_size=0), "block_size is 0"),
        (lambda: block_sparse_attention(Q, K, V, block_counts=STARTS), "pass those too"),
        (
            lambda: block_sparse_attention(Q, K, V, MASK, block_indices=TABLE, block_size=64),
            "pass one of them",
        ),
        (lambda: fp8_attention(Q, K, V), "one fp8 type, not fp16"),
        (lambda: fp8_attention(FP8, FP8, FP8, 1e30, 1e30), "overflows fp32"),
        (lambda: AttentionRequest(**SIZES, inputs="mask,cu_seqlens_q"), "needs unpacked queries"),
        (lambda: sage_attention(*(np.float32(x) for x in (Q, K, V))), "fp16 or bf16, not fp32"),
        (lambda: sdpa(Q, K, V, dropout_p=0.1, seed=2**64), r"must be under 2\*\*64"),
        (lambda: sdpa(Q, K, V, dropout_p=0.1, seed=np.int64([1, 2])), "seed has the shape"),
        (
            lambda: flash_attn_varlen_func(
                K[0], K, V, STARTS, STARTS, 2, 2, dropout_p=0.1, block_table=TABLE
            ),
            "takes no paged cache",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        call()
