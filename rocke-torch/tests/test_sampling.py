"""Sampling's namesakes: their seeds, their ops, and their place in a compiled graph."""

import functools

import pytest

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


def flat(place):
    return torch.zeros(32, 100, device=place.device)


def test_with_no_seed_each_call_draws_from_torchs_generator(place):
    draw = functools.partial(rocke_torch.sample, flat(place), emulate=place.emulate)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert (first != second).float().mean() > 0.7
    assert torch.equal(draw(seed=2**64 - 1), draw(seed=torch.full((), -1, device=place.device)))


def test_a_generator_gives_the_seed(place):
    def draw(seed):
        generator = torch.Generator(place.device).manual_seed(seed)
        return rocke_torch.top_k_top_p_sampling_from_logits(
            flat(place), 0, 1.0, generator=generator, emulate=place.emulate
        )

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


def test_the_ops_pass_opcheck(place):
    x, ops, own = flat(place) + 1, torch.ops.rocke, {"emulate": place.emulate}
    seed = {"seed": torch.ones(1, dtype=torch.int64, device=place.device)}
    hints = {"filter_apply_order": "top_k_first", "deterministic": True, "check_nan": False}
    flashinfer = {**seed, **hints, "top_k": None, "top_k_number": 0, "indices": None}
    flashinfer |= {"top_p": None, "top_p_number": 1.0}
    seeds = {"seed_number": None, "offset": None, "offset_number": None}
    for op, options in (
        (ops.sample, {**seed, "temperature_number": 0.5}),
        (ops.top_k_top_p_sampling_from_logits, flashinfer),
        (ops.top_k_top_p_sampling_from_probs, {**flashinfer, **seeds, "return_valid": False}),
        (ops.apply_top_k_top_p, {}),
        (ops.apply_min_p, {"min_p_number": 0.5}),
    ):
        torch.library.opcheck(op, (x,), options | own)


def test_a_compiled_function_masks_and_draws_anew_in_each_call(place):
    def function(logits, k):
        own = {"emulate": place.emulate}
        masked = rocke_torch.apply_top_k_top_p(logits, k, None, **own)
        masked = rocke_torch.apply_min_p(masked, 1e-9, **own)
        return masked, [
            rocke_torch.sample(masked, **own),
            rocke_torch.sample(masked, **own),
            rocke_torch.top_k_top_p_sampling_from_logits(masked, 0, 1.0, **own),
            rocke_torch.top_k_top_p_sampling_from_probs(masked.exp(), 0, 1.0, **own),
        ]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 32, 48:
        logits = place.randn(rows, 100, dtype=torch.float32)
        masked, tokens = compiled(logits, torch.full((rows,), 20, device=place.device))
        assert torch.equal(masked.isfinite(), logits >= logits.topk(20).values[:, -1:])
        assert masked.gather(1, torch.stack(tokens, 1).long()).isfinite().all()
        assert not torch.equal(*tokens[:2])


@pytest.mark.parametrize("place", ["gpu"], indirect=True)
def test_a_graphs_replays_differ(place):
    draw = functools.partial(rocke_torch.sample, flat(place), top_k=50, top_p=0.9)
    draw()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = draw()
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert (first != tokens).float().mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("place", ["gpu"], indirect=True)
def test_the_last_rows_of_over_4_gib_give_what_they_do_alone(place):
    logits, seeds = torch.randn(8500, 128_256, device="cuda"), torch.arange(8500, device="cuda")
    draw = functools.partial(rocke_torch.sample, top_k=3000, top_p=0.9)
    assert torch.equal(draw(logits, seed=seeds)[-4:], draw(logits[-4:], seed=seeds[-4:]))
    mask = functools.partial(rocke_torch.apply_top_k_top_p, k=3000, p=0.9)
    assert torch.equal(mask(logits)[-4:], mask(logits[-4:]))
