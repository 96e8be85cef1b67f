"""The commands that describe this installation: plugins and doctor."""

from __future__ import annotations

import os
import platform
import sys
import tempfile
from typing import Any

import click

from rocke._cli._families import NO_FAMILY
from rocke._cli._output import json_option, table, to_json
from rocke._compile._cache import cache_dir
from rocke._compile._compiler import choose_flavor, find_toolchain, flavor_mismatch
from rocke._compile._lowering import chosen_engine, probe
from rocke._dispatch._reports import plugin_problems
from rocke._dispatch._table_entries import entry_problems
from rocke._errors import RockeError
from rocke._registry import registry
from rocke._runtime._devices import device_for, emulate, local_devices, unopened_gpus
from rocke.target import Target


def plugin_report() -> list[dict[str, Any]]:
    return [
        {
            "distribution": plugin.distribution,
            "version": plugin.source.version,
            "declares": {kind: sorted(items) for kind, items in plugin.declared.items()},
            "error": plugin.error,
        }
        for plugin in registry().plugins
    ]


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List the installed plugins, and what each declares."""
    problems = [*plugin_problems(), *entry_problems()]
    notes = [] if registry().all("families") else [NO_FAMILY]
    if as_json:
        click.echo(to_json({"plugins": plugin_report(), "problems": problems, "notes": notes}))
        return
    for plugin in plugin_report():
        click.echo(f"{plugin['distribution']} {plugin['version']}")
        table((f"  {kind:<10}", ", ".join(names)) for kind, names in plugin["declares"].items())
    for line in (*(f"problem: {problem}" for problem in problems), *notes):
        click.echo(line)


def health_report() -> dict[str, Any]:
    """What this machine would use. `problems` holds whatever would stop a user."""
    problems = [*plugin_problems(), *entry_problems()]
    try:
        devices, reasons = local_devices()
        reasons = list(unopened_gpus()) or reasons
    except RockeError as error:
        devices, reasons = [], []
        problems.append(str(error))
    return {
        "python": f"{platform.python_version()} on {platform.platform()}",
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("ROCKE_", "ROCM_"))},
        "cache": f"{cache_dir()}{_cache_trouble()}",
        "gpus": [f"{device.name} ({device.arch})" for device in devices],
        "no_gpu_because": reasons,
        "engine": _engine_report(problems),
        "families": [family.name for family in registry().all("families")],
        "targets": {t.name: _target_report(t, problems) for t in registry().all("targets")},
        "problems": list(dict.fromkeys(problems)),
    }


def _engine_report(problems: list[str]) -> str:
    try:
        engine, reason = chosen_engine()
        if not engine:
            return f"python ({reason})"
        if stale := engine.staleness() or probe(engine):
            problems.append(f"the {engine.name} engine is stale: {stale}; install it again")
        return f"{engine.name}, build {engine.build_id()}"
    except RockeError as error:
        problems.append(str(error))
        return "none"


def _cache_trouble() -> str:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        return f" (not writable, so every process compiles again: {error.strerror})"
    return ""


def _target_report(target: Target, problems: list[str]) -> dict[str, str]:
    report = {"compiler": "none", "flavor": "none", "emulator": "none"}
    try:
        toolchain = find_toolchain(target)
        report["compiler"] = toolchain.identity
        report["flavor"] = choose_flavor(target, None, toolchain)
        if report["flavor"] != toolchain.flavor:
            problems.append(flavor_mismatch(report["flavor"], toolchain))
        if any(target.processor in emulator.targets for emulator in registry().all("emulators")):
            with emulate(), device_for(target) as (device, _):
                report["emulator"] = device.name
    except RockeError as error:
        problems.append(str(error))
    return report


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Say which engine, compilers, GPUs and cache this machine would use, and what is wrong."""
    report = health_report()
    if as_json:
        click.echo(to_json(report))
    else:
        rows = [("python", report["python"]), *report["environment"].items()]
        rows += [("cache", report["cache"]), ("engine", report["engine"])]
        rows += [("GPU", gpu) for gpu in report["gpus"]]
        rows += [("no GPU", reason) for reason in report["no_gpu_because"]]
        rows += [("families", ", ".join(report["families"]) or NO_FAMILY)]
        for name, facts in report["targets"].items():
            rows += [(f"{name} {key}", value) for key, value in facts.items()]
        table(rows + [("problem", problem) for problem in report["problems"]])
    if report["problems"]:
        sys.exit(1)
