"""Counts what kernels read and write in each of some arrays."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke_emulator._driver import Driver


class Traffic(ctypes.Structure):
    """What kernels moved in one array. An access is one lane's, or a scalar load."""

    reads: int
    bytes_read: int
    writes: int
    bytes_written: int
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("begin", "end", *__annotations__))


@contextlib.contextmanager
def traffic(*arrays: np.ndarray[Any, Any]) -> Iterator[list[Traffic]]:
    """Gives a `Traffic` for each array, to which this thread's launches in the block add.

    An array stands for all the bytes from its lowest to its highest. Blocks do not nest: an inner
    one ends the outer one's counting.
    """
    for array in (array for array in arrays if not isinstance(array, np.ndarray)):
        raise ArgumentError(f"traffic takes NumPy arrays, not a {type(array).__name__}")
    ranges = (Traffic * len(arrays))(*(Traffic(*np.lib.array_utils.byte_bounds(x)) for x in arrays))
    count = Driver().library.rocke_emulator_count_traffic
    count(ranges, len(ranges))
    try:
        yield list(ranges)
    finally:
        count(None, 0)
