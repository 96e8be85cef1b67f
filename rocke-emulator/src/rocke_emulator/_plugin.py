"""Registers the emulator with rocKE, which then drives it through its HIP launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from rocke import LaunchError
from rocke.plugin import Emulator, hookimpl
from rocke.target import MmaAtom
from rocke_emulator._driver import TARGETS, Driver

_driver = functools.cache(Driver)

_SIMDS = 4
_VECTOR_CYCLES = 4
"""Of a wave's vector instruction. A matrix instruction is given a cycle for each of its rows."""
_LDS_BYTES, _GLOBAL_BYTES = 128, 32
"""That a compute unit moves in a cycle."""
_SPILL_SHARE = 0.01
"""Of all the work, for each register. A reload waits for the loads that were meant to overlap."""


@contextlib.contextmanager
def _observe(check: bool | None, counters: Counter[str]) -> Iterator[None]:
    driver = _driver()
    driver.take_fault()
    driver.take_counters()
    was_checking = None if check is None else driver.set_checking(check)
    try:
        yield
    except LaunchError as error:
        # HIP's status code says only that the launch failed.
        raise driver.take_fault() or error from None
    finally:
        counters.update(dataclasses.asdict(driver.take_counters()))
        if was_checking is not None:
            driver.set_checking(was_checking)


def _work(counters: Counter[str], atoms: Sequence[MmaAtom]) -> dict[str, float]:
    """In vector instructions of a compute unit whose SIMDs are all in use. The weights are assumed.

    Nothing is taken to overlap, so a deeper pipeline earns nothing.
    """
    simds = min(_SIMDS, max(1, counters["waves"]))
    rows = max((atom.shape[0] for atom in atoms), default=_VECTOR_CYCLES)
    others = ("salu", "smem", "vmem", "lds", "branch", "wait", "barrier")
    lds = (counters["lds_bytes_read"] + counters["lds_bytes_written"]) / _LDS_BYTES
    memory = (counters["global_bytes_read"] + counters["global_bytes_written"]) / _GLOBAL_BYTES
    parts = {
        "matrix": counters["mfma"] * rows / _VECTOR_CYCLES / simds,
        "other_instructions": sum(counters[kind] for kind in ("valu", *others)) / simds,
        "lds": lds / _VECTOR_CYCLES,
        "bank_conflicts": counters["lds_bank_conflicts"] / _VECTOR_CYCLES,
        "memory": memory / _VECTOR_CYCLES,
    }
    return {**parts, "spilling": sum(parts.values()) * counters["spills"] * _SPILL_SHARE}


@hookimpl
def rocke_emulators() -> list[Emulator]:
    return [
        Emulator(
            name="rocke-emulator",
            api="hip",
            targets=TARGETS,
            library=lambda: str(_driver().path),
            observe=_observe,
            work=_work,
        )
    ]
