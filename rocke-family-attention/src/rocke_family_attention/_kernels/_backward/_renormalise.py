"""Which jobs of the tiled kernels take a peak off their scores. `_terms` says why any does.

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
from rocke_family_attention._kernels._backward._equations import NO_PEAK, is_vast
from rocke_family_attention._kernels._backward._work_tile import Job
from rocke_family_attention._spec._backward_traits import Design

_AT_ONCE = 8
"""The peaks that a lane loads before it waits for any."""


def renormalising_steps(design: Design, job: Job) -> Value:
    """A job for dq that holds a vast lse walks twice, first to renormalise all of its rows.

    These are the steps of that first walk: all of the job's, or none.
    """
    lse, last = job.sequence.lse().select(h=job.head()), job.sequence.queries - 1
    found = const(False, i1)
    for row in range(0, design.rows, current_target().wave_size):
        i = minimum(job.first_row + minimum(row + lane_id(), design.rows - 1), last)
        found |= is_vast(load(lse.locate({"q": i})[0], f32))
    return uniform(where(any_lane(found), job.steps, 0))


def meets_peaks(design: Design, job: Job) -> Value:
    """Whether a job that holds keys meets a renormalised query.

    Of the rows of one job for dq, all are renormalised or none is, so the first tells.
    """
    first = job.start & -design.dq_rows

    def has_peak(number: Value) -> Value:
        tile, member = divmod_unsigned(number, job.heads)
        peaks = _statistics.part(job.sequence, job.head() + member, "peak")
        return load(peaks.locate({"q": first + tile * design.dq_rows})[0], f32) != NO_PEAK

    tiles = where(job.end > job.start, ceil_div(job.end - first, design.dq_rows), 0)
    return _any(tiles * job.heads, has_peak)


def _any(count: Value, test: Callable[[Value], Value]) -> Value:
    """Whether `test` holds for any number below `count`. The lanes share the numbers."""

    def step(first: Value, found: Value) -> Value:
        numbers = (minimum(first + n * lanes + lane_id(), count - 1) for n in range(_AT_ONCE))
        return found | any_lane(functools.reduce(operator.or_, map(test, numbers)))

    lanes = current_target().wave_size
    return loop(count, step, const(False, i1), step=lanes * _AT_ONCE)
