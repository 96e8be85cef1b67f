"""What a launch gives back: counters, or a fault."""

from __future__ import annotations

from dataclasses import dataclass

from rocke import LaunchError


class KernelFault(LaunchError):
    """A code object could not be loaded, or its kernel went wrong.

    `kind` names the fault, as "missing_wait", "lds_race" or "global_out_of_bounds" do.
    """

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[type[KernelFault], tuple[str, str]]:
        return type(self), (str(self), self.kind)


@dataclass(frozen=True, kw_only=True)
class Counters:
    """What was emulated. An instruction counts once for each wave that executes it.

    `lds_bank_conflicts` is in extra LDS cycles, and is counted only while checking.
    The fields are in the order of `rocke_emulator_counters` in the C header.
    """

    workgroups: int
    waves: int
    salu: int
    valu: int
    mfma: int
    smem: int
    vmem: int
    lds: int
    branch: int
    wait: int
    barrier: int
    global_bytes_read: int
    global_bytes_written: int
    lds_bytes_read: int
    lds_bytes_written: int
    lds_bank_conflicts: int

    @property
    def instructions(self) -> int:
        """The instructions of every kind."""
        compute = self.salu + self.valu + self.mfma
        memory = self.smem + self.vmem + self.lds
        return compute + memory + self.branch + self.wait + self.barrier
