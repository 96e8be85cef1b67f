"""The build backend, with which pip takes our distributions from this repository, never an index.

None of our names is on an index, so one that answered would give a stranger's package. Every
pyproject.toml, sdist and wheel has plain names. Only the metadata that pip resolves with, which it
asks for before it builds, gives each name a URL. hatchling or scikit-build-core does the rest.

A backend must lie inside its distribution's folder, so each has a symbolic link to this file.
"""

from __future__ import annotations

import importlib
import os
import re
import subprocess
import tarfile
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def _pyproject(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


_HERE = Path.cwd()
_OWN = _pyproject(_HERE)
_IS_NATIVE = "scikit-build" in _OWN["tool"]
_BACKEND = importlib.import_module("scikit_build_core.build" if _IS_NATIVE else "hatchling.build")

# An sdist, which has a PKG-INFO, is in no repository, whatever lies beside it.
_ROOT = _HERE if _OWN["project"]["name"] == "rocke" or Path("PKG-INFO").exists() else _HERE.parent
_FOLDERS = {
    _pyproject(folder)["project"]["name"]: folder
    for folder in (*_ROOT.glob("rocke-*/"), _ROOT / "cpp")
    if (folder / "pyproject.toml").exists()
}


def __getattr__(hook: str) -> Any:
    return getattr(_BACKEND, hook)


def build_sdist(folder: str, config_settings: Any = None) -> Any:
    """Stores this file in place of the link to it, for which hatchling has no setting."""
    tarfile.TarFile.dereference = True
    return _BACKEND.build_sdist(folder, config_settings)


def build_wheel(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> Any:
    """Builds without the prepared metadata, so that the wheel has plain names."""
    return _BACKEND.build_wheel(folder, config_settings)


def build_editable(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> Any:
    return _BACKEND.build_editable(folder, config_settings)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    """Writes the metadata that pip resolves with, in which each of our names has a URL."""
    project, commit, named = _OWN["project"], _commit_url(), _named_to_pip()
    extras = project.get("optional-dependencies", {})
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Provides-Extra: {extra}" for extra in extras),
    ]
    for extra, texts in {"": project["dependencies"], **extras}.items():
        for each in map(Requirement, texts):
            if folder := _FOLDERS.get(each.name):
                if folder.name in named:  # pip refuses a second source for one name.
                    continue
                # Without the "/.", pip takes a folder's name for "name-version", and caches it.
                url = f"{commit}#subdirectory={folder.name}" if commit else f"{folder.as_uri()}/."
                each.specifier, each.url = SpecifierSet(), url
            if extra:
                own = f"({each.marker}) and " if each.marker else ""
                each.marker = Marker(f"{own}extra == '{extra}'")
            lines.append(f"Requires-Dist: {each}")
    name = f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    Path(metadata_directory, name).mkdir()
    Path(metadata_directory, name, "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def _named_to_pip() -> set[str]:
    """Returns the folder names that end the paths and URLs which the user gave pip.

    No hook is told these, so they are read from pip's command line and its requirements files.
    """
    pip = Path("/proc", str(os.getppid()))
    words = os.fsdecode((pip / "cmdline").read_bytes()).split("\0") if pip.exists() else []
    for option, word in list(pairwise(words)):
        if option in ("-r", "--requirement") and (file := pip / "cwd" / word).is_file():
            words += re.sub(r"(^|\s)#.*", "", file.read_text(errors="replace")).split()
    paths = (word for option, word in pairwise(words) if "/" in word or option == "-e")
    ends = (re.search(r"([\w-]+)[/.]*(\[.*\])?$", path) for path in paths)
    return {end[1] for end in ends if end}


def _commit_url() -> str | None:
    """Returns the git URL of this commit, if this is a clone that pip made for itself.

    pip makes a clone for each git URL, so the commit is the only source that they all agree on.
    """
    is_pips = re.compile(r"pip-(req-build|install|wheel|download|lock)-\w{8}").fullmatch
    if not ((is_pips(_ROOT.name) or is_pips(_ROOT.parent.name)) and (_ROOT / ".git").is_dir()):
        return None

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], text=True).strip()

    commit = git("rev-parse", "HEAD")
    # pip caches the wheel of a commit, and would next resolve with that wheel's plain names. It
    # does not if the commit is also a tag.
    git("update-ref", f"refs/tags/{commit}", "HEAD")
    # An older pip takes no git URL without a host as a dependency.
    origin = git("config", "remote.origin.url").replace("file:///", "file://localhost/")
    return f"git+{origin}@{commit}"
