"""Builds a bundle. The same requests, plugins and compiler give the same bytes, anywhere."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from rocke._bundle import _format
from rocke._bundle._reader import Bundle, engine_build_id, open_bundle
from rocke._bundle._rules import Rules
from rocke._bundle._warm import Requests, choices_for
from rocke._compile._compiler import compile_kernel
from rocke._compile._counts import shared_spec
from rocke._compile._lowering import prepare
from rocke._compile._workers import precompile
from rocke._debug_sites import description_of, read_sites
from rocke._dispatch._choice import Choice, family_of
from rocke._errors import ArgumentError, BundleError
from rocke._runtime._devices import get_target
from rocke.ir import KernelDef, serialize
from rocke.target import Target

_SCRATCH = re.compile(r"\.rocke-[0-9a-f]{32}\.tmp")
"""A folder that a build works in. One that is killed leaves it behind."""


def build_bundle(
    folder: str | os.PathLike[str],
    requests: Requests,
    *,
    binaries: bool = True,
    compiler: str | None = None,
    compute_units: int | Sequence[int] = (),
    jobs: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Bundle:
    """Write the kernels that dispatch chooses for these requests, and the rules. It needs no GPU.

    Args:
        folder: A new or empty one, or an earlier bundle to replace. It changes only on success.
        requests: Requests, `RequestRange`s, and paths of files of shapes.
        binaries: With False, nothing is compiled: whoever opens the bundle does that.
        compute_units: The counts of the cards or partitions whose choices it should hold. By
            default it is the target's, whatever GPU is here. Its kernels are right on any.
        jobs: The processes that compile, by default one for each core.
        progress: It is told how many kernels are done, of how many.
    """
    if compiler is not None and not binaries:
        raise ArgumentError(f"the compiler is {compiler!r}, but no binaries are wanted")
    by_target: defaultdict[str, list[Choice]] = defaultdict(list)
    with _staged(Path(folder)) as staging:
        for choice in choices_for(requests, compute_units, lambda x: get_target(x).compute_units):
            by_target[choice.target.name].append(choice)
        if not by_target:
            raise ArgumentError("a bundle needs at least one request")
        distinct = {
            (c._family, shared_spec(c._family, c.spec, own[0].target), own[0].target): c
            for own in by_target.values()
            for c in own
        }
        precompile(list(distinct) if binaries else [], jobs=jobs, compiler=compiler)
        total = sum(len(choice._program.launches) for choice in distinct.values())
        done = iter(range(1, total + 1))

        targets = {}
        for name, choices in sorted(by_target.items()):
            files = _Files(staging, choices[0].target, binaries, compiler)

            def store(kernel: KernelDef, files: _Files = files) -> int:
                index = files.add(kernel)
                progress(next(done), total)
                return index

            targets[name] = files.entry(_families(choices, store))
        manifest = {
            "format": _format.FORMAT,
            "version": _format.VERSION,
            "abi": _format.ABI,
            "build_id": engine_build_id(),
            "checksum": _format.checksum(targets),
            "targets": targets,
        }
        _format.require_portable(manifest)
        (staging / _format.MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")))
        open_bundle(staging)
    return open_bundle(folder)


def _families(choices: Sequence[Choice], store: Callable[[KernelDef], int]) -> dict[str, Any]:
    families = {family.name: family for family in (family_of(c.request) for c in choices)}
    return {
        name: Rules(family, [c for c in choices if family_of(c.request) is family], store).data()
        for name, family in sorted(families.items())
    }


class _Files:
    """One target's folder."""

    def __init__(self, root: Path, target: Target, binaries: bool, compiler: str | None) -> None:
        self._root, self._target, self._binaries, self._compiler = root, target, binaries, compiler
        self._folder = re.sub(r"[^\w-]", "_", target.name, flags=re.ASCII)
        self._kernels: dict[str, dict[str, Any]] = {}
        (root / self._folder).mkdir()

    def add(self, kernel: KernelDef) -> int:
        if description := description_of(kernel):
            raise BundleError(
                f"{read_sites(description)[0].location}: {kernel.name} prints, asserts or "
                "watches, which a bundle's kernel cannot; remove that call"
            )
        text = serialize(prepare(kernel, self._target), locations=False).encode()
        stem = f"{kernel.name[:120]}-{hashlib.sha256(text).hexdigest()[:12]}"
        entry: dict[str, Any] = {
            "name": kernel.name,
            "threads": kernel.threads,
            "parameters": [{"name": name, "type": str(t)} for name, t in kernel.launch_parameters],
            "ir": self._write(f"{stem}.ir", text),
            "binary": None,
        }
        if self._binaries:
            compiled = compile_kernel(kernel, self._target, compiler=self._compiler)
            entry["binary"] = self._write(f"{stem}.bin", compiled.binary)
            entry["resources"] = attrs.asdict(compiled.resources)
        self._kernels[stem] = entry
        return list(self._kernels).index(stem)

    def entry(self, families: dict[str, Any]) -> dict[str, Any]:
        target = self._target
        return {
            "processor": target.processor,
            "aliases": target.aliases,
            "api": target.api,
            "max_grid_threads": target.max_grid_threads,
            "facts": dict(target.facts),
            "pack": self._write("target.json", target.pack().encode()),
            "kernels": list(self._kernels.values()),
            "families": families,
        }

    def _write(self, name: str, data: bytes) -> dict[str, Any]:
        path = f"{self._folder}/{name}"
        (self._root / path).write_bytes(data)
        return _format.entry_for(path, data)


def _require_replaceable(folder: Path) -> None:
    """Nothing but an earlier bundle's own files may be lost."""
    own = {_format.MANIFEST}
    with contextlib.suppress(BundleError, LookupError, TypeError, AttributeError):
        for target in _format.read_manifest(folder)["targets"].values():
            files = (kernel[kind] for kernel in target["kernels"] for kind in ("ir", "binary"))
            own.update(file["path"] for file in (target["pack"], *files) if file)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if _SCRATCH.fullmatch(name.partition("/")[0]):
            continue
        if (path.is_symlink() or not path.is_dir()) and (len(own) == 1 or name not in own):
            raise BundleError(f"{folder} holds {name}, which is not a bundle's; use another folder")


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """All of them, or none."""
    with contextlib.ExitStack() as undo:
        for source, place in moves:
            source.rename(place)
            undo.callback(place.rename, source)
        undo.pop_all()


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose contents take the place of the given one's at the end.

    That one stays: it may be a mount point or someone's working folder, and it has permissions.
    """
    scratch = folder / f".rocke-{uuid.uuid4().hex}.tmp"
    new, old, is_fresh = scratch / "new", scratch / "old", not os.path.lexists(folder)
    try:
        _require_replaceable(folder)
        Path(os.path.realpath(new)).mkdir(parents=True)
        old.mkdir()
        yield new
        _require_replaceable(folder)
        leaving = [(path, old / path.name) for path in folder.iterdir() if path != scratch]
        coming = sorted(new.iterdir(), key=lambda path: path.name == _format.MANIFEST)
        _move_all([*leaving, *((path, folder / path.name) for path in coming)])
    except OSError as error:
        raise BundleError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_fresh:
            with contextlib.suppress(OSError):
                folder.rmdir()
