"""`rocke bundle` and `rocke warm`, which compile ahead: into a bundle, or into the cache."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from rocke._bundle import build_bundle, warm_up
from rocke._cli._kernels import compiler_option
from rocke._cli._output import json_option, to_json
from rocke._cli._requests import takes_requests
from rocke._compile._cache import cache_dir
from rocke._dispatch._choice import family_of
from rocke._dispatch._ranges import RequestRange
from rocke._dispatch._table_entries import tuned_requests
from rocke._runtime._devices import get_target


@click.command()
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A folder.")
@takes_requests
@click.option(
    "--binaries/--no-binaries", default=True, help="Compile the kernels, or keep only IR."
)
@compiler_option
@json_option
def bundle(output: Path, requests: Sequence[Any], as_json: bool, **options: Any) -> None:
    """Build kernels, and the rules that choose them, for a program without Python.

    SHAPES are files of shapes, as ROCKE_RECORD_SHAPES writes and `rocke tune` reads. With none,
    each family's usual requests are taken. --set replaces a field's values in either.
    """
    places = ((x.family if isinstance(x, RequestRange) else family_of(x), x.arch) for x in requests)
    tuned = [x for f, arch in dict.fromkeys(places) for x in tuned_requests(f, get_target(arch))]
    with _progress("Kernels") as progress:
        made = build_bundle(output, [*requests, *tuned], progress=progress, **options)
    if as_json:
        report = {"folder": output, "build_id": made.build_id, "kernel_ids": made.kernel_ids}
        click.echo(to_json(report))
    else:
        click.echo(f"{output}: {len(made.kernel_ids)} programs for {', '.join(made.targets)}")


@click.command()
@takes_requests
@json_option
def warm(requests: Sequence[Any], as_json: bool, **options: Any) -> None:
    """Compile into the cache every kernel that some shapes, or ranges of sizes, can reach.

    SHAPES are files of shapes, as ROCKE_RECORD_SHAPES writes and `rocke tune` reads. With none,
    each family's usual requests are taken. --set replaces a field's values in either.
    """
    with _progress("Programs") as progress:
        kernel_ids = warm_up(requests, progress=progress, **options)
    if as_json:
        click.echo(to_json({"folder": cache_dir(), "kernel_ids": kernel_ids}))
    else:
        click.echo(f"{cache_dir()}: {len(kernel_ids)} programs")


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], None]]:
    with click.progressbar(length=1, label=label, file=sys.stderr, show_pos=True) as bar:

        def progress(done: int, total: int) -> None:
            bar.length = total
            bar.update(1)

        yield progress
