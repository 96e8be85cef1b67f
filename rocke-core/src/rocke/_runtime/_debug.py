"""Launches a kernel that prints, asserts or watches: supplies its debug buffer, and reads it."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Sequence

import numpy as np

from rocke._debug_sites import HEADER, read_sites
from rocke._errors import ArgumentError, DeviceAssertionError, LaunchError
from rocke._runtime._devices import current_emulation
from rocke._runtime._visits import Visit, visits
from rocke.plugin import Device

_DEFAULT_BYTES = 64 << 20
_FAILURES_OF_A_THREAD = 64
"""A thread records a failure only if no lower workgroup's has, so it has room for enough."""

_log = logging.getLogger("rocke")


def _limit() -> int:
    text = os.environ.get("ROCKE_DEBUG_BYTES", "").strip() or str(_DEFAULT_BYTES)
    if not text.isdecimal() or int(text) >= 2**48:
        raise ArgumentError(f"ROCKE_DEBUG_BYTES is {text!r}; it must be a count of bytes")
    return int(text)


class DebugLaunch:
    """A function that launches on a stream, waits, and reports what the kernel recorded.

    `prepare` takes the buffer's address, and gives the function that queues the kernel.
    """

    def __init__(
        self,
        name: str,
        description: str,
        grid: Sequence[int],
        threads: int,
        device: Device,
        prepare: Callable[[int], Callable[[int], None]],
    ) -> None:
        self._name, self._sites = name, read_sites(description)
        self._grid, self._threads, self._device, self._prepare = grid, threads, device, prepare

    def __call__(self, stream: int) -> None:
        device, emulation = self._device, current_emulation()
        header = np.zeros(1, HEADER)
        header["grid_x"], header["grid_y"], header["is_watching"] = *self._grid[:2], bool(emulation)
        lowest = np.full(self._threads, np.iinfo(np.int64).max)
        size = HEADER.itemsize + lowest.nbytes
        failure = self._largest("assert")
        other = self._largest("print", "watch") if emulation else self._largest("print")
        for area, room, last in (
            ("failures", failure * self._threads * _FAILURES_OF_A_THREAD, 0),
            ("records", -(-_limit() // 8) * 8 if other else 0, other),
        ):
            header[f"{area}_next"], header[f"{area}_end"] = size, size + room
            size += room + (last or failure)
        initial = np.frombuffer(header.tobytes() + lowest.tobytes(), np.uint8)

        with device.activate():
            if getattr(device, "is_capturing", lambda _: False)(stream):
                raise LaunchError(
                    f"{self._sites[0].location}: {self._name} prints, asserts or watches, so the "
                    "host must wait for it, which a graph cannot; launch it outside the capture, "
                    "or remove that call"
                )
            with device.allocate(size) as address:
                device.upload(address, initial.ctypes.data, initial.size)
                try:
                    self._prepare(address)(stream)
                    device.synchronize(stream)
                except LaunchError:
                    # What led up to a fault helps most, if the device can still be read.
                    with contextlib.suppress(LaunchError):
                        self._report(address, header[0])
                    raise
                self._report(address, header[0])

    def _largest(self, *kinds: str) -> int:
        return max((p.record.itemsize for p in self._sites if p.kind in kinds), default=0)

    def _report(self, address: int, before: np.void) -> None:
        after = np.zeros(1, HEADER)
        self._device.download(after.ctypes.data, address, after.nbytes)

        def read(area: str, *kinds: str) -> list[Visit]:
            start, stop = int(before[f"{area}_next"]), int(after[0][f"{area}_next"])
            if (end := min(stop, int(before[f"{area}_end"]))) <= start:
                return []
            data = np.empty(min(stop, end + self._largest(*kinds)) - start, np.uint8)
            self._device.download(data.ctypes.data, address + start, data.size)
            return visits(self._sites, data, end - start, self._threads)

        emulation = current_emulation()
        for visit in read("records", "print", "watch" if emulation else "print"):
            if visit.site.kind == "print":
                print(f"[{self._workgroup(visit)}]", visit.line())
            elif emulation:
                name, number = visit.site.items
                by_workgroup = emulation.tiles.setdefault(str(name), {})
                by_workgroup.setdefault(visit.workgroup, []).append(visit.array(int(number)))
        if dropped := int(after[0]["records_dropped"]):
            _log.warning(
                "rocke: %s filled its debug buffer of %d bytes, and %d records of single threads "
                "were dropped; show less, or raise ROCKE_DEBUG_BYTES",
                *(self._name, _limit(), dropped),
            )
        for visit in read("failures", "assert")[:1]:
            place, message = visit.failure()
            raise DeviceAssertionError(
                f"{visit.site.location}: assertion failed in {self._name}, "
                f"{self._workgroup(visit)}, {place}{message and ': '}{message}"
            )

    def _workgroup(self, visit: Visit) -> str:
        across, down, deep = self._grid
        z, y, x = np.unravel_index(visit.workgroup, (deep, down, across))
        place = f" ({x}, {y}, {z})" if down * deep > 1 else ""
        return f"workgroup {visit.workgroup}{place}"
