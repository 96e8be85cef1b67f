"""Attention's gradients, against float64 and PyTorch's autograd."""

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocke
from rocke.plugin import Case
from rocke.testing import run_case
from rocke_family_attention import (
    AttentionBackwardRequest,
    flash_attn_backward,
    flash_attn_func,
    flash_attn_varlen_backward,
    flash_attn_varlen_func,
    scaled_dot_product_attention,
    scaled_dot_product_attention_backward,
)

RANDOM = np.random.default_rng(0)
PACKED = "cu_seqlens_q,cu_seqlens_k"
HEADS = {"nhead_q": 4, "nhead_k": 2}

# What a kernel is compiled for. The rest of a problem is drawn.
KINDS = {
    "plain": {**HEADS, "hdim_q": 32},
    "packed": {**HEADS, "hdim_q": 32, "inputs": PACKED},
    "d128": {**HEADS, "hdim_q": 128, "dtype": "bf16"},
    "capped": {"nhead_q": 3, "nhead_k": 1, "hdim_q": 72, "hdim_v": 40, "softcap": 1.5},
    "dropout": {"nhead_q": 2, "nhead_k": 2, "hdim_q": 64, "dropout_p": 0.3, "dtype": "bf16"},
    "masked": {**HEADS, "hdim_q": 9, "hdim_v": 5, "inputs": "mask,alibi_slopes", "scale": -0.4},
    "d256": {"nhead_q": 1, "nhead_k": 1, "hdim_q": 256, "hdim_v": 192, "dtype": "bf16"},
    "fp32": {**HEADS, "hdim_q": 3, "dtype": "fp32", "inputs": PACKED, "dropout_p": 0.5},
}


def kinds(*usual):
    return [pytest.param(x, marks=() if x in usual else pytest.mark.slow) for x in KINDS]


@st.composite
def problems(draw, arch, fields):
    lengths = st.integers(1, 20 if fields.get("dtype") == "fp32" else 300)
    windows = st.sampled_from([-1, -1, 0, 5, 70, 200])
    return AttentionBackwardRequest(
        batch=draw(st.integers(1, 3)),
        seqlen_q=draw(lengths),
        seqlen_k=draw(lengths),
        window_left=draw(windows),
        window_right=draw(windows),
        causal=draw(st.sampled_from([None, "top_left", "bottom_right"])),
        layout=draw(st.sampled_from(["BHSD", "BSHD"])),
        arch=arch,
        **fields,
    )


def check_drawn(arch, fields, examples, spec=None):
    @settings(max_examples=examples)
    @given(problems(arch, fields))
    def check(request):
        candidate = spec and "tiled"
        case = Case(name="random", request=request, candidate=candidate, spec=spec)
        assert run_case(case).failure is None

    check()


@pytest.mark.sample(1)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm90"])
@pytest.mark.parametrize("kind", kinds("plain", "packed"))
def test_any_sizes_and_band(arch, kind):
    check_drawn(arch, KINDS[kind], 12 if arch == "sm90" else 6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dropout", "d128"])
def test_any_sizes_and_band_with_wmma(wmma, kind):
    check_drawn(wmma, KINDS[kind], 3)


ALONE = {"producer": False, "pingpong": False}
SCHEDULES = [
    ("gfx942", {"atom": 16, "held": "lds", "together": False, "persistent": True}),
    ("gfx942", {"lean": True, "dq_buffers": 2}),
    (
        "gfx950",
        {"direct": True, "dq_buffers": 3, "dkv_buffers": 1, "mask_free": False, "splits": 2},
    ),
    ("sm90", {**ALONE, "atom": 16, "held": "registers", "dq_step": 32, "dkv_step": 32}),
    ("sm90", {**ALONE, "dq_buffers": 1}),
    ("sm90", {"persistent": True, "pingpong": True, "dq_waves": 8, "dkv_waves": 8, "dq_step": 128}),
    ("sm90", {"splits": 2, "pingpong": True, "dkv_waves": 8}),
    ("sm90", {"persistent": False, "pingpong": False, "together": False, "dq_buffers": 1}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "spec"), SCHEDULES)
def test_any_schedule(arch, spec):
    check_drawn(arch, KINDS["packed"], 12 if arch == "sm90" else 4, spec)


@pytest.mark.parametrize("arch", ["sm90"])
@pytest.mark.parametrize("inputs", ["", PACKED])
def test_a_persistent_workgroup_runs_many_jobs(arch, inputs):
    sizes = {"batch": 50, "seqlen_q": 70, "seqlen_k": 270, "causal": "bottom_right"}
    request = AttentionBackwardRequest(**sizes, **KINDS["plain"], inputs=inputs, arch=arch)
    spec = {"persistent": True, "pingpong": True, "dkv_waves": 8}
    case = Case(name="many", request=request, candidate="tiled", spec=spec)
    assert run_case(case).failure is None


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


def sdpa_gradients(dout, q, k, v, **options):
    out, lse = scaled_dot_product_attention(q, k, v, return_lse=True, **options)
    return scaled_dot_product_attention_backward(dout, q, k, v, out, lse, **options)


def flash_gradients(dout, q, k, v, **options):
    out, lse, _ = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    return flash_attn_backward(dout, q, k, v, out, lse, **options)


def assert_near(ours, theirs):
    """Within four roundings of the largest element, or sixteen in fp32."""
    for got, wanted in zip(ours, map(np.asarray, theirs), strict=True):
        share = max(2 * np.finfo(got.dtype).eps, 2**-20)
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=share * np.abs(wanted).max(initial=0))


def autograd(dout, q, k, v, attn_mask=None, **options):
    torch = pytest.importorskip("torch")
    leaves = [torch.from_numpy(x.astype(np.float64)).requires_grad_() for x in (q, k, v)]
    if attn_mask is not None:
        attn_mask = torch.from_numpy(attn_mask.astype(np.float64))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, attn_mask, **options)
    return torch.autograd.grad(out, leaves, torch.from_numpy(dout.astype(np.float64)))


@pytest.fixture(params=["gfx950", "sm90"])
def arch(request):
    """The tests below are of what the targets share."""
    return request.param


@pytest.mark.parametrize(
    ("q", "k", "mask", "options"),
    [
        ((2, 4, 70, 32), (2, 2, 90, 32), None, {"is_causal": True, "enable_gqa": True}),
        ((2, 2, 2, 9, 32), (2, 2, 1, 20, 32), None, {"scale": 0.3}),
        ((9, 32), (20, 32), (9, 20), {}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_sdpa_agrees_with_autograd(arch, q, k, mask, options, dtype):
    arrays = [normal(*shape, dtype=dtype) for shape in (q, q, k, k)]
    options = {**options, "attn_mask": mask and normal(*mask, dtype=np.float32)}
    theirs = autograd(*arrays, **options)
    assert_near(sdpa_gradients(*arrays, **options, arch=arch), theirs)


def test_the_float64_reference_agrees_with_autograd_through_every_feature():
    torch = pytest.importorskip("torch")
    sizes = {"batch": 1, "seqlen_q": 7, "seqlen_k": 9, "hdim_q": 5, "hdim_v": 3, **HEADS}
    options = {"softcap": 1.5, "dropout_p": 0.3, "window_left": 4, "causal": "bottom_right"}
    request = AttentionBackwardRequest(**sizes, **options, inputs="alibi_slopes,mask:fp32")
    conformance = rocke.families()["attention_backward"].conformance
    made = conformance.inputs(request, RANDOM)
    names = ("q", "k", "v", "dout", "mask", "alibi_slopes")
    q, k, v, dout, mask, slopes = (torch.from_numpy(made[x].astype(np.float64)) for x in names)
    leaves = [x.requires_grad_() for x in (q, k, v)]

    # With equal scores and the identity for values, the forward pass shows what it drops.
    zeros, eye = np.zeros((1, 4, 9, 9), np.float32), np.tile(np.eye(9, dtype="f"), (1, 4, 1, 1))
    shown = scaled_dot_product_attention(zeros[:, :, :7], zeros, eye, None, 0.3, seed=made["seed"])
    ago = torch.arange(7)[:, None] + 2 - torch.arange(9)
    scores = 1.5 * torch.tanh(q @ k.repeat_interleave(2, 1).mT * 5**-0.5 / 1.5)
    scores = scores - slopes[..., None, None] * ago.abs() + mask
    weights = scores.masked_fill((ago < 0) | (ago > 4), -torch.inf).softmax(-1)
    out = weights * torch.from_numpy(shown > 0) / 0.7 @ v.repeat_interleave(2, 1)
    theirs = torch.autograd.grad(out, leaves, dout)
    for expected, gradient in zip(conformance.expect(request, made), theirs, strict=True):
        np.testing.assert_allclose(expected.values, gradient, atol=1e-12)


@pytest.mark.slow
def test_a_row_that_the_lowest_float_masks_weighs_its_keys_equally(arch):
    dout, q, k, v = normal(4, 8, 32)
    mask = np.full((8, 8), np.finfo(np.float32).min, np.float32)
    mask[:4, :4] = 0
    dv = sdpa_gradients(dout, q, k, v, attn_mask=mask, arch=arch)[2]
    assert_near([dv[4:]], [np.tile(dout[4:].astype(np.float64).sum(0) / 8, (4, 1))])


def test_rows_and_keys_that_meet_nothing_get_zeros(arch):
    (dout, q), (k, v) = normal(2, 1, 150, 4, 32), normal(2, 1, 40, 2, 32)
    dq, dk, dv = flash_gradients(dout, q, k, v, causal=True, arch=arch)
    assert not dq[:, :110].any()
    last = flash_gradients(dout[:, 110:], q[:, 110:], k, v, causal=True, arch=arch)
    assert_near([dq[:, 110:], dk, dv], last)

    (dout, q), (k, v) = normal(2, 1, 40, 4, 32), normal(2, 1, 200, 2, 32)
    k[:, :151] = v[:, :151] = np.nan
    options = {"window_size": (9, 0), "arch": arch}
    dq, dk, dv = flash_gradients(dout, q, k, v, **options)
    assert not np.any([dk[:, :151], dv[:, :151]])
    seen = flash_gradients(dout, q, k[:, 151:], v[:, 151:], **options)
    assert_near([dq, dk[:, 151:], dv[:, 151:]], seen)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_an_empty_problem_has_gradients_of_zero(arch, batch, queries, keys):
    (dout, q), (k, v) = normal(2, batch, queries, 4, 32), normal(2, batch, keys, 2, 32)
    for gradient, like in zip(flash_gradients(dout, q, k, v, arch=arch), (q, k, v), strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(like), strict=True)


@pytest.mark.slow
def test_packed_sequences_are_apart_and_the_rows_round_them_get_zeros(arch):
    (dout, q), (k, v) = normal(2, 90, 4, 32), normal(2, 140, 2, 32)
    q_starts, k_starts = np.int32([3, 8, 8, 78, 81]), np.int32([1, 41, 50, 130, 130])
    q[:3] = q[81:] = dout[:3] = dout[81:] = k[:1] = k[130:] = v[:1] = v[130:] = np.nan
    lengths, options = (q_starts, k_starts, 70, 80), {"causal": True, "arch": arch}
    out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **options)
    out[:3] = out[81:] = lse[:, :3] = lse[:, 81:] = np.nan
    ours = flash_attn_varlen_backward(dout, q, k, v, out, lse, *lengths, **options)

    apart = [np.zeros(x.shape) for x in (q, k, v)]
    for rows, keys in (slice(3, 8), slice(1, 41)), (slice(8, 78), slice(50, 130)):
        own = dout[None, rows], q[None, rows], k[None, keys], v[None, keys]
        apart[0][rows], apart[1][keys], apart[2][keys] = flash_gradients(*own, **options)
    assert_near(ours, apart)
    assert not np.any(ours[0][78:]) and not np.any(ours[1][41:50])


def padded(x):
    """Rows that are not aligned, with NaN between them."""
    wider = np.full((*x.shape[:-1], x.shape[-1] + 3), np.nan, x.dtype)
    wider[..., 1:-2] = x
    return wider[..., 1:-2]


LAYOUTS = {
    "transposed": lambda x: np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2),
    "padded": padded,
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "layout", ["transposed", "padded", "fortran", pytest.param("reversed", marks=pytest.mark.slow)]
)
def test_strides_and_alignment_change_nothing(arch, layout):
    (dout, q), (k, v) = normal(2, 2, 70, 4, 32), normal(2, 2, 50, 2, 32)
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True, arch=arch)
    arrays, options = (dout, q, k, v, out, lse), {"causal": True, "arch": arch}
    ours = flash_attn_backward(*map(LAYOUTS[layout], arrays), **options)
    assert_near(ours, flash_attn_backward(*arrays, **options))


@pytest.mark.slow
def test_the_gradient_of_a_sum_may_be_one_element(arch):
    q, (k, v) = normal(1, 20, 4, 32), normal(2, 1, 30, 2, 32)
    ones = np.broadcast_to(np.float16(1), q.shape)
    gradients = (flash_gradients(dout, q, k, v, arch=arch) for dout in (ones, ones.copy()))
    assert_near(*gradients)


def test_every_run_gives_the_same_bits_whatever_the_workspace_held(arch):
    length = 1000 if arch == "sm90" else 70
    request = AttentionBackwardRequest(
        batch=2, seqlen_q=length, seqlen_k=length, **KINDS["plain"], causal="top_left", arch=arch
    )
    plan = rocke.dispatch(request).compile()
    made = rocke.families()["attention_backward"].conformance.inputs(request, RANDOM)
    runs = {
        b"".join(x.tobytes() for x in plan(**made, workspace=np.full(plan.workspace_bytes, n, "B")))
        for n in (0, 0x7F, 0xFF)
    }
    assert len(runs) == 1


Q, K, LSE = normal(2, 4, 6, 8), normal(2, 2, 5, 8), np.zeros((2, 4, 6), np.float32)
GOOD = {"grad_out": Q, "query": Q, "key": K, "value": K, "out": Q, "lse": LSE, "enable_gqa": True}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad_out": Q[:, :, :5]}, r"dout has the shape \(2, 4, 5, 8\), but needs \(2, 4, 6, 8\)"),
        ({"grad_out": Q.astype(np.float32)}, "q is fp16 and dout is fp32"),
        ({"lse": LSE[0]}, r"lse has the shape \(4, 6\), but needs \(2, 4, 6\)"),
        ({"lse": LSE.astype(np.float16)}, "lse's dtype 'fp16' is not supported"),
        ({"lse": None}, "lse is a NoneType"),
        ({"key": K[:1], "value": K[:1]}, r"expand k to \(2, 2, 5, 8\), and sum its gradient"),
        ({"dropout_p": 0.5}, "dropout needs a seed"),
        ({"is_causal": "yes"}, "pass True or False"),
    ],
)
def test_bad_arrays_are_refused_with_the_remedy(changes, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        scaled_dot_product_attention_backward(**GOOD | changes)


def test_a_gradient_may_not_overlap_another():
    arrays, shared = (Q, Q, K, K, Q, LSE), np.empty_like(K)
    with pytest.raises(rocke.ArgumentError, match="dk overlaps dv"):
        rocke.run("attention_backward", *arrays, dk=shared, dv=shared)


LARGE = AttentionBackwardRequest(
    batch=4, nhead_q=32, nhead_k=8, seqlen_q=4096, seqlen_k=4096, hdim_q=128, dtype="bf16"
)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": "sinks"}, "has no input 'sinks'"),
        ({"inputs": "cu_seqlens_q"}, "go together"),
        ({"dtype": "float8_e4m3fn"}, "dtype 'float8_e4m3fn' is not supported"),
        ({"nhead_k": 5}, "32 query heads cannot share 5"),
    ],
)
def test_a_bad_request_is_refused(fields, message):
    with pytest.raises(rocke.ArgumentError, match=message):
        attrs.evolve(LARGE, **fields)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"dq_step": 128, "dq_buffers": 4}, "LDS budget 262144 > 163840"),
        ({"atom": 32, "dkv_step": 256}, "accumulators a thread > 256 cap"),
        ({"producer": True}, "no TMA"),
        ({"dropout": True}, "the request's dropout"),
        ({"tile_d": 64}, "the heads exceed"),
        ({"splits": 3}, "3 splits do not divide a group of 4 heads"),
        ({"dq_waves": 3}, "dq_waves 3 is not supported"),
    ],
)
def test_an_illegal_spec_is_refused_with_the_reason(spec, message):
    with pytest.raises(rocke.SpecError, match=message):
        rocke.dispatch(attrs.evolve(LARGE, arch="gfx950"), candidate="tiled", spec=spec)


def test_counting_a_large_problem_needs_no_forward_pass(monkeypatch):
    request = attrs.evolve(LARGE, batch=1, **KINDS["packed"], arch="gfx950")
    monkeypatch.setattr("rocke_family_attention._reference._forward._attention", None)
    made = rocke.families()["attention_backward"].space.stand_ins(request, RANDOM)
    assert made["lse"].shape == (4, 4096)
    assert made["out"].shape == made["dout"].shape == made["dq"].shape == (4096, 4, 32)


def test_heads_are_split_only_where_compute_units_would_idle():
    few = attrs.evolve(LARGE, batch=1, nhead_q=4, nhead_k=1, arch="gfx950")
    requests = few, attrs.evolve(few, batch=64), attrs.evolve(few, seqlen_q=64)
    assert [rocke.dispatch(request).spec.splits for request in requests] == [4, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("features", [pytest.param(64, marks=pytest.mark.slow), 128])
def test_the_usual_heads_do_not_spill(amd, features):
    kernels = rocke.dispatch(attrs.evolve(LARGE, hdim_q=features, arch=amd)).compile().kernels
    assert [kernel.resources.scratch_bytes for kernel in kernels] == [0, 0]
