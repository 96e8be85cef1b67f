"""The tile scheduler: which tiles of rows a workgroup takes, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from rocke.lang import Value, afresh, block_id, branch, ceil_div, loop, maximum, where
from rocke_family_attention._kernels._parameters import Parameters

_Carried = TypeVar("_Carried")
_Body = Callable[[Value, _Carried], _Carried]


def each_job(
    parameters: Parameters,
    jobs: Value,
    body: _Body[_Carried],
    carried: _Carried,
    *,
    persistent: bool,
) -> None:
    """Runs this workgroup's jobs. Each of the argument `workgroups` persistent ones takes pairs."""

    def run(job: Value, carried: _Carried) -> _Carried:
        return branch(job < jobs, lambda: body(job, carried), lambda: carried)

    if not persistent:
        run(block_id(), carried)
        return
    workgroups = parameters.fact("workgroups")

    def in_pairs(turn: Value, carried: _Carried) -> _Carried:
        return run((turn & -2) * workgroups + 2 * block_id() + (turn & 1), carried)

    pairs = ceil_div(jobs - 2 * block_id(), 2 * maximum(workgroups, 1))
    loop(where(block_id() < workgroups, 2 * pairs, 0), in_pairs, carried)


def long_then_short(tile: Value, tiles: Value) -> Value:
    """Under a causal mask, this order gives every pair of jobs the same work."""
    return where(tile & 1 == 0, tile >> 1, tiles - 1 - (tile >> 1))


def each_turn(
    first: Value,
    stride: Value,
    count: Value,
    body: _Body[_Carried],
    carried: _Carried,
    *,
    is_packed: bool,
) -> _Carried:
    """Runs `body` at row `first`, of a sequence that has `count` rows.

    The grid spans `stride` rows of each sequence, by `max_seqlen_q` or `max_seqlen_k`. A packed one
    may be shorter, and then has no such row; or longer, and then takes further turns.
    """
    if not is_packed:
        return body(first, carried)

    def turn(row: Value, carried: _Carried) -> _Carried:
        with afresh():
            return body(row, carried)

    return loop(count, turn, carried, start=first, step=stride)
