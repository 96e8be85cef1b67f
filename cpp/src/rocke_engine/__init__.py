"""rocKE's C++ engine, from Python.

For every installed family there are also `<family>_lower_llvm`, `_serialize_ir`, `_verify`,
`_is_valid` and `_kernel_name`. Each takes a spec or a mapping of its fields, and `arch="gfx950"`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rocke_engine._engine import (
    EngineError,
    build_id,
    lower_serialized_ir,
    source_id,
    verify_serialized_ir,
    version,
)
from rocke_engine._families import family_functions

__all__ = [
    "EngineError", "build_id", "lower_serialized_ir", "source_id", "verify_serialized_ir",
    "version",
]  # fmt: skip


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_") or name not in (functions := family_functions()):
        raise AttributeError(f"rocke_engine has no {name!r}; is that family installed?")
    return functions[name]


def __dir__() -> list[str]:
    return [*__all__, *family_functions()]
