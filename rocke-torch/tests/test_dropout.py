"""A compiled backward pass drops the weights that its forward pass dropped."""

import contextlib
import functools

import pytest

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional


def compiled_twice(place, backend, is_checkpointed=False, region=contextlib.nullcontext, **options):
    """Two equal calls. With scores of 0 and the identity as V, each gives its weights."""
    from torch.utils.checkpoint import checkpoint

    attend = functools.partial(rocke_torch.scaled_dot_product_attention, emulate=place.emulate)
    if backend.startswith("rocke"):
        attend = F.scaled_dot_product_attention
        backend = rocke_torch.Backend(emulate=place.emulate, inductor=backend != "rocke")

    def twice(q, v):
        return torch.cat([attend(q, q, v, dropout_p=0.5) for _ in range(2)], 2)

    def function(q, v):
        with region():
            return checkpoint(twice, q, v, use_reentrant=False) if is_checkpointed else twice(q, v)

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_steps_agree_and_differ(place, function, steps=2):
    seen = set()
    for _ in range(steps):
        v = torch.eye(32, device=place.device).half()[None, None].requires_grad_()
        weights = function(torch.zeros_like(v), v)
        (dv,) = torch.autograd.grad(weights.sum(), v)
        assert torch.equal(dv, weights.sum(2)[..., None].expand_as(v))
        seen |= {str(each.tolist()) for each in weights.chunk(2, 2)}
    assert len(seen) == 2 * steps


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["rocke", "rocke_with_inductor", "inductor"])
def test_whatever_is_computed_again_each_call_keeps_its_own_seed(
    place, backend, budget, is_checkpointed
):
    import torch._functorch.config

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_steps_agree_and_differ(place, compiled_twice(place, backend, is_checkpointed))


def test_a_region_with_no_budget_keeps_its_seeds(place):
    if not (budget := getattr(torch.autograd.graph, "region_activation_memory_budget", None)):
        pytest.skip("this torch has no budgets for regions")
    function = compiled_twice(place, "aot_eager_decomp_partition", region=lambda: budget(0.0))
    assert_steps_agree_and_differ(place, function)


def test_torchs_seed_repeats_a_compiled_call(place):
    function, v = compiled_twice(place, "rocke", True), place.randn(1, 1, 32, 32, grad=True)
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(function(torch.zeros_like(v), v))
    assert torch.equal(*results)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_says_whether_its_calls_share_a_seed(place, randomness):
    def attend(x):
        return rocke_torch.scaled_dot_product_attention(x, x, x, None, 0.5, emulate=place.emulate)

    twins = place.randn(1, 1, 32, 32).expand(2, -1, -1, -1, -1)
    assert torch.equal(*torch.vmap(attend, randomness=randomness)(twins)) == (randomness == "same")


@pytest.mark.parametrize("place", ["gpu"], indirect=True)
@pytest.mark.parametrize("budget", [0.0, 0.5, 1.0])
def test_each_replay_of_inductors_graphs_has_new_seeds(place, budget):
    import torch._functorch.config

    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = compiled_twice(place, "inductor", mode="reduce-overhead")
        assert_steps_agree_and_differ(place, function, steps=5)
