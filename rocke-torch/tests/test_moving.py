"""Embedding and permutations, beside PyTorch's own."""

import pytest

import rocke

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2, "scale_grad_by_freq": True}])
def test_an_embedding_and_its_gradient(place, options):
    indices = torch.tensor([[3, 0, 3], [4, 0, 0]], device=place.device)
    place.assert_agree(
        lambda weight: rocke_torch.embedding(indices, weight, **options, emulate=place.emulate),
        lambda weight: torch.nn.functional.embedding(indices, weight, **options),
        place.randn(5, 24, grad=True),
    )


def test_an_index_outside_the_table_gives_no_gradient(place):
    weight, indices = place.randn(3, 24, grad=True), torch.tensor([-1, 1, 3], device=place.device)
    rocke_torch.embedding(indices, weight, emulate=place.emulate).sum().backward()
    assert weight.grad.sum(1).tolist() == [0, 24, 0]


def test_permutations_have_gradients_and_compile_for_any_size(place):
    def ours(x):
        turned = rocke_torch.permute(x, [2, 0, -2], emulate=place.emulate)
        return rocke_torch.transpose(turned, 0, 1, emulate=place.emulate)

    def theirs(x):
        return x.permute(2, 0, 1).transpose(0, 1)

    place.assert_agree(ours, theirs, place.randn(3, 5, 7, grad=True), steps=0)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (3, 5, 7), (9, 4, 2):
            place.assert_agree(compiled, theirs, place.randn(*shape, grad=True), steps=0)


def test_the_ops_pass_torchs_checks(place):
    x, last = place.randn(3, 24, grad=True), (None, place.emulate)
    indices, ops = torch.tensor([2, 0], device=place.device), torch.ops.rocke
    torch.library.opcheck(ops.embedding, (indices, x, None, None, 2.0, False, False, *last))
    torch.library.opcheck(ops.permute, (x, [1, 0], *last))
    torch.library.opcheck(ops.transpose_out, (x.detach(), 0, 1, place.randn(24, 3), *last))


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "complex64", "float8_e4m3fn"])
def test_any_type_is_moved_also_onto_itself(place, dtype):
    dtype = getattr(torch, dtype)
    memory = torch.randint(0, 2, (2, 6, 6, 4 * dtype.itemsize), device=place.device).to(torch.uint8)
    x, expected = memory.view(dtype)[1], memory[1].transpose(0, 1).contiguous()
    for out in None, None, x:
        result = rocke_torch.transpose(x, 0, 1, out=out, emulate=place.emulate)
        assert result.dtype == dtype
        assert torch.equal(result.view(torch.uint8), expected)


def test_a_lazy_conjugate_is_resolved(place):
    x = torch.randn(3, 5, dtype=torch.complex64, device=place.device)
    for given in x, x, x.conj():
        assert torch.equal(rocke_torch.transpose(given, emulate=place.emulate), given.T)


def test_new_shapes_are_moved_rightly_once_calls_are_replayed(place):
    for rows in range(3, 40 if place.device == "cuda" else 4):
        x = place.randn(rows, 5, 7)
        assert torch.equal(rocke_torch.transpose(x, emulate=place.emulate), x.mT)


def test_bad_arguments_are_refused_by_name(place):
    with pytest.raises(rocke.ArgumentError, match="dims is 0; pass a sequence"):
        rocke_torch.permute(place.randn(3), 0, emulate=place.emulate)
    with pytest.raises(rocke.UnsupportedError, match="max_norm"):
        rocke_torch.embedding(
            place.randn(3).long(), place.randn(3, 3), max_norm=1, emulate=place.emulate
        )
