"""The engine's own functions. The extension module is loaded when one is first called."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rocke
from rocke.target import Target


class EngineError(rocke.RockeError, RuntimeError):
    """The engine refuses a kernel, a spec or a target pack."""


@functools.cache
def native() -> Any:
    try:
        return importlib.import_module("rocke_engine._native")
    except ImportError as error:
        raise rocke.UnsupportedError(f"the C++ engine does not load: {error}") from None


@contextlib.contextmanager
def refusing_with(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise kind(error.args[-1]) from None


def encoded(text: str | bytes) -> bytes:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


@functools.lru_cache(maxsize=32)
def _target(pack: str) -> Any:
    return native().Target(encoded(pack))


def lower(ir: str | bytes, pack: str, flavor: str | None, lines: bool) -> str:
    target, kernel = _target(pack), native().Kernel(encoded(ir))
    kernel.optimize(target)
    return str(kernel.lower(target, flavor, lines))


def build_id() -> str:
    """The hash of the sources that this engine was built from."""
    return str(native().build_id())


def version() -> str:
    return str(native().version())


def source_id(folder: str | os.PathLike[str]) -> str:
    """The build id that the sources in a `cpp` folder would have now."""
    root, patterns = Path(folder), ("include/**/*.h", "src/**/*.[ch]pp", "src/**/*.in")
    names = sorted(
        path.relative_to(root).as_posix() for each in patterns for path in root.glob(each)
    )
    lines = (f"{hashlib.sha256((root / name).read_bytes()).hexdigest()} {name}\n" for name in names)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def lower_serialized_ir(
    ir: str | bytes,
    arch: str | Target = "gfx950",
    *,
    flavor: str | None = None,
    lines: bool = False,
) -> str:
    """Verify, optimise and lower what `rocke.serialize_for_engine` gives.

    The flavor is by default that of the compiler in use. `lines` adds a line table.
    """
    target = rocke.get_target(arch)
    flavor = flavor or rocke.default_flavor(target)
    with refusing_with(EngineError):
        return lower(ir, target.pack(), flavor, lines)


def verify_serialized_ir(ir: str | bytes, arch: str | Target = "gfx950") -> list[str]:
    """The kernel's faults, up to 100."""
    with refusing_with(EngineError):
        return list(native().Kernel(encoded(ir)).verify(_target(rocke.get_target(arch).pack())))
