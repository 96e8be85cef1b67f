"""Each test that takes `place` runs on the emulator, with its checker on, and on a GPU if any.

Expected values are PyTorch's in float64.
"""

from collections import Counter

import pytest

import rocke
from rocke.plugin import Placeholder


class Place:
    def __init__(self, torch, name):
        self._torch = torch
        self.device, self.emulate = ("cuda", None) if name == "gpu" else ("cpu", name)

    def randn(self, *shape, dtype=None, scale=1.0, grad=False):
        values = self._torch.randn(shape, device=self.device) * scale
        return values.to(dtype or self._torch.float16).requires_grad_(grad)

    def assert_near(self, result, expected, steps=2):
        """Within that many steps of the result's type, at the largest expected value."""
        assert result.shape == expected.shape
        if expected.numel():
            bound = steps * self._torch.finfo(result.dtype).eps * expected.abs().max()
            assert (result.double() - expected).abs().max() <= bound

    def assert_agree(self, function, reference, *inputs, steps=2):
        """In their results, and in the gradients of the inputs that require one."""
        exact = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in inputs
        ]
        results, expected = (
            made if isinstance(made, tuple) else (made,)
            for made in (function(*inputs), reference(*exact))
        )
        if any(x.requires_grad for x in inputs):
            weights = [self._torch.randn_like(result) for result in results]
            results += self._gradients(results, inputs, weights)
            expected += self._gradients(expected, exact, [w.double() for w in weights])
        for result, wanted in zip(results, expected, strict=True):
            self.assert_near(result, wanted, steps)

    def _gradients(self, outputs, inputs, weights):
        return self._torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], weights)


@pytest.fixture(params=["gfx950", "gpu"])
def place(request):
    import torch

    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    with rocke.emulate(check=True):
        yield Place(torch, request.param)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that reach rocKE, by family, but for those that only trace."""
    counts, run = Counter(), rocke.run

    def counted(family, *arrays, **options):
        result = run(family, *arrays, **options)
        counts.update([] if isinstance(arrays[0], Placeholder) else [family])
        return result

    monkeypatch.setattr(rocke, "run", counted)
    return counts
