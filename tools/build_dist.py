"""Builds every distribution's sdist, and from that its wheel.

With --wheelhouse, the folder also gets the wheels of all that they depend on, so that
`pip install --no-index --find-links FOLDER rocke-family-attention` needs no network. torch is left
out: it takes gigabytes, and its build must suit the machine's GPU.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from engine_build import ROOT, run

DISTRIBUTIONS = [*sorted(ROOT.glob("rocke-*/")), ROOT / "cpp"]
_BUILDERS = ("build", "cmake", "ninja")


def wheels_without_torch(folder: Path) -> list[Path]:
    """Ours, but for the one that would bring torch."""
    return sorted({*folder.glob("rocke_*.whl")} - {*folder.glob("rocke_torch-*")})


def _build_each(folder: Path) -> None:
    """All are built in one environment, since to make one takes longer than most builds."""
    projects = {x: tomllib.loads((x / "pyproject.toml").read_text()) for x in DISTRIBUTIONS}
    tools = {tool for project in projects.values() for tool in project["build-system"]["requires"]}
    with tempfile.TemporaryDirectory() as environment:
        python = Path(environment, "bin", "python")
        run(sys.executable, "-m", "venv", "--without-pip", environment)
        run(sys.executable, "-m", "pip", "--python", python, "install", *tools, *_BUILDERS)
        for source, project in projects.items():
            print(f"building {source.name}", flush=True)
            # With a lasting build folder, a compiler's cache can serve C++ that is built in place.
            in_place = "scikit-build" in project["tool"] and "SKBUILD_BUILD_DIR" in os.environ
            options = "--no-isolation", "--outdir", folder, *["--sdist", "--wheel"] * in_place
            run(python, "-m", "build", *options, source)
            if in_place:
                name = project["project"]["name"].replace("-", "_")
                _require_whole(next(folder.glob(f"{name}-*.tar.gz")), source)


def _require_whole(sdist: Path, source: Path) -> None:
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive if member.isfile()}
    if missing := set(run("git", "-C", source, "ls-files").splitlines()) - files:
        sys.exit(f"{sdist.name} lacks {', '.join(sorted(missing))}")


def build_all(folder: Path, *, wheelhouse: bool) -> None:
    """The folder changes only once all are built."""
    with tempfile.TemporaryDirectory() as staging:
        _build_each(Path(staging))
        for wheel in sorted(Path(staging).glob("*.whl")):
            files = {Path(name).name: name for name in zipfile.ZipFile(wheel).namelist()}
            if "py.typed" not in files:
                sys.exit(f"{wheel.name} has no py.typed")
            if re.search(b"(?m)^Requires-Dist:.*@", zipfile.ZipFile(wheel).read(files["METADATA"])):
                sys.exit(f"{wheel.name} depends on a URL, so a folder of wheels cannot serve it")
        if wheelhouse:
            # Ours are all named by their files, so no index is asked for them.
            wheels = wheels_without_torch(Path(staging))
            run(sys.executable, "-m", "pip", "download", "--dest", staging, *wheels)
        shutil.copytree(staging, folder, dirs_exist_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=ROOT / "dist", help="By default dist"
    )
    parser.add_argument("--wheelhouse", action="store_true", help="Add the dependencies' wheels")
    options = parser.parse_args()
    build_all(options.folder, wheelhouse=options.wheelhouse)
