"""The tile scheduler: which work tiles a workgroup takes, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from rocke.lang import Value, afresh, block_id, branch, ceil_div, loop, maximum, where
from rocke_family_attention._kernels._parameters import Parameters


class _Rows(Protocol):
    """A work tile starts at `first_row` of a sequence's `count` rows. The grid spans `stride`."""

    first_row: Value
    stride: Value
    count: Value


_Coordinates = TypeVar("_Coordinates", bound=_Rows)
_Carried = TypeVar("_Carried")


def schedule(
    parameters: Parameters,
    work_tiles: Value,
    locate: Callable[[Value], _Coordinates],
    body: Callable[[_Coordinates, Value, _Carried], _Carried],
    carried: _Carried,
    *,
    persistent: bool,
) -> None:
    """Runs `body` on the coordinates and the first row of each of this workgroup's work tiles.

    The grid spans `max_seqlen_q` or `max_seqlen_k` rows of each sequence. A packed one may be
    shorter, and then has no such row; or longer, and then its workgroups stride over the rest.
    Each of the argument `workgroups` persistent ones takes its work tiles in pairs.
    """

    def run(number: Value, carried: _Carried) -> _Carried:
        at = locate(number)
        if "cu_seqlens_q" not in parameters:
            return body(at, at.first_row, carried)

        def at_row(row: Value, carried: _Carried) -> _Carried:
            with afresh():
                return body(at, row, carried)

        return loop(at.count, at_row, carried, start=at.first_row, step=at.stride)

    def run_if_any(number: Value, carried: _Carried) -> _Carried:
        return branch(number < work_tiles, lambda: run(number, carried), lambda: carried)

    if not persistent:
        run_if_any(block_id(), carried)
        return
    workgroups = parameters.fact("workgroups")

    def in_pairs(turn: Value, carried: _Carried) -> _Carried:
        return run_if_any((turn & -2) * workgroups + 2 * block_id() + (turn & 1), carried)

    pairs = ceil_div(work_tiles - 2 * block_id(), 2 * maximum(workgroups, 1))
    loop(where(block_id() < workgroups, 2 * pairs, 0), in_pairs, carried)


def long_then_short(tile: Value, tiles: Value) -> Value:
    """Under a causal mask, this order gives every pair of work tiles the same work."""
    return where(tile & 1 == 0, tile >> 1, tiles - 1 - (tile >> 1))
