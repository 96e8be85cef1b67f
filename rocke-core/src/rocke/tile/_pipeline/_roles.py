"""Warp specialisation: one more wave, the producer, drives TMA, and the consumers do the math."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import frozen

from rocke.ir import Op, i32
from rocke.lang import branch, cluster_barrier, const, emit, wave_id, when
from rocke.lang._footprint import TOGETHER
from rocke.lang._tracer import tracer
from rocke.target import Target
from rocke.tile._pipeline._partition import partition
from rocke.tile._pipeline._tma import TmaBuffers


@frozen
class Roles:
    """A workgroup of so many threads of `consumers`, and a producer."""

    target: Target
    consumers: int
    producer_registers: int

    @property
    def threads(self) -> int:
        """Where registers change hands, idle waves fill the producer's group."""
        pool, lanes = self.target.register_pool, self.target.wave_size
        is_short = pool and self.consumers > pool.waves * lanes
        return self.consumers + lanes * (pool.waves if pool and is_short else 1)

    def run(self, every: Sequence[TmaBuffers], body: Callable[[], object]) -> None:
        """Traces `body` once, and gives each role its part of it."""
        waves, shares = self.consumers // self.target.wave_size, self._shares()
        of_producer: list[Op] = []

        def initialize() -> None:
            for buffers in every:
                buffers.initialize(waves)
            emit("tensor_copy_fence")

        def consumers() -> None:
            tracer().note(TOGETHER, threads=self.consumers)
            if shares:
                emit("registers_grow", count=shares[0])
            body()
            block = tracer().blocks[-1]
            of_producer[:], block[:] = partition(block, zero)

        def producer() -> None:
            if shares:
                emit("registers_shrink", count=shares[1])
            when(wave_id() == waves, lambda: tracer().blocks[-1].extend(of_producer))

        when(wave_id() == waves, initialize)
        is_multicast = any(len(buffers.peers[0]) > 1 for buffers in every)
        emit("cluster_barrier" if is_multicast else "barrier")
        zero, tracer().team = const(0, i32), self.consumers
        branch(wave_id() < waves, consumers, producer)
        tracer().team = self.threads
        if is_multicast:  # No arrival may go to a workgroup that has left.
            cluster_barrier()

    def _shares(self) -> tuple[int, int] | None:
        """The registers of a consumer's thread and of the producer's, if they change hands."""
        pool, others = self.target.register_pool, self.threads - self.consumers
        if not pool or others == self.target.wave_size:
            return None

        def each(registers: int, threads: int) -> int:
            return min(registers // threads // pool.step * pool.step, pool.most)

        total = each(pool.registers, self.threads) * self.threads
        consumer = each(total - self.producer_registers * others, self.consumers)
        return consumer, each(total - consumer * self.consumers, others)
