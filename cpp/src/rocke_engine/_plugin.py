"""Registers the engine as `cpp`."""

from __future__ import annotations

import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

import importlib_metadata

import rocke
from rocke.plugin import Engine, hookimpl
from rocke_engine import _engine


def _lower(ir: str, pack: str, flavor: str, lines: bool) -> str:
    with _engine.refusing_with(rocke.IRError):
        return _engine.lower(ir, pack, flavor, lines)


def _sources() -> Path | None:
    """The folder that pip installed it from, if that is still there."""
    record = importlib_metadata.distribution("rocke-engine").read_text("direct_url.json")
    origin = json.loads(record or "{}")
    folder = Path(unquote(urlsplit(origin.get("url", "")).path), origin.get("subdirectory", ""))
    return folder if "dir_info" in origin and (folder / "include" / "rocke").is_dir() else None


def _staleness() -> str | None:
    if _engine.version() != rocke.__version__:
        return f"it is version {_engine.version()}, and the core is {rocke.__version__}"
    if (folder := _sources()) and _engine.source_id(folder) != _engine.build_id():
        return f"its sources in {folder} have changed since it was built"
    return None


@hookimpl
def rocke_engines() -> list[Engine]:
    return [Engine(name="cpp", build_id=_engine.build_id, lower=_lower, staleness=_staleness)]
