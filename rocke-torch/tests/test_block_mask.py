"""`block_sparse_attention`, of both packages, takes FlexAttention's `BlockMask` whole."""

import functools

import pytest

import rocke
import rocke_family_attention

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
F = torch.nn.functional


@pytest.fixture(params=["numpy", "eager", "compiled"])
def attend(request, place):
    def with_the_family(*tensors, **options):
        if not place.emulate:
            return rocke_family_attention.block_sparse_attention(*tensors, **options)
        arrays = (x.numpy() if torch.is_tensor(x) else x for x in tensors)
        options["arch"] = place.emulate
        return torch.from_numpy(rocke_family_attention.block_sparse_attention(*arrays, **options))

    ours = functools.partial(rocke_torch.block_sparse_attention, emulate=place.emulate)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    return {"numpy": with_the_family, "eager": ours, "compiled": compiled}[request.param]


def inputs(place, queries=100, keys=100):
    return place.randn(2, 2, queries, 32), *place.randn(2, 2, 1, keys, 32)


def expected(q, k, v, mask):
    q, k, v = (x.double() for x in (q, k, v))
    weights = (q @ k.mT / 32**0.5).masked_fill(~mask, -torch.inf).softmax(-1)
    return weights.nan_to_num() @ v


def causal(b, h, i, j):
    return i >= j


def positions(place, queries=100, keys=100):
    sizes = 2, 2, queries, keys
    return torch.meshgrid(*(torch.arange(n, device=place.device) for n in sizes), indexing="ij")


def test_full_blocks_are_seen_whole_and_partial_ones_through_the_mask_mod(place, attend):
    blocks = flex.create_block_mask(causal, None, None, 100, 100, place.device, BLOCK_SIZE=32)
    q, k, v = inputs(place)
    place.assert_near(attend(q, k, v, blocks), expected(q, k, v, causal(*positions(place))))


def test_a_mask_mod_may_read_the_batch_the_head_and_tensors(place, attend):
    documents = torch.arange(150, device=place.device) // torch.tensor([[70], [45]]).to(
        place.device
    )

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i - j >= 3 * h)

    blocks = flex.create_block_mask(mask_mod, 2, 2, 100, 150, place.device, BLOCK_SIZE=(32, 16))
    (q, k, v), mask = inputs(place, keys=150), mask_mod(*positions(place, keys=150))
    place.assert_near(attend(q, k, v, blocks, enable_gqa=True), expected(q, k, v, mask))


@pytest.mark.parametrize("has_mask_mod", [False, True])
def test_short_lists_are_taken_and_a_full_block_ignores_the_mask_mod(place, attend, has_mask_mod):
    def lists(*blocks):
        indices = torch.tensor(blocks, dtype=torch.int32, device=place.device)[None, None, :, None]
        return torch.ones_like(indices[..., 0]), indices

    blocks = flex.BlockMask.from_kv_blocks(
        *lists(0, 1), *lists(2, 0), 32, causal if has_mask_mod else None, (64, 96), False
    )
    (q, k, v), (*_, i, j) = inputs(place, 64, 96), positions(place, 64, 96)
    partial = (i // 32 == j // 32) & ((i >= j) | (not has_mask_mod))
    mask = partial | (j // 32 == 2 - 2 * (i // 32))
    place.assert_near(attend(q, k, v, blocks), expected(q, k, v, mask))


def test_to_dense_is_a_block_mask(place, attend):
    blocks = flex.create_block_mask(causal, None, None, 100, 100, place.device, BLOCK_SIZE=32)
    q, k, v = inputs(place)
    result = attend(q, k, v, blocks.to_dense(), block_size=32, is_causal=True)
    place.assert_near(result, expected(q, k, v, causal(*positions(place))))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((1, 1, 100, 128), {}, r"is for the shape \(1, 1, 100, 128\)"),
        ((3, 1, 100, 100), {}, r"is for the shape \(3, 1, 100, 100\)"),
        ((1, 1, 100, 100), {"block_size": 64}, r"the BlockMask's is \(128, 128\)"),
        ((1, 1, 100, 100), {"attn_mask": torch.ones(100)}, "put that in its mask_mod"),
    ],
)
def test_a_block_mask_that_does_not_fit_is_refused(place, sizes, options, message):
    blocks = flex.create_block_mask(causal, *sizes, place.device)
    with pytest.raises(rocke.ArgumentError, match=message):
        rocke_torch.block_sparse_attention(*inputs(place), blocks, **options, emulate=place.emulate)
