"""Quantising."""

from __future__ import annotations

from typing import Any

import numpy as np

import rocke_family_norm as norm
from memory_bound import Arrays, Work


def _amax(x: Any, group: int) -> Any:
    return x.float().abs().unflatten(1, (-1, group)).amax(2)


def fp8_static(new: Arrays, rows: int, width: int) -> Work:
    x, scale = new.normal(rows, width), new.of(np.float32([1 / 32]))
    return Work(
        lambda **more: norm.scaled_fp8_quant(x, scale, **more)[0], x.nbytes, rows * width,
        lambda torch: x.float() / scale,
    )  # fmt: skip


def fp8_by_tensor(new: Arrays, rows: int, width: int) -> Work:
    """No code is known until all of the input has been read, so that is read twice."""
    x = new.normal(rows, width)
    return Work(
        lambda **more: norm.scaled_fp8_quant(x, **more)[0], 2 * x.nbytes, rows * width,
        lambda torch: x.float() * 448 / x.float().abs().max(),
    )  # fmt: skip


def fp8_by_token(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return Work(
        lambda **more: norm.scaled_fp8_quant(x, use_per_token_if_dynamic=True, **more)[0],
        x.nbytes, rows * (width + 4), lambda torch: x * (448 / _amax(x, width)),
    )  # fmt: skip


def int8_by_token(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return Work(
        lambda **more: norm.scaled_int8_quant(x, **more)[0], x.nbytes, rows * (width + 4),
        lambda torch: x * (127 / _amax(x, width)),
    )  # fmt: skip


def fp8_by_group(new: Arrays, rows: int, width: int) -> Work | None:
    if width % 128:
        return None
    x = new.normal(rows, width)
    return Work(
        lambda **more: norm.per_token_group_quant_fp8(x, 128, **more)[0], x.nbytes,
        rows * (width + width // 32),
        lambda torch: x * (448 / _amax(x, 128)).repeat_interleave(128, 1),
    )  # fmt: skip


def fp8_by_block(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)

    def expected(torch: Any) -> Any:
        return torch.nn.functional.max_pool2d(x.float().abs()[None], 128, ceil_mode=True)[0] / 448

    return Work(
        lambda **more: norm.per_block_cast_to_fp8(x, **more)[1], x.nbytes, rows * width, expected
    )


def _mx(new: Arrays, rows: int, width: int, dtype: str, bits: int, top: int) -> Work | None:
    if width % 32:
        return None
    x = new.normal(rows, width)
    return Work(
        lambda **more: norm.mx_quantize(x, dtype, **more)[1], x.nbytes,
        rows * (width * bits // 8 + width // 32),
        lambda torch: _amax(x, 32).log2().floor().exp2() / top,
    )  # fmt: skip


def mxfp8(new: Arrays, rows: int, width: int) -> Work | None:
    return _mx(new, rows, width, "fp8", bits=8, top=256)


def mxfp4(new: Arrays, rows: int, width: int) -> Work | None:
    return _mx(new, rows, width, "fp4", bits=4, top=4)


CASES = [
    fp8_static,
    fp8_by_tensor,
    fp8_by_token,
    int8_by_token,
    fp8_by_group,
    fp8_by_block,
    mxfp8,
    mxfp4,
]
