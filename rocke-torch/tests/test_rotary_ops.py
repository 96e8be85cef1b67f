"""The operators round attention, as torch ops."""

import pytest

torch = pytest.importorskip("torch")

import rocke  # noqa: E402
import rocke_torch  # noqa: E402


def transformers_rotary(q, k, cos, sin, is_neox=True):
    def rotated(x):
        x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        a, b = x.chunk(2, -1) if is_neox else (x[..., ::2], x[..., 1::2])
        turned = torch.stack([-b, a], -2 if is_neox else -1).flatten(-2)
        return torch.cat([x * cos[:, None] + turned * sin[:, None], rest], -1)

    return rotated(q), rotated(k)


@pytest.mark.parametrize(("is_neox", "learns_angles"), [(True, False), (False, True)])
def test_rotary_has_autograds_gradients_and_keeps_the_layout_of_q(place, is_neox, learns_angles):
    q, k = (place.randn(2, 5, heads, 24, grad=True).transpose(1, 2) for heads in (3, 2))
    cos, sin = (place.randn(1, 5, 16, grad=learns_angles) for _ in range(2))

    def ours(*tensors):
        return rocke_torch.apply_rotary_pos_emb(*tensors, is_neox=is_neox, emulate=place.emulate)

    place.assert_agree(ours, lambda *x: transformers_rotary(*x, is_neox), q, k, cos, sin)
    place.assert_agree(
        lambda q: ours(q, k, cos, sin)[0],
        lambda q: transformers_rotary(q, k, cos, sin, is_neox)[0],
        q,
    )
    assert ours(q, k, cos, sin)[0].stride() == q.stride()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    place.assert_agree(compiled, lambda *x: transformers_rotary(*x, is_neox), q, k, cos, sin)


def step(qkv, at, table, weight, caches, output, lse, emulate):
    """Each op that writes, on slices as vLLM passes them."""
    q, k, v = qkv.split([48, 32, 32], -1)
    rocke_torch.rotary_embedding(at, q, k, 16, table, True, emulate=emulate)
    k, v = k.unflatten(-1, (2, 16)), v.unflatten(-1, (2, 16))
    rocke_torch.reshape_and_cache_flash(k, v, *caches.unbind(1), at, "fp8", emulate=emulate)
    rocke_torch.fused_qk_norm_rope(
        qkv, 3, 2, 2, 16, 1e-6, weight, weight, table, True, at, emulate=emulate
    )
    rocke_torch.merge_attn_states(output, k, lse, v, -lse, emulate=emulate)


def arguments(place, tokens):
    torch.manual_seed(tokens)
    at = torch.randperm(12, device=place.device)[:tokens]
    caches = torch.zeros(3, 2, 4, 2, 16, dtype=torch.uint8, device=place.device)
    qkv, table, weight, output = (
        place.randn(*x) for x in ((tokens, 112), (12, 16), (16,), (tokens, 2, 16))
    )
    return qkv, at, table, weight, caches, output, place.randn(2, tokens, dtype=torch.float32)


def test_the_ops_that_write_compile_once_for_any_count_of_tokens(place):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 7:
        before, eager, traced = (arguments(place, tokens) for _ in range(3))
        step(*eager, place.emulate)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            compiled(*traced, place.emulate)
        assert all(map(torch.equal, eager, traced))
        assert [n for n, x in enumerate(eager) if not x.equal(before[n])] == [0, 4, 5]


def test_each_op_passes_opcheck(place):
    qkv, at, table, weight, caches, output, lse = arguments(place, 5)
    k, v, ops = output.clone(), output * 2, torch.ops.rocke
    cache = caches[:, 0].clone(), caches[:, 1].clone(), at, "fp8", None, None
    q, cos = output[None].clone().requires_grad_(), table[None, :5]
    for op, given in (
        (ops.rotary_embedding, (at, k, None, 16, table, True, 0, False)),
        (ops.reshape_and_cache_flash, (k, v, *cache)),
        (
            ops.fused_qk_norm_rope,
            (qkv, 3, 2, 2, 16, 1e-6, weight, None, table, True, at, *cache, False),
        ),
        (ops.merge_attn_states, (output, k, lse, v, -lse, lse.clone())),
        (ops.apply_rotary_pos_emb, (q, k[None], cos, -cos, 2, True)),
    ):
        torch.library.opcheck(op, given, {"emulate": place.emulate})


def test_an_update_in_place_refuses_to_lose_a_gradient(place):
    _, at, table, _, _, q, _ = arguments(place, 5)
    with pytest.raises(rocke.UnsupportedError, match="no gradient"):
        rocke_torch.rotary_embedding(
            at, q.requires_grad_(), None, 16, table, True, emulate=place.emulate
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_on_the_gpu_writes_a_cache_of_over_4_gib():
    caches = torch.zeros(2**17 + 1, 2, 16, 4, 128, dtype=torch.float16, device="cuda")
    key, value = torch.randn(2, 2, 4, 128, dtype=torch.float16, device="cuda")
    slots, graph = torch.full([2], -1, device="cuda"), torch.cuda.CUDAGraph()
    rocke_torch.reshape_and_cache_flash(key, value, *caches.unbind(1), slots)
    with torch.cuda.graph(graph):
        rocke_torch.reshape_and_cache_flash(key, value, *caches.unbind(1), slots)
    slots.copy_(torch.tensor([2**21 + 15, 2**20]))
    graph.replay()
    assert caches[[-1, 2**16], :, [15, 0]].equal(torch.stack([key, value], 1))
    assert not caches[0].any()
