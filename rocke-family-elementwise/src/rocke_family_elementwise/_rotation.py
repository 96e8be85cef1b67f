"""A rotation by a table of angles: its part of a signature, and its reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke.expr import Condition
from rocke.family import Constant, DType, Flag, In, Size
from rocke.rows import FLOATS
from rocke_family_elementwise._heads import (
    INDICES,
    Heads,
)


class Rotation(Heads):
    """The base of a signature that rotates heads by the angles in a table."""

    rotary_dim = Constant(Heads.head_size, at_least=2, option=False, help="The columns that rotate")
    max_position = Size(8192)
    is_neox = Flag(True, help="Pair i with i + rotary_dim / 2, or else 2i with 2i + 1")
    table_dtype = DType(FLOATS, Heads.dtype, help="Of cos_sin_cache")
    positions_dtype = DType(INDICES)
    has_pairs = Condition(
        (rotary_dim % 2 == 0) & (rotary_dim <= Heads.head_size),
        "cos_sin_cache has {rotary_dim} columns; it needs an even count, up to {head_size}",
    )
    cos_sin_cache = In("max_position rotary_dim", dtype=table_dtype)


def rotated_reference(x: Any, positions: Any, table: Any, is_neox: bool, offset: int = 0) -> Any:
    """The rotation in NumPy, as a product of complex numbers."""
    size, half, x = table.shape[1], table.shape[1] // 2, x.copy()
    is_known = (positions >= 0) & (positions < len(table))
    rows = np.pad(table, [(0, 1), (0, 0)])[np.where(is_known, positions, -1), None]
    first, second = offset + (
        np.r_[:size].reshape(2, -1) if is_neox else np.r_[:size].reshape(-1, 2).T
    )
    turned = (x[..., first] + 1j * x[..., second]) * (rows[..., :half] + 1j * rows[..., half:])
    x[..., first], x[..., second] = turned.real, turned.imag
    return x
