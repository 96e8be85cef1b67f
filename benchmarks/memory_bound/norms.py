"""Norms and softmax."""

from __future__ import annotations

import rocke
from memory_bound import Arrays, Work


def softmax(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return Work(
        lambda **more: rocke.run("softmax", x, **more), x.nbytes, x.nbytes,
        lambda torch: x.float().softmax(-1),
    )  # fmt: skip


CASES = [softmax]
