"""The compile cache: one checksummed file for each entry, replaced atomically.

It has two kinds of entry: a spec's lowered kernels, and the binary for some LLVM IR. So a hit runs
neither the family's code nor LLVM, and an edit that leaves a kernel as it was costs only a trace.

It needs no lock. Processes that race write the same bytes, a killed one leaves at most a
temporary file, and an entry that cannot be read or written only costs a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

import platformdirs

_MAGIC = b"rocke.cache 1\n"
_HEADER = len(_MAGIC) + hashlib.sha256().digest_size

_log = logging.getLogger("rocke")


def cache_dir() -> Path:
    chosen = os.environ.get("ROCKE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("rocke")


def load(key: str) -> bytes | None:
    """What was stored under that key, if it is whole."""
    path = _path(key)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(path, entry[_HEADER:]):
            return entry[_HEADER:]
    return None


def store(key: str, value: bytes) -> None:
    path = _path(key)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_entry(path, value))
        temporary.replace(path)
    except OSError as error:
        _log.info("the kernel was not cached: %s", error)
        with contextlib.suppress(OSError):
            temporary.unlink()


def _path(key: str) -> Path:
    return cache_dir() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def _entry(path: Path, value: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(path.name.encode() + value).digest() + value
