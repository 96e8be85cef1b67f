"""Prefill and paged decode on the local GPU, beside cuDNN. Its decode has contiguous keys.

python benchmarks/gpu_attention.py
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocke._benchmark import interleaved
from rocke_family_attention import flash_attn_with_kvcache, scaled_dot_product_attention

HEADS, KV_HEADS, PAGE, ROUNDS = 32, 8, 16, 20
PREFILL = [
    *((4, 4096, features, True) for features in (64, 128, 256)),
    *[(4, 4096, 128, False), (16, 512, 128, True), (1, 16384, 128, True)],
]
DECODE = [(1, 65536), (8, 8192), (32, 8192), (256, 1024)]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def compare(name: str, ours: Callable[[], torch.Tensor], *qkv: torch.Tensor, causal: bool) -> float:
    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*qkv, is_causal=causal, enable_gqa=True)

    theirs = cudnn().float()
    if not (ours().float() - theirs).norm() < 2**-7 * theirs.norm():
        raise SystemExit(f"{name} differs from cuDNN's result")
    seconds = interleaved(torch, {"rocKE": ours, "cuDNN": cudnn}, ROUNDS)
    ratio = seconds["cuDNN"] / seconds["rocKE"]
    print(
        f"{name:34}", *(f"{side} {t * 1e6:7.0f} us " for side, t in seconds.items()), f"{ratio:.2f}"
    )
    return ratio


def prefill(batch: int, length: int, features: int, causal: bool) -> float:
    q, k, v = (normal(batch, heads, length, features) for heads in (HEADS, KV_HEADS, KV_HEADS))

    def ours() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    return compare(
        f"prefill {batch}x{length} D{features}{' causal' * causal}", ours, q, k, v, causal=causal
    )


def decode(batch: int, length: int) -> float:
    q, caches = normal(batch, 1, HEADS, 128), normal(2, batch * length // PAGE, PAGE, KV_HEADS, 128)
    table = torch.randperm(caches.shape[1], device="cuda").view(batch, -1)
    k, v = (cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches)
    options = {
        "block_table": table.int(),
        "cache_seqlens": torch.full_like(table[:, 0], length).int(),
    }

    def ours() -> torch.Tensor:
        return flash_attn_with_kvcache(q, *caches, **options).transpose(1, 2)

    return compare(f"decode {batch}x{length}", ours, q.transpose(1, 2), k, v, causal=False)


def spare_bytes(length: int) -> int:
    """The most that a causal prefill holds on the GPU beside its inputs and its result."""
    q, k, v = (normal(1, heads, length, 128) for heads in (HEADS, KV_HEADS, KV_HEADS))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    result = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()
    spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return int(outside_torch + spare)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for run, shapes in (prefill, PREFILL), (decode, DECODE):
        print(f"geometric mean {statistics.geometric_mean([run(*shape) for shape in shapes]):.2f}")
    shortest, *longer = map(spare_bytes, (1024, 16384, 131072))
    print("growth of other memory from 1024 to 16384 and 131072:", [n - shortest for n in longer])
