"""Each function takes all that its NumPy namesake takes."""

import functools
import inspect

import pytest

import rocke
import rocke_family_attention
import rocke_family_gemm

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional

NAMESAKES = {
    name: getattr(family, name)
    for family in (rocke_family_attention, rocke_family_gemm)
    for name in family.__all__
    if inspect.isfunction(getattr(family, name))
    and not name.endswith("_backward")  # autograd calls those
    and name not in ("build_universal_gemm", "validate_spec")  # they take no arrays
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_it_has_its_namesakes_parameters_in_their_order_and_with_their_defaults(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(rocke_torch, name), NAMESAKES[name])
    )
    assert ours == [*theirs, ("emulate", inspect.Parameter.KEYWORD_ONLY, None)]


@pytest.fixture(params=["eager", "compiled"])
def bound(request, place):
    """A function of rocke-torch, by its name, as it is or compiled whole."""

    def bind(name, **options):
        function = functools.partial(getattr(rocke_torch, name), **options, emulate=place.emulate)
        if request.param == "eager":
            return function
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    return bind


def int32(place, *values):
    return torch.tensor(values, dtype=torch.int32, device=place.device)


def attend(q, k, v, left=None):
    """Causal, for `[..., positions, heads, features]`."""
    i, j = (torch.arange(x.shape[-3], device=q.device) for x in (q, k))
    behind = i[:, None] + len(j) - len(i) - j
    mask = (behind >= 0) & (behind <= (len(j) if left is None else left))
    heads_first = (x.double().transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(-2, -3)


def test_packed_tensors_have_gradients(place, bound):
    qkv = place.randn(2, 24, 3, 2, 32, grad=True)
    ours = bound("flash_attn_qkvpacked_func", causal=True)
    place.assert_agree(ours, lambda qkv: attend(*qkv.unbind(2)), qkv)
    q, kv = place.randn(2, 24, 2, 32, grad=True), place.randn(2, 40, 2, 2, 32, grad=True)
    ours = bound("flash_attn_kvpacked_func", causal=True)
    place.assert_agree(ours, lambda q, kv: attend(q, *kv.unbind(2)), q, kv)


def test_packed_tensors_of_packed_sequences_have_gradients_and_take_tensors_as_sizes(place, bound):
    qkv, starts, most = (
        place.randn(24, 3, 2, 32, grad=True),
        int32(place, 0, 7, 24),
        int32(place, 17)[0],
    )
    options = {"causal": True, "window_size": int32(place, 5, 0), "softcap": None}

    def theirs(q, kv):
        return torch.cat([attend(q[at], *kv[at].unbind(1), 5) for at in (slice(7), slice(7, 24))])

    ours = bound("flash_attn_varlen_qkvpacked_func", **options)
    place.assert_agree(lambda x: ours(x, starts, most), lambda x: theirs(x[:, 0], x[:, 1:]), qkv)
    ours = bound("flash_attn_varlen_kvpacked_func", **options)
    parts = (x.detach().requires_grad_() for x in (qkv[:, 0], qkv[:, 1:]))
    place.assert_agree(lambda q, kv: ours(q, kv, starts, starts, most, most), theirs, *parts)


def test_sizes_flags_and_seeds_may_be_symbolic(place):
    def step(q, starts, blocks, seed):
        n, heads, on = q.shape[0], q.transpose(0, 1), {"emulate": place.emulate}
        flash = rocke_torch.flash_attn_varlen_func(
            q, q, q, starts, starts, n, n, 0.5, n**-0.5, n > 1, (n // 2, 0), seed=seed, **on
        )
        sparse = rocke_torch.block_sparse_attention(
            heads, heads, heads, blocks, block_size=n, is_causal=n > 1, **on
        )
        return flash, sparse, rocke_torch.matmul(q, q.mT, residual=n, output_scale=1 / n, **on)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    blocks = torch.ones(1, 1, dtype=torch.bool, device=place.device)
    for n in 16, 48:
        inputs = place.randn(n, 2, 32), int32(place, 0, n), blocks, n + 7
        assert all(map(torch.equal, compiled(*inputs), step(*inputs)))


def test_packed_queries_attend_to_pages(place, bound):
    q, (k, v) = place.randn(3, 2, 32), place.randn(2, 3, 16, 2, 32)
    lengths, table = (int32(place, 0, 3), int32(place, 0, 20), 3, 20), int32(place, [2, 0])
    ours = bound("flash_attn_varlen_func", causal=True, window_size=(None, None), block_table=table)
    keys = (x[[2, 0]].flatten(0, 1)[:20] for x in (k, v))
    place.assert_near(ours(q, k, v, *lengths), attend(q, *keys))
    with pytest.raises(rocke.UnsupportedError, match="flash_attn_paged has no gradient"):
        ours(q.requires_grad_(), k, v, *lengths).sum().backward()


def test_a_caches_length_may_be_a_tensor_with_no_axes(place, bound):
    q, (k, v) = place.randn(2, 1, 2, 32), place.randn(2, 2, 16, 2, 32)
    length = torch.tensor(9, device=place.device)
    ours = bound("flash_attn_with_kvcache", cache_seqlens=length, window_size=None, softcap=None)
    place.assert_near(ours(q, k, v), attend(q, k[:, :9], v[:, :9]))


def test_a_caches_length_does_not_wrap_round_and_a_negative_integer_is_refused(place):
    ours = functools.partial(rocke_torch.flash_attn_with_kvcache, emulate=place.emulate)
    q, (k, v) = place.randn(2, 1, 2, 32), place.randn(2, 2, 16, 2, 32)
    place.assert_near(ours(q, k, v, cache_seqlens=torch.tensor(2**32 + 3)), attend(q, k, v))
    with pytest.raises(rocke.ArgumentError, match="cache_seqlens is -1; it must be 0 to 16"):
        ours(q, k, v, cache_seqlens=-1)


def test_bounds_and_splits_may_be_none(place, bound):
    q, starts = place.randn(24, 2, 32, grad=True), int32(place, 0, 24)
    ours = bound("flash_attn_varlen_func", causal=True)
    place.assert_agree(
        lambda q: ours(q, q, q, starts, starts, None, None), lambda q: attend(q, q, q), q
    )
    (q, k, v, out), (starts, _, used, _, *settings) = decode(place)
    bound("unified_attention")(q, k, v, out, starts, None, used, None, *settings, None, None, None)
    place.assert_near(out, expected := attend(q, k[1, :9], v[1, :9]))
    ours = bound("flash_attn_with_kvcache", cache_seqlens=used, num_splits=None)
    place.assert_near(ours(q[None], k[1:], v[1:])[0], expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("window_size", (3.5, 0)), ("num_splits", "2"), ("num_splits", torch.tensor([1, 2]))],
)
def test_a_size_that_is_no_integer_is_refused_by_name(place, name, value):
    q = place.randn(1, 1, 2, 32)
    with pytest.raises(rocke.ArgumentError, match=f"^{name} is .*; pass an integer"):
        rocke_torch.flash_attn_with_kvcache(q, q, q, **{name: value}, emulate=place.emulate)


def test_sdpa_gives_its_lse_with_gradients(place, bound):
    def ours(q, k, v):
        out, lse = bound("scaled_dot_product_attention", return_lse=True)(q, k, v)
        return out, lse.half()

    def theirs(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), (q @ k.mT / 32**0.5).logsumexp(-1)

    place.assert_agree(ours, theirs, *(place.randn(2, 24, 32, grad=True) for _ in "qkv"))


@pytest.mark.parametrize("seed", [5, 2**64 - 3])
def test_a_seed_drops_the_weights_that_it_drops_for_numpy(place, bound, seed):
    q, v = torch.zeros(1, 32, 1, 32).half(), torch.eye(32).half()[None, :, None]
    arrays = q.numpy(), q.numpy(), v.numpy()
    theirs = rocke_family_attention.flash_attn_func(*arrays, 0.5, seed=seed, arch="gfx950")
    ours = bound("flash_attn_func", seed=seed)(*(x.to(place.device) for x in (q, q, v)), 0.5)
    assert ours.tolist() == theirs.tolist()


def test_fp8_attention_writes_out(place, bound):
    q, k, v = torch.randint(-1, 2, (3, 1, 64, 2, 64), device=place.device).to(torch.float8_e4m3fn)
    q, out = torch.zeros_like(q), place.randn(1, 2, 64, 64)
    ours = bound("fp8_attention", is_causal=True, out=out, return_lse=True)
    result, lse = ours(*(x.transpose(1, 2) for x in (q, k, v)))
    assert result is out
    place.assert_near(out, attend(q, k, v).transpose(1, 2))
    place.assert_near(lse.half(), torch.arange(1, 65).to(lse).log().expand(1, 2, 64))


def decode(place, dtype=torch.float16):
    """One query with 9 keys in the second page: the tensors, and the arguments up to descales."""
    q, cache = place.randn(1, 2, 64, dtype=dtype), place.randn(2, 2, 16, 2, 64, dtype=dtype)
    lengths = int32(place, 0, 1), 1, int32(place, 9), int32(place, 9)[0]
    settings = 0.125, True, (None, None), int32(place, [1]), None
    return (q, *cache.unbind(1), place.randn(1, 2, 64)), (*lengths, *settings)


def test_unified_attention_takes_vllms_keywords_and_leaves_16_bits_unscaled(place, bound):
    (q, k, v, out), settings = decode(place)
    descale = torch.full((), 3.0, device=place.device).expand(1, 2)
    hints = {"seq_threshold_3D": 8, "softmax_segm_max": place.randn(8, 2, 16), "kv_quant_mode": 0}
    bound("unified_attention", **hints)(q, k, v, out, *settings, descale, descale, 3.0)
    place.assert_near(out, attend(q, k[1, :9], v[1, :9]))


def test_unified_attention_multiplies_in_fp8_or_says_why_not(place):
    ours = functools.partial(rocke_torch.unified_attention, emulate=place.emulate)
    (q, k, v, out), settings = decode(place, torch.float8_e4m3fn)
    ours(q := torch.zeros_like(q), k, v, out, *settings, None, None, 2.0, products="fp8")
    place.assert_near(out, 2 * attend(q, k[1, :9], v[1, :9]))

    tensors, settings = decode(place)
    with pytest.raises(rocke.ArgumentError, match="fp8 products need q, k and v in one fp8 type"):
        ours(*tensors, *settings, None, None, None, products="fp8")
    with pytest.raises(rocke.UnsupportedError, match="shuffled_kv_cache is True"):
        ours(*tensors, *settings, None, None, None, shuffled_kv_cache=True)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_number_that_requires_a_gradient_is_refused(place, shape):
    q, scale = place.randn(1, 8, 32), torch.ones(shape, requires_grad=True)
    with pytest.raises(rocke.ArgumentError, match="scale requires a gradient"):
        rocke_torch.scaled_dot_product_attention(q, q, q, scale=scale, emulate=place.emulate)


@pytest.mark.parametrize(("bias", "scale"), [((16,), ()), ((8, 1), (2, 1, 16))])
def test_a_products_bias_and_scale_broadcast_and_have_gradients(place, bound, bias, scale):
    def ours(a, b, bias, scale):
        options = {"activation": "ReLU", "residual": 0.5}
        return bound("matmul", **options)(a, b, bias=bias, output_scale=scale)

    inputs = (place.randn(*shape, grad=True) for shape in ((2, 8, 32), (32, 16), bias, scale))
    place.assert_agree(
        ours, lambda a, b, bias, scale: ((a @ b + bias).relu() + 0.5) * scale, *inputs
    )


def test_a_product_adds_to_its_out_with_a_spec_and_a_workspace(place, bound):
    a, b, out = place.randn(8, 256), place.randn(256, 16), place.randn(8, 16)
    expected = a.double() @ b.double() + out
    workspace = torch.zeros(2**16, dtype=torch.int8, device=place.device)
    request = rocke_family_gemm.GemmRequest(8, 16, 256, layout="RRR", arch=place.emulate)
    spec = {**rocke.dispatch(request).spec.to_dict(), "split_k": 2}
    ours = bound("matmul", spec=spec, workspace=workspace, residual=out, out=out)
    assert ours(a, b) is out
    place.assert_near(out, expected)
    assert workspace.any()


def test_a_product_may_overwrite_its_operand(place, bound):
    a, b = place.randn(32, 32), place.randn(32, 32)
    expected = a.double() @ b.double()
    bound("matmul")(a, b, out=a)
    place.assert_near(a, expected)


def test_autograd_notices_that_out_is_written_and_gives_it_no_gradient(place):
    ours = functools.partial(rocke_torch.matmul, emulate=place.emulate)
    a, weight = place.randn(32, 32), place.randn(32, 32, grad=True)
    loss = (weight * (out := place.randn(32, 32))).sum()
    ours(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(rocke.UnsupportedError, match="out or workspace has no gradient"):
        ours(a, weight, out=out)


def test_a_product_of_int8_is_exact(place, bound):
    a, b = torch.randint(-128, 128, (2, 32, 128), dtype=torch.int8, device=place.device)
    result = bound("matmul")(a, b.T)
    assert result.dtype == torch.int32
    assert torch.equal(result.double(), a.double() @ b.double().T)


def test_a_formula_is_compiled_whole(place, bound):
    a, b, gain = place.randn(8, 32), place.randn(32, 16), place.randn(8, 1)
    ours = bound("matmul", epilogue="abs(x) * y0 + y1", epilogue_inputs=(gain, 2.0))
    place.assert_near(ours(a, b), (a.double() @ b.double()).abs() * gain + 2)


def test_a_compiled_call_follows_what_its_epilogue_closes_over(place):
    a, b, floor = place.randn(8, 32), place.randn(32, 16), [0.0]

    @torch.compile(backend="aot_eager")
    def ours(a, b):
        options = {"out_dtype": "fp32", "emulate": place.emulate}
        return rocke_torch.matmul(a, b, epilogue=lambda x: x.clamp(floor[0], 9), **options)

    for floor[0] in 0.0, 1.0:
        result = ours(a, b)
        assert result.dtype == torch.float32
        place.assert_near(result.half(), (a.double() @ b.double()).clamp(floor[0], 9))


def test_a_grouped_product_writes_only_its_groups_rows_of_out(place, bound):
    a, b, out = place.randn(10, 32), place.randn(2, 16, 32).mT, place.randn(10, 16)
    scale, expected = place.randn(10, 1), out.double()
    expected[:7] = torch.cat([a[:4].double() @ b[0].double(), a[4:7].double() @ b[1].double()])
    expected[:7] *= scale[:7]
    bound("grouped_matmul", output_scale=scale, out=out)(a, b, int32(place, 4, 3))
    place.assert_near(out, expected)


def test_arch_names_the_target_wherever_the_tensors_are(place):
    a = place.randn(32, 32)
    if place.emulate:
        place.assert_near(rocke_torch.matmul(a, a, arch="gfx942"), a.double() @ a.double())
    else:
        with pytest.raises(rocke.ArgumentError, match="the kernel is for gfx1151"):
            rocke_torch.matmul(a, a, arch="gfx1151")


@pytest.mark.parametrize("place", ["gpu"], indirect=True)
@pytest.mark.parametrize("is_handle", [False, True])
def test_a_product_is_queued_on_the_stream_that_it_is_given(place, is_handle):
    a, stream = torch.zeros(32, 32, dtype=torch.float16, device="cuda"), torch.cuda.Stream()
    rocke_torch.matmul(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a.fill_(1)
    result = rocke_torch.matmul(a, a, stream=stream.cuda_stream if is_handle else stream)
    stream.synchronize()
    assert (result == 32).all()


def test_no_size_or_bound_is_compiled_into_a_graph(place):
    def step(q, starts, most, cache, weight):
        on, n = {"emulate": place.emulate}, q.shape[0]
        packed = rocke_torch.flash_attn_varlen_func(q, q, q, starts, starts, most, most, **on)
        cached = rocke_torch.flash_attn_with_kvcache(q[:, None], cache, cache.clone(), **on)
        heads = cache.transpose(1, 2)
        dense = rocke_torch.scaled_dot_product_attention(heads, heads, heads, **on)
        return packed, cached, dense, rocke_torch.matmul(cache.view(n, -1, 32), weight, **on)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n, most, keys in (5, 3, 17), (7, 4, 24), (9, 9, 8):
            q, cache = place.randn(n, 2, 32), place.randn(n, keys, 2, 32)
            inputs = q, int32(place, 0, most, n), most, cache, place.randn(n, 32, keys + 1)
            assert all(map(torch.equal, compiled(*inputs), step(*inputs)))
