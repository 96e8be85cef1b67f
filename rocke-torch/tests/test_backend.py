"""The backend computes what eager PyTorch does, and says which parts rocKE ran."""

import copy
import logging

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F, nn = torch.nn.functional, torch.nn


def compiled(place, function, *, inductor=False, **options):
    backend = rocke_torch.Backend(emulate=place.emulate, inductor=inductor)
    return torch.compile(function, backend=backend, fullgraph=True, **options), backend


def replaced(backend, direction="forward"):
    own = (each for each in backend.decisions if each.direction == direction)
    return [" ".join(each.operations) for each in own if each.is_replaced]


def layer(place, rows=8, grad=False):
    """An input, a weight, a bias and a residual."""
    shapes = (2, rows, 32), (32, 32), (32,), (2, rows, 32)
    return [place.randn(*shape, scale=0.5, grad=grad) for shape in shapes]


def in_place(x, w, b, r):
    y = x @ w.T
    y += b
    F.silu(y, inplace=True)
    y.add_(r)
    y *= 0.5
    return y


GELU, RELU = nn.GELU(approximate="tanh"), nn.ReLU(inplace=True)
WHOLE = "mm bias {} residual output_scale"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b, r: (F.gelu(F.linear(x, w, b)) + r) * 2, WHOLE.format("gelu")),
        (lambda x, w, b, r: (r + GELU(b + x.matmul(w.T))) / 4, WHOLE.format("gelu_tanh")),
        (in_place, WHOLE.format("silu")),
        (lambda x, w, b, r: RELU(torch.addmm(b, x[0], w.T)), "mm bias relu"),
        (lambda x, w, b, r: x[0].mm(w.T).add(b[None]).relu_(), "mm bias relu"),
        (lambda x, w, b, r: F.dropout(F.linear(x, w, b), 0.5, False).relu(), "mm bias relu"),
        (lambda x, w, b, r: torch.addmm(r[0], x[0], w.T), "mm residual"),
        (lambda x, w, b, r: 0.25 * torch.bmm(x, r.mT), "bmm output_scale"),
        (lambda x, w, b, r: torch.einsum("bik,bjk->bij", x, r), "bmm"),
    ],
)
def test_every_spelling_of_an_epilogue_is_one_kernel(place, calls, function, expected):
    ours, backend = compiled(place, function)
    place.assert_agree(ours, function, *layer(place))
    assert (replaced(backend), calls) == ([expected], {"gemm": 1})


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, b, r: ((y := x @ w.T).relu(), y), "has another use"),
        (lambda x, w, b, r: ((y := x @ w.T)[0], y.relu_()), None),
        (lambda x, w, b, r: (y := x @ w.T) + y, "adds a multiple"),
        (lambda x, w, b, r: torch.add(x @ w.T, r, alpha=2), "adds a multiple"),
        (lambda x, w, b, r: x @ w.T + r[0], r"broadcasts (8, 32) to (2, 8, 32)"),
        (lambda x, w, b, r: x @ w.T + r[..., :1], "broadcasts"),
        (lambda x, w, b, r: x[0] @ w.T + r, "changes the shape"),
        (lambda x, w, b, r: (x @ w.T).view(32, 16) + b[:16], "broadcasts"),
        (lambda x, w, b, r: (r.mT.contiguous().mT + x @ w.T).mT.view(-1), "the strides"),
        (lambda x, w, b, r: (x @ w.T + r.double()).half(), "promotes the result to torch.float64"),
        (lambda x, w, b, r: x @ w.T + 1, "adds a scalar"),
        (lambda x, w, b, r: torch.div(2, x.abs() @ w.abs().T), "the product is the divisor"),
        (lambda x, w, b, r: x @ w.T * r, "not a constant number"),
        (lambda x, w, b, r: (x @ w.T * 2).relu(), "no activation after its output_scale"),
        (lambda x, w, b, r: (x @ w.T + r).relu(), "no activation after its residual"),
    ],
)
def test_what_the_epilogue_does_not_do_is_left_to_pytorch(place, calls, function, reason):
    ours, backend = compiled(place, function)
    inputs = layer(place)
    for result, expected in zip(ours(*inputs), function(*inputs), strict=True):
        place.assert_near(result, expected.double())
        assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert calls == {"gemm": 1}
    assert reason is None or reason in backend.explanation


def test_under_autocast_an_fp32_residual_gives_an_fp32_result(place):
    ours, backend = compiled(place, lambda x, w, b, r: r + F.linear(x, w, b))
    x, w, b, r = (each.float() for each in layer(place))
    with torch.autocast(place.device, torch.float16):
        result = ours(x, w, b, r)
    assert (result.dtype, replaced(backend)) == (torch.float32, ["mm bias residual"])
    place.assert_near(result, r + F.linear(x.double(), w.double(), b.double()), steps=8)


def test_an_operand_that_is_overwritten_before_the_epilogue_is_read_first(place):
    def function(x, w, b, r):
        y = x @ w.T
        x.zero_()
        r.mul_(2)
        return y + r, x, r

    place.assert_agree(compiled(place, function)[0], function, *layer(place))


def test_a_fused_result_can_be_written_to(place):
    def function(x, w, b, r):
        return F.linear(x, w, b) + r

    ours, _ = compiled(place, function)
    place.assert_agree(
        lambda *xs: ours(*xs).mul_(2), lambda *xs: 2 * function(*xs), *layer(place, grad=True)
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, b, r: (x.float() @ w.float()).half(), "of torch.float32"),
        (lambda x, w, b, r: torch.addmm(b, x[0], w, alpha=2), "alpha or beta"),
        (lambda x, w, b, r: w @ b, "with a vector"),
    ],
)
def test_a_product_that_is_declined_is_left_to_pytorch(place, calls, function, reason):
    ours, backend = compiled(place, function)
    place.assert_agree(ours, function, *layer(place))
    assert not calls
    assert "PyTorch runs" in backend.explanation
    assert reason in backend.explanation


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_dynamic_graph_serves_every_size_in_both_directions(
    place, calls, inductor, monkeypatch
):
    # Inductor would spend most of its time on trying out the CPU's vector instructions.
    monkeypatch.setattr("torch._inductor.cpu_vec_isa.valid_vec_isa_list", list)

    def function(x, w, b, r):
        heads = F.linear(x, w, b).relu()[:, None]
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return F.linear(attended[:, 0], w, b) + r

    ours, backend = compiled(place, function, inductor=inductor)
    for rows in (8, 24, 40):
        x, w, b, r = layer(place, rows, grad=True)
        for each in (x, r):
            torch._dynamo.mark_dynamic(each, 1)
        place.assert_agree(ours, function, x, w, b, r, steps=8)
    assert replaced(backend) == ["attention", "mm bias relu", "mm bias residual"]
    assert len(replaced(backend, "backward")) == 5
    assert calls == {"gemm": 3 * 6, "attention": 3, "attention_backward": 3}


def test_numbers_that_change_between_calls_are_followed(place):
    def function(x, w, factor):
        y = (x @ w.T * factor)[:, None]
        return F.scaled_dot_product_attention(y, y, y, is_causal=True, scale=factor)

    ours, _ = compiled(place, function, dynamic=True)
    x, w, *_ = layer(place)
    for factor in (0.5, 0.25):
        place.assert_near(ours(x, w, factor), function(x.double(), w.double(), factor), steps=4)


def test_a_view_that_needs_pytorchs_strides_still_works(place, calls):
    def function(q):
        out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return out.permute(out.dim_order()).view(-1)

    q = place.randn(24, 2, 2, 32).permute(1, 2, 0, 3)
    place.assert_near(compiled(place, function)[0](q), function(q).double(), steps=4)
    assert calls == {"attention": 1}


@pytest.mark.parametrize("is_in_graph", [False, True])
def test_attentions_result_can_be_written_to_as_that_of_unfused_attention(place, is_in_graph):
    def attend(x):
        out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return out.mT.add_(1) * 2 if is_in_graph else out.mT

    ours, backend = compiled(place, attend)
    x = layer(place, grad=True)[0]
    place.assert_agree(lambda x: ours(x).add_(1), lambda x: attend(x).add_(1), x)
    assert replaced(backend) == ["attention"]


def test_the_graph_may_write_to_attentions_inputs_afterwards(place):
    def function(x, r):
        keys = r * 2
        out = F.scaled_dot_product_attention(x, keys, value=keys, is_causal=True)
        return out + keys.add_(1)

    def reference(x, r):
        return F.scaled_dot_product_attention(x, r * 2, r * 2, is_causal=True) + r * 2 + 1

    x, *_, r = layer(place, grad=True)
    place.assert_agree(compiled(place, function)[0], reference, x, r, steps=4)


@pytest.mark.parametrize("place", ["gfx942"], indirect=True)
def test_a_block_with_grouped_heads_and_tied_weights_trains_on_gfx942(place, calls):
    def function(x, w, b, r):
        keys = F.linear(x, w)[:, None].expand(-1, 2, -1, -1)
        out = F.scaled_dot_product_attention(torch.stack([x, r], 1), keys, keys, is_causal=True)
        return F.linear(out, w).sum(1)

    with rocke.emulate(check=True) as emulation:
        x, w, b, r = layer(place, grad=True)
        place.assert_agree(compiled(place, function)[0], function, x, w, b.detach(), r, steps=8)
    assert calls == {"gemm": 6, "attention": 1, "attention_backward": 1}
    assert emulation.counters["mfma"]


def test_the_attention_inside_torchs_own_modules_is_found(place, calls):
    model = nn.TransformerEncoderLayer(32, 1, 32, 0.0, "gelu", batch_first=True)
    model = model.to(place.device).half()
    ours, _ = compiled(place, model)
    place.assert_agree(ours, copy.deepcopy(model).double(), layer(place, grad=True)[0], steps=4)
    assert (calls["attention"], calls["attention_backward"]) == (1, 1)


@pytest.mark.parametrize(
    ("features", "dtype", "mask_grad", "reason"),
    [
        (32, torch.float32, False, "of torch.float32"),
        (320, torch.float16, False, "scalar kernel takes 320 features"),
        (32, torch.float16, True, "its mask requires a gradient"),
    ],
)
def test_attention_that_is_declined_is_left_to_pytorch(
    place, calls, features, dtype, mask_grad, reason
):
    def function(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask).half()

    ours, backend = compiled(place, function)
    q = place.randn(2, 2, 8, features, dtype=dtype, scale=0.3, grad=dtype == torch.float16)
    place.assert_agree(ours, function, q, place.randn(8, 8, dtype=dtype, grad=mask_grad), steps=4)
    assert not calls["attention"]
    assert reason in backend.explanation


def test_a_request_for_pytorchs_unfused_attention_is_followed(place, calls):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    ours, backend = compiled(place, function)
    place.assert_agree(ours, function, place.randn(1, 2, 8, 32))
    assert not calls
    assert "sdpa_kernel allows no fused kernel" in backend.explanation


def test_sizes_may_depend_on_the_data(place, calls):
    def function(x, w, b, r):
        rows = x[0][x[0, :, 0] > 0]
        torch._check(rows.shape[0] > 1)
        q = F.linear(rows, w, b).relu()[None, None]
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    place.assert_agree(compiled(place, function)[0], function, *layer(place, 24), steps=4)
    assert calls == {"gemm": 1, "attention": 1}


def test_it_is_found_by_name_and_logs_what_it_does(place, calls, caplog):
    ours = torch.compile(lambda x, w: x @ w.T, backend="rocke", options={"emulate": place.emulate})
    with caplog.at_level(logging.INFO, "rocke.torch"):
        ours(*layer(place)[:2])
    assert calls == {"gemm": 1}
    assert f"{__file__}:" in caplog.text
    assert "rocKE runs forward mm" in caplog.text


def test_cpu_tensors_are_left_to_pytorch_unless_they_opt_in(calls):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x) @ x.mT

    x, backend = torch.randn(1, 1, 8, 32).bfloat16(), rocke_torch.Backend()
    assert torch.equal(torch.compile(function, backend=backend)(x), function(x))
    assert not calls
    assert ["pass emulate=" in each.reason for each in backend.decisions] == [True, True]


def test_unknown_options_are_refused():
    with pytest.raises(rocke.ArgumentError, match="gfx90a"):
        rocke_torch.Backend(emulate="gfx90a")
    with pytest.raises(rocke.ArgumentError, match="inductor is 'no'"):
        rocke_torch.Backend(inductor="no")
    with pytest.raises(Exception, match="its options are emulate and inductor"):
        torch.compile(lambda x: x + 1, backend="rocke", options={"arch": "gfx950"})(torch.ones(1))
