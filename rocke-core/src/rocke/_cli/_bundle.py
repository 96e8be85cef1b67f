"""`rocke bundle`: turns families, targets and options into the requests that a bundle serves."""

from __future__ import annotations

import itertools
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from rocke._bundle import build_bundle
from rocke._cli._families import NO_FAMILY, request_options
from rocke._cli._kernels import compiler_option
from rocke._cli._output import json_option, to_json
from rocke._dispatch._table_entries import tuned_requests
from rocke._errors import ArgumentError, choices
from rocke._registry import registry
from rocke._runtime._devices import get_target
from rocke.plugin import Family, Request
from rocke.target import Target

_MAX_REQUESTS = 100_000

_Options = Mapping[str, Sequence[Any]]


@click.command()
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A folder.")
@click.option("--family", "families", multiple=True, help="By default all that are installed.")
@click.option("--arch", "archs", multiple=True, help="By default the local GPU's, or the default.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[FAMILY.]FIELD=VALUE,...",
    help="The values of a request's field to serve, or a JSON list of them.",
)
@click.option(
    "--binaries/--no-binaries", default=True, help="Compile the kernels, or keep only IR."
)
@click.option(
    "--compute-units",
    "counts",
    multiple=True,
    metavar="COUNT,...",
    help="Of the cards or partitions to choose kernels for. By default the target's.",
)
@compiler_option
@json_option
def bundle(
    output: Path,
    families: Sequence[str],
    archs: Sequence[str],
    settings: Sequence[str],
    binaries: bool,
    counts: Sequence[str],
    compiler: str | None,
    as_json: bool,
) -> None:
    """Build kernels, and the rules that choose them, for a program without Python."""
    chosen = [registry().get("families", name, "family") for name in _listed(families)]
    if not (chosen := chosen or registry().all("families")):
        raise click.ClickException("\n".join([NO_FAMILY, *registry().problems]))
    targets = [get_target(arch) for arch in _listed(archs)] or [get_target()]
    options, units = _options(settings, chosen), [click.INT(text) for text in _listed(counts)]
    requests = [r for t in targets for f in chosen for r in _requests(f, t, options[f.name])]
    requests += (r for t in targets for f in chosen for r in tuned_requests(f, t))

    with click.progressbar(length=1, label="Kernels", file=sys.stderr, show_pos=True) as bar:

        def progress(done: int, total: int) -> None:
            bar.length = total
            bar.update(1)

        made = build_bundle(
            output,
            requests,
            binaries=binaries,
            compiler=compiler,
            compute_units=units,
            progress=progress,
        )
    if as_json:
        report = {"folder": output, "build_id": made.build_id, "kernel_ids": made.kernel_ids}
        click.echo(to_json(report))
    else:
        click.echo(f"{output}: {len(made.kernel_ids)} programs for {', '.join(made.targets)}")


def _listed(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def _options(settings: Sequence[str], families: Sequence[Family]) -> dict[str, dict[str, Any]]:
    known = {
        f"{family.name}.{name}": option
        for family in families
        for name, option in request_options(family)
        if name != "arch"
    }
    options: dict[str, dict[str, Any]] = {family.name: {} for family in families}
    for setting in settings:
        key, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise click.BadParameter(f"{setting!r} is not FIELD=VALUE,...", param_hint="--set")
        wanted = key.lower().replace("-", "_")
        if not (found := [k for k in known if wanted in (k.lower(), k.lower().rpartition(".")[2])]):
            raise ArgumentError(f"no request has the field {key!r}; {choices(key, known)}")
        try:
            values = json.loads(text) if text.startswith("[") else _listed([text])
        except (ValueError, RecursionError) as error:
            raise click.BadParameter(f"bad JSON: {error}", param_hint="--set") from None
        if not values:
            raise ArgumentError(f"{key} has no values; list at least one")
        for name in found:
            family, _, field = name.rpartition(".")
            options[family].setdefault(field, []).extend(_value(known[name], v) for v in values)
    return options


def _value(option: click.Option, given: object) -> Any:
    return None if str(given).lower() == "none" else option.type(str(given))


def _requests(family: Family, target: Target, options: _Options) -> Iterator[Request]:
    """Values that do not go together are left out, if each that was asked for has some use."""
    example = family.conformance.example
    bases: list[tuple[Any, _Options]] = [(example, grid) for grid in family.served]
    if not bases:
        cases = family.conformance.cases(target)
        bases = [(request, {}) for request in (example, *(case.request for case in cases))]
    grids = [(base, {**grid, **options}) for base, grid in bases]
    if sum(math.prod(map(len, grid.values())) for _, grid in grids) > _MAX_REQUESTS:
        raise ArgumentError(f"these values make over {_MAX_REQUESTS} requests; list fewer")
    refusals: dict[tuple[str, Any], ArgumentError] = {}
    used = set()
    for base, grid in grids:
        for row in itertools.product(*grid.values()):
            fields = dict(zip(grid, row, strict=True))
            asked = [(name, fields[name]) for name in options]
            try:
                yield attrs.evolve(base, **fields, arch=target.name)
                used.update(asked)
            except ArgumentError as error:
                if not asked:
                    raise
                refusals |= dict.fromkeys(asked, error)
    for value, refusal in refusals.items():
        if value not in used:
            raise refusal
