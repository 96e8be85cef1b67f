"""Pointwise functions and gated activations, against torch's own and its autograd."""

import itertools

import pytest

import rocke

torch = pytest.importorskip("torch")
rt = pytest.importorskip("rocke_torch")
F = torch.nn.functional

UNARY = (
    "abs", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "gelu", "leaky_relu", "log",
    "log1p", "log2", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "silu", "sin",
    "softplus", "sqrt", "square", "tanh", "trunc",
)  # fmt: skip


def theirs(name):
    return getattr(torch, name, None) or getattr(F, name)


def test_types_are_promoted_as_in_torch():
    names = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
    dtypes = [getattr(torch, name) for name in names.split()]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    for a, b in itertools.product(tensors, [*tensors, True, 2, 2.0]):
        on_meta = [x.to("meta") if torch.is_tensor(x) else x for x in (a, b)]
        for name in "mul", "div":
            assert getattr(rt, name)(*on_meta).dtype == theirs(name)(a, b).dtype, (name, a, b)


def test_every_unary_derivative_is_autograds(place):
    """One kernel has all the functions, and one has all their derivatives."""

    def weighted(library):
        def function(x, weight):
            own = {name: abs(x) + 0.5 if "log" in name or "sqrt" in name else x for name in UNARY}
            return sum(library(name)(own[name]) * (weight == n) for n, name in enumerate(UNARY))

        return function

    x = place.randn(len(UNARY) * 8, dtype=torch.float32, grad=True)
    weight = torch.arange(len(x), device=place.device) % len(UNARY)
    ours = rt.pointwise(weighted(lambda name: getattr(rt, name)))(x, weight, emulate=place.emulate)
    expected = weighted(theirs)(exact := x.detach().double().requires_grad_(), weight)
    torch.testing.assert_close(ours, expected.float(), rtol=2**-17, atol=2**-18)
    ours.sum().backward(), expected.sum().backward()
    torch.testing.assert_close(x.grad, exact.grad.float(), rtol=2**-17, atol=2**-18)


@pytest.mark.parametrize("name", ["sub", "div", "maximum", "pow", "clamp"])
def test_binary_gradients_are_summed_over_what_is_broadcast(place, name):
    a, b = place.randn(5, 8, dtype=torch.float32), place.randn(8, dtype=torch.float32)
    a[0] = b  # ties
    a = a.abs() if name == "pow" else a
    place.assert_agree(
        lambda a, b: getattr(rt, name)(a, b, emulate=place.emulate),
        theirs(name), a.requires_grad_(), b.requires_grad_(), steps=16,
    )  # fmt: skip


def test_a_gradient_has_a_gradient(place):
    def second(function, x):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    x = place.randn(8, dtype=torch.float32, grad=True)
    place.assert_near(second(lambda x: rt.pow(x, 3, emulate=place.emulate), x), 6 * x.double())


def test_what_has_no_gradient_says_so(place):
    xs = [place.randn(8, grad=True) for _ in range(4)]
    result = rt.pointwise(lambda a, b, c, d: (a * b * c * d).relu())(*xs, emulate=place.emulate)
    with pytest.raises(rocke.UnsupportedError, match="reads four tensors"):
        result.sum().backward()
    with pytest.raises(rocke.UnsupportedError, match="with out has no gradient"):
        rt.neg(xs[0], out=torch.empty_like(xs[0]), emulate=place.emulate)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, lambda gate, up: F.silu(gate) * up),
        ({"activation": "gelu", "order": "up_gate"}, lambda up, gate: F.gelu(gate) * up),
        (
            {"activation": "relu", "threshold": 0.5, "limit": 1, "beta": 1},
            lambda gate, up: F.threshold(gate.clamp(max=1), 0.5, 0) * (up.clamp(-1, 1) + 1),
        ),
    ],
)
def test_gated_gradients_are_autograds(place, options, function):
    def ours(*operands):
        return rt.gated_activation(*operands, **options, emulate=place.emulate)

    x = place.randn(2, 3, 80, grad=True)
    if options:
        place.assert_agree(ours, lambda x: function(*x.chunk(2, -1)), x)
    else:
        place.assert_agree(ours, function, x, place.randn(2, 3, 80, grad=True))


def test_the_ops_pass_opcheck(place):
    x, y, ops = place.randn(3, 16, grad=True), place.randn(16, grad=True), torch.ops.rocke
    out, where = place.randn(3, 8), {"emulate": place.emulate}
    torch.library.opcheck(ops.apply, (x, "x0 * x1 + n0"), {"x1": y, "n0": 2.5, **where})
    torch.library.opcheck(ops.apply_out, (out.clone(), out, "-x0"), where)
    torch.library.opcheck(ops.silu_and_mul, (out, x.detach()), where)
    options = {"activation": "silu", "order": "gate_up", "alpha": 1.0, "beta": 0.0, "limit": None}
    options |= {"threshold": 0.0, **where}
    torch.library.opcheck(ops.gated_activation_backward, (out, x.detach(), None), options)
    options |= dict.fromkeys(["out_dtype", "scale", "scale_ub", "smooth"]) | {"group_size": 0}
    options |= {"use_ue8m0": False, "column_major_scales": False}
    torch.library.opcheck(ops.gated_activation, (x, None), options)
    options |= {"out_dtype": torch.int8}
    torch.library.opcheck(ops.gated_activation_quant, (x.detach(), None), options)


def test_all_of_it_compiles_whole_for_any_size(place):
    def ours(function, x, y):
        shifted = rt.add(x, x.shape[0], emulate=place.emulate)
        return rt.gated_activation(
            function(shifted, y, 0.5, emulate=place.emulate), emulate=place.emulate
        )

    def reference(function, x, y):
        gate, up = function(x + x.shape[0], y, 0.5).chunk(2, -1)
        return F.silu(gate) * up

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for function in (lambda x, y, n: x * y + n), (lambda x, y, n: x * y - n):
        own = rt.pointwise(function)
        for rows in 3, 5:
            with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
                place.assert_agree(
                    lambda x, y, own=own: compiled(own, x, y),
                    lambda x, y, function=function: reference(function, x, y),
                    place.randn(rows, 16, grad=True), place.randn(16, grad=True), steps=4,
                )  # fmt: skip
