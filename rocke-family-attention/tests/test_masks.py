"""A mask gives the same results however it lies in memory, and so however it is loaded."""

import mmap

import numpy as np
import pytest

import rocke
from rocke_family_attention import (
    AttentionRequest,
    scaled_dot_product_attention,
    scaled_dot_product_attention_backward,
)

HEADS, QUERIES, KEYS = 3, 50, 76
SLOW = pytest.mark.slow


def shifted(mask, by):
    wider = np.ones((*mask.shape[:-1], KEYS + 4), mask.dtype)
    wider[..., by : by + KEYS] = mask
    return wider[..., by : by + KEYS]


def heads_far_apart(mask):
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, 2**32 + mask.nbytes, flags)
    apart = np.ndarray(mask.shape, mask.dtype, memory, 0, (0, 2**31, *mask.strides[2:]))
    apart[...] = mask
    return apart


PLACES = {
    "aligned": lambda mask: mask,
    "by one": lambda mask: shifted(mask, 1),
    "by two": lambda mask: shifted(mask, 2),
    "transposed": lambda mask: mask.swapaxes(2, 3).copy().swapaxes(2, 3),
    "reversed rows": lambda mask: mask[:, :, ::-1].copy()[:, :, ::-1],
    "heads far apart": heads_far_apart,
}


def problem(dtype):
    """One KV head, so a tile's rows mix the heads, and start in the middle of a query."""
    random = np.random.default_rng(0)
    shapes = [(1, HEADS, QUERIES, 32)] * 2 + [(1, 1, KEYS, 32)] * 2
    dout, q, k, v = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    drawn = random.standard_normal((1, HEADS, QUERIES, KEYS))
    return dout, q, k, v, drawn > 0 if dtype is bool else (3 * drawn).astype(dtype)


def in_float64(dout, q, k, v, mask):
    """The result, and the gradients of q, k and v."""
    dout, q, k, v = map(np.float64, (dout, q, k, v))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    weights = np.exp(q @ k.mT * 32**-0.5 + bias)
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v
    changes = weights * (dout @ v.mT - (dout * out).sum(-1, keepdims=True)) * 32**-0.5
    dk, dv = ((a.mT @ b).sum(1, keepdims=True) for a, b in ((changes, q), (weights, dout)))
    return out, changes @ k, dk, dv


def assert_near(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2**-9 * np.abs(wanted).max())


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [bool, *(pytest.param(x, marks=SLOW) for x in ("f2", "f4"))])
@pytest.mark.parametrize("place", PLACES)
def test_in_both_directions(arch, place, dtype):
    dout, q, k, v, mask = problem(dtype)
    options = {"attn_mask": PLACES[place](mask), "enable_gqa": True, "arch": arch}
    out, lse = scaled_dot_product_attention(q, k, v, return_lse=True, **options)
    gradients = scaled_dot_product_attention_backward(dout, q, k, v, out, lse, **options)
    assert_near((out, *gradients), in_float64(dout, q, k, v, mask))


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_a_plan_takes_any_mask(arch, place):
    dout, q, k, v, mask = problem(bool)
    sizes = {"nhead_q": HEADS, "nhead_k": 1, "seqlen_q": QUERIES, "seqlen_k": KEYS, "hdim_q": 32}
    plan = rocke.dispatch(AttentionRequest(batch=1, **sizes, inputs="mask", arch=arch)).compile()
    assert_near([plan(q, k, v, mask=PLACES[place](mask))], in_float64(dout, q, k, v, mask)[:1])
