"""`rocke new`: writes a working, tested distribution to start from."""

from __future__ import annotations

import json
import keyword
import re
import shutil
import string
import uuid
from pathlib import Path

import click

from rocke._errors import ArgumentError, choices
from rocke._registry import registry
from rocke.plugin import Template

_PYPROJECT = """\
[build-system]
requires = ["hatchling>=1.27"]
build-backend = "hatchling.build"

[project]
name = "$distribution"
version = "0.1.0"
description = "The $kind $name, for rocKE"
readme = "README.md"
requires-python = ">=3.11"
dependencies = $dependencies

[project.optional-dependencies]
# rocKE is on no package index, so pip must not look for it there. This is for a folder of wheels.
rocke = $own
test = ["pytest>=8"]

[project.entry-points.rocke]
$name = "$package._plugin"

[tool.hatch.build.targets.wheel]
packages = ["src/$package"]
"""
_README = """\
# $distribution

The $kind `$name`, for rocKE. Where rocKE is installed, this installs it and tests it:

```sh
pip install -e ".[test]" && pytest
```

From a folder of wheels, the extra `rocke` installs the parts of rocKE that it needs too.
"""


@click.command()
@click.argument("kind", type=click.Choice(["family", "arch"], case_sensitive=False))
@click.argument("name")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="By default rocke-KIND-NAME.")
@click.option("--template", "wanted", help="One that `rocke plugins` lists.")
def new(kind: str, name: str, output: Path | None, wanted: str | None) -> None:
    """Write a new plugin: a family of kernels, or a GPU architecture."""
    name = name.strip().lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,38}[a-z0-9])?", name) or keyword.iskeyword(name):
        raise ArgumentError(f"{name!r} is not a name; use up to 40 letters, digits and underscores")
    declared = "families" if kind == "family" else "targets"
    if registry().is_taken(declared, name):
        owner = registry().owner(declared, name)
        raise ArgumentError(f"{owner} already has the {kind} {name!r}; use another name")

    distribution = f"rocke-{kind}-{name}".replace("_", "-")
    folder = output or Path(distribution)
    _write(folder, _files(_template(kind, wanted), name, distribution))
    click.echo(f'Wrote {folder}. In it, run: pip install -e ".[test]" && pytest')


def _template(kind: str, wanted: str | None) -> Template:
    # With the default target, a family is enough to dispatch and compile.
    defaults = (
        registry().owner("targets", t.name) for t in registry().all("targets") if t.is_default
    )
    own = Template(
        name="elementwise",
        kind="family",
        folder=Path(__file__).with_name("family_template"),
        requires=("numpy>=2", *defaults),
    )
    known = {each.name: each for each in (own, *registry().all("templates")) if each.kind == kind}
    if not known:
        raise ArgumentError(f"nothing installed has a template for an {kind}; install a backend")
    if wanted is not None and wanted not in known:
        raise ArgumentError(f"no {kind} template {wanted!r}; {choices(wanted, known)}")
    return known[wanted or next(iter(known))]


def _files(template: Template, name: str, distribution: str) -> dict[str, str]:
    package = distribution.replace("-", "_")
    requires = sorted(["rocke-core", *template.requires])
    own = [name for name in requires if name.startswith("rocke-")]
    values = {
        "name": name,
        "Name": name.title().replace("_", ""),
        "kind": template.kind,
        "package": package,
        "distribution": distribution,
        "dependencies": json.dumps([name for name in requires if name not in own]),
        "own": json.dumps(own),
        **template.values(name),
    }
    texts = {"pyproject.toml": _PYPROJECT, "README.md": _README, f"src/{package}/py.typed": ""}
    for path in template.folder.glob("*.py.in"):
        place = "tests" if path.name.startswith("test_") else f"src/{package}"
        texts[f"{place}/{path.stem}"] = path.read_text(encoding="utf-8")
    return {path: string.Template(text).substitute(values) for path, text in texts.items()}


def _write(folder: Path, files: dict[str, str]) -> None:
    """All of it or nothing."""
    staging = folder.resolve().parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ArgumentError(f"{folder} is not empty; choose another folder with -o")
        for name, text in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text(text, encoding="utf-8")
        folder.mkdir(exist_ok=True)
        for part in staging.iterdir():
            shutil.move(part, folder)
    except OSError as error:
        raise click.ClickException(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
