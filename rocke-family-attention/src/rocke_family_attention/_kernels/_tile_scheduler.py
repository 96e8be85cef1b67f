"""The tile scheduler: which work tiles a workgroup takes, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from rocke.lang import Value, afresh, loop, where
from rocke.tile import each_index
from rocke_family_attention._kernels._parameters import Parameters


class _Rows(Protocol):
    """A work tile starts at `first_row` of a sequence's `count` rows. The grid spans `stride`."""

    first_row: Value
    stride: Value
    count: Value


_Coordinates = TypeVar("_Coordinates", bound=_Rows)


def schedule(
    parameters: Parameters,
    work_tiles: Value,
    locate: Callable[[Value], _Coordinates],
    body: Callable[[_Coordinates, Value], None],
    *,
    persistent: bool,
) -> None:
    """Runs `body` on the coordinates and the first row of each of this workgroup's work tiles.

    The grid spans `max_seqlen_q` or `max_seqlen_k` rows of each sequence. A packed one may be
    shorter, and then has no such row; or longer, and then its workgroups stride over the rest.
    Each of the argument `workgroups` persistent ones takes its work tiles in pairs.
    """

    def run(number: Value) -> None:
        def at_row(row: Value, _: None) -> None:
            with afresh():
                body(at, row)

        at = locate(number)
        if "cu_seqlens_q" in parameters:
            loop(at.count, at_row, None, start=at.first_row, step=at.stride)
        else:
            body(at, at.first_row)

    workgroups = parameters.fact("workgroups") if persistent else None
    each_index(run, work_tiles, workgroups=workgroups, in_pairs=True)


def long_then_short(tile: Value, tiles: Value) -> Value:
    """Under a causal mask, this order gives every pair of work tiles the same work."""
    return where(tile & 1 == 0, tile >> 1, tiles - 1 - (tile >> 1))
