"""`matmul`, `linear`, and the op behind them."""

import functools

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "gated_silu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 8, 32), (32, 16)),
        ((2, 1, 8, 32), (3, 32, 16)),
        ((8, 32), (2, 32, 16)),
        ((32,), (2, 32, 16)),
        ((8, 32), (32,)),
        ((0, 32), (32, 16)),
    ],
)
def test_shapes_and_their_gradients_follow_torchs_matmul(place, a, b):
    ours = functools.partial(rocke_torch.matmul, emulate=place.emulate)
    place.assert_agree(ours, torch.matmul, place.randn(*a, grad=True), place.randn(*b, grad=True))


def layer(place, columns=32):
    shapes = (2, 8, 32), (32, 32), (32,), (8, columns)
    return [place.randn(*shape, scale=0.5, grad=True) for shape in shapes]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_epilogue_and_its_gradients(place, activation):
    def ours(x, w, bias, residual):
        options = {"activation": activation, "residual": residual, "output_scale": -0.75}
        return rocke_torch.linear(x, w, bias, **options, emulate=place.emulate)

    def theirs(x, w, bias, residual):
        return (ACTIVATIONS[activation](F.linear(x, w, bias)) + residual) * -0.75

    place.assert_agree(ours, theirs, *layer(place, 16 if activation == "gated_silu" else 32))


def test_relu_alone_is_not_computed_again_for_its_gradient(place, calls):
    ours = functools.partial(rocke_torch.linear, activation="relu", emulate=place.emulate)
    place.assert_agree(ours, lambda *inputs: F.linear(*inputs).relu(), *layer(place)[:3])
    assert calls == {"gemm": 3}


def test_second_derivatives_are_right(place):
    def penalty(linear):
        def function(x, w, bias):
            return torch.autograd.grad(linear(x, w, bias).sum(), x, create_graph=True)

        return function

    ours = functools.partial(rocke_torch.linear, activation="silu", emulate=place.emulate)
    theirs = penalty(lambda *inputs: F.silu(F.linear(*inputs)))
    place.assert_agree(penalty(ours), theirs, *layer(place)[:3], steps=4)


@pytest.mark.parametrize("has_epilogue", [False, True])
def test_the_op_passes_opcheck(place, has_epilogue):
    x, w, bias, _ = layer(place)
    a, b, residual = x[0].detach(), w.detach().T, place.randn(8, 32, grad=True)
    epilogue = (bias, "gelu", residual, -0.75) * has_epilogue
    arguments = a.requires_grad_(), b.requires_grad_(), *epilogue
    torch.library.opcheck(torch.ops.rocke.gemm, arguments, {"emulate": place.emulate})


def test_autocast_casts_the_operands_and_gradients_keep_their_types(place):
    x, w, bias = (each.detach().float().requires_grad_() for each in layer(place)[:3])
    with torch.autocast(place.device, torch.float16):
        result = rocke_torch.linear(x, w, bias, emulate=place.emulate)
    result.sum().backward()
    assert (result.dtype, w.grad.dtype) == (torch.float16, torch.float32)
    place.assert_near(result, F.linear(x.double(), w.double(), bias.double()))
    place.assert_near(w.grad.half(), x.double().sum((0, 1)).expand(32, 32))


def test_the_functions_compile_whole_with_dynamic_shapes(place):
    def ours(x, w, bias):
        return rocke_torch.linear(x, w, bias, activation="relu", emulate=place.emulate)

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    place.assert_agree(compiled, lambda *inputs: F.linear(*inputs).relu(), *layer(place)[:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(3)}, r"bias of shape \(3,\) does not broadcast to \(8, 16\)"),
        ({"residual": torch.ones(3, 16)}, r"residual of shape \(3, 16\) does not broadcast"),
        ({"residual": [1.0]}, "residual is a list; pass a number or a torch tensor"),
        ({"output_scale": torch.ones(3)}, r"output_scale of shape \(3,\) does not broadcast"),
        ({"bias": torch.ones(16, device="meta")}, "on cpu and meta"),
        ({"out_dtype": torch.float64}, "out_dtype 'fp64' is not supported"),
        ({"out": torch.ones(8, 15)}, r"out has the shape \(8, 15\)"),
        ({"spec": {"tile_m": object()}}, "give it plain numbers and strings"),
        ({"epilogue_inputs": [1.0] * 5}, "up to 4 tensors or numbers"),
        ({"arch": "gfx942"}, "emulate is 'gfx950', but arch is 'gfx942'"),
        ({"activation": "gleu"}, "gelu"),
        ({"emulate": None}, "on cpu; move them to a GPU, or pass emulate="),
        ({"emulate": "gfx90a"}, "gfx90a"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    a, b = torch.ones(8, 32).half(), torch.ones(32, 16).half()
    with pytest.raises(rocke.RockeError, match=message):
        rocke_torch.matmul(a, b, **{"emulate": "gfx950", **options})


def test_a_tangent_is_refused_and_not_dropped(place):
    a, b = place.randn(8, 32), place.randn(32, 16)
    with pytest.raises(rocke.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda a: rocke_torch.matmul(a, b, emulate=place.emulate), (a,), (a,))


@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8"]
)
def test_cpu_tensors_cross_to_numpy_and_back_without_a_copy(name):
    from rocke_torch._bridge import as_array, as_tensor

    tensor = torch.arange(8.0).view(2, 4).to(getattr(torch, name)).T[1:]
    array = as_array(tensor)
    assert (array.dtype.name, array.ctypes.data) == (name, tensor.data_ptr())
    assert array.astype(float).tolist() == [[1, 5], [2, 6], [3, 7]]
    back = as_tensor(array)
    assert (back.dtype, back.data_ptr(), back.stride()) == (tensor.dtype, tensor.data_ptr(), (1, 4))
