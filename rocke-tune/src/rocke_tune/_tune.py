"""`rocke tune`: sweeps a file of shapes, keeps the best specs in a table, and reports."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from rocke import ArgumentError, get_target
from rocke.cli import json_option, require_families, table, to_json, write_file
from rocke.tuning import family_of, read_shapes, shape_line
from rocke_tune._benchmark import preload_torch
from rocke_tune._slurm import OPTIONS, running
from rocke_tune._store import MAX_ENTRIES, Store
from rocke_tune._sweep import Compiled, Settings, Swept, sweep

_UNITS = {"timed": "seconds", "counted": "work"}
_HEADINGS = {
    "timed": "Timed on {}, in microseconds. Each spec was first checked on its shape.",
    "counted": (
        "Counted by {}: the work of the busiest compute unit, which is not a time. Each spec was "
        "first emulated and checked, on a smaller shape where the family gives one."
    ),
}


@click.command(params=[*OPTIONS])
@click.argument("shapes", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="rocke-tuning.json",
    show_default=True,
    help="The table to make or add to.",
)
@click.option(
    "--family", help="Tune only this one. By default each row's, or what its columns fit."
)
@click.option(
    "--arch", help="By default each row's, or else the GPU's, or else the default target."
)
@click.option(
    "--set", "settings", multiple=True, metavar="FIELD=VALUE", help="For rows that lack the field."
)
@click.option("-j", "--jobs", type=click.IntRange(1, 256), help="Compilers at once [one a CPU].")
@click.option(
    "--rounds",
    type=click.IntRange(1, 10_000),
    default=20,
    show_default=True,
    help="Timings of each of the best few specs.",
)
@click.option("--graph", is_flag=True, help="Time replays of a captured graph.")
@click.option("--counted", is_flag=True, help="Rank by counted figures, even with a GPU.")
@click.option("--again", is_flag=True, help="Sweep the shapes that the table has finished too.")
@click.option(
    "--list", "only_list", is_flag=True, help="Print the shapes as they are read, and stop."
)
@click.option(
    "--slurm-jobs", type=click.IntRange(1, 256), help="Divide the shapes among so many Slurm jobs."
)
@json_option
def tune(
    shapes: Path,
    output: Path,
    family: str | None,
    arch: str | None,
    settings: Sequence[str],
    again: bool,
    only_list: bool,
    slurm: bool,
    sbatch: Sequence[str],
    slurm_jobs: int | None,
    as_json: bool,
    **method: Any,
) -> None:
    """Find the best spec for each shape in a file, and write a tuning table.

    SHAPES is CSV, JSON Lines, or another tool's file that a family can read.

    Run it again to resume. Dispatch and `rocke bundle` follow the tables in ROCKE_TUNING.
    """
    require_families()
    if not (only_list or method["counted"] or slurm or sbatch or slurm_jobs):
        preload_torch()  # Reading a row may ask for the GPU's arch.
    skipped: dict[int, str] = {}
    requests = read_shapes(
        shapes,
        family=family,
        arch=arch and get_target(arch).name,
        defaults=dict(map(_setting, settings)),
        note=functools.partial(click.echo, err=True),
        skipped=skipped,
    )
    if only_list:
        click.echo("\n".join(shape_line(family_of(r).name, r.arch, r) for r in requests))
        sys.exit(1 if skipped else 0)
    if len(requests) > MAX_ENTRIES:
        raise ArgumentError(
            f"{shapes} has {len(requests)} distinct shapes, and a table has room for "
            f"{MAX_ENTRIES}; split the file, and give each part its own table with -o"
        )

    store = Store(output, write_file)
    finished = {} if again else _finished(store.entries.values())
    how, parts = Settings(**method, finished=set(finished)), min(slurm_jobs or 1, len(requests))
    bounds = [len(requests) * part // parts for part in range(parts + 1)]
    tasks = [functools.partial(sweep, requests[a:b], how) for a, b in itertools.pairwise(bounds)]
    results = []
    try:
        with contextlib.closing(running(tasks, slurm or bool(slurm_jobs), sbatch)) as events:
            for swept in _with_progress(events, len(requests)):
                results.append(_result(swept, finished))
                if swept.entry and not store.add(swept.entry):
                    results[-1]["note"] = "the table keeps its timed entry"
    except KeyboardInterrupt:
        click.echo(f"\nStopped after {len(results)} shapes. Run it again to resume.", err=True)
        sys.exit(130)
    finally:
        store.save()

    means = _mean_gaps(results)
    if as_json:
        report = {"format": "rocke.tune", "version": 1, "table": output, "shapes": results}
        rows = [{"line": line, "reason": reason} for line, reason in skipped.items()]
        click.echo(to_json({**report, "mean_gaps": means, "skipped": rows}))
    else:
        _print(results, output)
        if skipped:
            click.echo(f"Rows of {shapes} that were skipped, as told above: {len(skipped)}")
    if skipped or any(result.get("failure") or result.get("wrong") for result in results):
        sys.exit(1)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter(f"{text!r} is not FIELD=VALUE", param_hint="--set")
    return name, value


def _finished(entries: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """By their sweep. One that was edited past reporting, or met a wrong kernel, is made again."""

    def is_whole(entry: Mapping[str, Any]) -> bool:
        unit, untuned = _UNITS.get(str(entry.get("basis")), ""), entry.get("untuned")
        scores = (entry.get(unit), isinstance(untuned, dict) and untuned.get(unit))
        has_all = entry.keys() >= {"sweep", "device", "specs", "kernel_id"}
        return has_all and all(type(score) in (int, float) for score in scores)

    return {str(e["sweep"]): e for e in entries if is_whole(e) and not e.get("wrong")}


def _with_progress(events: Iterable[Compiled | Swept], shapes: int) -> Iterator[Swept]:
    done = {"compiled": 0, "swept": 0}
    planned = 0

    def status(_: object) -> str:
        return f"{done['compiled']}/{planned} specs compiled, {done['swept']}/{shapes} shapes"

    with contextlib.ExitStack() as stack:
        bar = None
        for event in events:
            bar = bar or stack.enter_context(
                click.progressbar(
                    length=shapes, label="Tuning", file=sys.stderr, item_show_func=status, width=24
                )
            )
            if isinstance(event, Compiled):
                planned += event.planned
                done["compiled"] += event.done
            else:
                done["swept"] += 1
                yield event
            bar.length, bar.finished = planned + shapes, False
            bar.make_step(sum(done.values()) - bar.pos)
            bar.render_progress()


def _result(swept: Swept, finished: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if swept.failure:
        where = {"family": swept.family, "arch": swept.arch, "request": swept.shape}
        return {**where, "failure": swept.failure, "trials": swept.trials}
    entry = swept.entry or finished[str(swept.sweep)]
    unit = _UNITS[entry["basis"]]
    best, untuned = entry[unit], entry["untuned"][unit]
    gap = None if untuned is None else untuned / best - 1 if best else 0.0
    shown = {name: value for name, value in entry.items() if name not in ("facts", "sweep")}
    return {**shown, "gap": gap, "resumed": not swept.entry, "trials": swept.trials}


def _mean_gaps(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """By basis, since a count and a time do not average."""
    gaps = {
        basis: [r["gap"] for r in results if r.get("basis") == basis and r["gap"] is not None]
        for basis in _UNITS
    }
    return {basis: statistics.fmean(values) for basis, values in gaps.items() if values}


def _label(result: Mapping[str, Any]) -> str:
    fields = (f"{name}={value}" for name, value in result["request"].items())
    return " ".join([result["family"], *fields])


def _print(results: Sequence[Mapping[str, Any]], output: Path) -> None:
    tuned = [result for result in results if "basis" in result]
    for basis, device, arch in dict.fromkeys((r["basis"], r["device"], r["arch"]) for r in tuned):
        own = [r for r in tuned if (r["basis"], r["device"], r["arch"]) == (basis, device, arch)]
        click.echo(f"{arch}. {_HEADINGS[basis].format(device)}")
        rows = [("shape", "specs", "untuned", "best", "gap", "best kernel"), *map(_row, own)]
        if (mean := _mean_gaps(own).get(basis)) is not None:
            rows.append((f"mean gap, {basis}", "", "", "", f"{mean:.1%}", ""))
        table(rows)
    for result in results:
        if why := result.get("failure") or result.get("note"):
            click.echo(f"{'FAILED' if 'failure' in result else 'note'}  {_label(result)}: {why}")
    problems = (
        f"{'WRONG' if trial['is_wrong'] else 'left out'}  {trial['kernel_id']}"
        + f" on {_label(result)}" * trial["is_wrong"]
        + f": {trial['failure']}"
        for result in results
        for trial in result["trials"]
        if "failure" in trial
    )
    for problem in dict.fromkeys(problems):
        click.echo(problem)
    if tuned:
        resumed = sum(result["resumed"] for result in tuned)
        counts = f"{len(tuned) - resumed} swept now, {resumed} earlier"
        click.echo(f"The table is {output} ({counts}). To use it, name it in ROCKE_TUNING.")


def _row(result: Mapping[str, Any]) -> tuple[str, ...]:
    unit = _UNITS[result["basis"]]

    def shown(score: float | None) -> str:
        if score is None:
            return "failed"
        return f"{score * 1e6:.1f}" if unit == "seconds" else f"{score:,.0f}"

    scores = shown(result["untuned"][unit]), shown(result[unit])
    gap = "" if result["gap"] is None else f"{result['gap']:.1%}"
    kernel = str(result["kernel_id"]).rpartition("/")[2]
    return _label(result), str(result["specs"]), *scores, gap, kernel
