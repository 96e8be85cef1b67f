"""Builds the C++ engine outside the source tree, with this Python's CMake and Ninja."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]


def environment() -> dict[str, str]:
    """In which this Python's own tools are found, even if its environment is not activated."""
    folders = (str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath))
    return {**os.environ, "PATH": os.pathsep.join(folders)}


def run(*command: object) -> str:
    """Its output. A failure ends the program with that."""
    words = list(map(str, command))
    try:
        result = subprocess.run(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment()
        )
    except FileNotFoundError:
        sys.exit(f'{words[0]} is missing; pip install ".[test]" brings it')
    if result.returncode:
        sys.exit(f"{result.stdout}\n{' '.join(words)} failed")
    return result.stdout


def build(source: Path, folder: Path, *options: str) -> Path:
    if folder.resolve().is_relative_to(ROOT):
        sys.exit(f"{folder} is inside the source tree; build somewhere else")
    ninja = ["-G", "Ninja"] if shutil.which("ninja", path=environment()["PATH"]) else []
    run("cmake", "-S", source, "-B", folder, *ninja, *options)
    run("cmake", "--build", folder, "--parallel", os.cpu_count() or 1)
    return folder


def build_module(root: Path) -> ModuleType:
    """The extension module, as the sources are now."""
    folder = build(
        ROOT / "cpp",
        root / "module",
        *("-DROCKE_PYTHON=ON", "-DROCKE_TESTS=OFF", "-DCMAKE_UNITY_BUILD=ON"),
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={run(sys.executable, '-m', 'pybind11', '--cmakedir').strip()}",
    )
    spec = importlib.util.spec_from_file_location("fresh._native", next(folder.glob("_native*.so")))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
