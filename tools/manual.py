"""Reads the manual's code blocks, and follows its commands as a reader would."""

from __future__ import annotations

import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page: Path, *languages: str) -> list[tuple[str, str]]:
    """Each with its language, in order."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def follow(page: Path, folder: Path, variables: Mapping[str, str]) -> None:
    """Runs its shell blocks, and makes the changes of its diffs, in order."""
    for language, code in blocks(page, "sh", "diff"):
        if language == "diff":
            _change(folder, code)
            continue
        script = f"{code}\npwd > {shlex.quote(str(note := folder / '.where'))}"
        subprocess.run(["bash", "-ec", _strictly(script)], cwd=folder, env=variables, check=True)
        folder = Path(note.read_text().strip())


def _strictly(script: str) -> str:
    """`bash -e` goes on if a command fails before `&&`."""
    return script.replace(" && ", "\n")


def _change(folder: Path, diff: str) -> None:
    header, _, changes = diff.partition("\n")
    path = folder / header.removeprefix("--- ")
    text = path.read_text()
    for old, new in re.findall(r"((?:^-.*\n)+)((?:^\+.*\n)+)", changes, re.MULTILINE):
        old, new = (re.sub("^.", "", lines, flags=re.MULTILINE) for lines in (old, new))
        if text.count(old) != 1:
            raise SystemExit(f"{path} does not hold this once:\n{old}")
        text = text.replace(old, new)
    path.write_text(text)
