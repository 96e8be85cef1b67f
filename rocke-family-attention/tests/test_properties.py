"""Random mixes of attention's features against float64, and the drop-in functions."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import rocke
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_attention import (
    AttentionRequest,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)

from .schedules import producer_fields, schedule_fields

RANDOM = np.random.default_rng(0)
STORAGES = ["", "seqused_k", "cu_seqlens_q,cu_seqlens_k", "cu_seqlens_q,seqused_k,block_table"]
EXTRAS = ["lse", "sinks", "alibi_slopes", "qq_bias", "k_descale,v_descale", "output_scale"]


@st.composite
def problems(draw, arch):
    storage, kv_heads = draw(st.sampled_from(STORAGES)), draw(st.integers(1, 2))
    masks = [""] if "cu_seqlens_q" in storage else ["", "mask", "mask:fp32"]
    inputs = [storage, draw(st.sampled_from(masks)), *draw(st.sets(st.sampled_from(EXTRAS)))]
    sizes, windows = st.sampled_from([8, 20, 64, 72, 128]), st.sampled_from([-1, -1, 0, 5, 70])
    request = AttentionRequest(
        batch=draw(st.integers(1, 3)),
        nhead_k=kv_heads,
        arch=arch,
        nhead_q=kv_heads * draw(st.integers(1, 5)),
        inputs=",".join(inputs),
        seqlen_q=draw(st.integers(1, 90)),
        seqlen_k=draw(st.integers(1, 300)),
        hdim_q=draw(sizes),
        hdim_v=draw(sizes),
        window_left=draw(windows),
        window_right=draw(windows),
        dtype=draw(st.sampled_from(["fp16", "bf16"])),
        kv_dtype=draw(st.sampled_from([None, None, "float8_e4m3fn", "float8_e4m3fnuz"])),
        causal=draw(st.sampled_from([None, "top_left", "bottom_right"])),
        softcap=draw(st.sampled_from([0, 0, 1.5, 30])),
        layout=draw(st.sampled_from(["BHSD", "BSHD"])),
        page_size=draw(st.sampled_from([1, 5, 16, 256])) * ("block_table" in storage),
    )
    spec = {name: draw(st.sampled_from(values)) for name, values in schedule_fields(arch).items()}
    spec |= {"tile_k": 32, "tile_q": 128, "direct": spec["direct"] and not request.page_size}
    try:
        rocke.dispatch(request, spec=spec)
    except rocke.SpecError:
        spec = None
    return Case(name="random", request=request, spec=draw(st.sampled_from([None, spec, spec])))


@pytest.mark.slow
@settings(max_examples=16)
@given(st.data())
def test_any_mix_of_features(arch, data):
    assert run_case(data.draw(problems(arch))).failure is None


def test_a_reference_that_is_all_nan_passes_nothing():
    sizes = {"batch": 1, "nhead_q": 1, "nhead_k": 1, "seqlen_q": 2, "seqlen_k": 2, "hdim_q": 8}
    request = AttentionRequest(**sizes, arch="gfx942")

    def inputs(random):
        made = rocke.families()["attention"].conformance.inputs(request, random)
        made["v"][...] = np.nan
        return made

    assert "all NaN" in run_case(Case(name="nan", request=request, inputs=inputs)).failure


@st.composite
def for_a_producer(draw, arch):
    storage, kv_heads = draw(st.sampled_from(STORAGES)), draw(st.integers(1, 2))
    page = draw(st.sampled_from([8, 16, 24, 256])) * ("block_table" in storage)
    sizes = st.sampled_from([8, 64, 72, 128])
    request = AttentionRequest(
        batch=draw(st.sampled_from([1, 3, 40])),
        nhead_k=kv_heads,
        nhead_q=kv_heads * draw(st.sampled_from([1, 2, 3, 4, 6, 32])),
        inputs=",".join([storage, *draw(st.sets(st.sampled_from(EXTRAS), max_size=2))]),
        seqlen_q=draw(st.sampled_from([1, 7, 33, 70])),
        seqlen_k=draw(st.integers(1, 300)),
        hdim_q=draw(sizes),
        hdim_v=draw(sizes),
        window_left=-1 if page else draw(st.sampled_from([-1, 5, 70])),
        dtype=draw(st.sampled_from(["fp16", "bf16"])),
        out_dtype=draw(st.sampled_from([None, None, "fp32"])),
        causal=draw(st.sampled_from([None, "top_left", "bottom_right"])),
        layout=draw(st.sampled_from(["BHSD", "BSHD"])),
        page_size=page,
        arch=arch,
    )
    spec = {name: draw(st.sampled_from(values)) for name, values in producer_fields(arch).items()}
    spec |= {"tile_q": 16 * spec["waves"], "tile_k": 64}
    spec |= {
        f"tile_{x}": -(-n // 64) * 64 for x, n in (("d", request.hdim_q), ("dv", request.hdim_v))
    }
    return Case(name="random", request=request, spec=spec)


@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("arch", ["sm90"])
def test_any_mix_of_features_with_a_producer(arch, share):
    @seed(share)
    @settings(max_examples=6)
    @given(for_a_producer(arch))
    def check(case):
        assert run_case(case).failure is None

    check()


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


def plain(q, k, v, causal):
    """Of one sequence, as [positions, heads, features], with bottom-right alignment."""
    q, k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (q, k, v))
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[2]))
    weights = np.tril(weights, len(k) - len(q)) if causal else weights
    return np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), v)


def rotated(x, positions, angles, interleaved):
    """As products of complex numbers."""
    half, x = angles.shape[1], x.astype(np.float64)
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[positions, None])
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("interleaved", "causal", "paged"), [(True, True, False), (False, False, True)]
)
def test_new_keys_are_rotated_written_in_place_and_attended_to(arch, interleaved, causal, paged):
    q, k, v, caches = normal(2, 3, 4, 32), *normal(2, 2, 3, 2, 32), normal(2, 3, 48, 2, 32)
    lengths, pads, entries = (
        np.int32([30, 7]),
        np.int32([0, 0] if paged else [4, 0]),
        np.int32([2, 0]),
    )
    angles, expected = RANDOM.uniform(0, 6, (48, 12)), caches.astype(np.float64)
    options = {"cache_batch_idx": entries, "cache_leftpad": pads}
    if paged:
        options = {"block_table": (entries[:, None] * 3 + np.arange(3)).astype(np.int32)}
    out = flash_attn_with_kvcache(
        q, *(caches.reshape(2, 9, 16, 2, 32) if paged else caches), k, v,
        *(f(angles).astype(np.float32) for f in (np.cos, np.sin)), lengths,
        causal=causal, rotary_interleaved=interleaved, **options, arch=arch,
    )  # fmt: skip
    for b, (entry, start, length) in enumerate(zip(entries, pads, lengths, strict=True)):
        new = length + np.arange(3)
        expected[:, entry, new] = rotated(k[b], new, angles, interleaved), v[b]
        queries = rotated(q[b], new if causal else [length] * 3, angles, interleaved)
        reference = plain(queries, *expected[:, entry, start : length + 3], causal)
        np.testing.assert_allclose(out[b], reference, atol=2e-3)
    np.testing.assert_allclose(caches, expected, rtol=2**-11, atol=1e-6)


def test_packed_sequences_are_attended_to_apart(arch):
    q, (k, v) = normal(75, 4, 32), normal(2, 130, 2, 32)
    q_starts, k_starts = np.int32([0, 5, 5, 75]), np.int32([0, 40, 50, 130])
    out = flash_attn_varlen_func(q, k, v, q_starts, k_starts, 70, 80, causal=True, arch=arch)
    for rows, keys in (slice(0, 5), slice(0, 40)), (slice(5, 75), slice(50, 130)):
        np.testing.assert_allclose(out[rows], plain(q[rows], k[keys], v[keys], True), atol=2e-3)


@pytest.mark.parametrize(
    ("q", "k", "mask", "options"),
    [
        ((2, 4, 70, 32), (2, 4, 90, 32), None, {"is_causal": True}),
        ((2, 4, 9, 32), (2, 2, 90, 32), (2, 1, 1, 90), {"enable_gqa": True, "scale": 0.3}),
        ((2, 3, 2, 9, 32), (3, 1, 20, 32), (3, 1, 9, 20), {}),
        ((9, 32), (20, 32), (9, 20), {}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_sdpa_agrees_with_pytorchs(arch, q, k, mask, options, dtype):
    torch = pytest.importorskip("torch")
    arrays = [normal(*shape, dtype=dtype) for shape in (q, k, k, mask) if shape]
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(array).double() for array in arrays), **options
    )
    ours = scaled_dot_product_attention(*arrays, **options, arch=arch)
    np.testing.assert_allclose(ours, theirs, atol=4 * np.finfo(dtype).eps + 2e-6, strict=False)
    assert ours.shape == theirs.shape
