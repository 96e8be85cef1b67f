"""Embedding: gathers rows of a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, grid
from rocke.expr import minimum, where
from rocke.family import (
    Binding,
    Config,
    DType,
    In,
    Option,
    Out,
    Signature,
    choice,
    family,
    read_integer,
)
from rocke_family_elementwise._moving._words import (
    POWERS,
    TILE_BYTES,
    as_words,
    movable,
    random_bits,
    result_like,
    word_type,
)

_RUN_BYTES = 1024
"""The most that a tile takes of one row, so that a row's last tile wastes little."""


class EmbeddingRequest(Signature):
    """The rows of a table that some indices name, or zeros where there is no such row."""

    dtype = word_type()
    index_dtype = DType(("int64", "int32"), help="Of the indices")
    padding_idx = Option(int)
    input = In(
        "...",
        dtype=index_dtype,
        vectors=False,
        random=lambda random, shape: random.integers(-2, 52, shape),
    )
    weight = In("entries col", dtype=dtype, random=random_bits)
    out = Out("... col", dtype=dtype)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        weight, indices = movable(call, "weight"), call.place("input")
        if len(weight.shape) != 2:
            raise ArgumentError(f"weight has the shape {weight.shape}, but needs two axes")
        if "padding_idx" in call.given:  # Only a gradient depends on it.
            entries = weight.shape[0]
            read_integer("padding_idx", call.given["padding_idx"], -entries, entries - 1)
        out = result_like(call, "weight", (*indices.shape, weight.shape[1]))
        call.given |= {"weight": as_words(weight), "out": as_words(out)}
        call.result("out", out.shape, out.dtype)


class Tiling(Config):
    tile_rows = choice(8, *(n for n in POWERS[:12] if n != 8))
    tile_col = choice(512, *(n for n in POWERS[:12] if n != 512))


embedding = family("embedding", EmbeddingRequest, Tiling, is_pure=True)


@embedding.kernel
def kernel(input: Tensor, weight: Tensor, out: Tensor, tile_rows: int, tile_col: int) -> None:
    row, col = grid(rows=tile_rows, col=tile_col)
    out[row, col] = weight[input[row], col]


@embedding.candidate
def by_width(problem: type[EmbeddingRequest], target: Any) -> Tiling:
    """A tile has as many rows as fill it."""
    itemsize: Any = problem.weight.itemsize
    col: Any = Tiling.tile_col.at_least(minimum(problem.col, _RUN_BYTES // itemsize))
    elements = minimum(
        TILE_BYTES // itemsize, where(problem.col * itemsize % 16 == 0, 2**14, 2**12)
    )
    return Tiling(tile_rows=minimum(elements // col, 2048), tile_col=col)


@embedding.reference(
    cases=[
        EmbeddingRequest(rows=300, entries=50, col=3, dtype="int8", index_dtype="int32"),
        EmbeddingRequest(rows=21, entries=50, col=768, dtype="bf16"),
    ]
)
def reference(input: Any, weight: Any) -> Any:
    is_inside = (input >= 0) & (input < len(weight))
    return np.pad(weight, [(0, 1), (0, 0)])[np.where(is_inside, input, -1)]
