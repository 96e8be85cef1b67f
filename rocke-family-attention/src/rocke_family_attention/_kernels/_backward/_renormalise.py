"""Which work tiles take a `row_max` off their scores. `_equations` says why any does.

Every wave of a workgroup finds the same answer, with no barrier.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from rocke.ir import f32, i1
from rocke.lang import (
    Value,
    any_lane,
    ceil_div,
    const,
    current_target,
    divmod_unsigned,
    lane_id,
    load,
    loop,
    minimum,
    uniform,
    where,
)
from rocke_family_attention._kernels._backward import _statistics
from rocke_family_attention._kernels._backward._equations import NO_ROW_MAX, is_huge
from rocke_family_attention._kernels._backward._work_tile import WorkTile
from rocke_family_attention._spec._backward_traits import BackwardTraits

_AT_ONCE = 8
"""The maxima that a lane loads before it waits for any."""


def must_renormalise(traits: BackwardTraits, work: WorkTile) -> Value:
    """Whether a work tile for dq holds a huge lse. It then loops twice, first to renormalise."""
    lse, last = work.sequence.lse().select(h=work.head()), work.sequence.queries - 1
    found = const(False, i1)
    for row in range(0, traits.rows, current_target().wave_size):
        i = minimum(work.first_row + minimum(row + lane_id(), traits.rows - 1), last)
        found |= is_huge(load(lse.locate({"q": i})[0], f32))
    return uniform(where(any_lane(found), work.steps, 0)) > 0


def meets_renormalised(traits: BackwardTraits, work: WorkTile) -> Value:
    """Whether a work tile of keys meets a renormalised query.

    Of the rows of one work tile for dq, all are renormalised or none is, so the first tells.
    """
    first = work.start & -traits.dq_rows

    def has_row_max(number: Value) -> Value:
        tile, member = divmod_unsigned(number, work.heads)
        maxima = _statistics.part(work.sequence, work.head() + member, "row_max")
        return load(maxima.locate({"q": first + tile * traits.dq_rows})[0], f32) != NO_ROW_MAX

    tiles = where(work.end > work.start, ceil_div(work.end - first, traits.dq_rows), 0)
    return _any(tiles * work.heads, has_row_max)


def _any(count: Value, test: Callable[[Value], Value]) -> Value:
    """Whether `test` holds for any number below `count`. The lanes share the numbers."""

    def step(first: Value, found: Value) -> Value:
        numbers = (minimum(first + n * lanes + lane_id(), count - 1) for n in range(_AT_ONCE))
        return found | any_lane(functools.reduce(operator.or_, map(test, numbers)))

    lanes = current_target().wave_size
    return loop(count, step, const(False, i1), step=lanes * _AT_ONCE)
