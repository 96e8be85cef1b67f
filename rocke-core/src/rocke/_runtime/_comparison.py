"""Runs a plan, and compares what it did with what is expected."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocke.plugin import Array, Expected


def run_plan(
    plan: Callable[..., Any], inputs: Mapping[str, Any], expected: Sequence[Expected]
) -> tuple[float, float, str | None]:
    """Runs a plan on given inputs, and gives the largest error, its worst share of a
    tolerance, and what was wrong if anything.
    """
    buffers = {name: _buffer(v) for name, v in inputs.items() if isinstance(v, np.ndarray)}
    before = {name: buffer.copy() for name, buffer in buffers.items()}

    returned = plan(**inputs)
    results = returned if isinstance(returned, tuple) else (returned,)
    errors = [_compare(*pair) for pair in zip(results, expected, strict=True)]
    error, worst = (max(column) for column in zip(*errors, strict=True))
    failure = f"an error is {worst:.3g} times its tolerance" if worst > 1 else None
    if expected[0].values.size and np.isnan(expected[0].values).all():
        failure = "the reference is all NaN, so it checks nothing; mend the case's inputs"
    return error, worst, failure or _stray_write(buffers, before, results)


def _compare(result: Array, expected: Expected) -> tuple[float, float]:
    if result.shape != expected.values.shape:
        return np.inf, np.inf
    values = result.astype(np.float64)
    same = (values == expected.values) | (np.isnan(values) & np.isnan(expected.values))
    with np.errstate(all="ignore"):
        if result.itemsize > 1 and np.isinf(values).any():
            farthest = expected.values + np.copysign(expected.tolerance, values)
            same |= np.isinf(values) & (farthest.astype(result.dtype) == result)
        error = np.where(same, 0, np.abs(values - expected.values))
        share = np.where(same, 0, error / expected.tolerance)
    error, share = (np.where(np.isnan(x), np.inf, x).max(initial=0) for x in (error, share))
    return float(error), float(share)


def _buffer(array: Array) -> Array:
    """The bytes of the array that owns this one's memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ravel(order="K").view(np.uint8)


def _stray_write(
    buffers: Mapping[str, Array], before: Mapping[str, Array], results: Sequence[Array]
) -> str | None:
    for name, buffer in buffers.items():
        for result in results:
            if np.may_share_memory(result, buffer):
                start = result.ctypes.data - buffer.ctypes.data
                place = np.ndarray(result.shape, result.dtype, before[name], start, result.strides)
                place[...] = result
        if not np.array_equal(buffer, before[name]):
            return f"memory in or around {name} changed, outside the results"
    return None
