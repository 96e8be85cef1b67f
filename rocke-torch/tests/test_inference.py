"""The ops that have no gradient. Their families test their numbers in depth."""

import functools

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional


def small(place, *shape, dtype=torch.float8_e4m3fn):
    """Whole numbers, which every type holds exactly."""
    return torch.randint(-2, 3, shape, device=place.device).to(dtype)


def int32(place, *values):
    return torch.tensor(values, dtype=torch.int32, device=place.device)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)


def scaled_matmul(place, dtype=torch.float8_e4m3fn):
    a, b = small(place, 8, 128, dtype=dtype), small(place, 32, 128, dtype=dtype).T
    rows, bias = place.randn(8, 1).float(), place.randn(32)
    expected = (a.double() @ b.double() * rows * 0.5 + bias).relu()
    return (a, b, rows, 0.5), {"bias": bias, "activation": "relu"}, expected


def grouped_matmul(place):
    a, b = place.randn(10, 32), place.randn(3, 16, 32).mT
    expected = torch.cat([a[:4].double() @ b[0].double(), a[4:].double() @ b[2].double()])
    return (a, b, int32(place, 4, 0, 6)), {}, expected


def sage_attention(place):
    q, k = (place.randn(1, 2, 64, 64, scale=0.25) for _ in "qk")
    v = place.randn(1, 2, 64, 64) + 1
    return (q, k, v), {"is_causal": True}, attend(q, k, v, is_causal=True)


def fp8_attention(place):
    q, k, v = torch.zeros_like(small(place, 1, 4, 64, 64)), *small(place, 2, 1, 2, 64, 64)
    options = {"is_causal": True, "enable_gqa": True}
    return (q, k, v, None, None, 2.0), options, 2 * attend(q, k, v, **options)


def block_sparse_attention(place):
    q, k, v = place.randn(3, 2, 64, 32)
    blocks = torch.eye(2, dtype=torch.bool, device=place.device).flip(0)
    mask = blocks.repeat_interleave(32, 0).repeat_interleave(32, 1)
    return (q, k, v, blocks), {"block_size": 32}, attend(q, k, v, attn_mask=mask)


def flash_attn_with_kvcache(place):
    (q, k, v), caches = place.randn(3, 2, 1, 2, 32), [place.randn(2, 16, 2, 32) for _ in "kv"]
    keys = (torch.cat([old[:, :5], new], 1) for old, new in zip(caches, (k, v), strict=True))
    expected = attend(*(x.transpose(1, 2) for x in (q, *keys))).transpose(1, 2)
    return (q, *caches, k, v), {"cache_seqlens": 5}, expected


def unified_attention(place):
    q, k, v = place.randn(1, 2, 32), place.randn(2, 16, 2, 32), place.randn(2, 16, 2, 32)
    lengths = int32(place, 0, 1), 1, int32(place, 9), 9
    settings = 32**-0.5, True, (-1, -1), int32(place, [1]), 0.0, None, None, None
    expected = attend(*(x.transpose(0, 1) for x in (q, k[1, :9], v[1, :9]))).transpose(0, 1)
    return (q, k, v, torch.zeros_like(q), *lengths, *settings), {}, expected


CASES = [
    scaled_matmul,
    grouped_matmul,
    sage_attention,
    fp8_attention,
    block_sparse_attention,
    flash_attn_with_kvcache,
    unified_attention,
]


def function_of(case, place, options):
    return functools.partial(getattr(rocke_torch, case.__name__), **options, emulate=place.emulate)


class OpCheck(torch.overrides.TorchFunctionMode):
    """Checks each of rocKE's ops that is called, with the arguments that it gets."""

    verdicts = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if str(function).startswith("rocke."):
            self.verdicts = torch.library.opcheck(function, args, kwargs)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES)
def test_it_is_right_when_compiled_whole(place, case):
    arguments, options, expected = case(place)
    compiled = torch.compile(function_of(case, place, options), backend="aot_eager", fullgraph=True)
    place.assert_near(compiled(*arguments), expected)


def with_out(case):
    @functools.wraps(case)
    def writing(place):
        arguments, options, expected = case(place)
        return arguments, {**options, "out": torch.zeros_like(expected).half()}, expected

    return pytest.param(writing, id=f"{case.__name__}_out")


def flash_attn_varlen_func(place):
    (q, k, v, _, starts, *_), _, expected = unified_attention(place)
    return (q, k, v, starts, 9 * starts, 1, 9), {"block_table": int32(place, [1])}, expected


@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        flash_attn_varlen_func,
        *map(with_out, [scaled_matmul, grouped_matmul, fp8_attention]),
    ],
)
def test_its_op_passes_opcheck(place, case, monkeypatch):
    # opcheck looks for changed inputs with allclose, which torch lacks for fp8.
    close = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: close(a.double(), b.double(), **k))
    arguments, options, _ = case(place)
    with OpCheck() as check:
        function_of(case, place, options)(*arguments)
    assert list(check.verdicts.values()) == ["SUCCESS"] * 4


@pytest.mark.parametrize("case", CASES)
def test_it_says_that_it_has_no_gradient(place, case):
    (first, *others), options, _ = case(place)
    function = function_of(case, place, options)
    with pytest.raises(rocke.UnsupportedError, match="has no gradient"):
        function(first.clone().requires_grad_(), *others).sum().backward()


def test_when_compiled_only_the_backward_pass_is_refused(place):
    (q, *others), options, expected = block_sparse_attention(place)
    function = function_of(block_sparse_attention, place, options)
    result = torch.compile(function, backend="rocke", fullgraph=True)(q.requires_grad_(), *others)
    place.assert_near(result, expected)
    with pytest.raises(rocke.UnsupportedError, match="block_sparse_attention has no gradient"):
        result.sum().backward()


@pytest.mark.parametrize("case", CASES)
def test_it_takes_only_tensors(place, case):
    (_, *others), options, _ = case(place)
    with pytest.raises(rocke.ArgumentError, match="is a list; pass a torch tensor"):
        function_of(case, place, options)([1.0], *others)


@pytest.mark.parametrize(("a", "b"), [((128,), (2, 128, 32)), ((8, 128), (128,))])
def test_a_scaled_product_with_a_vector_is_traced_with_its_shape(a, b):
    a, b = (torch.empty(shape, dtype=torch.int8, device="meta") for shape in (a, b))
    assert rocke_torch.scaled_matmul(a, b).shape == (a.float() @ b.float()).shape


def test_int8_operands_take_scales_too(place):
    arguments, options, expected = scaled_matmul(place, torch.int8)
    place.assert_near(function_of(scaled_matmul, place, options)(*arguments), expected)


def test_a_compiled_step_writes_the_cache(place):
    (q, k_cache, v_cache, k, v), options, _ = flash_attn_with_kvcache(place)
    step = function_of(flash_attn_with_kvcache, place, options)
    torch.compile(step, backend="rocke", fullgraph=True)(q, k_cache, v_cache, k, v)
    assert torch.equal(k_cache[:, 5:6], k)
    assert torch.equal(v_cache[:, 5:6], v)
    with pytest.raises(rocke.ArgumentError, match="cache_seqlens is 16; it must be 0 to 15"):
        step(q, k_cache, v_cache, k, v, cache_seqlens=16)
