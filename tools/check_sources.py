"""Installs from a clone and by git URLs, where nothing else offers any of our names.

If pip looked one of them up, it would find none and fail. Most runs only resolve.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from engine_build import ROOT, run

BUILD_TOOLS = ("editables", "hatchling", "scikit-build-core")
_FAMILY = {"rocke-core", "rocke-backend-amdgpu", "rocke-arch-gfx950", "rocke-family-attention"}


class Pip:
    """The pip of a fresh environment. It works in the clone, and finds only others' wheels."""

    def __init__(self, scratch: Path, wheels: Path) -> None:
        self.clone, self.bin = scratch / "clone", scratch / "venv" / "bin"
        others = scratch / "others"
        shutil.copytree(wheels, others, ignore=shutil.ignore_patterns("rocke*"))
        with zipfile.ZipFile(others / "torch-2.13-py3-none-any.whl", "w") as empty:
            empty.writestr("torch-2.13.dist-info/METADATA", "Name: torch\nVersion: 2.13\n")
            empty.writestr("torch-2.13.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        run(sys.executable, "-m", "venv", scratch / "venv")
        own = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": others, "PIP_CACHE_DIR": scratch / "cache"}
        self._variables = {**os.environ, **own, "PYTHONPATH": ""}

    def __call__(self, *words: object) -> str:
        command = [self.bin / "pip", *map(str, words)]
        return subprocess.check_output(command, cwd=self.clone, env=self._variables, text=True)

    def resolves(self, *words: object, to: set[str], exactly: bool = True) -> None:
        quickly = "--dry-run", "--no-build-isolation", "--quiet", "--report", "-"
        report = json.loads(self("install", *quickly, *words))
        ours = {name for x in report["install"] if "rocke" in (name := x["metadata"]["name"])}
        if ours != to if exactly else not ours >= to:
            sys.exit(f"pip install {' '.join(map(str, words))} takes {ours}, and not {to}")


def _commit_a_copy(clone: Path) -> str:
    """Copies the working tree, with what is not yet committed, and returns the copy's commit."""
    listing = "git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in subprocess.check_output(listing, text=True).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    git = "git", "-C", clone, "-c", "user.name=check", "-c", "user.email=check@example.invalid"
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]:
        run(*git, *words)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def check_sources(scratch: Path, wheels: Path) -> None:
    """The folder `wheels` must hold our dependencies, pytest and `BUILD_TOOLS`."""
    commit = _commit_a_copy(scratch / "clone")
    pip = Pip(scratch, wheels)
    pip("install", *BUILD_TOOLS)

    def by_git(folder: str, revision: str = "") -> str:
        return f"git+file://localhost{pip.clone}{revision}#subdirectory={folder}"

    every = {"rocke-engine", *(x.name for x in pip.clone.glob("rocke-*/"))}
    pip.resolves(".[torch]", to={"rocke", *every})
    for folder in *pip.clone.glob("rocke-*/"), pip.clone / "cpp":
        pip.resolves(folder, to={"rocke-core"}, exactly=False)
    examples = list(pip.clone.glob("examples/plugins/*/"))
    pip.resolves(*(f"{x}[test]" for x in examples), to={x.name for x in examples})

    # pip caches the wheel of this folder, and must not then resolve with its plain names.
    pip("wheel", "--no-build-isolation", "--no-deps", "-w", scratch, "./rocke-arch-gfx950")
    several = "rocke-family-attention", "rocke-emulator", "rocke-core"
    (listed := scratch / "requirements.txt").write_text("".join(f"-e ./{x}\n" for x in several))
    for words in [f"./{x}" for x in several], ["-r", listed], map(by_git, several):
        pip.resolves(*words, to={*_FAMILY, *several})

    pinned = f"rocke-family-attention @ {by_git('rocke-family-attention', f'@{commit}')}"
    pip("install", "--no-compile", "--no-build-isolation", pinned)
    pip.resolves("--ignore-installed", pinned, to=_FAMILY)  # not by a wheel that pip has cached
    run(pip.bin / "rocke", "new", "family", "fresh", "-o", scratch / "fresh")
    pip.resolves("--force-reinstall", scratch / "fresh", to={"rocke-family-fresh"})
    pip("check")
