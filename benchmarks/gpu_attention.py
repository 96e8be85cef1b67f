"""Prefill and paged decode on the local GPU, beside cuDNN. Its decode has contiguous keys.

Then some batches as a server sends them, which have no peer.

python benchmarks/gpu_attention.py [PLOT.png]
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocke_family_attention import (
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
    unified_attention,
)
from rocke_tune._bench import draw, new_figure
from rocke_tune._benchmark import Timing, interleaved

HEADS, KV_HEADS, PAGE, ROUNDS = 32, 8, 16, 20
PREFILL = [
    *((4, 4096, features, True) for features in (64, 128, 256)),
    *[(4, 4096, 128, False), (16, 512, 128, True), (1, 16384, 128, True)],
]
DECODE = [(1, 65536), (8, 8192), (32, 8192), (256, 1024)]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def compare(
    name: str, ours: Callable[[], torch.Tensor], *qkv: torch.Tensor, causal: bool
) -> Timing:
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
    device = torch.cuda.get_device_name()
    return Timing(name=name, device=device, kernel_id="", flops=0, seconds=seconds)


def prefill(batch: int, length: int, features: int, causal: bool) -> Timing:
    q, k, v = (normal(batch, heads, length, features) for heads in (HEADS, KV_HEADS, KV_HEADS))

    def ours() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    return compare(
        f"prefill {batch}x{length} D{features}{' causal' * causal}", ours, q, k, v, causal=causal
    )


def decode(batch: int, length: int) -> Timing:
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


def serve(
    name: str, queries: list[int], keys: list[int], window: int = 0, fp8: bool = False
) -> None:
    """The first and the last sequence are checked against fp32."""
    q, sinks = normal(sum(queries), HEADS, 128), torch.randn(HEADS, device="cuda")
    pages = torch.tensor(keys, device="cuda") // PAGE
    caches = normal(2, int(pages.sum()), PAGE, KV_HEADS, 128)
    k, v = caches.to(torch.float8_e4m3fn) if fp8 else caches
    parts = torch.randperm(len(k), device="cuda").int().split(pages.tolist())
    table = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
    starts = torch.tensor([0, *queries], device="cuda").cumsum(0).int()
    out, lengths = torch.empty_like(q), (pages * PAGE).int()
    positions = (starts, max(queries), lengths, max(keys))

    def ours() -> None:
        options = {"sinks": sinks} if window else {}
        band = (True, (window - 1, 0), table, 0.0, None, None, None)
        unified_attention(q, k, v, out, *positions, 128**-0.5, *band, **options)

    ours()
    for n in 0, len(keys) - 1:
        own = slice(*starts[n : n + 2].tolist())
        keys_, values = (
            x.view(torch.uint8)[parts[n]].view(x.dtype).float().flatten(0, 1) for x in (k, v)
        )
        groups = q[own].float().unflatten(1, (KV_HEADS, -1))
        scores = torch.einsum("igrd,jgd->grij", groups, keys_) * 128**-0.5
        position = torch.arange(keys[n], device="cuda")
        ago = position[-queries[n] :, None] - position
        weights = scores.masked_fill((ago < 0) | (ago >= (window or keys[n])), -torch.inf).exp()
        total = weights.sum(3, keepdim=True) + bool(window) * sinks.exp().view(KV_HEADS, -1, 1, 1)
        exact = torch.einsum("grij,jgd->igrd", weights / total, values).flatten(1, 2)
        if not (out[own] - exact).norm() < 2**-7 * exact.norm():
            raise SystemExit(f"{name} is wrong")
    (seconds,) = interleaved(torch, {"rocKE": ours}, ROUNDS).values()
    seen = sum(min(n, window or n) for n in keys) * 2 * KV_HEADS * 128 * k.itemsize
    print(f"{name:42} {seconds * 1e6:7.0f} us {seen / seconds / 1e12:5.2f} TB/s of K and V")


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
    timings = []
    for run, shapes in (prefill, PREFILL), (decode, DECODE):
        timings += (own := [run(*shape) for shape in shapes])
        print(f"geometric mean {statistics.geometric_mean(t.ratios['cuDNN'] for t in own):.2f}")
    for plot in map(Path, sys.argv[1:]):
        plot.write_bytes(draw(new_figure(plot), timings, plot.suffix[1:]))
    serve("127 decodes at 4096, one chunk of 2048", [1] * 127 + [2048], [4096] * 128)
    serve("63 decodes at 512, one at 65536", [1] * 64, [512] * 63 + [65536])
    serve("128 decodes at 4096, window 128, sinks", [1] * 128, [4096] * 128, window=128)
    serve("128 decodes at 4096, fp8 KV", [1] * 128, [4096] * 128, fp8=True)
    shortest, *longer = map(spare_bytes, (1024, 16384, 131072))
    print("growth of other memory from 1024 to 16384 and 131072:", [n - shortest for n in longer])
