"""The operators round attention. A row is all the heads of a token that the operator moves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import rocke_family_elementwise as ops
from memory_bound import Arrays, Work

CONTEXT, BLOCK_SIZE = 8192, 16


def by_heads(case: Callable[..., Work]) -> Callable[..., Work | None]:
    """It gets a count of heads and their size: the most usual one that divides the width."""

    @functools.wraps(case)
    def by_width(new: Arrays, rows: int, width: int, **options: Any) -> Work | None:
        size = next((size for size in (128, 64, 96, 80, 256, 32) if width % size == 0), None)
        return case(new, rows, width // size, size, **options) if size else None

    return by_width


def _table(new: Arrays, size: int) -> Any:
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.linspace(0, 1, size // 2))
    return new.of(np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(np.float16))


def _rotated(torch: Any, x: Any, rows: Any, is_neox: bool = True) -> Any:
    cos, sin = rows.float()[:, None].chunk(2, -1)
    a, b = x.chunk(2, -1) if is_neox else (x[..., ::2], x[..., 1::2])
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if is_neox else -1).flatten(-2)


def _caches(new: Arrays, rows: int, heads: int, size: int, dtype: str) -> tuple[Any, Any, Any]:
    """Two caches, and slots that fill their blocks in a random order."""
    blocks = np.random.default_rng(0).permutation(-(-rows // BLOCK_SIZE))
    slots = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:rows]
    both = new.normal(2, len(blocks), BLOCK_SIZE, heads, size, dtype=dtype)
    return both[0], both[1], new.of(slots)


def _returning(result: Any, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    return lambda **more: (function(*arguments, **more), result)[1]


@by_heads
def rotary(new: Arrays, rows: int, heads: int, size: int, is_neox: bool = True) -> Work:
    k_heads, positions, table = heads // 5, new.of(np.arange(rows) % CONTEXT), _table(new, size)
    qkv = new.normal(rows, heads + k_heads, size)
    q, k = qkv[:, : heads - k_heads], qkv[:, heads - k_heads : heads] if k_heads else None
    call = _returning(q, ops.rotary_embedding, positions, q, k, size, table, is_neox)
    moved = qkv[:, :heads].nbytes
    return Work(
        call, moved + positions.nbytes, moved,
        lambda torch: _rotated(torch, q.float(), table[positions], is_neox),
    )  # fmt: skip


def rotary_interleaved(new: Arrays, rows: int, width: int) -> Work | None:
    return rotary(new, rows, width, is_neox=False)


@by_heads
def apply_rotary(new: Arrays, rows: int, heads: int, size: int) -> Work:
    q, k = (new.normal(1, rows, n, size) for n in (heads - heads // 5, heads // 5))
    cos, sin = new.normal(1, rows, size), new.normal(1, rows, size)

    def expected(torch: Any) -> Any:
        a, b = q.float().chunk(2, -1)
        return q.float() * cos[:, :, None] + torch.cat([-b, a], -1) * sin[:, :, None]

    moved = q.nbytes + k.nbytes
    return Work(
        lambda **more: ops.apply_rotary_pos_emb(q, k, cos, sin, 2, **more)[0],
        moved + 2 * cos.nbytes, moved, expected, shared=(cos, sin),
    )  # fmt: skip


@by_heads
def cache_write(new: Arrays, rows: int, heads: int, size: int, dtype: str = "bf16") -> Work:
    kv, scale = new.normal(rows, 2, heads, size), new.of(np.float32([0.5]))
    *caches, slots = _caches(new, rows, heads, size, dtype)
    kind = "auto" if dtype == "bf16" else dtype

    def expected(torch: Any) -> Any:
        cache = caches[0].float().flatten(0, 1)
        return cache.index_put((slots,), kv[:, 0].float() / (1 if kind == "auto" else scale))

    arguments = kv[:, 0], kv[:, 1], *caches, slots, kind, scale, scale
    call = _returning(caches[0], ops.reshape_and_cache_flash, *arguments)
    return Work(call, kv.nbytes + slots.nbytes, kv.nbytes // 2 * caches[0].itemsize, expected)


def cache_write_fp8(new: Arrays, rows: int, width: int) -> Work | None:
    return cache_write(new, rows, width, dtype="fp8")


@by_heads
def qk_norm_rope(new: Arrays, rows: int, heads: int, size: int) -> Work:
    k_heads, positions, table = (
        max(heads // 6, 1),
        new.of(np.arange(rows) % CONTEXT),
        _table(new, size),
    )
    q_heads = max(heads - 2 * k_heads, 1)
    qkv, weight = new.normal(rows, q_heads + 2 * k_heads, size), new.normal(size)
    q, cache = qkv[:, :q_heads], _caches(new, rows, k_heads, size, "bf16")

    def expected(torch: Any) -> Any:
        normed = torch.nn.functional.rms_norm(q.float(), [size], weight.float(), 1e-6)
        return _rotated(torch, normed, table[positions])

    arguments = qkv, q_heads, k_heads, k_heads, size, 1e-6, weight, weight, table, True, positions
    call = _returning(q, ops.fused_qk_norm_rope, *arguments, *cache)
    written = qkv.nbytes + qkv[:, :k_heads].nbytes
    return Work(call, qkv.nbytes + 2 * positions.nbytes, written, expected)


@by_heads
def merge_states(new: Arrays, rows: int, heads: int, size: int) -> Work:
    out, a, b = (new.normal(rows, heads, size) for _ in range(3))
    lse, lse_a, lse_b = (new.normal(heads, rows, dtype="fp32") for _ in range(3))

    def expected(torch: Any) -> Any:
        return torch.lerp(a.float(), b.float(), (lse_b - lse_a).sigmoid().T[..., None])

    call = _returning(out, ops.merge_attn_states, out, a, lse_a, b, lse_b, lse)
    return Work(call, 2 * (out.nbytes + lse.nbytes), out.nbytes + lse.nbytes, expected)


CASES = [
    rotary, rotary_interleaved, apply_rotary, cache_write, cache_write_fp8, qk_norm_rope,
    merge_states,
]  # fmt: skip
