"""Every check of the repository: the guard against absolute paths, the gate, pytest and CTest."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tools"))

from engine_build import build, environment  # noqa: E402

# Folders that belong to one machine or one user. System paths such as /opt/rocm and /proc do not.
_MACHINE_PATH = re.compile(
    rb"(?<![\w.})$*<>-])(/(home|Users|root|work|workspace|tmp|mnt|scratch)/[\w.-]+|[A-Z]:\\+Users\b)"
)
_NO_TESTS = 5
_BESIDE_THE_GATE = "not lowers_alike"
"""The gate does that test's work, in every flavor."""
_NOT_SOURCES = {".git", "__pycache__", "build", "dist"}


def source_files(root: Path) -> Iterator[Path]:
    """Those that git knows or would add; without git, all but hidden and generated folders."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if (root / ".git").exists():
        names = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
        return (path for name in names.split("\0") if (path := root / name).is_file())
    return (
        path
        for path in root.rglob("*")
        if path.is_file()
        and not any(p in _NOT_SOURCES or p.startswith(".") for p in path.relative_to(root).parts)
    )


def absolute_paths(root: Path) -> list[str]:
    return [
        f"{path.relative_to(root)}:{number}: {found[0].decode(errors='replace')}"
        for path in sorted(source_files(root))
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
        if (found := _MACHINE_PATH.search(line))
    ]


def succeeds(*command: object) -> bool:
    return not subprocess.run(list(map(str, command)), cwd=ROOT, env=environment()).returncode


def check_paths(folder: Path, names: Sequence[str]) -> bool:
    print(*(found := absolute_paths(ROOT)) or ["no absolute path"], sep="\n")
    return not found


def check_gate(folder: Path, names: Sequence[str]) -> bool:
    only = (f"--only={name}" for name in names)
    gate, jobs = ROOT / "tools" / "check_byte_identity.py", f"--jobs={len(os.sched_getaffinity(0))}"
    return succeeds(sys.executable, gate, "--ir", jobs, "--build-root", folder, *only)


def check_pytest(folder: Path, names: Sequence[str], marks: str = "not slow") -> bool:
    selection = "-m", marks, "-k", " or ".join(names) or _BESIDE_THE_GATE
    command = sys.executable, "-m", "pytest", "-q", "-n", "auto", *selection
    status = subprocess.run(command, cwd=ROOT, env=environment()).returncode
    return status == 0 or (status == _NO_TESTS and marks == "slow" and bool(names))


def check_ctest(folder: Path, names: Sequence[str]) -> bool:
    """The tests take seconds, so the build is not optimised: that would take minutes."""
    options = "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=-O0", "-DCMAKE_UNITY_BUILD=ON"
    options += "-DROCKE_SANITIZE=ON", "-DROCKE_WERROR=ON"
    built = build(ROOT / "cpp", folder / "sanitized", *options)
    return succeeds("ctest", "--test-dir", built, "--output-on-failure")


STAGES: dict[str, Callable[[Path, Sequence[str]], bool]] = {
    "paths": check_paths,
    "gate": check_gate,
    "pytest": check_pytest,
    "slow": functools.partial(check_pytest, marks="slow"),
    "ctest": check_ctest,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        help=f"Stages ({', '.join(STAGES)}), or families and targets to limit them to, by commas",
    )
    parser.add_argument("--build-root", type=Path, help="Build here; by default a temporary folder")
    options = parser.parse_args()
    only = [name.strip() for names in options.only for name in names.split(",")]
    names = [name for name in only if name not in STAGES]

    failed = []
    with contextlib.ExitStack() as stack:
        folder = options.build_root or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for stage in [stage for stage in STAGES if stage in only] or STAGES:
            print(f"== {stage}", flush=True)
            if not STAGES[stage](folder.resolve(), names):
                failed.append(stage)
    print(f"FAILED: {', '.join(failed)}" if failed else "PASSED")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
