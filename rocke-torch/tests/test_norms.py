"""The norms and softmax as ops, with autograd."""

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
F = torch.nn.functional


def test_the_plain_norms_and_their_gradients_agree_with_autograd(place):
    x, weight, bias = (place.randn(*x, grad=True) for x in ((3, 11, 200), (200,), (200,)))
    place.assert_agree(
        lambda x, w: rocke_torch.rms_norm(x, w, emulate=place.emulate),
        lambda x, w: F.rms_norm(x, [200], w, 1e-6),
        *(x, weight),
    )
    place.assert_agree(
        lambda x, w, b: rocke_torch.layer_norm(x, w, b, emulate=place.emulate),
        lambda x, w, b: F.layer_norm(x, [200], w, b),
        *(x, weight, bias),
    )


@pytest.mark.parametrize(("kind", "before", "col"), [("rms", True, 33), ("layer", False, 20_000)])
def test_a_compiled_norm_with_a_residual_and_a_gate_agrees_with_autograd(place, kind, before, col):
    def ours(x, residual, gate, weight):
        options = {"kind": kind, "norm_before_gate": before, "emulate": place.emulate}
        return rocke_torch.fused_norm(
            x, weight, residual=residual, gate=gate, add_unit_offset=True, **options
        )

    def theirs(x, residual, gate, weight):
        h = (x + residual) * (1 if before else F.silu(gate))
        y = (F.rms_norm if kind == "rms" else F.layer_norm)(h, [col], 1 + weight, eps=1e-6)
        return y * (F.silu(gate) if before else 1), x + residual

    types = torch.bfloat16, torch.float32, torch.bfloat16
    inputs = [place.randn(5, col, dtype=dtype, grad=True) for dtype in types]
    inputs.append(place.randn(col, dtype=torch.bfloat16, grad=True))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for function in ours, compiled:
        results, exact = function(*inputs), theirs(*(x.double() for x in inputs))
        weights = [torch.randn_like(result) for result in results]
        found = torch.autograd.grad(results, inputs, weights)
        wanted = torch.autograd.grad(exact, inputs, [w.double() for w in weights])
        for result, right in zip((*results, *found), (*exact, *wanted), strict=True):
            place.assert_near(result.bfloat16(), right.double())


@pytest.mark.parametrize(("name", "dim"), [("softmax", -1), ("log_softmax", 1)])
def test_softmax_and_its_gradient_agree_with_autograd(place, name, dim):
    place.assert_agree(
        lambda x: getattr(rocke_torch, name)(x, dim, emulate=place.emulate),
        lambda x: getattr(x, name)(dim),
        place.randn(3, 9, 40, grad=True),
    )


def test_the_ops_pass_torchs_own_checks(place):
    x, residual, weight = place.randn(4, 256), place.randn(4, 256), place.randn(256)
    where, ops = {"emulate": place.emulate}, torch.ops.rocke
    torch.library.opcheck(ops.rms_norm, (x, weight, 1e-6), where)
    torch.library.opcheck(ops.fused_add_rms_norm, (x, residual, weight, 1e-6, False), where)
    torch.library.opcheck(ops.softmax, (x.requires_grad_(), 0), where)
    codes, scales = rocke_torch.fused_norm(
        x.detach(), out_dtype="fp8", group_size=128, column_major_scales=True, **where
    )
    assert (codes.dtype, scales.stride()) == (torch.float8_e4m3fn, (1, 4))
    with pytest.raises(rocke.UnsupportedError, match="quantised result has no gradient"):
        rocke_torch.fused_norm(x, out_dtype="fp8", **where)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_over_4_gib_a_graphs_replays_give_the_same_bits():
    x = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(4096, device="cuda", dtype=torch.bfloat16)

    def step():
        y, rstd = rocke_torch.fused_norm(x, weight, return_statistics=True)
        return y, *rocke_torch.fused_norm_backward(y, x, rstd, weight=weight)

    first, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        again = step()
    graph.replay()
    assert all(map(torch.equal, first, again))
    assert torch.equal(first[0][-3:], rocke_torch.rms_norm(x[-3:], weight))
    last = x[-3:].double().requires_grad_()
    F.rms_norm(last, [4096], weight.double(), 1e-6).backward(first[0][-3:].double())
    assert (first[1][-3:] - last.grad).abs().max() <= 2**-7 * last.grad.abs().max()
