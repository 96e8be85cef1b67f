"""Reductions and cross-entropy."""

from __future__ import annotations

from typing import Any

import numpy as np

import rocke_family_norm as norm
from memory_bound import Arrays, Work


def _reduction(name: str, x: Any, dim: int | None) -> Work:
    count = 1 if dim is None else x.shape[dim + 1]
    return Work(
        lambda **more: getattr(norm, name)(x, dim, **more), x.nbytes,
        count * (8 if name == "argmax" else x.itemsize),
        lambda torch: getattr(torch, name)(x.float(), dim),
    )  # fmt: skip


def row_sum(new: Arrays, rows: int, width: int) -> Work:
    return _reduction("sum", new.normal(rows, width), -1)


def row_amax(new: Arrays, rows: int, width: int) -> Work:
    return _reduction("amax", new.normal(rows, width), -1)


def row_argmax(new: Arrays, rows: int, width: int) -> Work:
    return _reduction("argmax", new.normal(rows, width), -1)


def column_sum(new: Arrays, rows: int, width: int) -> Work:
    return _reduction("sum", new.normal(rows, width), 0)


def whole_sum(new: Arrays, rows: int, width: int) -> Work:
    return _reduction("sum", new.normal(rows, width), None)


def _classified(new: Arrays, rows: int, width: int) -> tuple[Any, Any]:
    return new.normal(rows, width), new.of(np.random.default_rng(0).integers(0, width, rows))


def cross_entropy(new: Arrays, rows: int, width: int) -> Work:
    x, target = _classified(new, rows, width)
    return Work(
        lambda **more: norm.cross_entropy(x, target, **more), x.nbytes + target.nbytes, x.itemsize,
        lambda torch: torch.nn.functional.cross_entropy(x.float(), target),
    )  # fmt: skip


def cross_entropy_backward(new: Arrays, rows: int, width: int) -> Work:
    """Any statistics serve: these make the gradient `exp(x)`, less 1 at the target."""
    (x, target), one = _classified(new, rows, width), new.of(np.ones((), np.float32))
    statistics = new.of(np.tile(np.float32([0, 1]), (rows, 1)))

    def expected(torch: Any) -> Any:
        return x.float().exp().scatter_add(1, target[:, None], -one.expand(rows, 1))

    return Work(
        lambda **more: norm.cross_entropy_backward(one, x, target, statistics, one, **more),
        x.nbytes + target.nbytes + statistics.nbytes, x.nbytes, expected,
    )  # fmt: skip


CASES = [
    row_sum,
    row_amax,
    row_argmax,
    column_sum,
    whole_sum,
    cross_entropy,
    cross_entropy_backward,
]
