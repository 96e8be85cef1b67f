"""`rocke bench`: a table, JSON and a plot of timings beside the family's peers."""

from __future__ import annotations

import functools
import importlib
import io
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from rocke import ArgumentError
from rocke.cli import for_each_family, json_option, table, to_json, write_file
from rocke.plugin import Case, Request, choices
from rocke.tuning import family_of
from rocke_tune._benchmark import OURS, Timing, measure
from rocke_tune._slurm import OPTIONS, running

_FILE = click.Path(dir_okay=False, path_type=Path)


@for_each_family("bench", params=[*OPTIONS])
@click.option("--set", "shapes", help="One of the family's sets of shapes, in place of a request.")
@click.option("--rounds", type=click.IntRange(1), default=50, show_default=True)
@click.option("--graph", is_flag=True, help="Time replays of a captured graph, on every side.")
@click.option("--plot", type=_FILE, help="Draw the ratios in an .svg or .png file.")
@click.option("-o", "--output", type=_FILE, help="Write the JSON to a file too.")
@json_option
def bench(
    case: Case,
    shapes: str | None,
    rounds: int,
    graph: bool,
    plot: Path | None,
    output: Path | None,
    slurm: bool,
    sbatch: Sequence[str],
    as_json: bool,
) -> None:
    """Check a kernel's result on the GPU, and time it in turns with the family's peers."""
    figure = new_figure(plot) if plot else None
    requests = _requests(case.request, shapes) if shapes else [case.request]
    timed = [attrs.evolve(case, name=_label(request), request=request) for request in requests]
    timings = list(running([functools.partial(_measured, timed, rounds, graph)], slurm, sbatch))
    peers = list(timings[0].ratios)
    means = {peer: statistics.geometric_mean(t.ratios[peer] for t in timings) for peer in peers}
    cases = [{**attrs.asdict(timing), "ratios": timing.ratios} for timing in timings]
    report = to_json(
        {"format": "rocke.bench", "version": 1, "graph": graph, "cases": cases, "geomeans": means}
    )
    if as_json:
        click.echo(report)
    else:
        _print(timings, means)
    if output:
        write_file(output, report.encode())
    if plot:
        write_file(plot, draw(figure, timings, plot.suffix[1:].lower()))


def _measured(cases: Sequence[Case], rounds: int, graph: bool) -> Iterator[Timing]:
    return (measure(case, rounds, graph=graph) for case in cases)


def _requests(given: Request, shapes: str) -> list[Request]:
    conformance = family_of(given).conformance
    if shapes not in conformance.benchmarks:
        raise ArgumentError(f"unknown set {shapes!r}; {choices(shapes, conformance.benchmarks)}")
    if _with_arch(conformance.example, given.arch) != given:
        raise ArgumentError("--set brings its own requests; of their options, give only --arch")
    return [_with_arch(request, given.arch) for request in conformance.benchmarks[shapes]]


def _with_arch(request: Any, arch: str | None) -> Any:
    return attrs.evolve(request, arch=arch)


def _label(request: Request) -> str:
    required = (f.name for f in attrs.fields(type(request)) if f.default is attrs.NOTHING)
    return " ".join(f"{name}={getattr(request, name)}" for name in required)


def _print(timings: Sequence[Timing], means: dict[str, float]) -> None:
    sides = [OURS, *means]
    rows = [[timings[0].device, *(f"{s} {unit}" for s in sides for unit in ("us", "TFLOP/s"))]]
    rows[0] += [f"speed / {peer}" for peer in means]
    for timing in timings:
        row = [timing.name]
        for seconds in map(timing.seconds.__getitem__, sides):
            row += [f"{seconds * 1e6:.1f}", f"{timing.flops / seconds / 1e12:.0f}"]
        rows.append(row + [f"{ratio:.3f}" for ratio in timing.ratios.values()])
    blanks = [""] * (2 * len(sides))
    if means:
        rows.append(["geometric mean", *blanks, *(f"{mean:.3f}" for mean in means.values())])
    table(rows)


def new_figure(path: Path) -> Any:
    if path.suffix.lower() not in (".svg", ".png"):
        raise ArgumentError(f"cannot draw {path.name}; use a name that ends in .svg or .png")
    try:
        return importlib.import_module("matplotlib.figure").Figure(layout="constrained")
    except ImportError:
        raise ArgumentError("--plot needs matplotlib; install it") from None


def draw(figure: Any, timings: Sequence[Timing], form: str) -> bytes:
    axes, peers = figure.subplots(), list(timings[0].ratios)
    for index, peer in enumerate(peers):
        places = [row + 0.8 * index / len(peers) for row in range(len(timings))]
        ratios = [timing.ratios[peer] for timing in timings]
        bars = axes.barh(places, ratios, 0.8 / len(peers), label=peer)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.set_yticks(range(len(timings)), [timing.name for timing in timings], parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel=f"{OURS}'s speed as a share of the peer's", title=timings[0].device)
    figure.legend(loc="outside lower right")
    figure.savefig(data := io.BytesIO(), format=form)
    return data.getvalue()
