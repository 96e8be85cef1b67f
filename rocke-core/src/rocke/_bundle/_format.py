"""A bundle's files: their versions, limits and checksums. The C runtime reads them likewise."""

from __future__ import annotations

import hashlib
import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rocke._errors import BundleError

FORMAT, VERSION, ABI = "rocke.bundle", 2, 1
MANIFEST = "manifest.json"
MAX_FILE_BYTES = 64 * 2**20

_MAX_DEPTH, _MAX_VALUES = 256, 2**22
_PLAIN_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


def checksum(data: object) -> str:
    """Of a JSON value, however its text is laid out."""
    return hashlib.sha256(b"".join(_flattened(data, 0))).hexdigest()


def _flattened(data: object, depth: int) -> Iterator[bytes]:
    if depth > _MAX_DEPTH:
        raise BundleError(f"values nest more than {_MAX_DEPTH} deep")
    match data:
        case str():
            text = data.encode(errors="surrogatepass")
            yield b"s%d:%s" % (len(text), text)
        case None | bool():
            yield b"n" if data is None else b"t" if data else b"f"
        case int():
            yield b"i%d;" % data
        case float():
            yield b"d" + struct.pack(">d", data).hex().encode()
        case dict():
            parts = (part for key in sorted(data) for part in (key, data[key]))
            yield b"{%s}" % b"".join(b for part in parts for b in _flattened(part, depth + 1))
        case list() | tuple():
            yield b"[%s]" % b"".join(b for item in data for b in _flattened(item, depth + 1))
        case _:
            raise BundleError(f"{data!r:.60} cannot be stored in a manifest")


def require_portable(manifest: object) -> None:
    """Python reads numbers, and counts of values, that the C runtime does not."""
    values = [manifest]
    for value in values:
        match value:
            case dict() | list() | tuple():
                values.extend(value.values() if isinstance(value, dict) else value)
            case int() if not -(2**63) <= value < 2**64:
                raise BundleError(f"a rule or a default holds {value}, which has over 64 bits")
            case float() if not math.isfinite(value):
                raise BundleError(f"a rule or a default holds {value}; use a finite number")
    if len(values) > _MAX_VALUES:
        raise BundleError(
            f"the manifest has {len(values)} values; the limit is {_MAX_VALUES}; bundle less"
        )


def entry_for(path: str, data: bytes) -> dict[str, Any]:
    _require_size(path, len(data))
    return {"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _require_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BundleError(f"{name} has {size} bytes; the limit is {MAX_FILE_BYTES}")


def _read(folder: Path, name: str) -> bytes:
    """Not even by a link does a path leave the folder."""
    try:
        root = folder.resolve(strict=True)
        path = (root / name).resolve(strict=True) if _PLAIN_PATH.fullmatch(name) else None
        if not path or not path.is_relative_to(root):
            raise BundleError(f"the path {name!a:.100} could leave the bundle")
        if not path.is_file():
            raise BundleError(f"{name} is not a plain file")
        _require_size(name, path.stat().st_size)
        return path.read_bytes()
    except (OSError, RuntimeError) as error:
        raise BundleError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def read_file(folder: Path, entry: Mapping[str, Any]) -> bytes:
    data = _read(folder, name := entry["path"])
    if len(data) != entry["size"]:
        raise BundleError(f"{name} has {len(data)} bytes, not {entry['size']}")
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise BundleError(f"{name} was altered: its checksum differs")
    return data


def read_manifest(folder: Path) -> dict[str, Any]:
    """Of any version, and unchecked."""
    try:
        manifest = json.loads(_read(folder, MANIFEST).decode("utf-8-sig"))
    except RecursionError:
        raise BundleError(f"values nest more than {_MAX_DEPTH} deep") from None
    except ValueError as error:
        raise BundleError(f"{MANIFEST} is cut short or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise BundleError(f"the format of {MANIFEST} is not {FORMAT!r}")
    return manifest


def require_intact(manifest: Mapping[str, Any]) -> None:
    for key, what, newest in (
        ("version", "it is version", VERSION),
        ("abi", "its ABI version is", ABI),
    ):
        if type(found := manifest[key]) is not int or not 1 <= found <= newest:
            raise BundleError(f"{what} {found!r:.20}, and this rocKE reads {newest}; upgrade it")
    if checksum(manifest["targets"]) != manifest["checksum"]:
        raise BundleError(f"{MANIFEST} was altered: its checksum differs")
