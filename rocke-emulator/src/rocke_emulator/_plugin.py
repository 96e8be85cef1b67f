"""Registers the emulator with rocKE, which then drives it through its HIP launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator

from rocke import LaunchError
from rocke.plugin import Emulator, hookimpl
from rocke_emulator._driver import TARGETS, Driver

_driver = functools.cache(Driver)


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


@hookimpl
def rocke_emulators() -> list[Emulator]:
    return [
        Emulator(
            name="rocke-emulator",
            api="hip",
            targets=TARGETS,
            library=lambda: str(_driver().path),
            observe=_observe,
        )
    ]
