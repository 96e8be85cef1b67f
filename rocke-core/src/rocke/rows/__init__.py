"""Kernels that work along rows of any length, in `rocke.dsl`.

    rows = Rows(config)
    for row, col in rows:
        values = x[row, col].to(f32)
        y[row, col] = values * rsqrt(rows.mean(values * values) + eps)

`docs/rows.md` is its manual.
"""

from rocke.rows._quantised import CODES, FLOATS, QuantisedRows, quantised_reference, store_quantised
from rocke.rows._rows import Rows
from rocke.rows._tiling import RowTiling

__all__ = [
    "CODES",
    "FLOATS",
    "QuantisedRows",
    "RowTiling",
    "Rows",
    "quantised_reference",
    "store_quantised",
]
