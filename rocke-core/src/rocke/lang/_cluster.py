"""Clusters: consecutive workgroups along x that run at once, and can read each other's memory."""

from __future__ import annotations

from rocke.ir import i32
from rocke.lang._functions import barrier
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import Value, compute, const, emit


def cluster_rank() -> Value:
    """The workgroup's place in its cluster, which is 0 in a kernel with no clusters."""
    return compute("cluster_rank") if tracer().cluster > 1 else const(0, i32)


def cluster_barrier() -> None:
    """Wait for every thread of the cluster, and for its loads and stores."""
    active = tracer()
    if active.cluster == 1:
        barrier()
    else:
        _require_every_thread()
        emit("cluster_barrier")


def exchange_signal() -> Value:
    """The mbarrier of all the kernel's exchanges, which its first instructions set up."""
    _require_every_thread()
    active = tracer()
    if not active.exchange_signal:
        blocks, active.blocks = active.blocks, [[]]
        signal = compute("shared_alloc", bytes=8, align=8)
        emit("exchange_init", signal, waves=active.threads // active.target.wave_size)
        blocks[0][:0], active.blocks = active.blocks[0], blocks
        active.exchange_signal = signal.ssa
    return Value(active.exchange_signal)


def _require_every_thread() -> None:
    if (active := tracer()).team != active.threads:
        fail(
            f"a cluster's barrier needs all {active.threads} threads of each workgroup, but only "
            f"{active.team} run here; use reduce_across_workgroups, which a team can"
        )
