"""Embedding, transposes and permutations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import rocke_family_elementwise as family
from memory_bound import Arrays, Work


def embedding(new: Arrays, rows: int, width: int) -> Work:
    """Each row of the table is taken once, so the cache holds none."""
    weight, indices = new.normal(rows, width), new.of(np.random.default_rng(0).permutation(rows))
    return Work(
        lambda **more: family.embedding(indices, weight, **more),
        weight.nbytes + indices.nbytes, weight.nbytes, lambda torch: weight[indices],
    )  # fmt: skip


def permuting(x: Any, *dims: int) -> Work:
    return Work(
        lambda **more: family.permute(x, dims, **more), x.nbytes, x.nbytes,
        lambda torch: x.permute(dims).contiguous(),
    )  # fmt: skip


def _rounded(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def transpose(new: Arrays, rows: int, width: int) -> Work:
    return permuting(new.normal(_rounded(rows, 64), width), 1, 0)


def transpose_fp32(new: Arrays, rows: int, width: int) -> Work:
    return permuting(new.normal(_rounded(rows / 2, 32), width, dtype="fp32"), 1, 0)


def split_heads(new: Arrays, rows: int, width: int) -> Work | None:
    """[B, S, H, D] to [B, H, S, D], where the width is H·D."""
    if width % 64:
        return None
    return permuting(new.normal(2, _rounded(rows / 2, 1), width // 64, 64), 0, 2, 1, 3)


def channels_last(new: Arrays, rows: int, width: int) -> Work:
    """NCHW to NHWC with 64 channels, where the width is H·W."""
    return permuting(new.normal(_rounded(rows / 64, 1), 64, width), 0, 2, 1)


def channels_first(new: Arrays, rows: int, width: int) -> Work:
    return permuting(new.normal(_rounded(rows / 64, 1), width, 64), 0, 2, 1)


def interleave_3_channels(new: Arrays, rows: int, width: int) -> Work:
    return permuting(new.normal(_rounded(rows / 3, 1), 3, width), 0, 2, 1)


def separate_3_channels(new: Arrays, rows: int, width: int) -> Work:
    return permuting(new.normal(_rounded(rows / 3, 1), width, 3), 0, 2, 1)


CASES = [
    embedding, transpose, transpose_fp32, split_heads, channels_last, channels_first,
    interleave_3_channels, separate_3_channels,
]  # fmt: skip
