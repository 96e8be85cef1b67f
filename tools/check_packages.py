"""Uses rocKE as a stranger would: from wheels or a clone, in fresh environments."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import manual
from build_dist import DISTRIBUTIONS, build_all, wheels_without_torch
from check_sources import BUILD_TOOLS, check_sources
from engine_build import ROOT, environment, run

_TEST_TOOLS = ("pytest", "hypothesis")

_HEADLINE = """
import rocke
from rocke_family_attention import AttentionRequest
sizes = dict(batch=4, nhead_q=32, nhead_k=8, seqlen_q=4096, seqlen_k=4096, hdim_q=128)
assert rocke.dispatch(AttentionRequest(**sizes, arch="gfx950")).compile().kernels[0].binary
"""

_BACKEND = """
from importlib.metadata import distribution
(point,) = (own := distribution("rocke-torch")).entry_points
assert (point.group, point.name) == ("torch_dynamo_backends", "rocke")
assert own.locate_file(point.module.replace(".", "/") + "/__init__.py").exists()
"""


class Environment:
    """A fresh one, in a folder of its own. It installs only from the folder of wheels."""

    def __init__(self, folder: Path, wheels: Path, *, with_pip: bool = False) -> None:
        self.folder, self._wheels, self._bin = folder, wheels, folder / "venv" / "bin"
        run(sys.executable, "-m", "venv", *["--without-pip"] * (not with_pip), folder / "venv")
        path = os.pathsep.join([str(self._bin), environment()["PATH"]])
        self.variables = {**os.environ, "PATH": path, "PYTHONPATH": ""}

    def install(self, *names: object, quickly: bool = False) -> None:
        """With pip, or `quickly` with uv, which unpacks each wheel only once."""
        python, wheels = self._bin / "python", ("--no-index", "--find-links", self._wheels)
        if quickly:
            cache = "--cache-dir", self._wheels.parent / "uv"
            uv = sys.executable, "-m", "uv", "--no-config", *cache, "pip", "install"
            run(*uv, "--python", python, *wheels, *names)
        else:
            run(
                sys.executable,
                "-m",
                "pip",
                "--python",
                python,
                "install",
                "--no-compile",
                *wheels,
                *names,
            )

    def call(self, program: str, *arguments: object) -> None:
        command = [self._bin / program, *map(str, arguments)]
        subprocess.run(command, cwd=self.folder, env=self.variables, check=True)

    def test(self, source: Path, marks: str) -> None:
        """On a copy, so that the checkout's settings and its other folders play no part."""
        copy = shutil.copytree(source, self.folder / source.name)
        self.call("pytest", "-q", "-m", marks, "--import-mode=importlib", copy / "tests")


def announce(step: str) -> None:
    print(f"== {step}, after {time.monotonic() - _START:.0f} s", flush=True)


def one_family_is_enough(alone: Environment) -> None:
    alone.install("rocke-family-attention")
    alone.call("python", "-c", _HEADLINE)
    alone.install("rocke-emulator")
    alone.call("rocke", "run", "attention")


def torch_is_optional(alone: Environment, wheels: Path) -> None:
    """rocke-torch's own tests need torch, which CI installs only once, in a lane of its own."""
    if any(wheels.glob("torch-*")):
        sys.exit("a distribution other than rocke-torch depends on torch")
    alone.install("--no-deps", "rocke-torch")
    alone.call("python", "-c", _BACKEND)


def examples_and_manual(full: Environment, wheels: Path) -> None:
    full.install(*wheels_without_torch(wheels), *_TEST_TOOLS)
    clone = full.folder / "clone"
    for part in ("cpp", "examples"):
        shutil.copytree(ROOT / part, clone / part)
    # Both pages build the engine, and with the same flags a compiler's cache serves the second.
    flags = {"HOME": str(clone), "CMAKE_BUILD_TYPE": "Release", "CXXFLAGS": "-Werror"}
    for page in ("engine", "bundles"):
        manual.follow(ROOT / "docs" / f"{page}.md", clone, full.variables | flags)
    for page in ("families", "archs"):
        (empty := full.folder / page).mkdir()
        manual.follow(ROOT / "docs" / f"{page}.md", empty, full.variables)
    for example in sorted((ROOT / "examples" / "plugins").iterdir()):
        full.call("pip", "install", "-q", example)
        full.test(example, "")
    full.call("rocke", "doctor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--wheels", type=Path, help="From build_dist.py --wheelhouse; else it is run"
    )
    given = parser.parse_args().wheels
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.setdefault("ROCKE_TEST_CACHE_DIR", str(scratch / "cache"))
        os.environ["ROCKE_CACHE_DIR"] = os.environ["ROCKE_TEST_CACHE_DIR"]
        wheels = scratch / "dist"
        if given:
            shutil.copytree(given, wheels)
        else:
            build_all(wheels, wheelhouse=True)
        announce("one family")
        one_family_is_enough(Environment(scratch / "one-family", wheels))
        run(sys.executable, "-m", "pip", "download", "--dest", wheels, *_TEST_TOOLS, *BUILD_TOOLS)
        announce("sources")
        check_sources(scratch / "sources", wheels)
        for source in DISTRIBUTIONS:
            announce(source.name)
            # Each is made anew at one path, so that the byte code of its tools is compiled once.
            shutil.rmtree(scratch / "alone", ignore_errors=True)
            alone = Environment(scratch / "alone", wheels)
            alone.variables["PYTHONPYCACHEPREFIX"] = str(scratch / "byte-code")
            if source.name == "rocke-torch":
                torch_is_optional(alone, wheels)
                continue
            name = "rocke-engine" if source.name == "cpp" else source.name
            alone.install(name, *_TEST_TOOLS, quickly=True)
            alone.test(source, "not slow")
        announce("the examples and the manual")
        examples_and_manual(Environment(scratch / "full", wheels, with_pip=True), wheels)


_START = time.monotonic()

if __name__ == "__main__":
    main()
