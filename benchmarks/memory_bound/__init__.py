"""The cases of `gpu_memory_bound.py` and `amd_memory_bound.py`, a module for each kind of kernel.

A module lists its `CASES`. Each is a function of an `Arrays`, a count of rows and their width.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

WIDTHS = 128, 768, 2880, 4096, 7168, 16384, 32000, 131072


class Work(NamedTuple):
    """One call.

    Attributes:
        call: Makes it, with any keywords such as `arch`, and gives one of its results.
        read, written: The bytes that it must move, not counting what all the rows share.
        expected: From the module torch, that result in fp32. It is asked for before any call.
        kept: The bytes of sums that stay on the chip beside a row.
        shared: The inputs that a row's heads all read, as all rows do a weight.
    """

    call: Callable[..., Any]
    read: int
    written: int
    expected: Callable[[Any], Any]
    kept: int = 0
    shared: Sequence[Any] = ()


class Arrays(Protocol):
    """Makes torch tensors on a GPU, or NumPy arrays."""

    def normal(self, *shape: int, dtype: str = "bf16") -> Any: ...

    def of(self, values: Any) -> Any:
        """From a NumPy array."""


Case = Callable[[Arrays, int, int], Work | None]
"""It gives None for a width that the operator cannot have."""


def cases(names: Sequence[str] = ()) -> list[Case]:
    """All of them, or those of these names and in modules of these names."""
    found = pkgutil.iter_modules(__path__)
    modules = {x.name: importlib.import_module(f"{__name__}.{x.name}") for x in found}
    every = [(name, case) for name, module in modules.items() for case in module.CASES]
    if unknown := set(names) - modules.keys() - {case.__name__ for _, case in every}:
        raise SystemExit(f"there is no case {min(unknown)}")
    return [case for name, case in every if not names or {name, case.__name__} & set(names)]
