"""The attention functions that have gradients, and the ops behind them."""

import functools
import itertools

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional

FLASH = {"causal": True, "window_size": (9, 0), "softcap": 3.0}


def heads_first(place, q=(2, 4, 24, 32), kv=(2, 2, 40, 32)):
    return [place.randn(*shape, grad=True) for shape in (q, kv, kv)]


def sdpa(place, **options):
    options = {"enable_gqa": True, "emulate": place.emulate, **options}
    return functools.partial(rocke_torch.scaled_dot_product_attention, **options)


def flash_reference(q, k, v, slopes):
    """With the options `FLASH`, for `[..., positions, heads, features]`."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = 3 * torch.tanh(torch.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5 / 3)
    i, j = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
    behind = i[:, None] + len(j) - len(i) - j
    scores = scores - slopes[:, None, None] * behind.abs()
    scores = scores.masked_fill((behind < 0) | (behind > 9), -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v), scores.logsumexp(-1)


@pytest.mark.parametrize(
    ("q", "kv", "enable_gqa"),
    [
        ((2, 4, 24, 32), (2, 2, 40, 32), True),
        ((2, 3, 2, 24, 32), (3, 1, 40, 32), False),
        ((24, 32), (40, 32), False),
    ],
)
def test_sdpa_and_its_gradients_follow_pytorchs(place, q, kv, enable_gqa):
    options = {"is_causal": True, "scale": 0.2, "enable_gqa": enable_gqa}
    theirs = functools.partial(F.scaled_dot_product_attention, **options)
    place.assert_agree(sdpa(place, **options), theirs, *heads_first(place, q, kv))


def test_a_mask_broadcasts(place):
    theirs = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    place.assert_agree(sdpa(place), theirs, *heads_first(place), place.randn(2, 1, 1, 40) > 0)


def test_the_result_lies_as_the_query_does(place):
    q, k, v = heads_first(place, q=(2, 24, 4, 32))
    assert sdpa(place, is_causal=True)(q.transpose(1, 2), k, v).transpose(1, 2).is_contiguous()


def test_flash_attention_has_gradients_through_its_result_and_its_lse(place):
    def ours(q, k, v, slopes):
        options = {"alibi_slopes": slopes, "return_attn_probs": True, "emulate": place.emulate}
        out, lse, _ = rocke_torch.flash_attn_func(q, k, v, **FLASH, **options)
        return out, lse.half()

    inputs = heads_first(place, (2, 24, 4, 32), (2, 40, 2, 32))
    place.assert_agree(ours, flash_reference, *inputs, place.randn(4).abs().float())


def packed_inputs(place):
    starts = [
        torch.tensor(each, dtype=torch.int32, device=place.device)
        for each in ([0, 7, 7, 24], [0, 12, 15, 40])
    ]
    return *heads_first(place, (24, 4, 32), (40, 2, 32)), *starts, place.randn(4).abs().float()


def test_packed_sequences_have_gradients(place):
    def ours(q, k, v, of_q, of_k, slopes):
        options = {"alibi_slopes": slopes, "emulate": place.emulate}
        return rocke_torch.flash_attn_varlen_func(q, k, v, of_q, of_k, 17, 25, **FLASH, **options)

    def theirs(q, k, v, of_q, of_k, slopes):
        spans = zip(*(itertools.pairwise(each.tolist()) for each in (of_q, of_k)), strict=True)
        parts = (flash_reference(q[a:b], k[c:d], v[c:d], slopes)[0] for (a, b), (c, d) in spans)
        return torch.cat(list(parts))

    place.assert_agree(ours, theirs, *packed_inputs(place))


def test_dropout_follows_torchs_seed_and_its_gradients_use_the_same_weights(place):
    q, k, v = heads_first(place, kv=(2, 4, 32, 32))

    def ours(q, k, v, seed=1):
        torch.manual_seed(seed)
        return sdpa(place, dropout_p=0.25)(q, k, v)

    identity = torch.eye(32).to(v).expand_as(v).contiguous()
    kept = ours(torch.zeros_like(q), k, identity) > 0
    assert 0.7 < kept.double().mean() < 0.8
    assert not torch.equal(ours(q, k, v), ours(q, k, v, seed=2))

    def theirs(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) * kept / 0.75 @ v

    place.assert_agree(ours, theirs, q, k, v)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_activation_checkpointing_drops_the_same_weights_again(place, calls, is_compiled):
    from torch.utils.checkpoint import checkpoint

    q, k, v = heads_first(place, kv=(2, 4, 32, 32))

    def function(q, k, v):
        attend = F.scaled_dot_product_attention if is_compiled else sdpa(place)
        return checkpoint(attend, q, k, v, dropout_p=0.25, use_reentrant=False)

    if is_compiled:
        backend = rocke_torch.Backend(emulate=place.emulate)
        function = torch.compile(function, backend=backend, fullgraph=True)
    v = torch.eye(32).to(v).expand_as(v).contiguous().requires_grad_()
    weights, grad = function(q, k, v), place.randn(*q.shape)
    place.assert_near(torch.autograd.grad(weights, v, grad)[0], weights.double().mT @ grad.double())
    assert calls == {"attention": 2, "attention_backward": 1}


@pytest.mark.parametrize("place", ["gpu"], indirect=True)
def test_each_replay_of_a_graph_drops_other_weights_in_both_directions(place):
    q, k, v = heads_first(place, kv=(2, 4, 32, 32))
    v = torch.eye(32).to(v).expand_as(v).contiguous().requires_grad_()
    grad, graph, seen = place.randn(*q.shape), torch.cuda.CUDAGraph(), []

    def step():
        weights = sdpa(place, dropout_p=0.25)(q, k, v)
        return weights.detach(), torch.autograd.grad(weights, v, grad)[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph, stream=side):
        weights, dv = step()
    for _ in range(2):
        graph.replay()
        place.assert_near(dv, weights.double().mT @ grad.double())
        seen.append(weights.clone())
    assert not torch.equal(*seen)


@pytest.mark.parametrize("name", ["sdpa", "flash_attn", "flash_attn_varlen"])
def test_the_ops_pass_opcheck(place, name):
    q, k, v, of_q, of_k, slopes = packed_inputs(place)
    flash = 0.0, None, *FLASH.values(), True
    if name == "sdpa":
        seed = torch.tensor([5], device=place.device)
        arguments = *heads_first(place, kv=(2, 4, 32, 32)), None, seed, 0.25, False, None
    elif name == "flash_attn":
        inputs = heads_first(place, (2, 24, 4, 32), (2, 40, 2, 32))
        arguments = *inputs, None, None, slopes, None, 0, 0, *flash
    else:
        name, arguments = "flash_attn", (q, k, v, of_q, of_k, slopes, None, 17, 25, *flash)
    forward, backward = (getattr(torch.ops.rocke, name + end) for end in ("", "_backward"))
    torch.library.opcheck(forward, (*arguments, place.emulate))

    plain = [x.detach() if torch.is_tensor(x) else x for x in (*arguments, place.emulate)]
    out, lse = forward(*plain)
    torch.library.opcheck(backward, (torch.randn_like(out), out, lse, *plain))


def test_autocast_chooses_the_type(place):
    q, k, v = (x.float() for x in heads_first(place))
    with torch.autocast(place.device, torch.float16):
        assert sdpa(place, is_causal=True)(q, k, v).dtype == torch.float16


def test_a_mask_that_requires_a_gradient_is_refused(place):
    with pytest.raises(rocke.UnsupportedError, match="the mask requires a gradient"):
        sdpa(place)(*heads_first(place), place.randn(24, 40, grad=True))


def test_packed_sequences_need_their_starts(place):
    with pytest.raises(rocke.ArgumentError, match="cu_seqlens_q is a NoneType"):
        rocke_torch.flash_attn_varlen_func(*heads_first(place), None, None, 4, 2)


def test_a_second_derivative_is_refused(place):
    q, k, v = heads_first(place)
    (dq,) = torch.autograd.grad(sdpa(place, is_causal=True)(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(rocke.UnsupportedError, match="sdpa_backward has no gradient"):
        (dq.sum() + q.sum()).backward()
