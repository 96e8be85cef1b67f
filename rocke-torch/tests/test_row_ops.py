"""Reductions, cross-entropy and quantising, as torch ops."""

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F, slow = torch.nn.functional, pytest.mark.slow


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("prod", (1,)),
        ("max", (-1, True)),
        pytest.param("sum", ((0, 2), True), marks=slow),
        pytest.param("mean", ([1, 2],), marks=slow),
        pytest.param("amax", (-1,), marks=slow),
        pytest.param("amin", (0,), marks=slow),
        pytest.param("min", (), marks=slow),
        pytest.param("min", (1,), marks=slow),
    ],
)
def test_a_reduction_and_its_gradient_are_torchs_with_ties_and_zeros(place, name, arguments):
    x = place.randn(3, 4, 8, dtype=torch.float32).round().requires_grad_()

    def values(result):
        return result.values if isinstance(result, tuple) else result

    place.assert_agree(
        lambda x: values(getattr(rocke_torch, name)(x, *arguments, emulate=place.emulate)),
        lambda x: values(getattr(torch, name)(x, *arguments)),
        x,
    )


@pytest.mark.parametrize(
    ("shape", "reduction"),
    [
        ((6, 20), "mean"),
        *(pytest.param(*x, marks=slow) for x in [((2, 9, 3), "none"), ((9,), "sum")]),
    ],
)
def test_cross_entropy_and_its_gradient_are_torchs(place, shape, reduction):
    classes, others = (shape[1], (shape[0], *shape[2:])) if shape[1:] else (shape[0], ())
    x, weight = place.randn(*shape, grad=True), place.randn(classes).abs() + 0.5
    target = torch.arange(1, 1 + x.numel() // classes, device=place.device).reshape(others)
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.2}
    place.assert_agree(
        lambda *given: rocke_torch.cross_entropy(*given, **options, emulate=place.emulate),
        lambda *given: F.cross_entropy(*given, **options),
        x, target, weight,
    )  # fmt: skip


def test_a_training_step_compiles_whole(place):
    def step(x, target, library, losses, **more):
        best = library.max(x, -1, True, **more).values
        return losses.cross_entropy(x * best, target, **more) + library.mean(x, -1, **more)

    ours = compiled(lambda *given: step(*given, rocke_torch, rocke_torch, emulate=place.emulate))
    for rows in (3, 5):
        x, target = place.randn(rows, 8, dtype=torch.float32, grad=True), torch.arange(rows)
        place.assert_agree(
            ours, lambda *given: step(*given, torch, F), x, target.to(place.device), steps=8
        )


def test_a_gradient_may_replace_the_logits(place):
    x, target = (
        place.randn(3, 8, dtype=torch.float32, grad=True),
        torch.arange(3, device=place.device),
    )
    (expected,) = torch.autograd.grad(F.cross_entropy(x.double(), target), x)
    x, more = x.detach(), {"emulate": place.emulate}
    loss, *saved = rocke_torch.cross_entropy(x, target, return_statistics=True, **more)
    one = torch.ones_like(loss)
    assert rocke_torch.cross_entropy_backward(one, x, target, *saved, out=x, **more) is x
    place.assert_near(x, expected.double(), steps=8)
    with torch.autocast(place.device), pytest.raises(rocke.ArgumentError, match="probabilities"):
        rocke_torch.cross_entropy(x, x, **more)


QUANTISERS = {
    "scaled_fp8_quant": lambda x, **more: rocke_torch.scaled_fp8_quant(
        x, None, 6, None, True, **more
    ),
    "static": lambda x, **more: rocke_torch.scaled_fp8_quant(x, x.new_ones(1).float(), **more),
    "scaled_int8_quant": lambda x, **more: rocke_torch.scaled_int8_quant(x, **more)[:2],
    "asymmetric": lambda x, **more: rocke_torch.scaled_int8_quant(x, symmetric=False, **more),
    "out_q": lambda x, **more: rocke_torch.per_token_group_quant_fp8(
        x, 32, column_major_scales=True, out_q=torch.empty_like(x, dtype=torch.float8_e5m2), **more
    ),
    "fp8_groups": lambda x, **more: rocke_torch.per_token_group_quant_fp8(x, 32, **more),
    "int8_groups": lambda x, **more: rocke_torch.per_token_group_quant_int8(x, 32, **more),
    "blocks": lambda x, **more: rocke_torch.per_block_cast_to_fp8(x, [2, 32], **more),
    "mxfp4": lambda x, **more: rocke_torch.mx_quantize(x, torch.float4_e2m1fn_x2, **more),
    "mxfp8": lambda x, **more: rocke_torch.mxfp8_e4m3_quantize(x, **more),
}


@pytest.mark.parametrize(
    "name", [x if x == "scaled_fp8_quant" else pytest.param(x, marks=slow) for x in QUANTISERS]
)
def test_a_compiled_quantiser_gives_what_an_eager_one_does(place, name):
    def quantise(x):
        return QUANTISERS[name](x, emulate=place.emulate and "gfx942")

    traced = compiled(quantise)
    for x in (place.randn(4, 64), place.randn(9, 64)):
        for result, expected in zip(traced(x), quantise(x), strict=True):
            assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
            assert torch.equal(*(y.contiguous().view(torch.uint8) for y in (result, expected)))


@pytest.mark.parametrize("name", ["fp8_groups", *(pytest.param(x, marks=slow) for x in ["others"])])
def test_the_fakes_agree_with_the_ops(place, name):
    x, ops = place.randn(4, 64), torch.ops.rocke
    more, target = {"emulate": place.emulate and "gfx942"}, torch.arange(4, device=place.device)
    codes, _ = rocke_torch.per_token_group_quant_fp8(x, 32, **more)
    assert place.device == "cuda" or codes.dtype == torch.float8_e4m3fnuz
    tests = {"test_utils": ("test_faketensor", "test_autograd_registration")}
    torch.library.opcheck(ops.per_token_group_quant_fp8, (x, 32, 1e-10, None, True), more, **tests)
    if name == "others":
        leaf = x.clone().requires_grad_()
        torch.library.opcheck(ops.scaled_int8_quant, (x, None, None, False), more)
        torch.library.opcheck(ops.sum, (leaf, [1], False), more)
        torch.library.opcheck(ops.argmin, (x, 1, True), more)
        torch.library.opcheck(ops.max, (leaf, 1, False), more)
        torch.library.opcheck(
            ops.cross_entropy, (leaf, target, None, None, -100, None, "sum", 0.0), more
        )
