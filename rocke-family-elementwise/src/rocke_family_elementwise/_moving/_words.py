"""Elements that are only moved are integers of their size, so one kernel serves every such type."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from rocke import ArgumentError
from rocke.family import Binding, DType
from rocke.plugin import Tensor, scalar_type

WORDS = {2: "int16", 1: "int8", 4: "int32", 8: "int64"}
TILE_BYTES = 16384
"""What a workgroup moves at once. A few of those in flight hide the latency of memory."""
LINE_BYTES = 128
POWERS = tuple(1 << bit for bit in range(16))


def word_type() -> DType:
    """The field for the elements' type. A request may name any type of that size."""
    return DType(
        [*WORDS.values()],
        help="An integer of the elements' size, whatever their type",
        convert=lambda dtype: WORDS[scalar_type(dtype).bytes],
    )


def random_bits(random: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return random.integers(-(2**63), 2**63, shape)


def movable(call: Binding, name: str) -> Tensor:
    """That argument, which must be an array whose elements are words."""
    if not isinstance(array := call.given.get(name), Tensor):
        kind = type(array).__name__
        raise ArgumentError(f"{name} is a {kind}; pass a NumPy array or a device tensor")
    if array.itemsize not in WORDS:
        raise ArgumentError(
            f"{name} is {array.dtype}, of {array.itemsize} bytes; pass elements of 1, 2, 4 or 8"
        )
    return array


def result_like(call: Binding, name: str, shape: tuple[int, ...]) -> Tensor:
    """The call's `out`, or a new array, with that shape and the type of the argument `name`."""
    source = movable(call, name)
    out = movable(call, "out") if "out" in call.given else source.empty(shape, source.dtype)
    if out.dtype != source.dtype:
        raise ArgumentError(f"{name} is {source.dtype} and out is {out.dtype}; use one type")
    if out.shape != shape:
        raise ArgumentError(f"out has the shape {out.shape}, but needs {shape}")
    return out


def as_words(array: Tensor, size: int = 0) -> Tensor:
    """The same strides, with integers of that many bytes, by default of its elements' own."""
    size = size or array.itemsize
    return attrs.evolve(array, dtype=WORDS[size], itemsize=size)
