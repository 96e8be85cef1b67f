"""Attention's backward pass on the local GPU, beside cuDNN's, on the prefill shapes.

python benchmarks/gpu_attention_backward.py
"""

from __future__ import annotations

import statistics
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_attention import HEADS, KV_HEADS, PREFILL, ROUNDS, normal
from rocke_family_attention import (
    scaled_dot_product_attention,
    scaled_dot_product_attention_backward,
)
from rocke_tune._benchmark import interleaved


def compare(batch: int, length: int, features: int, causal: bool) -> float | None:
    """cuDNN's time over ours, if it takes the shape."""
    name = f"{batch}x{length} D{features}{' causal' * causal}"
    counts = HEADS, HEADS, KV_HEADS, KV_HEADS
    dout, *qkv = (normal(batch, heads, length, features) for heads in counts)
    options: dict[str, Any] = {"is_causal": causal, "enable_gqa": True}
    out, lse = scaled_dot_product_attention(*qkv, return_lse=True, **options)
    leaves = [x.detach().requires_grad_() for x in qkv]
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            result = torch.nn.functional.scaled_dot_product_attention(*leaves, **options)
        expected = torch.autograd.grad(result, leaves, dout, retain_graph=True)
    except RuntimeError:
        print(f"{name:22} cuDNN declines")
        return None

    def ours() -> Any:
        return scaled_dot_product_attention_backward(dout, *qkv, out, lse, **options)

    def cudnn() -> Any:
        return torch.autograd.grad(result, leaves, dout, retain_graph=True)

    for mine, theirs in zip(ours(), expected, strict=True):
        if not (mine.float() - theirs.float()).norm() < 2**-7 * theirs.float().norm():
            raise SystemExit(f"{name} differs from cuDNN's result")
    seconds = interleaved(torch, {"rocKE": ours, "cuDNN": cudnn}, ROUNDS)
    ratio = seconds["cuDNN"] / seconds["rocKE"]
    print(f"{name:22}", *(f"{x} {t * 1e6:7.0f} us " for x, t in seconds.items()), f"{ratio:.2f}")
    return ratio


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    ratios = {shape: compare(*shape) for shape in PREFILL}
    d128 = [ratio for shape, ratio in ratios.items() if ratio and shape[2] == 128]
    print(f"D128: geometric mean {statistics.geometric_mean(d128):.2f}, worst {min(d128):.2f}")
