"""The host's side of a reduction across workgroups: its workspace, and the launch that readies it.

The counters are cleared in every call, so nothing depends on what the workspace held.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from rocke.expr import Condition, Expr, maximum, minimum
from rocke.ir import KernelDef, global_ptr, i32, i64
from rocke.lang import KernelBuilder, block_id, const, store, thread_id, when
from rocke.plugin import Launch
from rocke.target import Target
from rocke.tile._across import counter_bytes
from rocke.tile._pipeline._stream_k import SHARED_TILES

_THREADS = 256


class ReductionWorkspace(NamedTuple):
    """What a `Program` needs for a reduction across workgroups.

    Attributes:
        launch: It clears the counters, and goes before the kernel that arrives at them.
        bytes: Of workspace. It is a multiple of 16.
    """

    launch: Launch
    bytes: Expr | int


def reduction_workspace(
    target: Target,
    *,
    groups: Expr | int,
    slots: Expr | int = 0,
    slot_bytes: int = 0,
    offset: Expr | int = 0,
    name: str = "clear_counters",
) -> ReductionWorkspace:
    """The host's side of `reduce_across_workgroups`; or with no slots, of counters for `arrive`.

    Args:
        slots: The partial results of all the groups together.
        slot_bytes: Of one partial result, as `partial_bytes` gives them.
        offset: Where this starts in the program's workspace, in bytes. It is a multiple of 16.
        name: Of the launch. In a program, it is the main kernel's name and something more.
    """
    launch = Launch(
        name=name,
        build=functools.partial(_build_clearing, name, target),
        grid=((groups + (_THREADS - 1)) // _THREADS,),
        arguments={"workspace": "workspace", "offset": offset, "groups": groups},
    )
    return ReductionWorkspace(launch, counter_bytes(groups) + slots * slot_bytes)


class StreamK(NamedTuple):
    """What a `Program` needs for a kernel with a `StreamKScheduler`.

    Attributes:
        grid: The workgroups to launch.
        condition: That the steps can be counted in 32 bits.
        launch, bytes: As for a `ReductionWorkspace`.
    """

    grid: Expr
    condition: Condition
    launch: Launch
    bytes: Expr | int


def stream_k(
    target: Target,
    *,
    tiles: Expr | int,
    steps: Expr | int,
    workgroups: int,
    slot_bytes: int = 0,
    offset: Expr | int = 0,
    name: str = "clear_counters",
) -> StreamK:
    """The host's side of a `StreamKScheduler` of so many `workgroups`.

    Args:
        tiles, steps: The tiles of all the results, and the steps of each.
        slot_bytes, offset, name: As for `reduction_workspace`.
    """
    steps, most = maximum(steps, 1), (2**31 - 1) // (2 * workgroups + 2)
    grid = minimum(tiles * minimum(steps, workgroups), workgroups)
    needs = reduction_workspace(
        target,
        groups=workgroups,
        slots=SHARED_TILES * grid,
        slot_bytes=slot_bytes,
        offset=offset,
        name=name,
    )
    fits = Condition(steps <= most, f"a tile has over {most} steps; use longer ones")
    return StreamK(grid, fits, *needs)


def _build_clearing(name: str, target: Target) -> KernelDef:
    with KernelBuilder(name, threads=_THREADS, target=target) as builder:
        counters = builder.parameter("workspace", global_ptr) + builder.parameter("offset", i64)
        group = block_id().to(i64) * _THREADS + thread_id().to(i64)
        is_inside = group < builder.parameter("groups", i64)
        when(is_inside, lambda: store(counters + group * i32.bytes, const(0, i32)))
    return builder.kernel
