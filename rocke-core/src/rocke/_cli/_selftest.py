"""`rocke selftest`: every family's cases and timings on one device, as a report to send back."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import statistics
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import click

import rocke
from rocke._cli._families import NO_FAMILY
from rocke._cli._kernels import compiler_option
from rocke._cli._output import finite, to_json, write_file
from rocke._cli._status import health_report, plugin_report
from rocke._errors import ArgumentError, LaunchError, RockeError
from rocke._registry import registry
from rocke._runtime._devices import (
    device_for,
    emulate,
    get_target,
    local_devices,
    matching_gpu,
    unopened_gpus,
)
from rocke.expr import evaluate
from rocke.plugin import Case, Family
from rocke.target import Target
from rocke.testing import run_case

_REPORT_VERSION = 1
_REPEATS = 20


class _WithRunners(click.Command):
    """A command that also takes the options of every installed runner."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        added = (option for runner in registry().all("runners") for option in runner.options())
        return [*super().get_params(ctx), *added]


def _running(task: Callable[[], Generator[Any]], values: Mapping[str, Any]) -> Generator[Any]:
    """Yields the task's items, from the runner whose options were given, or else from here."""
    for runner in registry().all("runners"):
        own = {option.name: values[option.name] for option in runner.options()}
        if any(own.values()):
            yield from runner.run([task], **own)
            return
    yield from task()


@click.command(cls=_WithRunners)
@click.option("--arch", help="By default the local GPU's, or else the default target.")
@click.option("--only", default="*", metavar="PATTERN", help="Cases such as 'gemm/skinny*'.")
@click.option("--emulate", "emulated", is_flag=True, help="Use the emulator, even with a GPU.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="rocke-selftest.json",
    show_default=True,
    help="The report.",
)
@compiler_option
def selftest(
    arch: str | None,
    only: str,
    emulated: bool,
    output: Path,
    compiler: str | None,
    **where: Any,
) -> None:
    """Run every family's conformance cases and timings on this machine's GPU, or on a cluster's."""
    results: list[dict[str, Any]] = []
    task = functools.partial(_events, arch, only, compiler, emulated)
    with contextlib.closing(_running(task, where)) as events:
        for kind, event in events:
            if kind == "report":
                click.echo(f"{event.pop('count')} cases on {event['device']}")
                report = {**event, "cases": results}
            elif kind == "starting":
                # A wrong kernel can take the process down with it. The report then names the case.
                write_file(output, to_json({**report, "unfinished": event}).encode())
            else:
                results.append(event)
                click.echo(_line(event))

    failed = sum(bool(result["failure"]) for result in results)
    write_file(output, to_json({**report, "failed": failed}).encode())
    click.echo(f"{len(results) - failed} passed, {failed} failed. The report is {output}")
    if failed:
        sys.exit(1)


def _events(
    arch: str | None, only: str, compiler: str | None, emulated: bool
) -> Generator[tuple[str, Any]]:
    """The report's head, and then each case's name and its result."""
    target = get_target(arch)
    if not emulated and matching_gpu(target) is None:
        _refuse_to_pass_over_a_gpu(arch)
        emulated = True
    if not registry().all("families"):
        raise ArgumentError(NO_FAMILY)
    work = [job for job in _work(target, emulated) if fnmatch.fnmatch(job[1].name, only)]
    if not work:
        raise ArgumentError(f"no case matches {only!r}; names have the form FAMILY/CASE")

    # Copying makes the emulator go through the calls that a GPU would get.
    with emulate(check=True, copy=True) if emulated else contextlib.nullcontext():
        with device_for(target) as (device, _):
            name = device.name
        head = {
            "format": "rocke.selftest",
            "version": _REPORT_VERSION,
            "rocke": rocke.__version__,
            "arch": target.name,
            "device": name,
            "emulated": emulated,
            "machine": health_report(),
            "plugins": plugin_report(),
        }
        yield "report", {**head, "count": len(work)}
        for family, case, repeats in work:
            yield "starting", case.name
            yield "result", _result(family, case, compiler, repeats, emulated)


def _refuse_to_pass_over_a_gpu(arch: str | None) -> None:
    """A pass on the emulator would be taken for the card's."""
    reasons = list(unopened_gpus())
    if arch is None:
        reasons += (f"no installed arch runs {d.name} ({d.arch})" for d in local_devices()[0])
    if reasons:
        lines = ["this machine has a GPU that cannot be tested:", *dict.fromkeys(reasons)]
        raise LaunchError("\n  ".join(lines) + "\nTo test on the emulator instead, pass --emulate")


def _work(target: Target, emulated: bool) -> Iterator[tuple[Family, Case, int]]:
    for family in registry().all("families"):
        conformance = family.conformance
        if not (cases := list(conformance.cases(target))):
            continue  # It does not serve this target.
        for case in cases:
            yield family, attrs.evolve(case, name=f"{family.name}/{case.name}"), 0
        timed = [request for requests in conformance.benchmarks.values() for request in requests]
        for index, request in enumerate(timed if timed and not emulated else [conformance.example]):
            request = attrs.evolve(request, arch=target.name)
            case = Case(name=f"{family.name}/timing-{index}", request=request)
            yield family, case, 1 if emulated else _REPEATS


def _result(
    family: Family, case: Case, compiler: str | None, repeats: int, emulated: bool
) -> dict[str, Any]:
    result: dict[str, Any] = {"name": case.name, "request": dict(case.request.facts())}
    try:
        outcome = run_case(case, compiler=compiler, repeats=repeats)
    except RockeError as error:
        return {**result, "failure": f"{type(error).__name__}: {error}"}
    result |= {"kernel_id": outcome.choice.kernel_id, "failure": outcome.failure}
    result["share_of_tolerance"] = finite(outcome.worst)
    if outcome.seconds:
        seconds = statistics.median(outcome.seconds)
        result["emulated_seconds" if emulated else "seconds"] = seconds
        if not emulated and seconds:
            flops = evaluate(family.conformance.flops, case.request.facts())
            result["tflops"] = flops / seconds / 1e12
    return result


def _line(result: dict[str, Any]) -> str:
    if result["failure"]:
        return f"FAILED  {result['name']}: {result['failure']}"
    timing = (
        f"{k} {result[k]:.4g}" for k in ("seconds", "emulated_seconds", "tflops") if k in result
    )
    return "  ".join(["passed", result["name"], *timing])
