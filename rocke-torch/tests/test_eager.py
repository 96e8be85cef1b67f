"""Eager calls skip the dispatcher, unless something is watching it."""

import contextlib
import functools

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional


def layer(place, x, weight):
    hidden = rocke_torch.linear(x, weight, emulate=place.emulate)
    return rocke_torch.scaled_dot_product_attention(hidden, x, x, emulate=place.emulate)


def reference(x, weight):
    return F.scaled_dot_product_attention(F.linear(x, weight), x, x)


@pytest.fixture
def inputs(place):
    return place.randn(1, 2, 24, 32, grad=True), place.randn(32, 32, scale=0.2, grad=True)


@pytest.fixture
def dispatched(monkeypatch):
    """The names of rocKE's ops that are called through the dispatcher."""
    names, call = set(), torch._ops.OpOverload.__call__

    def noting(self, /, *arguments, **options):
        names.update([self.__name__.partition(".")[0]] * (self.namespace == "rocke"))
        return call(self, *arguments, **options)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", noting)
    return names


def test_plain_calls_and_their_gradients_skip_the_dispatcher(place, inputs, dispatched):
    place.assert_agree(functools.partial(layer, place), reference, *inputs, steps=8)
    with torch.inference_mode():
        layer(place, *inputs)
    assert not dispatched


def passing(base, method):
    def through(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})

    return type("Passing", (base,), {method: through})()


@pytest.mark.parametrize("watcher", ["dispatch_mode", "function_mode", "profiler", "subclass"])
def test_whatever_is_watching_sees_the_ops(place, inputs, dispatched, watcher):
    from torch.utils._python_dispatch import TorchDispatchMode

    (x, weight), watching = inputs, contextlib.nullcontext()
    if watcher == "subclass":
        x = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
    elif watcher == "profiler":
        watching = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    elif watcher == "function_mode":
        watching = passing(torch.overrides.TorchFunctionMode, "__torch_function__")
    else:
        watching = passing(TorchDispatchMode, "__torch_dispatch__")
    with watching:
        layer(place, x, weight)
    assert dispatched == {"gemm", "sdpa"}


def test_a_result_may_be_written_unless_the_backward_pass_needs_it(place, inputs):
    def ours(x, weight):
        return rocke_torch.linear(x, weight, emulate=place.emulate).mul_(2)

    for x in inputs[0], inputs[0][0, 0].detach().requires_grad_():
        place.assert_agree(ours, lambda *given: 2 * F.linear(*given), x, inputs[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer(place, *inputs).mul_(2).sum().backward()


def test_lazy_negations_and_zeros_are_worked_out(place):
    x, weight = place.randn(24, 32), place.randn(32, 32)
    linear = functools.partial(rocke_torch.linear, emulate=place.emulate)
    zeros = torch._efficientzerotensor(32, dtype=x.dtype, device=x.device)
    assert torch.equal(linear(x._neg_view(), weight), linear(-x, weight))
    assert torch.equal(linear(x, weight, zeros), linear(x, weight, torch.zeros_like(weight[0])))


def test_inference_mode_keeps_no_history_even_under_enable_grad(place, inputs):
    with torch.inference_mode(), torch.enable_grad():
        assert not layer(place, *inputs).requires_grad


def test_a_gradient_that_has_no_memory_is_taken_as_zeros(place, inputs):
    loss = (
        layer(place, *inputs).sgn().sum()
        + rocke_torch.linear(*inputs, emulate=place.emulate).sgn().sum()
    )
    assert not any(each.any() for each in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize(
    ("shape", "rows"),
    [((32,), (32,)), ((1, 8, 32), (1, 8, 32)), ((3, 1, 32), (3, 32)), ((2, 0, 32), (0, 32))],
)
def test_a_layer_in_inference_goes_straight_to_the_family(place, shape, rows, monkeypatch):
    """That path is for a GPU's tensors. With no GPU, torch's product stands in for the family's."""
    x, weight, bias = place.randn(*shape), place.randn(16, 32, grad=True), place.randn(16)
    run, seen = rocke.run, []
    if place.emulate:
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        run = lambda _, a, b, bias: (a.float() @ b.float() + bias).half()  # noqa: E731
    monkeypatch.setattr(
        rocke, "run", lambda name, a, b, **k: seen.append(a.shape) or run(name, a, b, **k)
    )
    with torch.no_grad():
        result = rocke_torch.linear(x, weight, bias)
    place.assert_near(result, F.linear(x.double(), weight.double(), bias.double()))
    assert seen == [rows]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, 2), {}, "missing a required argument: 'v'"),
        ((1, 2), {"w": 3}, "missing a required argument: 'v'"),
        ((1, 2, 3), {"q": 1}, "multiple values for argument 'q'"),
        ((1, 2, 3), {"casual": True}, "unexpected keyword argument 'casual'"),
        (range(12), {}, "too many positional arguments"),
    ],
)
def test_a_wrong_call_is_pythons_usual_error(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        rocke_torch.flash_attn_func(*arguments, **options)
