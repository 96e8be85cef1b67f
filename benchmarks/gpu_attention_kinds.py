"""Block-sparse, masked, fp8, Sage and dropout attention on the local GPU, beside our dense bf16.

The first head of each result is first checked against float64.

python benchmarks/gpu_attention_kinds.py
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from gpu_attention import HEADS, KV_HEADS, ROUNDS, normal
from rocke_family_attention import (
    block_sparse_attention,
    fp8_attention,
    sage_attention,
    scaled_dot_product_attention,
)
from rocke_family_attention._reference._forward import dropout_factors
from rocke_tune._benchmark import interleaved

SHAPES = [
    *((4, 4096, features, causal) for features in (128, 64) for causal in (False, True)),
    (1, 16384, 128, False),
]
BLOCK, DROPOUT, ROWS = 128, 0.1, 1024
"""`ROWS` are checked."""


def error(result: torch.Tensor, *qkv: torch.Tensor, seen: torch.Tensor, kept: object = 1) -> float:
    """As a share of the exact result's norm."""
    q, k, v = (x[0, 0].double() for x in qkv)
    scores = (q[:ROWS] @ k.T * q.shape[1] ** -0.5).masked_fill(~seen, -torch.inf)
    exact = (scores.softmax(1).nan_to_num() * kept) @ v
    return float((result[0, 0, :ROWS] - exact).norm() / exact.norm())


def compare(batch: int, length: int, features: int, causal: bool) -> None:
    qkv = [normal(batch, heads, length, features) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    narrow, blocks = [x.to(torch.float8_e4m3fn) for x in qkv], length // BLOCK
    ranks = torch.rand(batch, HEADS, blocks, blocks, device="cuda").argsort()
    mask, indices = ranks.argsort() < blocks // 4, ranks[..., : blocks // 4]
    each = torch.rand(batch, 1, length, length, device="cuda") < 0.7
    seed = torch.ones(1, dtype=torch.int64, device="cuda")

    seen = torch.ones(ROWS, length, dtype=torch.bool, device="cuda")
    seen = seen.tril() if causal else seen
    chosen = seen & mask[0, 0].repeat_interleave(BLOCK, 0)[:ROWS].repeat_interleave(BLOCK, 1)
    kept = dropout_factors(DROPOUT, 1, 0, (1, ROWS, length))[0]

    def kind(function: Callable[..., torch.Tensor], *arrays: object, **options: object) -> object:
        return functools.partial(function, *arrays, **options, is_causal=causal, enable_gqa=True)

    dense = functools.partial(error, seen=seen)
    dropped = functools.partial(dense, kept=torch.from_numpy(kept).cuda())
    sparse = functools.partial(error, seen=chosen)
    masked = functools.partial(error, seen=seen & each[0, 0, :ROWS])
    kinds = {
        "dense": (kind(scaled_dot_product_attention, *qkv), dense, 2**-7),
        "blocks": (kind(block_sparse_attention, *qkv, mask), sparse, 2**-7),
        "lists": (kind(block_sparse_attention, *qkv, block_indices=indices), sparse, 2**-7),
        "mask": (kind(scaled_dot_product_attention, *qkv, each), masked, 2**-7),
        "fp8": (kind(fp8_attention, *narrow), dense, 2**-4),
        "Sage": (kind(sage_attention, *qkv), dense, 2**-5),
        "dropout": (
            kind(scaled_dot_product_attention, *qkv, None, DROPOUT, seed=seed),
            dropped,
            2**-7,
        ),
    }
    errors = {}
    for name, (run, check, bound) in kinds.items():
        errors[name] = check(run(), *run.args[:3])
        if not errors[name] < bound:
            raise SystemExit(f"{name} is wrong by {errors[name]:.3g} of the result's norm")
    seconds = interleaved(torch, {name: run for name, (run, *_) in kinds.items()}, ROUNDS)
    print(f"{batch}x{length} D{features}{' causal' * causal}")
    for name, time in seconds.items():
        share = f"{time / seconds['dense']:.2f} of dense's time"
        print(f"  {name:8} {time * 1e6:7.0f} us  {share}  error {errors[name]:.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for shape in SHAPES:
        compare(*shape)
