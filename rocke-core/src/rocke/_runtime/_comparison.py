"""Runs a plan, and compares what it did with what is expected."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocke.plugin import Array, Expected


def run_plan(
    plan: Callable[..., Any],
    inputs: Mapping[str, Any],
    expected: Sequence[Expected],
    names: Sequence[str] = (),
) -> tuple[float, float, str | None]:
    """Runs a plan on given inputs, and gives the largest error, its worst share of a
    tolerance, and what was wrong if anything. `names` are those of its results.
    """
    buffers = {name: _buffer(v) for name, v in inputs.items() if isinstance(v, np.ndarray)}
    before = {name: buffer.copy() for name, buffer in buffers.items()}

    returned = plan(**inputs)
    results = returned if isinstance(returned, tuple) else (returned,)
    numbers = [_unpacked(*pair) for pair in zip(results, expected, strict=True)]
    errors = list(map(_compare, numbers, expected))
    error, worst = (max(column) for column in zip(*errors, strict=True))
    failure = None
    if worst > 1:
        at = [share for _, share in errors].index(worst)
        failure = _mismatch(names[at] if names else f"result {at}", numbers[at], expected[at])
    if expected[0].values.size and np.isnan(expected[0].values).all():
        failure = "the reference is all NaN, so it checks nothing; mend the case's inputs"
    return error, worst, failure or _stray_write(buffers, before, results)


def _unpacked(result: Array, expected: Expected) -> Array:
    if expected.pairs is None:
        return result
    pairs: Array = expected.pairs[result.view(np.uint8)]
    return pairs.reshape(*result.shape[:-1], 2 * result.shape[-1])


def _compare(result: Array, expected: Expected) -> tuple[float, float]:
    if result.shape != expected.values.shape:
        return np.inf, np.inf
    error, share = _errors(result, expected)
    return float(error.max(initial=0)), float(share.max(initial=0))


def _mismatch(name: str, result: Array, expected: Expected) -> str:
    if result.shape != expected.values.shape:
        return (
            f"{name} has the shape {result.shape}, but the reference gives {expected.values.shape}"
        )
    shares = _errors(result, expected)[1]
    at, wrong = np.unravel_index(shares.argmax(), shares.shape), np.argwhere(shares > 1)
    has, wanted = (
        str(x[at]) if x.dtype.kind in "biu" else f"{float(x[at]):.7g}"
        for x in (result, expected.values)
    )
    box = ", ".join(f"{min(indices)}:{max(indices) + 1}" for indices in wrong.T)
    text = f"{name}{list(map(int, at))} is {has}, but should be {wanted}"
    text += f", an error of {shares[at]:.3g} times its tolerance" * bool(np.isfinite(shares[at]))
    if len(wrong) > 1:
        text += f"; {len(wrong)} of {result.size} elements are wrong, within [{box}]"
    return text + "; every wrong one is 0, as if never written" * (not result[shares > 1].any())


def _errors(result: Array, expected: Expected) -> tuple[Array, Array]:
    """Each element's error, and that as a share of its tolerance."""
    values = result.astype(np.float64)
    same = (values == expected.values) | (np.isnan(values) & np.isnan(expected.values))
    if result.dtype.kind in "iu" and expected.values.dtype.kind in "iu":  # float64 would round.
        same = result == expected.values
    with np.errstate(all="ignore"):
        if result.itemsize > 1 and np.isinf(values).any():
            farthest = expected.values + np.copysign(expected.tolerance, values)
            same |= np.isinf(values) & (farthest.astype(result.dtype) == result)
        error = np.where(same, 0, np.abs(values - expected.values))
        share = np.where(same, 0, error / expected.tolerance)
    return np.where(np.isnan(error), np.inf, error), np.where(np.isnan(share), np.inf, share)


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
