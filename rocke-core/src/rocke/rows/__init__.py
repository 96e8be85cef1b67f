"""Kernels that work along rows of any length, in `rocke.dsl`.

    rows = Rows(config)
    for row, col in rows:
        values = x[row, col].to(f32)
        y[row, col] = values * rsqrt(rows.mean(values * values) + eps)

`docs/rows.md` is its manual.
"""

from rocke.rows._quantised import (
    CODES,
    FLOATS,
    QuantisedRows,
    codes_of,
    limit_of,
    native_fp8,
    positive,
    quantised_reference,
    quotient,
    scale_of,
    store_quantised,
)
from rocke.rows._rows import Rows
from rocke.rows._tiling import RowTiling, vector_of

__all__ = [
    "CODES",
    "FLOATS",
    "QuantisedRows",
    "RowTiling",
    "Rows",
    "codes_of",
    "limit_of",
    "native_fp8",
    "positive",
    "quantised_reference",
    "quotient",
    "scale_of",
    "store_quantised",
    "vector_of",
]
