"""Results and gradients are written whole, so none holds what its memory held before."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def _new_memory_holds_nans(monkeypatch):
    """All ones are a NaN in every float. torch fills its own when it is deterministic."""
    empty = np.empty

    def filled(*arguments, **options):
        array = empty(*arguments, **options)
        if not array.dtype.hasobject:
            array.ravel("K").view(np.uint8).fill(255)
        return array

    monkeypatch.setattr(np, "empty", filled)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def attend(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1)


@pytest.mark.parametrize(("used", "most"), [(200, 200), (300, 100)])
def test_a_linear_with_a_masked_loss_learns_behind_packed_rows(place, used, most):
    starts = torch.tensor([0, used], dtype=torch.int32, device=place.device)
    is_used = (torch.arange(300, device=place.device) < used)[:, None]

    def ours(q, k, v, weight):
        lengths = starts, starts, most, most
        out = rocke_torch.flash_attn_varlen_func(q, k, v, *lengths, emulate=place.emulate)
        return out, F.linear(out.flatten(1), weight) * is_used

    def theirs(q, k, v, weight):
        out = F.pad(attend(q[:used], k[:used], v[:used]), (0, 0, 0, 0, 0, 300 - used))
        return out, F.linear(out.flatten(1), weight) * is_used

    inputs = (place.randn(300, 2, 32, grad=True) for _ in "qkv")
    place.assert_agree(ours, theirs, *inputs, place.randn(16, 64, scale=0.125, grad=True), steps=8)


@pytest.mark.parametrize("keys", [0, 24])
def test_queries_that_see_no_key_give_zeros_and_gradients_of_zero(place, keys):
    q = place.randn(1, 24, 2, 32, grad=True).transpose(1, 2)
    k, v = (place.randn(1, 2, keys, 32, grad=True) for _ in "kv")
    mask = torch.zeros(24, keys, dtype=torch.bool, device=place.device)
    out = rocke_torch.scaled_dot_product_attention(q, k, v, mask, emulate=place.emulate)
    for result in out, *torch.autograd.grad(out.sum(), (q, k, v)):
        assert not result.any()


def test_rows_that_are_in_no_group_are_zeros(place):
    a, b = place.randn(10, 32), place.randn(2, 16, 32).mT
    sizes = torch.tensor([0, 4], device=place.device)
    result = rocke_torch.grouped_matmul(a, b, sizes, emulate=place.emulate)
    place.assert_near(result, F.pad(a[:4].double() @ b[1].double(), (0, 0, 0, 6)))
