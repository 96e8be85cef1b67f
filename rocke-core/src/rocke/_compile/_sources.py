"""A digest of the code that builds kernels, so that the cache can answer without running it.

It covers every file of the given packages, the packages that their Python imports, and the
environment variables that it names. An imported package that pip copied from a wheel counts by
the folder that it is in, which every install changes. Any other is read too.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from rocke._compile import IMPORTED_NS

_MAX_FILES = 4000
"""To read more would cost more than tracing does."""

_FROM = re.compile(rb"from (\w+)[\w.]* import ")
_IMPORT = re.compile(rb"import(?<![\w.] import) ([\w., ]+)")
_VARIABLE = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["']""")


@frozen
class _Sources:
    paths: tuple[Path, ...]
    variables: frozenset[str]
    digest: str


def source_digest(packages: frozenset[str]) -> str | None:
    """The digest of those top-level packages, or None if it may not describe the running code.

    That is so once a file has changed since rocKE was imported, because this process may hold
    either version of it.
    """
    try:
        sources = _read(packages)
        if any(path.stat().st_ctime_ns >= IMPORTED_NS for path in sources.paths):
            return None
    except (OSError, ImportError, ValueError):
        return None
    variables = [(name, os.environ[name]) for name in sorted(sources.variables & {*os.environ})]
    return repr((sys.version, sources.digest, variables))


@functools.cache
def folder_digest(module: str) -> str:
    """The digest of the Python beside a loaded module. It is the same in every install of it."""
    digest = hashlib.sha256()
    with contextlib.suppress(KeyError, AttributeError, OSError):
        folder = Path(str(sys.modules[module].__file__)).parent
        for path in sorted(folder.glob("**/*.py" if (folder / "__init__.py").exists() else "*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _read(packages: frozenset[str]) -> _Sources:
    # `sys.modules` is in the order in which the imports ended.
    before_rocke = set(itertools.takewhile("rocke".__ne__, list(sys.modules)))
    waiting, seen = set(packages), set(sys.stdlib_module_names) - packages
    contents: dict[Path, bytes] = {}
    variables: set[bytes] = set()
    while waiting:
        seen.add(package := waiting.pop())
        for root in _roots(package):
            if package not in packages and _holds_wheels(root.parent):
                contents[root.parent] = b""
                continue
            if package in before_rocke:
                raise ValueError(f"{package} may have changed since it was imported")
            for path in _files(root):
                text = contents[path] = path.read_bytes() if path.suffix == ".py" else b""
                waiting |= _imports(text) - seen
                variables.update(_VARIABLE.findall(text))
                if len(contents) > _MAX_FILES:
                    raise ValueError("there are too many files")
    digest = hashlib.sha256()
    for path, text in sorted(contents.items()):
        # The time counts as well as the text, since Python's own byte code goes by the time.
        status = path.stat()
        digest.update(repr((str(path), status.st_mtime_ns, status.st_size)).encode() + text)
    return _Sources(tuple(contents), frozenset(map(bytes.decode, variables)), digest.hexdigest())


def _roots(package: str) -> list[Path]:
    """The folders of a package, or the file of a module, or nothing if it is not installed."""
    if not (spec := importlib.util.find_spec(package)):
        return []
    if not (spec.submodule_search_locations or spec.has_location):
        raise ValueError(f"{package} is in no file")
    return [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]


def _files(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        yield root
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        yield from (Path(folder, name) for name in names if name[0] != ".")


def _imports(text: bytes) -> set[str]:
    """The top-level packages that some Python imports, in its functions too."""
    listed = re.findall(rb", *(\w+)", b",".join([b"", *_IMPORT.findall(text)]))
    return {name.decode() for name in (*_FROM.findall(text), *listed)}


@functools.cache
def _holds_wheels(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))
