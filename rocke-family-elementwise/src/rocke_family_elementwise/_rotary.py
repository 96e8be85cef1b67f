"""Rotary embedding in place, by each token's position in a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile
from rocke.expr import Condition
from rocke.family import Binding, Constant, Flag, In, InOut, Size, family
from rocke_family_elementwise._heads import (
    MOST_HEADS,
    Head,
    Heads,
    HeadTiling,
    bind_heads,
    heads_per_thread,
    tiles_of,
)
from rocke_family_elementwise._rotation import Rotation, rotated_reference


class RotaryRequest(Rotation, arguments="positions query key cos_sin_cache"):
    """Rotary embedding of queries and keys, in place."""

    q_heads = Size(at_most=MOST_HEADS)
    k_heads = Size(0, at_most=MOST_HEADS)
    rope_dim_offset = Constant(0, at_least=0, help="The first column that rotates")
    inverse = Flag(False, help="Rotate the other way")
    positions = In("*tokens", dtype=Rotation.positions_dtype, vectors=False)
    query = InOut("tokens q_heads head_size", dtype=Heads.dtype)
    key = InOut("tokens k_heads head_size", dtype=Heads.dtype, optional=True)
    group = heads_per_thread(q_heads, Rotation.rotary_dim, Rotation.rotary_dim)
    head_tiles = tiles_of(group, q_heads, k_heads)
    is_inside = Condition(
        rope_dim_offset + Rotation.rotary_dim <= Heads.head_size,
        "{rotary_dim} columns from the rope_dim_offset {rope_dim_offset} pass a head's {head_size}",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        if "head_size" not in call.fields:
            raise ArgumentError("pass head_size, since the heads may be flattened")
        lead = call.place("positions").shape
        bind_heads(call, "query", "q_heads", lead)
        if "key" in call.given:
            bind_heads(call, "key", "k_heads", lead)


rotary = family("rotary", RotaryRequest, HeadTiling, is_pure=True)


@rotary.kernel
def kernel(
    positions: Tensor, query: Tensor, key: Tensor | None, cos_sin_cache: Tensor, q_heads: Tile,
    k_heads: Tile, rotary_dim: int, rope_dim_offset: int, is_neox: bool, inverse: bool,
    group: int, config: HeadTiling,
) -> None:  # fmt: skip
    head = Head(config, query.dtype, rotary_dim, rotary_dim, is_neox, rope_dim_offset, group)
    first_token, tile = head.grid("head_tiles")

    def rotate(x: Tensor, tile: Tile, heads: Tile) -> None:
        at = head.locate(first_token, tile, heads)
        position, pieces = positions[at[0]], head.load(x, *at)
        cos, sin = head.angles(cos_sin_cache, position)
        sin = -sin if inverse else sin
        head.store(x, at, head.rotated(pieces, (cos, cos), (sin, sin)))

    if tile < (q_tiles := head.tiles(q_heads)):
        rotate(query, tile, q_heads)
    elif key:
        rotate(key, tile - q_tiles, k_heads)


@rotary.candidate
def by_heads(problem: type[RotaryRequest], target: Any) -> HeadTiling:
    """Takes tiles of whole heads."""
    return HeadTiling.usual(problem.head_size)


@rotary.reference(
    cases=[
        RotaryRequest(
            tokens=5, q_heads=3, head_size=11, rotary_dim=6, rope_dim_offset=3, is_neox=False,
            inverse=True, table_dtype="fp32", positions_dtype="int32", max_position=7,
        ),
        RotaryRequest(tokens=19, q_heads=4, k_heads=1, head_size=128, dtype="bf16", inputs="key"),
    ]
)  # fmt: skip
def reference(
    positions: Any, query: Any, key: Any, cos_sin_cache: Any, is_neox: bool, inverse: bool,
    rope_dim_offset: int, rotary_dim: int,
) -> Any:  # fmt: skip
    table = cos_sin_cache * np.repeat([1, -1 if inverse else 1], rotary_dim // 2)
    return tuple(
        x if x is None else rotated_reference(x, positions, table, is_neox, rope_dim_offset)
        for x in (query, key)
    )
