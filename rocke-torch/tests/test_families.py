"""The ops that come from signatures, on a family that has no torch code."""

from types import SimpleNamespace

import numpy as np
import pytest

import rocke
from rocke.dsl import grid
from rocke.family import Flag, Float, In, Out, Signature, family, hooks
from rocke.plugin import hookimpl
from rocke.testing import use_plugins

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


class Shift(Signature):
    """y = x * gain + bias, and a copy of x in fp32."""

    x = In("... col", dtypes=("fp16", "bf16"))
    bias = In("col", dtype=x.dtype, optional=True)
    gain = Float(1.0)
    negate = Flag(False)
    y = Out("... col", dtype=x.dtype, in_place=("x",))
    wide = Out("... col", dtype="fp32")


shift = family("shift", Shift)


@shift.kernel
def kernel(x, bias, gain, negate, y, wide):
    row, col = grid("rows", col=256)
    values = x[row, col]
    y[row, col] = values * gain * (-1 if negate else 1) + (bias[col] if bias else 0)
    wide[row, col] = values


@shift.candidate
def only(problem, target):
    return rocke.family.Config()


@shift.reference(sizes={"rows": (2,), "col": (8,)})
def reference(x, gain, negate, bias=0):
    return x * gain * (-1 if negate else 1) + bias, np.copy(x)


class Plugin:
    rocke_families, rocke_candidates = map(staticmethod, hooks(shift))


@pytest.fixture(scope="module", autouse=True)
def _installed():
    with use_plugins({"stranger": Plugin()}):
        rocke_torch.run("shift", torch.ones(1, 8, dtype=torch.float16, device="meta"))
        yield


class Step(Signature):
    x = In("n", dtype="fp32")
    step_number = Float(1.0)
    y = Out("n", dtype="fp32")


class Stride(Signature):
    x = In("n", dtype="fp32")
    length = Float(1.0)
    y = Out("n", dtype="fp32")


def test_an_option_may_end_in_number_and_a_family_may_be_defined_again():
    parts = dict.fromkeys(["spec_fields", "validate", "program", "conformance"])
    x = torch.ones(3, device="meta")
    for signature, options in ((Step, {"step_number": 2}), (Stride, {"length": 2})):
        found = [rocke.family.family_from("step", signature, **parts)]
        plugin = SimpleNamespace(rocke_families=hookimpl(lambda found=found: found))
        with use_plugins({"step": plugin}):
            assert rocke_torch.run("step", x, **options).shape == (3,)
            assert torch.ops.rocke.step(x, **options).shape == (3,)


def test_its_schemas_list_the_signature():
    last = "float? gain=None, bool? negate=None, str? emulate=None, str? arch=None"
    assert str(torch.ops.rocke.shift.default._schema) == (
        f"rocke::shift(Tensor x, Tensor? bias=None, {last}) -> (Tensor, Tensor)"
    )
    outputs = "Tensor(a1!) y, Tensor(a2!) wide"
    assert str(torch.ops.rocke.shift_out.default._schema) == (
        f"rocke::shift_out(Tensor x, {outputs}, Tensor? bias=None, {last}) -> ()"
    )


def test_the_installed_families_have_ops_from_the_start():
    names = "gemm_family", "grouped_gemm_family", "attention", "attention_backward"
    assert all(hasattr(torch.ops.rocke, name + end) for name in names for end in ("", "_out"))


def test_both_ops_pass_opcheck(place):
    x, bias = place.randn(2, 3, 40), place.randn(40)
    options = {"gain": 0.5, "negate": True, "emulate": place.emulate}
    torch.library.opcheck(torch.ops.rocke.shift, (x, bias), options)
    outputs = torch.zeros_like(x), torch.zeros_like(x).float()
    torch.library.opcheck(torch.ops.rocke.shift_out, (x, *outputs, bias), options)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_one_graph_serves_every_size(place, is_in_place):
    def step(x, bias):
        outputs = {"y": x, "wide": torch.empty_like(x, dtype=torch.float32)} if is_in_place else {}
        y, wide = rocke_torch.run("shift", x, bias, gain=2, **outputs, emulate=place.emulate)
        return y.flatten(1), wide

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (2, 3, 40), (5, 4, 24), (7, 2, 16):
            x, bias = place.randn(*shape), place.randn(shape[-1])
            before = x.double()
            y, wide = compiled(x, bias)
            place.assert_near(y, (2 * before + bias).flatten(1))
            assert torch.equal(wide, before.float())
            assert torch.equal(x.double(), before) != is_in_place


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": (9,)}, r"bias has the shape \(9,\), but needs \(8\)"),
        ({"gian": 2}, "no option 'gian'; did you mean 'gain'"),
        ({"negate": 3}, "negate is 3; pass True or False"),
        ({"y": (2, 8)}, "wide is a NoneType"),
        ({"x": (2, 8)}, "takes x, bias, y, wide in that order, and each once"),
    ],
)
def test_the_fake_refuses_what_the_real_call_does(device, options, message):
    def ones(shape):
        return torch.ones(shape, dtype=torch.float16, device=device)

    options = {name: ones(x) if isinstance(x, tuple) else x for name, x in options.items()}
    with pytest.raises(rocke.ArgumentError, match=message):
        rocke_torch.run("shift", ones((2, 8)), **options, emulate="gfx950")


def test_it_has_no_gradient_until_its_author_registers_one(place):
    x = place.randn(2, 40, grad=True)

    def loss():
        return rocke_torch.run("shift", x, gain=3, emulate=place.emulate)[0].sum()

    if place.emulate:  # A registration cannot be undone.
        with pytest.raises(rocke.UnsupportedError, match="rocke::shift has no gradient"):
            loss().backward()
    torch.library.register_autograd("rocke::shift", lambda ctx, y, _: (3 * y, *[None] * 5))
    assert torch.autograd.grad(loss(), x)[0].unique().tolist() == [3]


def test_numbers_may_stand_for_tensors_where_the_signature_says_so(place):
    def step(a, b, bias):
        options = {"residual": 0.5, "out_dtype": torch.float32, "emulate": place.emulate}
        return rocke_torch.run("gemm", a, b, bias=bias, **options)

    a, b, bias = place.randn(8, 32), place.randn(32, 16), place.randn(16)
    result = torch.compile(step, backend="aot_eager", fullgraph=True)(a, b, bias)
    assert result.dtype == torch.float32
    place.assert_near(result.half(), a.double() @ b.double() + bias + 0.5)


def test_an_optional_output_is_returned_when_it_is_asked_for(place):
    def step(q):
        plain = rocke_torch.run("attention", q, q, q, emulate=place.emulate)
        return plain, *rocke_torch.run("attention", q, q, q, return_lse=True, emulate=place.emulate)

    q = place.randn(1, 2, 24, 32)
    plain, out, lse = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)(q)
    scores = q.double() @ q.double().mT / 32**0.5
    for result in plain, out:
        place.assert_near(result, scores.softmax(-1) @ q.double())
    place.assert_near(lse.half(), scores.logsumexp(-1))


def test_a_program_exports_for_any_number_of_rows(place):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            y = rocke_torch.linear(x, weight, emulate=place.emulate)
            return rocke_torch.run("shift", y, gain=2, emulate=place.emulate)[0]

    weight, sizes = place.randn(40, 32), ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Model(), (place.randn(8, 32), weight), dynamic_shapes=sizes)
    x = place.randn(50, 32)
    place.assert_near(program.module()(x, weight), 2 * x.double() @ weight.double().T)


def test_a_shape_that_depends_on_the_order_of_two_sizes_is_traced_again():
    class Diagonal(Signature):
        x = In("rows col", dtype="fp32")
        y = Out("least", dtype="fp32")

        @classmethod
        def arrange(cls, call):
            call.sizes["least"] = min(call.place("x").shape)

    parts = dict.fromkeys(["spec_fields", "validate", "program", "conformance"])
    diagonal = rocke.family.family_from("diagonal", Diagonal, **parts)
    plugin = type("Plugin", (), {"rocke_families": hookimpl(lambda self: [diagonal])})
    with use_plugins({"other": plugin()}):
        rocke_torch.run("diagonal", torch.empty(2, 3, device="meta"))
        size = torch.compile(
            lambda x: len(rocke_torch.run("diagonal", x)), backend="eager", dynamic=True
        )
        assert [size(torch.empty(shape, device="meta")) for shape in ((3, 5), (7, 4))] == [3, 4]


def test_sizes_that_depend_on_data_are_checked_when_they_are_known(place):
    def step(x, bias, count):
        kept = bias[torch.arange(64, device=x.device) < count]
        return rocke_torch.run("shift", x, kept, emulate=place.emulate)[0]

    x, bias = place.randn(2, 40), place.randn(64)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    place.assert_near(compiled(x, bias, torch.tensor(40)), x.double() + bias[:40])
    with pytest.raises(rocke.ArgumentError, match=r"bias has the shape \(41,\)"):
        compiled(x, bias, torch.tensor(41))
