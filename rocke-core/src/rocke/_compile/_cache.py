"""The compile cache: one checksummed file for each binary, replaced atomically.

It needs no lock. Processes that race write the same bytes, a killed one leaves at most a
temporary file, and an entry that cannot be read or written only costs a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_MAGIC = b"rocke.cache 1\n"
_HEADER = len(_MAGIC) + hashlib.sha256().digest_size

_log = logging.getLogger("rocke")


def cache_dir() -> Path:
    chosen = os.environ.get("ROCKE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("rocke")


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from an earlier call with the same key if possible."""
    path = cache_dir() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(path, entry[_HEADER:]):
            return entry[_HEADER:]
    binary = make()
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_entry(path, binary))
        temporary.replace(path)
    except OSError as error:
        _log.info("the kernel was not cached: %s", error)
        with contextlib.suppress(OSError):
            temporary.unlink()
    return binary


def _entry(path: Path, binary: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(path.name.encode() + binary).digest() + binary
