"""How commands print, and how they write files."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from rocke._dispatch._choice import Choice, family_of

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def to_json(data: object) -> str:
    """The text that a command's `--json` prints."""
    return json.dumps(data, indent=2, default=str, allow_nan=False)


def finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def table(rows: Iterable[Sequence[object]]) -> None:
    """Prints rows with their columns aligned."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def describe(choice: Choice) -> dict[str, Any]:
    family = family_of(choice.request)
    return {
        "family": family.name,
        "arch": choice.target.name,
        "request": attrs.asdict(choice.request),
        "candidate": choice.candidate,
        "kernel_id": choice.kernel_id,
        "spec": family.spec_fields(choice.spec),
    }


def write_file(path: Path, data: bytes) -> None:
    """Replaces a file atomically. It follows a link, and writes to a device or a pipe as it is."""
    target = path.resolve()
    temporary = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        try:
            temporary.write_bytes(data)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
